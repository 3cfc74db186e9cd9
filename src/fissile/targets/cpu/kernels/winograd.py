"""Winograd's F(m x m, 3 x 3): a tile of m x m outputs from (m + 2)^2 multiplies, not 9 m^2.

Winograd tiles are taken a chunk at a time. Their inputs are transformed into scratch. For each
panel of output channels, each of the (m + 2)^2 positions is then one matrix product over the chunk,
and the products are transformed back and stored.

In a volume, the taps across planes count as further input channels. A chunk goes down through the
planes of a call, so that each is transformed once for all the windows that hold it. Where the
weights are many, it takes several planes for each pass over them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.size import is_symbolic, typical
from fissile.ir.types import BOOL, FLOAT32, Array, DType
from fissile.ops.conv import Conv
from fissile.targets.cpu.dsl import Bool, Code, Int, Pointer, Val, Variable, minimum
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Kernel, Range
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tiling import toom_cook
from fissile.targets.cpu.tiling.accumulators import Accumulators, one_each
from fissile.targets.cpu.tiling.loops import blocks, runs
from fissile.targets.cpu.tiling.outliers import TAPS, OutlierTest, PaddedInput, convolve_directly
from fissile.targets.cpu.tiling.prefetch import L1, L2, Prefetcher
from fissile.targets.cpu.tiling.tile import InnerAxis, RegisterTile, choose_tile, pack_panels
from fissile.targets.cpu.tiling.weight_formats import load_weights
from fissile.targets.cpu.tiling.window import Planes, WindowAxis, as_planes, image_axes
from fissile.targets.offer import Offer
from fissile.targets.registry import kernel

_NEAR, _FAR = 0.625, 2.5
"""The sizes of scratch to choose from, as multiples of L2."""


def _grid(code: Code, rows: Int, columns: Int) -> Iterator[tuple[Int, Int]]:
    return ((i, j) for i in code.loop(rows) for j in code.loop(columns))


def is_plain_3x3(context: Context[Conv], dtypes: Sequence[DType] = (FLOAT32,)) -> bool:
    """Whether the window is 3x3 and dense within an image, or within each plane of a volume."""
    (x, w), op = context.types, context.op
    is_dense = op.strides[-2:] == op.dilations[-2:] == (1, 1) and op.groups == 1
    is_plain = is_dense and w.shape[-2:] == (3, 3) and w.rank <= 5
    # With more padding than this, a window could hold no pixel for `OutlierTest` to sample.
    amounts = [n for pad in op.pads for n in pad]
    meets_input = 0 not in x.shape and not is_symbolic(*amounts) and max(amounts[-4:]) < TAPS
    return is_plain and meets_input and x.dtype in dtypes and context.is_constant(1)


@kernel(CPU, Conv, priority=1)
def winograd(context: Context[Conv]) -> Iterator[Offer]:
    w = context.types[1]
    # On a microcontroller, memory is worth more than multiplies.
    if not is_plain_3x3(context) or w.shape[1] < 8 or context.machine.is_microcontroller:
        return
    sizes = (4, 3, 2) if context.fixed else (4,) if prod(w.shape[:-2]) <= 2**16 else (2,)
    if (
        context.weight_type != FLOAT32
    ):  # A larger transform magnifies the errors of rounded weights.
        sizes = (2,)
    for size in sizes:
        yield (near := _offer(context, size, _NEAR))
        # Each chunk reads all the weights. If it holds few tiles, one that outgrows L2 costs less.
        enough = min(4 * context.machine.lanes, _tile_count(context, size)) * size**2
        if near.pixels_per_pass < enough and near.weight_bytes > 1.5 * context.machine.l2:
            far = _offer(context, size, _FAR)
            if far.pixels_per_pass > near.pixels_per_pass:
                yield replace(far, name=f"{far.name} wide")


def _tile_count(context: Context[Conv], size: int) -> int:
    return prod(ceil_div(typical(n), size) for n in context.result.shape[-2:])


def _kept(planes: WindowAxis) -> int:
    """How many transformed planes one window leaves for the next."""
    return max(planes.size - planes.stride, 0) if planes.dilation == 1 else 0


def _slots(planes: WindowAxis, stack: int) -> int:
    """How many planes are read for a `stack` of output planes."""
    return planes.size + (stack - 1) * planes.stride


def _offer(context: Context[Conv], size: int, share: float) -> Offer:
    """Unless the weights stay in L2, a chunk's scratch takes about that `share` of it."""
    machine, (filters, depth) = context.machine, context.types[1].shape[:2]
    (batch, _, *deep), lanes = map(typical, context.result.shape[:-2]), machine.lanes
    planes = Planes.of(context.op, context.types[1].shape[2:]).inner
    count, terms = batch * prod(deep), planes.size * depth
    tile_count, positions = _tile_count(context, size), (size + 2) ** 2
    # Weights that stay in L2 are cheap to read again, so a few tiles at a time are enough.
    resident = 4 * positions * terms * filters <= machine.l2 // 2
    stack = 1 if resident or not _kept(planes) else min(prod(deep), 4 if tile_count > 8 else 8)
    held = _slots(planes, stack) * depth + stack * 2 * lanes
    room = int(machine.l2 * share) // (4 * positions * held)
    most, summed = 12 if resident else max(room, 8), InnerAxis(terms, adjacent=depth)
    if context.fixed and (tile_count <= 4 * most or not resident):
        chunk = ceil_div(tile_count, ceil_div(tile_count, most))
        tile = choose_tile(machine, filters, chunk, depth=summed)
    else:
        tile = choose_tile(machine, filters, None, depth=summed)
        chunk = max(round(most / tile.pixels), 1) * tile.pixels
    tile = replace(tile, stored=context.weight_type).summing(terms)
    floats = positions * terms * round_up(filters, tile.vector_channels)
    before = context.op.pads[-2][0], context.op.pads[-1][0]
    fits_l1 = chunk > tile.pixels and 4 * terms * tile.channels <= machine.l1 // 3
    level = L2 if not resident else L1 if fits_l1 else None
    code = Winograd(
        size, depth, filters, planes, before, tile, chunk, stack, level, context.epilogue
    )

    def pack(weights: Array) -> Array:
        mix = np.kron(toom_cook.WEIGHTS[size], toom_cook.WEIGHTS[size]).astype(FLOAT32)
        by_tap = weights.reshape(filters, depth, planes.size, 9).T
        taps = pack_panels(by_tap.reshape(9 * terms, filters), tile)
        each = 9 * terms * tile.channels
        panels = np.split(taps, range(each, len(taps), each))
        return np.concatenate([(mix @ panel.reshape(9, -1)).ravel() for panel in panels])

    each_plane = ceil_div(depth, lanes) * positions * 4.5
    transforming = each_plane * (planes.size - _kept(planes))
    storing = ceil_div(filters, lanes) * (positions * 3.5 + size * size * context.store_cycles)
    products = positions * tile.sum_cycles(machine, filters, chunk, summed) / chunk
    return Offer(
        f"winograd F({size},3) {tile}",
        code,
        cycles=count * tile_count * (transforming + products + storing),
        granule=(1, tile.channels, *[1] * len(deep), size, size),
        axes=image_axes(context.result.rank),
        weights=(
            context.pack_floats(
                1, ("winograd", size, tile.vectors, lanes, tile.k_lanes), floats, pack
            ),
        ),
        packed=frozenset({1}),
        scratch=4 * chunk * (code.input_pitch + stack * code.product_pitch),
        in_place=context.epilogue_operands,
        repeated=count * tile_count * transforming,
        pixels_per_pass=stack * chunk * size * size,
        warm_up=_kept(planes) * each_plane / (transforming + products + storing),
    )


