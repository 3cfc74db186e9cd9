"""Puts a quantised mean or sum that was cut together again, since TFLite rounds it as a whole."""

from __future__ import annotations

from math import prod

from fissile.ir.graph import Graph, Node, Value
from fissile.ir.types import INT32
from fissile.ops.elementwise import Map
from fissile.ops.expression import Fn, argument
from fissile.ops.move import Concat
from fissile.ops.reduce import Reduce, Reduction
from fissile.ops.views import Slice
from fissile.ops.visitor import Rewriter, visit


def rejoin_sums(graph: Graph) -> Graph:
    if not graph.cuts or not any(_narrow(node.output) for node in graph.nodes):
        return graph
    return visit(graph, _rejoin)


def _narrow(x: Value) -> Value | None:
    """The quantised tensor that `x` is the plain int32 of."""
    if x.producer is None or (source := x.producer.inputs[0]).type.quantization is None:
        return None
    is_cast = source.dtype != INT32 and x.producer.op == Map(argument(0, source.dtype).cast(INT32))
    return source if is_cast else None


def _all_narrow(values: list[Value]) -> list[Value]:
    found = [source for x in values if (source := _narrow(x))]
    is_alike = len({(x.dtype, x.type.quantization) for x in found}) == 1
    return found if len(found) == len(values) and is_alike else []


def _rejoin(b: Rewriter, node: Node) -> Value | None:
    inputs = [b[x] for x in node.inputs]
    if isinstance(node.op, Slice | Concat) and (parts := _all_narrow(inputs)):
        return b.cast(b.apply(node.op, *parts), INT32)
    folds = [x.producer for x in inputs if x.producer is not None]
    if node.op != Map.binary(Fn.ADD, INT32) or len(folds) != 2 or folds[0].op != folds[1].op:
        return None
    op, parts = folds[0].op, _all_narrow([fold.inputs[0] for fold in folds])
    if not isinstance(op, Reduce) or op.kind is not Reduction.SUM or not parts:
        return None
    if not op.axes or inputs[0].shape != inputs[1].shape:
        return None
    unequal = [axis for axis in op.axes if parts[0].shape[axis] != parts[1].shape[axis]]
    if len(unequal) > 1:
        parts, unequal = [_in_one_axis(b, x, op.axes) for x in parts], []
    whole = b.cast(b.concat(parts, (unequal or op.axes)[0]), INT32)
    return b.apply(op, whole, name=node.output.name)


def _in_one_axis(b: Rewriter, x: Value, axes: tuple[int, ...]) -> Value:
    """The elements along `axes`, all along the first of them."""
    order = [*range(axes[0]), *axes, *(a for a in range(axes[0], x.rank) if a not in axes)]
    shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    shape[axes[0]] = prod(x.shape[axis] for axis in axes)
    return b.reshape(b.transpose(x, order), shape)
