"""Connectors on a terminal. All that a server wrote is untrusted text."""

import os
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from handrail.cli.layout import diff, indent, print_table, say
from handrail.cli.plumbing import err, json_text, line, note, out, plain
from handrail.connectors.grants import TERMS, Term
from handrail.connectors.lock import Grant
from handrail.engine.terms import EFFECTS, Effect
from handrail.errors import ConfigError

if TYPE_CHECKING:
    from handrail.connectors.review import Checkup, Review, Standing, Survey

_STYLES = {"granted": "green", "changed": "bold red", "gone": "bold red", "new": "yellow"}
_MARGIN = Text("  │ ", "dim")
_ANY_WIDTH = 10_000


def has_terminal() -> bool:
    return os.isatty(0) and os.isatty(2)


def _terms(grant: Grant) -> str:
    parts = [f"{name} = {json_text(value)}" for name, value in grant.pin.items()]
    for name, limit in grant.limit.items():
        parts += [f"{name} within {limit.within}"] * (limit.within is not None)
        parts += [f"{name} one of {json_text(limit.one_of)}"] * (limit.one_of is not None)
        parts += [f"{name} matches {limit.pattern}"] * (limit.pattern is not None)
    parts += [f"dry run by {name}" for name in grant.dry_run]
    parts += [f"preview by {grant.preview}"] * bool(grant.preview)
    parts += [f"key in {grant.key}"] * bool(grant.key)
    parts += ["idempotent"] * grant.idempotent
    parts += ["an error changes nothing"] * (grant.errors == "not_performed")
    return "; ".join(parts)


def _grant_cells(grant: Grant | None) -> list[Text]:
    return [Text(grant.effect), line(_terms(grant), width=_ANY_WIDTH)] if grant else [Text()] * 2


def print_grants(grants: list[dict[str, Any]]) -> None:
    if not grants:
        note("Nothing is granted. Run `handrail connectors review NAME`.")
        return
    print_table(
        ["CONNECTOR", "TOOL", "CALLED", "EFFECT", "TERMS"],
        (
            [*(line(each[k]) for k in ("connector", "tool", "name")), *_grant_cells(each["grant"])]
            for each in grants
        ),
    )


def print_survey(survey: "Survey") -> None:
    print_table(
        ["TOOL", "STATUS", "EFFECT", "TERMS"],
        ([line(each.tool), _status(each), *_grant_cells(each.grant)] for each in survey.tools),
    )


def print_for_review(survey: "Survey") -> None:
    for each in (pending := _pending(survey)):
        _print_tool(out, each)
    print_survey(survey)
    if pending:
        note("Nothing was changed. Decide on a terminal, or with --allow, --accept and --deny.")


def print_checkup(checkup: "Checkup") -> None:
    for survey in checkup.connectors:
        statuses = [each.status for each in survey.tools]
        counts = ", ".join(f"{statuses.count(each)} {each}" for each in sorted(set(statuses)))
        say(out, (f"{survey.connector}: ", "bold"), counts or "no tools")
        for each in survey.tools:
            if each.blocked:
                _print_tool(out, each)
        if new := ", ".join(each.tool for each in survey.tools if each.status == "new"):
            say(out, "New, and invisible until granted: ", line(new, width=_ANY_WIDTH))
        if _pending(survey):
            say(out, (f"Run `handrail connectors review {survey.connector}`.", "cyan"))
    for name, error in checkup.errors.items():
        say(out, (f"{name}: ", "bold"), ("not checked", "bold red"))
        indent(out, plain(error), _MARGIN)
    if not (checkup.connectors or checkup.errors):
        note("No connector is configured.")


def _pending(survey: "Survey") -> list["Standing"]:
    return [each for each in survey.tools if each.blocked or each.status == "new"]


def _status(standing: "Standing") -> Text:
    return Text(standing.status, _STYLES.get(standing.status, "dim"))


def _print_tool(console: Console, standing: "Standing") -> None:
    from handrail.connectors.review import spelt_out

    digest = f"@{standing.digest[:12]}" if standing.digest else ""
    say(console, line(standing.tool, "bold"), (digest, "dim"), " is ", _status(standing))
    if standing.diff:
        indent(console, diff(standing.diff), _MARGIN)
    elif standing.definition:
        indent(console, plain(spelt_out(standing.definition)), _MARGIN)
    console.print()


def interview(review: "Review") -> None:
    """Ask about each tool that needs a decision. The end of input keeps those made so far."""
    pending = _pending(review.survey())
    if pending:
        note("Annotations are the server's own claims. Only your choice of effect counts.\n")
    try:
        for standing in pending:
            _print_tool(err, standing)
            _decide(review, standing)
    except EOFError:
        err.print()


def _decide(review: "Review", standing: "Standing") -> None:
    options: list[str] = [] if standing.status == "gone" else [*EFFECTS]
    if standing.grant and options:
        say(err, "It was granted as ", Text(" ").join(_grant_cells(standing.grant)))
        options.insert(0, "keep that")
    while True:
        try:
            choice = _choose(*options, "deny", "skip")
            if choice == "keep that":
                review.accept(standing.tool)
            elif choice == "deny":
                review.deny(standing.tool)
            elif choice in EFFECTS:
                _allow(review, standing.tool, choice)
            return
        except ConfigError as error:
            note(str(error), "red")


def _allow(review: "Review", tool: str, effect: Effect) -> None:
    note("Any terms, one to a line, such as `within path=docs`. `?` lists them. Enter ends.")
    terms: list[Term] = []
    while typed := _read(Text("term")):
        word, _, text = typed.removeprefix("--").partition(" ")
        if word == "?":
            note("\n".join(f"  {word} {usage}" for word, usage in TERMS.items()))
            continue
        try:
            review.drafted(tool, effect, [*terms, (word, text.strip())])
        except ConfigError as error:
            note(str(error), "red")
        else:
            terms.append((word, text.strip()))
    review.allow(tool, effect, terms)


def _choose(*options: str) -> str:
    """There is no default, so Enter alone grants nothing."""
    label = Text(", ").join(Text.assemble((f"[{o[0]}]", "bold cyan"), o[1:]) for o in options)
    while True:
        typed = _read(label).lower()
        if chosen := next((each for each in options if typed and each.startswith(typed)), None):
            return chosen


def _read(label: Text) -> str:
    return err.input(label + Text(": ")).strip()
