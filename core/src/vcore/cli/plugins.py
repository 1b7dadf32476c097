"""The flags of `vcore plugins`."""

from typing import Annotated

import typer

from vcore.cli.listing import list_plugins


def plugins(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the installed plugins, what each provides, and any that failed to load."""
    list_plugins(as_json)
