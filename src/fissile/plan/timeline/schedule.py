"""The schedule: the nodes in execution order, their buffers, and what each reads of others."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from fissile.arithmetic import round_up
from fissile.ir.access import Access, AxisMap, Bounds, Follows, Window
from fissile.ir.graph import Graph, Node, Value
from fissile.ir.size import (
    Symbol,
    always_equal,
    assume,
    evaluate,
    example,
    is_symbolic,
    span,
    symbols_of,
    typical,
    upper_bound,
)
from fissile.ir.types import TensorType
from fissile.ops.integer.sums import RunningSum
from fissile.ops.move import Concat
from fissile.plan.timeline.axes import assign_axes
from fissile.plan.timeline.join import Join
from fissile.plan.timeline.order import execution_order
from fissile.plan.timeline.placement import Placement
from fissile.plan.timeline.storage import Storage, is_alias
from fissile.plan.timeline.waves import arrange
from fissile.targets.offer import CHANNELS, COLUMNS, ROWS, Axes, Offer

ROLES = range(CHANNELS + 1)
"""Positions in `Axes`: batch, rows, columns and channels."""
STREAMED = range(COLUMNS + 1)
"""The roles along which a group of nodes is cut: batch, rows and columns."""
_MOST_SLACK = 16


def accumulates(node: Node) -> bool:
    """Whether the node's regions are those of its input, each of which adds to its whole output.

    It can only end a group, and one thread must take all rows and columns of an item, in order.
    """
    return isinstance(node.op, RunningSum)


def region_access(node: Node) -> Access:
    """What a region of the node's kernel reads."""
    return (tuple(map(Window, range(node.output.rank))),) if accumulates(node) else node.access


@dataclass(eq=False)
class Buffer:
    """The memory of one root tensor, and of all that are views of it."""

    root: Value
    type: TensorType
    in_arena: bool
    first: int
    last: int
    """The positions of the first and last node that use this buffer."""
    axes: Axes = field(default_factory=Axes)
    can_be_ring: bool = True
    """Whether every view keeps the buffer's batch, rows and columns, as a ring requires."""
    is_spilled: bool = False
    """Whether it lies in the scratch file if it is whole."""
    queues: set[str] = field(default_factory=set)
    """The device queues whose kernels read or write this buffer."""
    writers: list[int] = field(default_factory=list)
    """The positions of the nodes whose kernels write this buffer."""

    @property
    def pixel_bytes(self) -> int:
        """The bytes for each batch item, row and column."""
        streamed = self.axes[: len(STREAMED)]
        others = (n for axis, n in enumerate(self.type.shape) if axis not in streamed)
        return typical(upper_bound(prod(others))) * self.type.dtype.itemsize

    @property
    def arena_bytes(self) -> int:
        is_resident = self.in_arena and not self.is_spilled
        return typical(upper_bound(self.type.nbytes)) if is_resident else 0

    def extent(self, role: int) -> int:
        return typical(self.exact_extent(role))

    def exact_extent(self, role: int) -> int:
        axis = self.axes[role]
        return 1 if axis is None else self.type.shape[axis]


class Clamps(NamedTuple):
    """How far the `cap` and `floor` of some `Bounds` can move them off their lines.

    Rings are sized from these, so they must hold for all the extents that a plan serves.
    """

    span: int = 1
    """The most indices that an interval has where either of its ends is clamped."""
    lowered: int = 0
    """The most by which `cap` lowers a start."""
    raised: int = 0
    """The most by which `floor` raises a stop."""


@dataclass(frozen=True, eq=False)
class Edge:
    """What a part of one node's output needs of an earlier node's, for each streamed role."""

    source: int
    reader: int
    bounds: tuple[Bounds, ...]
    """At the typical sizes."""
    clamps: tuple[Clamps, ...]
    exact: tuple[Bounds, ...]
    partitions: frozenset[int]
    """The roles along which the reader's indices divide the source into blocks."""

    def is_identity(self, role: int) -> bool:
        """Whether each index of the reader reads just the same index of the source."""
        return self.bounds[role][:4] == (1, 1, 0, 0) and self.clamps[role] == (1, 0, 0)


