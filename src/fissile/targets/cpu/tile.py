"""The register tile that convolutions, matrix products and Winograd's inner product share.

A tile holds the sums of a few pixels by a few vectors of output channels. Each step broadcasts one
input element for each pixel, and multiplies it by a row of a panel: the weights of those channels,
packed in the order in which they are read.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fissile.ir.types import FLOAT32, FLOAT64, Array, DType
from fissile.targets.cpu.dsl import Code, Int, Pointer, Val, Variable, minimum, multiply_add
from fissile.targets.cpu.frame import Span
from fissile.targets.cpu.lookahead import Lookahead
from fissile.targets.cpu.machine import Machine
from fissile.targets.cpu.narrow import NARROW, load_weights

FROM_L2, UNFOLD = 2.55, 3
"""Cycles: for a vector of weights that is not in L1, and to add up two vectors of folded sums."""
OVERLAP = 0.08
"""The share of the cheaper of loads and multiply-adds that the dearer does not hide."""
_LEAST_UNIT = 4
"""Fewer channels in a vector of sums pay only where the whole layer has hardly more."""


@dataclass(frozen=True)
class Tile:
    pixels: int
    vectors: int
    lanes: int
    fold: int = 1
    """How many input elements one step takes. Each channel then has that many lanes of partial
    sums, so that few channels fill whole vectors, and one broadcast feeds more multiply-adds."""
    stored: DType = FLOAT32
    """The elements of its panels: float32, or `NARROW`."""

    @property
    def unit(self) -> int:
        """Channels in one vector of sums."""
        return self.lanes // self.fold

    @property
    def channels(self) -> int:
        return self.vectors * self.unit

    def __str__(self) -> str:
        return (
            f"{self.pixels}x{self.channels}"
            + f"/{self.fold}" * (self.fold > 1)
            + " bf16" * (self.stored == NARROW)
        )

    def step_cycles(
        self, pixels: int | None, channels: int, sharing: int = 1, in_l1: bool = False
    ) -> float:
        """For one input element of each pixel in a row, or of one in a long row, at all channels.

        `sharing` is how many taps of a window use each element that is loaded.
        """

        def cycles(length: int, vectors: int) -> float:
            # Two multiply-adds and one wide load a cycle, and four cycles of latency.
            products, loads = length * vectors / 2, (length - 1) / sharing + 1 + vectors
            return (
                vectors
                and max(products, loads, 4, 0 if in_l1 else FROM_L2 * vectors)
                + OVERLAP * min(products, loads)
                + 0.1
            )

        runs = {self.pixels: 1} if pixels is None else run_lengths(pixels, self.pixels)
        full, rest = divmod(-(-channels // self.unit), self.vectors)
        total = sum(
            count * (full * cycles(n, self.vectors) + cycles(n, rest)) for n, count in runs.items()
        )
        return total / self.fold / (self.pixels if pixels is None else 1)

    def sum_cycles(
        self, machine: Machine, channels: int, pixels: int | None, depth: Depth
    ) -> float:
        """As `step_cycles`, for whole sums."""
        panel = 4 * depth.steps * self.channels
        held = (self.pixels + depth.taps) * self.vectors < machine.registers
        steps = depth.steps * self.step_cycles(
            pixels,
            channels,
            depth.taps if held else 1,
            4 * depth.steps * channels < machine.l1 // 2,
        )
        # A panel shares L2 with the next, which is on its way, and with the input.
        if 0 < machine.l2 * 0.4 < panel:
            steps *= 1.3
        stores = -(-channels // self.channels) * -(-self.channels // self.lanes)
        return steps + (pixels or 1) * stores * UNFOLD * self._unfoldings

    @property
    def _unfoldings(self) -> int:
        """How many pairs of vectors are added up to give one of finished sums."""
        vectors = self.fold if self.unit >= _LEAST_UNIT else self.vectors
        return sum(-(-vectors // 2**n) for n in range(1, self.fold.bit_length()))


class Depth(NamedTuple):
    """What a tile sums over."""

    steps: int = 1
    adjacent: int = 1
    """How many of those elements in a row are neighbours in memory."""
    taps: int = 1
    """How many neighbouring pixels use each."""


@lru_cache(maxsize=1024)
def choose_tile(
    machine: Machine,
    channels: int,
    pixels: int | None,
    longest: int = 16,
    depth: Depth | None = None,
) -> Tile:
    """The quickest tile for rows of `pixels`, or for long rows of any length."""
    tiles, depth = [], depth or Depth()
    least_unit = 1 if channels < 2 * _LEAST_UNIT and machine.l2 else _LEAST_UNIT
    for fold in (1, 2, 4, 8, 16):
        fits = fold == 1 or (fold * least_unit <= machine.lanes and depth.adjacent % fold == 0)
        for vectors in range(1, min(-(-channels * fold // machine.lanes), 8) + 1) if fits else ():
            # One register holds the pixel, and one each of the weights.
            most = min((machine.registers - 1 - vectors) // vectors, longest, pixels or longest)
            tiles += [Tile(n, vectors, machine.lanes, fold) for n in range(most, most // 2, -1)]
    return min(tiles, key=lambda tile: tile.sum_cycles(machine, channels, pixels, depth))


def run_lengths(total: int, longest: int) -> dict[int, int]:
    """As few runs as cover `total`: how many of each length. Lengths differ by one at most."""
    count = -(-total // longest)
    short, extra = divmod(total, count) if count else (0, 0)
    return {length: n for length, n in ((short + 1, extra), (short, count - extra)) if n}


def runs(code: Code, span: Span, longest: int) -> Iterator[tuple[Int, int]]:
    """Loops over a span in runs. Yields the start and the length, once for each length."""
    start, stop = span
    if isinstance(start, int) and isinstance(stop, int):
        for length, times in run_lengths(stop - start, longest).items():
            end = start + length * times
            yield from ((x, length) for x in code.loop(start, end, length))
            start = end
        return
    position = code.counter(start)
    for length in dict.fromkeys([longest, max(round(longest**0.5), 1), 1]):
        with code.repeat_while(lambda n=length: position.value + n <= stop):  # type: ignore[misc]
            yield position.value, length
            position.value += length


def pieces(code: Code, span: Span, size: int) -> Iterator[Span]:
    """Loops over a span in pieces of `size`, with a shorter one last."""
    for start in code.loop(*span, size):
        yield Span(start, start + 1 if size == 1 else minimum(start + size, span.stop))


def blocks(code: Code, span: Span, total: int, size: int) -> Iterator[tuple[Int, int]]:
    """Loops over a span of `total` channels in blocks. Only the very last may be short."""
    whole = total - total % size
    if whole:
        yield from ((c, size) for c in code.loop(span.start, minimum(span.stop, whole), size))
    if whole < total:
        for reached in code.either(span.stop > whole):
            if reached:
                yield whole, total - whole


def unrolled(
    code: Code, count: int, products: int, ahead: Sequence[Lookahead] = (), rows: int = 1
) -> Iterator[Int]:
    """The inner loop, over `count` steps of so many `products`. Short ones go several at once.

    Each step reads so many `rows` of a panel, and what is fetched `ahead` keeps pace with them.
    """
    most = 64 // products if code.machine.l2 else 1
    together = next(n for n in (4, 3, 2, 1) if n <= max(most, 1) and count % n == 0)
    for first in code.loop(0, count, together):
        yield from (first + i for i in range(together))
        for stream in ahead:
            stream.advance(together * rows)


def vectors_of(channels: int, lanes: int) -> list[tuple[int, int]]:
    """The offset of each vector in a block, and how many of its lanes count."""
    return [(first, min(lanes, channels - first)) for first in range(0, channels, lanes)]


def padded(channels: int, lanes: int) -> int:
    return -(-channels // lanes) * lanes


def pack_panels(matrix: Array, tile: Tile) -> Array:
    """[..., steps, channels] as panels: [..., block, step, channel in block], flattened per matrix.

    Channels are padded with zeros to whole vectors, so block `c` starts at `c * steps`. With
    a fold, each channel has that many consecutive steps side by side.
    """
    *batch, steps, channels = matrix.shape
    packed = np.zeros((*batch, steps * padded(channels, tile.unit)), matrix.dtype)
    folded = (*batch, steps // tile.fold)
    for first in range(0, channels, tile.channels):
        part = matrix[..., first : first + tile.channels]
        width = padded(part.shape[-1], tile.unit)
        panel = packed[..., first * steps : (first + width) * steps]
        rows = panel.reshape(*folded, width, tile.fold).swapaxes(-1, -2)
        rows[..., : part.shape[-1]] = part.reshape(*folded, tile.fold, part.shape[-1])
    return packed


class Sums:
    """The accumulators of one tile."""

    def __init__(self, first: Sequence[Val], pixels: int, fold: int = 1) -> None:
        self.lanes, self.fold = first[0].lanes, fold
        self._sums = [[Variable(start) for start in first] for _ in range(pixels)]

    @staticmethod
    def zeros(code: Code, pixels: int, channels: int, lanes: int, dtype: DType = FLOAT32) -> Sums:
        return Sums([code.constant(0, dtype, lanes)] * -(-channels // lanes), pixels)

    @staticmethod
    def of(code: Code, tile: Tile, pixels: int, channels: int) -> Sums:
        """Zeros, folded as the tile is."""
        zero = code.constant(0, FLOAT32, tile.lanes)
        return Sums([zero] * -(-channels // tile.unit), pixels, tile.fold)

    @property
    def width(self) -> int:
        """Elements in a row of this tile's panel."""
        return len(self._sums[0]) * self.lanes

    def __getitem__(self, pixel: int) -> list[Val]:
        """One pixel's sums, with a lane for each channel."""
        sums = [total.value for total in self._sums[pixel]]
        even, odd = range(0, 2 * self.lanes, 2), range(1, 2 * self.lanes, 2)
        for _ in range(self.fold.bit_length() - 1):
            seconds: list[Val | float] = [*sums[1::2], 0]
            pairs = zip(sums[::2], seconds, strict=False)
            sums = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in pairs]
        return sums

    def __setitem__(self, pixel: int, values: Sequence[Val]) -> None:
        for total, value in zip(self._sums[pixel], values, strict=True):
            total.value = value

    def step(self, pixels: Sequence[Pointer], row: Pointer) -> None:
        """Adds each pixel's element times one row of the panel."""
        self.window_step([(pixel, [(i, 0)], 1) for i, pixel in enumerate(pixels)], [row])

    def window_step(
        self,
        elements: Sequence[tuple[Pointer, Sequence[tuple[int, int]], Int]],
        rows: Sequence[Pointer],
    ) -> None:
        """Several steps that share elements.

        Each element comes with the (pixel, row) that use it, and the stride of its fold.
        """
        vectors = len(self._sums[0])
        together = (len(self._sums) + len(rows)) * vectors < rows[0].code.machine.registers
        for held in [range(len(rows))] if together else [[row] for row in range(len(rows))]:
            weights = {
                row: [load_weights(rows[row] + j * self.lanes, self.lanes) for j in range(vectors)]
                for row in held
            }
            for pointer, uses, stride in elements:
                wanted = [(pixel, row) for pixel, row in uses if row in weights]
                element = self._broadcast(pointer, stride) if wanted else None
                for pixel, row in wanted:
                    assert element is not None
                    for total, weight in zip(self._sums[pixel], weights[row], strict=True):
                        total.value = multiply_add(element, weight, total.value)

    def _broadcast(self, pointer: Pointer, stride: Int) -> Val:
        if self.fold == 1:
            return pointer.reload().splat(self.lanes)
        if self.fold == 2 and isinstance(stride, int) and stride == 1:
            return pointer.to(FLOAT64).reload().splat(self.lanes // 2).bits_as(FLOAT32)
        # As `reload`, which at this width would not become one instruction with the broadcast.
        pointer.code.statement('fence syncscope("singlethread") seq_cst')
        elements = pointer.load(self.fold, stride=stride)
        return elements.shuffle([lane % self.fold for lane in range(self.lanes)])
