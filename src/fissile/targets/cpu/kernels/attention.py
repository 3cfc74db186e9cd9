"""Attention, a few queries at a time, so that its memory is linear in the sequence.

Scratch holds the scores of one block of queries. Softmax turns those into probabilities while they
are in the cache, and these then weight the values. Keys that a mask hides from the whole block are
skipped. Many queries pay for packing the keys and values into panels, and a few read them in place.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.size import always_equal, is_symbolic, typical
from fissile.ir.types import FLOAT32
from fissile.ops.attention import Attention
from fissile.targets.cpu.dsl import (
    Code,
    Int,
    Pointer,
    Val,
    Variable,
    known,
    minimum,
    multiply_add,
    select,
)
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Kernel, Range, TensorView
from fissile.targets.cpu.functions.lowering import can_lower, expression_cycles
from fissile.targets.cpu.nests.moves import positions
from fissile.targets.cpu.nests.nest import VectorSpan, strips, times
from fissile.targets.cpu.nests.transpose import load_block, row_blocks
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tiling.accumulators import Accumulators, one_each
from fissile.targets.cpu.tiling.scores import ScoreBlock, ScoreMaps, row_tiles
from fissile.targets.cpu.tiling.tile import RegisterTile, choose_tile
from fissile.targets.offer import Axes, Offer
from fissile.targets.registry import kernel

_QUERIES, _KEYS, _VALUES, _FIRST_MASK = range(4)
_FEW_QUERIES = 8
_STREAMS = 4
"""Keys and values that are read in place come from memory, which a processor fetches quickest as
several sequences side by side. So many keys then also share each load of a query."""


@kernel(CPU, Attention)
def attention(context: Context[Attention]) -> Iterator[Offer]:
    op, (q, k, v, *masks), result, machine = (
        context.op,
        context.types,
        context.result,
        context.machine,
    )
    by_key = tuple(not always_equal(x.shape[-1], 1) for x in masks)
    maps = ScoreMaps(op.before.body, op.after.body, op.hides, by_key)
    if q.dtype != FLOAT32 or not all(can_lower(x, machine) for x in (maps.before, maps.after)):
        return
    (rows, depth), (keys, width), lanes = q.shape[-2:], v.shape[-2:], machine.lanes
    if 0 in (depth, keys):
        return
    span = 4 * lanes if is_symbolic(width) else width
    scoring = choose_tile(machine, 4 * lanes, None, 6).summing(depth)
    is_few = not is_symbolic(rows) and rows <= _FEW_QUERIES
    packs = not (is_few and context.is_dense(_KEYS, k.rank - 2)) or scoring.is_long
    if packs:
        mixing = choose_tile(machine, min(span, 4 * lanes), None, 12 if span <= 2 * lanes else 6)
        block = math.lcm(scoring.pixels, mixing.pixels)
        block *= 1 if machine.is_microcontroller else ceil_div(24, block)
    else:
        mixing, block = choose_tile(machine, span, rows), rows
    held = block if is_symbolic(rows) else min(block, rows)
    panels = round_up(keys, lanes) * depth + keys * round_up(width, lanes) if packs else 0
    per_vector = 8 + expression_cycles(maps.before) + expression_cycles(maps.after)
    m, d, n, e = map(typical, (rows, depth, keys, width))
    each = (
        d * scoring.step_cycles(m, n)
        + n * mixing.step_cycles(m, e)
        + m * (30 + per_vector * ceil_div(n, lanes) + context.store_cycles * ceil_div(e, lanes))
        + 4 * typical(panels) / lanes
    )
    leading = range(result.rank - 2)
    batch = max(leading, key=lambda axis: typical(result.shape[axis]), default=None)
    yield Offer(
        f"attention {scoring if packs else 'in place'}, {mixing}",
        BlockedAttention(maps, packs, scoring, mixing.summing(keys), block, context.epilogue),
        20 + each * typical(math.prod(result.shape[:-2])),
        # Each call reads all the keys and values, which a few blocks of rows pay for.
        (*(int(axis == batch) for axis in leading), 4 * block if packs else 0, 0),
        Axes(batch, rows=result.rank - 2 if packs else None),
        scratch=round_up(4 * (panels + held * (round_up(keys, lanes) + lanes)), 64),
        in_place=context.epilogue_operands,
    )


@dataclass(frozen=True)
class BlockedAttention(Kernel):
    """Attends to `block` queries at a time, with a register tile for each of the two products."""

    maps: ScoreMaps
    packs: bool
    scoring: RegisterTile
    mixing: RegisterTile
    block: int
    epilogue: Epilogue

    def emit(self, frame: Frame) -> None:
        keys, values = frame.input(_KEYS), frame.input(_VALUES)
        leading = range(len(frame.region) - 2)
        shared = [a for a in leading if known(keys.strides[a], 0) and known(values.strides[a], 0)]
        for group in positions(frame, [axis for axis in leading if axis not in shared]):
            matrices = _matrix(keys, group[:-2]), _matrix(values, group[:-2])
            memory = (_Packed if self.packs else _InPlace)(*matrices, frame.scratch.to(FLOAT32))
            for head in positions(frame, shared, group):
                for first, count in self._blocks(frame, frame.region[-2]):
                    self._attend(frame, memory, head[:-2], first, count)

    def _blocks(self, frame: Frame, rows: Range) -> Iterator[tuple[Int, Int]]:
        if isinstance(rows.size, int) and rows.size <= self.block:
            yield rows.start, rows.size
            return
        for first in frame.code.loop(*rows, self.block):
            yield first, minimum(rows.stop - first, self.block)

    def _attend(
        self, frame: Frame, memory: _Memory, head: Sequence[Int], first: Int, count: Int
    ) -> None:
        """Emits one block of one head."""
        code, tile, axis = frame.code, self.mixing, len(head) + 1
        masks = [
            _matrix(frame.input(i), head, first) for i in range(_FIRST_MASK, self.epilogue.arity)
        ]
        scores = ScoreBlock(self.maps, masks, memory.spare, count, memory.count)
        memory.score(self.scoring, _matrix(frame.input(_QUERIES), head, first), scores)
        scores.softmax(tile)
        for parts in _columns(code, Range(0, frame.output.shape[-1]), tile):
            for rows in row_tiles(code, count, tile.pixels):
                lines = [scores.line(row) for row in rows]
                sums = _product(
                    tile, lines, 1, scores.keys, parts, memory.value_vector, memory.streams
                )
                for i, (row, totals) in enumerate(zip(rows, sums, strict=True)):
                    # An epilogue may overwrite its operand, so a repeated row is stored once.
                    with code.when(rows[0] + i < count if isinstance(count, Val) else True):
                        factor = scores.factor(row).load(tile.lanes)
                        cursor = self.epilogue.at(frame, *head, first + row, 0)
                        for part, total in zip(parts, totals, strict=True):
                            cursor.store(total * factor, axis, part.filled, {axis: part.first})


class _Memory(ABC):
    """The keys and values of one head, as [depth, count] and [count, width]."""

    def __init__(self, keys: TensorView, values: TensorView, scratch: Pointer) -> None:
        self._keys, self._values, self._code = keys, values, scratch.code
        self._lanes = scratch.code.machine.lanes
        self._depth, self.count = keys.shape
        self.spare = scratch
        """The scratch that it does not use."""

    @property
    def streams(self) -> int:
        """How many sequences the keys are read in."""
        return 1

    @abstractmethod
    def score(self, tile: RegisterTile, queries: TensorView, scores: ScoreBlock) -> None:
        """Stores the products of a block's queries and keys."""

    @abstractmethod
    def value_vector(self, key: Int, part: VectorSpan) -> Val:
        """One vector of a key's value."""


