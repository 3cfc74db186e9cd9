"""`fissile inspect`: the plan, and the reasons for it."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

import typer

from fissile.cli.locate import open_model
from fissile.cli.settings import FilesArgument, ModelArgument, Settings, takes
from fissile.cli.terminal import say, say_json
from fissile.errors import InputError


@takes()
def inspect(
    model: ModelArgument,
    files: FilesArgument = None,
    *,
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    graph: Annotated[bool, typer.Option("--graph", help="Print the graph that runs.")] = False,
    dot: Annotated[bool, typer.Option("--dot", help="Print that graph for Graphviz.")] = False,
    settings: Settings,
) -> None:
    """Show the plan: shapes, layouts, kernels, cuts, memory, and why."""
    from fissile.cli.inputs import read_feeds
    from fissile.cli.plan_text import say_plan

    if json + graph + dot > 1:
        raise InputError("give only one of --json, --graph and --dot")
    source = open_model(model)
    if files:
        feeds = read_feeds(files, source, settings.shapes(source))
        plan = settings.compile(source, feeds.shapes)._plan_for(feeds.arrays)
    else:
        plan = settings.compile(source)._current()
    if json:
        say_json(asdict(plan.report))
    elif graph or dot:
        say(plan.graph.to_dot().rstrip() if dot else str(plan.graph))
    else:
        say_plan(plan.executable.program, plan.report)
