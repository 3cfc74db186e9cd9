"""Gives every tensor its order in memory, and adds the copies that are left between orders."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fissile.ir.graph import Graph, Node, Value
from fissile.ir.types import Order, channels_last, same_layout
from fissile.ops.elementwise import Map, core_of
from fissile.ops.views import Transpose
from fissile.passes.demand import ANY, Demand, Demands, Want
from fissile.passes.editor import Editor
from fissile.passes.links import Layout, Link, Recut, Wanted, arranged, layout_of
from fissile.passes.orders import Tensor, choose_layouts

LONGEST_SEARCH = 64
"""How many nodes are asked for the cause of a copy."""


@dataclass(frozen=True)
class LayoutCopy:
    """A tensor that is moved into another order, and why."""

    tensor: str
    bytes: int
    reason: str


def assign_layouts(graph: Graph, demands: Demands, io_order: Order | None = None) -> Graph:
    """The graph with the orders that move the fewest bytes, given what its kernels want.

    Inputs and outputs are row-major, apart from those of `io_order`'s rank, which get that order.
    """
    states = {x for x in graph.inputs if x.name in graph.states}
    states |= {graph.outputs[name] for name in graph.states.values()}
    boundary = {
        x: io_order
        if io_order and len(io_order) == x.rank and x not in states
        else tuple(range(x.rank))
        for x in (*graph.inputs, *graph.outputs.values())
    }
    wanted = {node: demands(node) for node in graph.nodes}
    tensors = choose_layouts(graph, wanted, boundary)
    return _Assignment(graph, wanted, boundary, tensors).result()


def layout_copies(graph: Graph) -> list[LayoutCopy]:
    """The copies that `assign_layouts` left, in the order in which they run."""
    return [
        LayoutCopy(x.name, x.type.nbytes, node.reason)
        for node in graph.nodes
        if isinstance(node.op, Map) and node.op.is_copy and len(node.inputs) == 1
        if not same_layout(
            node.output.shape, (x := node.inputs[0]).type.order, node.output.type.order
        )
        if node.reason
    ]


class _Assignment:
    """Rebuilds a graph with the layouts that were chosen for it."""

    def __init__(
        self,
        graph: Graph,
        demands: Mapping[Node, Demand | None],
        boundary: Mapping[Value, Order],
        tensors: Mapping[Value, Tensor],
    ) -> None:
        self._graph, self._demands = graph, demands
        self._boundary, self._tensors = boundary, tensors
        self._editor = Editor(graph)
        self._copies: dict[Value, dict[Layout, Value]] = {}
        self._flattened: dict[Value, tuple[tuple[int, ...], Order]] = {}
        """For a flatten in memory order: the sizes of the axes that it merges, and their order."""

    def result(self) -> Graph:
        graph, editor = self._graph, self._editor
        for x in graph.inputs:
            if x.type.order != self._boundary[x]:
                editor.retype_input(x, x.type.with_order(self._boundary[x]))
        editor.walk(self._node)
        outputs = {name: self._output(name, x) for name, x in graph.outputs.items()}
        return editor.finish(outputs, graph.states, graph.cuts)

    def _node(self, editor: Editor, node: Node) -> Value | None:
        tensor, demand = self._tensors[node.output], self._demands[node]
        layout, inputs = tensor.state[0], list(editor.operands(node))
        wants = demand.inputs if demand else (None,) * len(inputs)
        for at, (source, link) in tensor.sources.items():
            inputs[at] = self._read(source, link, layout, node, wants[at])
            if isinstance(link, Recut) and link.loose:
                inputs[at] = self._in_memory_order(inputs[at], link, node.output)
        order = _order(node.output, layout, self._favourites(node, inputs))
        if node.inputs[0] in self._flattened:
            inputs[1] = self._permuted(inputs[1], *self._flattened[node.inputs[0]])
        for at, (x, want) in enumerate(zip(inputs, wants, strict=True)):
            if x.constant is None:
                continue
            if want is None and x.rank == len(order):
                inputs[at] = editor.retyped(x, x.type.with_order(order))
            elif want is not None and want.order and want.penalty:
                inputs[at] = editor.retyped(x, x.type.with_order(want.order))
        if order == node.output.type.order and tuple(inputs) == node.inputs:
            return None
        return editor.succeed(node, node.op, inputs, node.output.type.with_order(order))

    def _favourites(self, node: Node, inputs: list[Value]) -> Iterator[Order]:
        """Orders that say where the result's axes of size 1 should lie, the best first."""
        demand, rank = self._demands[node], node.output.rank
        if node.output in self._boundary:
            yield self._boundary[node.output]
        if demand is not None and demand.output != ANY:
            yield demand.output.order or tuple(range(rank))
        if isinstance(node.op, Transpose):
            yield tuple(node.op.perm.index(axis) for axis in inputs[0].type.order)
        for x in sorted(inputs, key=lambda x: x.shape.count(1)):
            if x.rank == rank and x.constant is None:
                yield x.type.order

    def _read(
        self, source: Tensor, link: Link, result: Layout, reader: Node, want: Want | None
    ) -> Value:
        """The tensor, or a copy of it, in a layout that suits one reader."""
        x, made = self._editor[source.value], source.state[0]
        if link.accepts(made, result):
            return x
        copies = self._copies.get(source.value, {})
        layout = next((k for k in (*copies, *source.state) if link.accepts(k, result)), None)
        if layout is None and link.penalty < 1:
            return x
        layout = layout or link.backward(result)
        assert layout is not None
        order = _order(x, layout, iter([want.order] if want and want.order else []))
        cause = self._cause(self._tensors[reader.output], link)
        reason = f"{_described(x, made)} to {_described(x, layout)}, because {cause}"
        return self._copy(source.value, order, reason, reader)

    def _output(self, name: str, old: Value) -> Value:
        x, order = self._editor[old], self._boundary[old]
        if x.constant is not None:
            return self._editor.retyped(x, x.type.with_order(order))
        if self._tensors[old].state[0] == layout_of(x.shape, order):
            return x
        assert old.producer is not None
        made, given = (_described(x, k) for k in (x.type.order, order))
        return self._copy(old, order, f"{made} to {given}, for the output {name!r}", old.producer)

    def _cause(self, reader: Tensor, link: Link) -> str:
        """Names the nearest node, from a copy's reader on, that cannot take just any order."""
        pending: deque[tuple[Tensor, Tensor | None, Link]] = deque([(reader, reader, link)])
        for _ in range(LONGEST_SEARCH):
            if not pending:
                break
            source, tensor, link = pending.popleft()
            if tensor is None:
                names = (name for name, x in self._graph.outputs.items() if x is source.value)
                return f"it becomes the output {next(names)!r}"
            if isinstance(link, Recut) and link.merges:
                return f"{_named(tensor)} merges axes that must lie together"
            if isinstance(link, Wanted):
                if link.penalty:
                    return f"{_named(tensor)} reads it so"
            elif tensor.made.penalty:
                return f"{_named(tensor)} writes its result so"
            else:
                pending += ((tensor, *read) for read in tensor.readers[:LONGEST_SEARCH])
        return f"{_named(reader)} takes all its operands in one order"

    def _copy(self, old: Value, order: Order, reason: str, owner: Node) -> Value:
        editor, copies = self._editor, self._copies.setdefault(old, {})
        x, layout = editor[old], layout_of(old.shape, order)
        if layout not in copies:
            if old in self._boundary and layout == layout_of(old.shape, self._boundary[old]):
                order = self._boundary[old]
            with editor.named(*owner.names, device=owner.device):
                copies[layout] = editor.apply(
                    Map.copy(x.type), x, name=x.name, order=order, reason=reason
                )
        return copies[layout]

    def _in_memory_order(self, x: Value, link: Recut, flat: Value) -> Value:
        """Relabels the axes that a flatten merges, so that it takes them as they lie."""
        logical, stored = link.sources[-1], link.last_run(x.type.order)
        if stored == logical:
            return x
        sizes = tuple(x.shape[axis] for axis in logical)
        self._flattened[flat] = sizes, tuple(logical.index(axis) for axis in stored)
        perm = arranged(range(x.rank), stored)
        order = tuple(perm.index(axis) for axis in x.type.order)
        return self._editor.apply(Transpose(perm), x, order=order)

    def _permuted(self, weights: Value, sizes: tuple[int, ...], order: Order) -> Value:
        editor = self._editor
        rows = editor.reshape(weights, (-1, *sizes, weights.shape[-1]))
        moved = editor.transpose(rows, (0, *(axis + 1 for axis in order), len(sizes) + 1))
        return editor.retyped(editor.reshape(moved, weights.shape), weights.type)


def _order(x: Value, layout: Layout, favourites: Iterator[Order]) -> Order:
    """A whole order for a layout: the first of the favourites that has it, or else a usual one."""
    for order in favourites:
        if layout_of(x.shape, order) == layout:
            return order
    row_major = tuple(range(x.rank))
    if layout != layout_of(x.shape) and layout == layout_of(x.shape, channels_last(x.rank)):
        return channels_last(x.rank)
    return arranged(row_major, layout)


def _named(tensor: Tensor) -> str:
    node = tensor.value.producer
    assert node is not None
    return f"{core_of(node.op).name} {node.name!r}"


def _described(x: Value, order: Order) -> str:
    layout = layout_of(x.shape, order)
    if layout == layout_of(x.shape):
        return "row-major"
    if layout == layout_of(x.shape, channels_last(x.rank)):
        return "channels-last"
    return f"order {_order(x, layout, iter(()))}"
