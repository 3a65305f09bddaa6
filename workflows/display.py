"""What an operator sees of a run in the Temporal UI."""

import re
from typing import Any

from temporalio import workflow

from handrail import search_attributes
from handrail.engine.commands import PLACEHOLDER
from handrail.engine.decisions import VERBS
from handrail.engine.events import Change, Request
from handrail.engine.state import State
from handrail.engine.views import moment, standing
from handrail.text import one_line, printable, to_json

_REQUEST_BYTES = 10_000  # Temporal allows the details 20,000 in all.
_WIDTH = 70
_HEADINGS = {
    "approval": "Waiting for approval",
    "question": "Waiting for an answer",
    "unknown_outcome": "Waiting to hear whether a write happened",
    "budget": "Waiting for more budget",
    "paused": "Paused",
}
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
    start = state.start
    parts = _request(state.request) if state.request else [f"**{status.title()}**", _block(text)]
    if state.refusals:
        lines = (f"{r.verb} by {r.actor.name}: {one_line(r.reason, 200)}" for r in state.refusals)
        parts += ["Refused signals:", _block("\n".join(lines), most=2500)]
    terms = f"Agent `{start.agent.name}`, tenant `{start.tenant}`, level `{start.autonomy}`. Goal:"
    return "\n\n".join([*parts, terms, _block(start.goal, most=1500)])


def _request(request: Request) -> list[str]:
    verbs = VERBS[request.kind]
    example = {"request": request.id, "by": PLACEHOLDER} | _EXTRA_FIELDS.get(verbs[0], {})
    asked = [_change(change) for change in request.changes] or [request.summary]
    if request.kind == "question":
        asked.append(f"The value must fit: {to_json(request.answer_schema)}")
    heading = f"**{_HEADINGS[request.kind]}**"
    if request.quorum > 1:
        heading += f" ({len(request.approvers)} of {request.quorum} people so far)"
    if request.expires_at:
        heading += f", until {moment(request.expires_at):%Y-%m-%d %H:%M} UTC"
    return [
        heading,
        _block("\n\n".join(asked), most=_REQUEST_BYTES),
        f"Send the signal {' or '.join(f'`{verb}`' for verb in verbs)} with:",
        _block(to_json(example)),
    ]


def _change(change: Change) -> str:
    arguments = (f"  {name} = {to_json(value)}" for name, value in change.arguments.items())
    return "\n".join([f"{change.tool} ({change.effect})", *arguments, change.preview]).rstrip()


def _block(text: str, *, most: int = 1000) -> str:
    """A code block that `text` cannot close. The UI cuts long lines off, so they are folded."""
    lines = printable(text[:most]).expandtabs(4).rstrip().split("\n")
    folded = "\n".join(
        "\n↪ ".join(line[at : at + _WIDTH] for at in range(0, len(line), _WIDTH)) for line in lines
    )
    shown = folded.encode()[:most].decode(errors="ignore")
    if len(text) > most or shown != folded:
        shown += "\n… cut short. `handrail show` has all of it."
    return "````\n" + re.sub(r"```(?=`)", "``` ", shown) + "\n````"
