"""The loop nest of reductions, softmax and normalisation: a `Reducer` folds axes of the input.

Vectors run along the folded axes if those are dense and long enough. If not, they run across
results, and each lane folds by itself.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

from fissile.arithmetic import ceil_div
from fissile.ir.types import FLOAT32, FLOAT64, INT32
from fissile.targets.cpu.dsl import Code, Int, Pointer, Val, Variable, known, minimum, select
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.nests.nest import (
    Axis,
    VectorSpan,
    continues,
    finish,
    merged,
    moved,
    ordered,
    strips,
    walk,
)
from fissile.targets.cpu.tiling.prefetch import L1, prefetch_range

UNROLL = 4
_SHORT, _BLOCK = 64, 16
"""A float32 sum of more than `_SHORT` additions joins a wider one after every `_BLOCK`.

Equal terms all round the same way, and models that take a variance from raw sums magnify that.
"""
_ROWS_AHEAD = 8
_NEAR = 4
"""Up to this stride, a strided vector costs a few shuffles."""


@dataclass(frozen=True)
class VectorRef:
    """The address of one vector in each operand. The output is first, and the input last."""

    pointers: Sequence[Pointer]
    strides: Sequence[Int]
    lanes: int
    filled: Int
    group: int
    """Which of the vectors that a fold gives belongs to these elements."""
    index: Int
    """The first lane's position along the innermost folded axis."""

    def load(self, operand: int = -1) -> Val:
        return self.pointers[operand].load(self.lanes, self.filled, self.strides[operand])

    def store(self, value: Val) -> None:
        self.pointers[0].store(value, self.filled, self.strides[0])

    def finish(self, epilogue: Epilogue, value: Val) -> None:
        finish(epilogue, value, self.pointers, self.strides, self.filled)


