"""`fissile devices`: what this machine offers."""

from __future__ import annotations

from typing import Annotated

import typer

from fissile.cli.terminal import say_json, say_table


def devices(
    json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
) -> None:
    """List the devices that --devices, --hint and --split can name."""
    from fissile.targets.registry import present_devices

    found = present_devices()
    if json:
        say_json([{"name": name, "description": text} for name, text in found.items()])
    else:
        say_table(("device", "what it is"), found.items())
