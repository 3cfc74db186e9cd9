"""What each tile of a stage computes, and the graph that computes it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from fissile.ir.access import Interval, Region, grains, needed, whole
from fissile.ir.constant import Constant
from fissile.ir.graph import Cut, Graph, Node, Value
from fissile.ops.move import Concat, Pad
from fissile.ops.views import Slice
from fissile.ops.visitor import Rewriter
from fissile.passes.split.axes import trace_axis

AXES = ("h", "w")


@dataclass(frozen=True)
class Stage:
    """The nodes from `start` up to `stop`, in `grid` tiles along H and W."""

    start: int
    stop: int
    grid: tuple[int, int]


class Step(NamedTuple):
    """One node's share of one tile."""

    node: Node
    region: Region
    reads: list[Region]


class Tiler:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.axes = [trace_axis(graph, name) for name in AXES]
        self.last_use = {x: at for at, node in enumerate(graph.nodes) for x in node.inputs}
        self.last_use |= dict.fromkeys(graph.outputs.values(), len(graph.nodes))
        self._step = cache(_step)

    def owned(self, x: Value, grid: Sequence[int], tile: Sequence[int]) -> Region | None:
        """A tile's part of a tensor that outlives its stage, if it can be cut so."""
        region = list(whole(x.shape))
        for axes, count, at in zip(self.axes, grid, tile, strict=True):
            if count > 1:
                if x not in axes or region[axes[x]] != (0, x.shape[axes[x]]):
                    return None
                extent = x.shape[axes[x]]
                if extent < count:
                    return None
                region[axes[x]] = Interval(at * extent // count, (at + 1) * extent // count)
        return tuple(region)

    def steps(self, stop: int, grid: Sequence[int], tile: Sequence[int]) -> Iterator[Step | None]:
        """For each node before `stop`, last first, as far as a stage can reach. None if idle."""
        wanted: dict[Value, Region] = {}
        for at in reversed(range(stop)):
            node = self.graph.nodes[at]
            y, region = node.output, wanted.pop(node.output, None)
            if self.last_use[y] >= stop:
                if (own := self.owned(y, grid, tile)) is None or not y.type.size:
                    return
                region = hull(region, own)
            step = None if region is None else self._step(node, region)
            for x, read in zip(node.inputs, step.reads, strict=True) if step else ():
                if x.constant is None and volume(read):
                    wanted[x] = hull(wanted.get(x), read)
            yield step


def _step(node: Node, wanted: Region) -> Step:
    shape = node.output.shape
    region = tuple(
        Interval(start // grain * grain, min(-(-stop // grain) * grain, extent))
        for (start, stop), grain, extent in zip(
            wanted, grains(node.access, shape), shape, strict=True
        )
    )
    inputs = zip(node.inputs, node.access, strict=True)
    return Step(node, region, [needed(maps, x.shape, region) for x, maps in inputs])


def hull(first: Region | None, second: Region) -> Region:
    if first is None:
        return second
    pairs = zip(first, second, strict=True)
    return tuple(Interval(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)


def volume(region: Region) -> int:
    count = 1
    for start, stop in region:
        count *= stop - start
    return count


def build_stages(tiler: Tiler, stages: Sequence[Stage]) -> Graph:
    graph, builder, done, cuts = tiler.graph, _Stages(tiler), 0, []
    for stage in stages:
        builder.add_whole(graph.nodes[done : stage.start])
        cuts += builder.add_stage(stage)
        done = stage.stop
    builder.add_whole(graph.nodes[done:])
    return replace(builder.result(), cuts=(*graph.cuts, *cuts))


class _Stages(Rewriter):
    def __init__(self, tiler: Tiler) -> None:
        super().__init__(tiler.graph)
        self._tiler = tiler

    def add_whole(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self[node.output] = self.copy(node)

    def add_stage(self, stage: Stage) -> list[Cut]:
        tiler, first, (rows, columns) = self._tiler, len(self._nodes), stage.grid
        nodes = self.source.nodes[stage.start : stage.stop]
        results = [node for node in nodes if tiler.last_use[node.output] >= stage.stop]
        parts: dict[Node, list[Value]] = {node: [] for node in results}
        entries: dict[tuple[int, ...], Step] = {}
        for tile in product(range(rows), range(columns)):
            pairs = zip(nodes, tiler.steps(stage.stop, stage.grid, tile), strict=False)
            steps = [step for _, step in pairs if step][::-1]
            pieces = self._add_tile(steps, f"h{tile[0]}" + f"w{tile[1]}" * (columns > 1))
            entries[tile] = steps[0]
            for node in results:
                own = tiler.owned(node.output, stage.grid, tile)
                assert own is not None
                with self.named(*node.names, device=node.device):
                    parts[node].append(self._part(node.output, own, pieces))
        for node, tiles in parts.items():
            y = node.output
            with self.named(*node.names, device=node.device):
                bands = [self._join(y, 1, tiles[i * columns :][:columns]) for i in range(rows)]
                self[y] = self._join(y, 0, bands)
            self.rename(self[y], y.name)
        added = sum(node.macs for node in self._nodes[first:]) - sum(node.macs for node in nodes)
        return self._cuts(stage, entries, added)

    def _join(self, y: Value, along: int, parts: Sequence[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        return self.apply(Concat(self._tiler.axes[along][y]), *parts, name=f"{y.name}/joined")

    def _add_tile(self, steps: Sequence[Step], label: str) -> dict[Value, tuple[Value, Region]]:
        # A tile that reused another's nodes would keep their results alive in between.
        self._known = {key: x for key, x in self._known.items() if x.constant is not None}
        pieces: dict[Value, tuple[Value, Region]] = {}
        for node, region, reads in steps:
            op, y = node.op.restrict(region, node.types), node.output
            with self.named(*node.names, device=node.device):
                inputs = [
                    self._part(x, read, pieces) for x, read in zip(node.inputs, reads, strict=True)
                ]
                if isinstance(op, Pad) and not any(map(any, op.pads)):
                    pieces[y] = inputs[0], region
                else:
                    pieces[y] = self.apply(op, *inputs, name=f"{y.name}/{label}"), region
        return pieces

    def _part(self, x: Value, region: Region, pieces: dict[Value, tuple[Value, Region]]) -> Value:
        if not volume(region):
            nothing = Slice.of(region).infer(x.type)
            return self.add_constant(Constant.of(np.empty(nothing.shape, x.dtype)), nothing)
        source, have = pieces[x] if x in pieces else (self[x], whole(x.shape))
        if have == region:
            return source
        pairs = zip(region, have, strict=True)
        local = tuple(Interval(a.start - b.start, a.stop - b.start) for a, b in pairs)
        return self.apply(Slice.of(local), source, name=f"{source.name}/part")

    def _cuts(self, stage: Stage, entries: dict[tuple[int, ...], Step], added: int) -> list[Cut]:
        """One for each axis, as the tiles share and read the stage's first input."""
        nodes = self.source.nodes[stage.start : stage.stop]
        cuts: list[Cut] = []
        names = tuple(dict.fromkeys(name for node in nodes for name in node.names))
        for along, count in enumerate(stage.grid):
            if count == 1:
                continue
            sizes, before, after = [], [], []
            for at in range(count):
                node, _, reads = entries[(0, at) if along else (at, 0)]
                x, axes = node.inputs[0], self._tiler.axes[along]
                extent, read = (
                    (x.shape[axes[x]], reads[0][axes[x]]) if x in axes else (0, Interval(0, 0))
                )
                start, stop = at * extent // count, (at + 1) * extent // count
                sizes.append(stop - start)
                before.append(max(start - read.start, 0))
                after.append(max(read.stop - stop, 0))
            extra = 0 if cuts else added
            cuts.append(
                Cut(AXES[along], tuple(sizes), tuple(before), tuple(after), (), names, extra)
            )
        return cuts
