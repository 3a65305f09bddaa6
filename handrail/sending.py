"""Sends a command as a signal, and reads its verdict from the store."""

import asyncio
import time
from contextlib import suppress
from typing import Any, Literal

from sqlalchemy import Connection
from temporalio.client import Client as Temporal

from handrail.config import Config
from handrail.connection import unless_missing
from handrail.engine import events as ev
from handrail.engine.commands import parse
from handrail.engine.decisions import identified, judge
from handrail.engine.protocol import Launch
from handrail.engine.requests import unknown_outcome
from handrail.engine.views import Run, view
from handrail.errors import Refused
from handrail.evidence.timeline import who
from handrail.results import Verdict
from handrail.starting import ensure_started, start_workflow, stored_position, stored_state
from handrail.store import Store, journal, ledger, runs
from handrail.store.lookout import Glance

_REOPENED = {"end": None, "cancel": None, "admitted": False}


async def send(
    temporal: Temporal,
    config: Config,
    store: Store,
    run: Run,
    verb: str,
    payload: dict[str, Any],
    *,
    patience: float,
) -> Verdict:
    """Raises `Refused`. There is never a second way of sending, as the first may yet arrive."""
    command = parse(verb, [payload])
    after = (await store.read(journal.head_of, run.id)).seq

    async def as_things_stand() -> ev.Commanded:
        return judge(await store.read(stored_state, run.id), verb, [payload], time.time())

    await ensure_started(temporal, config, store, run.id)
    delivered = await _signal(temporal, run.id, verb, payload)
    if not delivered and (await store.read(runs.get, run.id)).ended:
        if isinstance(verdict := await as_things_stand(), ev.CommandRefused):
            return await _conclude(store, run, verdict)
        await _reopen(temporal, config, store, run, payload)
    elif not delivered:
        raise Refused("The run's workflow has closed, and no worker has recorded that yet.")
    # The workflow sets this flag too, but a worker that comes back may begin a write first.
    if verb == "cancel" and isinstance(cancel := await as_things_stand(), ev.CancelRequested):
        await store.write(journal.flag_cancel, run.id, cancel)

    if found := await _verdict(store, run.id, str(command.command), after, patience):
        return await _conclude(store, run, found)
    return _queued(await store.read(runs.get, run.id), await as_things_stand())


async def _verdict(
    store: Store, run_id: str, command: str, after: int, patience: float
) -> ev.Event | None:
    def has_moved(glance: Glance) -> bool:
        return glance.seq != seen

    seen = after
    with suppress(TimeoutError):
        async with asyncio.timeout(patience):
            while glance := await store.lookout.until(run_id, has_moved):
                seen = glance.seq
                if found := await store.read(journal.verdict, run_id, command, after):
                    return found
    return await store.read(journal.verdict, run_id, command, after)


async def _signal(temporal: Temporal, run_id: str, verb: str, payload: dict[str, Any]) -> bool:
    with unless_missing():
        await temporal.get_workflow_handle(run_id).signal(verb, payload)
        return True
    return False


async def _reopen(
    temporal: Temporal, config: Config, store: Store, run: Run, payload: dict[str, Any]
) -> None:
    """A new execution under the same id, from the store's record, with `resume` in its inbox."""
    state, head = await store.read(stored_position, run.id)
    launch = Launch(state=state, head=head, lost_after=config.lost_after)
    await start_workflow(
        temporal, config, launch, start_signal="resume", start_signal_args=[payload]
    )

    def show_as_queued(db: Connection) -> None:
        if journal.head_of(db, run.id) == head:  # No worker has taken it up meanwhile.
            runs.update(db, view(state.model_copy(update=_REOPENED)))

    await store.write(show_as_queued)


async def _conclude(store: Store, run: Run, event: ev.Event) -> Verdict:
    status: Literal["accepted", "unchanged"] = "accepted"
    text = "accepted"
    if isinstance(event, ev.CommandRefused):
        if not event.harmless:
            raise Refused(event.reason)
        status, text = "unchanged", event.reason
    return Verdict(status=status, text=text, run=await store.read(runs.get, run.id))


def _queued(run: Run, forecast: ev.Commanded) -> Verdict:
    text = "queued: it takes effect, once, when a worker next takes the run up."
    if isinstance(forecast, ev.CommandRefused) and not forecast.harmless:
        text = f"queued, but as things stand it will be refused: {forecast.reason}"
        return Verdict(status="queued", text=text, run=run, doomed=True)
    return Verdict(status="queued", text=text, run=run)


async def resolve_closed(store: Store, run: Run, payload: dict[str, Any]) -> Verdict | None:
    """Settle an unknown outcome of a closed run in the ledger. None if it has no such request."""
    command = identified(await store.read(stored_state, run.id), "resolve", [payload])
    for row in await store.read(ledger.of_run, run.id):
        if unknown_outcome(row.tool, row.arguments, row.doubt()).id != command.request.strip():
            continue
        happened, by = bool(command.happened), who(command.actor)
        said = f"According to {by}, it {'happened' if happened else 'did not happen'}."
        result = ev.Content(text=command.result or said)
        now: ledger.LedgerRow | None = row
        if row.state in ledger.UNSETTLED:
            now = await store.write(
                ledger.resolve, row.key, row.attempt, happened=happened, by=by, result=result
            )
        if now is None or (now.state != "not_performed") != happened:
            raise Refused(f"Request {command.request} was already settled otherwise.")
        run = await store.read(runs.get, run.id)
        if row.state in ledger.UNSETTLED:
            return Verdict(status="accepted", text="accepted", run=run)
        return Verdict(status="unchanged", text="It was already settled in that way.", run=run)
    return None
