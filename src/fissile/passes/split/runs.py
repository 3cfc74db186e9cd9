"""Decides what each piece of each node computes.

Pieces *own* a partition of a node's output. Inside a run they also compute the halo that later
nodes of the run read, so they need nothing from each other. Between runs they exchange halos. The
graph is walked from its outputs, and a run grows until recomputing costs more than an exchange.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import gcd, lcm

from fissile.ir.access import Follows, Interval, Region, grains, whole, with_interval
from fissile.ir.graph import Graph, Node, Value
from fissile.ir.op import View
from fissile.passes.split.axes import IMAGE_AXES, Link, followed, keeps_index, links
from fissile.passes.split.request import Split
from fissile.passes.split.shares import Partition, hull, partition, traced_back

EXCHANGE_MACS = 400_000
"""What the pieces lose by waiting for each other once, in multiply-adds."""
EXCHANGE_MACS_PER_BYTE = 8
"""What it costs to copy a piece, so that it lies next to its halo."""
MOST_REPEATED = 0.75
"""However cheap it is, a run ends before it computes this much of a tensor twice."""

IMAGE_SLACK, CHANNEL_SLACK = 0.1, 0.25
"""How far a piece may stray from its share to end on a stride, or on a whole vector."""


@dataclass(frozen=True)
class Banded:
    """A node whose pieces each compute an interval of one output axis."""

    node: Node
    axis: int
    owned: Partition
    computed: tuple[Interval, ...]
    """Holds `owned` if anything outside the run reads the result. Empty if a piece is idle."""
    repeated: int
    """The MACs recomputed from here to the end of the run, along the dearest path."""
    readers: tuple[Node, ...]
    """The consumers in the same run."""

    def region(self, piece: int) -> Region:
        return with_interval(whole(self.node.output.shape), self.axis, self.computed[piece])

    def reads(self, piece: int) -> list[Region]:
        """What a piece needs of each input."""
        return self.node.reads(self.region(piece))

    def read_along(self, link: Link, piece: int) -> Interval:
        assert isinstance(link.rule, Follows)
        wanted = self.computed[piece]
        return link.rule.interval(wanted, link.extent) if wanted.size else wanted


def grain_of(node: Node, axis: int) -> int:
    return grains(node.access, node.output.shape)[axis]


def divide_channels(extent: int, split: Split, grain: int, lanes: int) -> Partition:
    return partition(extent, split.shares, grain, lcm(lanes, grain), CHANNEL_SLACK)


def plan_runs(
    graph: Graph, split: Split, axes: Mapping[Node, int], lanes: int
) -> list[list[Banded]]:
    """The runs of the nodes in `axes`, each in execution order."""
    planner = _Planner(graph, split, axes, lanes)
    for node in reversed(graph.nodes):
        planner.add(node)
    runs = _connected([planner.bands[node] for node in graph.nodes if node in axes])
    return [run for run in runs if not all(isinstance(band.node.op, View) for band in run)]


class _Planner:
    """Takes nodes last to first.

    A node's depth counts the exchanges between it and the outputs. It only joins the run of
    consumers at its own depth, so no path leaves a run and comes back to it.
    """

    def __init__(self, graph: Graph, split: Split, axes: Mapping[Node, int], lanes: int) -> None:
        self.graph, self.split, self.axes, self.lanes = graph, split, axes, lanes
        self.bands: dict[Node, Banded] = {}
        self.depths: dict[Node, int] = {}
        self.periods: dict[Value, int] = {}
        self.stage_macs: dict[Value, int] = {}
        """The MACs that make a value, from the last point before it at which a run may end."""
        for node in graph.nodes:
            if node in axes:
                self.periods[node.output] = self._period(node)
                feeding = (x for x in set(node.inputs) if not self._may_end_at(x))
                carried = max((self.stage_macs.get(x, 0) for x in feeding), default=0)
                self.stage_macs[node.output] = node.macs + carried

    def add(self, node: Node) -> None:
        consumers = self.graph.consumers(node.output)
        joinable = [c for c in consumers if self._passes_pieces(node, c)]
        depths = (self.depths[c] + (c in self.axes and c not in joinable) for c in consumers)
        self.depths[node] = max(depths, default=0)
        if node not in self.axes:
            return
        readers = [self.bands[c] for c in joinable if self.depths[c] == self.depths[node]]
        band = self._joined(node, readers) if readers else None
        if band is None:
            self.depths[node] += bool(readers)
            band = self._last_of_run(node)
        self.bands[node] = band

    def _links(self, node: Node, consumer: Node) -> list[Link]:
        axis = self.axes[node]
        return [k for k in links(consumer) if k.value is node.output and k.axis == axis]

    def _passes_pieces(self, node: Node, consumer: Node) -> bool:
        """Whether each piece of `consumer` could read just one piece of `node`."""
        if node not in self.axes or consumer not in self.axes:
            return False
        return all(
            followed(link.rule) == self.axes[consumer]
            and (self.split.axis in IMAGE_AXES or keeps_index(consumer, link))
            for link in self._links(node, consumer)
        )

    def _last_of_run(self, node: Node) -> Banded:
        axis = self.axes[node]
        extent, grain = node.output.shape[axis], grain_of(node, axis)
        if self.split.axis in IMAGE_AXES:
            period = self.periods[node.output]
            owned = partition(extent, self.split.shares, grain, period, IMAGE_SLACK)
        else:
            owned = divide_channels(extent, self.split, grain, self.lanes)
        return Banded(node, axis, owned, owned, 0, ())

    def _joined(self, node: Node, readers: Sequence[Banded]) -> Banded | None:
        """The node as a member of its readers' run, unless an exchange is better."""
        axis, value = self.axes[node], node.output
        extent = value.shape[axis]
        reads = [(band, link) for band in readers for link in self._links(node, band.node)]
        first, first_link = reads[0]
        assert isinstance(first_link.rule, Follows)
        owned = traced_back(first.owned, first_link.rule, extent)
        if owned is None:
            return None
        shared = self.graph.is_output(value) or len(readers) < len(self.graph.consumers(value))
        computed = []
        for piece, own in enumerate(owned):
            wanted = [band.read_along(link, piece) for band, link in reads]
            computed.append(hull([*wanted, own] if shared else wanted, grain_of(node, axis)))
        repeated = max(band.repeated for band in readers)
        if self._may_end_at(value):
            twice = (sum(part.size for part in computed) - hull(computed).size) / extent
            cost = int(self.stage_macs[value] * max(twice, 0))
            repeated += cost
            exchange = EXCHANGE_MACS + EXCHANGE_MACS_PER_BYTE * value.type.nbytes
            if twice >= MOST_REPEATED or (cost and repeated > exchange):
                return None
        consumers = tuple(band.node for band in readers)
        return Banded(node, axis, owned, tuple(computed), repeated, consumers)

    def _may_end_at(self, value: Value) -> bool:
        """Not between a node and the elementwise work after it, which one kernel will do."""
        return not all(map(_is_elementwise, self.graph.consumers(value)))

    def _period(self, node: Node) -> int:
        """The multiple at which a cut of this output is also a cut of every tensor before it."""
        axis = self.axes[node]
        period = grain = grain_of(node, axis)
        for link in links(node):
            if isinstance(link.rule, Follows) and followed(link.rule) == axis:
                bounds = link.rule.bounds(link.extent)
                step = bounds.divisor * self.periods.get(link.value, 1)
                period = lcm(period, step // gcd(step, bounds.scale))
        return period if period < node.output.shape[axis] else grain


def _is_elementwise(node: Node) -> bool:
    along = (link for link in links(node) if link.extent > 1)
    return not node.macs and all(keeps_index(node, link) for link in along)


def _connected(bands: Sequence[Banded]) -> list[list[Banded]]:
    """The bands, grouped with their readers by union-find."""
    parents = {band.node: band.node for band in bands}

    def root(node: Node) -> Node:
        while parents[node] is not node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for band in bands:
        for reader in band.readers:
            parents[root(reader)] = root(band.node)
    runs: dict[Node, list[Banded]] = {}
    for band in bands:
        runs.setdefault(root(band.node), []).append(band)
    return list(runs.values())
