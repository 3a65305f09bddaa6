"""The pool of connections to one model server."""

import ipaddress
import time
from contextlib import suppress
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2
import openai

_STALE_SECONDS = 1


class Client(openai.AsyncOpenAI):
    """Takes no key or header from the OPENAI_* variables."""

    def __init__(self, base_url: str) -> None:
        url = urlsplit(base_url)
        super().__init__(
            base_url=url._replace(query="", fragment="").geturl(),
            default_query=dict(parse_qsl(url.query)),
            api_key="given with each request",
            max_retries=0,
            http_client=_Connections(
                # The worker limits how many calls run at once; a second queue here would be unseen.
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64),
                # Tenants share this pool, so nothing from one call may carry over to the next.
                cookies=CookieJar(DefaultCookiePolicy(allowed_domains=())),
                trust_env=not _is_loopback(url.hostname or ""),
            ),
        )

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        return {"Content-Type": "application/json", "User-Agent": "handrail"}


class _Connections(httpx2.AsyncClient):
    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        """Pass over kept connections that the server was just closing.

        llama.cpp closes one after each stream, unannounced. Such a connection fails at once, and
        the request was never read, so this is not a second attempt.
        """
        fresh = False

        async def trace(event: str, _: object) -> None:
            nonlocal fresh
            fresh |= ".connect_" in event

        request.extensions["trace"] = trace
        while True:
            began = time.monotonic()
            try:
                return await super().send(request, **options)
            except (httpx2.RemoteProtocolError, httpx2.ReadError, httpx2.WriteError):
                if fresh or time.monotonic() - began > _STALE_SECONDS:
                    raise


def _is_loopback(host: str) -> bool:
    """A proxy from the environment would look for such a server on its own machine."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
