"""The shop's database: a SQLite file for each tenant, seeded on first use."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from handrail import Context, NotPerformed

HERE = Path(__file__).resolve().parent

Row = dict[str, Any]


@contextmanager
def transaction(tenant: str) -> Iterator[sqlite3.Connection]:
    """All or nothing, and one at a time, so what a tool has checked stays true while it writes."""
    (HERE / "shops").mkdir(exist_ok=True)
    with closing(sqlite3.connect(HERE / "shops" / f"{tenant}.db", timeout=20)) as db, db:
        db.row_factory = sqlite3.Row
        db.execute("BEGIN IMMEDIATE")
        if not rows(db, "SELECT name FROM sqlite_master"):
            for statement in (HERE / "shop.sql").read_text().split(";"):
                db.execute(statement)
        yield db


def rows(db: sqlite3.Connection, query: str, *values: object) -> list[Row]:
    return [dict(row) for row in db.execute(query, values)]


def order(db: sqlite3.Connection, order_id: str, *, status: str | None = None) -> Row:
    """Raises `NotPerformed` if there is no such order, or it does not have that status."""
    query = "SELECT o.*, email FROM orders o JOIN customers c ON c.id = customer WHERE o.id = ?"
    if not (found := rows(db, query, order_id)):
        raise NotPerformed(f"There is no order {order_id}.")
    if status not in (None, found[0]["status"]):
        raise NotPerformed(f"Order {order_id} is {found[0]['status']}, not {status}.")
    return found[0] | {
        "items": rows(db, "SELECT id, name, cents FROM items WHERE order_id = ?", order_id),
        "refunds": rows(db, "SELECT cents, reason FROM refunds WHERE order_id = ?", order_id),
    }


def record(db: sqlite3.Connection, ctx: Context, result: Row) -> Row:
    """Keep a write's result under its key, in the same transaction as the write."""
    db.execute("INSERT INTO operations VALUES (?, ?)", (ctx.idempotency_key, json.dumps(result)))
    return result


def recorded(ctx: Context) -> Any:
    """After a crash: the result if the write was committed, and otherwise False."""
    with transaction(ctx.tenant) as db:
        found = rows(db, "SELECT result FROM operations WHERE key = ?", ctx.idempotency_key)
    return json.loads(found[0]["result"]) if found else False
