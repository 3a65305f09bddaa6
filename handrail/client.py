"""Every verb of the CLI, for Python.

Verbs that only read the store import neither Temporal's SDK nor the app, which keeps them quick.
"""

import asyncio
import copy
import getpass
import os
import secrets
import time
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from sqlalchemy import Connection

from handrail import limits, watching
from handrail.config import Config
from handrail.digests import digest
from handrail.engine import events as ev
from handrail.engine.protocol import Order
from handrail.engine.terms import Autonomy
from handrail.engine.views import STATUSES, Run, Status
from handrail.errors import ConfigError, Refused, Unavailable, choices
from handrail.receipts import Receipt, receipt_of
from handrail.results import Replayed, ScheduleInfo, Stuck, Update, Verdict
from handrail.starting import enrol, ensure_started
from handrail.store import Store, blobs, runs
from handrail.text import one_line, storable
from handrail.units import Duration, parse_duration
from handrail.vault import Vault

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from temporalio.client import Client as Temporal

    from handrail.agents import App
    from handrail.evals.exporting import Exported
    from handrail.evals.reports import Report
    from handrail.evals.why import Diagnosis
    from handrail.evidence.bundles import Manifest
    from handrail.evidence.pruning import Plan, Pruned
    from handrail.evidence.verifying import Verification
    from handrail.gateway.drill import findings
    from handrail.records import Record
    from handrail.workers import doctor

Runs = list[Run]


class _Link:
    """One connection, shared by a client and the copies that act for other people."""

    temporal: "Temporal | None" = None


