"""Convolutions and matrix products.

Each work item keeps a tile of sums in registers. It reads its operands by itself, or else its
work-group shares them in local memory (`local_tiles.py`).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import chain
from math import prod
from typing import NamedTuple

import numpy as np

from fissile.arithmetic import ceil_div
from fissile.ir.access import Window
from fissile.ir.types import Array, DType
from fissile.ops.conv import Conv
from fissile.ops.matmul import MatMul
from fissile.targets.offer import Offer, Weights
from fissile.targets.opencl.context import OPENCL, NodeContext
from fissile.targets.opencl.local_tiles import LANES, LocalTile, Operand, Terms, is_worthwhile
from fissile.targets.opencl.lowering import c_type
from fissile.targets.opencl.profile import DeviceProfile
from fissile.targets.opencl.sums import CompensatedSums, add_product, centred
from fissile.targets.opencl.writer import (
    DeviceTensor,
    Family,
    Index,
    KernelWriter,
    Vector,
    varying_axes,
)
from fissile.targets.registry import kernel

_ANY_WIDTH = 14 * 13 * 12 * 11 * 15
"""Every tile divides this width, which stands for one that varies."""
_ROW_ELEMENTS, _NARROWEST, _TYPICAL_ROWS = 4096, 7, range(32, 64)
"""A general kernel's tile suits typical sizes. Layers with more channels tend to be narrower."""


class Tile(NamedTuple):
    """A register tile: `pixels` by `vectors` of `lanes` channels. Edge tiles move back to fit."""

    pixels: int
    vectors: int
    lanes: int

    def blocks(self, channels: int) -> int:
        return ceil_div(channels, self.vectors * self.lanes)

    def within(self, width: int) -> Tile:
        return self._replace(pixels=min(self.pixels, width))


@cache
def choose_tile(widths: Sequence[int], channels: int, profile: DeviceProfile) -> Tile:
    """The tile with the least estimated time over some widths, with what edge tiles repeat."""
    lanes = profile.lanes_for(channels)
    vectors = ceil_div(channels, lanes)

    def cost(tile: Tile) -> float:
        accumulators, loads = tile.pixels * tile.vectors, tile.pixels + tile.vectors
        count = sum(ceil_div(width, tile.pixels) for width in widths) * tile.blocks(channels)
        return count * (max(accumulators, loads, 8) + loads / 2)

    tiles = (
        Tile(p, v, lanes)
        for v in range(1, min(vectors, 4) + 1)
        for p in range(1, min(*widths, 14) + 1)
        if p * v + min(p, v) + 1 <= profile.registers
        if p >= v or len(widths) == 1  # few pixels fit any width, but read the weights too often
    )
    return min(tiles, key=cost)


def _zeros(
    code: KernelWriter, tile: Tile, dtype: DType, terms: int
) -> tuple[list[list[str]], CompensatedSums]:
    kind = c_type(dtype, tile.lanes)
    sums = [[code.let(kind, 0) for _ in range(tile.vectors)] for _ in range(tile.pixels)]
    return sums, CompensatedSums(code, list(chain(*sums)), dtype, tile.lanes, terms)


def _starts(
    code: KernelWriter, tile: Tile, block: Index, channels: int, is_open: bool = False
) -> list[Index]:
    """The first channel of each of a tile's vectors."""
    last, firsts = code.size(channels - tile.lanes, is_open), range(tile.vectors)
    starts = [f"({block} * {tile.vectors} + {j}) * {tile.lanes}" for j in firsts]
    fits = isinstance(last, int) and channels % (tile.vectors * tile.lanes) == 0
    return [code.index(at if fits else f"{at} < {last} ? {at} : {last}") for at in starts]


def is_depthwise(op: Conv, weights: Sequence[int]) -> bool:
    return weights[1] == 1 and weights[0] == op.groups > 1


