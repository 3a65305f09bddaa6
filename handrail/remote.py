"""`Client`'s verbs through a gateway. It needs a token, and no project, Temporal or store."""

import asyncio
import json
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Collection
from typing import Any, Self
from urllib.parse import quote, urlsplit

import httpx
from pydantic_core import to_jsonable_python

from handrail import errors
from handrail.engine.terms import Autonomy
from handrail.engine.views import Run, Status
from handrail.errors import ConfigError, Forbidden, HandrailError, NotFound, Unavailable
from handrail.receipts import Receipt
from handrail.results import ScheduleInfo, Stuck, Update, Verdict
from handrail.telemetry.context import trace_headers
from handrail.text import one_line
from handrail.units import Duration, parse_duration

Runs = list[Run]
Schedules = list[ScheduleInfo]

_PAGE = 200
_RETRY_PAUSES = (0.1, 0.5, 2.0)
_SILENCE_SECONDS = 60  # A stream's heartbeat comes every 15.


class RemoteClient:
    """Use it as `async with RemoteClient(url, token) as client`. It raises what `Client` raises.

    Args:
        url: The gateway's address. By default, `HANDRAIL_URL`.
        token: By default, `HANDRAIL_TOKEN`. It says who is acting.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, channel: str = "rest"
    ) -> None:
        self.url = _address(url or os.environ.get("HANDRAIL_URL", ""))
        token = (token or os.environ.get("HANDRAIL_TOKEN", "")).strip()
        if not (token and token.isascii() and token.isprintable()):
            raise ConfigError("Set HANDRAIL_TOKEN to a token, such as `handrail token` prints.")
        headers = {"Authorization": f"Bearer {token}", "Handrail-Channel": channel}
        self._http = httpx.AsyncClient(
            base_url=f"{self.url}/v1", headers=headers, timeout=_SILENCE_SECONDS
        )
        self._whole_ids: set[str] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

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
        body = {"agent": agent, "goal": goal, "tenant": tenant, "autonomy": autonomy}
        return await self._launch("/runs", body, idempotency_key)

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
        body = {"step": step, "message": message, "model": model, "autonomy": autonomy}
        return await self._launch(f"{await self._path(run)}/fork", body, idempotency_key)

    async def promote(self, run: str) -> Run:
        return Run.model_validate(await self._call("POST", f"{await self._path(run)}/promote"))

    async def _launch(self, path: str, body: dict[str, Any], key: str | None) -> Run:
        """There is always a key, so a retry cannot start a second run."""
        key = secrets.token_hex(16) if key is None else key
        if not (key.isascii() and key.isprintable() and key == key.strip()):
            raise ConfigError("Over HTTP, an idempotency key is ASCII with no space at its ends.")
        return Run.model_validate(await self._call("POST", path, body, key=key))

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
        what = {"name": name, "agent": agent, "goal": goal, "tenant": tenant, "autonomy": autonomy}
        when = {"every": _age(every), "cron": cron, "timezone": timezone}
        return ScheduleInfo.model_validate(await self._call("POST", "/schedules", what | when))

    async def schedules(self) -> Schedules:
        return [ScheduleInfo.model_validate(each) for each in await self._get("/schedules")]

    async def unschedule(self, name: str) -> None:
        await self._call("DELETE", f"/schedules/{_segment(name)}")

    # Look

    async def show(self, run: str) -> Run:
        return Run.model_validate(await self._get(await self._path(run)))

    async def ls(
        self,
        *,
        status: Status | Collection[Status] = (),
        tenant: str | None = None,
        agent: str | None = None,
        text: str = "",
        id_prefix: str = "",
        cursor: str | None = None,
        since: Duration | None = None,
        older_than: Duration | None = None,
        limit: int | None = 50,
    ) -> Runs:
        found: Runs = []
        while limit is None or len(found) < limit:
            page = await self._get(
                "/runs",
                status=[status] if isinstance(status, str) else list(status),
                tenant=tenant,
                agent=agent,
                text=text,
                id_prefix=id_prefix,
                since=_age(since),
                older_than=_age(older_than),
                cursor=cursor,
                limit=_PAGE if limit is None else min(limit - len(found), _PAGE),
            )
            found += map(Run.model_validate, page["runs"])
            if not (cursor := page["next_cursor"]):
                break
        return found

    async def inbox(self, *, tenant: str | None = None) -> Runs:
        return [Run.model_validate(each) for each in await self._get("/inbox", tenant=tenant)]

    async def stuck(self, *, tenant: str | None = None) -> list[Stuck]:
        return [Stuck.model_validate(each) for each in await self._get("/stuck", tenant=tenant)]

    async def watch(self, run: str, *, after: int = 0) -> AsyncIterator[Update]:
        """A stream that breaks is resumed where it broke, on whichever replica answers."""
        # A task reads the stream: cancelling it closes the connection, however the caller leaves.
        heard = asyncio.Queue[Update | Exception]()
        reading = asyncio.create_task(self._follow(f"{await self._path(run)}/events", after, heard))
        try:
            while isinstance(update := await heard.get(), Update):
                yield update
                if update.run.ended:
                    return
            raise update
        finally:
            reading.cancel()

    async def _follow(
        self, path: str, after: int, heard: asyncio.Queue[Update | Exception]
    ) -> None:
        broken_at: float | None = None

        def hear(update: Update) -> None:
            nonlocal after, broken_at
            after, broken_at = update.events[-1].seq if update.events else after, None
            heard.put_nowait(update)

        while True:
            try:
                await self._listen(path, after, hear)
            except Exception as error:
                is_hopeless = broken_at and time.monotonic() - broken_at > _SILENCE_SECONDS
                if is_hopeless or not isinstance(error, Unavailable):
                    return heard.put_nowait(error)
            broken_at = broken_at or time.monotonic()
            await asyncio.sleep(_RETRY_PAUSES[1])

    async def _listen(self, path: str, after: int, hear: Callable[[Update], None]) -> None:
        name, events = "", []
        try:
            async with self._http.stream("GET", path, params={"after": after}) as reply:
                if not reply.is_success:
                    await reply.aread()
                    raise self._error(reply)
                async for line in reply.aiter_lines():
                    field, _, value = line.partition(": ")
                    if field == "event":
                        name = value
                    elif field == "data" and name == "event":
                        events.append(json.loads(value))
                    elif field == "data" and name == "state":
                        hear(Update.model_validate(json.loads(value) | {"events": events}))
                        events = []
        except (httpx.RequestError, json.JSONDecodeError) as error:
            raise self._unreachable(error) from None

    async def wait(self, run: str, *, timeout: Duration | None = None) -> Run:
        async with asyncio.timeout(None if timeout is None else parse_duration(timeout)):
            async for update in self.watch(run, after=2**31 - 1):
                if update.waiting:
                    break
        return update.run

    async def receipt(self, run: str) -> Receipt:
        return Receipt.model_validate(await self._get(f"{await self._path(run)}/receipt"))

    # Decide and control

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
        fields = {"request": request, "happened": happened, "result": result, "retry": retry}
        return await self._send(run, "resolve", **fields)

    async def callback(self, handle: str, value: Any = None) -> Verdict:
        delivery = await self._call("POST", f"/callbacks/{_segment(handle)}", value)
        return Verdict(**delivery, run=await self.show(handle.rpartition(".")[0]))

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
        return await self._send(run, "resume", message=message, model=model, budget=budget)

    async def steer(
        self,
        run: str,
        message: str = "",
        *,
        model: str | None = None,
        budget: dict[str, Any] | None = None,
    ) -> Verdict:
        return await self._send(run, "steer", message=message, model=model, budget=budget)

    async def _send(self, run: str, verb: str, **fields: Any) -> Verdict:
        path = f"{await self._path(run)}/{verb}"
        # A second message would be read twice. Any other command has its effect only once.
        said = await self._call("POST", path, fields, repeatable=verb not in ("steer", "resume"))
        return Verdict.model_validate(said)

    # HTTP

    async def _path(self, run: str) -> str:
        """The gateway takes whole ids, so a prefix is looked up among the caller's own runs."""
        if run and run not in self._whole_ids:
            try:
                fitting = sorted(each.id for each in await self.ls(id_prefix=run, limit=20))
            except Forbidden:
                fitting = []
            if len(fitting) > 1 and run not in fitting:
                listed = ", ".join(fitting[:4])
                raise NotFound(f"{run!r} fits several runs ({listed}). Give more of the id.")
            self._whole_ids.add(run := fitting[0] if fitting else run)
        return f"/runs/{_segment(run)}"

    async def _get(self, path: str, **query: Any) -> Any:
        given = {name: value for name, value in query.items() if value not in (None, "")}
        return await self._call("GET", path, query=given, repeatable=True)

    async def _call(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        query: dict[str, Any] | None = None,
        key: str | None = None,
        repeatable: bool = False,
    ) -> Any:
        headers = {"Content-Type": "application/json", **trace_headers()}
        headers |= {} if key is None else {"Idempotency-Key": key}
        pauses = list(_RETRY_PAUSES) if repeatable or key else []
        try:
            content = None if body is None else json.dumps(to_jsonable_python(body, fallback=str))
            request = self._http.build_request(
                method, path, content=content, params=query, headers=headers
            )
        except (ValueError, httpx.InvalidURL) as error:
            raise ConfigError(f"That cannot be sent: {one_line(str(error))}.") from None
        while True:
            try:
                return await self._once(request)
            except Unavailable:
                if not pauses:
                    raise
                await asyncio.sleep(pauses.pop(0))

    async def _once(self, request: httpx.Request) -> Any:
        try:
            reply = await self._http.send(request)
            if not reply.is_success:
                raise self._error(reply)
            return None if reply.status_code == httpx.codes.NO_CONTENT else reply.json()
        except (httpx.RequestError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: Exception) -> Unavailable:
        cause = one_line(str(error) or type(error).__name__)
        return Unavailable(f"No gateway answers at {self.url} ({cause}). Check HANDRAIL_URL.")

    def _error(self, reply: httpx.Response) -> HandrailError:
        is_passing = reply.is_server_error or reply.status_code == httpx.codes.TOO_MANY_REQUESTS
        otherwise = Unavailable if is_passing else ConfigError
        try:
            kind, detail = (str(reply.json()[name]) for name in ("kind", "detail"))
        except (ValueError, LookupError, TypeError):
            said = f"HTTP {reply.status_code}"
            return otherwise(f"{self.url} answers {said}, not as a gateway. Check HANDRAIL_URL.")
        known = {each.__name__: each for each in errors.HandrailError.__subclasses__()}
        return known.get(kind, otherwise)(detail)


def _address(url: str) -> str:
    try:
        parts = urlsplit(url := url.strip())
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not (is_whole and url.isprintable()) or parts.username or parts.password:
        raise ConfigError('Set HANDRAIL_URL to the gateway\'s address, as "https://host:8321".')
    return url.rstrip("/").removesuffix("/v1")


def _segment(text: str) -> str:
    if not text.strip(".") or "/" in text:
        raise NotFound(f"Nothing is called {one_line(text)!r}.")
    return quote(text, safe="", errors="replace")


def _age(duration: Duration | None) -> str | None:
    return None if duration is None else f"{parse_duration(duration):f}s"
