"""Takes a run as far as one activity should: policy names each step, and this carries it out."""

import time
from contextlib import suppress
from typing import assert_never

from temporalio import activity

from handrail import limits
from handrail.activities import (
    admission,
    builtin_calls,
    change_sets,
    children,
    endings,
    ledger_rows,
    reads,
    recharging,
    thinking,
    undoing,
    writes,
)
from handrail.activities.session import Interrupted, Session
from handrail.engine import events as ev
from handrail.engine import policy, protocol
from handrail.engine.protocol import Next
from handrail.engine.requests import describe
from handrail.engine.views import view
from handrail.store import ledger, runs

# Temporal's cost is per activity, so quick steps share one. Watchers see them when it ends.
# A busy worker lets it go on for longer: its steps are slower, and more activities would slow them.
_SHARE_SECONDS, _SECONDS_PER_NEIGHBOUR, _LONGEST_SHARE_SECONDS = 2, 0.5, 10
_SHARE_TURNS = 20
_SHARE_BYTES = 128 * limits.KB
_LISTED_EFFECTS = 50


async def proceed(session: Session, *, writing: bool, crowd: int) -> Next:
    """With `writing`, do one write and nothing else. Without, do anything but a write.

    `crowd` is how many activities this worker is running.
    """
    state = session.state
    arrived = state.unserved is not None and _serves(session, state.unserved)
    if arrived:
        session.record(ev.Served())
    await _catch_up(session)
    seconds = min(_SHARE_SECONDS + _SECONDS_PER_NEIGHBOUR * (crowd - 1), _LONGEST_SHARE_SECONDS)
    share = _Share(session, seconds, writing=writing)
    while True:
        if session.cancel_flag and not state.cancel and not state.end:
            session.record(session.cancel_flag)
            session.wait = None
        step = session.wait or policy.next_step(state, time.time())
        if isinstance(step, policy.Wait | policy.Close):
            return await _rest(session, step)
        # An arrival is reported before any work, which may take hours.
        if arrived or not share.take(step):
            return Next(
                do="write" if policy.may_write(state, step) else "advance",
                summary=_summary(session, step),
                queue=policy.queue_of(state, step),
            )
        with suppress(Interrupted):
            await _carry_out(session, step)


class _Share:
    """How much of a run one activity takes on."""

    def __init__(self, session: Session, seconds: float, *, writing: bool) -> None:
        self._session = session
        self._writing = writing
        self._until = time.monotonic() + seconds
        self._first_turn = session.state.turn
        self._over = False
        self._steps = 0

    def take(self, step: policy.Work) -> bool:
        session = self._session
        if session.state.attempt:
            return True
        if session.added_bytes > _SHARE_BYTES or children.spawned(session):
            return False
        if isinstance(step, policy.Record):
            return True
        writes = policy.may_write(session.state, step)
        if writes != self._writing or (self._steps and self._is_spent()):
            return False
        if not _serves(session, policy.queue_of(session.state, step)):
            return False
        self._steps += 1
        # An admission is reported at once, so that a run does not show as queued while it works.
        self._over = writes or isinstance(step, policy.Admit)
        return True

    def _is_spent(self) -> bool:
        return (
            self._over
            or self._session.signalled
            or time.monotonic() > self._until
            or self._session.state.turn - self._first_turn > _SHARE_TURNS
            or activity.is_worker_shutdown()
        )


def _serves(session: Session, queue: str) -> bool:
    main = session.services.config.task_queue
    return activity.info().task_queue == protocol.task_queue(main, queue)


async def _catch_up(session: Session) -> None:
    if (attempt := activity.info().attempt) > 1 and not session.state.end:
        session.record(ev.WorkerLost(attempt=attempt - 1))
    if session.was_reset and not session.state.end:
        rows = await session.services.store.read(runs.family_effects, session.state.id)
        effects = tuple(
            describe(row.tool, row.arguments) + " (outcome unknown)" * (row.state != "succeeded")
            for row in rows[-_LISTED_EFFECTS:]
            if row.state in ledger.HOLDING
        )
        session.record(ev.WasReset(execution=session.writer.execution, effects=effects))
        await recharging.recharge(session)
    await ledger_rows.take_late_result(session)


async def _carry_out(session: Session, step: policy.Work) -> None:
    match step:
        case policy.Record(event):
            return session.record(event)
        case policy.Admit():
            await recharging.recharge(session)
            return await admission.admit(session)
        case policy.Think():
            return await thinking.think(session)
        case policy.Compact():
            return await thinking.compact(session)
        case policy.Read(calls):
            return await reads.read(session, calls)
        case policy.Propose(call):
            return change_sets.propose(session, call)
        case policy.Preview(call):
            return await change_sets.preview(session, call)
        case policy.AskApproval(calls):
            return await change_sets.ask_approval(session, calls)
        case policy.Write(call):
            return await writes.write(session, call)
        case policy.GoOn(call):
            go_on = writes.go_on if session.state.terms(call).writes else reads.go_on
            return await go_on(session, call)
        case policy.Reconcile(call):
            return await ledger_rows.reconcile(session, call)
        case policy.Settle(call):
            return await ledger_rows.settle(session, call)
        case policy.Undo():
            return await undoing.undo_next(session)
        case policy.Builtin(call):
            return await builtin_calls.carry_out(session, call)
        case policy.Collect():
            return await children.collect(session)
    assert_never(step)


async def _rest(session: Session, step: policy.Wait | policy.Close) -> Next:
    if isinstance(step, policy.Wait):
        seconds = None if step.until is None else round(max(step.until - time.time(), 0.01), 3)
        return Next(do="wait", seconds=seconds)
    if not session.added:  # Otherwise the end is not in the store yet.
        await endings.announce(session.services, view(session.state))
    return Next(do="close")


def _summary(session: Session, step: policy.Work) -> str:
    match step:
        case policy.Write(call) | policy.Builtin(call):
            return f"undo {call.tool}" if call.undo else call.tool
        case policy.GoOn(call):
            return f"go on with {call.tool}"
        case policy.Preview(call):
            return f"preview {call.tool}"
        case policy.Read(calls):
            return ", ".join(dict.fromkeys(call.tool for call in calls))[:200]
    return f"step {session.state.turn + 1} on {session.state.model}"
