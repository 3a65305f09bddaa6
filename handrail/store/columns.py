"""The kinds of column that must behave alike in SQLite and PostgreSQL."""

import sqlalchemy as sa


class _PostgresText(sa.TypeDecorator[str]):
    """Ordered by its bytes, and without the one character that PostgreSQL refuses."""

    impl = sa.Text(collation="C")
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and value.replace("\x00", "\ufffd")


TEXT = sa.Text().with_variant(_PostgresText(), "postgresql")
