"""What each tile of a stage computes, and the graph that computes it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, product
from typing import NamedTuple

from fissile.ir.access import Interval, Region, grains, whole
from fissile.ir.graph import Cut, Graph, Node, Value, names_of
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


class _Piece(NamedTuple):
    """A new value that holds a region of an old one."""

    value: Value
    region: Region


class Tiler:
    """Traces a tile back through a graph."""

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
                region[axes[x]] = _share(extent, at, count)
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
            if region is None:
                yield None
                continue
            step = self._step(node, region)
            for x, read in zip(node.inputs, step.reads, strict=True):
                if x.constant is None and volume(read):
                    wanted[x] = hull(wanted.get(x), read)
            yield step


def _step(node: Node, wanted: Region) -> Step:
    """`wanted` is widened to where the node can be cut."""
    shape = node.output.shape
    region = tuple(
        Interval(start // grain * grain, min(-(-stop // grain) * grain, extent))
        for (start, stop), grain, extent in zip(
            wanted, grains(node.access, shape), shape, strict=True
        )
    )
    return Step(node, region, node.reads(region))


def _share(extent: int, at: int, count: int) -> Interval:
    return Interval(at * extent // count, (at + 1) * extent // count)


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
    """Builds the tiled graph, a stretch of nodes at a time."""

    def __init__(self, tiler: Tiler) -> None:
        super().__init__(tiler.graph)
        self._tiler = tiler

    def add_whole(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self[node.output] = self.copy(node)

    def add_stage(self, stage: Stage) -> list[Cut]:
        tiler, first, (rows, columns) = self._tiler, len(self.nodes), stage.grid
        nodes = self.source.nodes[stage.start : stage.stop]
        results = [node for node in nodes if tiler.last_use[node.output] >= stage.stop]
        parts: dict[Node, list[Value]] = {node: [] for node in results}
        entries: dict[tuple[int, ...], Step] = {}
        for tile in product(range(rows), range(columns)):
            backward = islice(tiler.steps(stage.stop, stage.grid, tile), len(nodes))
            steps = [step for step in backward if step][::-1]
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
        added = sum(node.macs for node in self.nodes[first:]) - sum(node.macs for node in nodes)
        return self._cuts(stage, entries, added)

    def _join(self, y: Value, along: int, parts: Sequence[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        return self.apply(Concat(self._tiler.axes[along][y]), *parts, name=f"{y.name}/joined")

    def _add_tile(self, steps: Sequence[Step], label: str) -> dict[Value, _Piece]:
        # A tile that reused another's nodes would keep their results alive in between.
        self.forget_nodes()
        pieces: dict[Value, _Piece] = {}
        for node, region, reads in steps:
            op, y = node.op.restrict(region, node.types), node.output
            with self.named(*node.names, device=node.device):
                inputs = [
                    self._part(x, read, pieces) for x, read in zip(node.inputs, reads, strict=True)
                ]
                if isinstance(op, Pad) and op.is_identity:
                    pieces[y] = _Piece(inputs[0], region)
                else:
                    pieces[y] = _Piece(self.apply(op, *inputs, name=f"{y.name}/{label}"), region)
        return pieces

    def _part(self, x: Value, region: Region, pieces: dict[Value, _Piece]) -> Value:
        if not volume(region):
            return self.empty_part(x, region)
        source, have = pieces[x] if x in pieces else (self[x], whole(x.shape))
        if have == region:
            return source
        pairs = zip(region, have, strict=True)
        local = tuple(Interval(a.start - b.start, a.stop - b.start) for a, b in pairs)
        return self.apply(Slice.of(local), source, name=f"{source.name}/part")

    def _cuts(self, stage: Stage, entries: dict[tuple[int, ...], Step], added: int) -> list[Cut]:
        """One for each axis, as the tiles share and read the stage's first input."""
        names = names_of(self.source.nodes[stage.start : stage.stop])
        cuts: list[Cut] = []
        for along, count in enumerate(stage.grid):
            if count == 1:
                continue
            axes, owned, read = self._tiler.axes[along], [], []
            for at in range(count):
                step = entries[(0, at) if along else (at, 0)]
                x = step.node.inputs[0]
                owned.append(_share(x.shape[axes[x]] if x in axes else 0, at, count))
                read.append(step.reads[0][axes[x]] if x in axes else Interval(0, 0))
            cut = Cut.of(AXES[along], owned, read, names)
            cuts.append(cut if cuts else replace(cut, added_macs=added))
        return cuts
