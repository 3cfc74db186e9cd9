"""Tiled spans: which region each tile owns, and the graph that runs the tiles in turn."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product
from math import inf
from typing import NamedTuple

from fissile.ir.access import Interval, Region, whole
from fissile.ir.graph import Cut, Graph, Value, names_of
from fissile.ir.op import View
from fissile.ops.elementwise import Map
from fissile.ops.move import Concat
from fissile.ops.visitor import Rewriter
from fissile.passes.axes import trace_axis
from fissile.passes.tiler import HeldRegion, Restriction, TileBuilder, Tiler, Wanted, join

AXES = ("h", "w")


class TiledSpan(NamedTuple):
    """The nodes from `start` up to `stop`, run in `grid` tiles along H and W."""

    start: int
    stop: int
    grid: tuple[int, int]


class _StagingTile(TileBuilder):
    """A tile that reads and writes the `staged` tensors only through copies of its parts."""

    def __init__(self, builder: Rewriter, label: str, staged: Container[Value]) -> None:
        super().__init__(builder, label)
        self._staged = staged

    def fetch(self, x: Value, region: Region) -> Value:
        part = self.copied(x, super().fetch(x, region))
        if x in self._staged:
            self.hold(x, region, part)
        return part

    def copied(self, x: Value, part: Value) -> Value:
        """A part of `x`, which is copied if `x` is staged."""
        if x not in self._staged:
            return part
        names, device = (x.producer.names, x.producer.device) if x.producer else ((), None)
        with self.builder.named(*names, device=device):
            name, reason = f"{x.name}/staged", "a tile of a tensor that stays on the host"
            copy = Map.copy(part.type)
            return self.builder.apply(copy, part, name=name, order=x.type.order, reason=reason)


def staged_tensors(graph: Graph, larger_than: float = inf) -> frozenset[Value]:
    """The graph's inputs and outputs, all tensors above a size, and those that alias them."""
    staged = {*graph.inputs, *graph.outputs.values()}
    large = {node.output for node in graph.nodes if node.output.type.nbytes > larger_than}
    for node in reversed(graph.nodes):
        if isinstance(node.op, Concat) and node.output in large:
            large.update(x for x in node.inputs if x.constant is None)
    staged |= large
    for node in graph.nodes:
        if isinstance(node.op, View) and node.inputs[0] in staged:
            staged.add(node.output)
    return frozenset(staged)


class SpanTiler:
    """Traces and builds the tiled spans of one graph.

    A tile copies its parts of the `staged` tensors, which can then be whole outside the budget.
    If there are `ends`, only spans that end with one of them are worth trying.
    """

    def __init__(
        self,
        graph: Graph,
        staged: frozenset[Value] = frozenset(),
        ends: frozenset[Value] = frozenset(),
    ) -> None:
        self.graph, self.staged, self.ends, self._tiler = graph, staged, ends, Tiler(graph)
        self._axes = [trace_axis(graph, name) for name in AXES]
        self.last_use = {x: at for at, node in enumerate(graph.nodes) for x in node.inputs}
        self.last_use |= dict.fromkeys(graph.outputs.values(), len(graph.nodes))

    def trace(
        self, stop: int, grid: Sequence[int], tile: Sequence[int]
    ) -> Iterator[list[Restriction]]:
        """A tile's restrictions of each node before `stop`, last first, as far as a span can go."""
        nodes, wanted = self.graph.nodes[:stop], Wanted()
        traced = self._tiler.trace(nodes, wanted)
        for node in reversed(nodes):
            if self.last_use[y := node.output] >= stop:
                if not self._can_divide(y, grid):
                    return
                wanted.setdefault(y, []).append(self._owned(y, grid, tile))
            yield next(traced)

    def build(self, spans: Sequence[TiledSpan]) -> Graph:
        builder, cuts, done = Rewriter(self.graph), list(self.graph.cuts), 0
        for span in spans:
            builder.copy_all(self.graph.nodes[done : span.start])
            cuts += self._add_span(builder, span)
            done = span.stop
        builder.copy_all(self.graph.nodes[done:])
        return replace(builder.result(), cuts=tuple(cuts))

    def _cut_axes(self, grid: Sequence[int]) -> list[int]:
        return [along for along, count in enumerate(grid) if count > 1]

    def _can_divide(self, x: Value, grid: Sequence[int]) -> bool:
        """Whether the grid divides a different axis of `x` each way, into parts with elements."""
        counts = {self._axes[along].get(x): grid[along] for along in self._cut_axes(grid)}
        is_distinct = len(counts) == len(self._cut_axes(grid)) and x.type.size > 0
        return is_distinct and all(a is not None and x.shape[a] >= n for a, n in counts.items())

    def _owned(self, x: Value, grid: Sequence[int], tile: Sequence[int]) -> Region:
        """A tile's part of a tensor that outlives its span."""
        region = list(whole(x.shape))
        for along in self._cut_axes(grid):
            axis = self._axes[along][x]
            region[axis] = _share(x.shape[axis], tile[along], grid[along])
        return tuple(region)

    def _add_span(self, builder: Rewriter, span: TiledSpan) -> list[Cut]:
        first, (rows, columns) = len(builder.nodes), span.grid
        nodes = self.graph.nodes[span.start : span.stop]
        results: dict[Value, list[HeldRegion]] = {
            node.output: [] for node in nodes if self.last_use[node.output] >= span.stop
        }
        entries: dict[tuple[int, ...], Restriction] = {}
        for at in product(range(rows), range(columns)):
            # A tile that reused another's nodes would keep their results alive in between.
            builder.forget_nodes()
            tile = _StagingTile(builder, f"h{at[0]}" + f"w{at[1]}" * (columns > 1), self.staged)
            traced = islice(self.trace(span.stop, span.grid, at), len(nodes))
            for restriction in reversed([one for some in traced for one in some]):
                entries.setdefault(at, restriction)
                tile.add(restriction)
            for y, parts in results.items():
                owned = self._owned(y, span.grid, at)
                parts.append(HeldRegion(owned, tile.copied(y, tile.read(y, owned))))
        for y, parts in results.items():
            axes = [self._axes[along][y] for along in self._cut_axes(span.grid)]
            builder[y] = join(builder, y, parts, axes)
        added = sum(node.macs for node in builder.nodes[first:]) - sum(node.macs for node in nodes)
        first_cut, *others = (self._cut(span, a, entries) for a in self._cut_axes(span.grid))
        return [replace(first_cut, added_macs=added), *others]

    def _cut(
        self, span: TiledSpan, along: int, entries: Mapping[tuple[int, ...], Restriction]
    ) -> Cut:
        """The report of how the tiles along one axis share and read the span's first input."""
        axes, count, owned, read = self._axes[along], span.grid[along], [], []
        for at in range(count):
            entry = entries[(0, at) if along else (at, 0)]
            x = entry.node.inputs[0]
            owned.append(_share(x.shape[axes[x]] if x in axes else 0, at, count))
            read.append(entry.reads[0][axes[x]] if x in axes else Interval(0, 0))
        return Cut.of(AXES[along], owned, read, names_of(self.graph.nodes[span.start : span.stop]))


def _share(extent: int, at: int, count: int) -> Interval:
    return Interval(at * extent // count, (at + 1) * extent // count)
