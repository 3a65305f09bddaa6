"""The shop's own SQLite database, which Handrail reaches only through the desk's tools."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from handrail.cli.demo.customers import CUSTOMERS, POLICY

Row = dict[str, Any]

_SCHEMA = """
CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT, vip INTEGER);
CREATE TABLE orders (
    id INTEGER PRIMARY KEY, customer INTEGER, item TEXT, cents INTEGER,
    status TEXT, delivered_on TEXT, refunded_cents INTEGER
);
CREATE TABLE tickets (
    id INTEGER PRIMARY KEY, customer INTEGER, order_id INTEGER, day TEXT, text TEXT
);
CREATE TABLE policy (text TEXT);
CREATE TABLE refunds (key TEXT PRIMARY KEY, order_id INTEGER, cents INTEGER);
CREATE TABLE replies (key TEXT PRIMARY KEY, customer INTEGER, text TEXT);
"""


@contextmanager
def transaction(path: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path, timeout=30)) as db, db:
        db.row_factory = sqlite3.Row
        db.execute("BEGIN IMMEDIATE")
        yield db


def rows(path: Path, query: str, *values: object) -> list[Row]:
    with transaction(path) as db:
        return [dict(row) for row in db.execute(query, values)]


def seed(path: Path) -> None:
    """Make the database as it is before any run, in place of any file at `path`."""
    path.unlink(missing_ok=True)
    with transaction(path) as db:
        for statement in _SCHEMA.split(";"):
            db.execute(statement)
        db.execute("INSERT INTO policy VALUES (?)", [POLICY])
        for id, who in enumerate(CUSTOMERS, start=1):
            order = 1000 + id
            db.execute("INSERT INTO customers VALUES (?, ?, ?)", [id, who.name, who.vip])
            db.execute(
                "INSERT INTO orders VALUES (?, ?, ?, ?, ?, ?, ?)",
                [order, id, who.item, who.cents, who.status, who.delivered_on, who.refunded_cents],
            )
            db.executemany(
                "INSERT INTO tickets VALUES (NULL, ?, ?, ?, ?)",
                [(id, order, day, text) for day, text in who.tickets],
            )
