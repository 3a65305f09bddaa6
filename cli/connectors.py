"""`handrail connectors`: review and check what MCP servers may do."""

import typer

commands = typer.Typer()
