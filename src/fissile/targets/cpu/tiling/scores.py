"""The scores of a block of attention's queries, in scratch: their masks, and their softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fissile.ir.types import FLOAT32
from fissile.ops.expression import Expr, argument
from fissile.targets.cpu.dsl import (
    Code,
    Int,
    Pointer,
    Val,
    Variable,
    known,
    maximum,
    minimum,
    select,
)
from fissile.targets.cpu.frame import Range, TensorView
from fissile.targets.cpu.functions import maths
from fissile.targets.cpu.functions.lowering import lower
from fissile.targets.cpu.nests.nest import VectorSpan, strips, times
from fissile.targets.cpu.nests.shuffles import part_of, side_by_side
from fissile.targets.cpu.tiling.accumulators import Accumulators
from fissile.targets.cpu.tiling.loops import runs
from fissile.targets.cpu.tiling.tile import RegisterTile

_UNCHANGED = argument(0, FLOAT32)
_ROWS_TOGETHER = 3
"""Softmax takes this many rows at once, to hide the latency of each one's maximum and sum."""


@dataclass(frozen=True)
class ScoreMaps:
    """The expressions of an `Attention`, whose arguments are a score and then the masks."""

    before: Expr
    after: Expr
    hides: Expr | None
    by_key: tuple[bool, ...]
    """For each mask, whether it changes from one key to the next."""


def row_tiles(code: Code, count: Int, longest: int) -> Iterator[list[Int]]:
    """Loops over rows in tiles. If `count` is not known, a short tile repeats its last row."""
    if isinstance(count, int):
        for first, length in runs(code, Range(0, count), longest):
            yield [first + i for i in range(length)]
        return
    for first in code.loop(0, count, longest):
        yield [first, *(minimum(first + i, count - 1) for i in range(1, longest))]


