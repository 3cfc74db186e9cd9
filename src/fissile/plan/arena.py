"""Offsets in one arena, for blocks whose lifetimes are known."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

ALIGNMENT = 64


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Block(NamedTuple):
    size: int
    first: int
    last: int
    """It is alive in the groups from `first` to `last`, both included."""
    meanwhile: tuple[int, int] | None = None
    """Where devices overlap: the first and the last group that may run while it is alive."""
    lane: str | None = None
    """If only one lane touches it. That lane's own groups keep their order."""

    @property
    def reach(self) -> tuple[int, int]:
        return self.meanwhile or (self.first, self.last)

    def follows(self, other: Block) -> bool:
        """Whether one lane is done with `other` before it begins on this."""
        return self.lane is not None and self.lane == other.lane and other.last < self.first


def loads(blocks: Sequence[Block]) -> list[int]:
    """The bytes alive in each group."""
    changes = [0] * (max((block.last for block in blocks), default=-1) + 2)
    for block in blocks:
        changes[block.first] += block.size
        changes[block.last + 1] -= block.size
    return list(accumulate(changes[:-1]))


def pack(blocks: Sequence[Block], attempts: int = 2) -> tuple[list[int], int]:
    """Each block's offset, and the arena's size: the best of some greedy orders."""
    alive = loads(blocks) or [0]
    neighbours = _neighbours(blocks)
    best: tuple[list[int], int] | None = None
    for order, from_top in islice(_orders(blocks, alive), attempts):
        offsets = _place(blocks, neighbours, order, max(alive) if from_top else 0)
        size = max((at + block.size for at, block in zip(offsets, blocks, strict=True)), default=0)
        if best is None or size < best[1]:
            best = offsets, size
        if size == max(alive):
            break
    assert best is not None
    return best


def _neighbours(blocks: Sequence[Block]) -> list[list[int]]:
    """For each block, those that are alive at the same time."""
    found: list[list[int]] = [[] for _ in blocks]
    alive: list[int] = []
    reaches = [block.reach for block in blocks]
    for i in sorted(range(len(blocks)), key=lambda i: reaches[i][0]):
        alive = [j for j in alive if reaches[j][1] >= reaches[i][0]]
        for j in alive:
            if not (blocks[i].follows(blocks[j]) or blocks[j].follows(blocks[i])):
                found[i].append(j)
                found[j].append(i)
        alive.append(i)
    return found


def _orders(blocks: Sequence[Block], alive: Sequence[int]) -> Iterator[tuple[list[int], bool]]:
    indices = range(len(blocks))
    yield sorted(indices, key=lambda i: -blocks[i].size), False
    # In time order, with long-lived blocks at the two ends, a chain of layers wastes nothing.
    yield sorted(indices, key=lambda i: (blocks[i].first, -blocks[i].last)), True
    yield sorted(indices, key=lambda i: (-blocks[i].last, blocks[i].first)), True
    crowding = [max(alive[block.first : block.last + 1]) for block in blocks]
    shuffler = random.Random(0)
    while True:
        keys = [-load * shuffler.uniform(0.8, 1) for load in crowding]
        yield sorted(indices, key=keys.__getitem__), shuffler.random() < 0.5


def _place(
    blocks: Sequence[Block], neighbours: Sequence[Sequence[int]], order: Sequence[int], ceiling: int
) -> list[int]:
    """Each block goes in the lowest gap that fits or, if the floor is taken, to the `ceiling`."""
    offsets = [-1] * len(blocks)
    for i in order:
        taken = sorted(
            (offsets[j], offsets[j] + blocks[j].size) for j in neighbours[i] if offsets[j] >= 0
        )
        size, at = blocks[i].size, 0
        for start, stop in taken:
            if start - at >= size:
                break
            at = max(at, stop)
        if at and max(stop for _, stop in taken) <= ceiling - size:
            at = ceiling - size
        offsets[i] = at
    return offsets
