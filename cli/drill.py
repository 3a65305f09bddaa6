"""`handrail drill`: tries to falsify what Handrail claims."""

import typer

commands = typer.Typer()
