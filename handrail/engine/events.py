"""Everything that can happen to a run.

These are stored for ever: a field may be added with a default, but no default may change.
Times are seconds since the epoch.
"""

import re
from typing import Any, ClassVar, Literal

from handrail.engine.terms import AgentTerms, Autonomy, Effect, Limits, Pool, Spend, Value

Outcome = Literal[
    "ok",
    "duplicate",  # already done: the recorded result is given again
    "proposed",  # a draft run only recorded it
    "error",  # a read, a wait or a child failed
    "not_performed",
    "unknown",  # the run closed before anyone knew
    "invalid",  # the arguments were wrong
    "refused",  # the call is outside the run's authority
    "rejected",
    "expired",
    "skipped",
]
RequestKind = Literal["approval", "question", "unknown_outcome", "budget", "paused"]
Ending = Literal["succeeded", "failed", "cancelled"]

GOOD_OUTCOMES: frozenset[Outcome] = frozenset({"ok", "duplicate", "proposed"})


class Actor(Value):
    name: str
    channel: str
    identity: Literal["declared", "verified"] = "declared"


class Content(Value):
    """Text, or the hash of a blob that holds it."""

    text: str = ""
    blob: str | None = None


class Problem(Value):
    outcome: Outcome
    text: str


class Call(Value):
    id: str
    """"3.1" is the first call of turn 3. Providers reuse their own ids, so those are not kept."""
    tool: str
    arguments: dict[str, Any] = {}
    problem: Problem | None = None


class Change(Value):
    """One call of a change set, as the approver sees it."""

    call: str
    tool: str
    effect: Effect
    arguments: dict[str, Any]
    preview: str = ""
    preview_digest: str = ""


class Request(Value):
    id: str
    kind: RequestKind
    summary: str
    answer_schema: dict[str, Any] = {}
    expires_at: float | None = None
    call: str | None = None
    changes: tuple[Change, ...] = ()
    quorum: int = 1
    not_starter: bool = False
    verified: bool = False
    approvers: tuple[Actor, ...] = ()
    top_up: Limits | None = None


class Origin(Value):
    kind: Literal["child", "fork", "promotion", "schedule"]
    source: str
    """The id of a run, or of a schedule."""
    turns: int = 0
    """For a fork: how many turns it inherits."""
    inherited: str | None = None
    """For a fork: the blob that holds their events."""


class Event(Value):
    KINDS: ClassVar[dict[str, type["Event"]]] = {}
    KIND: ClassVar[str]

    def __init_subclass__(cls, abstract: bool = False) -> None:
        if not abstract:
            cls.KIND = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()
            Event.KINDS[cls.KIND] = cls


# The run


class Started(Event):
    run_id: str
    agent: AgentTerms
    goal: str
    tenant: str
    acting_tenant: str
    autonomy: Autonomy
    limits: Limits
    on_limit: Literal["fail", "ask"] = "fail"
    currency: str
    actor: Actor
    decision_keys: tuple[str, ...] = ()
    """The public keys whose seal makes a sender `verified`."""
    origin: Origin | None = None
    depth: int = 0
    pools: tuple[Pool, ...] = ()
    calls: tuple[Call, ...] = ()
    """For a promotion: the whole of the run's work. No model is asked."""
    trace: str | None = None
    """The W3C `traceparent` under which the run's spans go."""
    encrypted: bool = False
    """If so, its content stays out of search attributes, which no codec covers."""


class Admitted(Event):
    """A worker has taken the run up, and its tenant has room for it."""


class Delayed(Event):
    reason: str


class Unserved(Event):
    """No worker took the next step from the queue that its tool is bound to."""

    queue: str


class Served(Event):
    """A worker has come for that queue."""


class WorkerLost(Event):
    attempt: int


class WasReset(Event):
    execution: str
    effects: tuple[str, ...]


class Recharged(Event):
    """Model calls that were paid for, but whose events a reset or a termination left behind."""

    spend: Spend


class Finished(Event):
    status: Ending
    output: Any = None
    error: str | None = None
    cause: (
        Literal["budget", "model", "replies", "writes", "infrastructure", "terminated"] | None
    ) = None


# The model


