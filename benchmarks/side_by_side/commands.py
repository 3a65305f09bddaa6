"""How long Handrail's commands take, against the import that any Typer app begins with."""

import asyncio
import sys
import time
from asyncio.subprocess import PIPE, STDOUT
from pathlib import Path

from benchmarks.side_by_side.lab import Failed, Lab, Rig
from benchmarks.side_by_side.options import Options
from benchmarks.side_by_side.report import Row, Target
from benchmarks.side_by_side.workload import Script

FLOOR, HELP, LIST = 'python -c "import typer"', "handrail --help", "handrail ls"
TIME = "ms"
_TRIES_PER_ROUND = 3


async def commands(lab: Lab, options: Options, row: Row) -> None:
    row.about = f"from start to exit, with {options.runs} finished runs to list"
    handrail = Path(sys.executable).with_name("handrail")
    if not handrail.exists():
        raise Failed(f"There is no {handrail}. Install Handrail for this Python.")
    async with lab.rig("handrail") as rig:
        _, runs = await rig.host.run([Script(steps=1) for _ in range(options.runs)])
        await rig.stop()
        lines = {
            FLOOR: ([sys.executable, "-c", "import typer"], ""),
            HELP: ([str(handrail), "--help"], "Usage"),
            LIST: ([str(handrail), "ls"], runs[-1]),
        }
        for attempt in range(1 + options.rounds * _TRIES_PER_ROUND):
            for subject, (words, expected) in lines.items():
                seconds = await _time(lab, rig, words, expected)
                if attempt:  # The first one compiles.
                    row.add(subject, {TIME: 1000 * seconds})
    for subject, bound in ((HELP, 4), (LIST, 9)):
        ratio = row.ratio(TIME, subject, FLOOR)
        row.targets.append(Target(f"`{subject}` over importing Typer", ratio, "at most", bound))


async def _time(lab: Lab, rig: Rig, words: list[str], expected: str) -> float:
    began = time.perf_counter()
    process = await asyncio.create_subprocess_exec(
        *words, cwd=rig.folder, env=lab.environment(rig.folder), stdout=PIPE, stderr=STDOUT
    )
    output = (await process.communicate())[0].decode(errors="replace")
    seconds = time.perf_counter() - began
    if process.returncode or expected not in output:
        raise Failed(f"`{' '.join(words)}` did not do its job. It printed:\n{output[-1000:]}")
    return seconds
