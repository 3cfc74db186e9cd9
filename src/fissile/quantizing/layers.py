"""Layers: the runs of float nodes that integer kernels compute from int8 to int8."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto
from math import prod

from fissile.ir.graph import Graph, Node, Value, names_of
from fissile.ir.op import Op
from fissile.ir.types import FLOAT32, Array
from fissile.ops.conv import Convolution
from fissile.ops.elementwise import Map
from fissile.ops.expression import Fn, argument
from fissile.ops.formulas import leaky
from fissile.ops.matmul import MatMul
from fissile.ops.move import Concat
from fissile.ops.pool import AveragePool
from fissile.ops.reduce import Reduce, Reduction
from fissile.ops.resize import Resize
from fissile.ops.softmax import Softmax
from fissile.passes.integer.fold import clip_bounds, selects_elements
from fissile.quantizing.maps import ARITHMETIC, is_float_map

PRELU = Map(leaky(argument(0, FLOAT32), argument(1, FLOAT32)))


class Kind(Enum):
    WEIGHTED = auto()
    """A product by constant weights, which get a scale for each output channel."""
    PRODUCT = auto()
    """Any other matrix product."""
    ARITHMETIC = auto()
    FUNCTION = auto()
    """An elementwise function of one tensor."""
    SELECTION = auto()
    """An op that only picks elements, and so keeps their scale."""
    BLEND = auto()
    """A sum, a mean, an average pool or an interpolation."""
    SOFTMAX = auto()


@dataclass(frozen=True, eq=False)
class Layer:
    """One node, with the bias and the clip that follow it."""

    kind: Kind
    nodes: tuple[Node, ...]
    sources: tuple[Value, ...]
    """The first node's leading inputs: those that have one scale each."""
    bias: Array | None = None
    bounds: tuple[float, float] | None = None

    @property
    def op(self) -> Op:
        return self.nodes[0].op

    @property
    def output(self) -> Value:
        return self.nodes[-1].output

    @property
    def names(self) -> tuple[str, ...]:
        return names_of(self.nodes)

    @property
    def channel_axes(self) -> tuple[int, int]:
        """Where a product's output channels lie, in its weights and in its result."""
        last = self.output.rank - 1
        return (last, last) if isinstance(self.op, MatMul) else (0, 1)


def find_layers(graph: Graph) -> list[Layer]:
    """The layers of a graph that `regroup_maps` made, in the order in which they end."""
    by_end: dict[Node, Layer] = {}
    taken: set[Node] = set()
    for node in graph.nodes:
        if node in taken or (kind := _kind(node)) is None:
            continue
        has_many = kind in (Kind.PRODUCT, Kind.ARITHMETIC) or isinstance(node.op, Concat)
        layer = Layer(kind, (node,), node.inputs if has_many else node.inputs[:1])
        if kind is Kind.WEIGHTED:
            layer = _with_bias(graph, layer)
        if kind in (Kind.WEIGHTED, Kind.PRODUCT, Kind.ARITHMETIC):
            layer = _with_clip(graph, layer)
        taken.update(layer.nodes)
        by_end[layer.nodes[-1]] = layer
    return [by_end[node] for node in graph.nodes if node in by_end]


def _kind(node: Node) -> Kind | None:
    op = node.op
    if not node.inputs or not node.output.dtype == node.inputs[0].dtype == FLOAT32:
        return None
    if isinstance(op, Convolution):
        return None if node.inputs[1].constant is None else Kind.WEIGHTED
    if isinstance(op, MatMul):
        is_matrix = node.inputs[1].constant is not None and prod(node.inputs[1].shape[:-2]) == 1
        return Kind.WEIGHTED if is_matrix else Kind.PRODUCT
    if op == PRELU or any(op == Map.binary(fn, FLOAT32) for fn in ARITHMETIC):
        return Kind.ARITHMETIC
    if is_float_map(node) and len(node.inputs) == 1:
        return Kind.FUNCTION
    if selects_elements(op):
        return Kind.SELECTION
    if isinstance(op, AveragePool | Resize):
        return Kind.BLEND
    if isinstance(op, Reduce) and op.kind in (Reduction.MEAN, Reduction.SUM):
        return Kind.BLEND
    return Kind.SOFTMAX if isinstance(op, Softmax) and not op.log and len(op.axes) == 1 else None


def _with_bias(graph: Graph, layer: Layer) -> Layer:
    sums, axis = layer.output, layer.channel_axes[1]
    node = graph.sole_consumer(sums)
    if node is None or node.op != Map.binary(Fn.ADD, FLOAT32):
        return layer
    bias = node.inputs[node.inputs[0] is sums]
    if (
        bias.constant is None
        or bias.type.size != bias.shape[axis]
        or bias.shape[axis] > sums.shape[axis]
    ):
        return layer
    values = bias.array.ravel().repeat(sums.shape[axis] // bias.type.size)
    return replace(layer, nodes=(*layer.nodes, node), bias=values)


def _with_clip(graph: Graph, layer: Layer) -> Layer:
    node = graph.sole_consumer(layer.output)
    if node is None or not isinstance(node.op, Map) or (bounds := clip_bounds(node.op)) is None:
        return layer
    return replace(layer, nodes=(*layer.nodes, node), bounds=bounds)
