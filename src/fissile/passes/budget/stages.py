"""Estimates the peak and the cost of every stage that is worth trying, from its middle tile."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

from fissile.ir.access import Region
from fissile.ir.graph import Node, Value
from fissile.ir.op import View
from fissile.ir.types import INT8, UINT8
from fissile.ops.window import Sliding
from fissile.passes.budget.tiles import Stage, Step, Tiler, hull, volume

GRIDS = (
    *((rows, 1) for rows in (2, 3, 4, 6, 8, 12, 16)),
    *((side, side) for side in (2, 3, 4, 6, 8)),
    *((1, columns) for columns in (2, 4, 8)),
)
MOST_WORK = 4
"""A stage does at most this many times its nodes' own work."""
MOST_PIECES = 1000
"""Operators in one stage: a runtime keeps a record of each."""
PIECE_MACS = 200_000
"""What one more operator costs, in multiply-adds."""


class Option(NamedTuple):
    """A stage, with its estimated peak in bytes and its cost in multiply-adds."""

    stage: Stage
    peak: int
    cost: float


def stage_options(tiler: Tiler, live: Mapping[str, int], keep_inputs: bool) -> list[Option]:
    """`live` is the measure of the uncut graph. It names the values that a runtime stores."""
    stored = {x for x in tiler.last_use if x.producer is None or x.name in live}
    held, ceiling = _held(tiler, stored, keep_inputs), max(live.values(), default=0)
    return [
        option
        for stop in held
        for grid in GRIDS
        for option in _ending_at(tiler, stop, grid, stored, held, ceiling)
    ]


def _held(tiler: Tiler, stored: set[Value], keep_inputs: bool) -> dict[int, int]:
    """The bytes alive before each node that does not continue the previous operator."""
    graph, found = tiler.graph, {}
    roots = {x: x for x in graph.inputs}
    alive = [x for x in graph.inputs if x in tiler.last_use]
    for at in range(len(graph.nodes) + 1):
        alive = [x for x in alive if tiler.last_use[x] >= at]
        tensors = {roots[x] for x in alive}
        if tensors <= stored:
            found[at] = sum(x.type.nbytes for x in tensors.union(graph.inputs * keep_inputs))
        if at < len(graph.nodes):
            node, y = graph.nodes[at], graph.nodes[at].output
            is_alias = y not in stored and isinstance(node.op, View)
            roots[y] = roots.get(node.inputs[0], y) if is_alias else y
            alive.append(y)
    return found


def _changes_sign(node: Node) -> bool:
    """TFLite Micro can convert uint8 but not slice or join it, so such a node stays whole."""
    return {node.inputs[0].dtype, node.output.dtype} == {UINT8, INT8}


class _Tally:
    """What a stage needs, as it grows from its last node toward its first."""

    def __init__(self, tiles: int, stored: set[Value]) -> None:
        self._tiles, self._stored = tiles, stored
        self._wanted: dict[Value, Region] = {}
        """What the tile's later nodes read of earlier ones."""
        self._making: dict[Value, int] = {}
        """A value that is not stored is part of the operator that makes its reader's result."""
        self._tile_bytes = 0
        self._result_bytes = 0
        """Of the tensors that outlive the stage."""
        self._uncut_work = 0
        self._work = 0.0
        self.largest_result = 0
        self.pieces = 0

    def add(self, step: Step, outlives: bool) -> None:
        node, y = step.node, step.node.output
        self._tile_bytes = max(self._tile_bytes, self._bytes_during(step))
        is_stored = y in self._stored
        effort = node.macs + y.type.size * is_stored
        self._uncut_work += effort
        self._work += effort * self._tiles * volume(step.region) / y.type.size
        self.pieces += self._tiles * is_stored
        if outlives:
            self._result_bytes += y.type.nbytes
            self.largest_result = max(self.largest_result, y.type.nbytes)

    def _bytes_during(self, step: Step) -> int:
        node, region, reads = step
        y = node.output
        self._wanted.pop(y, None)
        made = volume(region) * y.dtype.itemsize if y in self._stored else self._making.pop(y, 0)
        for x, read in zip(node.inputs, reads, strict=True):
            if x.constant is None and x in self._stored:
                self._wanted[x] = hull(self._wanted.get(x), read)
            elif x.constant is None:
                self._making[x] = made
        if isinstance(node.op, Sliding) and any(map(any, node.op.pads)):
            # A tile's padding is seldom the kind that an operator has, so it is a copy.
            made = max(made, volume(reads[0]) * node.inputs[0].dtype.itemsize)
        return made + sum(volume(part) * x.dtype.itemsize for x, part in self._wanted.items())

    @property
    def peak(self) -> int:
        """While the last tile runs, beside the results of the others."""
        return self._result_bytes * (self._tiles - 1) // self._tiles + self._tile_bytes

    @property
    def is_too_dear(self) -> bool:
        return self.pieces > MOST_PIECES or self._work > MOST_WORK * self._uncut_work

    @property
    def cost(self) -> float:
        """The repeated work, the joining of the results, and the added operators."""
        repeated = max(self._work - self._uncut_work, 0)
        return repeated + self._result_bytes + PIECE_MACS * (self.pieces + self._tiles)


def _ending_at(
    tiler: Tiler,
    stop: int,
    grid: tuple[int, int],
    stored: set[Value],
    held: Mapping[int, int],
    ceiling: int,
) -> Iterator[Option]:
    """The stages whose peaks are below `ceiling`, the shortest first."""
    tally, middle = _Tally(prod(grid), stored), [n // 2 for n in grid]
    for back, step in enumerate(tiler.steps(stop, grid, middle), 1):
        if step is not None:
            if _changes_sign(step.node):
                return
            tally.add(step, outlives=tiler.last_use[step.node.output] >= stop)
        if tally.is_too_dear or tally.peak >= ceiling:
            return
        start = stop - back
        if start in held and tally.pieces:
            peak = max(held[start] + tally.peak, held[stop] + tally.largest_result)
            if peak < ceiling:
                yield Option(Stage(start, stop, grid), peak, tally.cost)
