"""The receipt: what a run did, who allowed it and what it cost, as a view of its record."""

from datetime import datetime
from typing import TYPE_CHECKING, Any

from handrail.engine import events as ev
from handrail.engine.calls import CallLog, LoggedCall
from handrail.engine.chain import Link
from handrail.engine.fold import fold
from handrail.engine.state import State
from handrail.engine.terms import Effect, Spend, Value
from handrail.engine.views import Run, moment, view
from handrail.store import ledger

if TYPE_CHECKING:
    from handrail.records import Record


class Moment(Value):
    """One event, for readers."""

    seq: int
    at: datetime
    kind: str
    hash: str
    data: dict[str, Any]

    @classmethod
    def of(cls, link: Link) -> "Moment":
        entry = link.entry
        data = entry.event().model_dump(mode="json")
        return cls(seq=link.seq, at=moment(entry.at), kind=entry.kind, hash=link.hash, data=data)

    def event(self) -> ev.Event:
        return ev.Event.KINDS[self.kind].model_validate(self.data)


class CallReceipt(Value):
    id: str
    tool: str
    effect: Effect | None
    """None for a tool that the agent does not have."""
    arguments: dict[str, Any]
    edited_from: dict[str, Any] | None
    preview: str
    outcome: ev.Outcome | None
    """None if the call has no result yet, or the run ended first."""
    result: str
    key: str | None
    request: str | None
    child: str | None
    undoes: str | None


class DecisionReceipt(Value):
    request: str
    kind: ev.RequestKind
    asked: str
    verdict: str
    """approve, reject, answer or resolve; or expired, with no actor."""
    actor: ev.Actor | None
    at: datetime
    reason: str = ""
    value: Any = None
    edits: dict[str, dict[str, Any]] = {}


class Receipt(Value):
    run: Run
    agent_version: str
    acting_tenant: str
    calls: list[CallReceipt]
    decisions: list[DecisionReceipt]
    effects: list[ledger.Effect]
    """The ledger's rows. They also show what was learnt after the run closed."""
    spend_by_model: dict[str, Spend]
    lost_workers: int
    events: list[Moment]
    abandoned: list[Moment]
    head: str
    complete: bool
    gaps: list[str]


def receipt_of(record: "Record") -> Receipt:
    state = fold(link.entry for link in record.links)
    events = [(link.entry.event(), link.entry.at) for link in record.links]
    log, spend = CallLog(), dict[str, Spend]()
    for event, _ in events:
        log.apply(event)
        if isinstance(event, ev.ModelReplied | ev.ModelFailed):
            spend[event.model] = spend.get(event.model, Spend()) + event.spend
    wanted = {c.finished.result.blob for c in log.calls.values() if c.finished} - {None}
    gaps = record.gaps + [f"Blob {blob} is missing." for blob in wanted if blob not in record.blobs]
    return Receipt(
        run=view(state),
        agent_version=state.start.agent.version,
        acting_tenant=state.start.acting_tenant,
        calls=[_call(state, call, record.blobs) for call in log.calls.values()],
        decisions=_decisions(events),
        effects=record.effects,
        spend_by_model=spend,
        lost_workers=sum(isinstance(event, ev.WorkerLost) for event, _ in events),
        events=[Moment.of(link) for link in record.links],
        abandoned=[Moment.of(link) for link in record.abandoned],
        head=record.links[-1].hash,
        complete=not gaps,
        gaps=gaps,
    )


def _call(state: State, call: LoggedCall, blobs: dict[str, str]) -> CallReceipt:
    terms = state.start.agent.tools.get(call.tool)
    result = call.finished.result if call.finished else ev.Content()
    return CallReceipt(
        id=call.id,
        tool=call.tool,
        effect=terms.effect if terms else None,
        arguments=call.arguments,
        edited_from=call.proposed if call.proposed != call.arguments else None,
        preview=call.preview,
        outcome=call.outcome,
        result=blobs.get(result.blob, "") if result.blob else result.text,
        key=call.finished.key if call.finished else None,
        request=call.request,
        child=call.child,
        undoes=call.undoes,
    )


def _decisions(events: list[tuple[ev.Event, float]]) -> list[DecisionReceipt]:
    asked: dict[str, ev.Request] = {}
    decisions = []
    for event, at in events:
        if isinstance(event, ev.Requested):
            asked[event.request.id] = event.request
        elif isinstance(event, ev.Decided | ev.Expired):
            request = asked[event.request]
            fields = {"kind": request.kind, "asked": request.summary, "at": at}
            unanswered = {"verdict": "expired", "actor": None}
            decisions.append(DecisionReceipt.model_validate(unanswered | dict(event) | fields))
    return decisions