@dataclass(frozen=True)
class Winograd(Kernel):
    """Computes Winograd tiles of `size` by `size`, which are the pixels of the register `tile`.

    Scratch holds a chunk's transformed inputs, then its products, by (Winograd tile, position).
    A tile's inputs have a slot for each plane that a stack reads, which planes take in turn.
    """

    size: int
    depth: int
    filters: int
    planes: WindowAxis
    before: tuple[int, int]
    tile: RegisterTile
    chunk: int
    stack: int
    """How many output planes share one pass over the weights."""
    prefetch_level: int | None
    """The cache into which the next panel is fetched, if any."""
    epilogue: Epilogue

    @property
    def side(self) -> int:
        return self.size + 2

    @property
    def slots(self) -> int:
        return _slots(self.planes, self.stack)

    @property
    def slot_size(self) -> int:
        return self.side**2 * round_up(self.depth, self.tile.lanes)

    @property
    def input_pitch(self) -> int:
        """The floats for one tile's inputs. A spare vector staggers cache sets, and has flags."""
        return self.slots * self.slot_size + round_up(self.slots + self.stack, self.tile.lanes)

    @property
    def block(self) -> int:
        """The room for one panel's products at one position."""
        return round_up(self.tile.channels, self.tile.lanes)

    @property
    def product_pitch(self) -> int:
        return self.side**2 * self.block + self.tile.lanes

    def emit(self, frame: Frame) -> None:
        for images in as_planes(frame, self.epilogue.arity):
            self._convolve(images)

    def _convolve(self, frame: Frame) -> None:
        code, (_, channels, rows, columns) = frame.code, frame.region
        across = ceil_div(columns.size, self.size)
        total = across * ceil_div(rows.size, self.size)
        transformed = frame.scratch.to(FLOAT32)
        source = PaddedInput(frame, self.planes, self.before, self.depth, self.tile.lanes)

        def corner(index: Int) -> tuple[Int, Int]:
            y, x = index // across, index % across
            return rows.start + y * self.size, columns.start + x * self.size

        def has_outlier(z: Int, i: Int) -> Pointer:
            return (transformed + ((i + 1) * self.input_pitch - 1 - z)).to(BOOL)

        weights, shape = partial(self._original_weights, frame), (self.size, self.size)
        for front, stacked, first in self._passes(frame, total):
            count = minimum(total - first, self.chunk)
            for z, i in _grid(code, stacked, count):
                at = (front + z, *corner(first + i))
                found = self._transform_planes(source, *at, transformed + i * self.input_pitch)
                has_outlier(z, i).store(found)
                with code.when(found, rarely=True):
                    convolve_directly(source, self.tile, at, shape, weights, self.epilogue)
            for c, width in blocks(code, channels, self.filters, self.tile.channels):
                self._multiply(source, front, stacked, c, width, count)
                for z, i in _grid(code, stacked, count):
                    with code.when(~has_outlier(z, i).load()):
                        place = (front + z, c, *corner(first + i))
                        self._store(frame, place, width, self._products(frame, z, i))

    def _passes(self, frame: Frame, tiles: Int) -> Iterator[tuple[Int, Int, Int]]:
        """Loops over stacks and chunks. Yields the first plane, how many, and the first tile."""
        code, planes = frame.code, frame.region[0]
        chunks = partial(code.loop, 0, tiles, self.chunk)
        if not _kept(self.planes):
            return ((n, 1, first) for n in code.loop(*planes) for first in chunks())
        return (
            (n, 1 if self.stack == 1 else minimum(planes.stop - n, self.stack), first)
            for first in chunks()
            for n in code.loop(*planes, self.stack)
        )

    def _products(self, frame: Frame, z: Int, index: Int) -> Pointer:
        """The products of one Winograd tile, in that plane of the stack."""
        start = frame.scratch.to(FLOAT32) + self.chunk * self.input_pitch
        return start + (index + z * self.chunk) * self.product_pitch

    def _slot(self, plane: Int) -> Int:
        return plane // self.planes.dilation % self.slots if self.slots > 1 else 0

    def _transform_planes(self, source: PaddedInput, n: Int, y: Int, x: Int, to: Pointer) -> Val:
        """As `_transform`, for the planes of a window. Each slot has its own flag for outliers."""
        if self.planes == WindowAxis():
            return self._transform(source, n, y, x, to)
        code, flags = to.code, to + self.slots * self.slot_size
        found = Variable(code.constant(0, BOOL))
        for tap, plane in source.planes_of(n):
            slot, is_first = self._slot(plane), n <= source.frame.region[0].start
            flag = (flags + slot).to(BOOL)
            with code.when(is_first | (tap >= _kept(self.planes))):
                flag.store(self._transform(source, plane, y, x, to + slot * self.slot_size))
            found.value |= flag.load()
        return found.value

    def _transform(self, source: PaddedInput, n: Int, y: Int, x: Int, to: Pointer) -> Val:
        """Transforms the inputs of one Winograd tile, and tells whether they hold an outlier."""
        code, view, lanes, side = to.code, source.view, self.tile.lanes, range(self.side)
        top, left = y - self.before[0], x - self.before[1]
        lines = [view.at(n, 0, top + i, left) for i in side]
        fits = (top + self.side <= source.bottom) & (left + self.side <= source.right)
        test, probes = OutlierTest(source), toom_cook.PROBES[self.size]

        def element(i: int, j: int, c: Int, count: int, outside: Bool) -> Val:
            return source.load(lines[i] + c * view.strides[1] + j * view.strides[3], count, outside)

        for whole in code.either((top >= 0) & (left >= 0) & fits):
            no_row = [not whole and source.lacks_row(top + i) for i in side]
            no_column = [not whole and source.lacks_column(left + j) for j in side]
            for c, count in blocks(code, Range(0, self.depth), self.depth, lanes):
                inputs = (
                    [element(i, j, c, count, no_row[i] | no_column[j]) for i in side] for j in side
                )
                for i, row in enumerate(toom_cook.both_axes(toom_cook.transform_input, inputs)):
                    for j, value in enumerate(row):
                        (to + ((i * self.side + j) * round_up(self.depth, lanes) + c)).store(value)
                        if i in probes or j in probes:
                            test.add(value)
        samples = toom_cook.SAMPLES[self.size]
        return test.fails(n, [top + i for i in samples], [left + j for j in samples])

    def _panel(self, frame: Frame, first: Int, width: Int, position: Int) -> Pointer:
        """One position's weights for `width` filters, from filter `first`."""
        skipped = first * self.side**2 + position * width
        return frame.weights[0].to(self.tile.stored) + skipped * (self.planes.size * self.depth)

    def _original_weights(self, frame: Frame, channel: Int, step: Int, row: Int) -> list[Val]:
        """The weights for `convolve_directly`, recovered so that no second copy is stored."""
        tile, first = self.tile, channel - channel % self.tile.channels
        width = minimum(round_up(self.filters, tile.vector_channels) - first, tile.channels)
        offset = (step * width + (channel - first)) * tile.k_lanes

        def weight(j: Int, i: Int) -> Val:
            panel = self._panel(frame, first, width, i * self.side + j)
            return load_weights(panel + offset, tile.lanes)

        def column(j: Int) -> Val:
            return toom_cook.original_tap(self.size, row, partial(weight, j))

        return [toom_cook.original_tap(self.size, tap, column) for tap in range(TAPS)]

    def _multiply(
        self, source: PaddedInput, front: Int, stacked: Int, first: Int, channels: int, count: Int
    ) -> None:
        """Fills the products of `count` tiles, in so many planes from `front`, for one panel."""
        frame, code, lanes = source.frame, source.frame.code, self.tile.lanes
        width, k_lanes = round_up(channels, self.tile.vector_channels), self.tile.k_lanes
        steps, transformed = self.depth // k_lanes, frame.scratch.to(FLOAT32)
        for position in code.loop(self.side**2):
            panel = self._panel(frame, first, width, position)
            tiles = ceil_div(count if self.prefetch_level == L2 else self.chunk, self.tile.pixels)
            prefetchers = []
            if level := self.prefetch_level:
                size, rows = width * k_lanes, self.planes.size * steps
                prefetchers = [Prefetcher.of_next_panel(panel, size, rows, tiles * stacked, level)]
            for z in code.loop(stacked):
                for index, length in runs(code, Range(0, count), self.tile.pixels):
                    sums = Accumulators.of(code, self.tile, length, channels)
                    offset = index * self.input_pitch + position * round_up(self.depth, lanes)
                    for tap, plane in source.planes_of(front + z):
                        slot = transformed + offset + self._slot(plane) * self.slot_size
                        weights = panel + tap * (steps * sums.width)
                        for c in sums.loop(steps, prefetchers):
                            starts = (
                                slot + c * k_lanes + i * self.input_pitch for i in range(length)
                            )
                            sums.step(one_each(starts), [sums.row(weights + c * sums.width)])
                    target = self._products(frame, z, 0)
                    target += index * self.product_pitch + position * self.block
                    for i in range(length):
                        for j, total in enumerate(sums.results(i)):
                            (target + (i * self.product_pitch + j * lanes)).store(total)

    def _store(self, frame: Frame, at: Sequence[Int], channels: int, products: Pointer) -> None:
        code, lanes, (n, first, y, x) = frame.code, self.tile.lanes, at
        bottom, right = frame.region[2].stop, frame.region[3].stop

        def product(i: int, j: int, c: Int) -> Val:
            return (products + c + (i * self.side + j) * self.block).load(lanes)

        for whole in code.either((y + self.size <= bottom) & (x + self.size <= right)):
            for c, count in blocks(code, Range(0, channels), channels, lanes):
                positions = ([product(i, j, c) for i in range(self.side)] for j in range(self.side))
                for i, row in enumerate(toom_cook.both_axes(toom_cook.transform_output, positions)):
                    cursor = self.epilogue.at(frame, n, first + c, y + i, x)
                    for j, value in enumerate(row):
                        with code.when(whole or (y + i < bottom) & (x + j < right)):
                            cursor.store(value, 1, count, {3: j})
