"""Kernels that find a number of things which only the data decides: `ops/selection.py` and NMS."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from fissile.arithmetic import round_up
from fissile.ir.size import typical
from fissile.ir.types import FLOAT32, INT32, INT64
from fissile.ops.expression import literal
from fissile.ops.nms import NonMaxSuppression, SoftNonMaxSuppression
from fissile.ops.selection import NonZero, Unique
from fissile.targets.cpu.dsl import Int, Pointer, Val, Variable, maximum, minimum, select
from fissile.targets.cpu.frame import Frame, Kernel, TensorView
from fissile.targets.cpu.functions.lowering import greatest, least
from fissile.targets.cpu.functions.maths import exp
from fissile.targets.cpu.nests.nest import Axis, lanes_for, strips
from fissile.targets.cpu.nests.sorting import Heap, can_sort, merge_sort, sorts_before
from fissile.targets.cpu.nests.sweep import sweep
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.offer import Axes, Offer
from fissile.targets.registry import kernel


def _line(view: TensorView, *leading: Int) -> TensorView:
    """The last axis, at these indices of the others."""
    return TensorView(view.at(*leading, 0), view.shape[-1:], view.strides[-1:])


def _put(line: TensorView, index: Int, number: Int) -> None:
    line.at(index).store(line.base.code.index(number).to(line.dtype))


def _fill(line: TensorView, start: Int, number: int) -> None:
    """Fills a line from `start` to its end."""
    sweep(
        literal(number, line.dtype), [Axis(line.shape[0] - start, line.strides)], [line.at(start)]
    )


def _list_where(line: TensorView, holds: Callable[[Val], Val], found: TensorView) -> Val:
    """Writes the positions of the elements for which `holds` is true, and gives their count.

    `found` must be as long as `line`, since the entry after the last may be written too.
    """
    code = line.base.code
    count, lanes = code.counter(0), lanes_for(code.machine, [line.dtype, INT32])
    for ((first, filled),) in strips(code, line.shape[0], lanes):
        with code.when(holds(line.at(first).load(lanes, filled, line.strides[0])).any()):
            for i in code.loop(filled):
                _put(found, count.value, first + i)
                count.value += holds(line.at(first + i).load()).to(code.word)
    return count.value


@kernel(CPU, NonZero)
def non_zero(context: Context[NonZero]) -> Iterator[Offer]:
    yield Offer("non-zero", NonZeroKernel(), 20 + context.result.size, (0,), Axes(), epilogue=False)


@dataclass(frozen=True)
class NonZeroKernel(Kernel):
    """Writes how many flags are set, then their positions, then zeros."""

    def emit(self, frame: Frame) -> None:
        flags, result = frame.input(0), frame.output
        entries = TensorView(result.at(1), flags.shape, result.strides)
        count = _list_where(flags, lambda flag: flag, entries)
        _put(result, 0, count)
        _fill(entries, count, 0)


@kernel(CPU, Unique)
def unique(context: Context[Unique]) -> Iterator[Offer]:
    (x,) = context.types
    if can_sort(x.dtype):
        cycles, scratch = 20 + 200 * x.shape[0] + x.size, round_up(16 * x.shape[0], 64)
        code = UniqueKernel(context.op.sorted)
        yield Offer("unique", code, cycles, (0, 0), Axes(), scratch=scratch, epilogue=False)


@dataclass(frozen=True)
class UniqueKernel(Kernel):
    """Sorts the rows' indices, so that equal rows are neighbours, with the first of them first."""

    sorted: bool

    def emit(self, frame: Frame) -> None:
        code, x, result = frame.code, frame.input(0), frame.output
        rows = x.shape[0]
        firsts, groups, sizes = (
            TensorView(result.at(i, 1), (rows,), result.strides[1:]) for i in range(3)
        )
        slots = frame.scratch.to(code.word)
        for i in code.loop(rows):
            slots[i] = code.index(i)
        order = merge_sort(slots, rows, lambda i, j: _compare_rows(x, i, j) < 0)

        # Until the groups have numbers, each row names the first row that equals it.
        leader = code.counter(0)
        for rank in code.loop(rows):
            with code.when(_compare_rows(x, order[rank], leader.value).differs(0) | (rank < 1)):
                leader.value = order[rank]
            _put(groups, order[rank], leader.value)

        _fill(firsts, 0, 0)
        _fill(sizes, 0, 0)
        count = code.counter(0)
        for rank in code.loop(rows):
            row = order[rank] if self.sorted else code.index(rank)
            first = code.index(groups.at(row).load())
            with code.when(first.equals(row)):
                _put(firsts, count.value, row)
                _put(groups, row, count.value)
                count.value += 1
            group = code.index(groups.at(first).load())
            _put(groups, row, group)
            _put(sizes, group, sizes.at(group).load() + 1)
        for i in range(3):
            _put(_line(result, i), 0, count.value)


