"""The candidates for groups of several units.

A group has one output: every unit but the last, its sink, is read only inside it. So a group grows
backward from its sink, one unit at a time, and each length is a candidate. `knobs.py` lists the
ways to run it, `members.py` finds what they mean for each unit, and `estimates.py` adds those up.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from fissile.ir.types import Array
from fissile.ops.move import Concat
from fissile.plan.groups.candidates import Candidates
from fissile.plan.groups.cost import Resources
from fissile.plan.groups.estimates import Memory, Time
from fissile.plan.groups.knobs import Knobs
from fissile.plan.groups.members import Member, make_member
from fissile.plan.groups.stream import MOST_UNITS, Schedule
from fissile.plan.timeline.flow import Flow, Unit
from fissile.targets.cpu.target import CPU
from fissile.targets.offer import CHANNELS

MOST_WORK = 2.5
"""However little memory it would take, a group does no more than this times its own work."""


def groups_ending_at(
    flow: Flow, last: int, live_bytes: int, resources: Resources, frugal: bool
) -> Iterator[Candidates]:
    """Ever longer groups. `frugal` adds the schedules that only a memory budget would choose."""
    if not _can_end_group(flow.units[last]):
        return
    group = _Group(flow, last, live_bytes, resources, frugal)
    if not group.knobs:
        return
    for first in reversed(range(max(last + 1 - MOST_UNITS, 0), last + 1)):
        unit = flow.units[first]
        if first < last and not _can_join(unit, flow, last):
            return
        group.prepend(first)
        if unit.placement and group.kernel_count > 1:
            yield group.candidates(first)
        if not frugal and group.is_long_enough():
            return


def _streams(unit: Unit) -> bool:
    return unit.placement is None or unit.placement.target == CPU


def _can_end_group(unit: Unit) -> bool:
    is_concat = isinstance(unit.node.op, Concat) and unit.node.output.type.size > 0
    return is_concat or (unit.placement is not None and _streams(unit))


def _can_join(unit: Unit, flow: Flow, last: int) -> bool:
    is_read_outside = unit.escapes or any(edge.reader > last for edge in unit.readers)
    return not is_read_outside and unit.wave == flow.units[last].wave and _streams(unit)


class _Group:
    """The units that have joined so far."""

    def __init__(
        self, flow: Flow, last: int, live_bytes: int, resources: Resources, frugal: bool
    ) -> None:
        self._flow, self._last, self._resources, self._frugal = flow, last, resources, frugal
        self.knobs = Knobs(flow.units[last], resources, frugal)
        self.kernel_count = 0
        self._members: dict[int, Member] = {}
        self._memory = Memory(flow, last, live_bytes, self.knobs)
        self._time = Time(flow, self.knobs, resources)
        self._largest_bytes = 0
        self._is_sequential = False

    def prepend(self, position: int) -> None:
        unit = self._flow.units[position]
        member = make_member(self._flow, unit, self._members, self.knobs, self._resources)
        self._members[position] = member
        new_rings = self._memory.add(position, member)
        self._time.add(member, new_rings)
        self._largest_bytes = max(self._largest_bytes, unit.node.output.type.nbytes)
        if member.kernels:
            self.kernel_count += 1
            self._is_sequential |= member.kernels.quick.sequential

    def is_long_enough(self) -> bool:
        """Whether a longer group could save little time.

        Small tensors stay in the cache anyway, and heavy weights push the rings out of it.
        """
        cache, largest = self._resources.cache, self._largest_bytes
        enough_kernels = 4 if self._resources.threads == 1 else 9
        if largest < cache // 8 and self.kernel_count >= enough_kernels:
            return True
        return bool(self._time.weight_bytes.min() > max(2 * cache, largest / 4))

    def candidates(self, first: int) -> Candidates:
        memory, count = self._memory, len(self.knobs)
        return Candidates(
            first,
            self._last,
            cycles=np.where(self._ruled_out(), np.inf, self._time.cycles(memory, self._frugal)),
            whole_bytes=np.full(count, memory.whole_bytes),
            working_bytes=memory.working_bytes,
            exact=np.zeros(count, bool),
            schedule=partial(self._schedule, first),
        )

    def _ruled_out(self) -> Array:
        most_work = MOST_WORK if self._resources.recompute else 1 + 1e-9
        ruled_out: Array = self._time.work > most_work * self._time.needed_work
        # Two threads may not write the same bytes, even the same values.
        if self._memory.overlapped:
            ruled_out |= self.knobs.workers > 1
        if self._is_sequential:
            ruled_out |= self.knobs.tasks > 1
        return ruled_out

    def _schedule(self, first: int, option: int) -> Schedule:
        paces = tuple(self._members[i].pace(option) for i in range(first, self._last + 1))
        channels = self._flow.units[self._last].extent(CHANNELS)
        steps = (*self.knobs.steps[:, option].tolist(), channels)
        return Schedule(first, paces, steps, int(self.knobs.workers[option]))
