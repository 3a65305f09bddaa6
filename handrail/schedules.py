"""Starts runs through Temporal Schedules."""

from datetime import timedelta

from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleIntervalSpec,
    ScheduleSpec,
    ScheduleState,
    ScheduleUpdate,
    ScheduleUpdateInput,
)
from temporalio.common import Priority
from temporalio.service import RPCError, RPCStatusCode

from handrail.config import Config
from handrail.encryption import payloads
from handrail.engine.protocol import WORKFLOW, Launch, Order
from handrail.errors import ConfigError, NotFound, Refused
from handrail.results import ScheduleInfo
from handrail.text import one_line
from handrail.tools import NAME
from handrail.units import Duration, format_duration, parse_duration


async def create(
    temporal: Client,
    config: Config,
    order: Order,
    *,
    every: Duration | None,
    cron: str | None,
    timezone: str | None,
) -> ScheduleInfo:
    """A firing is skipped while the run of the one before is still open."""
    if not NAME.fullmatch(order.schedule):
        raise ConfigError("A schedule's name is 1 to 64 letters, digits, `_` or `-`.")
    if (every is None) == (cron is None):
        raise ConfigError('Say when, with one of `every` ("1h") and `cron` ("0 9 * * MON").')
    if every is not None:
        seconds = parse_duration(every)
        spec = ScheduleSpec(intervals=[ScheduleIntervalSpec(every=timedelta(seconds=seconds))])
        when = f"every {format_duration(seconds)}"
    else:
        spec = ScheduleSpec(cron_expressions=[str(cron)], time_zone_name=timezone)
        when = f"{cron} ({timezone or 'UTC'})"
    action = ScheduleActionStartWorkflow(
        WORKFLOW,
        Launch(order=order, lost_after=config.lost_after),
        id=order.schedule,
        task_queue=config.task_queue,
        priority=Priority(fairness_key=order.tenant),
    )
    try:
        await temporal.create_schedule(
            order.schedule, Schedule(action, spec, state=ScheduleState(note=when))
        )
    except ScheduleAlreadyRunningError:
        raise Refused(f"A schedule {order.schedule!r} exists. Delete it first.") from None
    except RPCError as error:
        if error.status != RPCStatusCode.INVALID_ARGUMENT:
            raise
        raise ConfigError(f"Temporal refuses the schedule: {one_line(error.message)}.") from None
    return await _describe(temporal, config, order.schedule)


async def all_of(temporal: Client, config: Config) -> list[ScheduleInfo]:
    found = []
    async for listed in await temporal.list_schedules():
        try:
            found.append(await _describe(temporal, config, listed.id))
        except NotFound:
            continue
    return sorted(found, key=lambda schedule: schedule.name)


async def delete(temporal: Client, config: Config, name: str) -> None:
    await _describe(temporal, config, name)
    await temporal.get_schedule_handle(name).delete()


async def rekey(temporal: Client, config: Config) -> list[str]:
    """Put each schedule's order under the first key. Returns the names of those that were not."""
    keyring, changed = payloads.keyring_of(temporal), []

    def renewed(now: ScheduleUpdateInput) -> ScheduleUpdate | None:
        given = now.description.raw_description.schedule.action.start_workflow.input.payloads[0]
        action = now.description.schedule.action
        if payloads.key_id(given) == keyring.ids[0]:
            return None
        assert isinstance(action, ScheduleActionStartWorkflow)
        action.args = [Launch.model_validate_json(payloads.opened(keyring, given).data)]
        changed.append(now.description.id)
        return ScheduleUpdate(now.description.schedule)

    for schedule in await all_of(temporal, config):
        await temporal.get_schedule_handle(schedule.name).update(renewed)
    return changed


async def _describe(temporal: Client, config: Config, name: str) -> ScheduleInfo:
    """Raises `NotFound` also for a schedule that is not this project's."""
    missing = NotFound(f"There is no schedule {one_line(name)!r}.")
    try:
        described = await temporal.get_schedule_handle(name).describe()
    except RPCError as error:
        if error.status not in (RPCStatusCode.NOT_FOUND, RPCStatusCode.INVALID_ARGUMENT):
            raise
        raise missing from None
    action = described.raw_description.schedule.action.start_workflow
    if (action.workflow_type.name, action.task_queue.name) != (WORKFLOW, config.task_queue):
        raise missing
    given = payloads.opened(payloads.keyring_of(temporal), action.input.payloads[0])
    order = Launch.model_validate_json(given.data).order
    assert order
    return ScheduleInfo(
        name=name,
        agent=order.agent,
        goal=order.goal,
        tenant=order.tenant,
        when=described.schedule.state.note or "",
        paused=described.schedule.state.paused,
        next_at=next(iter(described.info.next_action_times), None),
        recent_runs=[
            fired.start_workflow_result.workflow_id
            for fired in described.raw_description.info.recent_actions
        ],
    )
