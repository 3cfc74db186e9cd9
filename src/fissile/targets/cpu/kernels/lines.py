"""Cumulative sums and products, and ArgSort, each of which works on one line at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fissile.arithmetic import round_up
from fissile.ir.types import INT32, INT64
from fissile.ops.expression import Expr, argument, call
from fissile.ops.lines import Accumulate, ArgSort
from fissile.targets.cpu.dsl import Int, Pointer, Val, Variable, known, select
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Kernel
from fissile.targets.cpu.functions.lowering import can_lower, lower
from fissile.targets.cpu.nests.nest import (
    Axis,
    axes_of,
    corner,
    finish,
    lanes_for,
    merged,
    moved,
    ordered,
    strips,
    times,
    unwrapped,
    walk,
)
from fissile.targets.cpu.nests.sorting import Heap, can_sort, merge_sort, sort_key, sorts_before
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.offer import Offer
from fissile.targets.registry import kernel


def _others(frame: Frame, epilogue: Epilogue, axis: int) -> tuple[Axis, list[Axis], list[Pointer]]:
    """The line, the axes across lines, and the start. The last operand is the input."""
    views = [*epilogue.views(frame), frame.input(0)]
    axes = axes_of(frame, views, range(len(frame.region)))
    line = axes.pop(axis)
    return line, merged(ordered(axes, -1), len(views)), corner(frame, views)


@kernel(CPU, Accumulate)
def accumulate(context: Context[Accumulate]) -> Iterator[Offer]:
    (x,), op = context.types, context.op
    body = call(op.combine, argument(0, x.dtype), argument(1, x.dtype))
    if can_lower(body, context.machine):
        yield Offer(
            "accumulate",
            AccumulateKernel(op.axis, body, context.epilogue),
            cycles=20 + 2 * x.size,
            granule=tuple(int(axis != op.axis) for axis in range(x.rank)),
            in_place=context.epilogue_operands | {0},
        )


@dataclass(frozen=True)
class AccumulateKernel(Kernel):
    """Walks along `axis` with a vector of running results, which `body` updates."""

    axis: int
    body: Expr
    epilogue: Epilogue

    def emit(self, frame: Frame) -> None:
        code = frame.code
        for part in unwrapped(frame):
            line, (across, *outer), start = _others(part, self.epilogue, self.axis)
            stride = across.strides[-1]
            lanes = lanes_for(frame.machine, [self.body.dtype]) if known(stride, 1) else 1
            for pointers in walk(outer, start):
                for ((first, filled),) in strips(code, across.size, lanes):
                    head = moved(pointers, across, first)
                    total = Variable(code.constant(0, self.body.dtype, lanes))
                    for i in code.loop(line.size):
                        at = moved(head, line, i)
                        operands = [total.value, at[-1].load(lanes, filled, stride)]
                        both = lower(self.body, operands.__getitem__, code, lanes)
                        total.value = select(i > 0, both, operands[1])
                        finish(self.epilogue, total.value, at, across.strides, filled)


@kernel(CPU, ArgSort)
def argsort(context: Context[ArgSort]) -> Iterator[Offer]:
    (x,), op = context.types, context.op
    if not can_sort(x.dtype):
        return
    heap = "heap sort", False, 8 * x.size + 600 * context.result.size, 8 * op.count
    merge = "merge sort", True, 200 * x.size, 16 * x.shape[op.axis]
    for name, merges, cycles, scratch in (heap, merge):
        yield Offer(
            name,
            SortKernel(op.axis, op.descending, merges, context.epilogue),
            cycles=20 + cycles,
            granule=tuple(int(axis != op.axis) for axis in range(x.rank)),
            scratch=round_up(scratch, 64),
            in_place=context.epilogue_operands,
        )


@dataclass(frozen=True)
class SortKernel(Kernel):
    """Sorts each line's indices in scratch."""

    axis: int
    descending: bool
    merges: bool
    """Whether it sorts them all. If not, a heap holds the best so far, which suits a few."""
    epilogue: Epilogue

    def emit(self, frame: Frame) -> None:
        slots = frame.scratch.to(INT64)
        for part in unwrapped(frame):
            line, outer, start = _others(part, self.epilogue, self.axis)
            extent = part.input(0).shape[self.axis]
            for pointers in walk(outer, start):
                keys = _Keys(pointers[-1], line.strides[-1], self.descending)
                for rank, entry in self._ranked(slots, line.size, extent, keys):
                    at = moved(pointers, line, rank)
                    finish(self.epilogue, keys.index(entry), at, line.strides, 1)

    def _ranked(
        self, slots: Pointer, count: Int, extent: Int, keys: _Keys
    ) -> Iterator[tuple[Int, Val]]:
        """Loops over the first `count` ranks, and yields each with its entry."""
        code = slots.code
        for i in code.loop(extent if self.merges else count):
            slots[i] = keys.entry(i)
        if self.merges:
            order = merge_sort(slots, extent, keys.precedes)
            yield from ((rank, order[rank]) for rank in code.loop(count))
            return
        heap = Heap(slots, keys.precedes)
        heap.arrange(count)
        lanes = lanes_for(code.machine, [keys.base.dtype, INT32]) if known(keys.stride, 1) else 1
        worst = Variable(keys.load(keys.index(slots[0])))
        # A later element loses a tie, so it enters only if its value beats the worst in the heap.
        for ((skipped, filled),) in strips(code, extent - count, lanes):
            first = count + skipped
            with code.when(keys.before(keys.load(first, lanes, filled), worst.value).any()):
                for i in code.loop(first, first + filled):
                    with code.when(keys.before(keys.load(i), worst.value)):
                        heap.sink(keys.entry(i), 0, count)
                        worst.value = keys.load(keys.index(slots[0]))
        yield from heap.drain(count)


@dataclass(frozen=True)
class _Keys:
    """One line's values, and the int64 entries that stand for them while they are sorted."""

    base: Pointer
    stride: Int
    descending: bool

    @property
    def packs(self) -> bool:
        """Whether an entry holds a sort key above the index, so that entries compare as numbers."""
        return self.base.dtype.itemsize <= 4

    def load(self, first: Int, lanes: int = 1, filled: Int = 1) -> Val:
        x = (self.base + times(self.base.code.index(first), self.stride)).load(lanes, filled)
        return sort_key(x) if self.packs else x

    def before(self, a: Val, b: Val) -> Val:
        return sorts_before(b, a) if self.descending else sorts_before(a, b)

    def entry(self, position: Int) -> Val:
        index = self.base.code.index(position).to(INT64)
        if not self.packs:
            return index
        key = self.load(position)
        return (~key if self.descending else key).to(INT64) << 32 | index

    def index(self, entry: Val) -> Val:
        return entry & 0xFFFFFFFF if self.packs else entry

    def precedes(self, i: Val, j: Val) -> Val:
        """Orders entries by value, and equal values by index."""
        if self.packs:
            return i < j
        a, b = self.load(i), self.load(j)
        return self.before(a, b) | (~self.before(b, a) & (i < j))
