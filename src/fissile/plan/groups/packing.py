"""Places the memory of the chosen groups in the arena, which completes a plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fissile.plan.arena import Block, aligned, loads, pack
from fissile.plan.groups.stream import Measure, Schedule
from fissile.plan.timeline.flow import Buffer, Flow
from fissile.plan.timeline.waves import allow_overlap


@dataclass(frozen=True)
class Plan:
    """Groups in order, and where their memory lies in the arena."""

    schedules: Sequence[Schedule]
    measures: Sequence[Measure]
    offsets: dict[Buffer, int]
    """Of each whole buffer."""
    working_offsets: Sequence[int]
    """Of each group's rings and scratch, one worker after another."""
    live_bytes: Sequence[int]
    """In each group. Gaps can make the arena larger than any of these."""
    arena_bytes: int


def pack_plan(
    flow: Flow, schedules: Sequence[Schedule], measures: Sequence[Measure], attempts: int
) -> Plan:
    """`attempts` is the most orders in which to try placing the blocks."""
    group_of = [i for i, schedule in enumerate(schedules) for _ in schedule.paces]
    rings = {buffer for found in measures for buffer in found.rings}
    owners = _owners(flow, schedules)
    whole: dict[Buffer, Block] = {}
    for buffer in flow.distinct_buffers:
        if buffer.in_arena and buffer not in rings:
            owner = owners.get(buffer, buffer)  # its block lasts until its last heir dies
            size = aligned(buffer.arena_bytes)
            whole[owner] = Block(size, group_of[owner.first], group_of[buffer.last])
    working = [
        Block(found.worker_bytes * schedule.workers, i, i)
        for i, (schedule, found) in enumerate(zip(schedules, measures, strict=True))
    ]
    blocks = [*working, *whole.values()]
    if flow.is_shared:
        lanes = {owner: set(owner.lanes) for owner in whole}
        for heir, owner in owners.items():
            lanes[owner] |= heir.lanes
        groups = [flow.wave_and_lanes(schedule.first, schedule.last) for schedule in schedules]
        blocks = allow_overlap(blocks, [*(own for _, own in groups), *lanes.values()], groups)
    places, arena_bytes = pack(blocks, attempts)
    offsets = dict(zip(whole, places[len(working) :], strict=True))
    offsets |= {heir: offsets[owner] for heir, owner in owners.items()}
    return Plan(schedules, measures, offsets, places[: len(working)], loads(blocks), arena_bytes)


def _owners(flow: Flow, schedules: Sequence[Schedule]) -> dict[Buffer, Buffer]:
    """For each result that overwrites an input, the first buffer that had those bytes."""
    owners: dict[Buffer, Buffer] = {}
    for schedule in schedules:
        offer = schedule.paces[0].offer if len(schedule.paces) == 1 else None
        if offer is not None and (taken := flow.overwritten(schedule.first, offer)):
            owners[flow.units[schedule.first].buffer] = owners.get(taken, taken)
    return owners
