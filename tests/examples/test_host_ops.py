import socket
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest

from handrail.evals.scripted_model import call
from support.shop import outcomes, told


def edit(old, new):
    return call("edit_file", root="etc", path="greeter.toml", old=old, new=new)


FIX = [edit("maintenance = true", "maintenance = false"), call("restart")]


@pytest.fixture
def host(example, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    monkeypatch.setenv("GREETER_PORT", str(port))
    folder, stack = example("host_ops")
    url = f"http://127.0.0.1:{port}/"
    subprocess.run([sys.executable, folder / "greeter.py", "restart"], check=True)
    yield SimpleNamespace(
        stack=stack,
        url=url,
        config=folder / "etc" / "greeter.toml",
        page=lambda: httpx.get(url, trust_env=False, verify=False, timeout=60).text,
    )
    subprocess.run([sys.executable, folder / "greeter.py", "stop"], check=True)


async def test_it_inspects_shows_a_diff_and_restarts_only_after_approval(host):
    look = [call("logs"), call("status"), call("read_file", root="etc", path="greeter.toml")]
    fetch = call("fetch", url=host.url)
    async with host.stack([fetch, look, FIX, fetch, "Fixed."]) as stack:
        run = await stack.start("The greeter answers 503.")
        first = await stack.request(run)
        _, log, status, _ = told(stack)
        assert "maintenance is on" in log
        assert "running as process" in status
        assert "-maintenance = true\n+maintenance = false" in first.changes[0].preview
        assert "greeter.py restart" in first.changes[1].preview

        host.config.write_text(host.config.read_text().replace("Hello", "Welcome"))
        await stack.approve(run)
        assert "Welcome" in (await stack.request(run)).changes[0].preview
        assert host.page() == "Back soon"

        receipt = await stack.finish(run, approve=True)
        assert {outcome for _, outcome in outcomes(receipt)} == {"ok"}
        assert len(receipt.decisions) == 2
        assert host.page() == "Welcome"
        assert "Welcome" in told(stack)[-1]


async def test_a_draft_changes_nothing_until_it_is_promoted(host):
    before = host.config.read_bytes()
    async with host.stack([FIX, "Proposed."]) as stack:
        draft = await stack.finish(await stack.start(autonomy="draft"))
        assert outcomes(draft) == [("edit_file", "proposed"), ("restart", "proposed")]
        assert (host.config.read_bytes(), host.page()) == (before, "Back soon")

        await stack.finish(await stack.client.promote(draft.run.id), approve=True)
        assert host.page() == "Hello"


async def test_a_broken_config_stops_nothing_and_cancel_puts_the_file_back(host):
    before = host.config.read_bytes()
    script = [FIX, [edit('"Hello"', "Hi"), call("restart")], call("ask_human", question="Go on?")]
    async with host.stack(script) as stack:
        run = await stack.start()
        await stack.approve(run)
        await stack.approve(run)
        assert (await stack.request(run)).kind == "question"
        assert host.page() == "Hello"

        await stack.client.cancel(run.id, undo=True)
        await stack.until(run, lambda now: now.ended)
        receipt = await stack.client.receipt(run.id)
        assert outcomes(receipt)[3] == ("restart", "not_performed")
        undone = [(call.undoes, call.outcome) for call in receipt.calls if call.undoes]
        assert undone == [("2.1", "ok"), ("1.2", "refused"), ("1.1", "ok")]
        assert "not undone: restart" in receipt.run.status_text
        assert host.config.read_bytes() == before
