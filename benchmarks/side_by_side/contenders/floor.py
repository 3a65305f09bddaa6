"""The loop with no durability. What the others cost is what they add to this."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchmarks.side_by_side.contenders import Runtime
from benchmarks.side_by_side.contenders.by_hand import ask_model, call_tool, loop
from benchmarks.side_by_side.contenders.in_process import InProcess


@asynccontextmanager
async def opened(_: None) -> AsyncIterator[Runtime]:
    yield InProcess(lambda script: loop(script.goal, ask_model, call_tool))
