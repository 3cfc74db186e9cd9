"""Which tensors share memory. Views and concats are aliases, with a copy where that is impossible.

A tensor either is the root of a buffer, or is a view of another. Views point forward (a slice lives
in its input) or backward (a concat's input lives in the concat, and so does whatever was only
transposed or reshaped on its way there, or on its way into the caller's output).
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from fissile.ir.graph import Graph, Node, Value
from fissile.ir.op import Control, View
from fissile.ir.size import always_equal, example, symbols_of
from fissile.ir.types import TensorType
from fissile.ops.cache import Append
from fissile.ops.control import Result
from fissile.ops.elementwise import Map
from fissile.ops.move import Concat
from fissile.ops.views import Expand, Slice
from fissile.plan.timeline.join import Join
from fissile.targets.reference import Reference

_LEAST_SKIP = 4
"""A tensor outlives a concat if it is still read this many nodes after the concat was."""


def is_alias(node: Node) -> bool:
    """Whether the node needs no kernel."""
    moves_nothing = isinstance(node.op, View | Concat) and node.device != Reference.name
    return moves_nothing or isinstance(node.op, Result | Join) or node.output.type.size == 0


@dataclass
class Storage:
    """A graph's tensors as a forest, in which each is a view of its parent."""

    nodes: list[Node] = field(default_factory=list)
    """The graph's nodes and the copies, in order. `Value.producer` does not know of the copies."""
    outputs: dict[str, Value] = field(default_factory=dict)
    """The graph's outputs, each of which is the root of a row-major buffer of the caller's."""
    parents: dict[Value, tuple[Value, View]] = field(default_factory=dict)
    _row_major: set[Value] = field(default_factory=set)
    _strides: dict[Value, tuple[int, ...]] = field(default_factory=dict)
    """The strides of the caller's tensors that have room to grow, and so are not dense."""

    def path(self, value: Value) -> tuple[Value, list[tuple[TensorType, View]]]:
        """The root, and the views that lead from it to `value`, each with its input's type."""
        views = []
        while value in self.parents:
            value, view = self.parents[value]
            views.append((value.type, view))
        return value, views[::-1]

    def root_type(self, root: Value) -> TensorType:
        return root.type.with_order(()) if root in self._row_major else root.type

    def locate(
        self, value: Value, root_strides: tuple[int, ...] | None = None
    ) -> tuple[int, tuple[int, ...]]:
        """Offset and strides in elements, where the root is whole or has these strides."""
        root, views = self.path(value)
        offset, strides = 0, root_strides or self._strides.get(root) or self.root_type(root).strides
        for source, view in views:
            found = view.locate(source, strides)
            assert found is not None
            offset, strides = offset + found[0], found[1]
        return offset, strides


def assign_storage(graph: Graph, copies_skips: bool = False) -> Storage:
    """If it `copies_skips`, a tensor that outlives its concat does not keep all of that alive."""
    storage = Storage()
    assigner = _BufferAssigner(graph, storage, copies_skips)
    finals: list[Node] = []
    for node in graph.nodes:
        if isinstance(node.op, Append) and node.op.rooms:
            for value, room in zip((node.inputs[0], node.output), node.op.rooms, strict=True):
                storage._strides[value] = node.op.strides(value.type, room)
    storage.outputs = dict(graph.outputs)
    # An output with room comes first, so that it does not come to live in another output.
    for name, value in sorted(graph.outputs.items(), key=lambda x: x[1] not in storage._strides):
        strides = value.type.with_order(()).strides
        storage.outputs[name] = assigner.assign(value, strides, None, finals)
    backward = finals[::-1]
    for node in reversed(graph.nodes):
        copies: list[Node] = []
        if isinstance(node.op, Concat) and is_alias(node) and node.output.type.size:
            node = replace(node, inputs=assigner.assign_parts(node, node.op, copies))
        backward += [node, *copies]
    for node in reversed(backward):
        if copy := assigner.expansions.get(node):
            storage.nodes.append(copy)
            node = replace(node, inputs=(copy.output,))
        if isinstance(node.op, Control):
            storage.nodes += _with_dense_inputs(storage, node)
            continue
        storage.nodes += _with_source(storage, node) if assigner.is_forward_view(node) else [node]
    return storage


