"""Prepares writes for a person: as a request with previews, or as a draft's proposals."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from handrail import limits
from handrail.activities import ledger_rows
from handrail.activities.invoking import Returned, as_text, context_for, invoke, todays_tool
from handrail.activities.session import Session
from handrail.diff import Diff
from handrail.digests import sha256
from handrail.engine import events as ev
from handrail.engine import requests
from handrail.engine.keys import key_is_fixed
from handrail.engine.state import PendingCall
from handrail.engine.terms import MAIN_QUEUE
from handrail.errors import InvalidArguments, Refused
from handrail.text import byte_size, clip, printable, to_json
from handrail.tools import Tool


@dataclass(frozen=True)
class _Preview:
    text: str = ""
    declined: bool = False
    digest: str = ""

    @classmethod
    def of(cls, text: str, *, declined: bool = False) -> "_Preview":
        return cls(text, declined, sha256(text)[:32] if text else "")


def propose(session: Session, call: PendingCall) -> None:
    drafted = [proposal.arguments for proposal in session.state.proposals]
    if byte_size(to_json([*drafted, call.arguments])) + 100 * len(drafted) > limits.PROPOSAL_BYTES:
        most = limits.PROPOSAL_BYTES // limits.KB
        return session.finish(call, "refused", f"A draft run may propose at most {most} KB.")
    text = "Recorded as a proposal. This is a draft run, so nothing was changed."
    return session.finish(call, "proposed", text)


async def preview(session: Session, call: PendingCall) -> None:
    (seen,) = await _previews(session, [(call, call.arguments)])
    changed = session.state.editor and await moved(session, [call], session.state.terms(call).queue)
    session.record(
        ev.Previewed(
            call=call.id,
            text=clip(seen.text, limits.PREVIEW_BYTES),
            digest=seen.digest,
            declined=seen.declined,
            moved=bool(changed),
        )
    )


async def ask_approval(session: Session, calls: list[PendingCall]) -> None:
    """Open one request for `calls`, unless one of them first turns out not to need it."""
    state, arguments = session.state, []
    for call in calls:
        try:
            tool = todays_tool(session, call.tool)
            edited = call.shown is not None and call.arguments != call.shown.arguments
            arguments.append(tool.validate(call.arguments) if edited else call.arguments)
        except Refused as error:
            return session.finish(call, "refused", str(error))
        except InvalidArguments as error:
            reason = session.services.vault.scrub(f"The edit does not fit {call.tool}: {error}.")
            return session.record(ev.EditRefused(reason=reason))
        terms, first = state.terms(call), call is calls[0]
        if terms.writes and not call.doubt and (first or key_is_fixed(terms)):
            row = await ledger_rows.holder(session, call)
            if row and (first or row.state == "succeeded"):
                return await ledger_rows.defer_to(session, call, row)

    previews = await _previews(session, list(zip(calls, arguments, strict=True)))
    # Later previews may fail only because the earlier calls have not run yet.
    if previews[0].declined and not calls[0].doubt:
        return session.finish(calls[0], "not_performed", previews[0].text)
    room = limits.PREVIEW_BYTES // len(calls)
    changes = [
        ev.Change(
            call=call.id,
            tool=call.tool,
            effect=state.terms(call).effect,
            arguments=given,
            preview=clip(printable(preview.text), room),
            preview_digest=preview.digest,
        )
        for call, given, preview in zip(calls, arguments, previews, strict=True)
    ]
    as_seen = all(c.shown and not (c.previewed and c.previewed.moved) for c in calls)
    stands = state.editor and as_seen and not await moved(session, calls, MAIN_QUEUE)
    editor = state.editor if stands else None
    return session.record(requests.approval(state, changes, editor=editor, now=time.time()))


async def moved(session: Session, calls: list[PendingCall], queue: str) -> PendingCall | None:
    """The first of `calls` on `queue` whose preview is no longer the one that the approver saw."""
    here = [call for call in calls if call.shown and session.state.terms(call).queue == queue]
    shown = [(call, call.shown) for call in here if call.shown and call.shown.preview_digest]
    previews = await _previews(session, [(call, change.arguments) for call, change in shown])
    pairs = zip(shown, previews, strict=True)
    return next((call for (call, seen), now in pairs if seen.preview_digest != now.digest), None)


async def _previews(
    session: Session, calls: list[tuple[PendingCall, dict[str, Any]]]
) -> list[_Preview]:
    async def all_of_them() -> list[_Preview]:
        return await asyncio.gather(*(_preview(session, *each) for each in calls))

    return await session.unless_cancelled(all_of_them()) if calls else []


async def _preview(session: Session, call: PendingCall, arguments: dict[str, Any]) -> _Preview:
    if made := call.previewed:
        return _Preview(made.text, made.declined, made.digest)
    try:
        tool: Tool = todays_tool(session, call.tool)
    except Refused as error:
        return _Preview.of(str(error))
    if tool.preview is None:
        return _Preview()
    returned = await invoke(tool, tool.preview, context_for(session, call), arguments)
    if not returned.failed:
        returned = await asyncio.to_thread(_rendered, returned.value)
    text = returned.text(session.services.vault)
    if returned.failed and not returned.declined:
        return _Preview.of(f"(The preview failed: {text})")
    return _Preview.of(text, declined=returned.declined)


def _rendered(value: Any) -> Returned:
    parts = value if isinstance(value, list | tuple) else [value]
    try:
        return Returned("\n".join(str(p) if isinstance(p, Diff) else as_text(p) for p in parts))
    except Exception as error:
        return Returned(error=error)
