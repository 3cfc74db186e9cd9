"""Ops that read or write at indices. All become one gather or scatter on flattened axes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import prod

import numpy as np

from fissile.formats.onnx.geometry import geometry
from fissile.formats.onnx.registry import rule
from fissile.formats.onnx.tracer import Tracer
from fissile.formats.recipes import with_axis, with_block
from fissile.ir.graph import Value
from fissile.ir.op import require
from fissile.ir.size import as_size
from fissile.ir.types import FLOAT64, INT64, Array, Shape, TensorType, dense_strides
from fissile.ops.builder import resolve_axis
from fissile.ops.expression import Expr, Fn, call, select
from fissile.ops.formulas import floor_remainder
from fissile.ops.scatter import Scatter

_REDUCTIONS = {"none": None, "add": Fn.ADD, "mul": Fn.MUL, "max": Fn.MAX, "min": Fn.MIN}


def _checked(b: Tracer, indices: Value, extent: int) -> Value:
    """Indices from 0 up. Looking them up in 0, 1, 2, ... also refuses those out of range."""
    return b.gather(b.positions((extent,), 0), indices)


def _flat(b: Tracer, shape: Shape, coordinates: Sequence[Value], result: Shape) -> Value:
    """The row-major offsets, in `shape`, of coordinates that broadcast to `result`."""
    strides = dense_strides(shape, tuple(range(len(shape))))

    def body(*parts: Expr) -> Expr:
        terms = (at if n == 1 else at * n for at, n in zip(parts, strides, strict=True))
        return reduce(Expr.__add__, terms)

    return b.expand(b.map(body, *coordinates) if shape else b.constant(0, INT64), result)


def _element_offsets(b: Tracer, x: Value, indices: Value, axis: int) -> Value:
    along = resolve_axis(axis, x.rank)
    pairs = enumerate(zip(indices.shape, x.shape, strict=False))
    fits = indices.rank == x.rank and all(a == along or n <= most for a, (n, most) in pairs)
    require(fits, f"the indices {indices.type} do not suit {x.type}")
    coordinates = [
        _checked(b, indices, x.shape[a]) if a == along else b.positions(indices.shape, a)
        for a in range(x.rank)
    ]
    return _flat(b, x.shape, coordinates, indices.shape)


def _tuple_offsets(b: Tracer, x: Value, indices: Value, batch: int = 0) -> tuple[Value, Value]:
    """`x` with the axes that tuples of indices address merged, and the offsets in that axis."""
    outer, depth = indices.shape[:-1], batch + indices.shape[-1]
    fits = 0 <= batch <= len(outer) and depth <= x.rank and outer[:batch] == x.shape[:batch]
    require(fits, f"the indices {indices.type} do not suit {x.type}")
    coordinates = [
        b.positions(outer, a)
        if a < batch
        else _checked(b, b.gather(indices, a - batch, -1), extent)
        for a, extent in enumerate(x.shape[:depth])
    ]
    rows = b.reshape(x, (prod(x.shape[:depth]), *x.shape[depth:]))
    return rows, _flat(b, x.shape[:depth], coordinates, outer)


@rule("Gather")
def gather(b: Tracer, x: Value, indices: Value, *, axis: int = 0) -> Value:
    require(indices.dtype.kind in "iu", "indices must be integers")
    return b.gather(x, indices, axis)


@rule("GatherElements")
def gather_elements(b: Tracer, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.gather(b.reshape(x, (x.type.size,)), _element_offsets(b, x, indices, axis))


@rule("GatherND")
def gather_nd(b: Tracer, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return b.gather(*_tuple_offsets(b, x, indices, batch_dims))


@rule("Scatter")
@rule("ScatterElements")
def scatter_elements(
    b: Tracer, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    rows, offsets = b.reshape(x, (x.type.size,)), _element_offsets(b, x, indices, axis)
    return b.reshape(_scattered(b, rows, offsets, updates, reduction), x.shape)


@rule("ScatterND")
def scatter_nd(
    b: Tracer, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    rows, offsets = _tuple_offsets(b, x, indices)
    _check_updates(rows, offsets, updates)
    if reduction == "none" and offsets.constant is not None:
        box = _as_box(offsets.array.ravel(), x.shape[: indices.shape[-1]])
        if box is not None:
            block = b.reshape(updates, (*map(len, box), *rows.shape[1:]))
            return with_block(b, x, block, [part.start for part in box])
    return b.reshape(_scattered(b, rows, offsets, updates, reduction), x.shape)


def _as_box(offsets: Array, shape: Shape) -> list[range] | None:
    """The ranges of an assignment to slices, which is what exporters write as a scatter."""
    if not offsets.size or not shape:
        return None
    coordinates = np.unravel_index(offsets, shape)
    box = [range(int(at.min()), int(at.max()) + 1) for at in coordinates]
    return box if prod(map(len, box)) == offsets.size and (np.diff(offsets) > 0).all() else None


def _check_updates(rows: Value, offsets: Value, updates: Value) -> None:
    wanted = TensorType((*offsets.shape, *rows.shape[1:]), rows.dtype)
    fits = (updates.shape, updates.dtype) == (wanted.shape, wanted.dtype)
    require(fits, f"its updates must be {wanted}, not {updates.type}")


def _scattered(b: Tracer, rows: Value, offsets: Value, updates: Value, reduction: str) -> Value:
    _check_updates(rows, offsets, updates)
    count = offsets.type.size
    offsets, updates = b.reshape(offsets, (count,)), b.reshape(updates, (count, *rows.shape[1:]))
    if reduction == "mean":
        return _scattered_mean(b, rows, offsets, updates)
    require(reduction in _REDUCTIONS, f"{reduction!r} is not a reduction")
    return b.apply(Scatter(_REDUCTIONS[reduction]), rows, offsets, updates)


def _scattered_mean(b: Tracer, rows: Value, offsets: Value, updates: Value) -> Value:
    wide = FLOAT64 if rows.dtype.kind == "f" else INT64

    def add(*operands: Value) -> Value:
        return b.apply(
            Scatter(Fn.ADD), b.cast(operands[0], wide), offsets, b.cast(operands[1], wide)
        )

    def body(total: Expr, count: Expr) -> Expr:
        exact = total if wide == FLOAT64 else total - floor_remainder(total, count)
        return (exact / count).cast(rows.dtype)

    counts = add(b.full(rows.shape, 1, wide), b.full(updates.shape, 1, wide))
    return b.map(body, add(rows, updates), counts)


@rule("TensorScatter")
def tensor_scatter(
    b: Tracer,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    require(mode in ("linear", "circular"), f"{mode!r} is not a mode")
    along = resolve_axis(axis, cache.rank)
    indices = b.positions(update.shape, along)
    if starts is not None:
        indices = b.add(indices, b.reshape(starts, (-1, *[1] * (cache.rank - 1))))
    if mode == "circular":
        indices = b.map(floor_remainder, indices, cache.shape[along])
    return scatter_elements(b, cache, b.expand(indices, update.shape), update, axis=along)


@rule("ReverseSequence")
def reverse_sequence(
    b: Tracer, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    require({batch_axis, time_axis} == {0, 1}, "the batch and time axes must be 0 and 1")
    counts = b.reshape(lengths, (-1, 1) if batch_axis == 0 else (1, -1))
    times = b.map(
        lambda t, n: select(t < n, n - 1 - t, t), b.positions(x.shape[:2], time_axis), counts
    )
    coordinates = [b.positions(x.shape[:2], batch_axis)]
    coordinates.insert(time_axis, _checked(b, times, x.shape[time_axis]))
    rows = b.reshape(x, (prod(x.shape[:2]), *x.shape[2:]))
    return b.gather(rows, _flat(b, x.shape[:2], coordinates, x.shape[:2]))


@rule("OneHot")
def one_hot(b: Tracer, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count, along = as_size(b.number(depth)), resolve_axis(axis, indices.rank + 1)
    require(count > 0 and values.shape == (2,), "it needs a positive depth and two values")
    before, after = indices.shape[:along], indices.shape[along:]

    def body(index: Expr, at: Expr, off: Expr, on: Expr) -> Expr:
        return select(call(Fn.EQUAL, select(index < 0, index + count, index), at), on, off)

    column = with_axis(b, b.cast(indices, INT64), along)
    classes = b.positions((*before, count, *after), along)
    return b.typed(b.map(body, column, classes, *b.split(values, (1, 1), 0)), b.model_type(values))


@rule("MaxUnpool")
def max_unpool(
    b: Tracer,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Shape,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    window = geometry(x.shape[2:], kernel_shape, pads=pads, strides=strides)
    axes = zip(x.shape[2:], kernel_shape, window.strides, window.pads, strict=True)
    inferred = (*x.shape[:2], *((n - 1) * stride + k - sum(pad) for n, k, stride, pad in axes))
    shape = b.integers(output_shape or inferred)
    return b.reshape(_scattered(b, b.full((prod(shape),), 0, x.dtype), indices, x, "none"), shape)
