"""For contenders with no server, whose runs are tasks of the process that starts them."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from benchmarks.side_by_side.contenders import Runtime
from benchmarks.side_by_side.workload import Script


class InProcess(Runtime):
    def __init__(self, run: Callable[[Script], Coroutine[Any, Any, object]]) -> None:
        self._run = run
        self._tasks: dict[str, asyncio.Task[object]] = {}

    async def start(self, script: Script) -> str:
        self._tasks[script.job] = asyncio.create_task(self._run(script))
        return script.job

    async def result(self, handle: str) -> object:
        return await self._tasks.pop(handle)