def _compare_rows(x: TensorView, i: Val, j: Val) -> Val:
    """-1, 0 or 1 if row `i` sorts before, with or after row `j`."""
    code = i.code
    sign, column = code.counter(0), code.counter(0)
    with code.repeat_while(lambda: sign.value.equals(0) & (column.value < x.shape[1])):
        a, b = (x.at(row, column.value).load() for row in (i, j))
        sign.value = sorts_before(b, a).to(code.word) - sorts_before(a, b).to(code.word)
        column.value += 1
    return sign.value


_SIDES = 5
"""The numbers that describe a box: two low edges, two high edges and the area."""


@kernel(CPU, NonMaxSuppression)
def non_max_suppression(context: Context[NonMaxSuppression]) -> Iterator[Offer]:
    (_, scores, *_), result = context.types, context.result
    if scores.dtype == FLOAT32:
        picked = 4 * _SIDES * (result.shape[2] + context.machine.lanes)
        yield Offer(
            "nms",
            NmsKernel(),
            cycles=100 + 2 * scores.size + 100 * result.size,
            granule=(1, 1, 0),
            axes=Axes(batch=0, columns=1),
            scratch=round_up(8 * scores.shape[2] + picked, 64),
            epilogue=False,
        )


@dataclass(frozen=True)
class NmsKernel(Kernel):
    """The candidates wait in a heap, so only as many are sorted as it takes to reach the limit.

    After the heap, scratch holds the picked boxes: a vector of each of their `_SIDES` at a time.
    """

    def emit(self, frame: Frame) -> None:
        for image in frame.code.loop(*frame.region[0]):
            for kind in frame.code.loop(*frame.region[1]):
                self._suppress(frame, image, kind)

    def _suppress(self, frame: Frame, image: Int, kind: Int) -> None:
        code, lanes = frame.code, frame.machine.lanes
        scores, result = _line(frame.input(1), image, kind), _line(frame.output, image, kind)
        most, overlap, *threshold = (frame.input(i).base.load() for i in range(2, len(frame.views)))
        limit = code.index(minimum(maximum(most, 0), code.index(result.shape[0]).to(INT64)))

        def passes(score: Val) -> Val:
            return score > threshold[0] if threshold else score.equals(score) | score.differs(score)

        heap = Heap(frame.scratch.to(code.word), partial(_is_worse, scores))
        waiting = Variable(_list_where(scores, passes, TensorView(heap.slots, scores.shape, (1,))))
        heap.arrange(waiting.value)
        picked, count = (heap.slots + scores.shape[0]).to(FLOAT32), code.counter(0)
        with code.repeat_while(lambda: (waiting.value > 0) & (count.value < limit)):
            best = heap.pop(waiting.value)
            waiting.value -= 1
            box = _box(_line(frame.input(0), image, best))
            with code.when(~_overlaps(box, picked, count.value, overlap)):
                lane = count.value % lanes
                for i, side in enumerate(box):
                    picked[(count.value - lane) * _SIDES + i * lanes + lane] = side
                _put(result, count.value, best)
                count.value += 1
        _fill(result, count.value, -1)


