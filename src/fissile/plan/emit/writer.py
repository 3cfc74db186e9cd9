"""Writes a plan down as a `Program`: its groups, their stages, and what each buffer occupies."""

from __future__ import annotations

from dataclasses import replace

from fissile.plan.arena import aligned
from fissile.plan.emit.handoff import hand_off
from fissile.plan.emit.operands import Homes, Operands
from fissile.plan.groups.packing import Plan
from fissile.plan.program import Group, Program, Stage, Tenant
from fissile.plan.timeline.axes import Variable
from fissile.plan.timeline.flow import ROLES, Flow
from fissile.targets.offer import CHANNELS, ROWS, Axes


def write_program(flow: Flow, plan: Plan, variable: Variable, threaded: bool) -> Program:
    """The code will not depend on the sizes of the `variable` axes."""
    inputs, outputs = flow.graph.inputs, flow.storage.outputs
    homes = Homes(plan.offsets, callers={x: i for i, x in enumerate((*inputs, *outputs.values()))})
    writer = _GroupWriter(flow, plan, homes, variable, threaded)
    groups = tuple(
        writer.group(number)
        for number, schedule in enumerate(plan.schedules)
        if any(pace.offer for pace in schedule.paces)
    )
    program = Program(
        inputs={x.name: x.type for x in inputs},
        outputs={name: x.type.with_order(()) for name, x in outputs.items()},
        groups=groups,
        weights=tuple(homes.weights),
        arena_bytes=plan.arena_bytes,
        nodes=tuple(unit.node for unit in flow.units),
        results=tuple(outputs.values()),
        tenants=tuple(
            Tenant(b.root.name, aligned(b.arena_bytes), b.first, b.last, plan.offsets.get(b))
            for b in flow.distinct_buffers
            if b.arena_bytes
        ),
    )
    handoffs = hand_off(flow, list(program.segments()), homes.offsets, homes.callers)
    return replace(program, handoffs=handoffs)


class _GroupWriter:
    """Groups are known by their number in the plan, and stages by their index in the group."""

    def __init__(
        self, flow: Flow, plan: Plan, homes: Homes, variable: Variable, threaded: bool
    ) -> None:
        self._flow, self._plan, self._homes = flow, plan, homes
        self._variable, self._threaded = variable, threaded

    def group(self, number: int) -> Group:
        plan = self._plan
        schedule, measure = plan.schedules[number], plan.measures[number]
        units = self._flow.units[schedule.first : schedule.last + 1]
        operands = Operands(self._flow, units, measure, self._homes, self._variable)
        return Group(
            target=next(unit.placement.target for unit in units if unit.placement),
            stages=tuple(self._stage(number, index, operands) for index in range(len(units))),
            steps=schedule.steps,
            workers=schedule.workers,
            worker_offset=plan.working_offsets[number],
            worker_bytes=measure.worker_bytes,
            live_bytes=plan.live_bytes[number],
            wave=units[0].wave,
        )

    def _stage(self, number: int, index: int, operands: Operands) -> Stage:
        schedule = self._plan.schedules[number]
        first, pace = schedule.first, schedule.paces[index]
        unit = self._flow.units[first + index]
        node, offer = unit.node, pace.offer
        extents = tuple(unit.extent(role) for role in ROLES)
        edges = tuple((e.source - first, e.bounds) for e in unit.edges if e.source >= first)
        if offer is None or unit.placement is None:
            return Stage(node, pace, node.reason, extents, edges)
        return Stage(
            node,
            pace,
            unit.placement.reason,
            extents,
            edges,
            weights=tuple(map(self._homes.weights_operand, offer.weights)),
            inputs=tuple(
                None if position in offer.packed else operands.input(unit, position)
                for position in range(len(node.inputs))
            ),
            output=operands.output(unit),
            cut=self._cut(number, index),
            macs=self._plan.measures[number].macs[index],
        )

    def _cut(self, number: int, index: int) -> Axes:
        """The axes along which calls differ, or might in the plan for another size."""
        schedule = self._plan.schedules[number]
        unit, sink = self._flow.units[schedule.first + index], self._flow.units[schedule.last]
        roles = {role for role in ROLES if schedule.steps[role] < sink.extent(role)}
        roles |= self._plan.measures[number].partial[index]
        if schedule.paces[index].band < unit.extent(ROWS) or unit is not sink:
            roles.add(ROWS)
        roles = {role for role in roles if unit.extent(role) > 1}
        variable = self._variable.get(unit.node.output, frozenset())
        if variable:
            roles |= {ROWS, CHANNELS} if self._threaded else {ROWS}
            roles |= {role for role in ROLES if unit.axes[role] in variable}
        return Axes(*(unit.axes[role] if role in roles else None for role in ROLES))
