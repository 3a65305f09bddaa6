"""Opens the database, brings its schema up to date, and runs transactions."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from handrail.encryption.keyring import Keyring
from handrail.errors import ConfigError, Unavailable
from handrail.store.backends import backend_for
from handrail.store.batching import Batches
from handrail.store.columns import give_keyring
from handrail.store.locks import HELD, hold
from handrail.store.lookout import Lookout, glances
from handrail.text import one_line

if TYPE_CHECKING:
    from handrail.config import Config

P = ParamSpec("P")
T = TypeVar("T")

REVISION = "0001"
_TRIES = 3
_ALEMBIC = threading.Lock()  # It keeps the connection that it is migrating in a global.


class Store:
    """Use it on one event loop at a time."""

    def __init__(self, url: str, keyring: Keyring | None = None) -> None:
        self.keyring = keyring or Keyring()
        self._backend = backend_for(url)
        give_keyring(self._backend.engine.dialect, self.keyring)
        self._ready = False
        self._preparing = threading.Lock()
        self._writers = ThreadPoolExecutor(self._backend.WRITERS, thread_name_prefix="store-write")
        self._readers = ThreadPoolExecutor(self._backend.READERS, thread_name_prefix="store-read")
        self._batches = Batches(self._commit, lanes=self._backend.WRITERS, most=self._backend.BATCH)
        self.lookout = Lookout(lambda run_ids: self.read(glances, run_ids))

    @classmethod
    def of(cls, config: "Config") -> "Store":
        return cls(config.store_url, Keyring.of(config))

    @property
    def name(self) -> str:
        """Where it is, without a password."""
        return self._backend.name

    async def read(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """`work` sees the store as it was at one moment."""
        return await self._on(
            self._readers, lambda: self._transaction(lambda db: work(db, *args, **kwargs))
        )

    async def write(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """`work` may read a row and then set it, once it has called `hold`. It may be run again."""
        result: T = await self._batches.write(lambda db: work(db, *args, **kwargs))
        return result

    async def wipe_free_space(self) -> str | None:
        """Rewrite the files, which hold old rows. Returns what that could not reach."""
        return await self._on(self._writers, self._backend.wipe_free_space)

    def close(self) -> None:
        self._writers.shutdown()
        self._readers.shutdown()
        self._backend.engine.dispose()

    async def _commit(self, work: Callable[[sa.Connection], T]) -> T:
        return await self._on(self._writers, lambda: self._transaction(work, writing=True))

    async def _on(self, threads: ThreadPoolExecutor, job: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(threads, self._guarded, job)

    def _guarded(self, job: Callable[[], T]) -> T:
        try:
            if not self._ready:
                self._prepare()
            return job()
        except sa.exc.IntegrityError:
            raise
        except (sa.exc.DBAPIError, OSError) as error:
            cause = one_line(str(getattr(error, "orig", error)).partition("\n")[0], 300)
            raise Unavailable(
                f"The store {self.name} cannot be used ({cause}). {self._backend.REMEDY}"
            ) from None

    def _transaction(self, work: Callable[[sa.Connection], T], *, writing: bool = False) -> T:
        tries_left = _TRIES
        while True:
            with self._backend.engine.begin() as db:
                try:
                    db.info[HELD] = self._backend.begin(db, writing=writing)
                    return work(db)
                except sa.exc.DBAPIError as error:  # Not from the commit, so nothing was stored.
                    if not (tries_left := tries_left - 1) or not self._backend.is_passing(error):
                        raise
                    db.rollback()

    def _prepare(self) -> None:
        with self._preparing:
            if not self._ready:
                self._backend.make_room()
                if self._transaction(_revision) != REVISION:
                    with _ALEMBIC, self._backend.migrating():
                        self._transaction(_migrate, writing=True)
                self._ready = True


def _revision(db: sa.Connection) -> str | None:
    if not sa.inspect(db).has_table("alembic_version"):
        return None
    return db.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()


def _migrate(db: sa.Connection) -> None:
    from alembic import command
    from alembic.config import Config as AlembicConfig

    settings = AlembicConfig(attributes={"connection": db})
    location = str(Path(__file__).with_name("migrations"))
    settings.set_main_option("script_location", location.replace("%", "%%"))
    hold(db, "schema")
    if (found := _revision(db)) and found > REVISION:
        raise ConfigError(
            f"The store has schema {found}, and this Handrail knows only {REVISION}. Upgrade it."
        )
    command.upgrade(settings, REVISION)
