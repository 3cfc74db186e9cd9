"""Loops that cover a range of pixels or channels in the sizes that a register tile takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fissile.arithmetic import ceil_div
from fissile.targets.cpu.dsl import Code, Int, maximum, minimum
from fissile.targets.cpu.frame import Range


def run_lengths(total: int, longest: int) -> dict[int, int]:
    """Divides `total` into the fewest runs of nearly equal length. Counts the runs by length."""
    count = ceil_div(total, longest)
    short, extra = divmod(total, count) if count else (0, 0)
    return {length: n for length, n in ((short + 1, extra), (short, count - extra)) if n}


def runs(code: Code, span: Range, longest: int) -> Iterator[tuple[Int, int]]:
    """Loops over pixels in runs. Yields a start and a length, once for each length."""
    start, stop = span
    if isinstance(start, int) and isinstance(stop, int):
        for length, times in run_lengths(stop - start, longest).items():
            end = start + length * times
            yield from ((x, length) for x in code.loop(start, end, length))
            start = end
        return
    position = code.counter(start)
    for length in dict.fromkeys([longest, max(round(longest**0.5), 1), 1]):
        with code.repeat_while(lambda n=length: position.value + n <= stop):  # type: ignore[misc]
            yield position.value, length
            position.value += length


def even_runs(code: Code, span: Range, lengths: Sequence[int]) -> Iterator[tuple[Int, int]]:
    """Runs of nearly equal length, as `runs` gives, for a size that arrives at run time.

    `lengths` has, longest first, the longest that a run may be and all that `run_lengths` can give.
    """
    start, left = span.start, ceil_div(span.size, lengths[0])
    for length in lengths:
        # There are as many of this length as leave each of the others one pixel less.
        times = maximum(span.stop - start - left * (length - 1), 0)
        end = start + times * length
        yield from ((x, length) for x in code.loop(start, end, length))
        start, left = end, left - times


def pieces(code: Code, span: Range, size: int) -> Iterator[Range]:
    """Loops over a span in pieces of `size`, with a shorter one last."""
    for start in code.loop(*span, size):
        yield Range(start, start + 1 if size == 1 else minimum(start + size, span.stop))


def even_pieces(code: Code, total: Int, most: int, multiple: int) -> Iterator[Range]:
    """Loops over `total` in nearly equal pieces of whole multiples, of up to about `most`."""
    if isinstance(total, int) and total <= most:
        yield Range(0, total)
        return
    size = ceil_div(ceil_div(total, ceil_div(total, most)), multiple) * multiple
    yield from (Range(start, minimum(start + size, total)) for start in code.loop(0, total, size))


def blocks(code: Code, span: Range, total: int, size: int) -> Iterator[tuple[Int, int]]:
    """Loops over a span of `total` channels in blocks. Only the very last may be short."""
    whole = total - total % size
    if whole:
        yield from ((c, size) for c in code.loop(span.start, minimum(span.stop, whole), size))
    if whole < total:
        for reached in code.either(span.stop > whole):
            if reached:
                yield whole, total - whole


def vectors_of(channels: int, lanes: int) -> list[tuple[int, int]]:
    """The offset of each vector in a block, and how many of its lanes count."""
    return [(first, min(lanes, channels - first)) for first in range(0, channels, lanes)]
