"""Commands that turn runs into regression tests: export and eval."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from handrail.cli import eval_views
from handrail.cli.plumbing import AsJson, Exit, examples, print_result, with_client
from handrail.errors import ConfigError

if TYPE_CHECKING:
    from handrail.client import Client

commands = typer.Typer()

_PANEL = "Afterwards"


@commands.command(
    rich_help_panel=_PANEL,
    epilog=examples(
        "export k3f9 --redact 'ACC-\\d+'",
        "export --since 7d --agent support --output tests/cases",
        "export chats.jsonl --agent support",
    ),
)
def export(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN_OR_FILE]...", help="Runs, or OpenAI-format transcripts."),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")
    ] = Path("cases"),
    since: Annotated[
        str | None, typer.Option(metavar="AGE", help="Every run since, such as 7d.")
    ] = None,
    status: Annotated[list[str] | None, typer.Option(help="Every run that ended so.")] = None,
    agent: Annotated[
        str | None, typer.Option(help="Every run of this agent; or who plays the transcripts.")
    ] = None,
    tenant: Annotated[
        str | None, typer.Option(help="Every run of this tenant; or whose the transcripts are.")
    ] = None,
    redact: Annotated[
        list[str] | None,
        typer.Option(metavar="REGEX", help="Also replace what this matches. May be repeated."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite files that differ.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write runs or transcripts as case files, without secrets, e-mail, phone or card numbers."""

    async def work(client: "Client") -> int:
        from handrail.evals import exporting

        if sources and (since or status):
            raise ConfigError("Name runs, or choose them with --since and --status, but not both.")
        if not (sources or since or status or agent or tenant):
            raise ConfigError("Name a run or a transcript, or choose runs, as with --since 7d.")
        chosen = sources or await exporting.ended_runs(
            client, status=status or (), agent=agent, tenant=tenant, since=since
        )
        files = await exporting.export(
            client, chosen, output, agent=agent, tenant=tenant, redact=redact or (), force=force
        )
        print_result(files, eval_views.print_exported, as_json=as_json)
        left_out = any(file.status in ("kept", "skipped") for file in files)
        return Exit.FAILED if left_out else Exit.OK

    with_client(work, as_json=as_json)


@commands.command(
    "eval",
    rich_help_panel=_PANEL,
    epilog=examples(
        "eval cases --instructions new-prompt.txt --repeat 5",
        "eval cases --recorded-model --junit eval.xml",
        "eval cases --compare",
    ),
)
def evaluate(
    cases: Annotated[list[Path], typer.Argument(help="Case files, or folders of them.")],
    instructions: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Another prompt for the agent.")
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Another of the project's models.")
    ] = None,
    recorded_model: Annotated[
        bool, typer.Option("--recorded-model", help="Ask no model: play the recorded turns.")
    ] = False,
    compare: Annotated[
        bool,
        typer.Option(
            "--compare",
            help="Escalating, small only and large only, side by side. "
            "With --model or --instructions: today's agent and each of those.",
        ),
    ] = False,
    repeat: Annotated[int, typer.Option(min=1, metavar="N", help="Plays of each case.")] = 1,
    min_pass_rate: Annotated[
        float, typer.Option(min=0, max=1, help="The share of its plays that a case must pass.")
    ] = 1,
    scorer: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:FUNCTION", help="A check of your own, for every case."),
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, max=64, metavar="N", help="Plays at once.")
    ] = 4,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="For one play.")] = "10m",
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    as_json: AsJson = False,
) -> None:
    """Play cases against their recorded results. No real tool runs. Exits 1 if one fails."""

    async def work(client: "Client") -> int:
        from handrail.evals import case_files, evaluation, reports, variants

        found = case_files.read_all(cases)
        chosen = variants.chosen(instructions or (), model or (), compare=compare)
        if junit:
            _write(junit, b"")  # An earlier report must not pass for this one's.
        with eval_views.progress(len(found) * len(chosen) * repeat, named=compare) as on_play:
            report = await evaluation.evaluate(
                client.config,
                client.app,
                found,
                variants=chosen,
                recorded_model=recorded_model,
                repeat=repeat,
                min_pass_rate=min_pass_rate,
                concurrency=concurrency,
                timeout=timeout,
                scorers=scorer or (),
                on_play=on_play,
            )
        if junit:
            _write(junit, reports.junit(report))
        print_result(report, eval_views.print_report, as_json=as_json)
        return Exit.OK if report.passed else Exit.FAILED

    with_client(work, as_json=as_json)


def _write(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None
