"""Describes a plan's cuts for the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fissile.ir.access import Follows, Interval
from fissile.ir.graph import Cut, Graph, Node
from fissile.passes.split.axes import IMAGE_AXES, followed, links
from fissile.passes.split.plan import Plan
from fissile.passes.split.runs import Banded
from fissile.passes.split.shares import Partition, hull, traced_back


def record_cuts(graph: Graph, plan: Plan, added_macs: Mapping[Node, int]) -> list[Cut]:
    """One `Cut` for each run and each sum, in the graph's order."""

    def cut(nodes: Sequence[Node], owned: Partition, read: Sequence[Interval]) -> Cut:
        pairs = [(own, got if got.size else own) for own, got in zip(owned, read, strict=True)]
        return Cut(
            plan.split.axis,
            tuple(own.size for own in owned),
            tuple(max(own.start - got.start, 0) for own, got in pairs),
            tuple(max(got.stop - own.stop, 0) for own, got in pairs),
            plan.split.devices or (),
            tuple(dict.fromkeys(name for node in nodes for name in node.names)),
            sum(added_macs[node] for node in nodes),
        )

    cuts = {f.node: cut([f.node], f.parts, f.parts) for f in plan.folds if f.source is None}
    for run in plan.runs:
        nodes = [band.node for band in run]
        nodes += [fold.node for fold in plan.folds if fold.source in nodes]
        entry = _entry(run) if plan.split.axis in IMAGE_AXES else None
        cuts[nodes[0]] = cut(nodes, *entry or (run[0].owned, run[0].computed))
    return [cuts[node] for node in graph.nodes if node in cuts]


def _entry(run: Sequence[Banded]) -> tuple[Partition, list[Interval]] | None:
    """How the pieces share the run's first input, and what they read of it."""
    along = [
        (band, link)
        for band in run
        for link in links(band.node)
        if followed(link.rule) == band.axis
    ]
    if not along or along[0][0] is not run[0]:
        return None
    first = along[0][1]
    assert isinstance(first.rule, Follows)
    owned = traced_back(run[0].owned, first.rule, first.extent)
    if owned is None:
        return None
    same = [(band, link) for band, link in along if link[:2] == first[:2]]
    pieces = range(len(owned))
    return owned, [hull(band.read_along(link, piece) for band, link in same) for piece in pieces]
