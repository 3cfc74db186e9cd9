"""Estimates the peak and the cost of every span that is worth trying, from its middle tile."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import inf, prod
from typing import NamedTuple

import numpy as np

from fissile.ir.access import Region, hull, volume
from fissile.ir.graph import Node, Value
from fissile.ir.op import View
from fissile.ir.types import INT8, UINT8, Array
from fissile.ops.window import Sliding
from fissile.passes.budget.spans import SpanTiler, TiledSpan
from fissile.passes.tiler import Restriction

GRIDS = (
    *((rows, 1) for rows in (2, 3, 4, 6, 8, 12, 16)),
    *((side, side) for side in (2, 3, 4, 6, 8)),
    *((1, columns) for columns in (2, 4, 8)),
)
STAGED_GRIDS = (
    *GRIDS,
    *((3, 2), (4, 3), (5, 4), (5, 5), (12, 12), (16, 16)),
    *((rows, 1) for rows in (24, 32, 48, 64)),
)
"""A device takes far larger images than a runtime that keeps them whole."""
MOST_WORK = 4
"""A span does at most this many times its nodes' own work."""
MOST_PIECES, MOST_STAGED_PIECES = 1000, 4000
"""The most operators in one span, since a runtime keeps a record of each."""
PIECE_MACS = 200_000
"""What one more operator costs, in multiply-adds."""


class Tilings(NamedTuple):
    """The ways to run the same consecutive nodes. A span of None is one node that stays whole."""

    first: int
    spans: Sequence[TiledSpan | None]
    cycles: Array
    """The added work, at one cycle for each multiply-add."""
    live_bytes: Array


def list_tilings(
    tiler: SpanTiler, live: Mapping[str, int], keep_inputs: bool, limit: float = inf
) -> list[list[Tilings]]:
    """For each node, the node alone and the spans ending with it that would lower the peak.

    `live` has the live bytes of the uncut graph, for each value that a runtime stores. Spans that
    need more than `limit` are left out.
    """
    stored = {x for x in tiler.last_use if x.producer is None or x.name in live}
    held = _held(tiler, stored, keep_inputs)
    ceiling = min(max(live.values(), default=0), limit + 1)
    endings, grids = [], STAGED_GRIDS if tiler.staged else GRIDS
    for at, node in enumerate(tiler.graph.nodes):
        by_start: dict[int, list[tuple[TiledSpan, float, int]]] = {}
        may_end = held.get(at + 1, inf) < ceiling and (not tiler.ends or node.output in tiler.ends)
        for grid in grids if may_end else ():
            for estimate in _ending_at(tiler, at + 1, grid, stored, held, ceiling):
                by_start.setdefault(estimate[0].start, []).append(estimate)
        endings.append(
            [Tilings(at, [None], np.zeros(1), np.array([live.get(node.output.name, 0)]))]
        )
        for start, estimates in by_start.items():
            spans, costs, peaks = zip(*estimates, strict=True)
            endings[-1].append(Tilings(start, spans, np.array(costs), np.array(peaks)))
    return endings


def _held(tiler: SpanTiler, stored: set[Value], keep_inputs: bool) -> dict[int, int]:
    """The bytes alive before each node that does not continue the previous operator."""
    graph, found = tiler.graph, {}
    roots = {x: x for x in graph.inputs}
    alive = [x for x in graph.inputs if x in tiler.last_use]
    for at in range(len(graph.nodes) + 1):
        alive = [x for x in alive if tiler.last_use[x] >= at]
        tensors = {roots[x] for x in alive}
        if tensors <= stored:
            counted = tensors.union(graph.inputs * keep_inputs) - tiler.staged
            found[at] = sum(x.type.nbytes for x in counted)
        if at < len(graph.nodes):
            node, y = graph.nodes[at], graph.nodes[at].output
            is_alias = y not in stored and isinstance(node.op, View)
            roots[y] = roots.get(node.inputs[0], y) if is_alias else y
            alive.append(y)
    return found


