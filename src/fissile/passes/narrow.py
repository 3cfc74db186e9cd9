"""Lets products and lookups read narrow weights as they are stored, so that none are expanded."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import NamedTuple

from fissile.ir.constant import Derivation
from fissile.ir.graph import Graph, Node, Value
from fissile.ir.op import View
from fissile.ir.size import typical
from fissile.ir.types import FLOAT32
from fissile.ops.matmul import MatMul
from fissile.ops.move import Gather
from fissile.ops.narrow import Decode, NarrowGather, NarrowMatMul
from fissile.ops.views import Transpose
from fissile.passes.editor import Editor, edit


class _Place(NamedTuple):
    """Where a constant's elements lie in the row-major result of a `Decode`."""

    decoding: Derivation
    offset: int
    strides: tuple[int, ...]


def keep_narrow(graph: Graph) -> Graph:
    return edit(graph, _narrowed)


def _narrowed(editor: Editor, node: Node) -> Value | None:
    if node.op == MatMul():
        return _product(editor, node)
    if node.op == Gather(0) and node.inputs[0].rank == 2:
        return _lookup(editor, node)
    return None


def _product(b: Editor, node: Node) -> Value | None:
    left, right = b.operands(node)
    if found := _stored_rows(b, right, -1, -2):
        return b.replace_node(node, NarrowMatMul(found[0]), (left, *found[1]))
    is_larger = typical(left.type.size) > typical(right.type.size + node.output.type.size)
    if is_larger and (found := _stored_rows(b, left, -2, -1)):
        swap = (*range(right.rank - 2), right.rank - 1, right.rank - 2)
        product = b.apply(NarrowMatMul(found[0]), b.transpose(right, swap), *found[1])
        return b.replace_node(node, Transpose(swap), [product])
    return None


def _lookup(b: Editor, node: Node) -> Value | None:
    table, indices = b.operands(node)
    if found := _stored_rows(b, table, 0, 1):
        return b.replace_node(node, NarrowGather(found[0]), (indices, *found[1]))
    if (found := _stored_rows(b, table, 1, 0)) is None:
        return None
    (op, (data, *numbers)), (rows, depth) = found, table.shape
    if op.is_float or op.blocks > 1 or op.per_element(data.dtype) > 1:
        return None
    # Each column has its own scale, which is applied to the integers that are looked up.
    plain = NarrowGather(replace(op, depth=depth, block=depth, zero=op.zero * (len(numbers) == 1)))
    ones = b.expand(b.constant([[1]], FLOAT32), (rows, 1))
    steps = b.apply(plain, indices, b.transpose(data, (1, 0)), ones)
    scales, *zeros = (b.reshape(b.cast(x, FLOAT32), (depth,)) for x in numbers)
    return b.mul(b.sub(steps, zeros[0]) if zeros else steps, scales)


def _place(source: Derivation) -> _Place | None:
    if not isinstance(source.op, View):
        return _Place(source, 0, source.op.infer(*source.types).strides)
    assert source.inputs[0].source is not None
    outer = _place(source.inputs[0].source)
    located = outer and source.op.locate(source.types[0], outer.strides)
    return outer and located and _Place(outer.decoding, outer.offset + located[0], located[1])


def _stored_rows(
    b: Editor, weights: Value, across: int, along: int
) -> tuple[Decode, list[Value]] | None:
    """The `Decode` and inputs that give a row for each index of axis `across`, if there are any."""
    source = weights.constant and weights.constant.source
    if not source or weights.dtype != FLOAT32 or (place := _place(source)) is None:
        return None
    if prod(weights.shape[:-2]) != 1:
        return None
    op, constants, types = place.decoding
    assert isinstance(op, Decode)
    data, *numbers = map(b.add_constant, constants, types)
    width = op.infer(*types).shape[-1]
    if op.is_float:
        data = b.reshape(data, (-1, width))
    rows, depth = weights.shape[across], weights.shape[along]
    strides = place.strides[across], place.strides[along]
    row, column = divmod(place.offset, width)
    if strides == (width, 1) and depth == width and column == 0:
        stored = [x if x.type.size == 1 else b.part(x, 0, row, rows) for x in (data, *numbers)]
    elif strides == (1, width) and column + rows <= width and _is_uniform(op, data, numbers):
        box = b.part(b.part(data, 0, row, depth), 1, column, rows)
        stored = [b.transpose(box, (1, 0)), *numbers]
        op = op if op.is_float else replace(op, depth=depth, block=depth)
    else:
        return None
    return op, [stored[0], *(b.expand(x, (rows, op.blocks)) for x in stored[1:])]


def _is_uniform(op: Decode, data: Value, numbers: list[Value]) -> bool:
    """Whether every element is decoded alone and alike, so that the data may be transposed."""
    return op.per_element(data.dtype) == 1 and all(x.type.size == 1 for x in numbers)
