"""Limits on the size and rate of requests, and the access log."""

import logging
import math
import re
import time
from collections import OrderedDict

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from handrail.gateway.problems import problem

access_log = logging.getLogger("handrail.gateway.requests")

_REMEMBERED_CALLERS = 10_000
_NOT_BY_ADDRESS = re.compile(r"/v1/|/(mcp|healthz|readyz)\Z")


class RateLimiter:
    """A bucket for each caller that holds a minute's requests. Each replica has its own."""

    def __init__(self, per_minute: int) -> None:
        self._per_minute = per_minute
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()

    def charge(self, caller: str) -> None:
        now, per_second = time.monotonic(), self._per_minute / 60
        left, then = self._buckets.pop(caller, (self._per_minute, now))
        left = min(left + (now - then) * per_second, self._per_minute)
        self._buckets[caller] = (left - 1 if left >= 1 else left, now)
        if len(self._buckets) > _REMEMBERED_CALLERS:
            self._buckets.popitem(last=False)
        if left < 1:
            seconds = math.ceil((1 - left) / per_second)
            raise HTTPException(
                429,
                f"The limit is {self._per_minute} requests a minute. Try again in {seconds} s.",
                {"Retry-After": str(seconds)},
            )

    def charge_address(self, scope: Scope) -> None:
        self.charge(f"address {(scope.get('client') or ('',))[0]}")


class Doorway:
    """What every request passes first. The API's routes charge their callers themselves."""

    def __init__(self, app: ASGIApp, *, limiter: RateLimiter, max_body_bytes: int) -> None:
        self._app = app
        self._limiter = limiter
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def logged(message: Message) -> None:
            if message["type"] == "http.response.start":
                # The route's pattern, never the path: that may hold a callback's handle.
                route = getattr(scope.get("route"), "path", "-")
                access_log.info("%s %s %d", scope["method"], route, message["status"])
            await send(message)

        try:
            if not _NOT_BY_ADDRESS.match(scope["path"]):
                self._limiter.charge_address(scope)
            unread = [await self._whole_body(scope, receive)]
        except HTTPException as error:
            refusal = problem(scope["path"], error.status_code, error.detail, "", error.headers)
            return await refusal(scope, receive, logged)

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        if unread[0]["type"] == "http.request":
            await self._app(scope, again, logged)

    async def _whole_body(self, scope: Scope, receive: Receive) -> Message:
        too_large = HTTPException(413, f"A body is at most {self._max_body_bytes:,} bytes.")
        declared = dict(scope["headers"]).get(b"content-length", b"")
        if declared.isdigit() and int(declared) > self._max_body_bytes:
            raise too_large
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > self._max_body_bytes:
                raise too_large
            if not message.get("more_body"):
                return {"type": "http.request", "body": bytes(body)}
        return message
