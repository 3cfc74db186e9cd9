"""A graph as a list, for pickling: pickle would recurse along a chain of nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fissile.ir.constant import Constant
from fissile.ir.graph import Cut, Graph, Node, Value
from fissile.ir.op import Op
from fissile.ir.types import Array, TensorType


class _Entry(NamedTuple):
    """A value, which refers to earlier ones by position."""

    name: str
    type: TensorType
    array: Array | None = None
    op: Op | None = None
    inputs: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    device: str | None = None
    reason: str = ""


class Flat(NamedTuple):
    entries: Sequence[_Entry]
    input_count: int
    outputs: Mapping[str, int]
    states: Mapping[str, str]
    cuts: tuple[Cut, ...]
    io_layout: str


def flatten(graph: Graph) -> Flat:
    positions: dict[Value, int] = {}
    entries: list[_Entry] = []

    def add(x: Value) -> int:
        if x not in positions:
            entry = _Entry(x.name, x.type)
            if (n := x.producer) is not None:
                inputs = tuple(map(add, n.inputs))
                entry = _Entry(x.name, x.type, None, n.op, inputs, n.names, n.device, n.reason)
            elif x.constant is not None:
                entry = _Entry(x.name, x.type, _without_repeats(x.array))
            positions[x] = len(entries)
            entries.append(entry)
        return positions[x]

    for x in (*graph.inputs, *(node.output for node in graph.nodes)):
        add(x)
    outputs = {name: add(x) for name, x in graph.outputs.items()}
    return Flat(entries, len(graph.inputs), outputs, graph.states, graph.cuts, graph.io_layout)


def unflatten(flat: Flat) -> Graph:
    values: list[Value] = []
    for entry in flat.entries:
        x = Value(entry.name, entry.type)
        if entry.op is not None:
            inputs = tuple(values[at] for at in entry.inputs)
            x.producer = Node(entry.op, inputs, x, entry.names, entry.device, entry.reason)
        elif entry.array is not None:
            x.constant = Constant.of(np.broadcast_to(entry.array, x.shape))
        values.append(x)
    return Graph(
        tuple(values[: flat.input_count]),
        tuple(x.producer for x in values if x.producer is not None),
        {name: values[at] for name, at in flat.outputs.items()},
        flat.states,
        flat.cuts,
        flat.io_layout,
    )


def _without_repeats(array: Array) -> Array:
    """A constant that was broadcast to the image's size travels at its own."""
    once = (slice(None) if stride else slice(1) for stride in array.strides)
    return np.array(array[(*once, ...)])
