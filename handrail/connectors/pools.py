"""A worker's connections to one server. No tenant ever gets another's."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from handrail.connectors.connections import Connection
from handrail.connectors.servers import Address, ConnectorError, Server
from handrail.context import Context
from handrail.errors import ConfigError
from handrail.units import format_duration


class Pool:
    def __init__(self, server: Server) -> None:
        self._server = server
        most = server.settings.most_connections
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(most))
        self._idle: dict[str, dict[Connection, asyncio.TimerHandle | None]] = defaultdict(dict)
        self._alive: set[Connection] = set()

    @asynccontextmanager
    async def lease(self, ctx: Context, patience: float) -> AsyncIterator[Connection]:
        """A connection for the acting tenant, which nothing else uses until the block ends."""
        name, turns = self._server.name, self._turns[ctx.tenant]
        try:
            address = self._server.address(ctx)
            async with asyncio.timeout(patience):
                await turns.acquire()
        except ConfigError as error:
            raise ConnectorError(f"connector {name}: {error}", refused=True) from None
        except TimeoutError:
            raise ConnectorError(
                f"connector {name} was busy with other calls for {format_duration(patience)}. "
                "If it can serve several at once, raise its `connections`",
                refused=True,
            ) from None
        try:
            connection = self._idle_one(ctx.tenant, address) or self._new_one(address)
            try:
                yield connection
            finally:
                self._put_back(ctx.tenant, connection)
        finally:
            turns.release()

    def _idle_one(self, tenant: str, address: Address) -> Connection | None:
        while self._idle[tenant]:
            connection, timer = self._idle[tenant].popitem()
            if timer:
                timer.cancel()
            # The address differs once a secret has been rotated.
            if connection.health.trouble is None and connection.address == address:
                return connection
            connection.close()
        return None

    def _new_one(self, address: Address) -> Connection:
        self._alive.add(connection := Connection(self._server, address))
        connection.life.add_done_callback(lambda _: self._alive.discard(connection))
        return connection

    def _put_back(self, tenant: str, connection: Connection) -> None:
        def retire() -> None:
            del self._idle[tenant][connection]
            connection.close()

        connection.used = True
        if connection.health.trouble:
            connection.close()
        elif connection.address.command and connection.tasks:
            self._idle[tenant][connection] = None
        else:
            later = asyncio.get_running_loop().call_later
            self._idle[tenant][connection] = later(self._server.settings.idle, retire)

    async def aclose(self) -> None:
        for idle in self._idle.values():
            for timer in filter(None, idle.values()):
                timer.cancel()
        for connection in self._alive:
            connection.close()
        if self._alive:
            await asyncio.wait([connection.life for connection in self._alive])
