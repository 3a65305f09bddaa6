"""For a tool whose work goes on elsewhere. The run waits for it, and holds no worker meanwhile."""

from dataclasses import dataclass
from typing import Any, Literal

Why = Literal["due", "answered", "declined", "cancelled"]


@dataclass(kw_only=True, eq=False)
class Suspend(Exception):
    """Raise this from a tool, or from its `resume` hook, to have that hook called later.

    Args:
        state: JSON that the hook gets back, on whichever worker. It is recorded, so it may hold
            no secret.
        text: What the run says that it is waiting for.
        again_in: Seconds until the hook is called, when no question is asked.
        question: What to ask a person first.
        fields: The question's flat form, as `ask_human` takes it. Without, the answer is text.
        repeatable: Whether the hook may be called twice for this state, as a poll may. If not, a
            write whose worker is lost in the hook has an unknown outcome.
    """

    state: dict[str, Any]
    text: str = ""
    again_in: float = 1
    question: str | None = None
    fields: dict[str, Any] | None = None
    repeatable: bool = False


@dataclass(frozen=True, kw_only=True)
class Resumption:
    """What a `resume` hook is given. It returns or raises as the tool itself would."""

    state: dict[str, Any]
    why: Why = "due"
    """After "cancelled" the hook should stop the work, and is not called again."""
    answer: Any = None
