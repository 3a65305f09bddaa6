import json
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.errors import ConfigError, InvalidArguments, NotPerformed
from handrail.host import file_tools, files
from handrail.host.changes import Change, reverse


def named(**options):
    return SimpleNamespace(**{tool.name.split("_")[0]: tool for tool in file_tools(**options)})


@pytest.fixture
def root(tmp_path):
    for name in ("root/logs", "outside"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "outside/a").write_text("private")
    return tmp_path / "root"


@pytest.fixture
def tools(root):
    return named(writable={"etc": root}, read_only={"logs": root / "logs"}, max_bytes=1000)


async def test_files_are_written_edited_read_and_listed(call, tools):
    await call(tools.write, root="etc", path="a", content="port=1\n")
    await call(tools.edit, root="etc", path="a", old="1", new="22")
    assert await call(tools.read, root="etc", path="a") == "port=22\n"
    assert (await call(tools.list, root="etc"))["entries"] == [
        {"name": "a", "type": "file", "bytes": 8},
        {"name": "logs", "type": "folder"},
    ]


def test_options_reach_the_writes_and_leave_the_reads_alone(root):
    made = file_tools(writable={"etc": root}, prefix="web_", effect="write", timeout="5s")
    assert [(tool.name, tool.effect, tool.seconds) for tool in made] == [
        ("web_list_files", "read", 5),
        ("web_read_file", "read", 5),
        ("web_write_file", "write", 5),
        ("web_edit_file", "write", 5),
    ]
    assert named(writable={"etc": root}).write.effect == "irreversible"
    assert len(file_tools(read_only={"etc": root})) == 2
    with pytest.raises(ConfigError, match="read_only"):
        file_tools(writable={"etc": root}, effect="read")


@pytest.mark.parametrize(
    "path", ["../outside/a", "{outside}/a", "file", "folder/a", "dangling", "loop/../folder/a"]
)
async def test_no_path_leaves_its_root(call, tools, root, path):
    outside = root.parent / "outside"
    links = {"file": outside / "a", "folder": outside, "dangling": outside / "b", "loop": "loop"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    path = path.format(outside=outside)
    for tool, more in [(tools.read, {}), (tools.list, {}), (tools.write, {"content": "x"})]:
        with pytest.raises(NotPerformed, match="outside its root"):
            await call(tool, root="etc", path=path, **more)
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [("a", "private")]


async def test_a_link_inside_the_root_is_followed_and_kept(call, tools, root):
    (root / "real").write_text("old")
    (root / "link").symlink_to("real")
    assert "etc/real" in call.preview(tools.write, root="etc", path="link", content="new")
    await call(tools.write, root="etc", path="link", content="new")
    assert (root / "link").is_symlink()
    assert (root / "real").read_text() == "new"


@pytest.mark.parametrize(("swapped", "target"), [("sub", "outside"), ("sub/a", "outside/a")])
@pytest.mark.parametrize("writing", [False, True])
async def test_a_link_swapped_in_after_the_check_is_refused(
    call, tools, root, monkeypatch, swapped, target, writing
):
    (root / "sub").mkdir()
    (root / "sub/a").write_text("mine")
    check = files.beneath

    def check_then_swap(*arguments):
        path = check(*arguments)
        (root / swapped).rename(root / "moved")
        (root / swapped).symlink_to(root.parent / target)
        return path

    monkeypatch.setattr(files, "beneath", check_then_swap)
    tool, more = (tools.write, {"content": "x"}) if writing else (tools.read, {})
    with pytest.raises(NotPerformed):
        await call(tool, root="etc", path="sub/a", **more)
    assert (root.parent / "outside/a").read_text() == "private"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("fifo", "not a regular file"),
        ("logs", "is a folder|read-only"),
        ("", "is a folder"),
        ("large", "limit of 1,000"),
        ("binary", "not UTF-8"),
        ("gone/a", "No such file"),
        ("a\0", "control character"),
        ("a" * 300, "too long"),
    ],
)
async def test_only_text_files_of_bounded_size_are_touched(call, tools, root, path, message):
    os.mkfifo(root / "fifo")
    (root / "large").write_text("x" * 1001)
    (root / "binary").write_bytes(b"\xff\xfe")
    with pytest.raises(NotPerformed, match=message):
        await call(tools.read, root="etc", path=path)
    with pytest.raises(NotPerformed, match=message):
        await call(tools.write, root="etc", path=path, content="x")


def test_a_write_that_cannot_succeed_is_refused_by_its_preview(call, tools, root):
    (root / "setuid").touch()
    (root / "setuid").chmod(0o4755)
    for path, content, message in [
        ("a", "x" * 1001, "limit"),
        ("a", "\0", "NUL"),
        ("setuid", "x", "setuid"),
        ("logs/a", "x", "read-only root 'logs'"),
    ]:
        with pytest.raises(NotPerformed, match=message):
            call.preview(tools.write, root="etc", path=path, content=content)
    with pytest.raises(InvalidArguments):
        call.preview(tools.write, root="logs", path="a", content="x")


async def test_each_tenant_has_its_own_root(call, root):
    folders = {"acme": root, "zen": root / "logs"}
    tools = named(writable={"home": lambda ctx: folders[ctx.tenant]})
    for tenant, folder in folders.items():
        call.act_as(tenant)
        await call(tools.write, root="home", path="who", content=tenant)
        assert (folder / "who").read_text() == tenant
    call.act_as("stranger")
    with pytest.raises(NotPerformed, match="tenant 'stranger'"):
        await call(tools.read, root="home", path="who")


