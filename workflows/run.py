"""The one workflow type. It hands a run to activities, and judges the signals that come between.

Histories of released versions must replay for ever: guard any change to the commands that this
file issues with `workflow.patched()`.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    CancelledError,
    TimeoutType,
    WorkflowAlreadyStartedError,
)
from temporalio.exceptions import TimeoutError as TimedOut

from handrail import search_attributes
from handrail.engine import events as ev
from handrail.engine import protocol
from handrail.engine.chain import Entry
from handrail.engine.decisions import judge
from handrail.engine.fold import apply, fold
from handrail.engine.protocol import Handoff, Interruption, Launch, Next, Progress, Rest
from handrail.engine.state import State
from handrail.engine.terms import MAIN_QUEUE
from handrail.engine.views import Run, view
from handrail.workflows import display

RETRIES = RetryPolicy(
    initial_interval=timedelta(milliseconds=200),
    maximum_interval=timedelta(seconds=30),
    maximum_attempts=20,
)
LONGEST_ACTIVITY = timedelta(hours=50)  # a preview and a write, each at the longest time-out
HANDOFF_BYTES = 128 * 1024
UNSERVED_AFTER = timedelta(seconds=3)
LOOK_AGAIN_SECONDS = 60  # A queue's worker wakes its runs; this is for a wake-up that gets lost.
GO_ON = Next(do="advance", summary="go on")


@workflow.defn(name=protocol.WORKFLOW)
class RunWorkflow:
    def __init__(self) -> None:
        self.state: State
        self.inbox: deque[tuple[str, Sequence[Any]]] = deque()
        self.unsent: list[Entry] = []
        self.woken = False
        self.losses = 0
        self.cancelled_in_temporal = False

    @workflow.run
    async def run(self, launch: Launch) -> Any:
        working = asyncio.create_task(self.work(launch))
        while not working.done():
            try:
                await asyncio.shield(working)
            except asyncio.CancelledError:
                # Temporal's own cancel takes the same orderly path as the signal.
                self.cancelled_in_temporal = True
                self.inbox.append(("cancel", []))
        if successor := working.result():
            workflow.continue_as_new(successor)
        return self.outcome()

    async def work(self, launch: Launch) -> Launch | None:
        """Returns when the run has ended, or with the input to continue as new."""
        if launch.order:
            launch = await self.call(protocol.ENROL, launch.order, Launch, launch.lost_after, GO_ON)
        self.launch, self.head, self.unsent = launch, launch.head, list(launch.entries)
        self.state = launch.folded()
        if not launch.state and not launch.needs_slot:
            self.record(ev.Admitted())
        step = Next(do="advance", summary="start")
        while True:
            self.take_commands()
            if self.unsent and (step.do in ("wait", "close") or step.queue != MAIN_QUEUE):
                step = GO_ON
            display.publish(self.state)
            if step.do == "close":
                return None
            if step.do == "wait":
                await self.wait(step.seconds)
                step = GO_ON
            elif workflow.info().is_continue_as_new_suggested() and not self.inbox:
                place = {"state": self.state, "head": self.head, "entries": tuple(self.unsent)}
                return launch.model_copy(update=place)
            else:
                step = await self.hand_off(step)

    def take_commands(self) -> None:
        room = HANDOFF_BYTES
        while self.inbox and room > 0:
            self.record(judge(self.state, *self.inbox.popleft(), workflow.time()))
            room -= len(self.unsent[-1].model_dump_json().encode())

    def record(self, event: ev.Event) -> None:
        entry = Entry.of(event, at=workflow.time(), salt=workflow.uuid4().hex)
        apply(self.state, event, entry.at)
        self.unsent.append(entry)

    async def wait(self, seconds: float | None) -> None:
        with suppress(TimeoutError):
            await workflow.wait_condition(
                lambda: bool(self.inbox) or self.woken,
                timeout=seconds,
                timeout_summary=display.timer_summary(self.state),
            )

    async def hand_off(self, step: Next) -> Next:
        if step.queue == self.state.unserved:
            await self.wait(LOOK_AGAIN_SECONDS)
            if self.inbox:
                return step
        self.woken = False
        handoff = Handoff(head=self.head, entries=tuple(self.unsent))
        running = self.call(step.do, handoff, Progress, self.launch.lost_after, step)
        await self.interrupt_on_signal(running, handoff)
        try:
            progress: Progress = await running
        except ActivityError as error:
            return self.unserved(step, error) if _found_no_worker(error) else self.give_up(error)
        if step.queue != MAIN_QUEUE and not self.state.unserved:
            self.losses = 0
        self.head, self.unsent = progress.head, []
        fold(progress.entries, self.state)
        if progress.child:
            await self.start_child(progress.child)
        if progress.entries and progress.next.do in ("wait", "close"):
            # The store takes only what history holds, so the last activity could not commit these.
            rest = Rest(head=self.head, run=view(self.state))
            return progress.next if await self.tell_store(protocol.COMMIT, rest) else GO_ON
        return progress.next

    def call(
        self, name: str, argument: Any, result: type, lost_after: float, step: Next
    ) -> workflow.ActivityHandle[Any]:
        return workflow.start_activity(
            name,
            argument,
            result_type=result,
            summary=step.summary,
            task_queue=protocol.task_queue(workflow.info().task_queue, step.queue),
            # Signals are judged between activities, so none may wait long for an absent worker.
            schedule_to_start_timeout=None if step.queue == MAIN_QUEUE else UNSERVED_AFTER,
            start_to_close_timeout=LONGEST_ACTIVITY,
            heartbeat_timeout=timedelta(seconds=lost_after),
            retry_policy=RETRIES,
        )

    def cancel_in_inbox(self) -> ev.CancelRequested | None:
        now = workflow.time()
        verdicts = (judge(self.state, *each, now) for each in self.inbox if each[0] == "cancel")
        return next((each for each in verdicts if isinstance(each, ev.CancelRequested)), None)

    async def interrupt_on_signal(self, running: asyncio.Future[Any], handoff: Handoff) -> None:
        """Let the running activity wind down by itself, so that nothing that it did is lost."""
        for news in (lambda: self.inbox, self.cancel_in_inbox):
            await workflow.wait_condition(lambda: running.done() or bool(news()))  # noqa: B023
            if running.done():
                return
            cancel = self.cancel_in_inbox()
            await self.tell_store(protocol.INTERRUPT, Interruption(seq=handoff.seq, cancel=cancel))
            if cancel:
                return

    async def tell_store(self, name: str, argument: Any) -> bool:
        """A short cut that may fail: the next activity sees to the same."""
        try:
            return bool(
                await workflow.execute_local_activity(
                    name,
                    argument,
                    start_to_close_timeout=timedelta(minutes=1),
                    retry_policy=RetryPolicy(maximum_attempts=3),
                )
            )
        except (ActivityError, ApplicationError, TimedOut):
            return False

    def unserved(self, step: Next, error: ActivityError) -> Next:
        if error.cause and error.cause.__cause__:  # An earlier attempt had begun.
            self.losses += 1
            self.record(ev.WorkerLost(attempt=self.losses))
            if self.losses >= RETRIES.maximum_attempts:
                return self.give_up(error)
        if self.state.unserved != step.queue:
            self.record(ev.Unserved(queue=step.queue))
        return step

    def give_up(self, error: ActivityError) -> Next:
        reason = f"No worker could go on with the run: {error.cause or error}"
        if self.state.end:
            raise ApplicationError(reason, type="Infrastructure", non_retryable=True)
        self.record(ev.Finished(status="failed", error=reason, cause="infrastructure"))
        return GO_ON

    async def start_child(self, child: Launch) -> None:
        with suppress(WorkflowAlreadyStartedError):
            await workflow.start_child_workflow(
                protocol.WORKFLOW,
                child,
                # A child must outlive its parent's continue-as-new. A cancel reaches it by signal.
                parent_close_policy=workflow.ParentClosePolicy.ABANDON,
                **search_attributes.start_options(child.folded()),
            )

    def outcome(self) -> Any:
        end = self.state.end
        assert end
        if end.status == "failed":
            raise ApplicationError(str(end.error), type="RunFailed", non_retryable=True)
        if end.status == "cancelled" and self.cancelled_in_temporal:
            raise CancelledError(str(end.error))
        return {"status": end.status, "output": end.output}

    # No handler has a typed payload: the SDK would drop a mistyped signal without a word, and an
    # empty one would fail the workflow task for ever. `judge` reads whatever was sent.

    @workflow.signal(description='{"request": "a7-…", "by": "your name"}, or "a7-…" alone')
    def approve(self, *payload: Any) -> None:
        self.inbox.append(("approve", payload))

    @workflow.signal(description='{"request": "a7-…", "by": "your name", "reason": "why"}')
    def reject(self, *payload: Any) -> None:
        self.inbox.append(("reject", payload))

    @workflow.signal(description='{"request": "q7-…", "by": "your name", "value": "the answer"}')
    def answer(self, *payload: Any) -> None:
        self.inbox.append(("answer", payload))

    @workflow.signal(description='{"request": "u1-…", "by": "your name", "happened": true}')
    def resolve(self, *payload: Any) -> None:
        self.inbox.append(("resolve", payload))

    @workflow.signal(description='{"by": "your name", "reason": "why", "undo": false}')
    def cancel(self, *payload: Any) -> None:
        self.inbox.append(("cancel", payload))

    @workflow.signal(description='{"by": "your name"}')
    def pause(self, *payload: Any) -> None:
        self.inbox.append(("pause", payload))

    @workflow.signal(description='{"by": "your name"}')
    def resume(self, *payload: Any) -> None:
        self.inbox.append(("resume", payload))

    @workflow.signal(description='{"message": "…", "model": "large", "budget": {"steps": 40}}')
    def steer(self, *payload: Any) -> None:
        self.inbox.append(("steer", payload))

    @workflow.signal(dynamic=True)
    def other_signal(self, name: str, payload: Sequence[RawValue]) -> None:
        if name == protocol.WAKE:
            self.woken = True
        else:
            self.inbox.append((name, [_decoded(raw) for raw in payload]))

    @workflow.update(name="approve", description="As the signal, but shows a refusal at once")
    def approve_now(self, *payload: Any) -> str:
        return self.accept("approve", payload)

    @workflow.update(name="reject", description="As the signal, but shows a refusal at once")
    def reject_now(self, *payload: Any) -> str:
        return self.accept("reject", payload)

    @workflow.update(name="answer", description="As the signal, but shows a refusal at once")
    def answer_now(self, *payload: Any) -> str:
        return self.accept("answer", payload)

    @workflow.update(name="resolve", description="As the signal, but shows a refusal at once")
    def resolve_now(self, *payload: Any) -> str:
        return self.accept("resolve", payload)

    @approve_now.validator
    @reject_now.validator
    @answer_now.validator
    @resolve_now.validator
    def refuse_at_once(self, *payload: Any) -> None:
        update = workflow.current_update_info()
        assert update
        verdict = judge(self.state, update.name, payload, workflow.time())
        if isinstance(verdict, ev.CommandRefused) and not verdict.harmless:
            raise ApplicationError(verdict.reason)

    def accept(self, verb: str, payload: Sequence[Any]) -> str:
        self.inbox.append((verb, payload))
        return "accepted"

    @workflow.query(name=protocol.STATUS_QUERY, description="Status, spend and open requests")
    def status(self) -> Run:
        return view(self.state)


def _found_no_worker(error: ActivityError) -> bool:
    return isinstance(error.cause, TimedOut) and error.cause.type == TimeoutType.SCHEDULE_TO_START


def _decoded(raw: RawValue) -> Any:
    try:
        return workflow.payload_converter().from_payload(raw.payload)
    except (KeyError, RuntimeError, ValueError):
        return raw.payload.data
