"""The OpenAI Agents SDK, through Temporal's plugin for it."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from typing import Any

from agents import Agent, OpenAIProvider, Runner, TResponseInputItem
from openai import AsyncOpenAI
from temporalio import activity, workflow
from temporalio.openai_agents import OpenAIAgentsPlugin
from temporalio.openai_agents.workflow import activity_as_tool

from benchmarks.side_by_side import workload
from benchmarks.side_by_side.contenders import Runtime
from benchmarks.side_by_side.contenders.on_temporal import serving

_TIMEOUT = timedelta(seconds=10)  # There is no default; the plugin's own example has this.
_TOOLS: list[Callable[..., Any]] = [activity.defn(workload.read), activity.defn(workload.write)]


@workflow.defn
class Clerk:
    @workflow.run
    async def run(self, goal: str) -> str:
        agent = Agent(
            name="clerk",
            instructions=workload.INSTRUCTIONS,
            model=workload.MODEL,
            tools=[activity_as_tool(each, start_to_close_timeout=_TIMEOUT) for each in _TOOLS],
        )
        # At the pinned versions, a goal given as a plain string fails in the model's activity.
        items: list[TResponseInputItem] = [
            {"role": "user", "content": [{"type": "input_text", "text": goal}]}
        ]
        return str((await Runner.run(agent, items, max_turns=workload.MAX_TURNS)).final_output)


def opened(address: str) -> AbstractAsyncContextManager[Runtime]:
    provider = OpenAIProvider(openai_client=AsyncOpenAI(max_retries=0), use_responses=False)
    plugin = OpenAIAgentsPlugin(model_provider=provider)
    return serving(address, Clerk, activities=_TOOLS, plugins=[plugin])
