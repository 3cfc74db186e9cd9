"""Limits the tasks that touch the scratch file, so that few of its pages are resident at once."""

from __future__ import annotations

from fissile.plan.timeline.schedule import ScheduledNode
from fissile.targets.offer import BATCH, COLUMNS, ROWS, VOLUME

BLOCK_BYTES = 2**21
"""The unit in which the file's pages are released. One fault can map as much, as a large folio."""
_LONGEST_ROW = 2 * BLOCK_BYTES


def largest_shares(scheduled: ScheduledNode, nbytes: int) -> dict[int, float]:
    """By role, the share of a node that a task may take, if a tensor of `nbytes` is spilled.

    Each batch item has resident pages of its own. So has all that a task touches of a row, which
    in a volume is a plane, and in a signal is the whole item. Roles with no limit are left out.
    """
    nbytes, rows = max(nbytes, 1), max(scheduled.extent(ROWS), 1)
    if scheduled.axes == VOLUME:
        shares = {BATCH: _LONGEST_ROW * rows / nbytes}
    else:
        of_row = _LONGEST_ROW * rows * scheduled.extent(BATCH) / nbytes
        shares = {BATCH: BLOCK_BYTES / nbytes, COLUMNS: of_row}
    return {role: x for role, x in shares.items() if x < 1 and scheduled.extent(role) > 1}
