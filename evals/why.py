"""Why a run went wrong, by rules over its events: state, authority or reasoning."""

import shlex
from dataclasses import replace

from handrail.engine import events as ev
from handrail.engine.views import Run
from handrail.evals.troubles import Trouble, Troubles, step_of
from handrail.evidence.timeline import sentence
from handrail.evidence.writes import Write
from handrail.receipts import Receipt
from handrail.results import Diagnosis, Evidence
from handrail.stuck import next_command
from handrail.text import one_line

_LISTED = 10
_LINE_CHARS = 300


def diagnose(receipt: Receipt) -> Diagnosis:
    run = receipt.run
    unexplained = Diagnosis(
        run_id=run.id,
        status=run.status,
        fault="undecided",
        summary="The run's content was erased, and its evidence with it.",
        gaps=receipt.gaps,
        next=f"handrail receipt {run.id}",
    )
    if receipt.erased:
        return unexplained

    events = [moment.event() for moment in receipt.events]
    assert isinstance(events[0], ev.Started)
    troubles = Troubles(events[0])
    for seq, event in enumerate(events, start=1):
        troubles.apply(seq, event)
    ends = [(seq, e) for seq, e in enumerate(events, start=1) if isinstance(e, ev.Finished)]
    end = ends[-1] if run.ended and ends else None

    cause = _doubtful_write(receipt, troubles) or _cause(receipt, troubles, end)
    mended = dict.fromkeys(f"step {t.step}: {t.text}" for t in troubles.found if t.mended)
    found: dict[str, object] = {"recovered": list(mended)[:_LISTED]}
    if cause is None:
        return unexplained.model_copy(update=found | _without_a_cause(run))
    cited = sorted({*cause.events, *([end[0]] if end and run.status != "succeeded" else [])})
    found |= {
        "fault": cause.fault,
        "step": cause.step,
        "summary": f"{cause.text}.",
        "evidence": [_evidence(seq, events[seq - 1]) for seq in cited],
        "next": _remedy(run, cause),
    }
    return unexplained.model_copy(update=found)


def _evidence(seq: int, event: ev.Event) -> Evidence:
    return Evidence(seq=seq, kind=event.KIND, text=one_line(sentence(event), _LINE_CHARS))


def _doubtful_write(receipt: Receipt, troubles: Troubles) -> Trouble | None:
    """It comes before any other cause, as nothing should be done until it is cleared up."""
    # Until a person is asked, it may only be under way, or be cleared up by the run.
    asks = any(request.kind == "unknown_outcome" for request in receipt.run.requests)

    def doubtful(write: Write) -> bool:
        return write.contradicted or (write.standing == "unknown" and asks)

    if not (write := next(filter(doubtful, receipt.writes), None)):
        return None
    text = f"Whether {write.tool} (call {write.call}) happened is not known"
    if write.contradicted:
        text = f"A late result of {write.tool} (call {write.call}) contradicts what had been said"
    about = (each for each in troubles.found if each.call and each.call.id == write.call)
    events = next((each.events for each in about), ())
    return Trouble("state", "outage", step_of(write.call), text, events)


def _cause(
    receipt: Receipt, troubles: Troubles, end: tuple[int, ev.Finished] | None
) -> Trouble | None:
    run, streak = receipt.run, troubles.streak()
    lasting = [each for each in troubles.found if each.kind == "call" and not each.mended]
    outages = [each for each in streak if each.kind == "outage"]
    # One stumble just before the end is chance. Several in a row are what the run was stuck on.
    stuck_on = _first(streak) if len({each.step for each in streak}) > 1 or outages[1:] else None
    step = troubles.step_under_way()
    if end is None:
        asked = [m.seq for m in receipt.events if m.kind == ev.Requested.KIND][-1:]
        if run.requests and run.requests[0].kind == "budget":
            return stuck_on or _limit(run.requests[0].summary, step, *asked)
        return _first(outages) or stuck_on

    seq, finished = end
    ending = Trouble("state", "outage", step, str(finished.error).rstrip("."), (seq,))
    match finished.cause:
        case "budget":
            return stuck_on or _limit(ending.text, step, seq)
        case "replies":
            unusable = [each for each in streak if each.step > troubles.last_usable_reply]
            return _first(unusable) or replace(ending, fault="reasoning", step=troubles.step)
        case "model" | "infrastructure":
            return _first(outages) or ending
        case "terminated":
            return (
                stuck_on or _first(outages) or replace(ending, text=f"The run ended: {ending.text}")
            )
        case "writes":
            return _first(lasting) or ending
    if finished.status == "cancelled":
        return stuck_on or _first(outages) or _first(streak)
    return _first(lasting)


def _first(troubles: list[Trouble]) -> Trouble | None:
    """The earliest that can be put down to something, or else the earliest."""
    return min(troubles, key=lambda each: each.fault == "undecided", default=None)


def _limit(text: str, step: int, *events: int) -> Trouble:
    return Trouble(
        "authority", "outage", step, f"A limit stopped the run. {text.rstrip('.')}", events
    )


def _without_a_cause(run: Run) -> dict[str, str]:
    if run.status == "succeeded":
        summary = "The run did all that it tried. Events cannot show whether its answer is right."
        return {"fault": "none", "summary": summary}
    if run.ended:
        return {"summary": f"The run was {run.status_text}. Nothing was going wrong at the time."}
    command = next_command(run) if run.requests else f"handrail watch {run.id}"
    return {"fault": "none", "summary": f"The run is open: {run.status_text}", "next": command}


def _remedy(run: Run, cause: Trouble) -> str:
    name = shlex.quote(run.id)
    if run.requests and (cause.fault != "reasoning" or run.ended):
        return next_command(run)
    if cause.call and cause.call.child:
        return f"handrail why {cause.call.child}"
    if cause.fault == "undecided" or cause.step == 0:
        return f"handrail receipt {name}"
    if not run.ended:
        return "handrail stuck" if cause.fault == "state" else f"handrail steer {name} MESSAGE"
    if cause.kind == "outage" and run.status == "succeeded":
        return f"handrail receipt {name}"
    if cause.kind == "outage":
        return f"handrail resume {name}" + _higher_limit(cause.text) * (cause.fault == "authority")
    advice = " MESSAGE" * (cause.fault != "state")
    return f"handrail fork {name}{advice} --step {cause.step - 1}"


def _higher_limit(shortfall: str) -> str:
    options = {"steps": "--steps N", "tokens": "--tokens N", "wall time": "--wall DURATION"}
    if "too little left of" in shortfall:
        return "  (once that cap has room)"
    return " " + next((options[word] for word in options if word in shortfall), "--cost AMOUNT")