@dataclass(frozen=True)
class Reducer:
    """Makes passes over the elements of one result, or of a few vectors of results."""

    pointers: Sequence[Pointer]
    folded: Sequence[Axis]
    lanes: int
    across: Axis | None = None
    """The kept axis along which vectors run, or None if they run along a folded axis."""
    parts: Sequence[VectorSpan] = ()
    bundle: int = 1
    """How many neighbouring lanes along `across` belong to one result. Each of them gets it."""

    @property
    def code(self) -> Code:
        return self.pointers[0].code

    def results(self) -> Iterator[VectorRef]:
        """Where each of the vectors that a fold gives would be stored."""
        if self.across is None:
            yield VectorRef(self.pointers, (0,) * len(self.pointers), 1, 1, 0, 0)
        else:
            yield from self._across(self.pointers, self.across, 0)

    def firsts(self) -> list[Val]:
        """For each of the vectors that a fold gives, one of the elements behind each lane."""
        leaders = [lane - lane % self.bundle for lane in range(self.lanes)]
        vectors = [ref.load().splat(self.lanes) for ref in self.results()]
        return [vector.shuffle(leaders) if self.bundle > 1 else vector for vector in vectors]

    def _across(self, pointers: Sequence[Pointer], axis: Axis, index: Int) -> Iterator[VectorRef]:
        for group, (first, filled) in enumerate(self.parts):
            at = moved(pointers, axis, first)
            yield VectorRef(at, axis.strides, self.lanes, filled, group, index)

    def _steps(self, line: Sequence[Pointer], size: Int, unroll: int) -> Iterator[list[VectorRef]]:
        inner = self.folded[0]
        if self.across is None:
            for parts in strips(self.code, size, self.lanes, unroll):
                starts = ((moved(line, inner, i), i, filled) for i, filled in parts)
                yield [VectorRef(at, inner.strides, self.lanes, n, 0, i) for at, i, n in starts]
        else:
            for i in self.code.loop(size):
                self._prefetch(moved(line, inner, i + _ROWS_AHEAD), self.across)
                yield list(self._across(moved(line, inner, i), self.across, i))

    def _prefetch(self, pointers: Sequence[Pointer], across: Axis) -> None:
        """Asks for the input's vectors in a later row, if rows lie too far apart to be foreseen."""
        stride, size = self.folded[0].strides[-1], len(self.parts) * self.lanes
        is_far = isinstance(stride, int) and stride > size and self.code.machine.l2 > 0
        if is_far and known(across.strides[-1], 1):
            prefetch_range(moved(pointers, across, self.parts[0].first)[-1], size, L1)

    def steps(self) -> Iterator[list[VectorRef]]:
        """Loops over all the elements, and yields consecutive vectors together."""
        for line in walk(self.folded[1:], self.pointers):
            yield from self._steps(line, self.folded[0].size, 1)

    def refs(self) -> Iterator[VectorRef]:
        """Loops over all the elements."""
        return (ref for refs in self.steps() for ref in refs)

    def positions(self, ref: VectorRef) -> Val:
        """Each lane's int32 position along the folded axis."""
        first = self.code.index(ref.index).to(INT32).splat(self.lanes)
        return first + self.code.iota(self.lanes, INT32) if self.across is None else first

    def fold(
        self,
        identity: Val,
        term: Callable[[VectorRef], Val],
        join: Callable[[Val, Val], Val],
        unroll: int = UNROLL,
    ) -> list[Val]:
        """Joins the `term` of every element. Gives a vector for each of `results`.

        If there is only one result, every lane has it.
        """
        totals = self._accumulators(identity, unroll)
        for line in walk(self.folded[1:], self.pointers):
            self._accumulate(totals, line, self.folded[0].size, identity, term, join)
        return self._joined([total.value for total in totals], join)

    def total(self, zero: Val, term: Callable[[VectorRef], Val], unroll: int = UNROLL) -> list[Val]:
        """As `fold`, for sums. A long one goes by blocks, so that its error does not grow."""
        code, inner = self.code, self.folded[0]
        per_addition = self.lanes * unroll if self.across is None else 1
        block = _BLOCK * per_addition
        sizes = [
            axis.size if isinstance(axis.size, int) else _SHORT * per_addition + 1
            for axis in self.folded
        ]
        additions = prod(sizes[1:]) * ceil_div(sizes[0], per_addition)
        if zero.dtype != FLOAT32 or additions <= _SHORT:
            return self.fold(zero, term, operator.add, unroll)
        wide = FLOAT64 if code.machine.pointer_bits == 64 else FLOAT32
        totals = self._accumulators(code.constant(0, wide), 1)
        for line in walk(self.folded[1:], self.pointers):
            for first in code.loop(0, inner.size, block):
                sums, size = self._accumulators(zero, unroll), minimum(inner.size - first, block)
                self._accumulate(sums, moved(line, inner, first), size, zero, term, operator.add)
                values = [part.value for part in sums]
                if self.across is None:
                    values = [sum(values[1:], values[0])]
                for total, value in zip(totals, values, strict=True):
                    total.value = total.value + value.to(wide)
        return self._joined([total.value.to(FLOAT32) for total in totals], operator.add)

    def _accumulators(self, identity: Val, unroll: int) -> list[Variable[Val]]:
        count = unroll if self.across is None else len(self.parts)
        start = self.code.constant(0, identity.dtype, self.lanes).like(identity)
        return [Variable(start) for _ in range(count)]

    def _accumulate(
        self,
        totals: Sequence[Variable[Val]],
        line: Sequence[Pointer],
        size: Int,
        identity: Val,
        term: Callable[[VectorRef], Val],
        join: Callable[[Val, Val], Val],
    ) -> None:
        for refs in self._steps(line, size, len(totals)):
            for total, ref in zip(totals, refs, strict=False):
                value = term(ref)
                if self.across is None and not known(ref.filled, self.lanes):
                    filled = self.code.index(ref.filled).to(INT32)
                    value = select(self.code.iota(self.lanes, INT32) < filled, value, identity)
                total.value = join(total.value, value)

    def _joined(self, values: list[Val], join: Callable[[Val, Val], Val]) -> list[Val]:
        if self.across is not None:
            for bit in range(self.bundle.bit_length() - 1):
                partners = [lane ^ 1 << bit for lane in range(self.lanes)]
                values = [join(value, value.shuffle(partners)) for value in values]
            return values
        total = values[0]
        for value in values[1:]:
            total = join(total, value)
        while total.lanes > 1:
            half = total.lanes // 2
            total = join(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
        return [total.splat(self.lanes)]


def reducers(
    kept: Sequence[Axis],
    folded: Sequence[Axis],
    pointers: Sequence[Pointer],
    lanes: int,
    unroll: int = UNROLL,
    bundles: bool = False,
) -> Iterator[Reducer]:
    """Loops over the results. Axes are in logical order, and the last operand is the input.

    A caller that writes every element, rather than every result, may allow `bundles`.
    """
    count = len(pointers)
    outer, inner = merged(ordered(kept, -1), count), merged(ordered(folded, -1), count)
    bundle = _bundle(inner, outer[0], lanes) if bundles else 1
    if bundle > 1:
        outer[0] = Axis(outer[0].size * bundle, inner.pop(0).strides)
    elif _cost(inner[0], lanes) + _joining(inner, lanes) < _cost(outer[0], lanes):
        yield from (Reducer(start, inner, lanes) for start in walk(outer, pointers))
        return
    for start in walk(outer[1:], pointers):
        for parts in strips(start[0].code, outer[0].size, lanes, unroll):
            yield Reducer(start, inner, lanes, outer[0], parts, bundle)


def _bundle(folded: Sequence[Axis], kept: Axis, lanes: int) -> int:
    """How many lanes a short folded axis takes, if it lies just inside the kept one; or else 1."""
    short = folded[0]
    if len(folded) > 1 and isinstance(short.size, int) and short.size < lanes:
        is_dense = known(short.strides[-1], 1) and continues(short, kept) is True
        return short.size if is_dense and lanes % short.size == 0 else 1
    return 1


def _cost(axis: Axis, lanes: int) -> float:
    """About the cycles for each element, if vectors run along this axis."""
    stride = axis.strides[-1]
    vector = max(stride, 1) if isinstance(stride, int) and 0 <= stride <= _NEAR else lanes
    return vector / (max(min(axis.size, lanes), 1) if isinstance(axis.size, int) else lanes)


def _joining(folded: Sequence[Axis], lanes: int) -> float:
    """About the cycles for each element that it costs to fold a vector's lanes into one."""
    sizes = [axis.size for axis in folded if isinstance(axis.size, int)]
    return lanes.bit_length() / max(prod(sizes), 1) if len(sizes) == len(folded) else 0
