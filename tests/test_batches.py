import csv
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail import batches
from handrail.batches import Row, read_batch, start_batch
from handrail.errors import ConfigError, NotFound
from support.shop import agent

CSV = 'goal,tenant\nRefund Zoë €5,acme\n"Say ""hi"", then\nleave",\n'
JOBS = [("Refund Zoë €5", "acme"), ('Say "hi", then\nleave', None)]
TENANTS = {"default": {"autonomy": "production"}, "acme": {}}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    file = tmp_path_factory.mktemp("batches") / "jobs"

    def read(content, **options):
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_batch(file, **options)

    return read


def split_at(delimiter):
    return re.sub(",(?! )", delimiter, CSV)


@pytest.mark.parametrize(
    "content",
    [
        *(CSV.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        *map(split_at, ",;\t|"),
        "sep=;\n" + split_at(";"),
        CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        CSV.replace("d Z", "d\xa0Z"),
        CSV.replace("ë", "e\u0308"),
        CSV.replace("goal,tenant", " Goal , TENANT,,"),
        CSV.replace("acme\n", "acme\n\n,\n\ufeffgoal,tenant\n"),
        'Jobs for "May", final\n,\n\n' + CSV,
        "".join(json.dumps({"Goal": goal, "tenant": name}) + "\r\n\r\n" for goal, name in JOBS),
    ],
)
def test_a_file_gives_the_same_jobs_however_it_was_saved(read, content):
    assert [(row.goal, row.tenant) for row in read(content)] == JOBS


@given(
    st.lists(st.text("ab ,;\t|\"'\n{é", min_size=1).map(lambda text: f"x{text}x"), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from([[], ["note"]]),
)
def test_whatever_a_csv_writer_writes_is_read_back(read, goals, delimiter, more):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([cell, *more] for cell in ["goal", *goals])
    assert [row.goal for row in read(text.getvalue())] == goals


def test_a_template_fills_in_cells_as_they_are_written(read):
    template = "Refund {Order ID}: {amount} {{net}}"
    from_csv = read("order-id,Amount,Idempotency Key\n{amount},12.50,k\n", template=template)
    assert from_csv == [Row(2, "Refund {amount}: 12.50 {net}", None, "k")]
    from_json = read('{"order_id": [7], "amount": 12.50}', template=template)
    assert from_json == [Row(1, "Refund [7]: 12.50 {net}")]
    assert read("id,Task\n1,Go\n", goal_column="task") == [Row(2, "Go")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ("goal\n", "has no rows"),
        ("Jobs\nid,gaol\n1,x", "line 2: the header has no column 'goal'. Did you mean 'gaol'"),
        ("goal,Goal\na,b", "line 1: two columns are named 'goal'"),
        ("Goal\nid,goal\n1,a", "line 1: this or line 2 could be the header"),
        ('goal,id\n"a\nb",1\n,2', "line 4: 'goal' is empty"),
        ("goal,id\nGo, now,1", "line 2: 'Go,now,1' does not have the header's 2 cells.*quotes"),
        ("goal,id\nGo,1\nTotal: 1", "line 3: 'Total: 1'.*remove the line"),
        ("goal,cents\nGo,1\nTotal,1", "line 3: 'Total' begins a row of sums"),
        ('goal,id\n"Go,1\nStop,2', "line 2: '\"Go,1' has a quote"),
        ("goal,tenent\nGo,acme", "'tenent' looks like 'tenant'"),
        ("goal,idempotency_key\nGo," + "k" * 201, "line 2: .* at most 200"),
        pytest.param("goal\n" + "x" * 200_000, "line 2: .*limit of 128 KB", id="long"),
        (b"goal\n" + "Вернуть заказ".encode("cp1251"), "line 2: the byte 0xC2 .* as UTF-8"),
        ("goal\nZapłać".encode("cp1250"), "line 2: the byte 0xB3"),
        ("goal\nCafé".encode("mac-roman"), "line 2: the byte 0x8E"),
        ("goal\nZoë\n".encode() + "Zoë".encode("cp1252"), "line 3: the byte 0xEB"),
        (b"PK\x03\x04\x00", "workbook"),
        ('# May\n{"goal": NaN}', "(?s)line 1: '# May'.*one JSON object.*line 2: 'goal' is empty"),
        ('[{"goal": "a"}]', "not JSON Lines"),
        ('{"goal": "a"}\n{"goal": \n7\n{"task": "b"}', "(?s)line 2: .*line 3: .*line 4: it has no"),
        ('{"goal": "a", "goal": "b"}', "line 1: .*'goal' twice"),
        ("goal,id\n" + ",1\n" * 12, "line 11: .*\n  and 2 more"),
    ],
)
def test_a_file_that_would_need_a_guess_is_refused_with_the_line_and_the_fix(
    read, content, message
):
    with pytest.raises(ConfigError, match=message):
        read(content)


def test_a_wrong_template_a_missing_file_and_too_many_rows_are_refused(read, tmp_path, monkeypatch):
    for template in ("Refund", "Refund {goal", "Refund {goal} {}"):
        with pytest.raises(ConfigError, match="must name a column in braces"):
            read(CSV, template=template)
    with pytest.raises(ConfigError, match="No such file"):
        read_batch(tmp_path / "none.csv")
    monkeypatch.setattr(batches, "MOST_ROWS", 1)
    with pytest.raises(ConfigError, match="limit of 1 rows"):
        read(CSV)


async def started(stack, rows, **options):
    return [run async for run in start_batch(stack.client, "desk", rows, **options)]


async def test_a_file_that_is_run_again_starts_only_its_new_rows(handrail_stack, read):
    async with handrail_stack(agent(), ["Done."], tenants=TENANTS) as stack:
        rows = read("goal,tenant\nA,\nA,\nA,acme\nB,\n")
        first = await started(stack, rows)
        assert [(r.goal, r.tenant) for r in first] == [
            (r.goal, r.tenant or "default") for r in rows
        ]
        a1, a2, acme, b = (run.id for run in first)

        saved_again = "Tenant;Goal\r\n;C\r\n;B\r\nacme;A\r\ndefault;A\r\n;A\r\n".encode("utf-16")
        new, *old = await started(stack, read(saved_again))
        assert [run.id for run in old] == [b, acme, a1, a2]
        assert len({new.id, a1, a2, acme, b}) == len(await stack.client.ls()) == 5

        only_b = read('{"goal": "B"}')
        assert (await started(stack, only_b, autonomy="production"))[0].id == b
        assert (await started(stack, only_b, autonomy="draft"))[0].id != b
        assert (await started(stack, only_b, key_prefix="june"))[0].id != b
        assert (await stack.finish(new)).run.status == "succeeded"


async def test_one_bad_row_keeps_every_row_from_starting(handrail_stack, read):
    async with handrail_stack(agent(), ["Done."], tenants=TENANTS) as stack:
        held = await stack.start("Old", idempotency_key="held")
        for last, message in [
            ("B,acne,", "line 3: No tenant 'acne'.*Did you mean 'acme'"),
            ("B,acme,", "line 3: Tenant 'acme' may go no higher"),
            ("B,,k", "line 3: the idempotency key 'k' is that of line 2"),
            ("B,,held", f"line 3: the idempotency key 'held' is that of run {held.id}"),
        ]:
            rows = read(f"goal,tenant,idempotency_key\nA,,k\n{last}")
            with pytest.raises(ConfigError, match=message):
                await started(stack, rows, autonomy="production")
        with pytest.raises(NotFound, match="No tenant 'nobody'"):
            await started(stack, rows, tenant="nobody")
        assert [run.id for run in await stack.client.ls()] == [held.id]
        assert (await started(stack, read("goal,idempotency_key\nOld,held")))[0].id == held.id