async def test_a_write_keeps_mode_mark_and_line_endings(call, tools, root):
    (root / "a").write_bytes(b"\xef\xbb\xbfone\r\n")
    (root / "a").chmod(0o750)
    with (root / "a").open("rb") as reader:
        await call(tools.write, root="etc", path="a", content="one\ntwo\n")
        assert reader.read() == b"\xef\xbb\xbfone\r\n"
    await call(tools.edit, root="etc", path="a", old="one\ntwo", new="1\n2")
    assert (root / "a").read_bytes() == b"\xef\xbb\xbf1\r\n2\r\n"
    assert (root / "a").stat().st_mode & 0o777 == 0o750


async def test_a_file_changed_in_mid_write_is_left_alone(call, tools, root, monkeypatch):
    (root / "a").write_text("old")
    monkeypatch.setattr(os, "fsync", lambda _: (root / "a").write_text("theirs"))
    with pytest.raises(NotPerformed, match="changed meanwhile"):
        await call(tools.write, root="etc", path="a", content="mine")
    assert (root / "a").read_text() == "theirs"
    assert sorted(path.name for path in root.iterdir()) == ["a", "logs"]


def test_concurrent_edits_are_all_kept(call, tools, root):
    (root / "a").write_text("abcdefgh")
    edits = [{"root": "etc", "path": "a", "old": c, "new": c.upper()} for c in "abcdefgh"]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda edit: tools.edit.handler(call.ctx, edit), edits))
    assert (root / "a").read_text() == "ABCDEFGH"


@pytest.mark.parametrize(("old", "message"), [("b", "is not in"), ("aa", "more than once")])
async def test_an_edit_needs_exactly_one_match(call, tools, root, old, message):
    (root / "a").write_text("aaa")
    with pytest.raises(NotPerformed, match=message):
        await call(tools.edit, root="etc", path="a", old=old, new="x")


@pytest.mark.parametrize(
    ("arguments", "diff"),
    [
        ({"content": "b\n"}, ["-a", "+b"]),
        ({"content": "a"}, [" a", "+\\ No newline at end of file"]),
        ({"content": "a\n", "line_endings": "crlf"}, ["-a", "+a␍"]),
    ],
)
def test_the_preview_shows_every_difference(call, tools, root, arguments, diff):
    (root / "a").write_text("a\n")
    assert call.preview(tools.write, root="etc", path="a", **arguments).split("\n")[1:] == diff
    assert (root / "a").read_text() == "a\n"


def test_the_preview_changes_exactly_when_the_file_does(call, tools, root):
    def preview_with(last_line):
        (root / "a").write_text("port=1\n" + "\n" * 20 + last_line)
        return call.preview(tools.edit, root="etc", path="a", old="port=1", new="port=2")

    assert preview_with("x") == preview_with("x") != preview_with("y")


def test_reconcile_answers_only_when_the_file_shows_it(call, tools, root):
    write = {"root": "etc", "path": "a", "content": "new"}
    edit = {"root": "etc", "path": "a", "old": "old", "new": "new"}

    def verdicts(content):
        (root / "a").write_bytes(content)
        answers = tools.write.reconcile(call.ctx, write), tools.edit.reconcile(call.ctx, edit)
        return [answer and answer["path"] for answer in answers]

    assert verdicts(b"new") == ["etc/a", "etc/a"]
    assert verdicts(b"old") == [None, False]
    assert verdicts(b"old new") == verdicts(b"other") == verdicts(b"\xff") == [None, None]


async def test_undo_walks_back_to_no_file(call, tools, root):
    write = {"root": "etc", "path": "a", "content": "one\r\ntwo"}
    edit = {"root": "etc", "path": "a", "old": "one", "new": "1"}
    written, edited = await call(tools.write, **write), await call(tools.edit, **edit)
    with pytest.raises(NotPerformed, match="has changed since"):
        tools.write.undo(call.ctx, write, written)
    tools.edit.undo(call.ctx, edit, json.loads(json.dumps(edited)))
    assert (root / "a").read_bytes() == b"one\r\ntwo"
    tools.write.undo(call.ctx, write, written)
    assert not (root / "a").exists()


async def test_undo_never_restores_a_scrubbed_or_unrecorded_file(call, tools, root):
    (root / "a").write_text("token=s3cret\n")
    write = {"root": "etc", "path": "a", "content": "none\n"}
    scrubbed = json.dumps(await call(tools.write, **write)).replace("s3cret", "[secret]")
    with pytest.raises(NotPerformed, match="held a secret"):
        tools.write.undo(call.ctx, write, json.loads(scrubbed))
    with pytest.raises(NotPerformed, match="not recorded"):
        tools.write.undo(call.ctx, write, tools.write.reconcile(call.ctx, write))
    assert (root / "a").read_text() == "none\n"


@settings(derandomize=True, deadline=None)
@given(st.text("ab\r\n"), st.text("ab\r\n"))
def test_any_change_shows_and_can_be_reversed(before, after):
    change = Change("a", before, after)
    assert str(change.diff()).endswith("(no change)") == (before == after)
    assert reverse("a", after, change.result()) == before
