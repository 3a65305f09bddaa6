"""The gateway within a command, and one-time links to its console."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from handrail.client import Client
from handrail.config import Config
from handrail.gateway.access import Gateway
from handrail.gateway.console import sign_in_link
from handrail.gateway.server import Serving, local_url, running_gateway


@asynccontextmanager
async def findable_gateway(client: Client, **where: Any) -> AsyncIterator[Serving]:
    """Its port may not be the configured one, so the address is left for `token --link`."""
    async with running_gateway(client, **where) as serving:
        _address_file(client.config).write_text(serving.url)
        try:
            yield serving
        finally:
            _address_file(client.config).unlink(missing_ok=True)


def link_to(serving: Serving) -> str:
    """For whoever started the command."""
    gateway = serving.gateway
    if not gateway.settings.builtin_tokens:
        return gateway.settings.public_url or serving.url
    return sign_in_link(
        gateway, gateway.settings.public_url or serving.url, gateway.client.actor.name
    )


async def fresh_link(config: Config, name: str, *, scopes: list[str], tenants: list[str]) -> str:
    settings = config.gateway
    url = local_url(settings.host, settings.port)
    with suppress(OSError):
        url = _address_file(config).read_text()
    async with Client(config) as client:
        return sign_in_link(
            Gateway(client), settings.public_url or url, name, scopes=scopes, tenants=tenants
        )


def _address_file(config: Config) -> Path:
    return config.state_dir / "gateway.url"
