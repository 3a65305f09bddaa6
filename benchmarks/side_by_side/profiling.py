"""Samples a worker's stacks with py-spy. It slows the worker, so such figures do not count."""

import asyncio
import os
import shutil
import signal
from asyncio.subprocess import PIPE, STDOUT
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from benchmarks.side_by_side.lab import Failed, Lab, say


@asynccontextmanager
async def profiled(lab: Lab, pid: int, file: Path) -> AsyncIterator[None]:
    """Writes folded stacks, of whichever thread holds the GIL."""
    places = os.pathsep.join([str(Path(lab.peers_python).parent), *os.get_exec_path()])
    if not (program := shutil.which("py-spy", path=places)):
        raise Failed("--profile needs py-spy, on PATH or beside the peers' Python.")
    file.parent.mkdir(parents=True, exist_ok=True)
    flags = ("--gil", "--nonblocking", "--format=raw", f"--pid={pid}", f"--output={file}")
    spy = await asyncio.create_subprocess_exec(
        program, "record", *flags, stdout=PIPE, stderr=STDOUT
    )
    assert spy.stdout
    greeting = await spy.stdout.readline()
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            spy.send_signal(signal.SIGINT)
        rest, _ = await spy.communicate()
    if spy.returncode:
        raise Failed(f"py-spy failed: {(greeting + rest).decode(errors='replace').strip()}")
    say(f"  stacks are in {file}")
