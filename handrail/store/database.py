"""Opens the database, brings its schema up to date, and runs transactions."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from handrail.errors import ConfigError, Unavailable
from handrail.text import one_line

P = ParamSpec("P")
T = TypeVar("T")

REVISION = "0001"
_BUSY_SECONDS = 30
_ALEMBIC = threading.Lock()  # It keeps the connection that it is migrating in a global.


class Store:
    def __init__(self, url: str) -> None:
        self._file = _sqlite_file(url)
        self._engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(self._file)),
            connect_args={"timeout": _BUSY_SECONDS, "isolation_level": None},
            # Statements hold users' content, which must stay out of errors and logs.
            hide_parameters=True,
        )
        sa.event.listen(self._engine, "connect", _configure)
        self._ready = False
        self._preparing = threading.Lock()
        # SQLite has one writer at a time, and a queue is fairer than its busy handler.
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="store-write")
        self._readers = ThreadPoolExecutor(3, thread_name_prefix="store-read")

    async def read(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._readers, self._run, "BEGIN", lambda db: work(db, *args, **kwargs)
        )

    async def write(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Writes are serialised, so `work` may read a row and then set it."""
        return await asyncio.get_running_loop().run_in_executor(
            self._writer, self._run, "BEGIN IMMEDIATE", lambda db: work(db, *args, **kwargs)
        )

    def close(self) -> None:
        self._writer.shutdown()
        self._readers.shutdown()
        self._engine.dispose()

    def _run(self, begin: str, work: Callable[[sa.Connection], T]) -> T:
        try:
            if not self._ready:
                self._prepare()
            return self._transaction(begin, work)
        except (sa.exc.IntegrityError, sa.exc.ProgrammingError):
            raise
        except (sa.exc.DatabaseError, OSError) as error:
            cause = one_line(str(getattr(error, "orig", error)))
            raise Unavailable(
                f"The store {self._file} cannot be used ({cause}). "
                "Check the file, its folder's permissions and the free space."
            ) from None

    def _transaction(self, begin: str, work: Callable[[sa.Connection], T]) -> T:
        with self._engine.begin() as db:
            db.exec_driver_sql(begin)
            return work(db)

    def _prepare(self) -> None:
        with self._preparing:
            if self._ready:
                return
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._transaction("BEGIN", _revision) != REVISION:
                self._create_or_upgrade()
            self._ready = True

    def _create_or_upgrade(self) -> None:
        from filelock import FileLock

        # The change to WAL does not wait for other connections, so processes take turns at it.
        with _ALEMBIC, FileLock(f"{self._file}.lock"):
            with self._engine.connect() as db:
                db.exec_driver_sql("PRAGMA journal_mode=WAL")
            self._transaction("BEGIN IMMEDIATE", _migrate)


def insert_if_absent(db: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]) -> None:
    if rows:
        db.execute(sqlite.insert(table).on_conflict_do_nothing(), rows)


def _sqlite_file(url: str) -> Path:
    try:
        parsed = sa.make_url(url)
    except (sa.exc.ArgumentError, ValueError):
        parsed = None
    if (
        not parsed
        or parsed.get_backend_name() != "sqlite"
        or parsed.database in (None, "", ":memory:")
    ):
        raise ConfigError('`store` must name a SQLite file, as in "sqlite:////srv/handrail.db".')
    return Path(url.partition(":///")[2])


def _configure(connection: Any, _: object) -> None:
    # A ledger row must be on disk before its write begins.
    connection.execute("PRAGMA synchronous=FULL")


def _revision(db: sa.Connection) -> str | None:
    if not sa.inspect(db).has_table("alembic_version"):
        return None
    return db.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()


def _migrate(db: sa.Connection) -> None:
    from alembic import command
    from alembic.config import Config

    if (found := _revision(db)) and found > REVISION:
        raise ConfigError(
            f"The store has schema {found}, and this Handrail knows only {REVISION}. Upgrade it."
        )
    settings = Config(attributes={"connection": db})
    location = str(Path(__file__).with_name("migrations"))
    settings.set_main_option("script_location", location.replace("%", "%%"))
    command.upgrade(settings, REVISION)
