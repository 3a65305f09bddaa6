import json

import pytest
from connectors.desk_server import FORM, LINK, asking
from connectors.kit import Project, definition, desk_app, desk_over_http

from handrail import App, connector
from handrail.evals.scripted_model import call
from support.crashing import warm_up, worker_process
from support.shop import agent, events, eventually, outcomes

pytestmark = pytest.mark.slow

ACCEPTED = {"action": "accept", "content": {"shelf": "a", "tags": ["new", "used"], "count": 1}}
ANSWER = {"shelf": "a", "tags": "new, used"}


def results(receipt):
    return [json.loads(each.result) for each in receipt.calls]


async def test_an_elicitation_is_a_question_that_outlives_worker_and_server(
    handrail_stack, tmp_path
):
    project = Project(tmp_path)
    await project.grant(store="write; errors not-performed")
    script = [[call("desk_store", do="ask", text=t) for t in ("form", "password", "link")], "Done."]
    async with handrail_stack(project.app, script, **project.settings) as stack:
        request = await stack.request(run := await stack.start())
        assert (request.kind, request.summary) == ("question", "desk_store asks: Which shelf?")
        assert request.answer_schema["properties"]["shelf"]["enum"] == ["a", "b"]
        await stack.stop_worker()
        assert project.processes == []
        await stack.start_worker()
        await stack.answer(run, ANSWER | {"tags": "broken"})
        assert "'broken' is not one of" in (await stack.answer(run, ANSWER)).summary
        assert LINK["url"] in (await stack.answer(run, "yes")).summary
        receipt = await stack.finish(run)
        assert results(receipt) == [ACCEPTED, {"action": "decline"}, {"action": "accept"}]

        await stack.request(run := await stack.start())
        await stack.client.cancel(run.id)
        ended = await stack.until(run, lambda now: now.ended)
        assert outcomes(await stack.client.receipt(ended.id))[0] == ("desk_store", "not_performed")


async def test_an_older_server_is_called_again_with_the_answer_only_if_that_is_safe(
    handrail_stack, tmp_path
):
    project = Project(tmp_path, "--legacy")
    await project.grant(store="write; idempotent", send="write")
    script = [call("desk_store", do="ask"), call("desk_send", do="ask")]
    async with handrail_stack(project.app, script, **project.settings) as stack:
        await stack.answer(run := await stack.start(), ANSWER)
        request = await stack.request(run)
        assert request.kind == "unknown_outcome"
        assert "asked in the middle of the call: 'Which shelf?'" in request.summary
        assert json.loads((await stack.client.receipt(run.id)).calls[0].result) == ACCEPTED
    assert [each["name"] for each in project.seen()] == ["store", "store", "send"]


async def test_a_task_is_followed_through_restarts_outages_links_and_questions(
    handrail_stack, tmp_path
):
    with desk_over_http(tmp_path) as server:
        project = Project(tmp_path, url=server.url)
        await project.grant(store="write")
        script = [call("desk_store", do="task", text="t1"), "Done."]
        async with handrail_stack(project.app, script, **project.settings) as stack:
            run = await stack.start()
            await stack.until(run, lambda now: now.status_text == "connector desk: packing")
            await stack.stop_worker()
            await stack.start_worker()
            polls = len(project.seen("tasks/get"))
            await eventually(lambda: len(project.seen("tasks/get")) > polls + 1)
            assert len(events(await stack.client.receipt(run.id), "call_suspended")) in (1, 2)

            server.status, server.down = 503, True
            await stack.until(run, lambda now: "still trying" in now.status_text)
            server.status, server.down = 200, False
            project.set_task("t1", status="input_required", inputRequests={"k1": asking(LINK)})
            await stack.until(run, lambda now: LINK["url"] in now.status_text)
            assert project.seen("tasks/update") == []

            project.set_task("t1", inputRequests={"k2": asking(FORM)})
            receipt = await stack.finish(run, answers=[ANSWER])
            assert results(receipt) == [{"k2": ACCEPTED}]
    assert len(project.seen()) == 1


async def test_a_task_is_cancelled_with_its_run_and_a_lost_one_is_unknown(handrail_stack, tmp_path):
    project = Project(tmp_path)
    await project.grant(store="write; errors not-performed")

    def script(request):
        return call("desk_store", do="task", text=request.goal)

    async with handrail_stack(project.app, script, **project.settings) as stack:
        cancelled, lost = await stack.start("t1"), await stack.start("t2")
        for run in (cancelled, lost):
            await stack.until(run, lambda now: "packing" in now.status_text)
        (tmp_path / "tasks" / "t2").unlink()
        await stack.client.cancel(cancelled.id)
        receipt = await stack.finish(cancelled)
        assert (receipt.run.status, receipt.calls[0].outcome) == ("cancelled", "not_performed")
        assert [each["taskId"] for each in project.seen("tasks/cancel")] == ["t1"]
        request = await stack.request(lost)
        assert request.kind == "unknown_outcome"
        assert "task t2 cannot be followed" in request.summary


async def test_on_its_queue_a_task_is_not_begun_again_once_stopped_and_outlives_a_review(
    handrail_stack, tmp_path
):
    project = Project(tmp_path)
    await project.grant(store="write; idempotent")
    app = App(agent(connector("desk", queue="desks")))

    def script(request):
        return call("desk_store", do="task", text=request.goal)

    async with handrail_stack(app, script, **project.settings) as stack:
        await stack.stop_worker()
        await stack.start_worker(queues=["main"])
        stopped, reworded = await stack.start("t1"), await stack.start("t2")
        await stack.until(stopped, lambda now: now.waiting_for == "queue")
        assert project.processes == []
        await stack.start_worker(queues=["desks"])
        for run in (stopped, reworded):
            await stack.until(run, lambda now: "packing" in now.status_text)
        project.set_task("t1", status="cancelled")
        assert (await stack.request(stopped)).kind == "unknown_outcome"

        await stack.stop_worker()
        project.offer(definition("store", "Put it away."))
        await project.grant(store="write; idempotent")
        polls = len(project.seen("tasks/get"))
        await stack.start_worker()
        await eventually(lambda: len(project.seen("tasks/get")) > polls + 1)
        await stack.client.cancel(reworded.id)
        await stack.until(reworded, lambda now: now.ended)
    assert [each["taskId"] for each in project.seen("tasks/cancel")] == ["t2"]
    assert len(project.seen()) == 2


async def test_a_worker_that_is_killed_takes_its_servers_with_it(handrail_stack, tmp_path):
    warm_up()
    project = Project(tmp_path)
    await project.grant(look="read")
    script = [call("desk_look", do="hang")]
    async with handrail_stack(project.app, script, **project.settings) as stack:
        await stack.stop_worker()
        with worker_process(stack.config, desk_app) as worker:
            await stack.start()
            await eventually(lambda: len(project.processes) == 2)
            worker.kill()
            await eventually(lambda: not project.processes)
