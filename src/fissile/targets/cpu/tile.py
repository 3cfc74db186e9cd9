"""The register tile that convolutions, matrix products and Winograd's inner product share.

A tile holds the sums of a few pixels by a few vectors of output channels. Each step broadcasts one
input element for each pixel, and multiplies it by a row of a panel: the weights of those channels,
packed in the order in which they are read.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fissile.ir.types import FLOAT32, Array, DType
from fissile.targets.cpu.dsl import Code, Int, Pointer, Val, Variable, minimum, multiply_add
from fissile.targets.cpu.frame import Span
from fissile.targets.cpu.machine import Machine

LINE = 64
"""Bytes in a cache line."""


@dataclass(frozen=True)
class Tile:
    pixels: int
    vectors: int
    lanes: int

    @property
    def channels(self) -> int:
        return self.vectors * self.lanes

    def __str__(self) -> str:
        return f"{self.pixels}x{self.channels}"

    def step_cycles(self, pixels: int | None, channels: int) -> float:
        """For one step over a row of `pixels`, or for each pixel of a long row, at all channels."""
        runs = [self.pixels] if pixels is None else run_lengths(pixels, self.pixels)
        full, rest = divmod(-(-channels // self.lanes), self.vectors)
        cycles = sum(full * _cycles(n, self.vectors) + (rest and _cycles(n, rest)) for n in runs)
        return cycles / self.pixels if pixels is None else cycles


def _cycles(pixels: int, vectors: int) -> float:
    """Two multiply-adds and two loads a cycle, four cycles of latency, and weights from L2."""
    return max(pixels * vectors / 2, (pixels + vectors) / 1.7, 4) + 0.3 * vectors + 0.3


def choose_tile(machine: Machine, channels: int, pixels: int | None, longest: int = 16) -> Tile:
    """The quickest tile for rows of `pixels`, or for long rows of any length."""
    tiles = []
    for vectors in range(1, min(-(-channels // machine.lanes), 8) + 1):
        # One register holds the pixel, and one each of the weights.
        most = min((machine.registers - 1 - vectors) // vectors, longest, pixels or longest)
        tiles += [Tile(n, vectors, machine.lanes) for n in range(most, most // 2, -1)]
    return min(tiles, key=lambda tile: tile.step_cycles(pixels, channels))


def run_lengths(total: int, longest: int) -> list[int]:
    """As few runs as cover `total`, with lengths that differ by one at most."""
    count = -(-total // longest)
    short, extra = divmod(total, count) if count else (0, 0)
    return [short + 1] * extra + [short] * (count - extra)


def runs(code: Code, span: Span, longest: int) -> Iterator[tuple[Int, int]]:
    """Loops over a span in runs. Yields the start and the length, once for each length."""
    start, stop = span
    if isinstance(start, int) and isinstance(stop, int):
        lengths = run_lengths(stop - start, longest)
        for length in dict.fromkeys(lengths):
            end = start + length * lengths.count(length)
            yield from ((x, length) for x in code.loop(start, end, length))
            start = end
        return
    position = code.counter(start)
    for length in dict.fromkeys([longest, max(round(longest**0.5), 1), 1]):
        with code.repeat_while(lambda n=length: position.value + n <= stop):  # type: ignore[misc]
            yield position.value, length
            position.value += length


def blocks(code: Code, span: Span, total: int, size: int) -> Iterator[tuple[Int, int]]:
    """Loops over a span of `total` channels in blocks. Only the very last may be short."""
    whole = total - total % size
    if whole:
        yield from ((c, size) for c in code.loop(span.start, minimum(span.stop, whole), size))
    if whole < total:
        for reached in code.either(span.stop > whole):
            if reached:
                yield whole, total - whole


def vectors_of(channels: int, lanes: int) -> list[tuple[int, int]]:
    """The offset of each vector in a block, and how many of its lanes count."""
    return [(first, min(lanes, channels - first)) for first in range(0, channels, lanes)]


def padded(channels: int, lanes: int) -> int:
    return -(-channels // lanes) * lanes


def pack_panels(matrix: Array, tile: Tile) -> Array:
    """[..., steps, channels] as panels: [..., block, step, channel in block], flattened per matrix.

    Channels are padded with zeros to whole vectors, so block `c` starts at `c * steps`.
    """
    *batch, steps, channels = matrix.shape
    packed = np.zeros((*batch, steps * padded(channels, tile.lanes)), matrix.dtype)
    for first in range(0, channels, tile.channels):
        part = matrix[..., first : first + tile.channels]
        width = padded(part.shape[-1], tile.lanes)
        panel = packed[..., first * steps : (first + width) * steps].reshape(*batch, steps, width)
        panel[..., : part.shape[-1]] = part
    return packed


class Sums:
    """The accumulators of one tile."""

    def __init__(self, first: Sequence[Val], pixels: int) -> None:
        self.lanes = first[0].lanes
        self._sums = [[Variable(start) for start in first] for _ in range(pixels)]

    @staticmethod
    def zeros(code: Code, pixels: int, channels: int, lanes: int, dtype: DType = FLOAT32) -> Sums:
        return Sums([code.constant(0, dtype, lanes)] * -(-channels // lanes), pixels)

    @property
    def width(self) -> int:
        """Elements in a row of this tile's panel."""
        return len(self._sums[0]) * self.lanes

    def __getitem__(self, pixel: int) -> list[Val]:
        return [total.value for total in self._sums[pixel]]

    def __setitem__(self, pixel: int, values: Sequence[Val]) -> None:
        for total, value in zip(self._sums[pixel], values, strict=True):
            total.value = value

    def step(self, pixels: Sequence[Pointer], row: Pointer) -> None:
        """Adds each pixel's element times one row of the panel."""
        self.window_step([(pixel, [(i, 0)]) for i, pixel in enumerate(pixels)], [row])

    def window_step(
        self, elements: Sequence[tuple[Pointer, Sequence[tuple[int, int]]]], rows: Sequence[Pointer]
    ) -> None:
        """Several steps that share elements. Each element lists the (pixel, row) that use it."""
        vectors = len(self._sums[0])
        together = (len(self._sums) + len(rows)) * vectors < rows[0].code.machine.registers
        for held in [range(len(rows))] if together else [[row] for row in range(len(rows))]:
            weights = {
                row: [(rows[row] + j * self.lanes).load(self.lanes) for j in range(vectors)]
                for row in held
            }
            for pointer, uses in elements:
                wanted = [(pixel, row) for pixel, row in uses if row in weights]
                element = pointer.reload().splat(self.lanes) if wanted else None
                for pixel, row in wanted:
                    assert element is not None
                    for total, weight in zip(self._sums[pixel], weights[row], strict=True):
                        total.value = multiply_add(element, weight, total.value)


class Lookahead:
    """Fetches the next panel into L2 bit by bit, while the tiles of this one are being computed.

    Without it, the first tile of each panel would wait for memory and the others leave it idle.
    """

    def __init__(self, following: Pointer, row_width: int, tiles: Int) -> None:
        self._next = Variable(following)
        self._lines = 1 if not isinstance(tiles, int) else -(-row_width * 4 // (tiles * LINE))
        per_line = LINE // following.dtype.itemsize
        self._step = minimum((row_width + tiles - 1) // tiles, self._lines * per_line)
        self._per_line = per_line

    def step(self) -> None:
        """Call once for each row of the panel that a tile reads."""
        here = self._next.value
        for line in range(self._lines):
            (here + line * self._per_line).prefetch(2)
        self._next.value = here + self._step
