"""Totals for the console's overview."""

from collections import Counter
from collections.abc import Collection
from itertools import groupby

import sqlalchemy as sa

from handrail.engine import events as ev
from handrail.store.tables import events, runs

DAY_SECONDS = 86400

Tenants = Collection[str] | None
"""None stands for all."""


def by_status(db: sa.Connection, tenants: Tenants) -> Counter[str]:
    query = sa.select(runs.c.status, sa.func.count()).where(_of(tenants)).group_by(runs.c.status)
    return Counter({row[0]: row[1] for row in db.execute(query)})


def by_day(db: sa.Connection, tenants: Tenants, start: float) -> Counter[tuple[int, str]]:
    """Runs by their status, and the whole days from `start` to their own start."""
    day = sa.cast(sa.func.floor((runs.c.created_at - start) / DAY_SECONDS), sa.Integer).label("day")
    query = sa.select(day, runs.c.status, sa.func.count())
    query = query.where(_of(tenants), runs.c.created_at >= start).group_by(day, runs.c.status)
    return Counter({(day, status): count for day, status, count in db.execute(query)})


def waits(db: sa.Connection, tenants: Tenants, *, latest: int) -> list[float]:
    """The seconds that each request of the `latest` runs waited, until its last decision."""
    ids = sa.select(runs.c.id).where(_of(tenants)).order_by(runs.c.created_at.desc()).limit(latest)
    kinds = (ev.Requested.KIND, ev.Decided.KIND)
    query = sa.select(events.c.run_id, events.c.kind, events.c.at)
    query = query.where(events.c.run_id.in_(ids), events.c.kind.in_(kinds))
    rows = db.execute(query.order_by(events.c.run_id, events.c.seq))
    found: dict[tuple[str, float], float] = {}
    for run_id, of_run in groupby(rows, key=lambda row: row.run_id):
        asked_at = 0.0
        for _, kind, at in of_run:
            if kind == ev.Requested.KIND:
                asked_at = at
            else:
                found[run_id, asked_at] = at - asked_at
    return list(found.values())


def _of(tenants: Tenants) -> sa.ColumnElement[bool]:
    return sa.true() if tenants is None else runs.c.tenant.in_(tenants)
