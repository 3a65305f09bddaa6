"""Tasks and questions, hook by hook, with no run around them."""

import asyncio

import pytest
from connectors.desk_server import FORM, asking, said
from connectors.kit import Project, definition, desk_over_http, is_running

from handrail import NotPerformed
from handrail.connectors.servers import ConnectorError
from handrail.errors import NotRepeatable
from handrail.suspending import Resumption, Suspend
from support.shop import eventually


async def suspended(calling):
    with pytest.raises(Suspend) as caught:
        await calling
    return caught.value


def resume(call, suspension, why="due", answer=None, /, **arguments):
    resumption = Resumption(state=suspension.state, why=why, answer=answer)
    return call("store", resumption, hook="resume", **arguments)


def begin(call, name):
    return suspended(call("store", do="task", text=name, path="memory"))


async def test_a_write_that_a_person_stopped_is_not_repeatable(tmp_path):
    project, failed = Project(tmp_path), said("Stopped.", isError=True)
    await project.grant(store="write; idempotent")
    async with project.tools() as call:
        task = await begin(call, "cancelled")
        project.set_task("cancelled", status="cancelled")
        with pytest.raises(NotRepeatable, match="was cancelled"):
            await resume(call, task)

        asked = await suspended(call("store", do="ask", path="needed"))
        with pytest.raises(NotRepeatable, match="decline"):
            await resume(call, asked, "declined", do="ask", path="needed")

        task = await suspended(resume(call, asked, "declined", do="ask", path="then a task"))
        project.set_task("after", status="failed")
        with pytest.raises(NotRepeatable, match="failed"):
            await resume(call, task)

        for name, error in [("declined", NotRepeatable), ("answered", ConnectorError)]:
            task = await begin(call, name)
            project.set_task(name, status="input_required", inputRequests={"k": asking(FORM)})
            asked = await suspended(resume(call, task))
            project.set_task(name, status="working")
            task = await suspended(resume(call, asked, name, {"shelf": "a"}))
            project.set_task(name, status="completed", result=failed)
            with pytest.raises(error, match="Stopped"):
                await resume(call, task)


async def test_a_task_outlives_interrupted_and_slow_reads_and_polls_but_not_a_hung_write(tmp_path):
    project, go = Project(tmp_path), tmp_path / "go"
    project.offer(*map(definition, ("look", "peek", "store", "send")))
    await project.grant(
        look="read", peek="read; timeout 0.1s", store="write", send="write; timeout 0.1s"
    )
    async with project.tools() as call:
        task = await begin(call, "t1")
        reading = asyncio.create_task(call("look", do="progress"))
        await eventually(lambda: len(project.seen()) == 2)
        reading.cancel()
        await asyncio.wait([reading])
        polling = asyncio.create_task(resume(call, task))  # The server is still in the read.
        for _ in range(20):
            await asyncio.sleep(0)
        assert polling.cancel()
        await asyncio.wait([polling])
        go.touch()
        assert "packing" in (await suspended(resume(call, task))).text

        go.unlink()
        with pytest.raises(ConnectorError, match="did not answer"):
            await call("peek", do="progress")
        go.touch()
        assert "packing" in (await suspended(resume(call, task))).text

        go.unlink()
        with pytest.raises(ConnectorError, match="did not answer"):
            await call("send", do="progress")
        assert project.processes == []
        with pytest.raises(ConnectorError, match="No such task"):
            await resume(call, task)


async def test_a_task_is_asked_of_the_process_that_holds_it_which_is_kept_no_longer(tmp_path):
    (key := tmp_path / "key").write_text("first")
    tenants = {"default": {"secrets": {"desk": f"file:{key}"}}}
    env = {"DESK_TOKEN": "{secret:desk}"}
    project = Project(tmp_path, tenants=tenants, env=env, connections=2, idle="0.05s")
    await project.grant(look="read", store="write")
    async with project.tools() as call:
        done, lost = await asyncio.gather(begin(call, "done"), begin(call, "lost"))
        holders = {each["arguments"]["text"]: each["pid"] for each in project.seen()}
        assert len({*holders.values()}) == 2

        reads = asyncio.gather(*(call("look", do="progress") for _ in holders))
        await eventually(lambda: len(project.seen()) == 4)
        polls = asyncio.gather(*(suspended(resume(call, each)) for each in (lost, done)))
        (tmp_path / "go").touch()
        await asyncio.gather(reads, polls)

        key.write_text("second")
        assert await call("look", do="whoami") == "I was given second"
        await eventually(lambda: {*project.processes} == {*holders.values()})
        for each in (done, done, lost):
            await suspended(resume(call, each))
        assert {(e["taskId"], e["pid"]) for e in project.seen("tasks/get")} == {*holders.items()}

        (tmp_path / "tasks" / "lost").unlink()
        with pytest.raises(ConnectorError, match="cannot be followed"):
            await resume(call, lost)
        await eventually(lambda: not is_running(holders["lost"]))
        project.set_task("done", status="completed", result=said("Packed."))
        assert await resume(call, done) == "Packed."
        await eventually(lambda: not project.processes)


async def test_under_a_new_grant_a_task_is_followed_but_no_arguments_are_sent_again(tmp_path):
    with desk_over_http(tmp_path) as server:
        project = Project(tmp_path, url=server.url)
        await project.grant(store="write; errors not-performed")
        async with project.tools() as call:
            task, asked = await begin(call, "t1"), await suspended(call("store", do="ask"))
            project.offer(definition("store", "Put it away."))
            await suspended(resume(call, task))
        await project.grant(store="write; errors not-performed")
        async with project.tools() as call:
            with pytest.raises(NotPerformed, match="not sent again"):
                await resume(call, asked, "answered", {"shelf": "a"}, do="ask")
            await suspended(resume(call, task))
            with pytest.raises(NotPerformed, match="was cancelled"):
                await resume(call, task, "cancelled")
    assert (len(project.seen()), len(project.seen("tasks/cancel"))) == (2, 1)


async def test_an_unreachable_task_is_waited_for_only_so_long_at_a_stretch(tmp_path):
    def aged(suspension, seconds):
        suspension.state["unreachable_since"] -= seconds
        return suspension

    with desk_over_http(tmp_path) as server:
        project = Project(tmp_path, url=server.url, wait_unreachable="1h")
        await project.grant(store="write; errors not-performed")
        async with project.tools() as call:
            task = await begin(call, "t1")
            for down in (True, False, True):
                server.status, server.down = 503, down
                task = await suspended(resume(call, task))
                assert ("still trying" in task.text) == down
                if down:
                    task = await suspended(resume(call, aged(task, 3000)))
            with pytest.raises(ConnectorError, match=r"t1 cannot be followed.*HTTP 503"):
                await resume(call, aged(task, 601))
