"""The project whose runs are saved under tests/formats. It may only ever grow."""

import threading

from handrail import App, Budget, Suspend, tool
from handrail.encryption.keyring import Keyring
from handrail.evals.scripted_model import Fail, call
from handrail.waiting import sleep
from support.shop import agent

KEYRING = Keyring([bytes(range(32))])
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
    "elsewhere": [call("export"), "Done."],
    "waiting": [call("mark", order=8), call("manual"), call("refund", order=8), "Done."],
}
entered, release = threading.Event(), threading.Event()


def script(request):
    return SCRIPTS[request.goal][request.step]


@tool(effect="write")
def flaky() -> None:
    raise ConnectionResetError


@tool(effect="write")
def slow() -> None:
    entered.set()
    release.wait(60)


@tool(effect="write", queue="hosts", resume=lambda resumption: f"as {resumption.answer}")
def export() -> str:
    raise Suspend(state={"job": 1}, question="Which format?")


@tool(effect="read")
def manual() -> str:
    return "Too long to go inline. " * 300


def app(shop):
    tools = [*shop.tools, flaky, slow, export, manual, sleep(), agent(name="clerk")]
    return App(agent(*tools, budget=Budget(steps=5)))
