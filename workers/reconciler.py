"""Mends what a crash or an operator left between the store and Temporal. Every worker runs one."""

import time
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime

from sqlalchemy import Connection
from temporalio.client import WorkflowExecution, WorkflowExecutionStatus
from temporalio.service import RPCError

from handrail import histories
from handrail.activities.services import Services, log
from handrail.engine import events as ev
from handrail.engine.chain import BrokenChain, Entry, Head, Link, extend
from handrail.engine.fold import fold
from handrail.engine.protocol import WORKFLOW
from handrail.engine.views import OPEN, Run, unserved_text, view
from handrail.errors import NotFound
from handrail.search_attributes import STATUS
from handrail.starting import ensure_started, stored_position
from handrail.store import archive, commits, journal, runs

_START_GRACE_SECONDS = 3  # Its own client is probably still starting it.
_OVERLAP_SECONDS = 30  # Temporal's index lags, and clocks differ.
_SWEEP_SECONDS = 600
_ORDERLY = (WorkflowExecutionStatus.COMPLETED, WorkflowExecutionStatus.CONTINUED_AS_NEW)


async def wake_unserved(services: Services, queues: Collection[str]) -> None:
    """Have the runs that found no worker on one of `queues` try again."""
    for run_id in await services.store.read(runs.waiting_for, "queue"):
        run = await services.store.read(runs.get, run_id)
        if run.status_text in map(unserved_text, queues):
            await services.wake(run.id)


class Reconciler:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._store = services.store
        self._temporal = services.temporal
        self._listed_until = 0.0
        self._swept_at = 0.0
        self._dealt_with: set[str] = set()
        self._started: set[str] = set()

    async def run_once(self) -> None:
        await self._finish_starts()
        await self._follow_executions()
        if time.time() - self._swept_at > _SWEEP_SECONDS:
            await self._close_vanished()
            self._swept_at = time.time()

    async def _finish_starts(self) -> None:
        waiting = await self._store.read(runs.never_taken_up, time.time() - _START_GRACE_SECONDS)
        for run_id in waiting:
            if run_id not in self._started:
                await ensure_started(self._temporal, self._services.config, self._store, run_id)
        self._started = set(waiting)

    async def _follow_executions(self) -> None:
        began = time.time()
        since = datetime.fromtimestamp(
            max(self._listed_until - _OVERLAP_SECONDS, 1), UTC
        ).isoformat()
        queue = self._services.config.task_queue.replace("\\", "\\\\").replace("'", "\\'")
        query = (
            f"WorkflowType = '{WORKFLOW}' AND TaskQueue = '{queue}' AND (CloseTime > '{since}' "
            f"OR (StartTime > '{since}' AND {STATUS.name} = 'waiting_human'))"
        )
        listed = set()
        async for execution in self._temporal.list_workflows(query):
            listed.add(mark := f"{execution.run_id}/{execution.status}")
            if mark not in self._dealt_with:
                with suppress(NotFound):  # Another store's run, or a firing that never became one.
                    await self._deal_with(execution)
        self._dealt_with, self._listed_until = listed, began

    async def _deal_with(self, execution: WorkflowExecution) -> None:
        run = await self._store.read(runs.get, execution.id)
        kept = (await self._store.read(archive.archived, run.id)).get(execution.run_id)
        if run.id != execution.id or kept:
            return
        if execution.close_time is None:
            # Reset to a wait, it runs no activity, and so would not find out that it was reset.
            if kept is None:
                await self._services.wake(run.id)
            return
        history = await histories.fetch(self._temporal, run.id, execution.run_id)
        if history is None:
            return
        latest = execution.status not in _ORDERLY and not run.ended
        if latest and await histories.latest_execution(self._temporal, run.id) == execution.run_id:
            try:
                recording = histories.read(history)
            except BrokenChain as error:
                log.error("Run %s cannot be corrected: %s", run.id, error)
            else:
                if recording.state:
                    await self._close(
                        view(recording.state), [*recording.links.values()], recording.head
                    )
        started = execution.start_time.timestamp()
        data = histories.to_bytes(history)
        await self._store.write(archive.keep, run.id, execution.run_id, started, data)

    async def _close_vanished(self) -> None:
        """Runs whose workflow was deleted, or closed and expired while no worker was up."""
        for run in await self._store.read(runs.search, statuses=OPEN):
            if await histories.latest_execution(self._temporal, run.id):
                continue
            if await self._store.read(runs.launch_of, run.id):
                continue
            state, head = await self._store.read(stored_position, run.id)
            error = "Its workflow is no longer in Temporal. `handrail resume` goes on with it."
            end = ev.Finished(status="failed", error=error, cause="terminated")
            entry = Entry.of(end, at=time.time(), salt=head.hash[:32])
            if not state.end:
                links = extend(head, [entry])
                await self._close(view(fold([entry], state)), links, links[0].head)

    async def _close(self, run: Run, links: list[Link], head: Head) -> None:
        def correct(db: Connection) -> str | None:
            journal.close(db, run.id, links, head)
            commits.publish(db, self._services.config, run)
            return runs.first_in_queue(db, run.tenant)

        next_in_queue = await self._store.write(correct)
        parent = run.origin.source if run.origin and run.origin.kind == "child" else None
        for waiting in filter(None, (next_in_queue, parent)):
            await self._services.wake(waiting)
        for child in await self._store.read(runs.search, statuses=OPEN, parent=run.id):
            with suppress(RPCError):
                payload = {"channel": "parent", "reason": f"its parent {run.id} was terminated"}
                await self._temporal.get_workflow_handle(child.id).signal("cancel", payload)