class _Packed(_Memory):
    """Copies both matrices into panels that are one vector wide."""

    def __init__(self, keys: TensorView, values: TensorView, scratch: Pointer) -> None:
        super().__init__(keys, values, scratch)
        self._key_panels, self._value_panels = self._pack(keys), self._pack(values)

    def _pack(self, matrix: TensorView) -> Pointer:
        code, lanes, panels = self._code, self._lanes, self.spare
        (steps, columns), (down, across) = matrix.shape, matrix.strides
        for step, count in row_blocks(code, steps, lanes if known(down, 1) else 1):
            for ((first, filled),) in strips(code, columns, lanes):
                block = load_block(matrix.at(step, first), count, down, lanes, filled, across)
                for i, row in enumerate(block):
                    (panels + (first * steps + (step + i) * lanes)).store(row)
        self.spare += steps * (ceil_div(columns, lanes) * lanes)
        return panels

    def score(self, tile: RegisterTile, queries: TensorView, scores: ScoreBlock) -> None:
        steps, stride = Range(0, self._depth), queries.strides[1]
        for parts in _columns(self._code, scores.keys, tile):
            for rows in row_tiles(self._code, scores.count, tile.pixels):
                starts = [queries.at(row, 0) for row in rows]
                sums = _product(tile, starts, stride, steps, parts, self._key_vector)
                for row, totals in zip(rows, sums, strict=True):
                    for part, total in zip(parts, totals, strict=True):
                        (scores.line(row) + part.first).store(total)

    def _key_vector(self, step: Int, part: VectorSpan) -> Val:
        return (self._key_panels + part.first * self._depth + step * self._lanes).load(self._lanes)

    def value_vector(self, key: Int, part: VectorSpan) -> Val:
        return (self._value_panels + part.first * self.count + key * self._lanes).load(self._lanes)


