"""One chaos run, from the first process to the figures."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from benchmarks.chaos import audit, plan
from benchmarks.chaos.cluster import running_cluster
from benchmarks.chaos.faults import Saboteur, Strike
from benchmarks.chaos.judge import Booking, Evidence, judge
from benchmarks.chaos.model import CALL_COST, Clerk
from benchmarks.chaos.people import People
from handrail.client import Client
from handrail.evals.scripted_model import ScriptedModel
from handrail.evidence.signing import signing_key
from handrail.gateway.identity import SCOPES, issue_token
from handrail.remote import RemoteClient

_MOST_OPEN = 60
_STALL_SECONDS = 120  # With no run ending for this long, those still open are stuck.


async def trial(folder: Path, *, seed: int, runs: int, workers: int, faults: int) -> dict[str, Any]:
    began, jobs = time.monotonic(), plan.jobs(seed, runs)
    # A job takes three calls, so about a third of the capped ones cannot finish.
    cap = round(2 * CALL_COST * sum(job.tenant == plan.CAPPED_TENANT for job in jobs), 2)

    def say(progress: str) -> None:
        print(f"{time.monotonic() - began:5.0f} s  {progress}", file=sys.stderr, flush=True)

    async with AsyncExitStack() as held:
        model = held.enter_context(ScriptedModel(clerk := Clerk(jobs)))
        cluster = await held.enter_async_context(
            running_cluster(folder, workers=workers, model_url=model.url, cap=cap)
        )
        config = cluster.config
        token = issue_token(config, signing_key(config), "operator", scopes=SCOPES, tenants=["*"])
        apis = [await held.enter_async_context(RemoteClient(u, token)) for u in cluster.gateways]
        people = People(apis, cluster.receiver)
        say("the cluster is up")

        async with asyncio.TaskGroup() as tasks:
            attending = tasks.create_task(people.attend())
            saboteur = Saboteur(cluster, clerk, people, tasks)
            for n, fault in enumerate(plan.faults(seed, faults)):
                # Each fault has its own share of the jobs, so that there is always work to hit.
                share = jobs[runs * n // faults : runs * (n + 1) // faults]
                if not await _open_runs_fall_to(max(_MOST_OPEN - len(share), 0), people):
                    break
                await saboteur.take_aim(fault)
                starting = asyncio.gather(*map(people.start, share))
                await _until(lambda: bool(people.open), or_done=starting)
                await asyncio.gather(saboteur.strike(fault), starting)
                say(f"{fault.kind:17} {len(people.jobs)} runs started, {len(people.open)} open")
            await _open_runs_fall_to(0, people)
            attending.cancel()
        say(f"{len(people.open)} runs are open; checking bundles and histories")

        client = await held.enter_async_context(Client(config))
        evidence = Evidence(
            bookings=[Booking(**record) for record in audit.records(folder, "bookings")],
            approvals=people.approvals,
            accounts=await audit.accounts(client, people.jobs),
            billed=clerk.billed(plan.CAPPED_TENANT),
            cap=cap,
        )
        say("all are checked")
        services = [*cluster.workers, *cluster.gateways.values()]
        crashed = [f"{each.name}, {each.crashes} times" for each in services if each.crashes]

    tool_of = {write.ref: write.tool for job in jobs for write in job.writes}
    endings = ("stopped at the cap" if a.stopped_at_cap else a.status for a in evidence.accounts)
    return {
        "seed": seed,
        "seconds": round(time.monotonic() - began),
        "runs": Counter(endings),
        "bookings": Counter(tool_of[booking.ref] for booking in evidence.bookings),
        "decisions": people.tally,
        "model": {"errors": clerk.errors_served, "billed": evidence.billed, "cap": cap},
        "faults": _by_kind(saboteur.strikes, audit.records(folder, "requests")),
        "findings": judge(evidence) | {"crashed by itself": crashed},
    }


async def _until(holds: Callable[[], bool], *, or_done: asyncio.Future[Any]) -> None:
    while not holds() and not or_done.done():  # noqa: ASYNC110
        await asyncio.sleep(0.02)


async def _open_runs_fall_to(count: int, people: People) -> bool:
    """False if they stop falling."""
    last, since = len(people.open), time.monotonic()
    while (now := len(people.open)) > count:
        if now < last:
            last, since = now, time.monotonic()
        if time.monotonic() - since > _STALL_SECONDS:
            return False
        await asyncio.sleep(0.1)
    return True


def _by_kind(strikes: list[Strike], requests: list[dict[str, Any]]) -> dict[str, dict[str, int]]:
    def hit_a_write(strike: Strike) -> bool:
        return strike.kind != "model_errors" and any(
            request["arrived"] <= strike.at <= request["answered"]
            for request in requests
            if strike.pid in (None, request["pid"])
        )

    return {
        kind: {
            "count": len(of_kind := [strike for strike in strikes if strike.kind == kind]),
            "with runs open": sum(strike.open_runs > 0 for strike in of_kind),
            "during a write": sum(map(hit_a_write, of_kind)),
        }
        for kind in plan.FAULT_WEIGHTS
    }
