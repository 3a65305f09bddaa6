"""Verbs of the gateway: serve it, and make tokens for it."""

from typing import Annotated

import typer

from handrail.cli.plumbing import AsJson, examples, execute, print_result

commands = typer.Typer()


@commands.command(epilog=examples("serve", "serve --host 0.0.0.0 --port 8321"))
def serve(
    host: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="By default, only loopback.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")
    ] = None,
) -> None:
    """Serve the HTTP API and the console. Run as many as you like."""

    async def main() -> None:
        from handrail.cli.serving import serve_gateway

        await serve_gateway(host, port)

    execute(main)


@commands.command(
    epilog=examples(
        "token ana --scope read,answer,approve --tenant acme",
        "token helpdesk --scope read,start --ttl 30d",
        "token ana --link",
    )
)
def token(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Who holds it, for receipts.")],
    scope: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="read (the default), start, answer, approve, or approve:TENANT."
        ),
    ] = None,
    tenant: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="By default the only tenant. '*' stands for all."),
    ] = None,
    ttl: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How long it lasts. By default, 12h.")
    ] = None,
    link: Annotated[
        bool, typer.Option("--link", help="Print a one-time link to the console, with every scope.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print a token for the gateway, signed with this installation's key."""

    async def main() -> None:
        from handrail.config import Config
        from handrail.errors import ConfigError, choices
        from handrail.evidence.signing import signing_key
        from handrail.gateway.identity import issue_token

        config = Config.load()
        if link:
            from handrail.cli.console_links import fresh_link

            if scope or tenant or ttl:
                raise ConfigError("A link has every scope. Leave out --scope, --tenant and --ttl.")
            made = {"link": await fresh_link(config, name)}
        else:
            if not tenant and len(config.tenants) > 1:
                raise ConfigError(f"Give --tenant. {choices('', config.tenants)}")
            scopes, tenants = _listed(scope) or ["read"], _listed(tenant) or list(config.tenants)
            key, lasts = signing_key(config), ttl or "12h"
            made = {
                "token": issue_token(config, key, name, scopes=scopes, tenants=tenants, ttl=lasts)
            }
        print_result(made, lambda made: print(*made.values(), flush=True), as_json=as_json)

    execute(main, as_json=as_json)


def _listed(given: list[str] | None) -> list[str]:
    return [name.strip() for each in given or () for name in each.split(",")]
