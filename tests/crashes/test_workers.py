import asyncio
import itertools
import os
import signal
import threading
import time
from decimal import Decimal

import psutil
import pytest

from handrail.evals.scripted_model import Say, call
from handrail.store import journal, ledger, pools
from support.crashing import Receiver, spender, warm_up, worker_process
from support.shop import events, eventually, outcomes

CHARGE = [call("charge", cents=10), "Done."]
KINDS = ["plain", "ungated", "business_key", "idempotent", "reconciled"]
SOON = {"lost_after": "5s"}


@pytest.fixture(scope="module", autouse=True)
def _fork_server():
    warm_up()


async def approved(stack, receiver):
    """A run whose write is the next thing that a worker will do."""
    if receiver.kind == "ungated":
        await stack.stop_worker()
        return await stack.start()
    run = await stack.start()
    request = await stack.request(run)
    await stack.stop_worker()
    await stack.services.temporal.get_workflow_handle(run.id).signal("approve", request.id)
    return run


@pytest.mark.parametrize(
    "point", ["before_ledger", "before_effect", "after_effect", "before_report"]
)
async def test_a_kill_around_a_write_neither_repeats_it_blindly_nor_loses_it(
    handrail_stack, tmp_path, point
):
    async def crash(kind):
        receiver = Receiver(tmp_path, kind, timeout="10s")
        async with handrail_stack(receiver.app(), CHARGE, **SOON) as stack:
            run = await approved(stack, receiver)
            with worker_process(stack.config, receiver.app, at=point) as doomed:
                await eventually(lambda: doomed.exitcode == -signal.SIGKILL)
            reached = len(receiver.keys)
            assert reached == (point in ("after_effect", "before_report"))

            await stack.start_worker()
            if point in ("before_effect", "after_effect") and kind not in (
                "idempotent",
                "reconciled",
            ):
                asking = await stack.until(run, lambda run: "unknown outcome" in run.status_text)
                assert len(receiver.keys) == reached
                await stack.client.resolve(run.id, asking.requests[0].id, happened=bool(reached))
            await stack.until(run, lambda run: run.ended)
            receipt = await stack.finish(run)
            assert (receipt.run.status, outcomes(receipt)) == ("succeeded", [("charge", "ok")])
            assert (receiver.charges, len(set(receiver.keys))) == (1, 1)
            assert receipt.lost_workers >= 1
            assert receipt.run.steps == 2

    await asyncio.gather(*map(crash, KINDS))


