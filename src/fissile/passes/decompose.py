"""Lowers composite ops to simpler ones, wherever a target or a format cannot take them whole."""

from __future__ import annotations

from collections.abc import Callable

from fissile.ir.graph import Graph, Node, Value
from fissile.ops.composite import Composite
from fissile.ops.visitor import Rewriter, visit


def decompose(graph: Graph, keeps: Callable[[Node], bool]) -> Graph:
    """Lowers composites, until `keeps` accepts every one that is left."""

    def is_due(node: Node) -> bool:
        return isinstance(node.op, Composite) and not keeps(node)

    def lower(rewriter: Rewriter, node: Node) -> Value | None:
        if not is_due(node):
            return None
        assert isinstance(node.op, Composite)
        return node.op.decompose(rewriter, *(rewriter[x] for x in node.inputs))

    while any(map(is_due, graph.nodes)):
        graph = visit(graph, lower)
    return graph
