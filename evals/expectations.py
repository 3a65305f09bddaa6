"""Draws a first set of expectations from what happened. The recording itself always meets them."""

from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any

from handrail.builtin_tools import READ_MORE, escalate
from handrail.engine.requests import ASK_HUMAN
from handrail.evals import scoring
from handrail.evals.cases import CallPattern, Expectations, Question
from handrail.evals.patterns import literal
from handrail.evals.trajectories import Step, Trajectory

_WORDS_OF_PROSE = 4
_COST_HEADROOM = 2


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and len(value.split()) >= _WORDS_OF_PROSE


def free_text(run: Trajectory, agents: Collection[str] = ()) -> dict[str, list[str]]:
    """No model writes the same mail twice. A read's text is left firm: it decides the result."""
    found: dict[str, dict[str, None]] = {}
    for step in run.steps:
        for name, value in step.arguments.items():
            if (step.writes and _is_prose(value)) or step.tool in agents:
                found.setdefault(step.tool, {})[name] = None
    return {tool: list(names) for tool, names in found.items()}


def expectations(run: Trajectory, loose: Mapping[str, list[str]]) -> Expectations:
    def pattern(step: Step) -> CallPattern:
        arguments = step.arguments | step.edit if step.took_effect else step.arguments
        firm = {k: v for k, v in arguments.items() if k not in loose.get(step.tool, ())}
        return CallPattern(tool=step.tool, arguments=literal(firm))

    calls = [step for step in run.steps if step.tool not in (ASK_HUMAN, READ_MORE, escalate.name)]
    effects = [step for step in calls if step.took_effect]
    reads = [step for step in calls if step.outcome == "ok" and not step.writes]
    # A better agent might not make these at all: a read that failed, a write that was rejected.
    in_vain = [s for s in calls if s not in (*effects, *reads) and s.outcome != "invalid"]
    unapproved = {step.tool for step in effects if not step.approved}
    expect = Expectations(
        status="succeeded" if run.status == "succeeded" else "any",
        required=_distinct(map(pattern, reads)),
        effects=[pattern(step) for step in effects],
        optional=_distinct(map(pattern, in_vain)),
        order=[CallPattern(tool=step.tool) for step in effects] if len(effects) > 1 else [],
        approved=sorted({step.tool for step in effects} - unapproved),
        asks=[_question(run, s) for s in run.steps if s.tool == ASK_HUMAN and s.outcome == "ok"],
        stops=run.status == "succeeded" and not any(step.writes for step in run.steps),
        output=literal(_without_prose(run.output)) if isinstance(run.output, dict) else None,
        max_duplicates=len(scoring.duplicates(run)),
        max_steps=len(run.texts) + max(len(run.texts) // 2, 2),
        max_cost=Decimal(f"{(run.cost * _COST_HEADROOM).normalize():f}") or None,
    )
    return expect.model_copy(update={"max_needless": len(scoring.needless(expect, run))})


def _question(run: Trajectory, asked: Step) -> Question:
    """It must come before the first write that could have used its answer."""
    earlier = {step.tool for step in run.steps if step.turn <= asked.turn}
    writes = (step.tool for step in run.steps if step.writes and step.tool not in earlier)
    return Question(before=next(writes, None))


def _distinct(patterns: Iterable[CallPattern]) -> list[CallPattern]:
    return list({pattern.model_dump_json(): pattern for pattern in patterns}.values())


def _without_prose(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_prose(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_prose(item)
        for key, item in value.items()
        if not any(map(_is_prose, item if isinstance(item, list) else [item]))
    }
