"""Holds a tenant's runs in a queue while it has `max_runs` open."""

import time

from handrail.activities.session import Session
from handrail.engine import events as ev
from handrail.store import runs

# A run that ends wakes the next; this is for a wake-up that gets lost, or a raised limit.
_LOOK_AGAIN_SECONDS = 60


def _slots(session: Session) -> int | None:
    start = session.state.start
    tenant = session.services.config.tenants.get(start.tenant)
    return tenant.max_runs if tenant and not start.depth else None


async def admit(session: Session) -> None:
    state, tenant, slots = session.state, session.state.start.tenant, _slots(session)
    if slots and not await session.transact(lambda db: runs.take_slot(db, state.id, tenant, slots)):
        if (reason := f"tenant {tenant} is at its limit of {slots} open runs") != state.delay:
            session.record(ev.Delayed(reason=reason))
        return session.wait_until(time.time() + _LOOK_AGAIN_SECONDS)
    session.record(ev.Admitted())
    await wake_next(session)


async def wake_next(session: Session) -> None:
    if _slots(session):
        tenant = session.state.start.tenant
        if first := await session.services.store.read(runs.first_in_queue, tenant):
            await session.services.wake(first)
