"""`fissile devices`: what this machine offers."""

from __future__ import annotations

from typing import Annotated

import typer

from fissile.cli.terminal import say_json, say_table


def devices(
    json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
) -> None:
    """List the devices that --devices, --hint and --split can name."""
    from fissile.system import processor_name, usable_cores
    from fissile.targets.cpu.machine import host
    from fissile.targets.cpu.target import CPU
    from fissile.targets.registry import present_devices

    found, cores, bits = present_devices(), usable_cores(), 8 * host().vector_bytes
    found[CPU] = f"{processor_name()}, {cores} core{'s' * (cores != 1)}, {bits}-bit vectors"
    if json:
        say_json([{"name": name, "description": text} for name, text in found.items()])
    else:
        say_table(("device", "what it is"), found.items())
