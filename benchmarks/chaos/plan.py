"""What the seed decides: the jobs, and the order and aim of the faults."""

import random
from dataclasses import dataclass

OPEN_TENANT, CAPPED_TENANT = "open", "capped"

LOST_AFTER_SECONDS = 3
FREEZE_SECONDS = 5
# Longer than a freeze: only a receiver that honours keys can refuse a request that is past it.
WRITE_SECONDS = 10

FAULT_WEIGHTS = {
    "kill_worker": 5,
    "freeze_worker": 4,
    "restart_temporal": 2,
    "restart_postgres": 3,
    "restart_gateway": 2,
    "model_errors": 4,
}
_TOOLS = ("idempotent", "reconciled", "plain")


@dataclass(frozen=True)
class Write:
    tool: str
    ref: str
    """Names one intended effect. Jobs share a `ref` only under a business key."""
    cents: int


@dataclass(frozen=True)
class Job:
    name: str
    tenant: str
    approve: bool
    writes: tuple[Write, ...]


@dataclass(frozen=True)
class Fault:
    kind: str
    ambush: str | None
    """Strike while the receiver holds a write that it has "booked" or will have "dropped"."""
    chance: float
    """From 0 to 1. It picks the moment and the victim, where no write does."""


def jobs(seed: int, count: int) -> list[Job]:
    dice = random.Random(f"jobs {seed}")
    made = []
    for n in range(count):
        # By position, so that even a short run has every sort of job.
        tenant = CAPPED_TENANT if n % 8 == 2 else OPEN_TENANT
        tools = [_TOOLS[n % 3], *dice.sample(_TOOLS, dice.random() < 0.3)]
        writes = [
            Write(tool, f"job-{n}.{i}", dice.randint(1, 9999)) for i, tool in enumerate(tools)
        ]
        if n % 8 < 2:  # Neighbours run at once, and race for one invoice.
            writes[-1] = Write("business_key", f"invoice-{n // 8}", 100 + n // 8)
        made.append(Job(f"job-{n}", tenant, approve=n % 11 != 5, writes=tuple(writes)))
    return made


def faults(seed: int, count: int) -> list[Fault]:
    """Each kind once and aimed at a write, then the rest by weight."""
    dice = random.Random(f"faults {seed}")
    first = dice.sample([*FAULT_WEIGHTS], len(FAULT_WEIGHTS))
    rest = dice.choices([*FAULT_WEIGHTS], [*FAULT_WEIGHTS.values()], k=count)
    aims = [dice.choice(("booked", "dropped")) for _ in first]
    aims += [dice.choice(("booked", "dropped", "")) for _ in rest]
    return [
        Fault(kind, None if kind == "model_errors" else aim or None, dice.random())
        for kind, aim in zip(first + rest, aims, strict=True)
    ][:count]
