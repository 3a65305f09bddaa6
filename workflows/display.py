"""What an operator sees of a run in the Temporal UI."""

import re
from typing import Any

from temporalio import workflow

from handrail import search_attributes
from handrail.engine.decisions import VERBS
from handrail.engine.events import Request
from handrail.engine.requests import describe
from handrail.engine.state import State
from handrail.engine.views import standing
from handrail.text import clip, one_line, printable, to_json

_DETAILS_BYTES = 14_000
_EXTRA_FIELDS: dict[str, dict[str, Any]] = {"answer": {"value": "…"}, "resolve": {"happened": True}}


def publish(state: State) -> None:
    known = workflow.info().typed_search_attributes
    changed = [
        pair.key.value_set(pair.value)
        for pair in search_attributes.of_run(state)
        if known.get(pair.key) != pair.value
    ]
    if changed:
        workflow.upsert_search_attributes(changed)
    workflow.set_current_details(_details(state))


def timer_summary(state: State) -> str:
    """The landing tab shows a timer's summary, and not the details, so the gist goes here."""
    return search_attributes.summary(standing(state)[2])


def _details(state: State) -> str:
    status, _, text = standing(state)
    parts = [f"**{status.replace('_', ' ')}**"]
    parts += _request(state.request) if state.request else [_block(text)]
    if state.refusals:
        lines = (f"{r.verb} by {r.actor.name}: {one_line(r.reason, 200)}" for r in state.refusals)
        parts += ["Refused signals:", _block(clip("\n".join(lines), 3000))]
    return "\n\n".join(parts)


def _request(request: Request) -> list[str]:
    verb = VERBS[request.kind][0]
    example = {"request": request.id, "by": "your name"} | _EXTRA_FIELDS.get(verb, {})
    asked = [f"{describe(c.tool, c.arguments, 10**6)}\n{c.preview}" for c in request.changes]
    if request.kind == "question":
        asked = [request.summary, f"The value must fit: {to_json(request.answer_schema)}"]
    return [
        _block(clip(printable("\n\n".join(asked) or request.summary), _DETAILS_BYTES), "diff"),
        f"Send the signal {' or '.join(f'`{each}`' for each in VERBS[request.kind])} with:",
        _block(to_json(example), "json"),
    ]


def _block(text: str, language: str = "") -> str:
    """A code block that no run of backticks in `text` can close."""
    text = re.sub(r"```(?=`)", "``` ", text)
    return f"````{language}\n{text.rstrip()}\n````"
