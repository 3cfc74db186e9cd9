"""The split pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fissile.errors import InputError
from fissile.ir.graph import Graph
from fissile.passes.split.groups import separate_groups
from fissile.passes.split.pieces import build_pieces
from fissile.passes.split.plan import Expressible, Plan, plan_split
from fissile.passes.split.record import record_cuts
from fissile.passes.split.request import AXES, Split

REASONS_SHOWN = 3


def split(
    graph: Graph, splits: Sequence[Split], lanes: int = 16, expressible: Expressible | None = None
) -> Graph:
    """The graph, cut by each of `splits` in turn. It takes ops that are not yet fused.

    Cuts of the channels prefer multiples of `lanes`. A node stays whole if `expressible` refuses
    one of its pieces. Raises `InputError` if a split cuts nothing.
    """
    for request in splits:
        graph = separate_groups(graph, request)
        plan = plan_split(graph, request, lanes, expressible)
        if not plan.runs and not plan.folds:
            raise InputError(_nothing_to_cut(plan))
        result, added_macs = build_pieces(graph, plan)
        graph = replace(result, cuts=(*graph.cuts, *record_cuts(graph, plan, added_macs)))
    return graph


def _nothing_to_cut(plan: Plan) -> str:
    first_with: dict[str, str] = {}
    for node in sorted(plan.reasons, key=lambda node: not node.macs):
        first_with.setdefault(plan.reasons[node], node.name)
    lines = [f"{name!r}: {reason}" for reason, name in first_with.items()][:REASONS_SHOWN]
    title = f"the split {plan.split} cannot cut any node on {AXES[plan.split.axis]}"
    return "\n  ".join([title, *(lines or ["the model has no nodes"])])
