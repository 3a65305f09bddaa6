"""`handrail store`: the schema, moving to another database, and the keys."""

from contextlib import closing
from typing import Annotated

import typer

from handrail.cli.plumbing import AsJson, examples, execute, note, out, plain, print_json

commands = typer.Typer()
verbs = typer.Typer(help="Migrate or move the store, and rotate its keys.", no_args_is_help=True)
commands.add_typer(verbs, name="store", rich_help_panel="Set up")


@verbs.command(epilog=examples("store migrate"))
def migrate(as_json: AsJson = False) -> None:
    """Create the store's schema, or bring it up to date.

    Every process does this on its first use of the store. Run it before a deployment, so that a
    failure stops the rollout. It needs no encryption key, and several may run at once.
    """

    async def main() -> None:
        from handrail.config import Config
        from handrail.store.database import REVISION, Store

        with closing(Store(Config.load().store_url)) as store:
            await store.write(lambda db: None)
        text = f"{store.name} is up to date, at schema {REVISION}."
        _report({"store": store.name, "schema": REVISION}, text, as_json=as_json)

    execute(main, as_json=as_json)


@verbs.command(
    epilog=examples("store copy postgresql://handrail@db/handrail", "store copy env:NEW_STORE")
)
def copy(
    url: Annotated[
        str,
        typer.Argument(
            metavar="URL", help="An empty SQLite or PostgreSQL store, or env:NAME or file:PATH."
        ),
    ],
    as_json: AsJson = False,
) -> None:
    """Copy the whole store to another database, and check every row.

    Stop the workers and gateways first. Then set `store` to the copy, and open runs go on from it.
    """

    async def main() -> None:
        from handrail.config import Config
        from handrail.store import Store, copying
        from handrail.vault import Vault

        config = Config.load()
        address = Vault(config).read(url) if url.startswith(("env:", "file:")) else url
        with closing(Store.of(config)) as old, closing(Store(address, old.keyring)) as new:
            rows = await copying.copy(old, new)
        text = (
            f"Copied and checked {sum(rows.values()):,} rows. Runs in {new.name}: {rows['runs']:,}."
        )
        _report({"source": old.name, "target": new.name, "rows": rows}, text, as_json=as_json)
        note("Set `store` to the copy in every worker, gateway and client, then start them.")

    execute(main, as_json=as_json)


def _report(result: dict[str, object], text: str, *, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        out.print(plain(text), soft_wrap=True)
