"""Runs a turn's reads side by side. Whatever goes wrong in one is shown to the model."""

import asyncio

from handrail.activities.invoking import context_for, invoke, todays_tool
from handrail.activities.session import Session
from handrail.engine import events as ev
from handrail.engine.requests import describe
from handrail.engine.state import PendingCall
from handrail.errors import Refused


async def read(session: Session, calls: list[PendingCall]) -> None:
    async def all_of_them() -> list[tuple[ev.Outcome, str]]:
        return await asyncio.gather(*(_one(session, call) for call in calls))

    session.show("".join(f"{describe(call.tool, call.arguments)}\n" for call in calls))
    results = await session.unless_cancelled(all_of_them())
    for call, (outcome, text) in zip(calls, results, strict=True):
        session.finish(call, outcome, text)


async def _one(session: Session, call: PendingCall) -> tuple[ev.Outcome, str]:
    try:
        tool = todays_tool(session, call)
    except Refused as error:
        return "refused", str(error)
    returned = await invoke(tool, tool.handler, context_for(session, call), call.arguments)
    return "error" if returned.error else "ok", returned.text(session.services.vault)