@dataclass(eq=False)
class ScheduledNode:
    """A node, with all that planning needs to know of it."""

    node: Node
    placement: Placement | None
    """The node's device and kernels. None for an alias, which runs nothing."""
    axes: Axes
    buffer: Buffer
    """The buffer that holds the node's output."""
    tensors: tuple[Value, ...]
    """The node's inputs and output, apart from constants."""
    wave: int
    edges: list[Edge] = field(default_factory=list)
    """The edges to the nodes that this one reads, in the order in which it pulls their rows."""
    readers: list[Edge] = field(default_factory=list)
    depth: int = 0
    """The length of the longest path that leads to this node."""
    escapes: bool = False
    """Whether the node's output must be whole, however the nodes are grouped."""
    is_symbolic: bool = False
    """Whether the node's extents are only typical, so that its plan must serve any others too."""

    @cached_property
    def _exact_offers(self) -> dict[int, tuple[Offer, Offer]]:
        offers = self.placement.offers if self.placement else ()
        if self.is_symbolic:  # an axis that may grow has to be one that the kernel can cut
            offers = tuple(x for x in offers if all(a is None or x.granule[a] for a in self.axes))
        return {i: (_at_typical_sizes(offer), offer) for i, offer in enumerate(offers)}

    @cached_property
    def offers(self) -> tuple[Offer, ...]:
        """The node's kernels, with their scratch at the typical sizes."""
        return tuple(offer for offer, _ in self._exact_offers.values())

    def exact(self, offer: Offer) -> Offer:
        """One of `offers` as the kernel made it."""
        pairs = self._exact_offers.values()
        return replace(offer, scratch=next(x.scratch for _, x in pairs if x.code is offer.code))

    def extent(self, role: int) -> int:
        """At the typical sizes, which are all that the choice of groups knows."""
        return self._typical_extents[role]

    @cached_property
    def _typical_extents(self) -> tuple[int, ...]:
        """They are kept, since a later pin changes what is typical, and the groups rest on them."""
        return tuple(typical(self.exact_extent(role)) for role in ROLES)

    def exact_extent(self, role: int) -> int:
        axis = self.axes[role]
        domain = self.node.inputs[0] if accumulates(self.node) else self.node.output
        return 1 if axis is None else domain.shape[axis]

    def granule(self, offer: Offer | None, role: int) -> int:
        axis = self.axes[role]
        return 1 if axis is None or offer is None else offer.granule[axis] or self.extent(role)

    @property
    def pixels(self) -> int:
        return prod(self.extent(role) for role in STREAMED)


