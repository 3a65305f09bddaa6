"""A row's figures, and how they stand against its targets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import Any, Literal

Figures = dict[str, float]
Best = Callable[[list[float]], float]


@dataclass(frozen=True)
class Target:
    what: str
    value: float | None
    """None if a contender that it needs was left out."""
    relation: Literal["at least", "at most"]
    bound: float

    @property
    def met(self) -> bool | None:
        if self.value is None:
            return None
        return self.value >= self.bound if self.relation == "at least" else self.value <= self.bound


@dataclass
class Row:
    name: str
    about: str = ""
    samples: dict[str, list[Figures]] = field(default_factory=dict)
    """For each thing measured, its figures in each round."""
    targets: list[Target] = field(default_factory=list)
    error: str | None = None

    def add(self, subject: str, figures: Figures) -> None:
        self.samples.setdefault(subject, []).append(figures)

    def medians(self) -> dict[str, Figures]:
        return {
            subject: {name: median(each[name] for each in rounds) for name in rounds[0]}
            for subject, rounds in self.samples.items()
        }

    def figure(self, name: str, subject: str) -> float | None:
        return self.medians().get(subject, {}).get(name)

    def ratio(self, name: str, subject: str, *others: str, best: Best = min) -> float | None:
        """The subject's figure over the best of the others', if all of them were measured."""
        own, *theirs = (self.figure(name, each) for each in (subject, *others))
        known = [each for each in theirs if each is not None]
        return None if own is None or known != theirs else own / best(known)

    def as_json(self) -> dict[str, Any]:
        targets = [vars(target) | {"met": target.met} for target in self.targets]
        return vars(self) | {"medians": self.medians(), "targets": targets}

    def as_text(self) -> str:
        lines = [f"{self.name}: {self.about}", *self._table(), *map(_verdict, self.targets)]
        return "\n  ".join([*lines, f"FAILED: {self.error}"] if self.error else lines)

    def _table(self) -> list[str]:
        medians = self.medians()
        names = list(dict.fromkeys(name for figures in medians.values() for name in figures))
        table = [["", "rounds", *names]] if medians else []
        for subject, figures in medians.items():
            numbers = [_number(figures[name]) if name in figures else "" for name in names]
            table.append([subject, str(len(self.samples[subject])), *numbers])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return [
            "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
            for first, *rest in table
        ]


def _verdict(target: Target) -> str:
    word = {True: "met", False: "NOT MET", None: "not measured"}[target.met]
    value = "" if target.value is None else f" = {round(target.value, 3):g}"
    return f"{word}: {target.what}{value} ({target.relation} {target.bound:g})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value == int(value) or abs(value) >= 1000 else f"{value:.2f}"
