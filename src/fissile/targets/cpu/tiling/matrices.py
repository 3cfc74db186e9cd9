"""The loop nest and the float register tile that the matrix products share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from fissile.arithmetic import ceil_div
from fissile.ir.types import Array
from fissile.targets.cpu.dsl import Bool, Int, Pointer, Val, known
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Kernel, Range, TensorView
from fissile.targets.cpu.machine import Machine
from fissile.targets.cpu.nests.nest import (
    Axis,
    axes_of,
    corner,
    finish,
    merged,
    moved,
    times,
    unwrapped,
    walk,
)
from fissile.targets.cpu.tiling.accumulators import Accumulators, one_each
from fissile.targets.cpu.tiling.loops import even_pieces, runs
from fissile.targets.cpu.tiling.prefetch import Prefetcher
from fissile.targets.cpu.tiling.tile import RegisterTile, choose_tile, pack_panels
from fissile.targets.cpu.tiling.weight_formats import load_weights
from fissile.targets.summation import CARRY_EVERY

LEFT, RIGHT, BIAS = -3, -2, -1
"""The positions of these operands in the loop nest, after those of `Epilogue.views`."""
Parts: TypeAlias = Sequence[tuple[Int, Int]]
"""The first column of each vector in a panel, and how many of its lanes count."""
_STREAMS = 8
"""A single row reads a long panel as this many sequences side by side."""
_STRASSEN_DEPTH = 192


def choose_product_tile(machine: Machine, width: int, rows: int | None) -> RegisterTile:
    """As `choose_tile`. Each row is a stream from memory, so a tile is tall only if not wide."""
    return choose_tile(machine, width, rows, min(max(24 // ceil_div(width, machine.lanes), 6), 12))


def suits_strassen(machine: Machine, depth: int) -> bool:
    """Whether sums of this length gain by it. That is a few percent, measured only with AVX2."""
    return machine.is_x86 and machine.lanes == 8 and depth >= _STRASSEN_DEPTH


def choose_shared_tile(machine: Machine, width: int, depth: int) -> RegisterTile:
    """The tile of panels that serve any number of rows. Strassen's kernel needs them in pairs."""
    tile, narrow = choose_product_tile(machine, width, None), RegisterTile(6, 2, machine.lanes)
    fits, narrow_fits = (width % (2 * x.channels) == 0 for x in (tile, narrow))
    return narrow if suits_strassen(machine, depth) and narrow_fits and not fits else tile


