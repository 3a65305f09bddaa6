"""The processes under test: PostgreSQL, Temporal, workers and gateways, and the receiver."""

import asyncio
import os
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import httpx

from benchmarks.chaos import model, plan
from handrail.config import FILE_NAME, Config
from handrail.evals.stack import ignoring_outside_temporal
from handrail.evidence.signing import signing_key
from handrail.workers.dev_server import DevServer
from tests.support.postgres import Postgres, running_postgres

_ROOT = Path(__file__).parents[2]
_START_SECONDS = 120
_SETTINGS = """
app = "benchmarks.chaos.app:app"
store = "{store}"
lost_after = "{plan.LOST_AFTER_SECONDS}s"
gateway.requests_per_minute = 100000

[models.small]
base_url = "{model_url}"
model = "small"
max_output_tokens = {model.OUTPUT_TOKENS}
retries = 10
price = {{ input = "0", output = "{model.OUTPUT_PRICE}" }}

[tenants.{plan.OPEN_TENANT}]
autonomy = "production"

[tenants.{plan.CAPPED_TENANT}]
autonomy = "production"
cap = {{ month = "{cap:.2f}" }}
"""


class Service:
    """A process that is started again whenever it ends, as an init system would."""

    process: asyncio.subprocess.Process
    ready_line: str

    def __init__(self, name: str, command: list[str], folder: Path, env: dict[str, str]) -> None:
        self.name, self._command, self._folder, self._env = name, command, folder, env
        self.ready = asyncio.Event()
        self.frozen = False
        self.crashes = 0
        """How often it ended by itself once it was ready."""

    def kill(self) -> None:
        self.ready.clear()
        with suppress(ProcessLookupError):
            self.process.kill()

    async def keep_running(self) -> None:
        with (self._folder / f"{self.name}.log").open("ab") as log:
            while True:
                self.process = await asyncio.create_subprocess_exec(
                    *self._command,
                    cwd=self._folder,
                    env=self._env,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=log,
                )
                try:
                    await self._follow()
                    self.crashes += self.ready.is_set()
                except BaseException:
                    self.kill()
                    raise
                finally:
                    self.ready.clear()
                    await self.process.wait()

    async def _follow(self) -> None:
        assert self.process.stdout
        async for line in self.process.stdout:
            if line.startswith(b"ready"):
                self.ready_line = line.decode().strip()
                self.ready.set()


@dataclass(frozen=True)
class Cluster:
    config: Config
    postgres: Postgres
    temporal: DevServer
    workers: list[Service]
    gateways: dict[str, Service]
    """By address."""
    receiver: httpx.AsyncClient


@asynccontextmanager
async def running_cluster(
    folder: Path, *, workers: int, model_url: str, cap: Decimal
) -> AsyncIterator[Cluster]:
    async with AsyncExitStack() as held:
        held.enter_context(ignoring_outside_temporal(folder))
        postgres = held.enter_context(running_postgres())
        settings = _SETTINGS.format(
            store=postgres.new_database(), model_url=model_url, cap=cap, plan=plan, model=model
        )
        (folder / FILE_NAME).write_text(settings)
        config = Config.load(folder)
        signing_key(config)
        temporal = await held.enter_async_context(DevServer(config))
        env = os.environ | {"PYTHONPATH": str(_ROOT), "TEMPORAL_ADDRESS": temporal.address}

        async def stop(task: asyncio.Task[None]) -> None:
            task.cancel()
            await asyncio.wait([task])

        def start(name: str, *command: str) -> Service:
            service = Service(name, [*command], folder, env)
            held.push_async_callback(stop, asyncio.create_task(service.keep_running()))
            return service

        receiver = start("receiver", sys.executable, "-m", "benchmarks.chaos.receiver", ".")
        await _until_ready([receiver])
        env["RECEIVER_URL"] = receiver.ready_line.split()[-1]
        handrail = str(Path(sys.executable).with_name("handrail"))
        http = httpx.AsyncClient(base_url=env["RECEIVER_URL"], timeout=60, trust_env=False)
        cluster = Cluster(
            config,
            postgres,
            temporal,
            [start(f"worker-{n}", handrail, "worker") for n in range(workers)],
            {
                f"http://127.0.0.1:{port}": start(f"gateway-{n}", handrail, "serve", "--port", port)
                for n, port in enumerate(_two_free_ports())
            },
            await held.enter_async_context(http),
        )
        await _until_ready([*cluster.workers, *cluster.gateways.values()])
        yield cluster


async def _until_ready(services: list[Service]) -> None:
    for service in services:
        try:
            await asyncio.wait_for(service.ready.wait(), _START_SECONDS)
        except TimeoutError:
            raise RuntimeError(f"{service.name} did not start. See its log.") from None


def _two_free_ports() -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return [str(each.getsockname()[1]) for each in (a, b)]
