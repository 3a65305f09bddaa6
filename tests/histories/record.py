"""Adds this version's histories to a new folder: python tests/histories/record.py NAME

Never record over a released folder. Its histories must replay for ever.
"""

import asyncio
import json
import sys
import tempfile
import threading
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from handrail import App, Budget, tool
from handrail.config import Config
from handrail.evals.scripted_model import Fail, call
from handrail.evals.stack import ignoring_outside_temporal, scripted_stack
from handrail.waiting import sleep
from handrail.workers.dev_server import DevServer
from support.shop import Shop, agent, eventually, handle

entered, release = threading.Event(), threading.Event()
ASK = call("ask_human", question="When?", fields={"day": "date"})
SCRIPTS = {
    "approved": [
        call("find_order", order=7),
        ASK,
        [call("refund", order=7), call("mail", text="Sent")],
        "Done.",
    ],
    "unknown": [call("flaky"), "Done."],
    "cancelled": [call("slow")],
    "steered": [call("sleep", seconds=0.1), ASK, Fail(401)],
    "parent": [call("clerk", goal="child"), "Done."],
    "child": ["Done."],
    "terminated": [ASK],
}


@tool(effect="write")
def flaky() -> None:
    raise ConnectionResetError


@tool(effect="write")
def slow() -> None:
    entered.set()
    release.wait(60)


async def play(stack):
    run = await stack.start("approved")
    await stack.answer(run, "2026-03-01")
    request = await stack.request(run)
    await handle(stack, run).signal("approve")
    await handle(stack, run).execute_update(
        "approve", {"request": request.id, "edit": {"cents": 50}}
    )
    await stack.until(run, lambda run: run.ended)

    run = await stack.start("unknown")
    await stack.client.resolve(run.id, (await stack.request(run)).id, happened=True)

    run = await stack.start("cancelled")
    await eventually(entered.is_set)
    await handle(stack, run).cancel()
    release.set()

    run = await stack.start("steered")
    await stack.request(run)
    await stack.client.pause(run.id)
    await stack.reject(run)
    await stack.client.resume(run.id, message="Go on.")
    await stack.finish(run)
    await stack.client.resume(run.id, budget={"steps": 9})

    await stack.finish(await stack.start("parent"))
    run = await stack.start("terminated")
    await stack.request(run)
    await handle(stack, run).terminate()


def anonymous(value):
    """Workers and clients name themselves by their host."""
    if isinstance(value, dict):
        if value.get("kind") == "TASK_QUEUE_KIND_STICKY":
            value = value | {"name": "sticky"}
        return {
            key: anonymous(item)
            for key, item in value.items()
            if key not in ("identity", "stackTrace")
        }
    return [anonymous(item) for item in value] if isinstance(value, list) else value


async def main(target):
    target.mkdir()
    tools = [*Shop().tools, flaky, slow, sleep(), agent(name="clerk")]
    app = App(agent(*tools, budget=Budget(steps=5)))
    with tempfile.TemporaryDirectory() as name, ignoring_outside_temporal(folder := Path(name)):
        async with (
            DevServer(Config(root=folder)),
            scripted_stack(folder, folder, app, lambda r: SCRIPTS[r.goal][r.step]) as stack,
        ):
            await play(stack)
            for run in await stack.client.ls():
                await stack.until(run, lambda run: run.ended)
                await eventually(lambda run=run: is_closed(stack, run))
                histories = (await stack.client.record(run.id)).histories.values()
                for number, history in enumerate(histories, start=1):
                    text = json.dumps(anonymous(history.to_json_dict()), separators=(",", ":"))
                    (target / f"{run.goal}-{number}.json").write_text(text + "\n")


async def is_closed(stack, run):
    return (await handle(stack, run).describe()).close_time


asyncio.run(main(Path(__file__).with_name(sys.argv[1])))
