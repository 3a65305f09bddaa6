"""What passes between clients, the workflow and its activities, and so stays in histories."""

from typing import Literal

from handrail.engine.chain import Entry, Head
from handrail.engine.events import CancelRequested
from handrail.engine.fold import fold
from handrail.engine.state import State
from handrail.engine.terms import MAIN_QUEUE, Autonomy, Value
from handrail.engine.views import Run

WORKFLOW = "HandrailRun"
ADVANCE, WRITE, ENROL = "advance", "write", "enrol"
COMMIT, INTERRUPT = "commit", "interrupt"  # local activities
WAKE = "wake"
STATUS_QUERY = "status"


def task_queue(main: str, queue: str) -> str:
    """Temporal's name for one of an installation's queues."""
    return main if queue == MAIN_QUEUE else f"{main}.{queue}"


class Order(Value):
    """What a schedule asks for. Each firing pins the agent as it is on that day."""

    schedule: str
    agent: str
    goal: str
    tenant: str
    autonomy: Autonomy | None = None
    by: str


class Launch(Value):
    """The workflow's input: a new run's first entry, or where an earlier execution left off."""

    about: str = ""
    """The agent and its goal, for people: the Temporal UI opens on a workflow's input."""
    state: State | None = None
    """The state after `entries`. A new run has none: its entries are all that there is."""
    head: Head = Head()
    entries: tuple[Entry, ...] = ()
    lost_after: float
    order: Order | None = None
    needs_slot: bool = True
    """If not, a new run is admitted as soon as a worker has it."""

    def folded(self) -> State:
        return self.state or fold(self.entries)


class Handoff(Value):
    """An activity's input: the last head that it returned, and the workflow's entries since."""

    head: Head
    entries: tuple[Entry, ...] = ()

    @property
    def seq(self) -> int:
        return self.head.seq + len(self.entries)


class Interruption(Value):
    """A signal is waiting for the activity that was handed the run at `seq`."""

    seq: int
    cancel: CancelRequested | None


class Rest(Value):
    """A run that waits or has ended, as history now holds it."""

    head: Head
    run: Run


class Next(Value):
    do: Literal["advance", "write", "wait", "close"]
    summary: str = ""
    queue: str = MAIN_QUEUE
    seconds: float | None = None
    """How long to wait if no signal comes. None is for ever."""


class Progress(Value):
    """An activity's result: the entries that it added, and what the workflow does next."""

    head: Head
    entries: tuple[Entry, ...] = ()
    next: Next
    child: Launch | None = None
