"""What Handrail's runs hold while they wait for a person."""

import asyncio
import time

import psutil
from temporalio.client import Client as Temporal

from benchmarks.side_by_side.contenders.handrail import AGENT, app
from benchmarks.side_by_side.lab import Failed, Lab, say
from benchmarks.side_by_side.options import Options
from benchmarks.side_by_side.report import Row, Target
from benchmarks.side_by_side.storage import store_bytes
from benchmarks.side_by_side.workload import Script
from handrail import Client

SLOTS, MEMORY = "pending activities", "worker's resident MB"
_AT_ONCE = 50
_GRACE_SECONDS = 5


async def waiting(lab: Lab, options: Options, row: Row) -> None:
    row.about = "Handrail's runs, each with a question for a person"
    sizes = {f"{count} runs": count for count in (options.waiting_runs, 10 * options.waiting_runs)}
    runs: list[str] = []
    # The client is in this process, so that the memory measured is the worker's alone.
    async with lab.rig("handrail") as rig, Client(rig.config, app=app) as client:
        empty, _ = store_bytes(rig)
        for subject, count in sizes.items():
            say(f"  {subject} (pid {rig.host.process.pid})")
            while missing := min(count - len(runs), _AT_ONCE):
                runs += await _park(client, missing)
            async with client.temporal() as temporal:
                held = await _in_temporal(temporal, runs)
            stored = sum(history for _, history in held) + store_bytes(rig)[0] - empty
            figures = {
                SLOTS: sum(pending for pending, _ in held),
                MEMORY: psutil.Process(rig.host.process.pid).memory_info().rss / 1e6,
                "stored bytes/run": round(stored / count),
            }
            row.add(subject, figures)
    few, many = sizes
    growth = row.ratio(MEMORY, many, few)
    row.targets += [
        Target("activity slots held", row.figure(SLOTS, many), "at most", 0),
        Target(f"worker's memory with {many} over that with {few}", growth, "at most", 1.5),
    ]


async def _park(client: Client, count: int) -> list[str]:
    goals = [Script(steps=1, asks=True).goal for _ in range(count)]
    started = await asyncio.gather(*(client.run(AGENT, goal) for goal in goals))
    for each in started:
        try:
            run = await client.wait(each.id, timeout="5m")
        except TimeoutError:
            run = await client.show(each.id)
        if [request.kind for request in run.requests] != ["question"]:
            raise Failed(f"Run {run.id} asks no question. It is {run.status}: {run.status_text}")
    return [run.id for run in started]


async def _in_temporal(temporal: Temporal, runs: list[str]) -> list[tuple[int, int]]:
    """For each run, its pending activities and its history's size."""
    turns = asyncio.Semaphore(_AT_ONCE)
    # A run shows as waiting a moment before the activity that stored this has returned.
    deadline = time.monotonic() + _GRACE_SECONDS

    async def look(run: str) -> tuple[int, int]:
        async with turns:
            while True:
                found = (await temporal.get_workflow_handle(run).describe()).raw_description
                pending = len(found.pending_activities)
                if not pending or time.monotonic() > deadline:
                    return pending, found.workflow_execution_info.history_size_bytes
                await asyncio.sleep(0.1)

    return await asyncio.gather(*map(look, runs))
