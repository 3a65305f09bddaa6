"""Walks a table of any size, a few rows at a time."""

from typing import Any

import sqlalchemy as sa

Row = dict[str, Any]
_ROWS = 200


def page(db: sa.Connection, table: sa.Table, last: Row | None, *columns: Any) -> list[Row]:
    """The rows that follow `last` by primary key: all of each, or its key and `columns`."""
    key = table.primary_key.columns
    query = (sa.select(*key, *columns) if columns else sa.select(table)).order_by(*key).limit(_ROWS)
    if last is not None:
        query = query.where(sa.tuple_(*key) > tuple(last[column.name] for column in key))
    return [dict(row) for row in db.execute(query).mappings()]
