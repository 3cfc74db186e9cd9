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
from fissile.passes.budget.tiles import Stage, Tiler, hull, volume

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


def _ending_at(
    tiler: Tiler,
    stop: int,
    grid: tuple[int, int],
    stored: set[Value],
    held: Mapping[int, int],
    ceiling: int,
) -> Iterator[Option]:
    count, middle = prod(grid), [n // 2 for n in grid]
    wanted: dict[Value, Region] = {}
    # A value that is not stored is part of the operator that makes its reader's result.
    making: dict[Value, int] = {}
    working = results = largest = pieces = own_work = 0
    work = 0.0
    for back, step in enumerate(tiler.steps(stop, grid, middle), 1):
        if step is not None:
            node, region, reads = step
            if _changes_sign(node):
                return
            y = node.output
            wanted.pop(y, None)
            made = volume(region) * y.dtype.itemsize if y in stored else making.pop(y, 0)
            for x, read in zip(node.inputs, reads, strict=True):
                if x.constant is None and x in stored:
                    wanted[x] = hull(wanted.get(x), read)
                elif x.constant is None:
                    making[x] = made
            if isinstance(node.op, Sliding) and any(map(any, node.op.pads)):
                # A tile's padding is seldom the kind that an operator has, so it is a copy.
                made = max(made, volume(reads[0]) * node.inputs[0].dtype.itemsize)
            read_bytes = sum(volume(part) * x.dtype.itemsize for x, part in wanted.items())
            working = max(working, read_bytes + made)
            effort = node.macs + y.type.size * (y in stored)
            own_work += effort
            work += effort * count * volume(region) / y.type.size
            pieces += count * (y in stored)
            if tiler.last_use[y] >= stop:
                results, largest = results + y.type.nbytes, max(largest, y.type.nbytes)
        inside = results * (count - 1) // count + working
        if pieces > MOST_PIECES or work > MOST_WORK * own_work or inside >= ceiling:
            return
        start = stop - back
        if start in held and pieces:
            peak = max(held[start] + inside, held[stop] + largest)
            cost = max(work - own_work, 0) + results + PIECE_MACS * (pieces + count)
            if peak < ceiling:
                yield Option(Stage(start, stop, grid), peak, cost)
