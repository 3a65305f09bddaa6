"""DBOS on SQLite in WAL mode, with a step for each call."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from dbos import DBOS

from benchmarks.side_by_side import workload
from benchmarks.side_by_side.contenders import Runtime, by_hand
from benchmarks.side_by_side.contenders.in_process import InProcess

model = DBOS.step()(by_hand.ask_model)
tool = DBOS.step()(by_hand.call_tool)


@DBOS.workflow()
async def clerk(goal: str) -> str:
    return await by_hand.loop(goal, model, tool)


@asynccontextmanager
async def opened(_: None) -> AsyncIterator[Runtime]:
    file = workload.folder() / "store.db"
    with closing(sqlite3.connect(file)) as db:
        db.execute("PRAGMA journal_mode=WAL")
    DBOS(config={"name": "clerk", "system_database_url": f"sqlite:///{file}", "enable_otlp": False})
    DBOS.launch()
    try:
        yield InProcess(lambda script: clerk(script.goal))
    finally:
        DBOS.destroy()
