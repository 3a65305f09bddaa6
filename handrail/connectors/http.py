"""A server over Streamable HTTP. It gets the configured headers, and never a caller's token."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp.client.streamable_http import streamable_http_client

from handrail.connectors.health import Health
from handrail.connectors.servers import Address

_REFUSALS = {
    401: "did not take the tenant's credentials",
    403: "does not allow this with the tenant's credentials",
    413: "found the request too large",
    429: "is getting too many requests",
}
_LINE_COST = 128  # Many short events are a flood too.


class _Metered(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response, health: Health) -> None:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        self._stream, self._health = response.stream, health
        events = "event-stream" in response.headers.get("content-type", "")
        self._line_cost = _LINE_COST if events else 0

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            if not self._health.admits(len(chunk) + self._line_cost * chunk.count(b"\n")):
                raise httpx2.ReadError("too much")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


@asynccontextmanager
async def transport(address: Address, health: Health) -> AsyncIterator[Any]:
    async def note(request: httpx2.Request) -> None:
        """Beside our own requests go notifications, replies to the server, and empty GETs."""
        sent = json.loads(await request.aread() or "{}")
        request.extensions["own"] = "method" in sent and "id" in sent
        health.begun |= "error" in sent or bool(sent.get("result"))  # That of a ping is empty.

    async def inspect(response: httpx2.Response) -> None:
        status, own = response.status_code, response.request.extensions["own"]
        health.accepted |= own and response.is_success
        if response.request.method == "POST" and (status in _REFUSALS or status >= 502):
            what = _REFUSALS.get(status, "is not available")
            health.fail(f"{what} (HTTP {status})", refused=own and status in _REFUSALS)
            raise httpx2.ReadError(what)
        # What is compressed could grow past any limit.
        if response.headers.get("content-encoding", "identity") != "identity":
            health.fail("compressed its answer, though it was asked not to")
            raise httpx2.ReadError("compressed")
        response.stream = _Metered(response, health)

    client = httpx2.AsyncClient(
        headers=address.headers | {"Accept-Encoding": "identity"},
        timeout=httpx2.Timeout(10, read=None),  # Each request has a time-out of its own.
        event_hooks={"request": [note], "response": [inspect]},
    )
    async with (
        client,
        streamable_http_client(
            address.url,
            http_client=client,
            max_sse_event_size=None,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams
