"""Offers for float convolutions by Winograd's algorithm: the size of tile, and the chunk."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import lcm, prod
from typing import cast

from fissile.arithmetic import ceil_div
from fissile.ir.size import is_symbolic, typical
from fissile.ir.types import FLOAT32, DType
from fissile.ops.conv import Conv
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tiling.prefetch import L1, L2
from fissile.targets.cpu.tiling.tile import InnerAxis, choose_tile
from fissile.targets.cpu.tiling.tile_axis import TAPS, TileAxis
from fissile.targets.cpu.tiling.window import Planes, image_axes, window_axes
from fissile.targets.cpu.tiling.winograd_tiles import Winograd, kept_planes, plane_slots, run_length
from fissile.targets.offer import Offer
from fissile.targets.registry import kernel

_NEAR, _FAR = 0.625, 2.5
"""The sizes of scratch to choose from, as multiples of L2."""
_TILE_CYCLES = 60
"""What a Winograd tile takes to find its place, and to test for outliers."""


def has_winograd_tiles(context: Context[Conv], dtypes: Sequence[DType] = (FLOAT32,)) -> bool:
    """Whether the weights are constant, and each window within an image meets the input."""
    (x, w), op = context.types, context.op
    if w.rank > 5 or 0 in (*x.shape, w.size) or is_symbolic(*(n for pad in op.pads for n in pad)):
        return False
    windows = window_axes(op, w.shape[2:])
    # With more padding, a window could hold no pixel for `OutlierTest` to sample.
    fit = all(axis.stride == 1 and max(axis.before, axis.after) < axis.span for axis in windows)
    is_long = max(axis.size for axis in windows) >= TAPS
    return fit and is_long and x.dtype in dtypes and context.is_constant(1)


def is_plain_3x3(context: Context[Conv], dtypes: Sequence[DType] = (FLOAT32,)) -> bool:
    """Whether it is a dense 3x3 layer of an image, with Winograd tiles."""
    op = context.op
    is_dense = context.types[1].shape[2:] == (3, 3) and op.dilations == (1, 1) and op.groups == 1
    return is_dense and has_winograd_tiles(context, dtypes)


@kernel(CPU, Conv, priority=1)
def winograd(context: Context[Conv]) -> Iterator[Offer]:
    w, machine = context.types[1], context.machine
    # On a microcontroller, memory is worth more than multiplies.
    if not has_winograd_tiles(context) or w.shape[1] < 8 or machine.is_microcontroller:
        return
    windows = window_axes(context.op, w.shape[2:])
    # Along one axis, even the largest tile only doubles the weights.
    has_few_weights = w.size <= TAPS**2 * 2**16 or min(axis.size for axis in windows) < TAPS
    sizes = (4, 3, 2) if context.fixed else (4,) if has_few_weights else (2,)
    if context.weight_type != FLOAT32:
        sizes = (2,)  # A larger transform magnifies the errors of rounded weights.
    for size in sizes:
        axes = TileAxis.of(windows[0], size), TileAxis.of(windows[1], size)
        yield (near := _offer(context, axes, _NEAR))
        # Each chunk reads all the weights. If it holds few tiles, one that outgrows L2 costs less.
        enough = min(4 * machine.lanes, _tile_count(context, axes)) * axes[0].size * axes[1].size
        if 0 < near.pixels_per_pass < enough and near.weight_bytes > 1.5 * machine.l2:
            far = _offer(context, axes, _FAR)
            if far.pixels_per_pass > near.pixels_per_pass:
                yield replace(far, name=f"{far.name} wide")


def _tile_count(context: Context[Conv], axes: Sequence[TileAxis]) -> int:
    """The Winograd tiles of one image."""
    extents = (1, *context.result.shape[2:])[-2:]
    counts = [axis.count(typical(n)) for axis, n in zip(axes, extents, strict=True)]
    return cast(int, counts[0] * counts[1])


def _offer(context: Context[Conv], axes: tuple[TileAxis, TileAxis], share: float) -> Offer:
    """An offer whose chunks take about that `share` of L2, unless the weights stay there."""
    machine, w, groups = context.machine, context.types[1], context.op.groups
    (rows, columns), filters, depth, lanes = axes, w.shape[0] // groups, w.shape[1], machine.lanes
    batch, deep = typical(context.result.shape[0]), list(map(typical, context.result.shape[2:-2]))
    planes, pieces = Planes.of(context.op, w.shape[2:]).inner, rows.pieces * columns.pieces
    count, terms = groups * batch * prod(deep), planes.size * pieces * depth
    tile_count, positions = _tile_count(context, axes), rows.side * columns.side
    # Weights that stay in L2 are cheap to read again, so a few tiles at a time are enough.
    resident = 4 * positions * terms * filters <= machine.l2 // 2
    stack = (
        1 if resident or not kept_planes(planes) else min(prod(deep), 4 if tile_count > 8 else 8)
    )
    held = plane_slots(planes, stack) * pieces * depth + stack * 2 * lanes
    room = int(machine.l2 * share) // (4 * positions * held)
    most, summed = 12 if resident else max(room, 8), InnerAxis(terms, adjacent=depth)
    if context.fixed and tile_count <= (4 if resident else 16) * most:
        chunk = ceil_div(tile_count, ceil_div(tile_count, most))
        tile = choose_tile(machine, filters, chunk, depth=summed)
    else:
        tile = choose_tile(machine, filters, None, depth=summed)
        both = lcm(tile.pixels, run_length(tile, filters % tile.channels or tile.channels))
        multiple = both if 2 * both <= most else tile.pixels
        chunk = max(round(most / multiple) if resident else most // multiple, 1) * multiple
    tile = replace(tile, stored=context.weight_type).summing(terms)
    fits_l1 = chunk > tile.pixels and 4 * terms * tile.channels <= machine.l1 // 3
    level = L2 if not resident else L1 if fits_l1 else None
    sizes = (groups, depth, filters)
    code = Winograd(*axes, planes, *sizes, tile, chunk, stack, level, context.epilogue)
    form = ("winograd", rows.size, columns.size, groups, tile.vectors, lanes, tile.k_lanes)

    pixels, size = rows.size * columns.size, max(rows.size, columns.size)
    each_plane = pieces * ceil_div(depth, lanes) * positions * 4.5
    transforming = each_plane * (planes.size - kept_planes(planes)) + _TILE_CYCLES
    storing = ceil_div(filters, lanes) * (positions * 3.5 + pixels * context.store_cycles)
    products = positions * tile.sum_cycles(machine, filters, chunk, summed) / chunk
    spatial = (*[1] * len(deep), rows.period, columns.period)[2 - w.rank :]
    return Offer(
        f"winograd F({size},3) {tile}",
        code,
        cycles=count * tile_count * (transforming + products + storing),
        granule=(1, filters if groups > 1 else tile.channels, *spatial),
        axes=image_axes(w.rank),
        weights=(context.pack_floats(1, form, groups * code.group_weights, code.pack),),
        packed=frozenset({1}),
        scratch=4 * chunk * (code.input_pitch + stack * code.product_pitch),
        in_place=context.epilogue_operands,
        repeated=count * tile_count * transforming * (groups == 1),
        pixels_per_pass=stack * chunk * pixels * (groups == 1),
        warm_up=kept_planes(planes) * each_plane / (transforming + products + storing),
    )
