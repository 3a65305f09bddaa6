"""Gathers the evidence once the faults are over."""

import asyncio
import json
from pathlib import Path
from typing import Any

from benchmarks.chaos.judge import Account
from benchmarks.chaos.plan import CAPPED_TENANT, Job
from handrail.client import Client
from handrail.errors import HandrailError
from handrail.evidence.bundles import write_bundle
from handrail.evidence.signing import public_key_of, signing_key
from handrail.evidence.verifying import verify
from handrail.receipts import receipt_of


def records(folder: Path, name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


async def accounts(client: Client, jobs: dict[str, Job]) -> list[Account]:
    (folder := client.config.root / "bundles").mkdir()
    key, turns = signing_key(client.config), asyncio.Semaphore(4)

    async def account(run: str, job: Job) -> Account:
        async with turns:
            receipt = receipt_of(record := await client.record(run))
            write_bundle(record, key, file := folder / f"{run}.bundle")
            found = await verify(file, public_key=public_key_of(key))
            try:
                errors = [replayed.error for replayed in await client.replay(run)]
            except HandrailError as error:
                errors = [str(error)]
        return Account(
            run=run,
            status=receipt.run.status,
            status_text=receipt.run.status_text,
            is_capped=job.tenant == CAPPED_TENANT,
            owed=tuple(write.ref for write in job.writes if job.approve),
            outcomes={c.arguments["ref"]: c.outcome for c in receipt.calls if "ref" in c.arguments},
            bundle_problem=found.problem or " ".join(receipt.gaps) or None,
            replay_problem=next(filter(None, errors), None),
        )

    return await asyncio.gather(*(account(run, job) for run, job in jobs.items()))