def k_block_of(depth: int, tile: RegisterTile, machine: Machine) -> int:
    """The steps in a K block. Its panel and the next must stay in L2 beside the rows."""
    count = ceil_div(4 * depth * tile.channels, machine.l2 // 5)
    if suits_strassen(machine, depth):  # it needs equal halves of whole vectors
        equal = (n for n in range(count, 2 * count) if depth % (2 * n * tile.lanes) == 0)
        count = next(equal, count)
    # Adding a K block's sums to the output rounds once, so there must not be too many blocks.
    return max(ceil_div(depth, count), ceil_div(depth, CARRY_EVERY))


def pack_k_blocks(matrix: Array, tile: RegisterTile, k_block: int) -> Array:
    """As `pack_panels`, for one K block after another."""
    starts = range(0, matrix.shape[-2], k_block)
    parts = [pack_panels(matrix[..., k : k + k_block, :], tile) for k in starts]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


@dataclass(frozen=True)
class Matrices:
    """One product of a batch. The pointers are at the region's first row, and at column 0."""

    pointers: Sequence[Pointer]
    rows: Axis
    columns: Axis
    span: Range
    """The region's columns."""
    left_stride: Int
    epilogue: Epilogue
    has_bias: bool

    def lines(self, row: Int, count: int, column: Int) -> list[list[Pointer]]:
        """The operands' addresses at one column, for `count` rows from `row`."""
        at = moved(moved(self.pointers, self.rows, row), self.columns, column)
        return [moved(at, self.rows, i) for i in range(count)]

    def load(self, line: Sequence[Pointer], operand: int, parts: Parts, lanes: int) -> list[Val]:
        """The vectors of one operand along a line."""
        start, stride = line[operand], self.columns.strides[operand]
        return [(start + times(at, stride)).load(lanes, filled, stride) for at, filled in parts]

    def store(self, line: Sequence[Pointer], sums: Sequence[Val], parts: Parts) -> None:
        """Stores the vectors of a line through the epilogue."""
        for total, (first, filled) in self.epilogue.vectors(sums, parts):
            at = moved(line, self.columns, first)
            finish(self.epilogue, total, at, self.columns.strides, filled)


@dataclass(frozen=True)
class Panel:
    """Some columns of the right operand, for `depth` steps from step `skipped`."""

    first: Int
    parts: Parts
    start: Pointer
    depth: Int
    row_stride: Int
    stride: Int = 1
    is_padded: bool = True
    skipped: Int = 0
    is_first: Bool = True
    is_last: Bool = True
    split: int = 0
    """If not 0, the columns are several packed panels in a row, of this many channels each."""

    def vectors(self, k: Int, lanes: int) -> Iterator[Val]:
        """The weights of step `k`."""
        if not self.is_padded:
            row = self.start + times(k, self.row_stride)
            for first, filled in self.parts:
                yield (row + times(first, self.stride)).load(lanes, filled, self.stride)
            return
        total = len(self.parts) * lanes
        for first in range(0, total, self.split or total):
            width = min(self.split or total, total - first)
            row = self.start + (times(first, self.depth) + times(k, width))
            yield from (load_weights(row + i, lanes) for i in range(0, width, lanes))


@dataclass(frozen=True)
class MatMulKernel(Kernel):
    """The loop over the batch, and the register tile, for products of floats."""

    tile: RegisterTile
    epilogue: Epilogue

    def _products(self, frame: Frame, right: TensorView) -> Iterator[Matrices]:
        """Loops over the batch. Axes along which `right` does not change join the rows."""
        rank = len(frame.region)
        leading = list(range(rank - 2))
        for part in unwrapped(frame):
            epilogue, bias = self.epilogue.without_bias(part, rank - 1)
            left = part.input(0)
            views = [
                *self.epilogue.views(part),
                left.picked([*leading, rank - 2, None]),
                right.picked([*leading, None, rank - 1]),
                part.output if bias is None else bias,
            ]
            columns, *nest = axes_of(part, views, reversed(range(rank)))
            long = [axis for axis in nest if not known(axis.size, 1)]
            if not long or not known(long[0].strides[RIGHT], 0):
                long = nest
            rows, *batch = merged(long, len(views))
            span = part.region[-1]
            for start in walk(batch, moved(corner(part, views), columns, -span.start)):
                stride = left.strides[-1]
                yield Matrices(start, rows, columns, span, stride, epilogue, bias is not None)

    def _row_blocks(self, product: Matrices, most: int) -> Iterator[Matrices]:
        """Loops over nearly equal blocks of whole tiles, of up to about `most` rows; 0 for all."""
        rows, code = product.rows, product.pointers[0].code
        for piece in (
            even_pieces(code, rows.size, most, self.tile.pixels) if most else [Range(0, rows.size)]
        ):
            pointers = moved(product.pointers, rows, piece.start)
            yield replace(product, pointers=pointers, rows=Axis(piece.size, rows.strides))

    def _runs(self, product: Matrices) -> Iterator[tuple[Int, int]]:
        return runs(product.pointers[0].code, Range(0, product.rows.size), self.tile.pixels)

    def _streams(self, panel: Panel) -> int:
        """How many sequences to read each panel in. One row waits for memory, so takes several."""
        depth, channels = panel.depth, self.tile.channels
        count = max(_STREAMS * (panel.split or channels) // channels, 1)
        if self.tile.pixels == 1 and isinstance(depth, int) and depth % count == 0:
            return count if 4 * depth * channels > panel.start.code.machine.l2 // 4 > 0 else 1
        return 1

    def _tile(
        self,
        product: Matrices,
        panel: Panel,
        run: tuple[Int, int],
        prefetchers: Sequence[Prefetcher] = (),
    ) -> None:
        lines, lanes = product.lines(*run, panel.first), self.tile.lanes
        code = panel.start.code
        biases = product.load(lines[0], BIAS, panel.parts, lanes) if product.has_bias else []
        sums = Accumulators.of(code, self.tile, len(lines), len(panel.parts) * lanes, biases)
        for is_first in code.either(panel.is_first):
            if not is_first:
                for i, line in enumerate(lines):
                    sums.resume(i, product.load(line, 0, panel.parts, lanes))
        pixels = [line[LEFT] + times(panel.skipped, product.left_stride) for line in lines]
        streams = self._streams(panel)
        for first in sums.loop(panel.depth // streams, prefetchers, streams, unroll=0):
            for k in (first + i * (panel.depth // streams) for i in range(streams)):
                elements = one_each(pixel + times(k, product.left_stride) for pixel in pixels)
                sums.step(elements, [panel.vectors(k, lanes)])
        for is_last in code.either(panel.is_last):
            storing = product if is_last else replace(product, epilogue=Epilogue(None, 0))
            for i, line in enumerate(lines):
                storing.store(line, sums.results(i), panel.parts)
