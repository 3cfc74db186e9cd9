"""Runs a graph node by node in NumPy: the oracle that compiled programs are compared with."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from fissile.ir.graph import Graph, Node, Value
from fissile.ir.types import Array


def interpret(
    graph: Graph,
    feeds: Mapping[str, Array],
    observe: Callable[[Node, Array], None] | None = None,
) -> dict[str, Array]:
    """The graph's outputs. `observe` sees each node's result before it is freed."""
    known: dict[Value, Array] = {x: feeds[x.name] for x in graph.inputs}

    def fetch(value: Value) -> Array:
        return value.array if value.constant is not None else known[value]

    with np.errstate(all="ignore"):
        for node in graph.nodes:
            known[node.output] = np.asarray(node.op.evaluate(*map(fetch, node.inputs)))
            if observe is not None:
                observe(node, known[node.output])
            for value in node.inputs:
                if graph.consumers(value)[-1] is node and not graph.is_output(value):
                    known.pop(value, None)
    return {name: fetch(value) for name, value in graph.outputs.items()}