def _is_worse(scores: TensorView, i: Val, j: Val) -> Val:
    """NaN is the worst score, and of equal scores the later is worse."""
    a, b = (-scores.at(index).load() for index in (i, j))
    return sorts_before(b, a) | (~sorts_before(a, b) & (i > j))


def _box(corners: TensorView) -> list[Val]:
    """The `_SIDES` of a box. If a corner is NaN, so is the area."""
    y0, x0, y1, x1 = (corners.at(i).load() for i in range(4))
    top, left, bottom, right = least(y0, y1), least(x0, x1), greatest(y0, y1), greatest(x0, x1)
    return [top, left, bottom, right, (bottom - top) * (right - left)]


def _overlaps(box: list[Val], picked: Pointer, count: Val, overlap: Val) -> Val:
    """Whether the box's intersection over union with any of those picked exceeds `overlap`."""
    code, lanes = picked.code, picked.code.machine.lanes
    first, found = code.counter(0), Variable(count < 0)
    with code.repeat_while(lambda: ~found.value & (first.value < count)):
        others = [(picked + first.value * _SIDES + i * lanes).load(lanes) for i in range(_SIDES)]
        ratio = _intersection_over_union(others, box)
        found.value = ((ratio > overlap) & picked.mask(lanes, count - first.value)).any()
        first.value += lanes
    return found.value


def _intersection_over_union(first: list[Val], second: list[Val]) -> Val:
    height, width = (
        maximum(minimum(first[i + 2], second[i + 2]) - maximum(first[i], second[i]), 0.0)
        for i in range(2)
    )
    shared = height * width
    return shared / (first[4] + second[4] - shared)


@kernel(CPU, SoftNonMaxSuppression)
def soft_non_max_suppression(context: Context[SoftNonMaxSuppression]) -> Iterator[Offer]:
    count = context.types[1].size
    cycles, scratch = 100 + 10 * typical(count * context.op.room), round_up(12 * count, 64)
    yield Offer(
        "soft nms", SoftNmsKernel(), cycles, (0, 0), Axes(), scratch=scratch, epilogue=False
    )


@dataclass(frozen=True)
class SoftNmsKernel(Kernel):
    """Scratch lists the candidates and their scores. Each pick rescores and shortens the list."""

    def emit(self, frame: Frame) -> None:
        code, boxes, given = frame.code, frame.input(0), frame.input(1)
        overlap, threshold, decay = (frame.input(i).base.load() for i in range(2, 5))
        picks, kept = _line(frame.output, 0), _line(frame.output, 1)
        indices = frame.scratch.to(code.word)
        scores = (indices + given.shape[0]).to(FLOAT32)
        listed = TensorView(indices, given.shape, (1,))
        left, count = Variable(_list_where(given, lambda x: x > threshold, listed)), code.counter(0)
        for i in code.loop(left.value):
            scores[i] = given.at(indices[i]).load()
        with code.repeat_while(lambda: (left.value > 0) & (count.value < picks.shape[0])):
            best, staying = code.counter(0), code.counter(0)
            for i in code.loop(left.value):
                best.value = select(scores[i] > scores[best.value], code.index(i), best.value)
            pick = indices[best.value]
            _put(picks, count.value, pick)
            kept.at(count.value).store(scores[best.value])
            box = _box(_line(boxes, pick))
            for i in code.loop(left.value):
                index = indices[i]
                ratio = _intersection_over_union(box, _box(_line(boxes, index)))
                ratio = select(ratio > 0.0, ratio, 0.0)
                score = scores[i] * select(ratio > 0.0, exp(decay * ratio * ratio), 1.0)
                indices[staying.value], scores[staying.value] = index, score
                stays = index.differs(pick) & (ratio < overlap) & (score > threshold)
                staying.value += stays.to(code.word)
            left.value = staying.value
            count.value += 1
        _fill(picks, count.value, -1)
        _fill(kept, count.value, 0)
