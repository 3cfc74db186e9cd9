"""Shuffles that join, split, interleave and add up the lanes of vectors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add

from fissile.arithmetic import ceil_div
from fissile.ir.types import INT32, DType
from fissile.targets.cpu.dsl import Val
from fissile.targets.cpu.machine import Machine

_MOST_CHAINS = 4


def next_power_of_two(count: int) -> int:
    """The fewest lanes that hold `count` elements."""
    return 1 << (count - 1).bit_length()


def joined(vectors: Sequence[Val]) -> Val:
    """Concatenates vectors of one type. Repeats pad them to a power of two in number."""
    level = list(vectors)
    while len(level) > 1:
        level += level[-1:] * (len(level) % 2)
        pairs = zip(level[::2], level[1::2], strict=True)
        level = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
    return level[0]


def side_by_side(vectors: Sequence[Val]) -> list[Val]:
    """Joins a few vectors at a time. LLVM parts them again, with their instructions interleaved.

    Written one after another, long chains of arithmetic fill the processor's queue with steps that
    wait. With AVX-512 they are short, and their intrinsics take single vectors.
    """
    machine, lanes = vectors[0].code.machine, vectors[0].lanes
    if not machine.is_x86 or machine.has_masks:
        return list(vectors)
    size = ceil_div(len(vectors), ceil_div(len(vectors), _MOST_CHAINS))
    groups = (vectors[i : i + size] for i in range(0, len(vectors), size))
    return [part_of(joined(group), 0, len(group) * lanes) for group in groups]


def part_of(x: Val, first: int, lanes: int) -> Val:
    return x if lanes == x.lanes else x.shuffle(range(first, first + lanes))


def unpacked(a: Val, b: Val) -> list[Val]:
    """Interleaves two vectors as x86 does: the low half of each 128 bits, then the high half."""
    size = 16 // a.dtype.itemsize
    low = [k + i // 2 + i % 2 * a.lanes for k in range(0, a.lanes, size) for i in range(size)]
    return [a.shuffle([i + skipped for i in low], b) for skipped in (0, size // 2)]


def lane_sums(vectors: Sequence[Val]) -> Val:
    """The sum of each vector's lanes, for up to four, as the lanes of one."""
    lanes = vectors[0].lanes
    if lanes < 4:
        totals = [reduce(add, map(v.lane, range(lanes))) for v in vectors]
        return joined((totals * 4)[:4])

    def folded(a: Val, b: Val, picks: Sequence[int]) -> Val:
        """In each four lanes, those picked from a (0 to 3) and b (4 to 7), plus those two on."""
        near = [k + i % 4 + lanes * (i // 4) for k in range(0, lanes, 4) for i in picks]
        return a.shuffle(near, b) + a.shuffle([i + 2 for i in near], b)

    a, b, c, d = (list(vectors) * 4)[:4]
    total = folded(folded(a, b, (0, 4, 1, 5)), folded(c, d, (0, 4, 1, 5)), (0, 1, 4, 5))
    while (half := total.lanes // 2) >= 4:
        total = part_of(total, 0, half) + part_of(total, half, half)
    return total


def can_permute(machine: Machine, dtype: DType, lanes: int) -> bool:
    feature = {8: "avx2", 16: "avx512f"}.get(lanes)
    return dtype.itemsize == 4 and feature is not None and machine.has(feature)


def permuted(vector: Val, picks: Val) -> Val:
    """Lanes by their int32 positions, which are not known until it runs. See `can_permute`."""
    name = "llvm.x86.avx2.permd" if vector.lanes == 8 else "llvm.x86.avx512.permvar.si.512"
    bits = vector.code.call(name, INT32, vector.lanes, vector.bits_as(INT32), picks)
    return bits.bits_as(vector.dtype)


def _picked(vectors: Sequence[Val], picks: Sequence[int]) -> Val:
    """Lanes by their position in all of `vectors`, taken from one more vector at each step."""
    lanes, result = vectors[0].lanes, vectors[0]
    places = [pick if pick < lanes else 0 for pick in picks]
    for number, vector in enumerate(vectors[1:], 1):
        if any(pick // lanes == number for pick in picks):
            mixed = zip(picks, places, strict=True)
            taken = [lanes + p % lanes if p // lanes == number else place for p, place in mixed]
            result, places = result.shuffle(taken, vector), list(range(lanes))
    return result.shuffle(places)


def deinterleaved(run: Sequence[Val]) -> list[Val]:
    """From n vectors in a row, vector i holds every n-th element from the i-th on."""
    n, lanes = len(run), run[0].lanes
    if n % 2:
        return [_picked(run, range(i, n * lanes, n)) for i in range(n)] if n > 1 else list(run)
    pairs = list(zip(run[::2], run[1::2], strict=True))
    even, odd = (
        deinterleaved([a.shuffle(range(i, 2 * lanes, 2), b) for a, b in pairs]) for i in (0, 1)
    )
    return [row for pair in zip(even, odd, strict=True) for row in pair]


def interleaved(rows: Sequence[Val]) -> list[Val]:
    """The inverse of `deinterleaved`."""
    n, lanes = len(rows), rows[0].lanes
    picks = [i % n * lanes + i // n for i in range(n * lanes)]
    if n % 2:
        firsts = range(0, n * lanes, lanes)
        return [_picked(rows, picks[i : i + lanes]) for i in firsts] if n > 1 else list(rows)
    zipped = [i % 2 * lanes + i // 2 for i in range(2 * lanes)]
    pairs = zip(interleaved(rows[::2]), interleaved(rows[1::2]), strict=True)
    return [a.shuffle(half, b) for a, b in pairs for half in (zipped[:lanes], zipped[lanes:])]
