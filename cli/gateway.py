"""Verbs of the gateway: serve it, and make tokens for it."""

from typing import Annotated

import typer

from handrail.cli.plumbing import AsJson, examples, execute, print_result

commands = typer.Typer()


@commands.command(
    epilog=examples("serve", "serve --host 0.0.0.0 --port 8321", "serve --stdio --tenant acme")
)
def serve(
    host: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="By default, only loopback.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")
    ] = None,
    stdio: Annotated[
        bool,
        typer.Option(
            "--stdio",
            help="Serve only MCP, to the host that started this command. It acts as "
            "HANDRAIL_TOKEN says, or else as your user without the right to approve.",
        ),
    ] = False,
    tenant: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="With --stdio: keep the host to these tenants."),
    ] = None,
) -> None:
    """Serve the HTTP API, MCP and the console. Run as many as you like."""

    async def main() -> None:
        from handrail.errors import ConfigError

        if stdio and (host or port is not None):
            raise ConfigError("--stdio listens on no address. Leave out --host and --port.")
        if tenant and not stdio:
            raise ConfigError("--tenant goes with --stdio. Over HTTP, a token names its tenants.")
        if stdio:
            from handrail.cli.stdio import serve_stdio

            await serve_stdio(_listed(tenant))
        else:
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
        bool,
        typer.Option(
            "--link", help="Print a one-time link to the console: by default, to all of it."
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print a token for the gateway, signed with this installation's key."""

    async def main() -> None:
        from handrail.config import Config
        from handrail.errors import ConfigError, choices
        from handrail.evidence.signing import signing_key
        from handrail.gateway.identity import EVERY_TENANT, SCOPES, check_grant, issue_token

        config = Config.load()
        if not tenant and not link and len(config.tenants) > 1:
            raise ConfigError(f"Give --tenant. {choices('', config.tenants)}")
        scopes = _listed(scope) or [*(SCOPES if link else ["read"])]
        tenants = _listed(tenant) or [*([EVERY_TENANT] if link else config.tenants)]
        if link:
            from handrail.cli.console_links import fresh_link

            if ttl:
                raise ConfigError("A link works once, and soon expires. Leave out --ttl.")
            check_grant(config, name, scopes, tenants)
            made = {"link": await fresh_link(config, name, scopes=scopes, tenants=tenants)}
        else:
            key = signing_key(config)
            text = issue_token(config, key, name, scopes=scopes, tenants=tenants, ttl=ttl or "12h")
            made = {"token": text}
        print_result(made, lambda made: print(*made.values(), flush=True), as_json=as_json)

    execute(main, as_json=as_json)


def _listed(given: list[str] | None) -> list[str]:
    return [name.strip() for each in given or () for name in each.split(",")]
