"""What some budgets would cost in added work. They are planned, and no kernel is compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from fissile import compiler
from fissile.formats.source import NeedsData, Source
from fissile.ir.graph import Graph
from fissile.ir.types import Array, Shape
from fissile.model import Model
from fissile.options import Options
from fissile.plan.program import Program
from fissile.plan.report import make_report
from fissile.sizes import LEAST, format_size, parse_budget
from fissile.targets.cpu.machine import host

_SPACING = (0.1, 0.25, 0.45, 0.7)
"""From the least arena to the quickest plan's, on a log scale. Work climbs near the least."""


@dataclass(frozen=True)
class Choice:
    memory: str | None
    """What to give to --memory for this plan."""
    arena_bytes: int
    added_work: float
    """As a share of the uncut model's MACs."""
    streamed_steps: int


def describe_choice(memory: str | None, graph: Graph, program: Program) -> Choice:
    report = make_report(graph, program)
    added = report.macs / report.macs_uncut - 1 if report.macs_uncut else 0
    counts = (sum(bool(s.pace.offer) for s in group.stages) for group in program.groups)
    return Choice(memory, report.arena_bytes, added, sum(n for n in counts if n > 1))


def list_choices(
    model: Model,
    shapes: Mapping[str, Shape],
    feeds: Mapping[str, Array] | None,
    progress: Callable[[float], None] | None = None,
) -> list[Choice]:
    """From the least arena up. `model` has planned for `shapes`, or for `feeds`."""
    own, options = model._current(), model._options

    def graph_for(budgeted: bool) -> Graph:
        """Passes ask only whether there is a budget. Shares that were timed stay as they are."""
        if options.sharing or budgeted == (options.memory is not None):
            return own.graph
        other = replace(options, memory=LEAST if budgeted else None)
        return _optimised(model._source, shapes, feeds, other)

    def choice(memory: str | None, graph: Graph) -> Choice:
        program = compiler.plan(graph, replace(options, memory=parse_budget(memory)), host())
        return describe_choice(memory, graph, program)

    frugal = graph_for(budgeted=True)
    least, quickest = choice(LEAST, frugal), choice(None, graph_for(budgeted=False))
    found = {least.arena_bytes: least, quickest.arena_bytes: quickest}
    ratio = quickest.arena_bytes / max(least.arena_bytes, 1)
    for done, share in enumerate(_SPACING if ratio > 1 else (), 2):
        if progress:
            progress(done / (len(_SPACING) + 2))
        memory = format_size(int(least.arena_bytes * ratio**share)).replace(" ", "")
        between = choice(memory, frugal)
        found.setdefault(between.arena_bytes, between)
    return [found[size] for size in sorted(found)]


def _optimised(
    source: Source, shapes: Mapping[str, Shape], feeds: Mapping[str, Array] | None, options: Options
) -> Graph:
    try:
        return compiler.optimise(source.trace(shapes), options, host())
    except NeedsData:  # only a run tells which graph it is
        return Model(source, shapes, options)._plan_for(feeds).graph
