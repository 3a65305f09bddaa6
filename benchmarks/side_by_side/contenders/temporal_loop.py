"""The loop written by hand on Temporal: an activity for each call, given the whole transcript."""

from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from functools import partial

from temporalio import activity, workflow

from benchmarks.side_by_side.contenders import Runtime, by_hand
from benchmarks.side_by_side.contenders.by_hand import Message
from benchmarks.side_by_side.contenders.on_temporal import serving

_TIMEOUT = timedelta(seconds=30)  # Temporal has no default.


@activity.defn
async def model(messages: list[Message]) -> Message:
    return await by_hand.ask_model(messages)


@activity.defn
async def tool(call: Message) -> Message:
    return await by_hand.call_tool(call)


@workflow.defn
class Loop:
    @workflow.run
    async def run(self, goal: str) -> str:
        execute = partial(workflow.execute_activity, start_to_close_timeout=_TIMEOUT)
        return await by_hand.loop(goal, partial(execute, model), partial(execute, tool))


def opened(address: str) -> AbstractAsyncContextManager[Runtime]:
    return serving(address, Loop, activities=[model, tool])