class ScoreBlock:
    """`count` rows of scores, each of which is followed by the factor that is still owed to it.

    `masks` are matrices with a row for each of these rows, and a column for each of the `keys`.
    """

    def __init__(
        self,
        maps: ScoreMaps,
        masks: Sequence[TensorView],
        start: Pointer,
        count: Int,
        keys: Int,
    ) -> None:
        self._maps, self._masks, self._start, self._code = maps, masks, start, start.code
        self._lanes = lanes = start.code.machine.lanes
        self._span = (keys + (lanes - 1)) // lanes * lanes
        self.count = count
        self.keys = Range(0, keys) if maps.hides is None else self._visible(maps.hides, keys)
        """The keys that are scored. They start at a whole vector."""

    def line(self, row: Int) -> Pointer:
        return self._start + row * (self._span + self._lanes)

    def factor(self, row: Int) -> Pointer:
        return self.line(row) + self._span

    def _visible(self, hides: Expr, keys: Int) -> Range:
        """The vectors from the first that any row sees to the last.

        A row that sees none takes them all, because its softmax is then among the hidden scores.
        """
        code, lanes = self._code, self._lanes
        start, stop = code.counter(keys), code.counter(0)
        are_rows_alike = all(known(mask.strides[0], 0) for mask in self._masks)
        for row in code.loop(1 if are_rows_alike else self.count):
            end = code.counter(0)
            for (part,) in strips(code, keys, lanes):
                seen = ~self._mapped(hides, None, row, part)
                if not known(part.filled, lanes):
                    seen &= self._start.mask(lanes, part.filled)
                with code.when(seen.any()):
                    start.value = code.index(minimum(start.value, part.first))
                    end.value = code.index(part.first + part.filled)
            is_blind = end.value.equals(0)
            start.value = select(is_blind, 0, start.value)
            stop.value = select(is_blind, keys, maximum(stop.value, end.value))
        return Range(start.value, stop.value)

    def _mapped(self, body: Expr, score: Val | None, row: Int, part: VectorSpan) -> Val:
        def operand(position: int) -> Val:
            if position == 0:
                assert score is not None
                return score
            mask = self._masks[position - 1]
            stride = mask.strides[1] if self._maps.by_key[position - 1] else 0
            start = mask.at(row, 0) + times(part.first, stride)
            return start.load(self._lanes, part.filled, stride)

        return lower(body, operand, self._code, self._lanes).splat(self._lanes)

    def softmax(self, summing: RegisterTile) -> None:
        """Replaces the scores with what, times each row's factor, are the probabilities."""
        together = 1 if self._code.machine.is_microcontroller else _ROWS_TOGETHER
        for rows in row_tiles(self._code, self.count, together):
            self._softmax(rows, summing)

    def _softmax(self, rows: Sequence[Int], summing: RegisterTile) -> None:
        code, lanes, maps = self._code, self._lanes, self._maps

        def masked(scores: list[Val], part: VectorSpan) -> list[Val]:
            values = [
                self._mapped(maps.before, *each, part) for each in zip(scores, rows, strict=True)
            ]
            if known(part.filled, lanes):
                return values
            return [select(self._start.mask(lanes, part.filled), x, -math.inf) for x in values]

        def powers(scores: list[Val], _: VectorSpan) -> list[Val]:
            lowered = side_by_side([x - top for x, top in zip(scores, tops, strict=True)])
            wide = map(maths.exp_nonpositive, lowered)
            return [part_of(x, first, lanes) for x in wide for first in range(0, x.lanes, lanes)]

        # A NaN need not win here: it spoils the sum.
        maxima = [Variable(code.constant(-math.inf, FLOAT32, lanes)) for _ in rows]
        for values in self._update(rows, masked):
            for largest, value in zip(maxima, values, strict=True):
                largest.value = maximum(largest.value, value)
        tops = [_across(largest.value, maximum) for largest in maxima]
        sums = Accumulators.of(code, summing, len(rows), lanes)
        # The last vector is filled with -inf by now, so it needs no code of its own.
        for values in self._update(rows, powers, is_padded=True):
            for (total,), value in zip(sums.running, values, strict=True):
                total.value += value
            sums.count_terms(1)
        # A sum is 0 only if there are no keys.
        totals = [_across(sums.results(i)[0], Val.__add__) for i in range(len(rows))]
        factors = [1 / select(total.equals(0), 1.0, total) for total in totals]

        def finished(powers: list[Val], part: VectorSpan) -> list[Val]:
            each = zip(powers, factors, rows, strict=True)
            return [self._mapped(maps.after, x * factor, row, part) for x, factor, row in each]

        if maps.after != _UNCHANGED:
            for _ in self._update(rows, finished):
                pass
        for row, factor in zip(rows, factors, strict=True):
            self.factor(row).store(factor if maps.after == _UNCHANGED else factor.like(1))

    def _update(
        self,
        rows: Sequence[Int],
        change: Callable[[list[Val], VectorSpan], list[Val]],
        is_padded: bool = False,
    ) -> Iterator[list[Val]]:
        """Changes a vector of each row at a time, and yields the new ones. A row may come twice."""
        code, lanes, size, lines = (
            self._code,
            self._lanes,
            self.keys.size,
            [self.line(row) for row in rows],
        )
        whole = ([VectorSpan(first, lanes)] for first in code.loop(0, size, lanes))
        for (span,) in whole if is_padded else strips(code, size, lanes):
            part = VectorSpan(self.keys.start + span.first, span.filled)
            places = [line + part.first for line in lines]
            values = change([place.load(lanes) for place in places], part)
            for place, value in zip(places, values, strict=True):
                place.store(value)
            yield values


def _across(vector: Val, combine: Callable[[Val, Val], Val]) -> Val:
    """All lanes combined, in every lane."""
    distance = vector.lanes // 2
    while distance:
        vector = combine(vector, vector.shuffle([i ^ distance for i in range(vector.lanes)]))
        distance //= 2
    return vector