@kernel(OPENCL, Conv)
def convolution(context: NodeContext[Conv]) -> Iterator[Offer]:
    op, (_, w), result = context.op, context.types, context.result
    if is_depthwise(op, w.shape):
        return
    filters = w.shape[0] // op.groups
    tile = choose_tile(_widths(context), filters, context.profile).within(result.shape[-1])
    write = partial(_convolve, context, tile)
    name = f"conv {tile.pixels}x{tile.vectors * tile.lanes}"
    if (constant := context.node.inputs[1].constant) is None:
        yield context.offer(name, write)
        return
    size = op.groups * tile.blocks(filters) * tile.vectors * tile.lanes * prod(w.shape[1:])
    weights = Weights(
        (constant.key, OPENCL, op.groups, op.weight_zero, result.dtype, tile.vectors, tile.lanes),
        size * result.dtype.itemsize,
        lambda: _pack(constant.array.astype(result.dtype) - op.weight_zero, op.groups, tile),
    )
    is_large = is_worthwhile(result.size // result.shape[1], filters)
    cooperate = partial(_convolve_together, context, tile) if is_large else None
    yield context.offer(name, write, Family.TILED, (weights,), frozenset({1}), cooperate)


def _widths(context: NodeContext[Conv]) -> Sequence[int]:
    """The widths that a convolution's tile should suit."""
    shape = context.result.shape
    if not context.is_general:
        return (_ANY_WIDTH if 3 in varying_axes(shape) else shape[-1],)
    least = max(_ROW_ELEMENTS // shape[1], _NARROWEST)
    return range(least, least + min(least, 64))


def _pack(w: Array, groups: int, tile: Tile) -> Array:
    """Packs weights as [group, block, tap, input channel, the block's filters]."""
    filters = len(w) // groups
    starts = np.arange(tile.blocks(filters) * tile.vectors) * tile.lanes
    picked = np.minimum(starts, filters - tile.lanes)[:, None] + np.arange(tile.lanes)
    grouped = w.reshape(groups, filters, w.shape[1], -1)
    return grouped[:, picked.reshape(-1, tile.vectors * tile.lanes)].transpose(0, 1, 4, 3, 2)


def _convolve(context: NodeContext[Conv], tile: Tile, code: KernelWriter) -> None:
    op, (source, w), result = context.op, context.types, context.result
    x, dtype, kind = code.input(0), result.dtype, c_type(result.dtype, tile.lanes)
    filters, depth, width = w.shape[0] // op.groups, w.shape[1], result.shape[-1]
    *outer, across = op.windows(w.shape[2:])
    blocks = [(op.groups, None), (tile.blocks(filters), None)]
    pixels = [(result.shape[a], a) for a in (0, *(v.axis for v in outer))]
    counts = [*pixels, (ceil_div(width, tile.pixels), across.axis)]
    # A core keeps the smaller of weights and image in its cache while the other streams past.
    most = 2**18 if context.is_general else min(source.nbytes, 2**18)
    if context.profile.is_processor and w.nbytes > most:
        group, block, batch, *rows, column = code.grid([*blocks, *counts])
    else:
        batch, *rows, column, group, block = code.grid([*counts, *blocks])
    first = code.start(column, tile.pixels, across.axis)
    accumulators, compensated = _zeros(code, tile, dtype, prod(w.shape[1:]))
    starts = [f"{group} * {filters} + {at}" for at in _starts(code, tile, block, filters)]
    is_packed, run = context.node.inputs[1].constant is not None, tile.vectors * tile.lanes
    packed = code.weights(0, dtype) if is_packed else ""
    limits = [(code.along(v.axis, v.before), code.along(v.axis, x.shape[v.axis])) for v in outer]
    with ExitStack() as loops:
        taps, places = [], []
        for window, row, (before, extent) in zip(outer, rows, limits, strict=True):
            taps.append(loops.enter_context(code.loop(window.size, unrolled=False)))
            at = code.index(f"{row} * {window.stride} + {taps[-1]} * {window.dilation} - {before}")
            code.line(f"if ({at} < 0 || {at} >= {extent}) continue;")
            places.append(at)
        taps.append(loops.enter_context(code.loop(across.size, unrolled=False)))
        left = f"{first} * {across.stride} + {taps[-1]} * {across.dilation}"
        reads = _columns(code, tile, across, left, width)
        tap = f"{group} * {tile.blocks(filters)} + {block}"
        for size, number in zip(w.shape[2:], taps, strict=True):
            tap = f"({tap}) * {size} + {number}"

        def weight(j: int, c: str) -> str:
            if is_packed:
                at = f"{packed} + (({tap}) * {depth} + {c}) * {run} + {j * tile.lanes}"
                return code.let(kind, code.read(at, dtype, tile.lanes))
            stored = code.load(code.input(1), Vector((starts[j], c, *taps), 0, tile.lanes))
            return centred(stored, op.weight_zero, dtype, tile.lanes)

        def pixel(at: str, inside: str, c: str) -> str:
            column = f"{inside} ? {at} : 0" if inside else at
            where = Vector((batch, f"{group} * {depth} + {c}", *places, column), None, 1)
            value = code.let(kind, centred(code.load(x, where), op.input_zero, dtype, 1))
            # A mask, since a choice could become a branch in the innermost loop.
            bits = c_type(np.dtype(f"i{dtype.itemsize}"), tile.lanes)
            masked = f"as_{kind}(as_{bits}({value}) & ({bits})(-{inside}))"
            return code.let(kind, masked) if inside else value

        for case in _cases(code, reads):
            with code.loop(depth, unrolled=depth <= 4) as c:
                weights = [weight(j, c) for j in range(tile.vectors)]
                for own, (at, inside) in zip(accumulators, case, strict=True):
                    value = pixel(at, inside, c)
                    for total, vector in zip(own, weights, strict=True):
                        add_product(code, total, value, vector)
                compensated.count_term()
    compensated.finish()
    for i, own in enumerate(accumulators):
        for total, channel in zip(own, starts, strict=True):
            code.finish(total, Vector((batch, channel, *rows, f"{first} + {i}"), 1, tile.lanes))


def _columns(
    code: KernelWriter, tile: Tile, across: Window, left: str, width: int
) -> list[tuple[str, str]]:
    """For each pixel of a tile: its column and, where that could be padding, a test of it."""
    extent, reads = code.input(0).shape[-1], []
    limit, before = code.along(across.axis, extent), across.before
    left = code.index(f"{left} - ({code.size(before)})")
    after = (width - 1) * across.stride + across.span - before - extent
    if code.is_general and max(before, after) > 0:  # how much padding is read depends on the width
        before = after = max(before, after, across.span // 2)
    for i in range(tile.pixels):
        at, inside = f"{left} + {i * across.stride}", ""
        if i * across.stride < before or (tile.pixels - 1 - i) * across.stride < after:
            inside = code.let("int", f"{at} >= 0 && {at} < {limit}")
        reads.append((at, inside))
    return reads


def _cases(code: KernelWriter, reads: list[tuple[str, str]]) -> Iterator[list[tuple[str, str]]]:
    """On a processor, opens a branch for columns that need no masks, which take registers."""
    if not (tests := [inside for _, inside in reads if inside]) or not code.profile.is_processor:
        yield reads
        return
    with code.block(f"if ({' && '.join(tests)})"):
        yield [(at, "") for at, _ in reads]
    with code.block("else"):
        yield reads


def _digits(code: KernelWriter, number: str, sizes: Sequence[Index]) -> list[str]:
    """The indices of element `number` in a row-major array of these sizes."""
    digits = []
    for size in reversed(sizes[1:]):
        digits.append(code.index(f"(unsigned_position){number} % {size}"))
        number = code.index(f"(unsigned_position){number} / {size}")
    return [number, *reversed(digits)]


def _convolve_together(context: NodeContext[Conv], packing: Tile, code: KernelWriter) -> None:
    """A product with a row for each pixel, and a term for each tap and input channel."""
    op, (_, w), result = context.op, context.types, context.result
    x, dtype, windows = code.input(0), result.dtype, op.windows(w.shape[2:])
    filters, depth, terms = w.shape[0] // op.groups, w.shape[1], prod(w.shape[1:])
    tile = LocalTile(code, result.size // result.shape[1], filters, dtype, has_weights=True)
    down, group, across = code.grid(
        [(tile.counts[0], result.rank - 1), (op.groups, None), (tile.counts[1], None)]
    )
    sizes = [result.shape[0], *(code.along(v.axis, result.shape[v.axis]) for v in windows)]
    limits = [(code.along(v.axis, v.before), code.along(v.axis, x.shape[v.axis])) for v in windows]
    packed, run = code.weights(0, dtype), packing.vectors * packing.lanes

    def pixel(row: str) -> Terms:
        batch, *position = _digits(code, row, sizes)

        def load(term: str) -> str:
            *taps, c = _digits(code, term, (*w.shape[2:], depth))
            places, inside, value = [], [], code.let(c_type(dtype), 0)
            for v, at, tap, (before, extent) in zip(windows, position, taps, limits, strict=True):
                places.append(code.index(f"{at} * {v.stride} + {tap} * {v.dilation} - {before}"))
                inside.append(f"{places[-1]} >= 0 && {places[-1]} < {extent}")
            with code.block(f"if ({' && '.join(inside)})"):
                read = code.load(x, Vector((batch, f"{group} * {depth} + {c}", *places), None, 1))
                code.line(f"{value} = {centred(read, op.input_zero, dtype, 1)};")
            return value

        return load

    def weight(column: str) -> Terms:
        # The last packed vector starts early, so its filters lie further on.
        whole, moved = filters - filters % packing.lanes, -filters % packing.lanes
        at = code.index(f"{column} < {whole} ? {column} : {column} + {moved}")
        block = f"{group} * {packing.blocks(filters)} + {at} / {run}"
        first = code.index(f"({block}) * {terms * run} + {at} % {run}")
        return lambda term: f"{packed}[{first} + {term} * {run}]"

    def store(sums: str, row: str, column: str) -> None:
        batch, *position = _digits(code, row, sizes)
        code.finish(sums, Vector((batch, f"{group} * {filters} + {column}", *position), 1, LANES))

    pixels = Operand(pixel, has_adjacent_terms=x.strides[1] == 1)
    tile.multiply((down, across), terms, pixels, Operand(weight, has_adjacent_terms=False), store)


@kernel(OPENCL, MatMul)
def matrix_product(context: NodeContext[MatMul]) -> Iterator[Offer]:
    (*_, height, width), profile = context.result.shape, context.profile
    if context.is_general:
        width = width if _has_weights(context) else min(width, 4 * profile.lanes)
    tile = choose_tile(_TYPICAL_ROWS if context.is_general else (height,), width, profile)
    tile = tile.within(height)
    name = f"matmul {tile.pixels}x{tile.vectors * tile.lanes}"
    is_large = is_worthwhile(*context.result.shape[-2:])
    cooperate = partial(_multiply_together, context) if is_large else None
    yield context.offer(name, partial(_multiply, context, tile), Family.TILED, cooperate=cooperate)


def _has_weights(context: NodeContext[MatMul]) -> bool:
    return context.node.inputs[1].constant is not None


def _multiply(context: NodeContext[MatMul], tile: Tile, code: KernelWriter) -> None:
    op, a, b, dtype = context.op, code.input(0), code.input(1), context.result.dtype
    *leading, height, width = context.result.shape
    last, kind = len(leading) + 1, c_type(dtype, tile.lanes)
    counts = [(tile.blocks(width), last), (ceil_div(height, tile.pixels), last - 1)]
    *batch, block, band = code.grid([*((n, axis) for axis, n in enumerate(leading)), *counts])
    first, is_open = code.start(band, tile.pixels, last - 1), not _has_weights(context)
    starts = _starts(code, tile, block, width, is_open)
    accumulators, compensated = _zeros(code, tile, dtype, a.shape[-1])
    with code.loop(code.size(a.shape[-1], is_open), unrolled=False) as k:
        loaded = [code.load(b, Vector((*batch, k, at), last, tile.lanes)) for at in starts]
        weights = [code.let(kind, centred(w, op.weight_zero, dtype, tile.lanes)) for w in loaded]
        for i, own in enumerate(accumulators):
            element = code.load(a, Vector((*batch, f"{first} + {i}", k), None, 1))
            spread = code.let(kind, centred(element, op.input_zero, dtype, 1))
            for total, vector in zip(own, weights, strict=True):
                add_product(code, total, spread, vector)
        compensated.count_term()
    compensated.finish()
    for i, own in enumerate(accumulators):
        for total, column in zip(own, starts, strict=True):
            code.finish(total, Vector((*batch, f"{first} + {i}", column), last, tile.lanes))


def _multiply_together(context: NodeContext[MatMul], code: KernelWriter) -> None:
    op, a, b, dtype = context.op, code.input(0), code.input(1), context.result.dtype
    *leading, height, width = context.result.shape
    tile = LocalTile(code, height, width, dtype, _has_weights(context))
    *batch, down, across = code.grid([(n, axis) for axis, n in enumerate((*leading, *tile.counts))])

    def element(x: DeviceTensor, zero: int, *at: str) -> str:
        return centred(code.load(x, Vector((*batch, *at), None, 1)), zero, dtype, 1)

    def store(sums: str, row: str, column: str) -> None:
        code.finish(sums, Vector((*batch, row, column), len(leading) + 1, LANES))

    left = Operand(lambda i: lambda k: element(a, op.input_zero, i, k), a.strides[-1] == 1)
    right = Operand(lambda j: lambda k: element(b, op.weight_zero, k, j), b.strides[-2] == 1)
    tile.multiply((down, across), a.shape[-1], left, right, store)
