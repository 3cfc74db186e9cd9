"""Builds the cut graph from a plan.

A banded tensor exists only as its pieces. They are joined when something needs all of it, so a
concat is never followed by a split: a piece that needs its neighbour's rows gets just those.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from graphlib import TopologicalSorter

from fissile.ir.access import Interval, Region, whole, with_interval
from fissile.ir.graph import Graph, Node, Value
from fissile.ir.op import Op
from fissile.ops.move import Concat, Pad
from fissile.ops.views import Slice
from fissile.ops.visitor import Rewriter
from fissile.ops.window import Sliding
from fissile.passes.split.plan import Folded, Plan, sliced_types
from fissile.passes.split.request import AXES
from fissile.passes.split.runs import Banded


def build_pieces(graph: Graph, plan: Plan) -> tuple[Graph, Counter[Node]]:
    """The cut graph, and the MACs that each old node gained."""
    cutter = _Cutter(graph, plan)
    runs = {band.node: run for run in plan.runs for band in run}
    folds = {fold.node: fold for fold in plan.folds}
    for node in _in_order(graph, plan):
        if node in runs:
            cutter.add_run(runs[node])
        elif node in folds:
            cutter.add_fold(folds[node])
        else:
            cutter.add_whole(node)
    result = cutter.result()
    added = Counter({node: -node.macs for node in (*runs, *folds)})
    for piece in result.nodes:
        if piece.output in cutter.origins:
            added[cutter.origins[piece.output]] += piece.macs
    return result, added


def _in_order(graph: Graph, plan: Plan) -> Iterator[Node]:
    """The graph's own order as far as it can be kept, where a run's first node stands for it."""
    place = {node: i for i, node in enumerate(graph.nodes)}
    place |= {band.node: place[run[0].node] for run in plan.runs for band in run}
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for node in graph.nodes:
        before = {place[x.producer] for x in node.inputs if x.producer is not None}
        sorter.add(place[node], *before - {place[node]})
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        position = heapq.heappop(ready)
        sorter.done(position)
        yield graph.nodes[position]


class _Cutter(Rewriter):
    """Joins the pieces of a banded tensor only when `self[old]` asks for all of it."""

    def __init__(self, source: Graph, plan: Plan) -> None:
        super().__init__(source)
        self.plan = plan
        self.origins: dict[Value, Node] = {}
        """The old node of which each new value is a piece."""
        self._bands = {band.node.output: band for run in plan.runs for band in run}
        self._pieces: dict[tuple[Value, int], Value] = {}

    def __getitem__(self, old: Value) -> Value:
        if old in self._bands and old not in self.replacements:
            node = self._bands[old].node
            parts = self._owned_parts(old, whole(old.shape))
            with self.named(*node.names, device=node.device):
                join = Concat(self._bands[old].axis)
                self[old] = self.apply(join, *parts, name=old.name, order=old.type.order)
        return super().__getitem__(old)

    def add_whole(self, node: Node) -> None:
        if node in self.plan.reasons:
            why = f"not split on {AXES[self.plan.split.axis]}: {self.plan.reasons[node]}"
            node = replace(node, reason="; ".join(filter(None, (node.reason, why))))
        self[node.output] = self.copy(node)

    def add_run(self, run: Sequence[Banded]) -> None:
        """One piece after the other, so that only one piece's inner tensors are alive at a time."""
        for piece in range(len(self.plan.split.shares)):
            for band in run:
                if band.computed[piece].size:
                    node = band.node
                    op = node.op.restrict(band.region(piece), node.types)
                    reads = _without_needless_crop(band, op, piece)
                    self._pieces[node.output, piece] = self._add_piece(node, op, reads, piece)

    def add_fold(self, fold: Folded) -> None:
        node, partials = fold.node, fold.node.op.partials(fold.node.types)
        assert partials is not None
        results = [
            self._add_piece(node, partials.piece, fold.reads(piece), piece)
            for piece in range(len(fold.parts))
        ]
        with self.named(*node.names, device=node.device):
            total = reduce(lambda a, b: self.apply(partials.combine, a, b), results)
            total = self.apply(partials.finish, total) if partials.finish else total
        self.rename(total, node.output.name)
        # Combining says nothing of what the integers mean.
        total.type = node.output.type
        self[node.output] = total

    def _add_piece(self, node: Node, op: Op, reads: Sequence[Region], piece: int) -> Value:
        inputs = [
            self._fetch(x, region, node, piece)
            for x, region in zip(node.inputs, reads, strict=True)
        ]
        if _changes_nothing(op, inputs[0]):
            return inputs[0]
        name = f"{node.output.name}/{self.plan.split.axis}{piece}"
        with self.named(*node.names, device=self._device_of(node, piece)):
            order = node.output.type.order
            result = self.apply(op, *inputs, name=name, order=order, reason=node.reason)
        self.origins[result] = node
        return result

    def _device_of(self, node: Node, piece: int) -> str | None:
        devices = self.plan.split.devices
        return devices[piece] if devices else node.device

    def _fetch(self, old: Value, region: Region, reader: Node, piece: int) -> Value:
        """A region of an old tensor, for one piece of `reader`."""
        if not all(interval.size for interval in region):
            return self.empty_part(old, region)
        band = self._bands.get(old)
        if band is not None:
            wanted, have = region[band.axis], band.computed[piece]
            if have.start <= wanted.start and wanted.stop <= have.stop:
                return self._part_of_piece(old, piece, region)
            if wanted.size < old.shape[band.axis]:
                parts = self._owned_parts(old, region)
                with self.named(*reader.names, device=self._device_of(reader, piece)):
                    return self.concat(parts, band.axis)
        source = self[old]
        with self.named(*reader.names, device=reader.device):
            return self._crop(source, region)

    def _owned_parts(self, old: Value, region: Region) -> list[Value]:
        """The region, from the pieces that own it."""
        band, parts = self._bands[old], []
        wanted = region[band.axis]
        for piece, own in enumerate(band.owned):
            part = Interval(max(own.start, wanted.start), min(own.stop, wanted.stop))
            if part.size > 0:
                parts.append(
                    self._part_of_piece(old, piece, with_interval(region, band.axis, part))
                )
        return parts

    def _part_of_piece(self, old: Value, piece: int, region: Region) -> Value:
        band = self._bands[old]
        (start, stop), origin = region[band.axis], band.computed[piece].start
        local = with_interval(region, band.axis, Interval(start - origin, stop - origin))
        # Sliced where it lies, so that only the slice travels between devices.
        with self.named(*band.node.names, device=self._device_of(band.node, piece)):
            return self._crop(self._pieces[old, piece], local)

    def _crop(self, x: Value, region: Region) -> Value:
        if region == whole(x.shape):
            return x
        return self.apply(Slice.of(region), x, name=f"{x.name}/part")


def _changes_nothing(op: Op, x: Value) -> bool:
    """Whether a piece of a crop or a pad lies away from the edge that it works on."""
    if isinstance(op, Pad):
        return op.is_identity
    return op == Slice.of(whole(x.shape))


def _without_needless_crop(band: Banded, op: Op, piece: int) -> list[Region]:
    """A piece's reads. On axes that are not cut, a window skips the last indices by itself."""
    reads, node = band.reads(piece), band.node
    if isinstance(op, Sliding):
        axes = enumerate(zip(reads[0], node.inputs[0].shape, strict=True))
        source = tuple(
            Interval(read.start, extent) if axis > 1 and axis != band.axis and read.size else read
            for axis, (read, extent) in axes
        )
        wider = [source, *reads[1:]]
        shape = tuple(interval.size for interval in band.region(piece))
        if op.infer(*sliced_types(node, wider)).shape == shape:
            return wider
    return reads