class Client:
    """Use it as `async with Client() as client`. Any `run` may be a unique prefix of an id.

    Args:
        config: Settings, or the path of a `handrail.toml`. By default, the nearest one.
        app: By default, the one that the settings name.
        by: Who is acting, for receipts. By default, the system's user.
        patience: How long a command waits for its verdict before it reports "queued".
    """

    def __init__(
        self,
        config: Config | str | Path | None = None,
        *,
        app: "App | None" = None,
        by: str | None = None,
        channel: str = "python",
        patience: Duration = "4s",
    ) -> None:
        self.config = config if isinstance(config, Config) else Config.load(config)
        self.store = Store.of(self.config)
        self.actor = ev.Actor(name=one_line(by or _user(), limits.NAME_CHARS), channel=channel)
        self._patience = parse_duration(patience)
        self._link = _Link()
        self._seal_with: Ed25519PrivateKey | None = None
        self._given_app = app

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.to_thread(self.store.close)

    def verified_as(self, person: str, *, channel: str, key: "Ed25519PrivateKey") -> "Client":
        """For a gateway: this client, acting for someone whom the gateway has authenticated."""
        other = copy.copy(self)
        name = one_line(person, limits.NAME_CHARS)
        other.actor, other._seal_with = (
            ev.Actor(name=name, channel=channel, identity="verified"),
            key,
        )
        return other

    @cached_property
    def app(self) -> "App":
        from handrail.connectors.binding import bound
        from handrail.loading import load_app

        return bound(self.config, self._given_app or load_app(self.config))

    @asynccontextmanager
    async def temporal(self) -> AsyncIterator["Temporal"]:
        """Temporal's own client. Inside the block, an outage raises `Unavailable`."""
        from handrail.connection import connect, temporal_errors

        self._link.temporal = self._link.temporal or await connect(self.config)
        try:
            with temporal_errors():
                yield self._link.temporal
        except Unavailable:
            self._link.temporal = None  # The embedded stack may come back on another port.
            raise

    # Start

    async def run(
        self,
        agent: str,
        goal: str,
        *,
        tenant: str | None = None,
        idempotency_key: str | None = None,
        autonomy: Autonomy | None = None,
    ) -> Run:
        """Start a run and return at once. The same key gives the same run."""
        start = self.pin(agent, goal, tenant=tenant, autonomy=autonomy)
        return await self._launch(start, idempotency_key, digest(agent, start.goal, autonomy))

    async def run_batch(
        self, agent: str, file: str | Path, *, template: str | None = None, **options: Any
    ) -> Runs:
        """One run for each row of a CSV or JSON Lines file. No row is ever started twice."""
        from handrail.batches import read_batch, start_batch

        rows = read_batch(Path(file), template=template)
        return [run async for run in start_batch(self, agent, rows, **options)]

    async def fork(
        self,
        run: str,
        *,
        step: int | None = None,
        message: str | None = None,
        model: str | None = None,
        autonomy: Autonomy = "draft",
        idempotency_key: str | None = None,
    ) -> Run:
        """A new run of today's agent that remembers the first `step` steps of another."""
        from handrail.branching import inheritance

        source = await self.show(run)
        origin, texts = await self.store.read(
            inheritance, source, step, self._vault.scrub(message or "")
        )
        start = self.pin(source.agent, source.goal, tenant=source.tenant, autonomy=autonomy)
        if model:
            self._check_model(source, model)
            start = start.model_copy(
                update={"agent": start.agent.model_copy(update={"model": model})}
            )
        start = start.model_copy(update={"origin": origin})
        request = digest(source.id, str(step), message, model, autonomy)
        return await self._launch(start, idempotency_key, request, texts)

    async def promote(self, run: str) -> Run:
        """Put a draft's proposals up for approval, as a production run that asks no model."""
        from handrail.branching import promoted, promotion_key

        draft = await self.show(run)
        if not draft.proposals or not draft.ended:
            raise Refused(f"Run {draft.id} is not a draft that has ended with proposals.")
        start = self.pin(draft.agent, draft.goal, tenant=draft.tenant, autonomy="production")
        start = start.model_copy(update={"origin": ev.Origin(kind="promotion", source=draft.id)})
        key = await self.store.read(promotion_key, draft)
        return await self._launch(promoted(self.config, self.app, start, draft), key)

    def pin(
        self, agent: str, goal: str, *, tenant: str | None = None, autonomy: Autonomy | None = None
    ) -> ev.Started:
        """The terms that `run` would start with. It raises as `run` would, and starts nothing."""
        from handrail import pinning
        from handrail.evidence.signing import decision_keys

        pinning.check_tenants(self.config, self.app)
        return pinning.pin(
            self.config,
            self.app.agent(agent),
            self._vault.scrub(goal),
            run_id=pinning.new_run_id(),
            tenant="default" if tenant is None else tenant,
            autonomy=autonomy,
            actor=self.actor,
            decision_keys=decision_keys(self.config),
        )

    async def _launch(
        self,
        start: ev.Started,
        key: str | None = None,
        request: str = "",
        texts: Collection[str] = (),
    ) -> Run:
        if key is not None and not (key.isprintable() and 0 < len(key) <= limits.NAME_CHARS):
            raise ConfigError(
                f"An idempotency key is 1 to {limits.NAME_CHARS} printable characters."
            )

        def store_row(db: Connection) -> str:
            stored = enrol(db, self.config, start, key=key, digest=request)
            for text in texts if stored == start.run_id else ():
                blobs.put(db, stored, text)
            return stored

        run_id = None
        try:
            async with self.temporal() as temporal:
                run_id = await self.store.write(store_row)
                await ensure_started(temporal, self.config, self.store, run_id)
        except Unavailable as error:
            if run_id is None:
                raise
            raise Unavailable(
                f"{error} Run {run_id} is stored, and a worker will start it."
            ) from None
        return await self.show(run_id)

    async def schedule(
        self,
        name: str,
        agent: str,
        goal: str,
        *,
        every: Duration | None = None,
        cron: str | None = None,
        timezone: str | None = None,
        tenant: str | None = None,
        autonomy: Autonomy | None = None,
    ) -> ScheduleInfo:
        from handrail import schedules

        start = self.pin(agent, goal, tenant=tenant, autonomy=autonomy)
        order = Order(
            schedule=name,
            agent=agent,
            goal=start.goal,
            tenant=start.tenant,
            autonomy=autonomy,
            by=self.actor.name,
        )
        async with self.temporal() as temporal:
            return await schedules.create(
                temporal, self.config, order, every=every, cron=cron, timezone=timezone
            )

    async def schedules(self) -> list[ScheduleInfo]:
        from handrail import schedules

        async with self.temporal() as temporal:
            return await schedules.all_of(temporal, self.config)

    async def unschedule(self, name: str) -> None:
        from handrail import schedules

        async with self.temporal() as temporal:
            await schedules.delete(temporal, self.config, name)

    # Look

    async def show(self, run: str) -> Run:
        return await self.store.read(runs.get, run)

    async def ls(
        self,
        *,
        status: Status | Collection[Status] = (),
        tenant: runs.Tenants = None,
        agent: str | None = None,
        text: str = "",
        id_prefix: str = "",
        cursor: str | None = None,
        since: Duration | None = None,
        older_than: Duration | None = None,
        limit: int | None = 50,
    ) -> Runs:
        """Newest first. `since` and `older_than` are ages, such as "2h".

        For the next page, give `cursor_after(page[-1])`, from `handrail.store.runs`, as `cursor`.
        """
        statuses = [status] if isinstance(status, str) else list(status)
        for wrong in set(statuses) - set(STATUSES):
            raise ConfigError(f"There is no status {wrong!r}. {choices(wrong, STATUSES)}")
        after, before = (
            None if age is None else time.time() - parse_duration(age)
            for age in (since, older_than)
        )
        return await self.store.read(
            runs.search,
            statuses=statuses,
            tenant=tenant,
            agent=agent,
            text=text,
            id_prefix=id_prefix,
            cursor=cursor,
            after=after,
            before=before,
            limit=limit,
        )

    async def inbox(self, *, tenant: runs.Tenants = None) -> Runs:
        """The runs with an open request, the longest wait first."""
        return await self.store.read(runs.inbox, tenant)

    async def stuck(self, *, tenant: str | None = None) -> list[Stuck]:
        from handrail.stuck import find_stuck

        try:
            async with self.temporal() as temporal:
                return await find_stuck(temporal, self.config, self.store, tenant)
        except Unavailable:
            return await find_stuck(None, self.config, self.store, tenant)

    async def watch(self, run: str, *, after: int = 0) -> AsyncIterator[Update]:
        """Each change from event `after` on, until the run ends."""
        async for update in watching.watch(self.store, run, after):
            yield update

    async def wait(self, run: str, *, timeout: Duration | None = None) -> Run:
        """The run, once it has ended or it or a child needs a person. Raises `TimeoutError`."""
        async with asyncio.timeout(None if timeout is None else parse_duration(timeout)):
            return await watching.wait(self.store, run)

    # Decide

    async def approve(
        self, run: str, request: str, *, edit: dict[str, Any] | None = None, reason: str = ""
    ) -> Verdict:
        return await self._send(run, "approve", request=request, edit=edit, reason=reason)

    async def reject(self, run: str, request: str, *, reason: str = "") -> Verdict:
        return await self._send(run, "reject", request=request, reason=reason)

    async def answer(self, run: str, request: str, value: Any) -> Verdict:
        return await self._send(run, "answer", request=request, value=value)

    async def resolve(
        self, run: str, request: str, *, happened: bool, result: str = "", retry: bool = True
    ) -> Verdict:
        """Say whether a write happened. One that did not is run again, unless `retry` is off."""
        fields = {"request": request, "happened": happened, "result": result, "retry": retry}
        if (found := await self.show(run)).ended:
            from handrail.sending import resolve_closed

            payload = self._payload(found, "resolve", fields)
            if verdict := await resolve_closed(self.store, found, payload):
                return verdict
        return await self._send(run, "resolve", **fields)

    async def callback(self, handle: str, value: Any = None) -> Verdict:
        """Deliver what an outside system reports to the run that waits on `handle`."""
        return await self._send(handle.rpartition(".")[0], "callback", handle=handle, value=value)

    # Control

    async def cancel(self, run: str, *, reason: str = "", undo: bool = False) -> Verdict:
        return await self._send(run, "cancel", reason=reason, undo=undo)

    async def pause(self, run: str, *, reason: str = "") -> Verdict:
        return await self._send(run, "pause", reason=reason)

    async def resume(
        self,
        run: str,
        *,
        message: str = "",
        model: str | None = None,
        budget: dict[str, Any] | None = None,
    ) -> Verdict:
        """Go on with a paused, failed or cancelled run. It takes what `steer` takes."""
        self._check_model(await self.show(run), model)
        return await self._send(run, "resume", message=message, model=model, budget=budget)

    async def steer(
        self,
        run: str,
        message: str = "",
        *,
        model: str | None = None,
        budget: dict[str, Any] | None = None,
    ) -> Verdict:
        """From the next step: a message, another model, or new limits such as `{"steps": 40}`."""
        self._check_model(await self.show(run), model)
        return await self._send(run, "steer", message=message, model=model, budget=budget)

    def _check_model(self, run: Run, model: str | None) -> None:
        if model is not None:
            from handrail.pinning import check_priced

            tenant = self.config.tenant(run.tenant)
            check_priced(self.config, model, tenant, capped=run.limits.cost is not None)

    async def _send(self, run: str, verb: str, **fields: Any) -> Verdict:
        from handrail.sending import send

        found = await self.show(run)
        payload = self._payload(found, verb, fields)
        async with self.temporal() as temporal:
            return await send(
                temporal, self.config, self.store, found, verb, payload, patience=self._patience
            )

    def _payload(self, run: Run, verb: str, fields: dict[str, Any]) -> dict[str, Any]:
        from pydantic_core import to_jsonable_python

        from handrail.engine.seals import sealed

        given = {name: value for name, value in fields.items() if value not in (None, "")}
        payload: dict[str, Any] = self._vault.scrub_data(to_jsonable_python(given, fallback=str))
        payload |= {"by": self.actor.name, "channel": self.actor.channel}
        payload["command"] = secrets.token_hex(8)
        try:
            payload = storable(payload)
        except ValueError as error:
            raise Refused(f"That cannot be sent: {error}.") from None
        return sealed(self._seal_with, run.id, verb, payload) if self._seal_with else payload

    @cached_property
    def _vault(self) -> Vault:
        return Vault(self.config)

    # Afterwards

    async def record(self, run: str) -> "Record":
        """The run's events, blobs, ledger rows and Temporal histories."""
        from handrail.records import gather

        run_id = (await self.show(run)).id
        try:
            async with self.temporal() as temporal:
                return await gather(temporal, self.store, run_id)
        except Unavailable:
            return await gather(None, self.store, run_id)

    async def receipt(self, run: str) -> Receipt:
        return receipt_of(await self.record(run))

    async def replay(self, run: str) -> list[Replayed]:
        """Check each of the run's histories against today's workflow code."""
        from handrail.workflows.replay import replay

        record = await self.record(run)
        if not record.histories:
            raise Unavailable(
                f"Run {record.run_id} has no history at hand. {' '.join(record.gaps)}"
            )
        return await replay({f"{record.run_id}/{id}": h for id, h in record.histories.items()})

    async def why(self, run: str) -> "Diagnosis":
        """Whether state, authority or reasoning was at fault, and where."""
        from handrail.evals.why import why

        return await why(self, run)

    async def bundle(self, run: str, path: str | Path) -> "Manifest":
        """Write the run's events, blobs and histories to one signed file."""
        from handrail.evidence.bundles import save_bundle

        return await save_bundle(self, run, Path(path))

    async def verify(self, path: str | Path, *, public_key: str | None = None) -> "Verification":
        from handrail.evidence.verifying import verify

        return await verify(Path(path), public_key=public_key, config=self.config)

    async def export(
        self, sources: Sequence[str], output: str | Path, **options: Any
    ) -> list["Exported"]:
        """Write runs, or files of transcripts, as cases."""
        from handrail.evals.exporting import export

        return await export(self, sources, Path(output), **options)

    async def eval(self, *cases: str | Path, **options: Any) -> "Report":
        """Run case files, or folders of them, on a throwaway stack. No real tool runs."""
        from handrail.evals.case_files import read_all
        from handrail.evals.evaluation import evaluate

        return await evaluate(self.config, self.app, read_all(map(Path, cases)), **options)

    async def drill(self, *claims: str | int) -> "findings.Report":
        """Try to falsify seven claims, on a throwaway stack. No real tool runs."""
        from handrail.gateway.drill.drilling import drill

        return await drill(self.config, claims=claims)

    async def plan_pruning(self, **selection: Any) -> "Plan":
        """What `prune` would do, given `older_than`, `run`, `tenant` or `erase`."""
        from handrail.evidence.pruning import plan

        return await plan(self, **selection)

    async def prune(self, plan: "Plan") -> "Pruned":
        from handrail.evidence.pruning import prune

        return await prune(self, plan)

    async def doctor(self) -> "doctor.Diagnosis":
        from handrail.workers.doctor import diagnose

        return await diagnose(self.config, self._given_app)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid {os.getuid()}"
