"""The activities, as Temporal sees them."""

import asyncio
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

from sqlalchemy import Connection
from temporalio import activity
from temporalio.exceptions import ApplicationError

from handrail.activities import children, endings, milestones
from handrail.activities.services import Services, log
from handrail.activities.session import Memories, Session
from handrail.activities.stepping import proceed
from handrail.engine import events as ev
from handrail.engine import protocol
from handrail.engine.chain import BrokenChain
from handrail.engine.protocol import Handoff, Interruption, Launch, Next, Order, Progress, Rest
from handrail.errors import ConfigError, HandrailError, NotFound
from handrail.evidence.signing import decision_keys
from handrail.pinning import pin
from handrail.starting import enrol, first_launch
from handrail.store import journal
from handrail.text import one_line

_BEATS_TO_MISS = 4
_SLOWEST_BEAT = timedelta(seconds=2)  # It is also how an activity learns that it is unwanted.


class Activities:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._memories = Memories()
        self._at_work = 0

    def all(self) -> list[Callable[..., Any]]:
        return [self.advance, self.write, self.commit, self.interrupt, self.enrol]

    @activity.defn(name=protocol.ADVANCE)
    async def advance(self, handoff: Handoff) -> Progress:
        return await self._proceed(handoff, writing=False)

    @activity.defn(name=protocol.WRITE)
    async def write(self, handoff: Handoff) -> Progress:
        return await self._proceed(handoff, writing=True)

    @activity.defn(name=protocol.COMMIT)
    async def commit(self, rest: Rest) -> bool:
        async with self._guarded():
            return await endings.commit(self._services, str(activity.info().workflow_run_id), rest)

    @activity.defn(name=protocol.INTERRUPT)
    async def interrupt(self, news: Interruption) -> None:
        run_id = _run_id()

        def flag(db: Connection) -> None:
            journal.flag_signal(db, run_id, news.seq)
            if news.cancel:
                journal.flag_cancel(db, run_id, news.cancel)

        async with self._guarded():
            await self._services.store.write(flag)

    @activity.defn(name=protocol.ENROL)
    async def enrol(self, order: Order) -> Launch:
        """Make a run of a schedule's firing."""
        services = self._services
        async with self._guarded():
            start = pin(
                services.config,
                services.app.agent(order.agent),
                order.goal,
                run_id=_run_id(),
                tenant=order.tenant,
                autonomy=order.autonomy,
                actor=ev.Actor(name=order.by, channel="schedule"),
                decision_keys=decision_keys(services.config),
                origin=ev.Origin(kind="schedule", source=order.schedule),
            )
            await services.store.write(enrol, services.config, start)
            return await services.store.read(first_launch, services.config, start.run_id)

    async def _proceed(self, handoff: Handoff, *, writing: bool) -> Progress:
        info = activity.info()
        fence = info.current_attempt_scheduled_time.timestamp()
        writer = journal.Writer(_run_id(), str(info.workflow_run_id), info.activity_id, fence)
        async with self._guarded():
            known = self._memories.take(handoff.head)
            session = await Session.open(self._services, writer, handoff, known)
            milestones.begin(session, handoff)
            async with _alongside(session.keep_watch()), _alongside(session.pass_on_live()):
                self._at_work += 1
                try:
                    after = await proceed(session, writing=writing, crowd=self._at_work)
                finally:
                    self._at_work -= 1
            await session.stage()
            child = await children.launch_for(session)
            await milestones.report(session, handoff)
        if _goes_on_soon(after):
            self._memories.keep(session.memory)
        return Progress(
            head=session.memory.head, entries=tuple(session.added), next=after, child=child
        )

    @asynccontextmanager
    async def _guarded(self) -> AsyncIterator[None]:
        """Heartbeats, and lets no unscrubbed exception reach the history or a log."""
        scrub, failure = self._services.vault.scrub, None
        try:
            async with _alongside(_heartbeat()):
                yield
        except Exception as error:
            if not isinstance(error, HandrailError):
                log.error("Run %s met a fault:\n%s", _run_id(), scrub(traceback.format_exc()))
            failure = ApplicationError(
                one_line(scrub(str(error)), 1000),
                type=type(error).__name__,
                non_retryable=isinstance(error, BrokenChain | ConfigError | NotFound),
            )
        if failure:
            raise failure from None


def _goes_on_soon(after: Next) -> bool:
    short_wait = after.seconds is not None and after.seconds < 60
    return after.do in ("advance", "write") or short_wait


def _run_id() -> str:
    return str(activity.info().workflow_id)


async def _heartbeat() -> None:
    """Each is a write to Temporal's database, so there are no more than it takes."""
    patience = activity.info().heartbeat_timeout
    while patience:
        await asyncio.sleep(min(patience / _BEATS_TO_MISS, _SLOWEST_BEAT).total_seconds())
        activity.heartbeat()


@asynccontextmanager
async def _alongside(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