class ModelCalled(Event):
    model: str
    reserved: Spend


class ModelAccepted(Event):
    """The provider runs the call in the background, so another worker can re-attach."""

    response_id: str


class ModelReplied(Event):
    model: str
    text: str = ""
    reasoning: dict[str, Any] = {}
    calls: tuple[Call, ...] = ()
    spend: Spend
    input_tokens: int = 0
    estimated: bool = False
    flaw: str | None = None
    """Why a reply without calls is no final answer. The model is told."""
    output: Any = None
    """The validated result, for an agent that has an output schema."""
    warning: str | None = None


class ModelFailed(Event):
    model: str
    kind: Literal["transient", "permanent", "loading", "unreachable", "overflow", "lost"]
    error: str
    spend: Spend = Spend()
    retry_at: float | None = None
    retries: int = 0
    """How many retries the model is allowed."""
    fallback: str | None = None


class ModelSwitched(Event):
    model: str
    move: Literal["escalate", "step_down", "fall_back", "recover"]
    reason: str
    for_context: bool = False


class Compacted(Event):
    """From here on the model sees `note` in place of the turns before `keep_from`."""

    keep_from: int
    note: str
    result_cap: int | None = None


# Calls


class CallWaiting(Event):
    call: str
    text: str
    until: float | None = None
    child: str | None = None


class CallSuspended(Event):
    """The call's work goes on elsewhere. Its tool's `resume` hook gets `state` back."""

    call: str
    state: dict[str, Any]
    text: str
    again_in: float
    repeatable: bool = False
    question: str | None = None
    form: dict[str, Any] = {}
    declined: bool = False
    """It had a question that may not be asked."""
    key: str | None = None
    deadline: float | None = None
    """For a write: as its ledger row had it. Going on moves that, so nothing goes on twice."""


class Previewed(Event):
    """A preview from the worker that a tool is bound to, for the request that follows."""

    call: str
    text: str = ""
    digest: str = ""
    declined: bool = False
    moved: bool = False
    """The call that was shown before an edit no longer looks as it did."""


class CallbackIssued(Event):
    call: str
    handle: str
    expires_at: float


class PreviewChanged(Event):
    """The world moved after the approval, which therefore no longer counts."""

    call: str


class OutcomeUnknown(Event):
    call: str
    key: str
    attempt: int
    deadline: float
    reason: str
    repeatable: bool = False
    reconcilable: bool = False
    generation: int = 0
    suspended: bool = False
    """Its work may go on elsewhere past any deadline."""


class Reconciled(Event):
    """What the tool said of an unknown outcome. None: it cannot tell."""

    call: str
    happened: bool | None
    detail: str = ""
    early: bool = False
    """It was asked before the attempt's deadline, so "no" means only "not yet"."""


class UndoStarted(Event):
    call: Call
    undoes: str
    key: str
    """The ledger key of the write that is being undone."""


class CallFinished(Event):
    call: str
    outcome: Outcome
    result: Content = Content()
    key: str | None = None
    child_spend: Spend | None = None
    adopted: bool = False
    """A duplicate of this run's own write from before a reset, which now stands for it."""


# People


class Requested(Event):
    request: Request


class Expired(Event):
    request: str


class EditRefused(Event):
    """An edit fitted the schema, but not the tool's own validators."""

    reason: str


class Commanded(Event, abstract=True):
    """What came of a signal."""

    actor: Actor
    command: str | None = None
    """The sender's own id for it, by which the sender finds this verdict."""


class Decided(Commanded):
    request: str
    verdict: Literal["approve", "reject", "answer", "resolve"]
    fingerprint: str
    reason: str = ""
    value: Any = None
    edits: dict[str, dict[str, Any]] = {}
    limits: Limits | None = None


class CancelRequested(Commanded):
    reason: str = ""
    undo: bool = False


class PauseRequested(Commanded):
    reason: str = ""


class Steered(Commanded):
    message: str = ""
    model: str | None = None
    limits: Limits | None = None


class Resumed(Steered):
    pass


class CallbackReceived(Commanded):
    handle: str
    value: Any = None


class CommandRefused(Commanded):
    verb: str
    reason: str
    harmless: bool = False
    """It repeats what was already done."""
