"""Winograd's F(2 x 2, 3 x 3) on bytes, for processors that multiply pairs of int16. It is exact.

The transform of the weights has halves along each axis. Doubled, it has only integers, so the sums
come out four times too large, and a shift takes that off. Transformed bytes fit in 16 bits. The
products at one position may wrap around, which does no harm while the final sums fit in 32 bits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.size import typical
from fissile.ir.types import FLOAT32, INT8, INT16, INT32, UINT8, Array
from fissile.ops.conv import Conv
from fissile.targets.cpu.dsl import Int, Pointer, Val, minimum
from fissile.targets.cpu.frame import Frame, Kernel, Range
from fissile.targets.cpu.integer.dot import Dot, DotInstruction, holds, paired_products
from fissile.targets.cpu.integer.layer import by_vector, can_pack, packed_epilogue_of
from fissile.targets.cpu.integer.requantize import IntegerEpilogue, sum_vectors
from fissile.targets.cpu.integer.widened import paired_step_cycles, paired_tile
from fissile.targets.cpu.kernels.winograd import is_plain_3x3
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tiling import toom_cook
from fissile.targets.cpu.tiling.accumulators import (
    UNROLLED_PRODUCTS,
    Accumulators,
    Element,
    ElementFormat,
    one_each,
)
from fissile.targets.cpu.tiling.layer import ConvLayer
from fissile.targets.cpu.tiling.loops import blocks, runs
from fissile.targets.cpu.tiling.outliers import PaddedInput
from fissile.targets.cpu.tiling.prefetch import Prefetcher
from fissile.targets.cpu.tiling.tile import RegisterTile, pack_panels
from fissile.targets.cpu.tiling.window import WindowAxis, as_planes, image_axes, window_axes
from fissile.targets.offer import Offer
from fissile.targets.registry import kernel

SIZE, SIDE, POSITIONS = 2, 4, 16
_MIX = np.kron(2 * toom_cook.WEIGHTS[SIZE], 2 * toom_cook.WEIGHTS[SIZE]).astype(FLOAT32)
_GAIN_BITS = 2
_FEWEST_CHANNELS = 16


def _applies(context: Context[Conv]) -> bool:
    (x, w), zero = context.types, context.op.weight_zero
    if not (is_plain_3x3(context, (INT8, UINT8)) and can_pack(context)):
        return False
    if w.dtype.itemsize > 1 or not holds(w.dtype, zero) or w.shape[1] < _FEWEST_CHANNELS:
        return False
    limits = np.iinfo(w.dtype)
    reach = 9 * w.shape[1] * 255 * max(zero - limits.min, limits.max - zero)
    has_pairs = Dot.choose(context.machine, x.dtype, w.dtype).instruction is DotInstruction.MADD
    return has_pairs and holds(INT32, reach << _GAIN_BITS)


@kernel(CPU, Conv)
def integer_winograd(context: Context[Conv]) -> Iterator[Offer]:
    if not _applies(context):
        return
    machine, op, layer = context.machine, context.op, ConvLayer.of_convolution(context)
    packed, filters, depth = packed_epilogue_of(layer), layer.filters, layer.depth
    batch, _, height, width = map(typical, context.result.shape)
    tile_count, pairs = ceil_div(height, SIZE) * ceil_div(width, SIZE), ceil_div(depth, 2)
    # Weights that stay in L2 are cheap to read again, so a few tiles at a time are enough.
    resident = 2 * POSITIONS * depth * filters <= machine.l2 // 2
    most = 12 if resident else max(machine.l2 // 2 // (2 * POSITIONS * (depth + 32)), 12)
    is_even = context.fixed and tile_count and (tile_count <= 4 * most or not resident)
    chunk = ceil_div(tile_count, ceil_div(tile_count, most)) if is_even else most
    tile, windows = paired_tile(machine, chunk, filters, INT16), window_axes(op, (3, 3))
    code = IntegerWinograd(
        depth, filters, windows, tile, chunk, not resident, packed.epilogue, op.input_zero
    )

    def table(_: Array) -> Array:
        return by_vector(np.vstack([packed.numbers, packed.bias]).astype(INT32), 1, tile.lanes)

    def panels(weights: Array) -> Array:
        """[block, position, pair, channel, element]. Floats hold such small integers exactly."""
        taps = (weights.astype(FLOAT32) - op.weight_zero).reshape(filters, depth, 9).T
        mixed = np.tensordot(_MIX, taps, 1).astype(INT16)
        even = np.pad(mixed, ((0, 0), (0, depth % 2), (0, 0))).reshape(-1, filters)
        return pack_panels(even, replace(tile, lanes=2 * tile.lanes, k_lanes=2))

    vectors, padded = ceil_div(filters, tile.lanes), round_up(filters, tile.lanes)
    transforming = ceil_div(depth, 2 * tile.lanes) * POSITIONS * 2
    products = POSITIONS * pairs * tile.row_cycles(chunk, filters, paired_step_cycles) / chunk
    storing = vectors * (POSITIONS * 2 + SIZE**2 * packed.epilogue.cycles)
    form = ("integer winograd", tile.vectors, tile.lanes, op.weight_zero)
    yield Offer(
        f"winograd F(2,3) widened {tile}",
        code,
        cycles=20 + batch * tile_count * (transforming + products + storing),
        granule=(1, tile.channels, SIZE, SIZE),
        axes=image_axes(4),
        weights=(
            context.pack(1, (form, packed.key), 4 * padded * code.fields, table),
            context.pack(1, form, 4 * POSITIONS * pairs * padded, panels),
        ),
        packed=packed.absorbed | {1},
        scratch=round_up(chunk * (2 * code.input_pitch + 4 * code.product_pitch), 64),
        in_place=context.epilogue_operands - packed.absorbed,
        repeated=batch * tile_count * transforming,
        pixels_per_pass=chunk * SIZE**2,
    )


@dataclass(frozen=True)
class IntegerWinograd(Kernel, ElementFormat[Val]):
    """Computes Winograd tiles a `chunk` at a time. They are the pixels of the register `tile`.

    Scratch holds a chunk's transformed inputs, then one panel's products, by (tile, position).
    The first weights are a table of each channel's numbers: the epilogue's, and then the bias.
    """

    depth: int
    filters: int
    windows: tuple[WindowAxis, WindowAxis]
    tile: RegisterTile
    chunk: int
    prefetches: bool
    epilogue: IntegerEpilogue
    input_zero: int

    @property
    def fields(self) -> int:
        return self.epilogue.fields + 1

    @property
    def line(self) -> int:
        """The room for one position's inputs."""
        return round_up(self.depth, 2 * self.tile.lanes)

    @property
    def input_pitch(self) -> int:
        """A spare cache line puts neighbouring tiles in different sets."""
        return POSITIONS * self.line + 32

    @property
    def product_pitch(self) -> int:
        return POSITIONS * self.tile.channels + self.tile.lanes

    def emit(self, frame: Frame) -> None:
        with self.epilogue.rounding(frame.code):
            for images in as_planes(frame, arity=2):
                self._convolve(images)

    def _convolve(self, frame: Frame) -> None:
        code, (batch, channels, rows, columns) = frame.code, frame.region
        across, lanes = ceil_div(columns.size, SIZE), 2 * self.tile.lanes
        total, transformed = across * ceil_div(rows.size, SIZE), frame.scratch.to(INT16)
        source = PaddedInput(frame, WindowAxis(), self.windows, self.depth, lanes, self.input_zero)

        def corner(index: Int) -> tuple[Int, Int]:
            return rows.start + index // across * SIZE, columns.start + index % across * SIZE

        for n in code.loop(*batch):
            for first in code.loop(0, total, self.chunk):
                count = minimum(total - first, self.chunk)
                for i in code.loop(count):
                    self._transform(
                        source, n, *corner(first + i), transformed + i * self.input_pitch
                    )
                for c, width in blocks(code, channels, self.filters, self.tile.channels):
                    self._multiply(frame, c, width, count)
                    for i in code.loop(count):
                        at = (n, c, *corner(first + i))
                        self._store(frame, at, width, self._products(frame, i))

    def _products(self, frame: Frame, index: Int) -> Pointer:
        start = frame.scratch.to(INT16) + self.chunk * self.input_pitch
        return start.to(INT32) + index * self.product_pitch

    def _transform(self, source: PaddedInput, n: Int, y: Int, x: Int, to: Pointer) -> None:
        code, view, side = to.code, source.view, range(SIDE)
        top, left = y - self.windows[0].before, x - self.windows[1].before
        lines = [view.at(n, 0, top + i, left) for i in side]
        fits = (top + SIDE <= source.bottom) & (left + SIDE <= source.right)
        for whole in code.either((top >= 0) & (left >= 0) & fits):
            no_row = [not whole and source.lacks_row(top + i) for i in side]
            no_column = [not whole and source.lacks_column(left + j) for j in side]
            for c, count in blocks(code, Range(0, self.depth), self.depth, source.lanes):
                starts = [line + c * view.strides[1] for line in lines]
                inputs = (
                    [
                        source.load(start + j * view.strides[3], count, lacks | no_column[j])
                        for start, lacks in zip(starts, no_row, strict=True)
                    ]
                    for j in side
                )
                centred = ([x.to(INT16) - self.input_zero for x in column] for column in inputs)
                for i, row in enumerate(toom_cook.both_axes(toom_cook.transform_input, centred)):
                    for j, value in enumerate(row):
                        (to + ((i * SIDE + j) * self.line + c)).store(value)

    def _multiply(self, frame: Frame, first: Int, channels: int, count: Int) -> None:
        """Fills the products of `count` tiles, for the panel of `channels` filters from `first`."""
        code, lanes, pairs = frame.code, self.tile.lanes, ceil_div(self.depth, 2)
        zeros = [code.constant(0, INT32, lanes)] * ceil_div(channels, lanes)
        width, tiles = len(zeros) * lanes, ceil_div(count, self.tile.pixels)
        for position in code.loop(POSITIONS):
            panel = frame.weights[1].to(INT16) + (first * POSITIONS + position * width) * (
                2 * pairs
            )
            prefetchers = []
            if self.prefetches:
                prefetchers = [Prefetcher.of_next_panel(panel, 2 * width, pairs, tiles)]
            for index, length in runs(code, Range(0, count), self.tile.pixels):
                sums = Accumulators(self, zeros, length)
                inputs = frame.scratch.to(INT16) + (index * self.input_pitch + position * self.line)
                for k in sums.loop(pairs, prefetchers, unroll=UNROLLED_PRODUCTS // 2):
                    starts = (inputs + (2 * k + i * self.input_pitch) for i in range(length))
                    sums.step(one_each(starts), [sums.row(panel + 2 * k * width)])
                target = self._products(frame, index) + position * self.tile.channels
                for i in range(length):
                    for j, total in enumerate(sums.results(i)):
                        (target + (i * self.product_pitch + j * lanes)).store(total)

    def _store(self, frame: Frame, at: Sequence[Int], channels: int, products: Pointer) -> None:
        code, lanes, (n, first, y, x) = frame.code, self.tile.lanes, at
        bottom, right, offsets = (
            frame.region[2].stop,
            frame.region[3].stop,
            range(0, channels, lanes),
        )
        table = frame.weights[0].to(INT32) + first * self.fields

        def field(number: int) -> list[Val]:
            return [(table + (c * self.fields + number * lanes)).load(lanes) for c in offsets]

        def outputs(c: int, bias: Val) -> list[list[Val]]:
            starts = [products + (c + p * self.tile.channels) for p in range(POSITIONS)]
            columns = ([start.load(lanes) for start in starts[j::SIDE]] for j in range(SIDE))
            rows = toom_cook.both_axes(toom_cook.transform_output, columns)
            return [[(total >> _GAIN_BITS) + bias for total in row] for row in rows]

        def store(i: int, pixels: int) -> None:
            sums = [[vector[i][j] for vector in vectors] for j in range(pixels)]
            numbers = [field(number) for number in range(self.epilogue.fields)]
            self.epilogue.store(frame, (n, first, y + i, x), sum_vectors(sums, numbers, channels))

        vectors = list(map(outputs, offsets, field(self.epilogue.fields)))
        for i in range(SIZE):
            with code.when(i == 0 or y + i < bottom):
                for whole in code.either(x + SIZE <= right):
                    store(i, SIZE if whole else 1)

    def load_weights(self, row: Pointer, vector: int) -> Val:
        return (row + 2 * vector * self.tile.lanes).load(2 * self.tile.lanes)

    def broadcast(self, element: Element) -> Val:
        return element.start.to(INT32).reload().splat(self.tile.lanes).bits_as(INT16)

    def add(self, total: Val, x: Val, w: Val) -> Val:
        return total + paired_products(x, w)
