"""Runs one process group, and leaves nothing of it behind."""

import asyncio
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from handrail.host.guards import refusing

_GRACE_SECONDS = 1.0


class _Watcher(asyncio.SubprocessProtocol):
    """Tells the exit from the end of output, which a background child can put off for ever."""

    def __init__(self, on_output: Callable[[bytes], None]) -> None:
        self._on_output = on_output
        self.exited = asyncio.Event()
        self.drained = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._on_output(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self.drained.set()

    def process_exited(self) -> None:
        self.exited.set()


async def run_process(
    argv: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    seconds: float,
    on_output: Callable[[bytes], None],
    pass_fds: Sequence[int] = (),
) -> int | None:
    """The exit code (a signal's is negative), or None if the process ran out of time."""
    with refusing(f"{argv[0]} cannot be started"):
        process, watcher = await asyncio.get_running_loop().subprocess_exec(
            lambda: _Watcher(on_output),
            *argv,
            cwd=cwd,
            env=env,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=STDOUT,
            start_new_session=True,
            pass_fds=pass_fds,
        )
    # The ending fits inside the time-out, so that the caller can still report the output.
    grace = min(_GRACE_SECONDS, seconds / 10)
    try:
        if not (in_time := await _within(seconds - 2 * grace, watcher.exited)):
            _signal_group(process.get_pid(), signal.SIGTERM)
            await _within(grace, watcher.exited)
    finally:
        _signal_group(process.get_pid(), signal.SIGKILL)
        try:
            await _within(_GRACE_SECONDS, watcher.exited, watcher.drained)
        finally:
            process.close()
    return process.get_returncode() if in_time else None


async def _within(seconds: float, *events: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            for event in events:
                await event.wait()
    return all(event.is_set() for event in events)


def _signal_group(leader: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)
