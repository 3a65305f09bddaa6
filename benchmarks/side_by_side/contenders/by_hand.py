"""The agent loop as people write it on the `openai` package, for contenders that bring none."""

import json
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

from openai import AsyncOpenAI

from benchmarks.side_by_side import workload

Message = dict[str, Any]


def _offer(name: str, **kinds: str) -> Any:
    properties = {key: {"type": kind} for key, kind in kinds.items()}
    parameters = {"type": "object", "properties": properties, "required": list(kinds)}
    function = {"name": name, "description": f"{name.title()} a record.", "parameters": parameters}
    return {"type": "function", "function": function}


_OFFERS = [
    _offer("read", job="string", step="integer", hang="boolean"),
    _offer("write", job="string", step="integer"),
]


@cache
def _client() -> AsyncOpenAI:
    return AsyncOpenAI(max_retries=0)


async def ask_model(messages: list[Any]) -> Message:
    completion = await _client().chat.completions.create(
        model=workload.MODEL, messages=messages, tools=_OFFERS
    )
    return completion.choices[0].message.model_dump(exclude_none=True)


async def call_tool(call: Message) -> Message:
    name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
    result = await (workload.write(**arguments) if name == "write" else workload.read(**arguments))
    return {"role": "tool", "tool_call_id": call["id"], "content": result}


async def loop(
    goal: str,
    model: Callable[[list[Message]], Awaitable[Message]],
    tool: Callable[[Message], Awaitable[Message]],
) -> str:
    messages: list[Message] = [
        {"role": "system", "content": workload.INSTRUCTIONS},
        {"role": "user", "content": goal},
    ]
    while calls := (reply := await model(messages)).get("tool_calls"):
        messages += [reply, await tool(calls[0])]
    return str(reply["content"])
