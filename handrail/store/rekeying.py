"""Rewrites the store's content under the first key, while workers go on using it."""

from collections import Counter
from typing import Any

import sqlalchemy as sa

from handrail.errors import ConfigError
from handrail.store.columns import Sealed
from handrail.store.database import Store
from handrail.store.paging import Row, page
from handrail.store.tables import metadata

PLAIN = "plain"


async def rekey(store: Store) -> Counter[str]:
    """How many values were rewritten, by the key that they had been under."""
    if not store.keyring:
        raise ConfigError(
            "Encryption is off. Make a key with `handrail store new-key`, "
            "and name it in `keys` under [encryption]."
        )
    return await _sweep(store, rewriting=True)


async def stale(store: Store) -> Counter[str]:
    """How many values are not under the first key, by the key that they are under."""
    return await _sweep(store, rewriting=False)


async def _sweep(store: Store, *, rewriting: bool) -> Counter[str]:
    found: Counter[str] = Counter()
    for table in metadata.sorted_tables:
        kinds = {column: column.type for column in table.c if isinstance(column.type, Sealed)}
        stored, last = [_as_stored(column).label(column.name) for column in kinds], None
        while kinds and (rows := await store.read(page, table, last, *stored)):
            last = rows[-1]
            keys = {
                (n, column): kind.key_id(row[column.name]) or PLAIN
                for n, row in enumerate(rows)
                for column, kind in kinds.items()
                if row[column.name]
            }
            old = {cell: key for cell, key in keys.items() if key not in store.keyring.ids[:1]}
            found.update(old.values())
            if rewriting and old:
                await store.write(_rewrite, [(rows[n], column) for n, column in old])
    return found


def _rewrite(db: sa.Connection, cells: list[tuple[Row, sa.Column[Any]]]) -> None:
    """Compare and set: a value that a worker has changed since it was read is left alone."""
    for row, column in cells:
        same_row = (key == row[key.name] for key in column.table.primary_key)
        unchanged = (*same_row, _as_stored(column) == row[column.name])
        if value := db.scalar(sa.select(column).where(*unchanged)):
            db.execute(column.table.update().where(*unchanged).values({column: value}))


def _as_stored(column: sa.Column[Any]) -> sa.ColumnElement[Any]:
    assert isinstance(column.type, Sealed)
    return sa.type_coerce(column, column.type.impl_instance)
