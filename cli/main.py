"""The entry point. Command modules import what they need when they run, so help is quick."""

import typer

from handrail.cli import afterwards, control, decide, doctor, evaluating, look, set_up, start

app = typer.Typer(
    help="Job control for LLM agents, on Temporal.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for module in (set_up, doctor, start, look, decide, control, afterwards, evaluating):
    app.add_typer(module.commands)


def main() -> None:
    app(prog_name="handrail")