class Schedule:
    """The nodes in the order in which they run. A node's position is its index in `nodes`."""

    def __init__(
        self,
        graph: Graph,
        storage: Storage,
        place: Callable[[Node], Placement],
        ends: Container[Value] = (),
        spills: Callable[[Value], bool] = lambda _: False,
        keeps_order: bool = False,
    ) -> None:
        """`ends` are the last tensors of the graph's sweeps, if it has such.

        A whole tensor that `spills` lies in the scratch file.
        """
        self.graph, self.storage, self._spills = graph, storage, spills
        outputs = set(storage.outputs.values())
        nodes = storage.nodes if keeps_order else execution_order(storage.nodes, outputs, ends)
        placements = {node: place(node) for node in nodes if not is_alias(node)}
        self.axes = assign_axes(nodes, {node: p.offers[0] for node, p in placements.items()})
        self.buffers: dict[Value, Buffer] = {}
        """The buffer of each tensor that is not a constant."""
        self.shifts: dict[Value, int] = {}
        """The row of its buffer at which each tensor starts."""
        self.nodes: list[ScheduledNode] = []
        self.sweep_ends: list[int] = []
        """The position of each sweep's last node."""
        self._external = {*graph.inputs, *storage.outputs.values()}
        self._positions: dict[Value, int] = {}
        for node, wave in arrange(nodes, placements, keeps_order).items():
            self._append(node, placements.get(node), wave)
            if node.output in ends:  # no group reaches back into an earlier sweep
                self.nodes[-1].escapes = True
                self.sweep_ends.append(len(self.nodes) - 1)
                self._positions.clear()

    @property
    def distinct_buffers(self) -> list[Buffer]:
        """The buffers, each once, in the order of their first use."""
        return list(dict.fromkeys(self.buffers.values()))

    @property
    def has_several_queues(self) -> bool:
        """Whether more than one queue has work."""
        return (
            len({scheduled.placement.queue for scheduled in self.nodes if scheduled.placement}) > 1
        )

    def wave_and_queues(self, first: int, last: int) -> tuple[int, set[str]]:
        nodes = self.nodes[first : last + 1]
        return nodes[0].wave, {
            scheduled.placement.queue for scheduled in nodes if scheduled.placement
        }

    def overwritten(self, position: int, offer: Offer) -> Buffer | None:
        """A buffer that dies in this node, and that the node's output can overwrite in place."""
        node, mine = self.nodes[position].node, self.nodes[position].buffer
        if mine.root is not node.output or not mine.in_arena:
            return None
        for operand in sorted(offer.in_place):
            value = node.inputs[operand]
            buffer = self.buffers.get(value)
            if buffer is None or buffer.root is not value or not buffer.in_arena:
                continue
            sharing = [i for i, x in enumerate(node.inputs) if self.buffers.get(x) is buffer]
            if (
                buffer.last == position
                and len(buffer.queues) == 1  # another device may still be reading it
                and all(i in offer.in_place and node.inputs[i] is value for i in sharing)
                and always_equal(_footprint(buffer.type), _footprint(mine.type))
            ):
                return buffer
        return None

    def _append(self, node: Node, placement: Placement | None, wave: int) -> None:
        position, output = len(self.nodes), node.output
        tensors = tuple(x for x in (*node.inputs, output) if x.constant is None)
        for value in tensors:
            if value not in self.buffers:
                self._assign_buffer(value, position)
            self.buffers[value].last = position
            if placement:
                self.buffers[value].queues.add(placement.queue)
        if placement:
            self.buffers[output].writers.append(position)
        scheduled = ScheduledNode(
            node, placement, self.axes[output], self.buffers[output], tensors, wave
        )
        scheduled.is_symbolic = any(is_symbolic(*x.shape) for x in tensors)
        scheduled.escapes = output in self._external or output.type.size == 0 or accumulates(node)
        for value, maps in zip(node.inputs, region_access(node), strict=True):
            if value in self._positions:
                self._connect(self._positions[value], scheduled, position, maps)
        # Short branches are pulled first, so that they are done with the rows that long ones pass.
        scheduled.edges.sort(
            key=lambda edge: (self.nodes[edge.source].depth, edge.bounds[ROWS].high)
        )
        scheduled.depth = self.nodes[scheduled.edges[-1].source].depth + 1 if scheduled.edges else 0
        if not accumulates(node):
            self._positions[output] = position
        self.nodes.append(scheduled)

    def _connect(
        self, earlier: int, reader: ScheduledNode, position: int, maps: Sequence[AxisMap]
    ) -> None:
        """Adds the edge by which `reader`, at `position`, reads the node at `earlier`."""
        source, op = self.nodes[earlier], reader.node.op
        exact = tuple(_bounds(source, reader, maps, role) for role in STREAMED)
        bounds = tuple(x._replace(cap=typical(x.cap), floor=typical(x.floor)) for x in exact)
        clamps = tuple(
            _clamps(exact[r], source.exact_extent(r), reader.exact_extent(r)) for r in STREAMED
        )
        partitions = frozenset(
            role
            for role, (scale, *rest) in enumerate(exact)
            if scale > 1 and rest[:3] == [1, 0, scale - 1] and not clamps[role].lowered
        )
        edge = Edge(earlier, position, bounds, clamps, exact, partitions)
        reader.edges.append(edge)
        source.readers.append(edge)
        # A kernel takes a ring only along its own rows, and a crop would leave one.
        is_crop = not always_equal(source.exact_extent(ROWS), source.buffer.exact_extent(ROWS))
        if reader.placement and not bounds[ROWS].scale and is_crop:
            source.buffer.can_be_ring = False
        # The parts of such a concat would each have to start at their own row.
        if isinstance(op, Concat) and op.axis in reader.axes[: len(STREAMED)]:
            source.escapes = True

    def _assign_buffer(self, value: Value, position: int) -> None:
        root, views = self.storage.path(value)
        if root not in self.buffers:
            type, axes = self.storage.root_type(root), self.axes.get(root, Axes())
            in_arena = root not in self._external and root.constant is None
            in_arena &= not (root.producer and isinstance(root.producer.op, Join))
            buffer = self.buffers[root] = Buffer(root, type, in_arena, position, position, axes)
            buffer.is_spilled = in_arena and not is_symbolic(*type.shape) and self._spills(root)
            self.shifts[root] = 0
        buffer = self.buffers[value] = self.buffers[root]
        view_maps = [view.access(source)[0] for source, view in views]
        followed, self.shifts[value] = _follow(buffer, view_maps)
        own = _long_axes(self.axes.get(value, Axes()), value.shape)
        buffer.can_be_ring &= buffer.in_arena and followed == own