def _changes_sign(node: Node) -> bool:
    """TFLite Micro can convert uint8 but not slice or join it, so such a node stays whole."""
    return {node.inputs[0].dtype, node.output.dtype} == {UINT8, INT8}


class _Totals:
    """Sums the bytes and the work of a span, as it grows from its last node toward its first."""

    def __init__(self, tiler: SpanTiler, tiles: int, stored: set[Value]) -> None:
        self._tiler, self._tiles, self._stored = tiler, tiles, stored
        self._wanted: dict[Value, Region] = {}
        """What the tile's later nodes read of earlier ones."""
        self._fused: dict[Value, int] = {}
        """For each value that is not stored, the result bytes of the operator that holds it."""
        self._tile_bytes = 0
        self._result_bytes = 0
        """The bytes of the tensors that outlive the span."""
        self._uncut_work = 0
        self._work = 0.0
        self.largest_result = 0
        self.pieces = 0

    def add(self, restrictions: Sequence[Restriction], outlives: bool) -> None:
        node = restrictions[0].node
        y, is_stored = node.output, node.output in self._stored
        effort = node.macs + y.type.size * is_stored
        self._uncut_work += effort
        for restriction in restrictions:
            self._tile_bytes = max(self._tile_bytes, self._bytes_during(restriction))
            self._work += effort * self._tiles * volume(restriction.region) / y.type.size
            self.pieces += self._tiles * is_stored
        if outlives and y not in self._tiler.staged:
            self._result_bytes += y.type.nbytes
            self.largest_result = max(self.largest_result, y.type.nbytes)

    def _bytes_during(self, restriction: Restriction) -> int:
        node, region, reads = restriction
        y = node.output
        self._wanted.pop(y, None)
        made = volume(region) * y.dtype.itemsize if y in self._stored else self._fused.pop(y, 0)
        for x, read in zip(node.inputs, reads, strict=True):
            if x.constant is None and x in self._stored:
                self._wanted[x] = hull(self._wanted[x], read) if x in self._wanted else read
            elif x.constant is None:
                self._fused[x] = made
        if isinstance(node.op, Sliding) and any(map(any, node.op.pads)) and not self._tiler.staged:
            # A tile's padding is seldom the kind that an operator has, so it is a copy.
            made = max(made, volume(reads[0]) * node.inputs[0].dtype.itemsize)
        return made + sum(volume(part) * x.dtype.itemsize for x, part in self._wanted.items())

    @property
    def peak(self) -> int:
        """The bytes alive while the last tile runs, with the results of the others."""
        return self._result_bytes * (self._tiles - 1) // self._tiles + self._tile_bytes

    @property
    def is_too_costly(self) -> bool:
        most_pieces = MOST_STAGED_PIECES if self._tiler.staged else MOST_PIECES
        return self.pieces > most_pieces or self._work > MOST_WORK * self._uncut_work

    @property
    def cost(self) -> float:
        """The repeated work, the joining of the results, and the added operators."""
        repeated = max(self._work - self._uncut_work, 0)
        return repeated + self._result_bytes + PIECE_MACS * (self.pieces + self._tiles)


def _ending_at(
    tiler: SpanTiler,
    stop: int,
    grid: tuple[int, int],
    stored: set[Value],
    held: Mapping[int, int],
    ceiling: float,
) -> Iterator[tuple[TiledSpan, float, int]]:
    """The spans whose peaks are below `ceiling`, the shortest first, with cost and peak."""
    totals, middle = _Totals(tiler, prod(grid), stored), [n // 2 for n in grid]
    for back, restrictions in enumerate(tiler.trace(stop, grid, middle), 1):
        if restrictions:
            node = restrictions[0].node
            if _changes_sign(node):
                return
            totals.add(restrictions, outlives=tiler.last_use[node.output] >= stop)
        if totals.is_too_costly or totals.peak >= ceiling:
            return
        start = stop - back
        if start in held and totals.pieces:
            peak = max(held[start] + totals.peak, held[stop] + totals.largest_result)
            if peak < ceiling:
                yield TiledSpan(start, stop, grid), totals.cost, peak
