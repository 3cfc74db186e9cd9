"""Ops that read an image at computed positions, as gathers and weighted sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from math import prod
from typing import TypeAlias

from fissile.errors import UnsupportedError
from fissile.formats.onnx.geometry import geometry
from fissile.formats.onnx.registry import MICROSOFT, rule
from fissile.formats.onnx.tracer import Tracer
from fissile.ir.graph import Value
from fissile.ir.op import require
from fissile.ir.types import INT32
from fissile.ops.expression import Expr, Fn, call, literal, select

Taps: TypeAlias = list[tuple[Value, Value]]
"""Along one axis: indices that are inside it, each with its weight."""

_CUBIC = -0.75
_MOST_SAMPLES = 64
_POINTS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}


def taps_at(
    b: Tracer, at: Value, extent: int, points: int = 2, fold: Callable[[Expr], Expr] | None = None
) -> Taps:
    """The 1, 2 or 4 neighbours of each position. Those outside are moved by `fold`, or count 0."""

    def neighbour(offset: int, v: Expr) -> Expr:
        return call(Fn.ROUND, v) if points == 1 else call(Fn.FLOOR, v) + offset

    def index(offset: int, v: Expr) -> Expr:
        moved = fold(neighbour(offset, v)) if fold else neighbour(offset, v)
        return moved.cast(INT32).clip(0, extent - 1)

    def weight(offset: int, v: Expr) -> Expr:
        near = neighbour(offset, v)
        d = call(Fn.ABS, v - near)
        if points < 4:
            share = 1 - d if points == 2 else literal(1, v.dtype)
        elif offset in (0, 1):
            share = (d * (_CUBIC + 2) - (_CUBIC + 3)) * d * d + 1
        else:
            share = (((d - 5) * d + 8) * d - 4) * _CUBIC
        return share if fold else select(call(Fn.AND, near >= 0, near < extent), share, 0)

    offsets = range(-(points // 4), points - points // 4)
    return [(b.map(partial(index, o), at), b.map(partial(weight, o), at)) for o in offsets]


def _corners(b: Tracer, x: Value, image: Value, axes: Sequence[Taps]) -> list[Value]:
    """For each mix of taps, the weighted pixels of [N, C, *spatial] as [*positions, C]."""
    pixels = b.reshape(b.move_axis(x, 1, -1), (x.shape[0] * prod(x.shape[2:]), x.shape[1]))

    def offset(total: Expr, *indices: Expr) -> Expr:
        total = total.cast(INT32)  # The pixels are one axis, and no axis is longer than that holds.
        for index, extent in zip(indices, x.shape[2:], strict=True):
            total = total * extent + index
        return total

    terms = []
    for taps in product(*axes):
        indices, weights = zip(*taps, strict=True)
        share = reduce(b.mul, weights)
        seen = b.gather(pixels, b.map(offset, image, *indices))
        terms.append(b.mul(seen, b.reshape(share, (*share.shape, 1))))
    return terms


@rule("GridSample")
@rule("GridSample", domain=MICROSOFT)
def grid_sample(
    b: Tracer,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    require(mode in _POINTS, f"{mode!r} is not a way to sample")
    require(padding_mode in ("zeros", "border", "reflection"), f"{padding_mode!r} is no padding")
    fits = grid.rank == x.rank and (grid.shape[0], grid.shape[-1]) == (x.shape[0], x.rank - 2)
    require(fits, f"the grid {grid.type} does not suit {x.type}")

    def taps(axis: int) -> Taps:
        extent = x.shape[axis]
        low, span = (0.0, extent - 1) if align_corners else (-0.5, extent)

        def fold(v: Expr) -> Expr:
            if padding_mode == "reflection" and span:
                phase = call(Fn.REMAINDER, call(Fn.ABS, v - low), 2 * span)
                v = call(Fn.MIN, phase, 2 * span - phase) + low
            return v.clip(0, extent - 1)

        def position(v: Expr) -> Expr:
            at = (v + 1) * span / 2 + low
            # A cubic's neighbours are folded one by one, from the position as it is.
            return at if padding_mode == "zeros" or _POINTS[mode] == 4 else fold(at)

        at = b.map(position, b.gather(grid, x.rank - 1 - axis, -1))
        return taps_at(b, at, extent, _POINTS[mode], None if padding_mode == "zeros" else fold)

    axes = [taps(axis) for axis in range(2, x.rank)]
    terms = _corners(b, b.cast(x, grid.dtype), b.positions(grid.shape[:-1], 0), axes)
    return b.cast(b.move_axis(reduce(b.add, terms), -1, 1), x.dtype)


@rule("DeformConv")
def deform_conv(
    b: Tracer,
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    (count, channels, *extents), kernel, outputs = x.shape, w.shape[2:], offsets.shape[2:]
    require(not kernel_shape or tuple(kernel_shape) == kernel, "kernel_shape differs from w's")
    window = geometry(x.shape[2:], kernel, pads=pads, strides=strides, dilations=dilations)
    # Each group of offsets samples an image of its own, at [images, *kernel, *outputs] positions.
    shape = (count * offset_group, *kernel, *outputs)
    images = b.reshape(x, (shape[0], channels // offset_group, *extents))
    shifts = b.reshape(offsets, (shape[0], prod(kernel), len(kernel), *outputs))
    axes = []
    for axis, (stride, dilation, (before, _)) in enumerate(zip(*window, strict=True)):
        tap, output = (b.positions(shape, 1 + axis + skip, x.dtype) for skip in (0, len(kernel)))
        regular = b.add(b.mul(tap, dilation), b.sub(b.mul(output, stride), before))
        at = b.add(b.reshape(b.gather(shifts, axis, 2), shape), regular)
        axes.append(taps_at(b, at, extents[axis]))
    samples = reduce(b.add, _corners(b, images, b.positions(shape, 0), axes))
    if mask is not None:
        samples = b.mul(samples, b.reshape(mask, (*shape, 1)))
    columns = b.reshape(b.move_axis(samples, -1, 1), (count, channels * prod(kernel), *outputs))
    return b.conv(columns, b.reshape(w, (w.shape[0], -1, *[1] * len(kernel))), bias, groups=group)


@rule("RoiAlign")
def roi_align(
    b: Tracer,
    x: Value,
    rois: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    how = coordinate_transformation_mode or ("half_pixel" if b.opset >= 16 else "output_half_pixel")
    valid = mode in ("avg", "max") and how in ("half_pixel", "output_half_pixel")
    require(valid, f"{mode!r} and {how!r} are not its modes")
    require(x.rank == 4 and rois.shape == (*images.shape, 4), "it needs images and a list of boxes")
    shape = rois.shape[0], output_height, output_width
    corners = b.sub(b.mul(rois, spatial_scale), 0.5 if how == "half_pixel" else 0)
    left, top, right, bottom = b.split(b.reshape(corners, (shape[0], 1, 4)), (1,) * 4, 2)

    def samples(axis: int, start: Value, stop: Value) -> list[tuple[Taps, Value]]:
        """The taps of each sample in a bin, and its share: 0 for boxes that have fewer samples."""
        extent = x.shape[axis + 1]
        size = b.div(b.clip(b.sub(stop, start), None if how == "half_pixel" else 1), shape[axis])
        if sampling_ratio > 0:
            count = b.constant(sampling_ratio, x.dtype)
        else:
            count = b.map(partial(call, Fn.CEIL), size)
        most = max(b.number(b.reduce("max", count)), 1)
        if not most <= _MOST_SAMPLES:
            raise UnsupportedError(f"a bin needs more than {_MOST_SAMPLES} samples a side")
        bins = b.map(lambda s, i, n: s + i * n, start, b.positions(shape, axis, x.dtype), size)
        found = []
        for i in range(int(most)):
            at = b.map(lambda s, n, c, k: s + (k + 0.5) * n / c.clip(1), bins, size, count, i)
            inside = b.map(lambda v: call(Fn.AND, v >= -1, v <= extent).cast(x.dtype), at)
            taps = taps_at(b, b.clip(at, 0, extent - 1), extent, fold=lambda v: v)
            share = b.map(lambda c, k: select(k < c, 1 / c, 0), count, i)
            found.append(([(index, b.mul(weight, inside)) for index, weight in taps], share))
        return found

    image = b.reshape(b.gather(b.positions(x.shape[:1], 0), images), (shape[0], 1, 1))
    result = b.constant(0 if mode == "avg" else -math.inf, x.dtype)
    for (row, down), (column, across) in product(samples(1, top, bottom), samples(2, left, right)):
        share = b.reshape(b.mul(down, across), (-1, 1, 1, 1))
        pool = _add_sample if mode == "avg" else _max_sample
        result = b.map(pool, result, share, *_corners(b, x, image, (row, column)))
    if mode == "max":
        result = b.map(lambda v: select(v > -math.inf, v, 0), result)
    return b.move_axis(result, -1, 1)


def _add_sample(total: Expr, share: Expr, *corners: Expr) -> Expr:
    return total + share * reduce(Expr.__add__, corners)


def _max_sample(best: Expr, share: Expr, *corners: Expr) -> Expr:
    """ONNX takes the largest weighted corner, and not the largest sample."""
    return select(share > 0, reduce(partial(call, Fn.MAX), corners, best), best)
