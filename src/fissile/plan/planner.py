"""From a graph to a program: chooses a plan, then writes down where each operand lies."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from fissile.ir.access import Broadcast, Follows
from fissile.ir.graph import Graph, Node, Value
from fissile.ir.types import dense_strides
from fissile.plan.arena import aligned
from fissile.plan.emit.handoff import hand_off
from fissile.plan.groups.cost import Resources
from fissile.plan.groups.precedents import Precedents
from fissile.plan.groups.search import Plan, find_plan
from fissile.plan.program import Group, Operand, Program, Rolling, Space, Stage, Tenant
from fissile.plan.timeline.axes import variable_axes
from fissile.plan.timeline.flow import STREAMED, Buffer, Flow, Unit
from fissile.plan.timeline.placement import Placement
from fissile.plan.timeline.storage import assign_storage
from fissile.sizes import Budget
from fissile.targets.cpu.signature import Layout
from fissile.targets.offer import CHANNELS, ROWS, Axes, Weights

Variable = Mapping[Value, frozenset[int]]


def make_program(
    graph: Graph,
    place: Callable[[Node, frozenset[int]], Placement],
    resources: Resources,
    budget: Budget = None,
    symbolic: Mapping[str, frozenset[int]] | None = None,
    precedents: Precedents | None = None,
) -> Program:
    """`symbolic` names, for some tensors, the axes whose size the code should not depend on.

    `place` is given each node, with the axes of its output that change along with those.
    """
    storage = assign_storage(graph)
    tensors, named = (*graph.inputs, *(node.output for node in storage.nodes)), symbolic or {}
    seeds = {
        x: frozenset(a for a in named[x.name] if a < x.rank) for x in tensors if x.name in named
    }
    variable = variable_axes(storage.nodes, seeds)
    # A budget may need any kernel and any group, whatever served at another size.
    precedents = precedents if variable and budget is None else None

    def placed(node: Node) -> Placement:
        axes = variable.get(node.output, frozenset())
        found = place(node, axes)
        return precedents.narrowed(node, found, axes, resources) if precedents else found

    flow = Flow(graph, storage, placed)
    plan = find_plan(flow, resources, budget, precedents.groups(flow) if precedents else None)
    if precedents:
        precedents.record(flow, plan.schedules)
    weights: dict[Hashable, tuple[int, Weights]] = {}
    callers = {x: i for i, x in enumerate((*graph.inputs, *storage.outputs.values()))}
    groups = (
        _GroupWriter(flow, plan, i, variable, callers, weights, resources.threads > 1).group()
        for i, schedule in enumerate(plan.schedules)
        if any(pace.offer for pace in schedule.paces)
    )
    program = Program(
        {x.name: x.type for x in graph.inputs},
        {name: x.type.with_order(()) for name, x in storage.outputs.items()},
        tuple(groups),
        tuple(found for _, found in weights.values()),
        plan.arena_bytes,
        nodes=tuple(unit.node for unit in flow.units),
        results=tuple(storage.outputs.values()),
        tenants=tuple(
            Tenant(b.root.name, aligned(b.arena_bytes), b.first, b.last, plan.offsets.get(b))
            for b in dict.fromkeys(flow.buffers.values())
            if b.arena_bytes
        ),
    )
    handoffs = hand_off(flow, list(program.segments()), plan.offsets, callers)
    return replace(program, handoffs=handoffs)


class _GroupWriter:
    def __init__(
        self,
        flow: Flow,
        plan: Plan,
        number: int,
        variable: Variable,
        callers: Mapping[Value, int],
        weights: dict[Hashable, tuple[int, Weights]],
        threaded: bool,
    ) -> None:
        self._flow, self._plan, self._number, self._variable = flow, plan, number, variable
        self._callers, self._weights, self._threaded = callers, weights, threaded
        self._schedule, self._measure = plan.schedules[number], plan.measures[number]
        self._units = flow.units[self._schedule.first : self._schedule.last + 1]
        sizes = map(self._measure.ring_bytes, self._measure.rings)
        starts = accumulate(sizes, initial=aligned(self._measure.scratch))
        self._ring_offsets = dict(zip(self._measure.rings, starts, strict=False))

    def group(self) -> Group:
        schedule, plan = self._schedule, self._plan
        return Group(
            next(unit.placement.target for unit in self._units if unit.placement),
            tuple(self._stage(i, unit) for i, unit in enumerate(self._units)),
            schedule.steps,
            schedule.workers,
            plan.working_offsets[self._number],
            self._measure.worker_bytes,
            plan.live_bytes[self._number],
            self._units[0].wave,
        )

    def _stage(self, i: int, unit: Unit) -> Stage:
        node, first, pace = unit.node, self._schedule.first, self._schedule.paces[i]
        extents = tuple(unit.extent(role) for role in range(4))
        edges = tuple((e.source - first, e.bounds) for e in unit.edges if e.source >= first)
        if pace.offer is None or unit.placement is None:
            return Stage(node, pace, node.reason, extents, Axes(), (), None, (), edges, 0)
        packed = tuple(Operand(Space.WEIGHTS, self._index(w), 0) for w in pace.offer.weights)
        inputs = tuple(
            None if position in pace.offer.packed else self._input(unit, position)
            for position in range(len(node.inputs))
        )
        output = self._operand(node.output, unit.axes.rows, ())
        cut, macs = self._cut(i, unit), self._measure.macs[i]
        return Stage(
            node, pace, unit.placement.reason, extents, cut, inputs, output, packed, edges, macs
        )

    def _cut(self, i: int, unit: Unit) -> Axes:
        """The axes along which calls differ, or might in the plan for another size."""
        sink, steps = self._units[-1], self._schedule.steps
        variable = self._variable.get(unit.node.output, frozenset())
        axes = []
        for role, axis in enumerate(unit.axes):
            shared = steps[role] < sink.extent(role)
            partial = role in self._measure.partial[i]
            banded = role == ROWS and (
                self._schedule.paces[i].band < unit.extent(ROWS) or unit is not sink
            )
            might = axis in variable or (
                bool(variable) and (role == ROWS or (self._threaded and role == CHANNELS))
            )
            axes.append(
                axis if might or (unit.extent(role) > 1 and (shared or partial or banded)) else None
            )
        return Axes(*axes)

    def _index(self, weights: Weights) -> int:
        return self._weights.setdefault(weights.key, (len(self._weights), weights))[0]

    def _input(self, unit: Unit, position: int) -> Operand:
        value, maps = unit.node.inputs[position], unit.node.access[position]
        broadcast = [axis for axis, rule in enumerate(maps) if isinstance(rule, Broadcast)]
        follows = {
            r.axis: a for a, r in enumerate(maps) if isinstance(r, Follows) and a not in broadcast
        }
        if value.constant is None:
            return self._operand(
                value, None if unit.axes.rows is None else follows.get(unit.axes.rows), broadcast
            )
        constant, type = value.constant, value.type
        dense = Weights(
            (constant.key, type.order), type.nbytes, lambda: constant.array.transpose(type.order)
        )
        strides = type.strides
        layout = Layout(type.dtype, type.shape, _zeroed(strides, type.shape))
        changing = self._variable.get(unit.node.output, frozenset())
        variable = {
            axis for along, axis in follows.items() if along in changing and type.shape[axis] > 1
        }
        limit = min((strides[axis] for axis in variable), default=None)
        return Operand(
            Space.WEIGHTS, self._index(dense), 0, layout, _general(layout, variable, limit)
        )

    def _operand(self, value: Value, rows_axis: int | None, broadcast: Sequence[int]) -> Operand:
        """`rows_axis` is the axis that the kernel could take in a ring."""
        buffer, itemsize = self._flow.buffers[value], value.dtype.itemsize
        root_strides = self._root_strides(buffer)
        offset, strides = self._flow.storage.locate(value, root_strides)
        variable = self._variable.get(value, frozenset()) - set(broadcast)
        layout = Layout(value.dtype, value.shape, _zeroed(strides, value.shape))
        operand = Operand(Space.ARENA, 0, offset * itemsize)
        if buffer in self._measure.rings:
            rolling = self._rolling(buffer, root_strides, self._flow.shifts[value])
            operand = Operand(
                Space.WORKER, 0, self._ring_offsets[buffer] + operand.offset, rolling=rolling
            )
            if rolling.rows < buffer.extent(ROWS):
                span = rolling.rows * rolling.strides[ROWS] // itemsize
                layout = replace(layout, ring_axis=self._flow.axes[value].rows, ring_span=span)
        elif buffer.in_arena:
            operand = Operand(Space.ARENA, 0, self._plan.offsets[buffer] + operand.offset)
        else:
            operand = replace(operand, space=Space.CALLER, index=self._callers[buffer.root])
        changing = self._variable.get(buffer.root, frozenset())
        # Another size may be grouped in another way, so even rows of a fixed count may then roll.
        if changing and buffer.axes.rows is not None and root_strides[buffer.axes.rows] > 1:
            changing |= {buffer.axes.rows}
        could_roll = bool(variable) and rows_axis is not None and abs(strides[rows_axis]) > 1
        if (rows_axis in variable or could_roll) and layout.ring_axis is None:
            layout = Layout(layout.dtype, layout.shape, layout.strides, rows_axis)
        limit = min((root_strides[axis] for axis in changing), default=None)
        return replace(operand, layout=layout, compiled=_general(layout, variable, limit))

    def _root_strides(self, buffer: Buffer) -> tuple[int, ...]:
        shape = list(buffer.type.shape)
        for axis, size in zip(buffer.axes, self._measure.rings.get(buffer, ()), strict=False):
            if axis is not None:
                shape[axis] = size
        return dense_strides(shape, buffer.type.order)

    def _rolling(self, buffer: Buffer, root_strides: Sequence[int], shift: int) -> Rolling:
        owner = next(i for i, unit in enumerate(self._units) if unit.buffer is buffer)
        axes, itemsize = (buffer.axes[role] for role in STREAMED), buffer.type.dtype.itemsize
        strides = tuple(0 if axis is None else root_strides[axis] * itemsize for axis in axes)
        return Rolling(owner, strides, self._measure.rings[buffer][ROWS], shift)


def _zeroed(strides: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """An axis of size 1 broadcasts, so its stride is 0."""
    return tuple(stride if n != 1 else 0 for stride, n in zip(strides, shape, strict=True))


def _general(layout: Layout, variable: Collection[int], limit: int | None) -> Layout:
    """Leaves out the variable sizes, and the strides beyond `limit`, which grow with them."""
    if limit is None and not variable:
        return layout
    shape = tuple(None if axis in variable else n for axis, n in enumerate(layout.shape))
    strides = tuple(
        None
        if limit is not None and (abs(stride or 0) > limit or (axis in variable and not stride))
        else stride
        for axis, stride in enumerate(layout.strides)
    )
    return Layout(
        layout.dtype, shape, strides, layout.ring_axis, 0 if layout.ring_axis is None else None
    )
