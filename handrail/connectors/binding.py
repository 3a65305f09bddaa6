"""Gives an app's agents the connector tools that the lock file grants."""

from handrail.agents import App
from handrail.config import Config


def bound(config: Config, app: App) -> App:
    return app


async def close(app: App) -> None:
    pass
