"""Convolution with instructions that multiply pairs of 16-bit numbers, which no tensor holds.

The windows of a patch of output pixels are converted once, into scratch. Their padding is written
out, so a row of a window is one line of pairs, whatever the depth.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.types import INT16, INT32, Array
from fissile.targets.cpu.dsl import Int, Pointer, Val, known, maximum, minimum
from fissile.targets.cpu.frame import Frame, Kernel, Range, TensorView
from fissile.targets.cpu.tiling.accumulators import (
    UNROLLED_PRODUCTS,
    Accumulators,
    Element,
    ElementFormat,
    one_each,
)
from fissile.targets.cpu.tiling.conv_nest import ConvNest, FilterBlock, PixelRun
from fissile.targets.cpu.tiling.layer import ConvLayer
from fissile.targets.cpu.tiling.loops import blocks, pieces
from fissile.targets.cpu.tiling.tile import RegisterTile, pack_panels
from fissile.targets.cpu.tiling.window import WindowAxis, as_planes
from fissile.targets.offer import Offer

_IN_L1 = 8192
"""Bytes of scratch that stay in L1 beside a panel."""


@dataclass(frozen=True)
class InputPacking:
    """How a layer's converted input lies in scratch, and its weights in their panels."""

    nest: ConvNest
    height: int
    width: int
    """With `height`, the output pixels of the largest patch."""
    has_spare: bool = False
    """Whether each column in scratch is followed by room for the kernel's own numbers."""

    @staticmethod
    def of(layer: ConvLayer, tile: RegisterTile, has_spare: bool = False) -> InputPacking | None:
        """None if the layer is transposed, or if even a short patch would not stay in the cache."""
        context, l2 = layer.context, layer.context.machine.l2
        if layer.columns.transposed or 0 in context.result.shape:
            return None
        # Weights that outgrow L2 get long patches, so that they are read seldom.
        has_many_weights = context.types[1].size * tile.stored.itemsize > layer.groups * l2 // 2
        each = INT16.itemsize * layer.window_height * layer.columns.stride * layer.depth
        tiles = max((l2 // 3 if has_many_weights else _IN_L1) // (each * tile.pixels), 2)
        height, width = 1, tiles * tile.pixels
        if context.fixed and width >= layer.width:
            height, width = min(width // layer.width, layer.height), layer.width
        lines = _lines(layer.columns)
        pairs = ceil_div(layer.depth * layer.columns.size // lines, 2)
        nest = layer.nest(tile, layer.window_height * lines * pairs, 2)
        nest = replace(nest, panels_outermost=True, prefetches_panels=has_many_weights)
        packing = InputPacking(nest, height, width, has_spare)
        return packing if packing.scratch <= l2 // 2 else None

    @property
    def pitch(self) -> int:
        """Elements from a column in scratch to the next. A deep one would crowd one cache set."""
        is_crowded = self.nest.columns.size == 1 and self.nest.depth % 512 == 0
        return self.nest.depth + 32 * (is_crowded or self.has_spare)

    @property
    def row_pitch(self) -> int:
        """Elements from a row to the next, with room for the last store to reach past the end."""
        columns = (self.width - 1) * self.nest.columns.stride + self.nest.columns.span
        return round_up(columns * self.pitch + 2 * self.nest.tile.lanes, 32)

    @property
    def scratch(self) -> int:
        return self.height * self.nest.window_height * self.row_pitch * INT16.itemsize

    @property
    def form(self) -> tuple[object, ...]:
        """All that `packed` depends on."""
        nest, tile = self.nest, self.nest.tile
        sizes = (nest.groups, nest.window_height, nest.columns.size, nest.depth, nest.filters)
        return "pairs", sizes, _lines(nest.columns), tile.vectors, tile.lanes, tile.stored

    @property
    def panel_bytes(self) -> int:
        return self.nest.weight_count * self.nest.tile.stored.itemsize

    def packed(self, weights: Array) -> Array:
        """From `ConvLayer.arranged`, [group, block, window row, line, pair, channel, element].

        A line of odd length ends with a weight of 0, which meets whatever element follows.
        """
        nest = self.nest
        shape = (nest.groups, nest.window_height * _lines(nest.columns), -1, nest.filters)
        lines = weights.transpose(0, 3, 4, 2, 1).reshape(shape)
        even = np.pad(lines, ((0, 0), (0, 0), (0, lines.shape[2] % 2), (0, 0)))
        paired = replace(nest.tile, lanes=2 * nest.tile.lanes, k_lanes=2)
        return pack_panels(even.reshape(nest.groups, -1, nest.filters), paired)

    def offer_for(self, layer: ConvLayer, offer: Offer) -> Offer:
        """Adds the packing to an offer whose `cycles` are for the tiles of one row."""
        rows = layer.row_count
        vectors = layer.window_height * self.row_pitch / (2 * self.nest.tile.lanes)
        copying = vectors * ceil_div(layer.width, self.width)
        whole = replace(
            offer,
            cycles=20 + rows * (copying + offer.cycles),
            scratch=self.scratch,
            repeated=rows * copying,
            pixels_per_pass=self.height * min(self.width, layer.width) * (layer.groups == 1),
        )
        return layer.node_offer(whole, self.nest.tile.channels)


def _lines(columns: WindowAxis) -> int:
    """How many lines of neighbouring elements a row of the window has. Dilation parts them."""
    return 1 if columns.dilation == 1 else columns.size


class InputPatch(NamedTuple):
    """The output pixels of one image and group whose windows are in scratch together."""

    n: Int
    group: Int
    rows: Range
    columns: Range


@dataclass(frozen=True)
class PackedInputConv(Kernel, ElementFormat[Val]):
    """Packs the input and runs the tiles. A subclass supplies its arithmetic and its epilogue."""

    packing: InputPacking

    @abstractmethod
    def converted(self, elements: Val) -> Val:
        """Converts input elements to the 16 bits that `add` takes, in which padding is 0."""

    @abstractmethod
    def begin(self, frame: Frame, block: FilterBlock) -> Sequence[Val]:
        """The vectors that each pixel's accumulators start from."""

    @abstractmethod
    def store(
        self, frame: Frame, block: FilterBlock, at: Sequence[Int], sums: list[list[Val]]
    ) -> None:
        """Stores a tile whose first pixel is `at`. `sums` has the vectors of each pixel."""

    def emit(self, frame: Frame) -> None:
        for images in as_planes(frame, arity=2):
            self._convolve(images)

    def _convolve(self, frame: Frame) -> None:
        nest = self.packing.nest
        code, (phase,) = frame.code, nest.columns.phases(frame)
        for patch in self._patches(frame):
            for y in code.loop(*patch.rows):
                self._pack_row(frame, patch, y)
            region = (Range(0, 1), frame.region[1], patch.rows, patch.columns)
            runs, count = partial(nest.runs, code, region, phase), nest.count_runs(region, phase)
            for block, run in nest.tiles(frame, patch.group, runs, count):
                sums = self._tile(frame, patch, block, run)
                self.store(frame, block, (patch.n, block.first, run.y, run.x), sums)

    def _patches(self, frame: Frame) -> Iterator[InputPatch]:
        code, (batch, _, rows, columns) = frame.code, frame.region
        for group in self.packing.nest.each_group(frame):
            for n in code.loop(*batch):
                for band in pieces(code, rows, self.packing.height):
                    for part in pieces(code, columns, self.packing.width):
                        yield InputPatch(n, group, band, part)

    def _slot(self, frame: Frame, patch: InputPatch, y: Int, tap: Int) -> Pointer:
        """Where one row of the windows of output row `y` lies in scratch."""
        how = self.packing
        slot = (y - patch.rows.start) * how.nest.window_height + tap
        return frame.scratch.to(INT16) + slot * how.row_pitch

    def _pack_row(self, frame: Frame, patch: InputPatch, y: Int) -> None:
        """Packs the windows of one output row, left to right, since each store may overrun."""
        how = self.packing
        code, source, window = frame.code, frame.input(0), how.nest.columns
        zeros = code.constant(0, INT16, 2 * how.nest.tile.lanes)
        left = window.origin(frame, patch.columns.start)
        right = left + (patch.columns.size - 1) * window.stride + window.span
        first = minimum(maximum(left, 0), right) if window.before else left
        stop = maximum(minimum(right, source.shape[3]), first) if window.after else right
        for tap, row in how.nest.window_rows(frame, patch.n, y):
            line = self._slot(frame, patch, y, tap) + -left * how.pitch

            def pad(start: Int, end: Int, line: Pointer = line) -> None:
                for i in code.loop(start * how.pitch, end * how.pitch, zeros.lanes):
                    (line + i).store(zeros)

            if window.before:
                pad(left, first)
            start = row.at(patch.group * how.nest.depth, first)
            self._copy(source, start, stop - first, line + first * how.pitch)
            if window.after:
                pad(stop, right)

    def _copy(self, source: TensorView, start: Pointer, columns: Int, to: Pointer) -> None:
        how = self.packing
        code, lanes, (_, along, _, across) = to.code, 2 * how.nest.tile.lanes, source.strides

        def move(target: Int, offset: Int, count: int = lanes, stride: Int = 1) -> None:
            (to + target).store(self.converted((start + offset).load(lanes, count, stride)))

        is_dense = how.nest.depth == 1 or known(along, 1)
        is_flat = is_dense and known(across, how.nest.depth) and how.pitch == how.nest.depth
        size = columns * how.nest.depth
        for whole in code.either(is_flat and size >= lanes):
            if whole:
                for i in code.loop(0, size - lanes, lanes):
                    move(i, i)
                move(size - lanes, size - lanes)
                continue
            for x in code.loop(columns):
                for c, count in blocks(code, Range(0, how.nest.depth), how.nest.depth, lanes):
                    move(x * how.pitch + c, x * across + c * along, count, along)

    def _tile(
        self, frame: Frame, patch: InputPatch, block: FilterBlock, run: PixelRun
    ) -> list[list[Val]]:
        code, nest, pitch = frame.code, self.packing.nest, self.packing.pitch
        lines, step = _lines(nest.columns), nest.columns.stride * pitch
        pairs = nest.steps // (nest.window_height * lines)
        skipped = (run.x - patch.columns.start) * step
        sums = Accumulators(self, self.begin(frame, block), run.length, nest.tile.is_long)
        for tap, _ in nest.window_rows(frame, patch.n, run.y):
            for line in code.loop(lines):
                start = self._slot(frame, patch, run.y, tap) + skipped
                start += line * nest.columns.dilation * pitch
                rows = block.panel + (tap * lines + line) * (2 * pairs * sums.width)
                # A product of pairs may take two instructions.
                for k in sums.loop(pairs, block.prefetchers, unroll=UNROLLED_PRODUCTS // 2):
                    elements = one_each(start + (2 * k + i * step) for i in range(run.length))
                    sums.step(elements, [sums.row(rows + 2 * k * sums.width)])
        return [sums.results(i) for i in range(run.length)]

    def load_weights(self, row: Pointer, vector: int) -> Val:
        size = 2 * self.packing.nest.tile.lanes
        return (row + vector * size).load(size).to(INT16)

    def broadcast(self, element: Element) -> Val:
        return element.start.to(INT32).reload().splat(self.packing.nest.tile.lanes).bits_as(INT16)
