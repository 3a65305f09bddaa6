"""Pydantic AI on Temporal, with its default time-outs and one model object for all runs."""

from contextlib import AbstractAsyncContextManager

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.durable_exec.temporal import (
    PydanticAIPlugin,
    PydanticAIWorkflow,
    TemporalDurability,
)
from pydantic_ai.models import infer_model
from temporalio import workflow

from benchmarks.side_by_side import workload
from benchmarks.side_by_side.contenders import Runtime
from benchmarks.side_by_side.contenders.on_temporal import serving

agent = Agent(
    infer_model(f"openai-chat:{workload.MODEL}"),
    name="clerk",
    instructions=workload.INSTRUCTIONS,
    tools=[workload.read, workload.write],
    capabilities=[TemporalDurability()],
)


@workflow.defn
class Clerk(PydanticAIWorkflow):
    __pydantic_ai_agents__ = [agent]

    @workflow.run
    async def run(self, goal: str) -> str:
        limits = UsageLimits(request_limit=workload.MAX_TURNS)
        return (await agent.run(goal, usage_limits=limits)).output


def opened(address: str) -> AbstractAsyncContextManager[Runtime]:
    return serving(address, Clerk, plugins=[PydanticAIPlugin()])