@pytest.mark.slow
async def test_a_frozen_worker_makes_no_second_write_and_its_late_result_is_recorded(
    handrail_stack, tmp_path
):
    receiver = Receiver(tmp_path, timeout="60s")
    async with handrail_stack(receiver.app(), CHARGE, **SOON) as stack:
        run = await approved(stack, receiver)
        with worker_process(
            stack.config, receiver.app, at="after_effect", how=signal.SIGSTOP
        ) as frozen:
            await eventually(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
            await stack.start_worker()
            await stack.until(run, lambda run: "unknown outcome" in run.status_text)
            os.kill(frozen.pid, signal.SIGCONT)
            await stack.until(run, lambda run: run.ended)
        receipt = await stack.finish(run)
        assert (outcomes(receipt), receiver.charges) == ([("charge", "ok")], 1)
        assert [late.result.text for late in receipt.effects[0].late] == ["charged"]


@pytest.mark.slow
async def test_a_worker_that_thaws_after_its_deadline_does_not_begin_the_write(
    handrail_stack, tmp_path
):
    receiver = Receiver(tmp_path, "reconciled")
    async with handrail_stack(receiver.app(), CHARGE, **SOON) as stack:
        run = await approved(stack, receiver)
        with worker_process(
            stack.config, receiver.app, at="before_effect", how=signal.SIGSTOP
        ) as frozen:
            await eventually(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
            await stack.start_worker()
            await stack.until(run, lambda run: run.ended)
            os.kill(frozen.pid, signal.SIGCONT)

            async def heard_from():
                return (await stack.client.store.read(ledger.of_run, run.id))[0].late

            (late,) = await eventually(heard_from)
        assert (late.state, late.contradicts, receiver.charges) == ("not_performed", False, 1)


def stalling_at_step_two():
    """Two quick steps, and a third whose first attempt stalls until it is released."""
    stalled, release = threading.Event(), threading.Event()

    def script(request):
        if request.step < 2:
            return call("no_such_tool", n=request.step)
        if not stalled.is_set():
            stalled.set()
            release.wait(90)
        return "Done."

    return script, stalled, release


@pytest.mark.parametrize("background", [False, True])
async def test_a_kill_during_a_model_call_repeats_no_finished_call(
    handrail_stack, tmp_path, background
):
    script, stalled, release = stalling_at_step_two()
    receiver = Receiver(tmp_path)
    models = {"small": {"api": "responses", "background": True} if background else {}}
    async with handrail_stack(receiver.app(), script, models=models, **SOON) as stack:
        await stack.stop_worker()
        run = await stack.start()
        with worker_process(stack.config, receiver.app):
            await eventually(stalled.is_set)
            if background:
                await eventually(lambda: staged(stack, run, "model_accepted", 3))
        await stack.start_worker()
        release.set()
        receipt = await stack.finish(run)
        assert (receipt.run.status, receipt.run.steps) == ("succeeded", 3)
        # In the background the call went on, and is not paid for twice.
        assert [r.step for r in stack.model.requests] == [0, 1, 2] + [2] * (not background)
        lost = events(receipt, "model_failed")
        assert [(each["kind"], each["spend"]["tokens"] > 4096) for each in lost] == [
            ("lost", True)
        ] * (not background)
        assert receipt.run.estimated != background


async def staged(stack, run, kind, count):
    links = await stack.client.store.read(journal.every_link, run.id)
    return sum(link.entry.kind == kind for link in links.values()) >= count


async def test_a_waiting_run_survives_a_kill_and_keeps_its_prompt_in_a_cold_process(
    handrail_stack, tmp_path
):
    receiver = Receiver(tmp_path)
    async with handrail_stack(receiver.app("Old prompt."), CHARGE, **SOON) as stack:
        await stack.stop_worker()
        run = await stack.start()
        with worker_process(stack.config, receiver.app, "Old prompt."):
            await stack.request(run)
        with worker_process(stack.config, receiver.app, "New prompt."):
            await stack.approve(run)
            await stack.until(run, lambda run: run.ended)
        assert {request.messages[0]["content"] for request in stack.model.requests} == {
            "Old prompt."
        }
        assert receiver.charges == 1


async def test_fifty_runs_on_two_workers_never_exceed_their_tenants_cap(handrail_stack):
    cap, billed, order = Decimal("0.05"), [], itertools.count()

    def script(request):
        billed.append(Decimal(300 + 2 * 100) / 10**6)
        return Say(calls=[call("find_order", order=next(order))], usage=(300, 100))

    settings = {
        "tenants": {"default": {"cap": {"day": cap}}},
        "models": {"small": {"max_output_tokens": 100}},
    }
    async with handrail_stack(spender(), script, **settings) as stack:
        await stack.stop_worker()
        day = pools.of_tenant("default", stack.config.tenant("default").cap, time.time())[0]
        runs = await asyncio.gather(*(stack.start() for _ in range(50)))
        with worker_process(stack.config, spender), worker_process(stack.config, spender):
            ended = [await stack.until(run, lambda run: run.ended) for run in runs]
        assert cap * Decimal("0.9") < sum(billed) <= cap
        assert (
            sum(run.cost for run in ended)
            == sum(billed)
            == await stack.client.store.read(pools.cost, day)
        )
        assert all("daily cap of tenant default" in run.status_text for run in ended)
