"""A graph as bytes, so that workers need neither the model's file nor its reader."""

from __future__ import annotations

import io
import pickle
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fissile.ir.constant import Constant
from fissile.ir.graph import Graph, Node, Value
from fissile.ir.op import Op
from fissile.ir.types import Array, TensorType
from fissile.ops.resize import Sampling


class _Entry(NamedTuple):
    """A value, which refers to earlier ones by position: pickle would recurse along a chain."""

    name: str
    type: TensorType
    array: Array | None = None
    op: Op | None = None
    inputs: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    device: str | None = None


def pack(graph: Graph) -> bytes:
    positions: dict[Value, int] = {}
    entries: list[_Entry] = []

    def add(x: Value) -> int:
        if x not in positions:
            entry = _Entry(x.name, x.type)
            if (node := x.producer) is not None:
                inputs = tuple(map(add, node.inputs))
                entry = _Entry(x.name, x.type, None, node.op, inputs, node.names, node.device)
            elif x.constant is not None:
                entry = _Entry(x.name, x.type, _without_repeats(x.array))
            positions[x] = len(entries)
            entries.append(entry)
        return positions[x]

    for x in (*graph.inputs, *(node.output for node in graph.nodes)):
        add(x)
    outputs = {name: add(x) for name, x in graph.outputs.items()}
    return _pickled((entries, len(graph.inputs), outputs))


def unpack(parcel: bytes) -> Graph:
    entries, input_count, outputs = pickle.loads(parcel)
    values: list[Value] = []
    for entry in entries:
        x = Value(entry.name, entry.type)
        if entry.op is not None:
            inputs = tuple(values[at] for at in entry.inputs)
            x.producer = Node(entry.op, inputs, x, entry.names, entry.device)
        elif entry.array is not None:
            x.constant = Constant.of(np.broadcast_to(entry.array, x.shape))
        values.append(x)
    nodes = tuple(x.producer for x in values if x.producer is not None)
    return Graph(tuple(values[:input_count]), nodes, {n: values[at] for n, at in outputs.items()})


def _pickled(contents: object) -> bytes:
    """Without what ops have cached, so that a model has the same bytes each time it is packed."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, thing: object) -> Any:
            if not isinstance(thing, Op | Sampling):
                return super().reducer_override(thing)
            kind = type(thing)
            state = {
                name: value
                for name, value in vars(thing).items()
                if not isinstance(getattr(kind, name, None), cached_property)
            }
            return object.__new__, (kind,), state

    stream = io.BytesIO()
    Pickler(stream).dump(contents)
    return stream.getvalue()


def _without_repeats(array: Array) -> Array:
    """A constant that was broadcast to the image's size travels at its own."""
    once = (slice(None) if stride else slice(1) for stride in array.strides)
    return np.array(array[(*once, ...)])
