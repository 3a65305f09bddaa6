"""A container's health check: that a URL answers or, with none, that this host's worker polls."""

import asyncio
import socket
import sys
from urllib.request import ProxyHandler, build_opener


async def check_worker() -> None:
    from handrail.config import Config
    from handrail.connection import connect
    from handrail.stuck import workers_polling

    config, host = Config.load(), socket.gethostname()
    polling = await workers_polling(await connect(config), config.task_queue)
    if not any(identity.endswith(f"@{host}") for identity in polling):
        sys.exit(f"No worker on {host} is polling {config.task_queue}.")


if sys.argv[1:]:
    build_opener(ProxyHandler({})).open(sys.argv[1], timeout=8).close()
else:
    asyncio.run(check_worker())
