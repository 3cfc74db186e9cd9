"""Winograd's F(m x m, 3 x 3): a tile of m x m outputs from (m + 2)^2 multiplies, not 9 m^2.

Other windows with a stride of 1 come down to that, or to F(m, 3) along one axis (`TileAxis`).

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

import numpy as np

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.types import BOOL, FLOAT32, Array
from fissile.targets.cpu.dsl import Code, Int, Pointer, Val, Variable, known, minimum
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Kernel, Range, TensorView
from fissile.targets.cpu.tiling import toom_cook
from fissile.targets.cpu.tiling.accumulators import Accumulators, one_each
from fissile.targets.cpu.tiling.loops import blocks, runs
from fissile.targets.cpu.tiling.outliers import OutlierTest, PaddedInput, convolve_directly
from fissile.targets.cpu.tiling.prefetch import L2, Prefetcher
from fissile.targets.cpu.tiling.tile import RegisterTile, pack_panels
from fissile.targets.cpu.tiling.tile_axis import TileAxis
from fissile.targets.cpu.tiling.weight_formats import load_weights
from fissile.targets.cpu.tiling.window import WindowAxis, as_planes


def _grid(code: Code, rows: Int, columns: Int) -> Iterator[tuple[Int, Int]]:
    return ((i, j) for i in code.loop(rows) for j in code.loop(columns))


def kept_planes(planes: WindowAxis) -> int:
    """How many transformed planes one window leaves for the next."""
    return max(planes.size - planes.stride, 0) if planes.dilation == 1 else 0


def plane_slots(planes: WindowAxis, stack: int) -> int:
    """How many planes are read for a `stack` of output planes."""
    return planes.size + (stack - 1) * planes.stride


def run_length(tile: RegisterTile, channels: int) -> int:
    """The Winograd tiles of one register tile. A narrow last panel takes more, for as many sums."""
    vectors = ceil_div(channels, tile.vector_channels)
    return min(tile.pixels * tile.vectors // vectors, max(tile.pixels, 6))


@dataclass(frozen=True)
class Winograd(Kernel):
    """Computes Winograd tiles, which are the pixels of the register `tile`.

    Scratch holds a chunk's transformed inputs, then its products, by (Winograd tile, position).
    A tile's inputs have a slot for each plane that a stack reads, which planes take in turn.
    """

    rows: TileAxis
    columns: TileAxis
    planes: WindowAxis
    groups: int
    depth: int
    filters: int
    """With `depth`, the output and the input channels of one group."""
    tile: RegisterTile
    chunk: int
    stack: int
    """How many output planes share one pass over the weights."""
    prefetch_level: int | None
    """The cache into which the next panel is fetched, if any."""
    epilogue: Epilogue

    @property
    def positions(self) -> int:
        return self.rows.side * self.columns.side

    @property
    def pieces(self) -> int:
        return self.rows.pieces * self.columns.pieces

    @property
    def terms(self) -> int:
        """How many products are summed at one position."""
        return self.planes.size * self.pieces * self.depth

    @property
    def group_weights(self) -> int:
        return self.positions * self.terms * round_up(self.filters, self.tile.vector_channels)

    @property
    def slots(self) -> int:
        return plane_slots(self.planes, self.stack)

    @property
    def line(self) -> int:
        """The floats of one piece at one position."""
        return round_up(self.depth, self.tile.lanes)

    @property
    def slot_size(self) -> int:
        return self.positions * self.pieces * self.line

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
        return self.positions * self.block + self.tile.lanes

    def pack(self, weights: Array) -> Array:
        """The panels, as [group, block, position, plane, piece, input channel, filter]."""
        rows, columns, taps = self.rows, self.columns, self.rows.taps * self.columns.taps
        mix = np.kron(*(toom_cook.WEIGHTS[x.size] for x in (rows, columns))).astype(FLOAT32)
        window = (self.planes.size, rows.window.size, columns.window.size)
        grouped = weights.reshape(self.groups, self.filters, self.depth, *window)
        by_tap = rows.split(columns.split(grouped, 5), 4).transpose(0, 5, 7, 3, 4, 6, 2, 1)
        packed = pack_panels(by_tap.reshape(self.groups, -1, self.filters), self.tile)
        each = taps * self.terms * self.tile.channels
        panels = np.split(packed, range(each, packed.shape[1], each), axis=1)
        mixed = (mix @ panel.reshape(self.groups, taps, -1) for panel in panels)
        return np.concatenate([x.reshape(self.groups, -1) for x in mixed], axis=1).ravel()

    def emit(self, frame: Frame) -> None:
        for images in as_planes(frame, self.epilogue.arity):
            for group in self._each_group(images) if self.groups > 1 else [images]:
                self._convolve(group)

    def _each_group(self, frame: Frame) -> Iterator[Frame]:
        """Loops over the groups in the region, and yields each as a layer of its own."""
        batch, channels, *image = frame.region
        for group in frame.code.loop(*(c // self.filters for c in channels)):

            def part(view: TensorView, count: int, group: Int = group) -> TensorView:
                shape = (view.shape[0], count, *view.shape[2:])
                return replace(view, base=view.base + view.offset(1, group * count), shape=shape)

            operands = (view and part(view, self.filters) for view in frame.views[1:])
            yield replace(
                frame,
                region=(batch, Range(0, self.filters), *image),
                views=(part(frame.input(0), self.depth), *operands),
                output=part(frame.output, self.filters),
                weights=(frame.weights[0].to(self.tile.stored) + group * self.group_weights,),
            )

    def _convolve(self, frame: Frame) -> None:
        code, (_, channels, rows, columns) = frame.code, frame.region
        across = self.columns.count(columns.size)
        total = across * self.rows.count(rows.size)
        transformed, windows = frame.scratch.to(FLOAT32), (self.rows.window, self.columns.window)
        source = PaddedInput(frame, self.planes, windows, self.depth, self.tile.lanes)

        def corner(index: Int) -> tuple[Int, Int]:
            y, x = (0, index) if known(rows.size, 1) else (index // across, index % across)
            return rows.start + self.rows.start(y), columns.start + self.columns.start(x)

        def has_outlier(z: Int, i: Int) -> Pointer:
            return (transformed + ((i + 1) * self.input_pitch - 1 - z)).to(BOOL)

        weights, axes = partial(self._original_weights, frame), (self.rows, self.columns)
        for front, stacked, first in self._passes(frame, total):
            count = minimum(total - first, self.chunk)
            for z, i in _grid(code, stacked, count):
                at = (front + z, *corner(first + i))
                found = self._transform_planes(source, *at, transformed + i * self.input_pitch)
                has_outlier(z, i).store(found)
                with code.when(found, rarely=True):
                    convolve_directly(source, self.tile, at, axes, weights, self.epilogue)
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
        if not kept_planes(self.planes):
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
            with code.when(is_first | (tap >= kept_planes(self.planes))):
                flag.store(self._transform(source, plane, y, x, to + slot * self.slot_size))
            found.value |= flag.load()
        return found.value

    def _transform(self, source: PaddedInput, n: Int, y: Int, x: Int, to: Pointer) -> Val:
        """Transforms the inputs of one Winograd tile, and tells whether they hold an outlier."""
        rows, columns, test = self.rows, self.columns, OutlierTest(source)
        for i, j in _grid(to.code, rows.pieces, columns.pieces):
            corner = n, rows.origin(y, i), columns.origin(x, j)
            self._transform_piece(source, corner, to + (i * columns.pieces + j) * self.line, test)
        return test.fails(n, rows.samples(y, source.bottom), columns.samples(x, source.right))

    def _transform_piece(
        self, source: PaddedInput, corner: Sequence[Int], to: Pointer, test: OutlierTest
    ) -> None:
        code, view, (n, top, left) = to.code, source.view, corner
        down, across = (range(0, x.side * x.step, x.step) for x in (self.rows, self.columns))
        lines = [view.at(n, 0, top + i, left) for i in down]
        fits = (top + down[-1] < source.bottom) & (left + across[-1] < source.right)
        probes = [toom_cook.PROBES[axis.size] for axis in (self.rows, self.columns)]
        for whole in code.either((top >= 0) & (left >= 0) & fits):
            no_row = [not whole and source.lacks_row(top + i) for i in down]
            no_column = [not whole and source.lacks_column(left + j) for j in across]
            for c, count in blocks(code, Range(0, self.depth), self.depth, self.tile.lanes):
                inputs = (
                    [
                        source.load(line + c * view.strides[1] + j * view.strides[3], count, a | b)
                        for line, a in zip(lines, no_row, strict=True)
                    ]
                    for j, b in zip(across, no_column, strict=True)
                )
                for i, row in enumerate(toom_cook.both_axes(toom_cook.transform_input, inputs)):
                    for j, value in enumerate(row):
                        (to + ((i * len(across) + j) * self.pieces * self.line + c)).store(value)
                        if i in probes[0] or j in probes[1]:
                            test.add(value)

    def _panel(self, frame: Frame, first: Int, width: Int, position: Int) -> Pointer:
        """One position's weights for `width` filters, from filter `first`."""
        skipped = first * self.positions + position * width
        return frame.weights[0].to(self.tile.stored) + skipped * self.terms

    def _original_weights(self, frame: Frame, channel: Int, step: Int, row: Int) -> list[Val]:
        """The weights for `convolve_directly`, recovered so that no second copy is stored."""
        tile, first = self.tile, channel - channel % self.tile.channels
        width = minimum(round_up(self.filters, tile.vector_channels) - first, tile.channels)
        offset, across = (step * width + (channel - first)) * tile.k_lanes, self.columns

        def weight(j: Int, i: Int) -> Val:
            panel = self._panel(frame, first, width, i * across.side + j)
            return load_weights(panel + offset, tile.lanes)

        def column(j: Int) -> Val:
            return toom_cook.original_tap(self.rows.size, row, partial(weight, j))

        return [toom_cook.original_tap(across.size, tap, column) for tap in range(across.taps)]

    def _multiply(
        self, source: PaddedInput, front: Int, stacked: Int, first: Int, channels: int, count: Int
    ) -> None:
        """Fills the products of `count` tiles, in so many planes from `front`, for one panel."""
        frame, code, lanes = source.frame, source.frame.code, self.tile.lanes
        width, k_lanes = round_up(channels, self.tile.vector_channels), self.tile.k_lanes
        # Pieces that fill whole vectors follow one another with no gap.
        lines = 1 if self.line == self.depth else self.pieces
        steps, transformed = self.pieces // lines * self.depth // k_lanes, frame.scratch.to(FLOAT32)
        longest = run_length(self.tile, channels)
        for position in code.loop(self.positions):
            panel = self._panel(frame, first, width, position)
            tiles = ceil_div(count if self.prefetch_level == L2 else self.chunk, self.tile.pixels)
            prefetchers = []
            if level := self.prefetch_level:
                size, rows = width * k_lanes, self.terms // k_lanes
                prefetchers = [Prefetcher.of_next_panel(panel, size, rows, tiles * stacked, level)]
            for z in code.loop(stacked):
                for index, length in runs(code, Range(0, count), longest):
                    sums = Accumulators.of(code, self.tile, length, channels)
                    offset = index * self.input_pitch + position * (self.pieces * self.line)
                    for tap, plane in source.planes_of(front + z):
                        slot = transformed + offset + self._slot(plane) * self.slot_size
                        for line in code.loop(lines):
                            weights = panel + (tap * lines + line) * (steps * sums.width)
                            for c in sums.loop(steps, prefetchers):
                                start = slot + line * self.line + c * k_lanes
                                starts = (start + i * self.input_pitch for i in range(length))
                                sums.step(one_each(starts), [sums.row(weights + c * sums.width)])
                    target = self._products(frame, z, 0)
                    target += index * self.product_pitch + position * self.block
                    for i in range(length):
                        for j, total in enumerate(sums.results(i)):
                            (target + (i * self.product_pitch + j * lanes)).store(total)

    def _store(self, frame: Frame, at: Sequence[Int], channels: int, products: Pointer) -> None:
        code, lanes, (n, first, y, x) = frame.code, self.tile.lanes, at
        bottom, right, rows, columns = (
            frame.region[2].stop,
            frame.region[3].stop,
            self.rows,
            self.columns,
        )
        down, across = (range(0, axis.period, axis.step) for axis in (rows, columns))

        def product(i: int, j: int, c: Int) -> Val:
            return (products + c + (i * columns.side + j) * self.block).load(lanes)

        for whole in code.either((y + down[-1] < bottom) & (x + across[-1] < right)):
            for c, count in blocks(code, Range(0, channels), channels, lanes):
                sums = ([product(i, j, c) for i in range(rows.side)] for j in range(columns.side))
                results = toom_cook.both_axes(toom_cook.transform_output, sums)
                for i, row in zip(down, results, strict=True):
                    cursor = self.epilogue.at(frame, n, first + c, y + i, x)
                    for j, value in zip(across, row, strict=True):
                        with code.when(whole or (y + i < bottom) & (x + j < right)):
                            cursor.store(value, 1, count, {3: j})
