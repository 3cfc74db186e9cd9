"""Copies a graph with other extents along the axes that tiles divide, which may be symbolic."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fissile.ir.access import Interval, whole
from fissile.ir.graph import Graph, Value
from fissile.ir.op import Op
from fissile.ir.size import Scope, always_equal, example, is_symbolic
from fissile.ir.types import Shape
from fissile.ops.integer.resize import IntegerBilinear
from fissile.ops.resize import Resize, Sampling
from fissile.ops.views import Expand, Reshape, Slice
from fissile.ops.visitor import Rewriter
from fissile.tiles.axes import follow


def with_extents(
    graph: Graph, extents: Mapping[tuple[Value, int], int], fed: Shape | None = None
) -> Graph:
    """The graph in which these axes of its tensors have these extents.

    `fed` is the first input's shape in plain symbols, where its extents are expressions of them.
    """

    def shape_of(x: Value) -> Shape:
        return tuple(extents.get((x, axis), size) for axis, size in enumerate(x.shape))

    b = Rewriter(replace(graph, inputs=()))
    for x in graph.inputs:
        shape = shape_of(x)
        given = fed if fed and x is graph.inputs[0] else shape
        b[x] = b.add_input(x.name, x.type.with_shape(given))
        if not always_equal(given, shape):
            b[x] = b.apply(Slice.of(whole(shape)), b[x])
    for node in graph.nodes:
        op = _sized(node.op, b[node.inputs[0]].shape if node.inputs else (), shape_of(node.output))
        b[node.output] = b.copy(replace(node, op=op))
    return b.finish({name: b[x] for name, x in graph.outputs.items()})


def with_symbolic_extents(tile: Graph, typical: Mapping[int, int]) -> Graph:
    """A tile's own graph, made so that tiles of all shapes get the same kernels.

    `typical` has, for each axis of the input that is cut, the size to tune the kernels for. The
    plan runs only at the tile's sizes, so an expression needs the right value only there.
    """
    scope, extents = Scope(), {}
    for axis, usual in typical.items():
        if (size := tile.inputs[0].shape[axis]) < 2:
            continue
        symbol = scope.symbol(f"extent{axis}", size, low=2)
        symbol.high = max(size, 4 * usual)
        scope.tune_for({symbol: usual})
        for (x, along), scale in follow(tile, axis).scales.items():
            if x.shape[along] > 1:
                growth = symbol.size * scale.numerator // scale.denominator
                extents[x, along] = x.shape[along] + growth - example(growth)
    return with_extents(tile, extents)


def _sized(op: Op, source: Shape, shape: Shape) -> Op:
    """The op for an input and an output of these shapes. Most ops need neither."""
    if isinstance(op, Slice):
        return replace(op, sizes=shape)
    if isinstance(op, Reshape | Expand):
        return replace(op, shape=shape)
    if isinstance(op, Resize | IntegerBilinear):
        return replace(op, axes=tuple(map(_sampling, op.axes, source, shape)))
    return op


def _sampling(sampling: Sampling | None, inputs: int, outputs: int) -> Sampling | None:
    if sampling is None:
        return None
    if sampling.part is None:
        return replace(sampling, source=inputs, target=outputs)
    if not is_symbolic(outputs):
        return sampling
    start, stop = sampling.part
    origin = int(replace(sampling, part=None).taps[0][start:stop].min())
    return replace(sampling, part=Interval(start, start + outputs), origin=origin)
