"""Blocks of a few rows by one vector, transposed in registers where memory runs across the rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fissile.ir.types import BOOL, INT32, UINT8, DType
from fissile.targets.cpu.dsl import Code, Int, Pointer, Val, minimum
from fissile.targets.cpu.machine import Machine
from fissile.targets.cpu.nest import known, times


def can_permute(machine: Machine, dtype: DType, lanes: int) -> bool:
    feature = {8: "avx2", 16: "avx512f"}.get(lanes)
    return dtype.itemsize == 4 and feature is not None and machine.has(feature)


def permuted(vector: Val, picks: Val) -> Val:
    """Lanes by their int32 positions, which are not known until it runs. See `can_permute`."""
    name = "llvm.x86.avx2.permd" if vector.lanes == 8 else "llvm.x86.avx512.permvar.si.512"
    bits = vector.code.call(name, INT32, vector.lanes, vector.bits_as(INT32), picks)
    return bits.bits_as(vector.dtype)


def row_blocks(code: Code, size: Int, most: int) -> Iterator[tuple[Int, int]]:
    """Loops over `size` rows, `most` at a time. Yields the first row and how many there are."""
    whole = size - size % most
    yield from ((first, most) for first in code.loop(0, whole, most))
    if isinstance(size, int) and isinstance(whole, int):
        if whole < size:
            yield whole, size - whole
    elif most > 1:
        yield from ((first, 1) for first in code.loop(whole, size))


def load_block(
    start: Pointer, rows: int, row_stride: Int, lanes: int, count: Int, stride: Int
) -> list[Val]:
    """For each row, `count` elements that lie `stride` apart."""
    if start.dtype == BOOL:
        block = load_block(start.to(UINT8), rows, row_stride, lanes, count, stride)
        return [row.differs(0) for row in block]
    across = known(row_stride, 1) and not known(stride, 0) and not known(stride, 1)
    if not across or rows == 1 or lanes == 1:
        return [(start + times(i, row_stride)).load(lanes, count, stride) for i in range(rows)]
    if known(stride, rows):
        zeros = start.code.constant(0, start.dtype, lanes)
        run = [
            zeros if known(filled, 0) else (start + first).load(lanes, filled)
            for first, filled in _run(rows, lanes, count)
        ]
        return deinterleaved(run)
    width = 1 << (rows - 1).bit_length()
    assert width <= lanes
    pieces = [(start + minimum(i, count - 1) * stride).load(width, rows) for i in range(lanes)]
    each = lanes // width
    return deinterleaved([_joined(pieces[i : i + each]) for i in range(0, lanes, each)])[:rows]


def store_block(
    start: Pointer, rows: Sequence[Val], row_stride: Int, count: Int, stride: Int
) -> None:
    """The inverse of `load_block`."""
    lanes = rows[0].lanes
    if start.dtype == BOOL:
        store_block(start.to(UINT8), [row.to(UINT8) for row in rows], row_stride, count, stride)
    elif known(row_stride, 1) and known(stride, len(rows)) and lanes > 1:
        places = _run(len(rows), lanes, count)
        for vector, (first, filled) in zip(interleaved(rows), places, strict=True):
            if not known(filled, 0):
                (start + first).store(vector, filled)
    else:
        for i, row in enumerate(rows):
            (start + times(i, row_stride)).store(row, count, stride)


def _run(rows: int, lanes: int, count: Int) -> Iterator[tuple[int, Int]]:
    """The vectors that hold `count * rows` neighbours. A run-time count may exceed 0 to `lanes`."""
    for first in range(0, rows * lanes, lanes):
        left = count * rows - first
        yield first, min(max(left, 0), lanes) if isinstance(left, int) else left


def _joined(vectors: Sequence[Val]) -> Val:
    """End to end, and padded to a power of two of them."""
    level = list(vectors)
    while len(level) > 1:
        level += level[-1:] * (len(level) % 2)
        pairs = zip(level[::2], level[1::2], strict=True)
        level = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
    return level[0]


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