class _InPlace(_Memory):
    """Reads both matrices where they lie. A score is a dot product along the vectors' lanes."""

    @property
    def streams(self) -> int:
        return min(_STREAMS, self._lanes)

    def score(self, tile: RegisterTile, queries: TensorView, scores: ScoreBlock) -> None:
        code, together = self._code, self.streams
        most_rows = max((code.machine.registers - 1) // (together + 1), 1)
        (start, stop), apart = scores.keys, ceil_div(scores.keys.size, together)
        for first in code.loop(start, start + apart):
            places = [minimum(first + i * apart, stop - 1) for i in range(together)]
            keys = [self._keys.at(0, at) for at in places]
            for rows in row_tiles(code, scores.count, most_rows):
                sums = self._dot_products(
                    [queries.at(row, 0) for row in rows], queries.strides[1], keys
                )
                for row, totals in zip(rows, map(_lane_sums, sums), strict=True):
                    for i, at in enumerate(places):
                        (scores.line(row) + at).store(totals.lane(i))

    def _dot_products(
        self, queries: Sequence[Pointer], stride: Int, keys: Sequence[Pointer]
    ) -> list[list[Val]]:
        """For each query and each key, a vector whose lanes add up to their product."""
        lanes, zeros = self._lanes, self._code.constant(0, FLOAT32, self._lanes)

        def load(start: Pointer, part: VectorSpan, stride: Int) -> Val:
            vector = (start + times(part.first, stride)).load(lanes, part.filled, stride)
            is_full = known(part.filled, lanes)
            return vector if is_full else select(start.mask(lanes, part.filled), vector, 0.0)

        sums = [[Variable(zeros) for _ in keys] for _ in queries]
        for (part,) in strips(self._code, self._depth, lanes):
            held = [load(query, part, stride) for query in queries]
            for j, key in enumerate(keys):
                vector = load(key, part, self._keys.strides[0])
                for totals, query in zip(sums, held, strict=True):
                    totals[j].value = multiply_add(query, vector, totals[j].value)
        return [[total.value for total in totals] for totals in sums]

    def value_vector(self, key: Int, part: VectorSpan) -> Val:
        start = self._values.at(key, part.first)
        return start.load(self._lanes, part.filled, self._values.strides[1])


def _matrix(view: TensorView, head: Sequence[Int], first: Int = 0) -> TensorView:
    """One head's matrix, from row `first` on. Its rows may lie in a ring."""
    start = view.base + times(first, view.strides[-2])
    for axis, index in enumerate(head):
        start += view.offset(axis, index)
    rows = view.picked((len(head), len(head) + 1))
    return replace(rows, base=start, wrap=view.wrap - first)


def _product(
    tile: RegisterTile,
    rows: Sequence[Pointer],
    stride: Int,
    steps: Range,
    parts: Sequence[VectorSpan],
    load: Callable[[Int, VectorSpan], Val],
    streams: int = 1,
) -> list[list[Val]]:
    """The sums of one tile. `load` gives a vector of the right operand at a step."""
    sums = Accumulators.of(rows[0].code, tile, len(rows), len(parts) * tile.lanes)
    each = steps.size // streams

    def add(step: Int) -> None:
        vectors = [load(step, part) for part in parts]
        sums.step(one_each(row + times(step, stride) for row in rows), [vectors])

    for index in sums.loop(each, rows=streams, unroll=0):
        for i in range(streams):
            add(steps.start + index + i * each)
    for step in rows[0].code.loop(steps.start + each * streams, steps.stop) if streams > 1 else ():
        add(step)
    return [sums.results(i) for i in range(len(rows))]


def _columns(code: Code, span: Range, tile: RegisterTile) -> Iterator[list[VectorSpan]]:
    """As `strips`. What is left of a size that is not known goes in pairs before singly."""
    if known(span.start, 0) and isinstance(span.stop, int):
        yield from strips(code, span.stop, tile.lanes, tile.vectors)
        return
    position, stop = code.counter(span.start), span.stop
    for vectors in dict.fromkeys((tile.vectors, min(tile.vectors, 2), 1)):
        last = (vectors - 1) * tile.lanes
        with code.repeat_while(lambda n=last: position.value + n < stop):  # type: ignore[misc]
            at = position.value
            full = [VectorSpan(at + i, tile.lanes) for i in range(0, last, tile.lanes)]
            yield [*full, VectorSpan(at + last, minimum(stop - at - last, tile.lanes))]
            position.value = at + vectors * tile.lanes


def _lane_sums(vectors: Sequence[Val]) -> Val:
    """A vector with the sum of each one's lanes. Their number is a power of two."""
    count = len(vectors)
    while len(vectors) > 1:
        even, odd = (range(first, 2 * vectors[0].lanes, 2) for first in (0, 1))
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in pairs]
    (total,) = vectors
    while total.lanes > count:
        total = total.shuffle(range(0, total.lanes, 2)) + total.shuffle(range(1, total.lanes, 2))
    return total
