import asyncio
import os
import uuid

import psutil
import pytest

from handrail.errors import NotPerformed
from handrail.host import CommandFailed, Confinement, PathUnder, command_tool


def confined(text, *slots, cwd="/", timeout="60s", **confinement):
    argv = ["sh", "-c", text, "sh", *slots]
    confine = Confinement(**confinement)
    return command_tool("run", "Run it.", argv, cwd=cwd, timeout=timeout, confine=confine)


async def test_without_bubblewrap_the_command_is_refused(call, tmp_path):
    tool = confined("touch ran", cwd=tmp_path, bwrap=str(tmp_path / "bwrap"))
    with pytest.raises(NotPerformed, match="Install bubblewrap"):
        call.preview(tool)
    with pytest.raises(NotPerformed, match="Install bubblewrap"):
        await call(tool)
    assert not (tmp_path / "ran").exists()


async def test_where_bubblewrap_cannot_make_namespaces_the_command_is_refused(call, tmp_path):
    bwrap = tmp_path / "bwrap"
    bwrap.write_text("#!/bin/sh\necho 'No permissions to create a namespace' >&2\nexit 1\n")
    bwrap.chmod(0o755)
    with pytest.raises(NotPerformed, match="No permissions"):
        await call(confined("touch ran", cwd=tmp_path, bwrap=str(bwrap)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.confinement
async def test_only_named_folders_are_there_and_only_writable_ones_change(call, tmp_path):
    for name in ("work/out", "inputs", "hidden"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "inputs/a").write_text("data")
    tool = confined(
        'cp "$1" out/b; touch c 2>/dev/null; test -w /usr || echo fixed; ls ..',
        PathUnder("file", tmp_path / "inputs"),
        cwd=tmp_path / "work",
        writable=[tmp_path / "work/out"],
    )
    assert (await call(tool, file="a"))["output"].split() == ["fixed", "inputs", "work"]
    assert (tmp_path / "work/out/b").read_text() == "data"
    assert not (tmp_path / "work/c").exists()
    assert call.preview(tool, file="a").endswith(f"may write to {tmp_path}/work/out")


@pytest.mark.confinement
async def test_it_has_a_network_of_its_own_and_no_capabilities(call):
    tool = confined("readlink /proc/self/ns/net; grep CapEff /proc/self/status")
    network, _, capabilities = (await call(tool))["output"].split()
    assert network != os.readlink("/proc/self/ns/net")  # noqa: PTH115
    assert int(capabilities, 16) == 0


@pytest.mark.confinement
async def test_a_failure_to_confine_is_told_from_a_failure_of_the_command(call, tmp_path):
    with pytest.raises(NotPerformed, match="gone"):
        await call(confined("exit 1", writable=[tmp_path / "gone"]))
    with pytest.raises(CommandFailed, match="code 1"):
        await call(confined("exit 1"))


@pytest.mark.confinement
@pytest.mark.parametrize("ending", ["wait", "exit 1"])
async def test_a_child_in_a_session_of_its_own_ends_too(call, ending):
    mark = f"300.{uuid.uuid4().int % 10**9}"
    with pytest.raises(CommandFailed, match="started"):
        await call(confined(f"setsid sleep {mark} & echo started; {ending}", timeout="2s"))
    async with asyncio.timeout(20):
        while any(mark in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
