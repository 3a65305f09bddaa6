import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from handrail.errors import ConfigError, Unavailable
from handrail.store import Store, runs, tables


async def read(path, work=runs.search):
    with closing(Store(f"sqlite:///{path}")) as store:
        return await store.read(work)


async def test_the_migrations_make_exactly_the_schema_that_the_code_expects(tmp_path):
    def differences(db):
        modes = [
            db.exec_driver_sql(f"PRAGMA {name}").scalar()
            for name in ("journal_mode", "synchronous")
        ]
        return compare_metadata(MigrationContext.configure(db), tables.metadata), modes

    assert await read(tmp_path / "50% ?é" / "store.db", differences) == ([], ["wal", 2])


async def test_many_may_open_new_stores_at_once(tmp_path):
    code = (
        "import asyncio, sys; from handrail.store import Store, runs;"
        "asyncio.run(Store(sys.argv[1]).read(runs.search))"
    )
    command = [sys.executable, "-c", code, f"sqlite:///{tmp_path / '0.db'}"]
    others = [asyncio.to_thread(subprocess.run, command, check=True) for _ in range(3)]
    results = await asyncio.gather(*others, *(read(tmp_path / f"{n % 4}.db") for n in range(8)))
    assert results[3:] == [[]] * 8


async def test_a_store_from_a_newer_version_is_refused(tmp_path):
    await read(tmp_path / "store.db")
    with closing(sqlite3.connect(tmp_path / "store.db")) as db, db:
        db.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(ConfigError, match="Upgrade it"):
        await read(tmp_path / "store.db")


async def test_a_file_that_is_no_store_is_named_and_left_alone(tmp_path):
    (file := tmp_path / "store.db").write_text("my notes " * 100)
    with pytest.raises(Unavailable, match="not a database"):
        await read(file)
    assert file.read_text() == "my notes " * 100
