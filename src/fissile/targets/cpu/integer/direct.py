"""`IntegerDirect`, the kernel of integer convolutions and matrix products.

It multiplies the stored values, and corrects for zero points in what the accumulators start from.
Columns of padding read a packed line of zero points. Rows of padding are skipped, so each row of
the window has its own correction. A zero point of the weights leaves a multiple of each window's
sum to add.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.types import INT8, INT32
from fissile.targets.cpu.dsl import Bool, Int, Pointer, Val, Variable, known, maximum, minimum
from fissile.targets.cpu.dsl.types import mangled
from fissile.targets.cpu.frame import Frame, Kernel, Range, TensorView
from fissile.targets.cpu.integer.dot import Dot
from fissile.targets.cpu.integer.requantize import IntegerEpilogue, sum_vectors
from fissile.targets.cpu.nests.nest import equal
from fissile.targets.cpu.nests.shuffles import lane_sums, next_power_of_two
from fissile.targets.cpu.tiling.accumulators import Accumulators, Element
from fissile.targets.cpu.tiling.conv_nest import ConvNest, FilterBlock, PixelRun
from fissile.targets.cpu.tiling.layer import ConvLayer
from fissile.targets.cpu.tiling.loops import blocks, vectors_of
from fissile.targets.cpu.tiling.tile import RegisterTile
from fissile.targets.cpu.tiling.window import Phase, as_planes

_UNROLLED_STEPS = 4
_LONGEST_JOINED = 48
"""The most elements in a row of the window that is read as one line."""


class _Stack(NamedTuple):
    """The arrays that a call keeps on its stack."""

    lines: Pointer
    """For each pixel of a run, a copy of a joined line that meets the padding."""
    window_sums: Pointer


def joins_columns(layer: ConvLayer, dot: Dot) -> bool:
    """Whether to read a row of the window as one line, so that few channels fill dot products."""
    depth, columns = layer.depth, layer.columns
    is_line = layer.groups == columns.dilation == 1 and not columns.transposed
    return is_line and depth % dot.group != 0 and depth < depth * columns.size <= _LONGEST_JOINED


@dataclass(frozen=True)
class IntegerDirect(Kernel):
    """A direct convolution on `Dot` instructions.

    Its weights are a table with `fields` numbers for each channel, and then the panels.
    """

    nest: ConvNest
    dot: Dot
    epilogue: IntegerEpilogue
    joins: bool
    """As `joins_columns`."""
    excess: int
    """The true weight less the stored one, where the zero point could not be subtracted."""

    @staticmethod
    def of(
        layer: ConvLayer, tile: RegisterTile, dot: Dot, epilogue: IntegerEpilogue, excess: int
    ) -> IntegerDirect:
        joins, columns = joins_columns(layer, dot), layer.columns.size
        lines, length = (1, layer.depth * columns) if joins else (columns, layer.depth)
        steps = layer.window_height * lines * ceil_div(length, dot.group)
        nest = layer.nest(replace(tile, stored=dot.weights), steps, dot.group)
        return IntegerDirect(nest, dot, epilogue, joins, excess)

    @property
    def line(self) -> int:
        """How many neighbouring input elements one tap of a pixel reads."""
        return self.nest.depth * (self.nest.columns.size if self.joins else 1)

    @property
    def copy_size(self) -> int:
        """The room for a copy of a joined line."""
        return max(next_power_of_two(self.line), 16)

    @property
    def row_steps(self) -> int:
        return self.nest.steps // self.nest.window_height

    @property
    def skips_rows(self) -> bool:
        axes = (*self.nest.planes.axes, self.nest.rows)
        return any(axis.before or axis.after for axis in axes) or self.nest.columns.transposed

    @property
    def fields(self) -> int:
        corrections = self.skips_rows * self.nest.window_height * len(self.nest.columns.phases())
        return self.epilogue.fields + 1 + corrections

    @property
    def table_bytes(self) -> int:
        return self.fields * self.nest.padded_channels * self.dot.sums.itemsize

    def emit(self, frame: Frame) -> None:
        for images in as_planes(frame, arity=2):
            self._convolve(images)

    def _convolve(self, frame: Frame) -> None:
        code, nest = frame.code, self.nest
        stack = _Stack(
            code.stack(frame.input(0).dtype, self.joins * nest.tile.pixels * self.copy_size),
            code.stack(self.dot.sums, round_up(nest.tile.pixels, 4)),
        )
        with self.epilogue.rounding(code):
            for phase in nest.columns.phases(frame):
                for group in nest.each_group(frame):
                    runs = partial(self._runs, frame, group, phase, stack)
                    count = nest.count_runs(frame.region, phase)
                    for block, run in nest.tiles(frame, group, runs, count):
                        self._tile(frame, group, block, run, stack)

    def _runs(self, frame: Frame, group: Int, phase: Phase, stack: _Stack) -> Iterator[PixelRun]:
        for run in self.nest.runs(frame.code, frame.region, phase):
            if self.excess:
                self._sum_windows(frame, group, run, stack)
            yield run

    def _lines(
        self, frame: Frame, group: Int, run: PixelRun, copies: Pointer
    ) -> Iterator[tuple[Int, Sequence[Int], list[Element]]]:
        """Loops over the window. Yields its row, some of its columns, and the lines they read."""
        code, source, phase = frame.code, frame.input(0), run.phase
        pitch = source.strides[3]
        zeros, width = (frame.weights[0] + self.table_bytes).to(source.dtype), source.shape[3]
        for row_tap, row in self.nest.window_rows(frame, run.n, run.y):
            corner = row.at(group * self.nest.depth, run.x * phase.stride)
            if self.joins:
                yield row_tap, [0], self._joined(frame, run, corner, zeros, copies)
                continue
            window = self.nest.columns.columns(code, phase, run.x, run.length, width, skips=False)
            for taps, columns in window:
                starts = ((corner + j.offset * pitch).unless(j.outside, zeros) for j in columns)
                pairs = zip(starts, columns, strict=True)
                lines = [Element(at, j.uses, source.channel_stride(j.outside)) for at, j in pairs]
                yield row_tap, taps, lines

    def _joined(
        self, frame: Frame, run: PixelRun, corner: Pointer, zeros: Pointer, copies: Pointer
    ) -> list[Element]:
        """A row of the window for each pixel: where it lies, or a copy if it meets the padding."""
        code, source, window = frame.code, frame.input(0), self.nest.columns
        (_, along, _, across), lines = source.strides, []
        has_gaps: Bool = True
        if known(along, 1) or self.nest.depth == 1:
            is_flat = equal(across, self.nest.depth)
            has_gaps = ~is_flat if isinstance(is_flat, Val) else not is_flat
        for pixel in range(run.length):
            first = pixel * window.stride - window.before
            ends = (first, first + window.size - 1)
            outside = (run.phase.outside(run.x, run.length, j, source.shape[3]) for j in ends)
            copied, copy = reduce(or_, outside, has_gaps), copies + pixel * self.copy_size
            offset = first + run.phase.shift
            start, column = corner + offset * across, code.index(run.x * window.stride + offset)
            for is_copied in code.either(copied):
                if is_copied and has_gaps is False and frame.machine.has_masks:
                    self._copy_line(source, start, column, zeros, copy)
                elif is_copied:
                    self._copy_columns(source, start, column, zeros, copy)
            lines.append(Element(start.unless(copied, copy), [(pixel, 0)]))
        return lines

    def _copy_line(
        self, source: TensorView, start: Pointer, column: Val, zeros: Pointer, copy: Pointer
    ) -> None:
        """Copies a line in one store, since a load that spans several would wait for them."""
        code, lanes, size = start.code, self.copy_size, self.nest.columns.size
        edges = (-column, source.shape[3] - column)
        before, until = (minimum(maximum(x, 0), size) * self.nest.depth for x in edges)
        places = code.iota(lanes, INT8)
        inside = (places >= before.to(INT8)) & (places < until.to(INT8))
        name, one = f"llvm.masked.load.{mangled(start.dtype, lanes)}.p0", code.constant(1, INT32)
        copy.store(code.call(name, start.dtype, lanes, start, one, inside, zeros[0].splat(lanes)))

    def _copy_columns(
        self, source: TensorView, start: Pointer, column: Val, zeros: Pointer, copy: Pointer
    ) -> None:
        for tap in start.code.loop(self.nest.columns.size):
            is_padding = (column + tap < 0) | (column + tap >= source.shape[3])
            pixel = (start + tap * source.strides[3]).unless(is_padding, zeros)
            stride = source.channel_stride(is_padding)
            for c in range(self.nest.depth):
                copy[tap * self.nest.depth + c] = pixel[c * stride]

    def _sum_windows(self, frame: Frame, group: Int, run: PixelRun, stack: _Stack) -> None:
        """Leaves `excess` times the sum of each pixel's window on the stack."""
        code, dot = frame.code, self.dot
        lanes = min(dot.lanes, max(next_power_of_two(ceil_div(self.line, dot.group)), 4))
        size = lanes * dot.group
        totals = [Variable(code.constant(0, dot.sums, lanes)) for _ in range(run.length)]
        for _, _, lines in self._lines(frame, group, run, stack.lines):
            for first, count in blocks(code, Range(0, self.line), self.line, size):
                ones = dot.ready(code.vector([i < count for i in range(size)], dot.weights))
                for line in lines:
                    found = (line.start + first * line.stride).load(size, count, line.stride)
                    for pixel, _ in line.uses:
                        x = dot.ready(dot.flipped(found))
                        totals[pixel].value = dot.add(totals[pixel].value, x, ones)
        for first in range(0, run.length, 4):
            some = [total.value for total in totals[first : first + 4]]
            (stack.window_sums + first).store(lane_sums(some) * self.excess)

    def _tile(
        self, frame: Frame, group: Int, block: FilterBlock, run: PixelRun, stack: _Stack
    ) -> None:
        dot, phase, lanes = self.dot, run.phase, self.dot.lanes
        parts = vectors_of(block.channels, lanes)
        table = frame.weights[0].to(dot.sums) + block.position * self.fields

        def field(number: Int) -> list[Val]:
            return [(table + (c * self.fields + number * lanes)).load(lanes) for c, _ in parts]

        starts = [Variable(start) for start in field(self.epilogue.fields)]
        if self.skips_rows:
            corrections = self.epilogue.fields + 1 + phase.first * self.nest.window_height
            for tap, _ in self.nest.window_rows(frame, run.n, run.y):
                for start, correction in zip(starts, field(corrections + tap), strict=True):
                    start.value += correction
        sums = Accumulators(dot, [start.value for start in starts], run.length)
        width, across = sums.width * dot.group, 1 if self.joins else self.nest.columns.size
        for row_tap, taps, lines in self._lines(frame, group, run, stack.lines):
            panel = block.panel + row_tap * (self.row_steps * width)
            for step, first, count in self._steps(frame):
                sums.step(
                    [j._replace(start=j.start + first * j.stride, filled=count) for j in lines],
                    [sums.row(panel + (step * across + tap) * width) for tap in taps],
                )
                for prefetcher in block.prefetchers:
                    prefetcher.advance(len(taps))
        numbers = [field(number) for number in range(self.epilogue.fields)]
        results = [sums.results(i) for i in range(run.length)]
        if self.excess:
            results = [[x + stack.window_sums[i] for x in own] for i, own in enumerate(results)]
        vectors = sum_vectors(results, numbers, block.channels, phase.period)
        self.epilogue.store(frame, (run.n, block.first, run.y, run.column), vectors)

    def _steps(self, frame: Frame) -> Iterator[tuple[Int, Int, int]]:
        """Loops along a line. Yields the step, its first element, and how many it reads."""
        size = self.dot.group
        whole, rest = divmod(self.line, size)
        is_short = self.row_steps <= _UNROLLED_STEPS and not frame.machine.is_microcontroller
        for step in range(whole) if is_short else frame.code.loop(whole):
            yield step, step * size, size
        if rest:
            yield whole, max(self.line - size, 0), min(self.line, size)
