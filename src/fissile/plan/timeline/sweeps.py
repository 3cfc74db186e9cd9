"""Rewrites a graph as sweeps over the image, so that a large tensor need not wait in memory.

A node that reads all rows of a tensor, as a statistic does, splits a network into levels. A tensor
that a later level needs is either a checkpoint, and kept whole, or is computed again from the
nearest checkpoints. Each sweep computes one checkpoint, or several that share their sources.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fissile.ir.access import Follows
from fissile.ir.graph import Graph, Node, Value
from fissile.ir.op import Control
from fissile.ir.size import typical
from fissile.ops.move import Concat
from fissile.plan.arena import Block, loads
from fissile.plan.timeline.join import join
from fissile.plan.timeline.schedule import STREAMED, accumulates, region_access
from fissile.plan.timeline.storage import copy_of
from fissile.targets.offer import Axes

_TINY_BYTES = 4096
_MOST_NODES = 8192
"""Sweeps grow with the square of the levels. More nodes than this take too long to plan."""
_JOINED_ROWS = 16
"""Results share a sweep if one has no more than this times the rows of another."""
_AGAIN = "computed again, since keeping it whole would not fit; with --spill it would be kept"


class Sweeps(NamedTuple):
    graph: Graph
    ends: frozenset[Value]
    """The result of each sweep's last node."""
    checkpoint_bytes: int
    """The most that the checkpoints take at once."""
    joins: int


@dataclass
class _Sweep:
    results: list[Value]
    members: set[Value] = field(default_factory=set)
    """The tensors that it computes, its results included."""