class _BufferAssigner:
    """Makes tensors live in the concats and outputs that they feed, from the outputs backward."""

    def __init__(self, graph: Graph, storage: Storage, copies_skips: bool) -> None:
        self._graph, self._storage, self._copies_skips = graph, storage, copies_skips
        self.expansions: dict[Node, Node] = {}
        """The copy that writes an `Expand` out for a view of it, where that view lives."""
        self._positions = {node.output: at for at, node in enumerate(graph.nodes)}
        self._bound_at = {
            symbol: at
            for at, node in enumerate(graph.nodes)
            if isinstance(node.op, Control)
            for symbol in node.op.symbols
        }

    def _is_assigned(self, value: Value) -> bool:
        return value in self._storage.parents or value in self._storage._row_major

    def is_forward_view(self, node: Node) -> bool:
        return isinstance(node.op, View) and is_alias(node) and not self._is_assigned(node.output)

    def assign_parts(self, node: Node, op: Concat, copies: list[Node]) -> tuple[Value, ...]:
        strides, rank, parts = self._storage.locate(node.output)[1], node.output.rank, []
        for value, start in zip(node.inputs, op.starts(node.types), strict=True):
            starts = tuple(start if axis == op.axis else 0 for axis in range(rank))
            parent = (node.output, Slice(starts, value.shape, (1,) * rank))
            parts.append(self.assign(value, strides, parent, copies, node.names))
        for copy in copies:  # the device that needs a halo fetches it
            copy.device = node.device
        return tuple(parts)

    def assign(
        self,
        value: Value,
        strides: tuple[int, ...],
        parent: tuple[Value, View] | None,
        copies: list[Node],
        names: tuple[str, ...] = (),
    ) -> Value:
        """`value` or a copy of it, living in `parent`, or with None in the caller's buffer."""
        is_skip = self._copies_skips and parent is not None and self._outlives(value, parent[0])
        chain = None if is_skip else self._chain(value, strides)
        if chain is None or not self._is_known_in_time(parent, next(reversed(chain), value)):
            names = names or (value.producer.names if value.producer else (value.name,))
            reason = "copied into " + ("a concat" if parent else "the caller's output")
            order = parent[0].type.order if parent else ()
            copies.append(copy_of(value, value.type.with_order(order), names, reason))
            value, chain = copies[-1].output, {}
        elif chain and _is_expanded(source := next(reversed(chain))):
            view = chain[source][0].producer
            assert view is not None
            copy = copy_of(source, source.type, view.names, "a reshape needs its repeats written")
            self.expansions[view], chain[copy.output] = copy, chain.pop(source)
        self._storage.parents.update(chain)
        if parent is None:
            self._storage._row_major.add(value)
        else:
            self._storage.parents[value] = parent
        return value

    def _outlives(self, part: Value, concat: Value) -> bool:
        root, _ = self._storage.path(concat)
        part_end, root_end = (
            max((self._positions[node.output] for node in self._graph.consumers(x)), default=0)
            for x in (part, root)
        )
        return not self._graph.is_output(root) and part_end > root_end + _LEAST_SKIP

    def _is_known_in_time(self, parent: tuple[Value, View] | None, written: Value) -> bool:
        """Whether the sizes that give a place in `parent` are found before `written` is."""
        if parent is None or not self._bound_at:
            return True
        whole, view = parent
        offset, strides = self._storage.locate(whole)
        found = view.locate(whole.type, strides)
        assert found is not None
        symbols = (x for size in (offset, found[0], *found[1]) for x in symbols_of(size))
        return all(self._bound_at.get(x, -1) < self._positions[written] for x in symbols)

    def _chain(
        self, value: Value, strides: tuple[int, ...]
    ) -> dict[Value, tuple[Value, View]] | None:
        """The backward views that let the producer of `value` write with these strides."""
        chain: dict[Value, tuple[Value, View]] = {}
        while (node := value.producer) is not None and not self._is_assigned(value):
            if not (isinstance(node.op, View) and is_alias(node)):
                return chain if _same_innermost(value.type, strides) else None
            inverse = node.op.inverse(node.types[0])
            found = None if inverse is None else inverse.locate(value.type, strides)
            if inverse is None or found is None:
                return None
            chain[node.inputs[0]] = (value, inverse)
            value, strides = node.inputs[0], found[1]
            if _is_expanded(value):
                return chain
        return None


def _is_expanded(value: Value) -> bool:
    return value.producer is not None and isinstance(value.producer.op, Expand)


def _same_innermost(wanted: TensorType, strides: tuple[int, ...]) -> bool:
    """Whether these strides keep the axis that the layout pass put innermost, for vectors."""
    axes = [axis for axis in wanted.order if wanted.shape[axis] not in (0, 1)]
    return not axes or min(axes, key=lambda axis: abs(example(strides[axis]))) == axes[-1]


def _with_source(storage: Storage, node: Node) -> list[Node]:
    """Makes a view live in its input or, if no strides can express it, in a row-major copy."""
    assert isinstance(node.op, View)
    (source,), view, copies = node.inputs, node.op, []
    if view.locate(source.type, storage.locate(source)[1]) is None:
        reason = "a reshape needs its input in the model's own order"
        copies.append(copy_of(source, source.type.with_order(()), node.names, reason))
        source = copies[0].output
        node = replace(node, inputs=(source,))
    storage.parents[node.output] = (source, view)
    return [*copies, node]


def _with_dense_inputs(storage: Storage, node: Node) -> list[Node]:
    """The driver hands a body its inputs as a caller would: each dense and row-major."""
    copies: dict[Value, Node] = {}
    for x in node.inputs:
        dense = x.type.with_order(())
        axes = zip(x.shape, storage.locate(x)[1], dense.strides, strict=True)
        if x not in copies and any(n != 1 and not always_equal(a, b) for n, a, b in axes):
            copies[x] = copy_of(x, dense, node.names, "a loop or a branch takes it row-major")
    inputs = tuple(copies[x].output if x in copies else x for x in node.inputs)
    return [*copies.values(), replace(node, inputs=inputs)]


def copy_of(source: Value, type: TensorType, names: tuple[str, ...], reason: str) -> Node:
    result = Value(source.name, type)
    result.producer = Node(Map.copy(source.type), (source,), result, names, reason=reason)
    return result.producer
