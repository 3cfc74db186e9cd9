"""The inner loop of every register tile, for any format of element.

`Accumulators` holds a tile's vectors of sums. Each `step` loads a row of weights, broadcasts one
input element for each pixel, and multiply-adds them. An `ElementFormat` supplies the instructions.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.types import FLOAT32, FLOAT64
from fissile.targets.cpu.dsl import Code, Int, Pointer, Val, Variable, known, multiply_add, select
from fissile.targets.cpu.dsl.control import forget_loads
from fissile.targets.cpu.frame import Range
from fissile.targets.cpu.tiling.loops import pieces
from fissile.targets.cpu.tiling.prefetch import Prefetcher
from fissile.targets.cpu.tiling.tile import RegisterTile
from fissile.targets.cpu.tiling.weight_formats import load_weights
from fissile.targets.summation import CARRY_EVERY

UNROLLED_PRODUCTS = 64
"""The most multiply-adds in one turn of an unrolled inner loop."""
Operand = TypeVar("Operand")
"""A vector of weights or a broadcast element, in the form that a format multiplies."""


class Element(NamedTuple):
    """The input that one step broadcasts: a number, or the few that one instruction multiplies."""

    start: Pointer
    uses: Sequence[tuple[int, int]]
    """The pixels that read it, each with the row of weights that multiplies it."""
    stride: Int = 1
    filled: int | None = None
    """How many numbers may be read, if that is fewer than an instruction takes."""


def one_each(starts: Iterable[Pointer]) -> list[Element]:
    """One element for each pixel, all for the same row of weights."""
    return [Element(start, [(pixel, 0)]) for pixel, start in enumerate(starts)]


class ElementFormat(Protocol[Operand]):
    """How a tile loads and multiplies one type of number."""

    def load_weights(self, row: Pointer, vector: int) -> Operand:
        """One vector from a row of a packed panel."""

    def broadcast(self, element: Element) -> Operand: ...

    def add(self, total: Val, x: Operand, w: Operand) -> Val:
        """`total` plus the products of `x` and `w`."""

    def operand_registers(self, weights: int) -> int:
        """The registers that a step takes for one element and so many vectors of weights."""
        return weights + 1


@dataclass(frozen=True)
class Float32(ElementFormat[Val]):
    """Float32 inputs, by weights that are stored as float32 or bfloat16."""

    lanes: int
    k_lanes: int = 1
    """As `RegisterTile.k_lanes`."""

    def load_weights(self, row: Pointer, vector: int) -> Val:
        return load_weights(row + vector * self.lanes, self.lanes)

    def broadcast(self, element: Element) -> Val:
        start, stride = element.start, element.stride
        if self.k_lanes == 1:
            return start.reload().splat(self.lanes)
        if self.k_lanes == 2 and known(stride, 1):
            return start.to(FLOAT64).reload().splat(self.lanes // 2).bits_as(FLOAT32)
        # This does the job of `reload`, which at this width would not join the broadcast.
        forget_loads(start.code)
        elements = start.load(self.k_lanes, stride=stride)
        return elements.shuffle([lane % self.k_lanes for lane in range(self.lanes)])

    def add(self, total: Val, x: Val, w: Val) -> Val:
        return multiply_add(x, w, total)


class Accumulators(Generic[Operand]):
    """The sums of one tile: for each pixel, a few vectors that start as `first`.

    If the sum `is_long`, they are carried into totals now and then (see `targets/summation.py`).
    """

    def __init__(
        self, form: ElementFormat[Operand], first: Sequence[Val], pixels: int, is_long: bool = False
    ) -> None:
        self._format, self._code = form, first[0].code
        self.lanes, self.vectors = first[0].lanes, len(first)
        self.running = [[Variable(start) for start in first] for _ in range(pixels)]
        """The vectors that terms are added to, by pixel."""
        self._totals: list[list[Variable[Val]]] = []
        if is_long:
            self._totals = [[Variable(start.like(0)) for start in first] for _ in range(pixels)]
            self._terms = self._code.counter(0)

    @staticmethod
    def of(
        code: Code, tile: RegisterTile, pixels: int, channels: int, first: Sequence[Val] = ()
    ) -> Accumulators[Val]:
        """The accumulators of a float tile, which start from zero unless `first` is given."""
        zeros = [code.constant(0, FLOAT32, tile.lanes)] * ceil_div(channels, tile.vector_channels)
        return Accumulators(Float32(tile.lanes, tile.k_lanes), first or zeros, pixels, tile.is_long)

    @property
    def width(self) -> int:
        """The lanes of one pixel's vectors together."""
        return self.vectors * self.lanes

    def resume(self, pixel: int, values: Sequence[Val]) -> None:
        """Replaces what a pixel's sums start from with the results of earlier terms."""
        for j, value in enumerate(values):
            self.running[pixel][j].value = value.like(0)
            (self._totals or self.running)[pixel][j].value = value

    def results(self, pixel: int) -> list[Val]:
        """One pixel's finished sums, with a lane for each channel."""
        sums = [variable.value for variable in self.running[pixel]]
        if self._totals:
            sums = [a.value + b for a, b in zip(self._totals[pixel], sums, strict=True)]
        k_lanes = self._format.k_lanes if isinstance(self._format, Float32) else 1
        even, odd = range(0, 2 * self.lanes, 2), range(1, 2 * self.lanes, 2)
        for _ in range(k_lanes.bit_length() - 1):
            seconds: list[Val | float] = [*sums[1::2], 0]
            pairs = zip(sums[::2], seconds, strict=False)
            sums = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in pairs]
        return sums

    def loop(
        self,
        count: Int,
        prefetchers: Sequence[Prefetcher] = (),
        rows: int = 1,
        unroll: int = UNROLLED_PRODUCTS,
    ) -> Iterator[Int]:
        """Loops over `count` steps along the inner axis, each of which reads so many `rows`.

        Short steps are unrolled, to at most `unroll` multiply-adds in a turn.
        """
        code, together = self._code, 1
        if isinstance(count, int) and not code.machine.is_microcontroller:
            most = unroll // (rows * len(self.running) * self.vectors)
            together = next(n for n in (4, 3, 2, 1) if n <= max(most, 1) and count % n == 0)
        whole, size = Range(0, count), round_up(ceil_div(CARRY_EVERY, rows), together)
        for piece in pieces(code, whole, size) if self._totals else [whole]:
            for first in code.loop(*piece, together):
                yield from (first + i for i in range(together))
                for prefetcher in prefetchers:
                    prefetcher.advance(together * rows)
            self.count_terms(piece.size * rows)

    def row(self, start: Pointer) -> Iterator[Operand]:
        """A row of a packed panel, for `step`, which loads it only when it is needed."""
        return (self._format.load_weights(start, j) for j in range(self.vectors))

    def step(self, elements: Sequence[Element], rows: Sequence[Iterable[Operand]]) -> None:
        """Adds each element's products. Rows share one load of it, if they all fit in registers."""
        form, numbers = self._format, range(len(rows))
        wanted = len(self.running) * self.vectors + form.operand_registers(len(rows) * self.vectors)
        for held in [numbers] if wanted <= self._code.machine.registers else zip(numbers):
            weights = {row: list(rows[row]) for row in held}
            for element in elements:
                if uses := [(pixel, row) for pixel, row in element.uses if row in weights]:
                    x = form.broadcast(element)
                    for pixel, row in uses:
                        for total, w in zip(self.running[pixel], weights[row], strict=True):
                            total.value = form.add(total.value, x, w)

    def count_terms(self, terms: Int) -> None:
        """Notes that so many terms were added, and carries a long sum if it is time to."""
        if not self._totals:
            return
        self._terms.value += terms
        with self._code.when(self._terms.value >= CARRY_EVERY):
            self._terms.value = self._code.index(0)
            for totals, running in zip(self._totals, self.running, strict=True):
                for total, part in zip(totals, running, strict=True):
                    new = total.value + part.value
                    lost = part.value - (new - total.value)
                    total.value, part.value = new, select(new.intrinsic("fabs") < math.inf, lost, 0)