class SweepMaker:
    """The levels of a graph, along the rows that `axes` gives its tensors.

    The `unstreamed` results are computed whole. Sweeps that a device runs `in_tiles` need no
    `Join`, since a tiled span can have several results.
    """

    def __init__(
        self,
        graph: Graph,
        axes: Mapping[Value, Axes],
        unstreamed: frozenset[Value] = frozenset(),
        in_tiles: bool = False,
    ) -> None:
        self._graph, self._unstreamed, self._in_tiles = graph, unstreamed, in_tiles
        self._axes = {n.output: axes.get(n.output, Axes()) for n in graph.nodes}
        self._producers = {node.output: node for node in graph.nodes}
        self._positions = {value: i for i, value in enumerate(self._producers)}
        self._levels: dict[Value, int] = {}
        self._whole = {x for x in graph.outputs.values() if x in self._producers}
        for node in graph.nodes:
            self._levels[node.output] = max(self._input_levels(node), default=0)
            if not self._rows(node.output) > 1 or _bytes(node.output) <= _TINY_BYTES:
                self._whole.add(node.output)
        self._crossing = {
            x
            for node in graph.nodes
            for x in node.inputs
            if self._levels.get(x, self._levels[node.output]) < self._levels[node.output]
        } - self._whole

    def _rows(self, value: Value) -> int:
        axis = self._axes[value].rows
        return 1 if axis is None else typical(value.shape[axis])

    def _input_levels(self, node: Node) -> Iterator[int]:
        axes = self._axes[node.output]
        is_pieced = isinstance(node.op, Concat) and node.op.axis in axes[: len(STREAMED)]
        for x, maps in zip(node.inputs, region_access(node), strict=True):
            if x in self._producers:
                rule = None if (axis := self._axes[x].rows) is None else maps[axis]
                follows = isinstance(rule, Follows) and rule.axis == axes.rows
                is_read_whole = (
                    is_pieced or not follows or bool({x, node.output} & self._unstreamed)
                )
                if is_read_whole:
                    self._whole.add(x)
                ends_level = is_read_whole and self._rows(x) > 1
                yield self._levels[x] + (ends_level or accumulates(self._producers[x]))

    def choices(self) -> Iterator[Sweeps]:
        """With ever fewer checkpoints. Each saves at least half the memory of the one before."""
        if any(isinstance(node.op, Control) for node in self._graph.nodes):
            return
        keeping = self._with_checkpoints(self._whole | self._crossing)
        if keeping is None:
            return
        if keeping.joins:
            yield keeping
        # Leaving one tensor out makes its sources cross instead, so the choice is by size alone.
        limit, least = max(map(_bytes, self._crossing), default=0), keeping.checkpoint_bytes
        sizes = sorted({0, *map(_bytes, self._producers)}, reverse=True)
        for size in sizes:
            if size < limit:
                sweeps = self._with_checkpoints(self._checkpoints(size))
                if sweeps is None:
                    return
                if 2 * sweeps.checkpoint_bytes <= least:
                    least = sweeps.checkpoint_bytes
                    yield sweeps
                limit = size * 3 // 4

    def _checkpoints(self, largest: int) -> set[Value]:
        """Those that must be whole, and those of up to `largest` bytes that a later level needs."""
        kept, needed_at = set(self._whole), dict[Value, int]()
        for node in reversed(self._graph.nodes):
            value, level = node.output, self._levels[node.output]
            if needed_at.get(value, level) > level and _bytes(value) <= largest:
                kept.add(value)
            latest = level if value in kept else needed_at.get(value, level)
            for x in node.inputs:
                needed_at[x] = max(needed_at.get(x, 0), latest)
        return kept

    def _with_checkpoints(self, kept: set[Value]) -> Sweeps | None:
        sweeps: list[_Sweep] = []
        count = 0
        for value in sorted(kept, key=lambda x: (self._levels[x], self._positions[x])):
            members = self._members(value, kept)
            if not sweeps or not self._can_join(sweeps[-1], value, members):
                sweeps.append(_Sweep([]))
            count += len(members - sweeps[-1].members)
            if count > max(_MOST_NODES, 2 * len(self._positions)):
                return None
            sweeps[-1].results.append(value)
            sweeps[-1].members |= members
        return self._written(sweeps)

    def _members(self, result: Value, kept: set[Value]) -> set[Value]:
        found, pending = {result}, [result]
        while pending:
            for x in self._producers[pending.pop()].inputs:
                if x in self._producers and x not in kept and x not in found:
                    found.add(x)
                    pending.append(x)
        return found

    def _can_join(self, sweep: _Sweep, result: Value, members: set[Value]) -> bool:
        first, rows = sweep.results[0], [self._rows(x) for x in (*sweep.results, result)]
        reads = {x for member in members for x in self._producers[member].inputs}
        return (
            self._levels[first] == self._levels[result]
            and not reads.isdisjoint(sweep.members)
            and min(rows) > 1
            and max(rows) <= _JOINED_ROWS * min(rows)
            and (members | sweep.members).isdisjoint(self._unstreamed)
        )

    def _written(self, sweeps: list[_Sweep]) -> Sweeps:
        nodes: list[Node] = []
        ends: list[Value] = []
        stored: dict[Value, Value] = {}
        lifetimes: dict[Value, Block] = {}
        computed: set[Value] = set()

        def add(node: Node) -> Value:
            nodes.append(node)
            return node.output

        for number, sweep in enumerate(sweeps):
            own: dict[Value, Value] = {}
            read: set[Value] = set()
            for value in sorted(sweep.members, key=self._positions.__getitem__):
                node, inputs = self._producers[value], []
                for x in node.inputs:
                    inputs.append(own.get(x) or stored.get(x, x))
                    if x not in own and x in stored:
                        lifetimes[x] = lifetimes[x]._replace(last=number)
                        # A checkpoint that lay in a concat would make all of that whole.
                        if isinstance(node.op, Concat) and value not in sweep.results:
                            inputs[-1] = add(copy_of(stored[x], x.type, node.names, node.reason))
                read.update(node.inputs)
                # The tiler's search tells tensors by their names.
                suffix = f"/sweep{number}" * (self._in_tiles and value in computed)
                own[value] = clone = Value(value.name + suffix, value.type)
                reason = _AGAIN if value in computed and node.macs else node.reason
                clone.producer = replace(node, inputs=tuple(inputs), output=clone, reason=reason)
                add(clone.producer)
            computed |= sweep.members
            for value in sweep.results:
                stored[value] = own[value]
                # Tasks overlap in what they read, but must not in what they keep.
                if value in read and not self._in_tiles:
                    names, reason = self._producers[value].names, "copied out of the stream"
                    stored[value] = add(copy_of(own[value], value.type, names, reason))
                nbytes = 0 if self._graph.is_output(value) else _bytes(value)
                lifetimes[value] = Block(nbytes, number, number)
            if len(results := sweep.results) > 1 and not self._in_tiles:
                add(join([stored[x] for x in results], [self._axes[x] for x in results]))
            ends.append(nodes[-1].output)
        outputs = {name: stored.get(x, x) for name, x in self._graph.outputs.items()}
        return Sweeps(
            replace(self._graph, nodes=tuple(nodes), outputs=outputs),
            frozenset(ends),
            max(loads(list(lifetimes.values())), default=0),
            sum(len(sweep.results) > 1 for sweep in sweeps),
        )


def _bytes(value: Value) -> int:
    return typical(value.type.nbytes)