def _at_typical_sizes(offer: Offer) -> Offer:
    if not is_symbolic(offer.scratch):
        return offer
    return replace(offer, scratch=typical(upper_bound(offer.scratch)))


def _footprint(type: TensorType) -> object:
    return type.shape, type.strides, type.dtype.itemsize


def _long_axes(axes: Axes, shape: Sequence[int]) -> list[int | None]:
    """The streamed axes, with None for those of size 1."""
    streamed = axes[: len(STREAMED)]
    return [axis if axis is not None and shape[axis] not in (0, 1) else None for axis in streamed]


def _follow(
    buffer: Buffer, views: Sequence[Sequence[AxisMap]]
) -> tuple[list[int | None] | None, int]:
    """Where the buffer's streamed axes end up after some views, and the shift along its rows.

    The axes are None if a view does more to one of them than move or crop it.
    """
    axes, shift = _long_axes(buffer.axes, buffer.type.shape), 0
    for maps in views:
        for role, axis in enumerate(axes):
            if axis is not None:
                rule = maps[axis]
                if not isinstance(rule, Window) or rule.stride != 1 or is_symbolic(rule.before):
                    return None, 0
                axes[role] = rule.axis
                shift -= rule.before if role == ROWS else 0
    return axes, shift


def _bounds(
    source: ScheduledNode, reader: ScheduledNode, maps: Sequence[AxisMap], role: int
) -> Bounds:
    """An edge's bounds along one role. The scale is 0 if any part needs all of the source."""
    axis, extent = source.axes[role], source.exact_extent(role)
    needs_whole_rows = role != ROWS and any(offer.sequential for offer in source.offers)
    rule = None if axis is None or needs_whole_rows else maps[axis]
    if (
        isinstance(rule, Follows)
        and rule.axis == reader.axes[role]
        and reader.node.output.type.size
    ):
        bounds = rule.bounds(extent)
        # A symbolic offset, such as SAME padding's, is covered by the range of its values.
        low, high = span(bounds.low)[0], span(bounds.high)[1]
        slack = example(bounds.low) - low + high - example(bounds.high)
        if not is_symbolic(bounds.scale, bounds.divisor) and slack <= _MOST_SLACK:
            covered = bounds._replace(low=low, high=high)
            if not any(map(_grows, _clamped(covered, extent, reader.exact_extent(role)))):
                return covered
    return Bounds(0, 1, 0, 0, 0, extent)


def _clamps(bounds: Bounds, source_extent: int, reader_extent: int) -> Clamps:
    if not bounds.scale:
        return Clamps()
    first, last, lowered, raised = map(_most, _clamped(bounds, source_extent, reader_extent))
    return Clamps(max(first, last), lowered, raised)


def _clamped(bounds: Bounds, source_extent: int, reader_extent: int) -> tuple[int, ...]:
    """The indices below the floor and above the cap, and how far a start and a stop may move."""
    scale, divisor, low, high, cap, floor = bounds
    lowered = (scale * (reader_extent - 1) + low) // divisor - cap
    return floor, source_extent - cap, lowered, floor - (high // divisor + 1)


def _grows(size: int) -> bool:
    """Whether it rises with some symbol, so that no ring of one size serves them all."""

    def at_highest(chosen: Symbol) -> int:
        return evaluate(size, lambda x: x.high if x is chosen else x.example, {})

    return any(at_highest(x) > max(example(size), 0) + _MOST_SLACK for x in symbols_of(size))


def _most(size: int) -> int:
    """A number, from 0 up, that `size` never exceeds. A guard may have to see to that."""
    usual = max(example(size), 0)
    if span(size)[1] <= usual + 4 * _MOST_SLACK:
        return max(span(size)[1], 0)
    # Powers of four keep the variants few, if it grows from call to call.
    room = usual and 1 << round_up((usual - 1).bit_length(), 2)
    assume(room - size)
    return room
