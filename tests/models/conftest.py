import socket

import pytest
from models.kit import Caller

from handrail.activities.models.servers import ModelServers


@pytest.fixture
async def servers():
    pool = ModelServers()
    yield pool
    await pool.aclose()


@pytest.fixture
def ask(servers):
    return Caller(servers)


@pytest.fixture
def closed_url():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}/v1"
