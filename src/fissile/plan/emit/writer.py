"""Writes a `Grouping` down as a `Program`: its groups, stages and allocations.

The grouping speaks of typical sizes. Here its choices are stretched to the exact ones.
"""

from __future__ import annotations

from dataclasses import replace

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.size import is_symbolic, maximum, minimum, typical
from fissile.plan.arena import aligned
from fissile.plan.emit.dependencies import find_dependencies
from fissile.plan.emit.memory import ArenaLayout, lay_out
from fissile.plan.emit.operands import BufferAssignment, GroupOperands
from fissile.plan.emit.paging import file_windows, longest_band
from fissile.plan.groups.packing import Grouping
from fissile.plan.groups.whole import whole_tensors
from fissile.plan.program import Allocation, Group, Program, Stage
from fissile.plan.timeline.placement import DRIVER
from fissile.plan.timeline.schedule import ROLES, Schedule, accumulates
from fissile.targets.cpu.target import CPU
from fissile.targets.offer import CHANNELS, COLUMNS, ROWS, Axes


def write_program(schedule: Schedule, grouping: Grouping, threaded: bool) -> Program:
    inputs, outputs = schedule.graph.inputs, schedule.storage.outputs
    arena = lay_out(schedule, grouping)
    callers = {x: i for i, x in enumerate((*inputs, *outputs.values()))}
    assignment = BufferAssignment(arena.offsets, callers, grouping.spill_offsets)
    groups = tuple(
        _GroupWriter(schedule, grouping, number, arena, assignment).group(threaded)
        for number, config in enumerate(grouping.configs)
        if any(row_schedule.offer for row_schedule in config.row_schedules)
    )
    program = Program(
        inputs={x.name: x.type for x in inputs},
        outputs={name: x.type.with_order(()) for name, x in outputs.items()},
        groups=groups,
        weights=(),
        arena_bytes=arena.nbytes,
        spill_bytes=grouping.spill_bytes,
        scope=schedule.graph.scope,
        nodes=tuple(scheduled.node for scheduled in schedule.nodes),
        results=tuple(outputs.values()),
        allocations=tuple(
            Allocation(b.root.name, aligned(b.arena_bytes), b.first, b.last, arena.offsets.get(b))
            for b in schedule.distinct_buffers
            if b.arena_bytes
        ),
        whole=tuple(whole_tensors(schedule, grouping)),
        planned_cycles=grouping.cycles,
    )
    dependencies = find_dependencies(schedule, list(program.segments()), assignment)
    return replace(program, weights=tuple(assignment.weights), dependencies=dependencies)


class _GroupWriter:
    """Writes the group of this number. Its stages are known by their index in it."""

    def __init__(
        self,
        schedule: Schedule,
        grouping: Grouping,
        number: int,
        arena: ArenaLayout,
        assignment: BufferAssignment,
    ) -> None:
        self._config, self._measure = grouping.configs[number], grouping.measures[number]
        self._nodes = schedule.nodes[self._config.first : self._config.last + 1]
        self._area, self._area_offset = arena.areas[number], arena.area_offsets[number]
        self._live_bytes, self._assignment = grouping.live_bytes[number], assignment
        self._operands = GroupOperands(schedule, self._nodes, self._area, assignment)
        self._steps = tuple(map(self._step, ROLES))
        self._symbolic_roles = {
            role for role in ROLES for x in self._nodes if is_symbolic(x.exact_extent(role))
        }

    def group(self, threaded: bool) -> Group:
        target = next(x.placement.target for x in self._nodes if x.placement)
        return Group(
            target=CPU if target == DRIVER else target,
            stages=tuple(self._stage(index, threaded) for index in range(len(self._nodes))),
            steps=self._steps,
            workers=self._config.workers,
            worker_offset=self._area_offset,
            worker_bytes=self._area.nbytes,
            live_bytes=self._live_bytes,
            wave=self._nodes[0].wave,
        )

    def _step(self, role: int) -> int:
        """A task's size along a role. Any size is cut into as many parts as the typical one."""
        sink, step = self._nodes[-1], self._config.steps[role]
        extent = sink.exact_extent(role)
        if not is_symbolic(extent):
            return step
        parts = ceil_div(sink.extent(role), step)
        if parts == 1:
            return maximum(extent, 1)
        if len(self._nodes) > 1 and role != ROWS:
            # Rings are only as wide as the planned step, so a larger size gets more parts.
            parts = self._config.workers
        granule = sink.granule(self._config.row_schedules[-1].offer, role)
        even = maximum(round_up(ceil_div(extent, parts), granule), granule)
        return minimum(even, step) if len(self._nodes) > 1 and role != ROWS else even

    def _stage(self, index: int, threaded: bool) -> Stage:
        scheduled, rows, first = (
            self._nodes[index],
            self._config.row_schedules[index],
            self._config.first,
        )
        node, extents = scheduled.node, tuple(map(scheduled.exact_extent, ROLES))
        edges = tuple((e.source - first, e.exact) for e in scheduled.edges if e.source >= first)
        if rows.offer is None or scheduled.placement is None:
            return Stage(node, rows, node.reason, extents, edges)
        offer, band = scheduled.exact(rows.offer), rows.band
        if (
            len(self._nodes) == 1
            and is_symbolic(extents[ROWS])
            and band >= self._config.steps[ROWS]
        ):
            band = round_up(self._steps[ROWS], rows.granule)
        weights = tuple(map(self._assignment.weights_operand, offer.weights))
        inputs = tuple(
            None if position in offer.packed else self._operands.input(scheduled, position)
            for position in range(len(node.inputs))
        )
        output, file = self._operands.output(scheduled), self._assignment.spill_index
        windows = file_windows(node, scheduled.axes.rows, (*inputs, output), file)
        band, macs = longest_band(windows, band, rows.granule), self._measure.macs[index]
        return Stage(
            node,
            replace(rows, offer=offer, band=band),
            scheduled.placement.reason,
            extents,
            edges,
            weights=weights,
            inputs=inputs,
            output=output,
            cut=self._cut(index, min(rows.band, typical(band)), threaded),
            macs=node.macs * round(1000 * macs / typical(node.macs)) // 1000
            if is_symbolic(node.macs)
            else macs,
        )

    def _cut(self, index: int, band: int, threaded: bool) -> Axes:
        """The axes along which calls differ, or might in the plan for other sizes."""
        config, scheduled, sink = self._config, self._nodes[index], self._nodes[-1]
        roles = {role for role in ROLES if config.steps[role] < sink.extent(role)}
        roles |= self._measure.partial[index] | self._symbolic_roles
        if band < scheduled.extent(ROWS) or scheduled is not sink:
            roles.add(ROWS)
        if is_symbolic(*scheduled.node.output.shape):
            roles |= {ROWS, CHANNELS} if threaded else {ROWS}
        if accumulates(scheduled.node):  # its output does not tell its kernel these extents
            roles |= {ROWS, COLUMNS}
        roles = {role for role in roles if scheduled.extent(role) > 1}
        return Axes(*(scheduled.axes[role] if role in roles else None for role in ROLES))
