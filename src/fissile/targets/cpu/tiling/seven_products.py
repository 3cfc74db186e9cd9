"""The product of 2x2 blocks in scratch, by Winograd's form of Strassen's algorithm.

The left blocks are the upper and lower pixels by the two halves of a K block, and the right ones
are those halves by two panels. Pixels are upper and lower by turns, a tile's height at a time, and
two that are that far apart make a pair. Differences of weights are formed inside the tiles of the
step before the one that reads them, where that costs almost nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain, product
from typing import NamedTuple

from fissile.arithmetic import ceil_div
from fissile.ir.types import BOOL, FLOAT32, INT32
from fissile.targets.cpu.dsl import Bool, Int, Pointer, Val, Variable, minimum, select
from fissile.targets.cpu.tiling.accumulators import Accumulators, one_each
from fissile.targets.cpu.tiling.balance import BalanceTest
from fissile.targets.cpu.tiling.prefetch import L1, LINE, Prefetcher, prefetch_range
from fissile.targets.cpu.tiling.tile import RegisterTile

A = IntEnum("A", "A11 A12 A21 A22 S1 S2 S3 S4", start=0)
"""The blocks of the input, and then sums of them."""
B = IntEnum("B", "B11 B21 B12 B22 T U", start=0)
"""The blocks of the weights in their packed order, and then two buffers for differences of them."""
C = IntEnum("C", "C11 C12 C21 C22 SHARED ZERO", start=0)
"""The blocks of the result, what both C12 and C22 still lack, and zeros."""


class _Step(NamedTuple):
    """Computes `to = start + left @ right`, and meanwhile prepares weights for later steps."""

    to: int
    start: int
    left: int
    right: int
    ahead: int
    """The block of weights to prefetch. Those of the next two panels count on from 4."""
    formed: int = 0
    """If not 0, the buffer to fill with `plus - minus`."""
    plus: int = 0
    minus: int = 0


_SEVEN = (
    _Step(C.C11, C.ZERO, A.A11, B.B11, B.B22, B.T, B.B12, B.B11),
    _Step(C.SHARED, C.ZERO, A.S1, B.T, B.B12, B.U, B.B22, B.T),
    _Step(C.C12, C.C11, A.S2, B.U, B.B21, B.T, B.B22, B.B12),
    _Step(C.C22, C.C12, A.S3, B.T, B.B21, B.U, B.B21, B.U),
    _Step(C.C21, C.C22, A.A22, B.U, B.B22),
    _Step(C.C12, C.C12, A.S4, B.B22, 4 + B.B11),
    _Step(C.C11, C.C11, A.A12, B.B21, 4 + B.B12),
)
_EIGHT = tuple(
    _Step(2 * i + j, 2 * i + j if k else C.ZERO, 2 * i + k, 2 * j + k, 2 * j + k + 1 + i)
    for j, k, i in product(range(2), repeat=3)
)
"""The usual products, which keep pixels, filters and input channels apart."""
_UNROLLED = 4


@dataclass(frozen=True)
class BlockShape:
    """The sizes of the blocks: up to so many `pairs` of pixels, by `half` a K block, by a tile."""

    pairs: int
    half: int
    tile: RegisterTile

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The floats in a block of A, of B and of C. Padding spreads blocks over the cache sets."""
        width, line = self.tile.channels, LINE // 4
        return self.pairs * self.half + line, self.half * width, self.pairs * width + line

    @property
    def scratch_bytes(self) -> int:
        a, b, c = self.sizes
        return 4 * (len(A) * a + 2 * b + len(C) * c + self.pairs) + 2 * 8 * self.pairs


