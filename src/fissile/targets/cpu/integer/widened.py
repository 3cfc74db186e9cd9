"""The kernel of integer convolutions and matrix products, where the best step is `pmaddwd`.

That takes 16-bit pairs, and `Products` would spend a third of its instructions making them from
bytes. Here a stretch of each input row is widened once, into scratch. Its zero point is taken off
and its padding written out, so a row of a window is one line of pairs, whatever the depth.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fissile.ir.types import INT16, INT32, DType
from fissile.targets.cpu.dsl import Int, Pointer, Val, maximum, minimum
from fissile.targets.cpu.frame import Frame, Kernel, Span, View
from fissile.targets.cpu.integer.dot import paired_products
from fissile.targets.cpu.integer.requantize import Finish, Piece
from fissile.targets.cpu.nests.nest import known
from fissile.targets.cpu.tiling.loops import blocks, padded, pieces, runs, unrolled, vectors_of
from fissile.targets.cpu.tiling.sums import Sums
from fissile.targets.cpu.tiling.tile import Tile
from fissile.targets.cpu.tiling.window import Slide, as_image


class _Stretch(NamedTuple):
    """The pixels of one output row whose windows are in scratch."""

    n: Int
    group: Int
    y: Int
    columns: Span


@dataclass(frozen=True)
class Widened(Kernel):
    """The weights are a table of each channel's numbers, and panels, less their zero point."""

    rows: Slide
    columns: Slide
    depth: int
    filters: int
    groups: int
    tile: Tile
    stored: DType
    """Of the panels: bytes, unless the zero point gives weights a ninth bit."""
    finish: Finish
    input_zero: int
    stretch: int
    """The most pixels in one."""

    @property
    def lines(self) -> int:
        """In a row of the window. Dilation parts its columns."""
        return 1 if self.columns.dilation == 1 else self.columns.size

    @property
    def pairs(self) -> int:
        """In one line. An odd one ends with a weight of 0."""
        return -(-self.depth * self.columns.size // self.lines // 2)

    @property
    def steps(self) -> int:
        return self.rows.size * self.lines * self.pairs

    @property
    def fields(self) -> int:
        """The last is what the sums start from."""
        return self.finish.fields + 1

    @property
    def row_pitch(self) -> int:
        """In scratch, with room for the last vector that is stored to reach past the end."""
        columns = (self.stretch - 1) * self.columns.stride + self.columns.span
        return padded(columns * self.depth + 2 * self.tile.lanes, 32)

    @property
    def scratch(self) -> int:
        return self.rows.size * self.row_pitch * INT16.itemsize

    def emit(self, frame: Frame) -> None:
        frame = as_image(frame)
        code, channels = frame.code, frame.region[1]
        inside = channels if self.groups == 1 else Span(0, self.filters)
        with self.finish.rounding(code):
            for stretch in self._stretches(frame):
                self._widen(frame, stretch)
                for block in blocks(code, inside, self.filters, self.tile.channels):
                    for run in runs(code, stretch.columns, self.tile.pixels):
                        self._tile(frame, stretch, block, run)

    def _stretches(self, frame: Frame) -> Iterator[_Stretch]:
        code, (batch, channels, rows, columns) = frame.code, frame.region
        groups = Span(0, 1)
        if self.groups > 1:
            groups = Span(channels.start // self.filters, channels.stop // self.filters)
        for group in code.loop(*groups):
            for n in code.loop(*batch):
                for y in code.loop(*rows):
                    for part in pieces(code, columns, self.stretch):
                        yield _Stretch(n, group, y, part)

    def _widen(self, frame: Frame, stretch: _Stretch) -> None:
        """Left to right, since each part may store beyond its end."""
        code, source, slide = frame.code, frame.input(0), self.columns
        zeros = code.constant(0, INT16, 2 * self.tile.lanes)
        left = stretch.columns.start * slide.stride - slide.before
        right = left + (stretch.columns.size - 1) * slide.stride + slide.span
        first = minimum(maximum(left, 0), right) if slide.before else left
        stop = maximum(minimum(right, source.shape[3]), first) if slide.after else right
        for tap, row in self.rows.taps(code, stretch.y, source.shape[2]):
            line = frame.scratch.to(INT16) + (tap * self.row_pitch - left * self.depth)

            def pad(start: Int, end: Int, line: Pointer = line) -> None:
                for i in code.loop(start * self.depth, end * self.depth, zeros.lanes):
                    (line + i).store(zeros)

            if slide.before:
                pad(left, first)
            start = source.at(stretch.n, stretch.group * self.depth, row, first)
            self._copy(source, start, stop - first, line + first * self.depth)
            if slide.after:
                pad(stop, right)

    def _copy(self, source: View, start: Pointer, columns: Int, to: Pointer) -> None:
        code, lanes, (_, along, _, across) = to.code, 2 * self.tile.lanes, source.strides

        def move(target: Int, offset: Int, count: int = lanes, stride: Int = 1) -> None:
            found = (start + offset).load(lanes, count, stride)
            (to + target).store(found.to(INT16) - self.input_zero)

        is_flat = known(across, self.depth) and (self.depth == 1 or known(along, 1))
        size = columns * self.depth
        for whole in code.either(is_flat and size >= lanes):
            if whole:
                for i in code.loop(0, size - lanes, lanes):
                    move(i, i)
                move(size - lanes, size - lanes)
                continue
            for x in code.loop(columns):
                for c, count in blocks(code, Span(0, self.depth), self.depth, lanes):
                    move(x * self.depth + c, x * across + c * along, count, along)

    def _tile(
        self, frame: Frame, stretch: _Stretch, block: tuple[Int, int], run: tuple[Int, int]
    ) -> None:
        code, lanes, (first, count), (x, length) = frame.code, self.tile.lanes, block, run
        parts, fields = vectors_of(count, lanes), self.fields
        skipped = stretch.group * padded(self.filters, lanes) + first
        table = frame.weights[0].to(INT32) + skipped * fields
        panel = frame.weights[1].to(self.stored) + skipped * (2 * self.steps)

        def field(number: int) -> list[Val]:
            return [(table + (c * fields + number * lanes)).load(lanes) for c, _ in parts]

        sums, pitch = Sums(field(self.finish.fields), length), self.columns.stride * self.depth
        corner = frame.scratch.to(INT16) + (x - stretch.columns.start) * pitch
        for tap, _ in self.rows.taps(code, stretch.y, frame.input(0).shape[2]):
            for line in code.loop(self.lines):
                start = corner + (tap * self.row_pitch + line * self.columns.dilation * self.depth)
                rows = panel + (tap * self.lines + line) * (2 * self.pairs * sums.width)
                for k in unrolled(code, self.pairs, 2 * length * len(parts)):
                    pixels = [start + (2 * k + i * pitch) for i in range(length)]
                    self._step(sums, pixels, rows + 2 * k * sums.width)
        numbers = [field(number) for number in range(self.finish.fields)]
        found = [
            Piece(total, [row[j] for row in numbers], i, *parts[j])
            for i in range(length)
            for j, total in enumerate(sums[i])
        ]
        at = (stretch.n, stretch.group * self.filters + first, stretch.y, x)
        self.finish.store(frame, at, found)

    def _step(self, sums: Sums, pixels: list[Pointer], row: Pointer) -> None:
        size = 2 * sums.lanes
        weights = [(row + j).load(size).to(INT16) for j in range(0, 2 * sums.width, size)]
        for i, pixel in enumerate(pixels):
            pair = pixel.to(INT32).reload().splat(sums.lanes).bits_as(INT16)
            terms = zip(sums[i], weights, strict=True)
            sums[i] = [total + paired_products(pair, weight) for total, weight in terms]
