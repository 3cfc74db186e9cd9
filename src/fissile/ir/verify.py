"""Checks the invariants that every pass must keep."""

from __future__ import annotations

from fissile.errors import ModelError
from fissile.ir.graph import Graph, Value


def verify(graph: Graph) -> None:
    """Raises `ModelError` unless every tensor is made before its use, and has its op's type."""
    defined = set(graph.inputs)

    def check_defined(value: Value, user: str) -> None:
        if value.constant is None and value not in defined:
            raise ModelError(f"{user} needs {value.name!r}, which nothing before it makes")

    for node in graph.nodes:
        for value in node.inputs:
            check_defined(value, f"node {node.name!r}")
        found, inferred = node.output.type, node.op.infer(*node.types)
        if (found.shape, found.dtype) != (inferred.shape, inferred.dtype):
            raise ModelError(f"node {node.name!r} gives {inferred}, but is typed {found}")
        if sorted(found.order) != list(range(found.rank)):
            raise ModelError(
                f"node {node.name!r} has the order {found.order}, of rank {found.rank}"
            )
        if node.output.producer is not node or node.output in defined:
            raise ModelError(f"{node.output.name!r} does not have exactly one producer")
        defined.add(node.output)
    for name, value in graph.outputs.items():
        check_defined(value, f"output {name!r}")
