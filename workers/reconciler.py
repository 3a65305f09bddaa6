"""Mends what a crash or an operator left between the store and Temporal. Every worker runs one."""

import time
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from datetime import UTC, datetime

from sqlalchemy import Connection
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsRequest
from temporalio.client import WorkflowExecutionStatus, WorkflowHistory
from temporalio.service import RPCError

from handrail import histories
from handrail.activities import endings
from handrail.activities.services import Services, log
from handrail.encryption.keyring import Undecryptable
from handrail.engine import events as ev
from handrail.engine.chain import BrokenChain, Entry, Head, Link, extend
from handrail.engine.fold import fold
from handrail.engine.protocol import WORKFLOW
from handrail.engine.views import OPEN, Run, unserved_text, view
from handrail.errors import NotFound
from handrail.search_attributes import STATUS, literal
from handrail.starting import ensure_started, stored_position
from handrail.store import archive, commits, journal, runs

_START_GRACE_SECONDS = 3  # Its own client is probably still starting it.
# Temporal's index lags, and clocks differ. Only now and then is the longest lag allowed for.
_USUAL_LAG_SECONDS, _LONGEST_LAG_SECONDS = 3, 30
_SWEEP_SECONDS = 600
_ORDERLY: tuple[int, ...] = (
    WorkflowExecutionStatus.COMPLETED,
    WorkflowExecutionStatus.CONTINUED_AS_NEW,
)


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
        self._listed_until = self._checked_until = 0.0
        self._swept_at = 0.0
        self._dealt_with: set[tuple[str, int]] = set()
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
        since = self._listed_until - _USUAL_LAG_SECONDS
        if thorough := began - self._checked_until > _LONGEST_LAG_SECONDS:
            since = self._checked_until - _LONGEST_LAG_SECONDS
        listed: set[tuple[str, int]] = set()
        async for info in self._changed_since(since):
            listed.add(mark := (info.execution.run_id, info.status))
            if mark not in self._dealt_with:
                try:
                    await self._deal_with(info)
                except NotFound:  # Another store's run, or a firing that never became one.
                    pass
                except Undecryptable as error:
                    log.error("Run %s is not archived: %s", info.execution.workflow_id, error)
                self._dealt_with.add(mark)
        self._listed_until = began
        if thorough:
            self._dealt_with, self._checked_until = listed, began

    async def _changed_since(self, seconds: float) -> AsyncIterator[WorkflowExecutionInfo]:
        """As the server lists them: the SDK would decode much that is not needed."""
        since = datetime.fromtimestamp(max(seconds, 1), UTC).isoformat()
        queue = literal(self._services.config.task_queue)
        request = ListWorkflowExecutionsRequest(
            namespace=self._temporal.namespace,
            query=f"WorkflowType = '{WORKFLOW}' AND TaskQueue = {queue} AND (CloseTime > "
            f"'{since}' OR (StartTime > '{since}' AND {STATUS.name} = 'waiting_human'))",
        )
        service = self._temporal.workflow_service
        while True:
            page = await service.list_workflow_executions(request, retry=True)
            for info in page.executions:
                yield info
            if not page.next_page_token:
                return
            request.next_page_token = page.next_page_token

    async def _deal_with(self, info: WorkflowExecutionInfo) -> None:
        run_id, execution = info.execution.workflow_id, info.execution.run_id
        run, archived = await self._store.read(
            lambda db: (runs.get(db, run_id), archive.archived(db, run_id))
        )
        if run.id != run_id or archived.get(execution):
            return
        if not info.HasField("close_time"):
            # Reset to a wait, it runs no activity, and so would not find out that it was reset.
            if execution not in archived:
                await self._services.wake(run.id)
            return
        history = await histories.fetch(self._temporal, run.id, execution)
        if history is None:
            return
        if info.status not in _ORDERLY and not run.ended:
            await self._close_as_recorded(run.id, execution, history)
        started = info.start_time.ToMicroseconds() / 1e6
        data = histories.to_bytes(history)
        await self._store.write(archive.keep, run.id, execution, started, data)

    async def _close_as_recorded(
        self, run_id: str, execution: str, history: WorkflowHistory
    ) -> None:
        try:
            recording = histories.read(history)
        except BrokenChain as error:
            return log.error("Run %s cannot be corrected: %s", run_id, error)
        while recording.state:
            seen = await self._store.read(journal.head_of, run_id)
            if await histories.latest_execution(self._temporal, run_id) != execution:
                break
            links = [*recording.links.values()]
            if await self._close(view(recording.state), links, recording.head, seen):
                break

    async def _close_vanished(self) -> None:
        """Runs whose workflow was deleted, or closed and expired while no worker was up."""
        for run_id in await self._store.read(runs.taken_up_and_open):
            if await histories.latest_execution(self._temporal, run_id):
                continue
            state, head = await self._store.read(stored_position, run_id)
            if await histories.latest_execution(self._temporal, run_id):  # Resumed just now.
                continue
            error = "Its workflow is no longer in Temporal. `handrail resume` goes on with it."
            end = ev.Finished(status="failed", error=error, cause="terminated")
            entry = Entry.of(end, at=time.time(), salt=head.hash[:32])
            if not state.end:
                links = extend(head, [entry])
                await self._close(view(fold([entry], state)), links, links[0].head, head)

    async def _close(self, run: Run, links: list[Link], head: Head, seen: Head) -> bool:
        """False if the run has moved on from `seen`: another worker may have been first."""

        def correct(db: Connection) -> bool:
            if unmoved := journal.head_of(db, run.id) == seen:
                journal.close(db, run.id, links, head)
                commits.publish(db, self._services.config, run)
            return unmoved

        if not await self._store.write(correct):
            return False
        await endings.announce(self._services, run)
        for child in await self._store.read(runs.search, statuses=OPEN, parent=run.id):
            with suppress(RPCError):
                payload = {"channel": "parent", "reason": f"its parent {run.id} was terminated"}
                await self._temporal.get_workflow_handle(child.id).signal("cancel", payload)
        return True
