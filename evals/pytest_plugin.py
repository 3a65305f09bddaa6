"""Fixtures for users' tests. pytest loads this in every project, so it imports next to nothing."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from handrail.evals.stack import Stack
    from handrail.workers.dev_server import DevServer


@pytest.fixture(scope="session")
def temporal_root(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("temporal")


@pytest.fixture(scope="session")
def temporal_server(temporal_root: Path) -> Iterator["DevServer"]:
    """One real Temporal server for the whole session."""
    from handrail.config import Config
    from handrail.workers.dev_server import DevServer

    binary = os.environ.get("HANDRAIL_DEV__TEMPORAL_BINARY")
    dev = {"port": 17233, "ui_port": 18233, "temporal_binary": binary}
    server = DevServer(Config.parse({"root": temporal_root, "dev": dev}))
    # A loop of its own: `asyncio.run` would unset the one that async tests are using.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(server.start())
        yield server
        runner.run(server.stop())


@pytest.fixture
def handrail_stack(
    temporal_server: "DevServer",
    temporal_root: Path,
    tmp_path: Path,
    monkeypatch: pytest.MonkeyPatch,
) -> Callable[..., AbstractAsyncContextManager["Stack"]]:
    """`async with handrail_stack(app, script, **settings) as stack:`"""
    from handrail.evals.stack import scripted_stack

    # A test must never reach the Temporal that the developer's shell points at.
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        monkeypatch.delenv(name)
    (profiles := tmp_path / "no-profiles.toml").touch()
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(profiles))
    return partial(scripted_stack, temporal_root, tmp_path)
