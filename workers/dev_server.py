"""Runs Temporal's development server for one project, on loopback."""

import asyncio
import os
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import psutil
from filelock import FileLock, Timeout
from platformdirs import user_cache_path
from temporalio.client import Client
from temporalio.service import RPCError

from handrail import search_attributes
from handrail.config import Config
from handrail.connection import missing_search_attributes, type_name
from handrail.discovery import LOOPBACK, ProcessId, StackRecord, read_record, write_record
from handrail.encryption import ui_pass
from handrail.errors import ConfigError, HandrailError, Unavailable
from handrail.text import one_line
from handrail.workers.temporal_binary import find_temporal

_DATABASE = "temporal.db"
_PRAGMAS = ("journal_mode=WAL", "synchronous=FULL")
_DYNAMIC_CONFIG = (
    "history.transferProcessorMaxPollRPS=1000",
    "system.enableActivityEagerExecution=true",
    "system.enableEagerWorkflowStart=true",
    "matching.enableFairness=true",
    # A deleted workflow lingers until these queues have acknowledged its close.
    'history.transferProcessorUpdateAckInterval="1s"',
    'history.visibilityProcessorUpdateAckInterval="1s"',
)
_START_SECONDS = 90
_STOP_SECONDS = 5
_POLL_SECONDS = 0.05
_PORT_ATTEMPTS = 3
_RESTARTS_PER_MINUTE = 3


class StackRunning(HandrailError):
    """Another process owns this project's stack."""


class _PortTaken(Unavailable):
    """Something took a port between our look at it and the server's use of it."""