class BlockProduct:
    """The blocks for so many `pixels`. Each tile takes eight products if it cannot take seven."""

    def __init__(self, shape: BlockShape, scratch: Pointer, pixels: Int) -> None:
        self._code, self._tile, self._half = scratch.code, shape.tile, shape.half
        self._a_size, self._b_size, self._c_size = shape.sizes
        self._a_start = scratch.to(FLOAT32)
        self._buffers = self._a_start + len(A) * self._a_size
        self._c_start = self._buffers + 2 * self._b_size
        self._is_unbalanced = self._c(len(C), 0).to(INT32)
        self._addresses = (self._is_unbalanced + shape.pairs).to(self._code.word)
        self._pixels, self._tiles = pixels, ceil_div(pixels, 2 * shape.tile.pixels)
        self._pairs = self._tiles * shape.tile.pixels
        self._zero(self._c(C.ZERO, 0), self._pairs * shape.tile.channels)

    def _a(self, block: Int, pair: Int) -> Pointer:
        return self._a_start + (block * self._a_size + pair * self._half)

    def _b(self, panels: Pointer, block: Val) -> Pointer:
        start = panels.unless(block >= B.T, self._buffers + -B.T * self._b_size)
        return start + block * self._b_size

    def _c(self, block: Int, pair: Int) -> Pointer:
        return self._c_start + (block * self._c_size + pair * self._tile.channels)

    def _zero(self, start: Pointer, count: Int) -> None:
        for i in self._code.loop(0, count, self._tile.lanes):
            (start + i).store(self._code.constant(0, FLOAT32, self._tile.lanes))

    def locate(self, pixel: Int, start: Pointer) -> None:
        """Notes where a pixel's K block begins, for `pack`."""
        self._addresses[pixel] = start.address()

    def _starts(self, pair: Int) -> list[Pointer]:
        """The K blocks of a pair. The last pixel stands in for those that fill the last tile."""
        height = self._tile.pixels
        upper = pair + pair // height * height
        pixels = (minimum(pixel, self._pixels - 1) for pixel in (upper, upper + height))
        return [self._code.pointer(self._addresses[pixel], FLOAT32) for pixel in pixels]

    def pack(self, stride: Int, energies: Pointer) -> Val:
        """Fills A from channels that are `stride` apart. Tells whether any pair is unbalanced."""
        found = Variable(self._code.constant(0, BOOL))
        for pair in self._code.loop(self._pairs):
            fails = self._pack_pair(pair, stride, energies)
            self._is_unbalanced[pair] = fails.to(INT32)
            found.value |= fails
        return found.value

    def _pack_pair(self, pair: Int, stride: Int, energies: Pointer) -> Val:
        lanes, halves, test = (
            self._tile.lanes,
            (0, self._half),
            BalanceTest(self._code, self._tile.lanes),
        )
        pixels, following = self._starts(pair), self._starts(pair + 1)
        for k in self._code.loop(0, self._half, lanes):
            offsets = [(k + half) * stride for half in halves]
            a11, a12, a21, a22 = (
                (x + at).load(lanes, stride=stride) for x in pixels for at in offsets
            )
            for start, at in product(following, offsets):
                (start + at).prefetch(L1)
            s1 = a21 + a22
            s2 = s1 - a11
            for block, value in zip(
                A, (a11, a12, a21, a22, s1, s2, a11 - a21, a12 - s2), strict=True
            ):
                (self._a(block, pair) + k).store(value)
            test.add((a11, a12), (a21, a22), [(energies + k + half).load(lanes) for half in halves])
        return test.fails()

    def multiply(self, panels: Pointer, all_take_eight: Val, some_take_eight: Val) -> None:
        """Fills C for two panels. The steps are a table, so that all share one tile's code."""
        code, tile, width = self._code, self._tile, len(_Step._fields)
        numbers = list(chain(*_SEVEN, *_EIGHT))
        table = code.stack(INT32, len(numbers))
        table.store(code.vector(numbers, INT32))
        some_take_eight |= all_take_eight | self._lacks_lower(self._pairs - tile.pixels)
        last = len(_SEVEN) + select(some_take_eight, len(_EIGHT), 0)
        for number in code.loop(select(all_take_eight, len(_SEVEN), 0), last):
            fields = (code.index(table[number * width + i]) for i in range(width))
            to, start, left, right, ahead, *formed = fields
            buffer, plus, minus = (self._b(panels, block) for block in formed)
            difference = _Difference(buffer, plus, minus, formed[0] > 0, self._b_size)
            turns = self._tiles * (self._half // _UNROLLED)
            prefetcher = Prefetcher(panels + ahead * self._b_size, self._b_size, turns)
            for pair in code.loop(0, self._pairs, tile.pixels):
                takes_eight = ((self._is_unbalanced + pair).load(tile.pixels) > 0).any()
                takes_eight |= all_take_eight | self._lacks_lower(pair)
                is_needless = (left >= A.A21) & self._lacks_lower(pair)
                with code.when(takes_eight.equals(number >= len(_SEVEN)) & ~is_needless):
                    old, new = self._c(start, pair), self._c(to, pair)
                    found = self._product(
                        self._a(left, pair), self._b(panels, right), difference, prefetcher
                    )
                    for i, total in enumerate(found):
                        (new + i * tile.lanes).store(
                            total + (old + i * tile.lanes).load(tile.lanes)
                        )
                    with code.when(takes_eight):
                        self._zero(self._c(C.SHARED, pair), tile.pixels * tile.channels)
            with code.repeat_while(difference.is_unfinished):
                difference.advance()

    def _lacks_lower(self, pair: Int) -> Bool:
        """Whether the tile from this pair on has only upper pixels, which need four products."""
        return 2 * pair + self._tile.pixels >= self._pixels

    def _product(
        self, left: Pointer, right: Pointer, difference: _Difference, prefetcher: Prefetcher
    ) -> Iterator[Val]:
        """The sums of one tile, by pixel and then by vector."""
        code, tile = self._code, self._tile
        sums = Accumulators.of(code, tile, tile.pixels, tile.channels)
        # A difference has a whole number of vectors for each turn, so it never ends within a tile.
        for is_forming in code.either(difference.is_unfinished()):
            for first in code.loop(0, self._half, _UNROLLED):
                for k in (first + i for i in range(_UNROLLED)):
                    elements = one_each(left + k + i * self._half for i in range(tile.pixels))
                    sums.step(elements, [sums.row(right + k * tile.channels)])
                prefetcher.advance()
                following = left + (first + self._half) * tile.pixels
                prefetch_range(following, _UNROLLED * tile.pixels, L1)
                if is_forming:
                    difference.advance()
        return chain(*(sums.results(i) for i in range(tile.pixels)))

    def results(self, pixel: Val) -> list[Val]:
        """The vectors of one pixel, across both panels."""
        lanes, height = self._tile.lanes, self._tile.pixels
        pair, row = pixel // (2 * height) * height + pixel % height, (pixel // height & 1) * 2
        left, right, shared = (
            [(self._c(block, pair) + i * lanes).load(lanes) for i in range(self._tile.vectors)]
            for block in (row, row + 1, C.SHARED)
        )
        return left + [a + b for a, b in zip(right, shared, strict=True)]


class _Difference:
    """Stores `plus - minus` if it `is_wanted`, a vector at a time."""

    def __init__(
        self, to: Pointer, plus: Pointer, minus: Pointer, is_wanted: Val, size: int
    ) -> None:
        self._to, self._plus, self._minus, self._size = to, plus, minus, size
        self._done = Variable(select(is_wanted, 0, size))

    def is_unfinished(self) -> Val:
        return self._done.value < self._size

    def advance(self) -> None:
        i, lanes = self._done.value, self._to.code.machine.lanes
        (self._to + i).store((self._plus + i).load(lanes) - (self._minus + i).load(lanes))
        self._done.value = i + lanes
