"""`fissile check`: the compiled model against plain NumPy."""

from __future__ import annotations

from typing import Annotated

import typer

from fissile.cli.settings import FilesArgument, ModelArgument, Settings, takes
from fissile.cli.terminal import say


@takes()
def check(
    model: ModelArgument,
    files: FilesArgument = None,
    *,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, help="For the random inputs that no files replace.")
    ] = 0,
    settings: Settings,
) -> None:
    """Compare the compiled model with the reference, and name the first node that differs."""
    from fissile.cli.compare.difference import differences, say_differences
    from fissile.cli.compare.oracle import Oracle, last_rounding, may_round_input, run_repeatably
    from fissile.cli.files.inputs import given_or_random

    source = settings.load(model)
    feeds = given_or_random(files, source, settings.shapes(source), seed)
    answer = run_repeatably(settings.compile(source, feeds.shapes), feeds.arrays)
    oracle = Oracle(source, feeds.arrays)
    found = differences(answer, oracle.outputs(), settings.precision)
    say_differences(found)
    if all(difference.is_same for difference in found.values()):
        say("the compiled model gives the reference's answers")
        return
    if culprit := oracle.first_to_differ(settings):
        node, difference = culprit
        say(f"the first node that differs is {node.name!r} ({node.op.name}, {node.output.type})")
        say(f"  by {difference}")
        if may_round_input(node):
            say("its accuracy_level of 4 lets it round its input to int8, and the reference")
            say("  does not round, so a difference is expected")
        elif (rounding := last_rounding(node)) is not None:
            say(f"{rounding.name!r} makes integers of floats on the way there, so a difference")
            say("  that is allowed before it can have become a whole step")
    raise typer.Exit(1)
