"""Explains, for the report, why each tensor that a grouping stores whole is not a ring."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fissile.ir.size import typical, upper_bound
from fissile.plan.groups.packing import Grouping
from fissile.plan.timeline.schedule import Buffer, Schedule, ScheduledNode, accumulates
from fissile.targets.cpu import CPU
from fissile.targets.offer import ROWS

_ENDS_GROUP = "it ends a group, since a longer one would be slower or would not fit"
_ALL_IN_USE = "its group's bands and halos span all its rows"


@dataclass(frozen=True)
class WholeTensor:
    """An intermediate result that is stored whole."""

    tensor: str
    bytes: int
    spilled: bool
    """Whether it lies in the scratch file, and not in the arena."""
    reason: str


def whole_tensors(schedule: Schedule, grouping: Grouping) -> Iterator[WholeTensor]:
    """In the order in which they are written, with their sizes at the typical extents."""
    users: dict[Buffer, list[ScheduledNode]] = defaultdict(list)
    barriers: dict[int, str] = {}
    for scheduled in schedule.nodes:
        for value in scheduled.tensors:
            users[schedule.buffers[value]].append(scheduled)
        for edge in scheduled.readers:
            reader = schedule.nodes[edge.reader]
            folds_rows = reader.extent(ROWS) == 1 or accumulates(reader.node)
            if scheduled.extent(ROWS) > 1 and (folds_rows or not edge.bounds[ROWS].scale):
                barriers[edge.reader] = reader.node.name
    full_rings = {
        buffer
        for config in grouping.configs
        for buffer in config.rings
        if buffer.extent(ROWS) > 1 and config.ring_bytes(buffer) >= buffer.arena_bytes > 0
    }
    for buffer, nodes in users.items():
        is_spilled = buffer in grouping.spill_offsets
        nbytes = typical(upper_bound(buffer.type.nbytes)) if is_spilled else buffer.arena_bytes
        if nbytes and (is_spilled or buffer in grouping.block_of or buffer in full_rings):
            otherwise = _ALL_IN_USE if buffer in full_rings else _ENDS_GROUP
            reason = _reason(buffer, nodes, barriers, schedule.sweep_ends) or otherwise
            yield WholeTensor(buffer.root.name, nbytes, is_spilled, reason)


def _reason(
    buffer: Buffer,
    users: Sequence[ScheduledNode],
    barriers: dict[int, str],
    sweep_ends: Sequence[int],
) -> str:
    """`barriers` names, by position, the nodes that need all rows of an input at once."""
    for user in users:
        if user.placement and user.placement.target != CPU:
            return f"{user.node.name!r} runs on {user.placement.target}, which does not stream"
    if buffer.extent(ROWS) <= 1:
        return "it has only one row"
    if any(buffer.first <= end < buffer.last for end in sweep_ends):
        return "it is a checkpoint, which a later sweep over the image reads"
    for edge in (edge for user in users if user.buffer is buffer for edge in user.readers):
        if not edge.bounds[ROWS].scale and edge.reader in barriers:
            return f"{barriers[edge.reader]!r} needs all its rows at once"
    if barrier := next(
        (name for at, name in barriers.items() if buffer.first < at < buffer.last), ""
    ):
        return f"it is read after {barrier!r}, which needs all rows of its input"
    if not buffer.can_be_ring:
        return "a view rearranges its rows"
    return ""
