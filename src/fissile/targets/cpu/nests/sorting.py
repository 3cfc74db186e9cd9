"""Sorting indices: all of them by merging, or the first few with a heap."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fissile.ir.types import FLOAT32, FLOAT64, INT32, DType
from fissile.targets.cpu.dsl import Int, Pointer, Val, Variable, minimum, select


def can_sort(dtype: DType) -> bool:
    return dtype.kind in "biu" or dtype in (FLOAT32, FLOAT64)


def sorts_before(x: Val, y: Val) -> Val:
    """`x < y`, with NaN as the greatest number."""
    return (x < y) | (x.equals(x) & y.differs(y))


def sort_key(x: Val) -> Val:
    """An int32 that orders numbers of up to 32 bits as `sorts_before` does."""
    if x.dtype.kind != "f":
        return x.to(INT32) ^ -(2**31) if x.dtype.kind == "u" else x.to(INT32)
    bits = x.bits_as(INT32)
    magnitude = bits & 0x7FFFFFFF
    return select(magnitude > 0x7F800000, 0x7FFFFFFF, select(bits < 0, -magnitude, magnitude))


def merge_sort(slots: Pointer, count: Int, precedes: Callable[[Val, Val], Val]) -> Pointer:
    """Sorts the first `count` slots. Those of which neither precedes keep their order.

    `slots` has room for twice as many, and the result is either half.
    """
    code = slots.code
    sources, targets, width = Variable(slots), Variable(slots + count), code.counter(1)
    with code.repeat_while(lambda: width.value < count):
        source, target = sources.value, targets.value
        for start in code.loop(0, count, 2 * width.value):
            middle, stop = (minimum(start + n * width.value, count) for n in (1, 2))
            left, right = code.counter(start), code.counter(middle)
            for i in code.loop(start, stop):
                a, b = (source[minimum(at.value, stop - 1)] for at in (left, right))
                takes_right = (right.value < stop) & ((left.value >= middle) | precedes(b, a))
                target[i] = select(takes_right, b, a)
                right.value += takes_right.to(code.word)
                left.value += (~takes_right).to(code.word)
        sources.value, targets.value, width.value = target, source, 2 * width.value
    return sources.value


@dataclass(frozen=True)
class Heap:
    """Entries in `slots`, with the one that sorts last on top."""

    slots: Pointer
    precedes: Callable[[Val, Val], Val]
    """A strict order of the entries, with no ties."""

    def arrange(self, size: Int) -> None:
        """Makes a heap of the first `size` slots."""
        for i in self.slots.code.loop(size // 2):
            self.sink(self.slots[size // 2 - 1 - i], size // 2 - 1 - i, size)

    def pop(self, size: Int) -> Val:
        """Takes the top off a heap of `size`, which frees its last slot."""
        top = self.slots[0]
        self.sink(self.slots[size - 1], 0, size - 1)
        return top

    def drain(self, size: Int) -> Iterator[tuple[Int, Val]]:
        """Loops from the last entry to the first. Yields the rank of each, and the entry."""
        for i in self.slots.code.loop(size):
            yield size - 1 - i, self.pop(size - i)

    def sink(self, entry: Val, start: Int, size: Int) -> None:
        """Puts `entry` at `start`, or as far below as it belongs."""
        code, slots = self.slots.code, self.slots
        hole, limit = code.counter(start), code.counter(size)
        with code.repeat_while(lambda: 2 * hole.value + 1 < limit.value):
            left = 2 * hole.value + 1
            right = minimum(left + 1, size - 1)
            child = select(self.precedes(slots[left], slots[right]), right, left)
            for rises in code.either(self.precedes(entry, slots[child])):
                if rises:
                    slots[hole.value] = slots[child]
                    hole.value = child
                else:
                    limit.value = code.index(0)
        slots[hole.value] = entry
