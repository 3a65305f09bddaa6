"""What is stuck, why, since when, and what to type next. It needs no worker."""

import asyncio
import time
from typing import Any

from temporalio.api.enums.v1 import PendingActivityState, TaskQueueType
from temporalio.api.failure.v1 import Failure
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client as Temporal
from temporalio.client import WorkflowHandle

from handrail.config import Config
from handrail.connection import unless_missing
from handrail.encryption import payloads
from handrail.encryption.keyring import Keyring, Undecryptable
from handrail.engine.views import OPEN, Run
from handrail.results import Stuck
from handrail.store import Store, runs
from handrail.text import one_line

# A task that nobody has taken for this long has no worker, whoever polled a moment ago.
_UNCLAIMED_SECONDS = 3
_POLLER_SECONDS = 75  # An idle worker's long poll lasts a minute.
_AT_ONCE = 16
_START_A_WORKER = "handrail worker  (or `handrail dev`)"
_RESTART_WITH_KEY = "handrail worker  (each one anew, with that key)"
_REMEDIES = {
    "retry": "handrail steer {id} --model NAME",
    "model": "handrail doctor",
    "slot": "handrail ls --tenant {tenant} --status running --status waiting_human",
    "budget": "handrail ls --tenant {tenant} --status running",
    "write": "handrail wait {id}",
}


def next_command(run: Run) -> str:
    """What to type for the run's first open request."""
    request = run.requests[0]
    return {
        "approval": "handrail approve {0} {1}",
        "question": "handrail answer {0} {1} VALUE",
        "unknown_outcome": "handrail resolve {0} {1} --happened  (or --not-happened)",
        "budget": "handrail approve {0} {1}",
        "paused": "handrail resume {0}",
    }[request.kind].format(run.id, request.id)


async def workers_polling(temporal: Temporal, task_queue: str) -> list[str]:
    """The workers that have asked for work lately. One that was killed lingers for a minute."""
    response = await temporal.workflow_service.describe_task_queue(
        DescribeTaskQueueRequest(
            namespace=temporal.namespace,
            task_queue=TaskQueue(name=task_queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
        )
    )
    recent = time.time() - _POLLER_SECONDS
    return [p.identity for p in response.pollers if p.last_access_time.ToSeconds() > recent]


async def find_stuck(
    temporal: Temporal | None, config: Config, store: Store, tenant: str | None
) -> list[Stuck]:
    """The longest wait first."""
    open_runs = await store.read(runs.search, statuses=OPEN, tenant=tenant)
    closed = [run for run in await store.read(runs.inbox, tenant) if run.ended]
    turn = asyncio.Semaphore(_AT_ONCE)

    async def examine(run: Run) -> Stuck | None:
        if temporal is None:
            trouble = None if run.requests else ("no_worker", "Temporal is not up", "handrail dev")
        else:
            async with turn:
                trouble = await _trouble(temporal, run.id, config.task_queue)
        return _stuck(run, *trouble) if trouble else _by_its_row(run)

    found = [*map(_by_its_row, closed), *await asyncio.gather(*map(examine, open_runs))]
    return sorted(filter(None, found), key=lambda stuck: stuck.since)


def _stuck(run: Run, cause: str, why: str, remedy: str) -> Stuck:
    return Stuck.model_validate(
        {"run": run, "cause": cause, "why": why, "since": run.since, "next": remedy}
    )


def _by_its_row(run: Run) -> Stuck | None:
    if run.requests:
        why = one_line(run.requests[0].summary, 300) if run.ended else run.status_text
        return _stuck(run, "human", why, next_command(run))
    if run.waiting_for == "queue":
        queue = run.status_text.rpartition(" ")[2]
        return _stuck(run, "queue", run.status_text, f"handrail worker --queue {queue}")
    if run.waiting_for in _REMEDIES:
        remedy = _REMEDIES[run.waiting_for].format(id=run.id, tenant=run.tenant)
        return _stuck(run, run.waiting_for, run.status_text, remedy)
    return None


async def _trouble(temporal: Temporal, run_id: str, queue: str) -> tuple[str, str, str] | None:
    handle, keyring = temporal.get_workflow_handle(run_id), payloads.keyring_of(temporal)
    no_worker = ("no_worker", f"no worker is taking tasks from {queue!r}", _START_A_WORKER)
    described = None
    with unless_missing():
        described = (await handle.describe()).raw_description
    if described is None:
        return "no_worker", "its workflow is missing, and a worker will mend that", _START_A_WORKER
    if described.workflow_execution_info.HasField("close_time"):
        return (
            "no_worker",
            "its workflow has closed, and a worker will record that",
            _START_A_WORKER,
        )
    unclaimed = time.time() - _UNCLAIMED_SECONDS
    if described.HasField("pending_workflow_task"):
        task = described.pending_workflow_task
        if task.attempt > 1 and (failed := await _last_task_failure(handle)):
            why = f"its workflow task has failed {task.attempt - 1} times: {_said(failed, keyring)}"
            if _lack_of_key(failed):
                return "workflow_task", why, _RESTART_WITH_KEY
            return "workflow_task", why, f"handrail replay {handle.id}"
        if not task.HasField("started_time") and task.scheduled_time.ToSeconds() < unclaimed:
            return no_worker
    for activity in described.pending_activities:
        failure = activity.last_failure
        if failure.HasField("application_failure_info"):
            why = f"attempt {activity.attempt}, after: {_said(failure, keyring)}"
            return (
                "activity",
                why,
                _RESTART_WITH_KEY if _lack_of_key(failure) else "handrail doctor",
            )
        waiting = activity.state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
        if waiting and activity.scheduled_time.ToSeconds() < unclaimed:
            return no_worker
    return None


async def _last_task_failure(handle: WorkflowHandle[Any, Any]) -> Failure | None:
    failures = [
        event.workflow_task_failed_event_attributes.failure
        async for event in handle.fetch_history_events()
        if event.HasField("workflow_task_failed_event_attributes")
    ]
    return failures[-1] if failures else None


def _said(failure: Failure, keyring: Keyring) -> str:
    failure = _lack_of_key(failure) or failure
    try:
        payloads.open_within(keyring, failure)
    except Undecryptable as error:
        return f"an error that cannot be read here. {error}"
    return one_line(failure.message, 300)


def _lack_of_key(failure: Failure) -> Failure | None:
    """The SDK reports it as the cause of a "Failed decoding arguments"."""
    if failure.application_failure_info.type == Undecryptable.__name__:
        return failure
    return _lack_of_key(failure.cause) if failure.HasField("cause") else None
