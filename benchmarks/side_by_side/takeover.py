"""How soon a second worker takes over from a killed one, and whether load is mistaken for that."""

import asyncio
import json
import time
from contextlib import AsyncExitStack

from benchmarks.side_by_side.contenders import CONTENDERS, TEMPORAL_PEERS
from benchmarks.side_by_side.lab import Failed, Lab, Rig, say
from benchmarks.side_by_side.options import Options
from benchmarks.side_by_side.report import Figures, Row, Target
from benchmarks.side_by_side.speed import LOST, RATE, timed
from benchmarks.side_by_side.workload import HANGS_FILE, Script

RESUMED = "kill to resumed, s"
_KILL_AFTER_SECONDS = 0.5
_PATIENCE_SECONDS = 120


async def takeover(lab: Lab, options: Options, row: Row) -> None:
    row.about = "kill -9 in the middle of a read, with a second worker up"
    names = [n for n in options.chosen("handrail", *TEMPORAL_PEERS) if CONTENDERS[n].on_temporal]
    for number in range(options.kills):
        say(f"  round {number + 1}")
        async with AsyncExitStack() as held:
            rigs = [await held.enter_async_context(lab.rig(name, workers=2)) for name in names]
            # They only wait for time-outs, so they can do that at the same time.
            outcomes = await asyncio.gather(*(_kill(rig, options.steps) for rig in rigs))
        for name, figures in zip(names, outcomes, strict=True):
            row.add(name, figures)

    loaded = f"handrail, {options.load_runs} runs and no kill"
    if "handrail" in names:
        say(f"  {loaded}")
        scripts = [Script(steps=options.steps, write_every=3) for _ in range(options.load_runs)]
        async with lab.rig("handrail") as rig:
            figures = await timed(rig, scripts)
        row.add(loaded, {name: figures[name] for name in (LOST, RATE)})
    ratio = row.ratio(RESUMED, "handrail", *TEMPORAL_PEERS)
    row.targets += [
        Target("time to resume over the best Temporal peer's", ratio, "at most", 1),
        Target("healthy workers taken for lost", row.figure(LOST, loaded), "at most", 0),
    ]


async def _kill(rig: Rig, steps: int) -> Figures:
    script = Script(steps=steps, hang_at=steps // 2 + 1)
    handle = await rig.host.ask("start", goal=script.goal)
    first = await _attempt(rig, 1)
    victim, survivor = sorted(rig.hosts, key=lambda host: host.process.pid != first["pid"])
    await asyncio.sleep(_KILL_AFTER_SECONDS)
    victim.process.kill()
    killed = time.time()
    second = await _attempt(rig, 2)
    await survivor.ask("finish", goal=script.goal, handle=handle)
    figures = {RESUMED: second["at"] - killed, "kill to answer, s": time.time() - killed}
    lost = await survivor.ask("workers_lost", handles=[handle])
    return figures if lost is None else figures | {LOST: lost}


async def _attempt(rig: Rig, number: int) -> dict[str, float]:
    """Which process made that attempt at the hanging read, and when."""
    file, deadline = rig.folder / HANGS_FILE, time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        if file.exists() and len(lines := file.read_text().splitlines()) >= number:
            return dict(json.loads(lines[number - 1]))
        await asyncio.sleep(0.05)
    raise Failed(f"{rig.host.name} made no attempt {number} in {_PATIENCE_SECONDS} s.")