class DevServer:
    """A project's Temporal server and UI. Its database and log are in the state folder."""

    _binary: Path
    _process: subprocess.Popen[bytes]
    _record: StackRecord

    def __init__(
        self,
        config: Config,
        *,
        report: Callable[[str], None] = lambda _: None,
        with_gateway: bool = False,
    ) -> None:
        """`with_gateway` promises one on `gateway_port`, which decrypts for the UI."""
        self.gateway_port: int | None = None
        self._has_codec = with_gateway and config.encryption is not None
        self._codec_arguments: list[str] = []
        self._config = config
        self._report = report
        self._held: ExitStack | None = None
        self._changing = asyncio.Lock()
        self.log_file = config.state_dir / "temporal.log"

    @property
    def address(self) -> str:
        return self._record.address

    @property
    def ui_url(self) -> str:
        return self._record.ui_url

    @property
    def pid(self) -> int:
        return self._record.server.pid

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Returns once the default namespace and the search attributes can be used."""
        async with self._changing:
            with ExitStack() as held:
                held.callback(self._own_project().release)
                self._binary = await find_temporal(self._binary_setting(), self._report)
                last = read_record(self._config)
                if last and last.server.is_alive():
                    self._report(f"Stopping a Temporal server left behind (pid {last.server.pid})")
                    await _end(last.server)
                ui_pass.revoke(self._config)
                if self._has_codec:
                    self.gateway_port = port = _claim_port([self._config.gateway.port], held)
                    url = held.enter_context(ui_pass.issued(self._config, port))
                    self._codec_arguments = [f"--ui-codec-endpoint={url}"]
                await self._launch_on_free_ports(last, held)
                self._held = held.pop_all()

    async def stop(self) -> None:
        async with self._changing:
            held, self._held = self._held, None
            if held:
                with held:
                    await self._end_process()

    async def restart(self) -> None:
        """Replace the server, dead or alive, with one on the same ports."""
        async with self._changing:
            if not self._held:
                raise Unavailable("This server is not started. Call start() first.")
            await self._relaunch()

    async def supervise(self) -> None:
        """Restart the server whenever it dies, until cancelled. Raises if it keeps dying."""
        restarts: deque[float] = deque(maxlen=_RESTARTS_PER_MINUTE)
        while True:
            await asyncio.sleep(0.25)
            async with self._changing:
                if not self._held or self._process.poll() is None:
                    continue
                if len(restarts) == restarts.maxlen and time.monotonic() - restarts[0] < 60:
                    raise Unavailable(self._explain("keeps stopping"))
                self._report(f"Temporal stopped (status {self._process.returncode}); restarting it")
                restarts.append(time.monotonic())
                await self._relaunch()

    def _own_project(self) -> FileLock:
        folder = self._config.state_dir
        lock = FileLock(folder / "stack.lock", thread_local=False)
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)  # The store may have made it first.
            (folder / ".gitignore").write_text("*\n")
            lock.acquire(blocking=False)
        except Timeout:
            record = read_record(self._config)
            owner = f" (pid {record.owner.pid})" if record and record.owner.is_alive() else ""
            raise StackRunning(
                f"This project's stack is already running{owner}. Use it, or stop it first."
            ) from None
        except OSError as error:
            raise ConfigError(
                f"{folder} cannot hold the stack's state: {error.strerror}. "
                "Make it a folder that you can write to."
            ) from None
        return lock

    def _binary_setting(self) -> str | None:
        """A bare name is looked up on PATH; a relative path starts at the project's folder."""
        setting = self._config.dev.temporal_binary
        if setting and Path(setting).name != setting:
            return setting if setting.startswith("~") else str(self._config.root / setting)
        return setting

    async def _launch_on_free_ports(self, last: StackRecord | None, held: ExitStack) -> None:
        dev = self._config.dev
        ports, ui_ports = [dev.port], [dev.ui_port]
        if last and last.configured_port == dev.port:
            ports.insert(0, last.port)
        if last and last.configured_ui_port == dev.ui_port:
            ui_ports.insert(0, last.ui_port)
        for _ in range(_PORT_ATTEMPTS - 1):
            with suppress(_PortTaken), ExitStack() as claims:
                await self._launch(_claim_port(ports, claims), _claim_port(ui_ports, claims))
                held.push(claims.pop_all())
                return
        await self._launch(_claim_port([], held), _claim_port([], held))

    async def _relaunch(self) -> None:
        await self._end_process()
        await self._launch(self._record.port, self._record.ui_port)

    async def _launch(self, port: int, ui_port: int) -> None:
        unfinished = self._prepare_database()
        self._spawn(port, ui_port)
        try:
            # Recorded at once: should we be killed now, the next owner must find this server.
            write_record(self._config, self._record)
            await self._wait_until_ready()
            unfinished.unlink(missing_ok=True)
            self._record = replace(self._record, ready=True)
            write_record(self._config, self._record)
        except BaseException:
            self._process.kill()
            self._process.wait()
            raise

    def _prepare_database(self) -> Path:
        """Returns a marker that exists for as long as the database has never been usable.

        Temporal makes its tables only in a new file, so it cannot mend an interrupted first start.
        """
        folder = self._config.state_dir
        unfinished = folder / f"{_DATABASE}.unfinished"
        if unfinished.exists() or not (folder / _DATABASE).exists():
            unfinished.touch()
            for suffix in ("", "-wal", "-shm", "-journal"):
                (folder / f"{_DATABASE}{suffix}").unlink(missing_ok=True)
        return unfinished

    def _spawn(self, port: int, ui_port: int) -> None:
        if self.log_file.exists():
            self.log_file.replace(self.log_file.with_suffix(".previous.log"))
        try:
            with self.log_file.open("wb") as log:
                self._process = subprocess.Popen(
                    [self._binary, *_arguments(port, ui_port), *self._codec_arguments],
                    # Temporal puts the database's path into a URL, where `?` and `#` would cut it.
                    cwd=self._config.state_dir,
                    env={k: v for k, v in os.environ.items() if not k.startswith("TEMPORAL_")},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    # Ctrl-C must reach only the owner, which stops its worker first.
                    start_new_session=True,
                )
        except OSError as error:
            raise ConfigError(
                f"{self._binary} cannot be run: {error.strerror}. "
                "Name a Temporal CLI built for this system in `dev.temporal_binary`."
            ) from None
        self._record = StackRecord(
            server=ProcessId.of(self._process.pid),
            owner=ProcessId.of(os.getpid()),
            port=port,
            ui_port=ui_port,
            configured_port=self._config.dev.port,
            configured_ui_port=self._config.dev.ui_port,
            state_dir=str(self._config.state_dir.absolute()),
            ready=False,
        )

    async def _wait_until_ready(self) -> None:
        try:
            async with asyncio.timeout(_START_SECONDS):
                while self._process.poll() is None:
                    if self._holds_its_ports() and await _is_usable(self.address):
                        return
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise Unavailable(self._explain(f"was not ready in {_START_SECONDS} s")) from None
        failure = _PortTaken if b"bind: " in self.log_file.read_bytes() else Unavailable
        raise failure(self._explain(f"stopped while starting (status {self._process.returncode})"))

    def _holds_its_ports(self) -> bool:
        """An answer on a port proves nothing: it may come from another project's server."""
        try:
            server = psutil.Process(self.pid)
            listening = {
                connection.laddr.port
                for process in (server, *server.children(recursive=True))  # It may be a wrapper.
                for connection in process.net_connections("tcp")
                if connection.status == psutil.CONN_LISTEN
            }
        except psutil.Error:
            return False
        return {self._record.port, self._record.ui_port} <= listening

    async def _end_process(self) -> None:
        try:
            await _end(self._record.server)
        finally:
            self._process.kill()
            self._process.wait()

    def _explain(self, problem: str) -> str:
        lines = self.log_file.read_bytes()[-20_000:].decode(errors="replace").strip().splitlines()
        end = "".join(f"\n  {one_line(line, 300)}" for line in lines[-8:]) or " (it is empty)"
        return f"Temporal ({self._binary}) {problem}. See {self.log_file}, which ends:{end}"


