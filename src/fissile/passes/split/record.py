"""Describes a plan's cuts for the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fissile.ir.access import Follows, Interval
from fissile.ir.graph import Cut, Graph, Node, names_of
from fissile.passes.split.axes import IMAGE_AXES, followed, links
from fissile.passes.split.plan import Plan
from fissile.passes.split.runs import Banded
from fissile.passes.split.shares import Partition, hull, traced_back


def record_cuts(graph: Graph, plan: Plan, added_macs: Mapping[Node, int]) -> list[Cut]:
    """One `Cut` for each run and each sum, in the graph's order."""

    def cut(nodes: Sequence[Node], owned: Partition, read: Sequence[Interval]) -> Cut:
        # An idle piece reads nothing, and has no overlap.
        read = [got if got.size else own for own, got in zip(owned, read, strict=True)]
        return replace(
            Cut.of(plan.split.axis, owned, read, names_of(nodes)),
            devices=plan.split.devices or (),
            added_macs=sum(added_macs[node] for node in nodes),
        )

    cuts = {f.node: cut([f.node], f.parts, f.parts) for f in plan.folds if f.source is None}
    for run in plan.runs:
        nodes = [band.node for band in run]
        nodes += [fold.node for fold in plan.folds if fold.source in nodes]
        entry = _entry(run) if plan.split.axis in IMAGE_AXES else None
        owned, read = entry or (run[0].owned, run[0].computed)
        cuts[nodes[0]] = cut(nodes, owned, read)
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
    same = [(band, k) for band, k in along if k.value is first.value and k.axis == first.axis]
    pieces = range(len(owned))
    return owned, [hull(band.read_along(link, piece) for band, link in same) for piece in pieces]