def _arguments(port: int, ui_port: int) -> list[str]:
    return [
        *("server", "start-dev", f"--db-filename={_DATABASE}"),
        *(f"--ip={LOOPBACK}", f"--port={port}", f"--ui-ip={LOOPBACK}", f"--ui-port={ui_port}"),
        *(f"--sqlite-pragma={pragma}" for pragma in _PRAGMAS),
        *(f"--search-attribute={key.name}={type_name(key)}" for key in search_attributes.ALL),
        *(f"--dynamic-config-value={value}" for value in _DYNAMIC_CONFIG),
    ]


def _claim_port(preferred: list[int], claims: ExitStack) -> int:
    """The first free port of `preferred`, or any free one, kept from this user's other projects.

    The claim also holds while the server restarts, or its workers might reconnect to a stranger.
    """
    for candidate in (*preferred, *[0] * 20):
        try:
            with socket.create_server((LOOPBACK, candidate)) as probe:
                port: int = probe.getsockname()[1]
        except OSError:
            continue
        try:
            file = user_cache_path("handrail") / "ports" / f"{port}.lock"
            claims.enter_context(FileLock(file, blocking=False, thread_local=False))
        except Timeout:
            continue
        except OSError:
            pass  # With a read-only cache, the server's own bind settles any race.
        return port
    raise Unavailable(f"No port on {LOOPBACK} can be opened. Check that loopback is up.")


async def _is_usable(address: str) -> bool:
    try:
        return not await missing_search_attributes(await Client.connect(address))
    except (RuntimeError, RPCError):
        return False


async def _end(server: ProcessId) -> None:
    """Ask the server to stop, then insist. Whatever it has acknowledged is already on disk."""
    if not server.is_alive():
        return
    with suppress(psutil.NoSuchProcess):
        leader = psutil.Process(server.pid)
        family = [ProcessId.of(each.pid) for each in (*leader.children(recursive=True), leader)]
        for signal in (psutil.Process.terminate, psutil.Process.kill):
            for member in filter(ProcessId.is_alive, family):
                with suppress(psutil.NoSuchProcess):
                    signal(psutil.Process(member.pid))
            deadline = time.monotonic() + _STOP_SECONDS
            while any(map(ProcessId.is_alive, family)) and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
