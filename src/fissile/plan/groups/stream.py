"""A group of units that run together, a few rows at a time, and exactly what that takes.

The last unit's output is cut into tasks. Within a task, rows are pulled: before a unit computes its
next band, each of its producers is run just far enough. `measure` acts this out to size the rings,
and `emit/task.py` does the same with real kernels. The two must agree.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from fissile.ir.access import Interval
from fissile.ir.limits import LONGEST_AXIS
from fissile.ir.types import INT64, Array
from fissile.plan.arena import aligned
from fissile.plan.timeline.flow import STREAMED, Buffer, Edge, Flow, Unit
from fissile.targets.offer import ROWS, Offer

MOST_UNITS = 64
"""In one group. A task keeps a state for each on its stack."""
_TASKS_AT_ONCE = 4096
"""A long signal in narrow strips has a million tasks, which are measured as arrays."""


@dataclass(frozen=True)
class Pace:
    """How one unit advances along its rows."""

    offer: Offer | None
    band: int
    """The most rows in one call: a multiple of `granule`, as every call but the last is."""
    granule: int
    in_step: bool
    """Whether the first call may be short instead, so that later ones end just where needed."""

    def advance(self, done: int, wanted: int, rows: Interval) -> int:
        """Where the next call stops, in a task that computes `rows`."""
        missing = wanted - done
        if self.in_step and done == rows.start and missing % self.granule:
            return done + missing % self.granule
        return min(done + min(-(-missing // self.granule) * self.granule, self.band), rows.stop)


@dataclass(frozen=True)
class Schedule:
    """The units from `first` on, one for each pace."""

    first: int
    paces: tuple[Pace, ...]
    steps: tuple[int, ...]
    """A task's size along each of the last unit's four `Axes`."""
    workers: int

    @property
    def last(self) -> int:
        return self.first + len(self.paces) - 1


@dataclass(frozen=True)
class Measure:
    rings: dict[Buffer, tuple[int, ...]]
    """The buffers that are never whole, and their size along batch, rows and columns."""
    scratch: int
    macs: tuple[int, ...]
    """For each unit, with what is computed twice."""
    partial: tuple[set[int], ...]
    """For each unit, the roles along which a task computes less than all of it."""

    def ring_bytes(self, buffer: Buffer) -> int:
        whole = prod(buffer.extent(role) for role in STREAMED)
        return aligned(buffer.type.nbytes // whole * prod(self.rings[buffer]))

    @property
    def worker_bytes(self) -> int:
        return aligned(self.scratch) + sum(map(self.ring_bytes, self.rings))


def rolls(flow: Flow, buffer: Buffer, first: int, last: int) -> bool:
    """Whether a buffer lives and dies inside a group, and so need never be whole."""
    inside = first <= buffer.first and buffer.last <= last and buffer is not flow.units[last].buffer
    return inside and buffer.can_roll


def measure(flow: Flow, schedule: Schedule) -> Measure:
    """Each role is cut independently of the others, so each is measured alone."""
    first, units = schedule.first, flow.units[schedule.first : schedule.last + 1]
    writers: dict[Buffer, list[int]] = {}
    for i, unit in enumerate(units):
        if unit.placement and rolls(flow, unit.buffer, first, schedule.last):
            writers.setdefault(unit.buffer, []).append(i)
    sizes = {buffer: [1, 1, 1] for buffer in writers}
    computed = np.ones(len(units))
    partial: tuple[set[int], ...] = tuple(set() for _ in units)
    for role in STREAMED if len(units) > 1 else ():
        extents = np.array([unit.extent(role) for unit in units])
        totals = np.zeros(len(units), INT64)
        for starts, stops in _parts(units, first, role, schedule.steps[role]):
            totals += (stops - starts).sum(axis=1)
            for i in np.flatnonzero((stops - starts).min(axis=1) < extents).tolist():
                partial[i].add(role)
            if role == ROWS:
                found = [
                    _ring_rows(flow, schedule, list(map(Interval, *task)), writers)
                    for task in zip(starts.T.tolist(), stops.T.tolist(), strict=True)
                ]
            else:
                found = [{b: _widest(starts[own], stops[own]) for b, own in writers.items()}]
            for buffer, size in sizes.items():
                size[role] = max(size[role], *(held[buffer] for held in found))
        computed *= totals / extents
    scratch = max(pace.offer.scratch if pace.offer else 0 for pace in schedule.paces)
    macs = tuple(round(unit.node.macs * share) for unit, share in zip(units, computed, strict=True))
    return Measure({buffer: tuple(size) for buffer, size in sizes.items()}, scratch, macs, partial)


def _widest(starts: Array, stops: Array) -> int:
    """The largest hull of these units' parts in any one task."""
    return int((stops.max(axis=0) - starts.min(axis=0)).max())


def _parts(
    units: Sequence[Unit], first: int, role: int, step: int
) -> Iterator[tuple[Array, Array]]:
    """The starts and stops of what is computed along one role, by unit and task."""
    extent = units[-1].extent(role)
    for begin in range(0, extent, step * _TASKS_AT_ONCE):
        origins = np.arange(begin, min(begin + step * _TASKS_AT_ONCE, extent), step)
        starts = np.full((len(units), len(origins)), LONGEST_AXIS, INT64)
        stops = np.zeros_like(starts)
        starts[-1], stops[-1] = origins, np.minimum(origins + step, extent)
        for i in reversed(range(len(units) - 1)):
            for edge in units[i].readers:
                reader = edge.reader - first
                low, high = edge.bounds[role].cover(
                    starts[reader], stops[reader], units[i].extent(role)
                )
                starts[i] = np.minimum(starts[i], low)
                stops[i] = np.maximum(stops[i], np.maximum(high, low + 1))
        yield starts, stops


def _ring_rows(
    flow: Flow, schedule: Schedule, rows: Sequence[Interval], writers: dict[Buffer, list[int]]
) -> dict[Buffer, int]:
    """The most rows that each buffer holds at once, from the oldest still needed to the newest."""
    first, units = schedule.first, flow.units[schedule.first : schedule.last + 1]
    edges = [[edge for edge in unit.edges if edge.source >= first] for unit in units]
    reads: dict[Buffer, list[tuple[Edge, int]]] = {buffer: [] for buffer in writers}
    for unit, own in zip(units, edges, strict=True):
        for edge in own if unit.placement else ():
            source = flow.units[edge.source]
            if source.buffer in reads:
                reads[source.buffer].append((edge, flow.shifts[source.node.output]))
    done = [part.start for part in rows]
    top, held = dict.fromkeys(writers, 0), dict.fromkeys(writers, 1)

    def pull(i: int, wanted: int) -> None:
        buffer = units[i].buffer
        while done[i] < wanted:
            stop = schedule.paces[i].advance(done[i], wanted, rows[i])
            for edge in edges[i]:
                source = edge.source - first
                pull(source, edge.bounds[ROWS].stop(stop, rows[source].stop))
            if buffer in reads and units[i].placement:
                oldest = done[i]
                for edge, shift in reads[buffer]:
                    reader = edge.reader - first
                    if done[reader] < rows[reader].stop:
                        oldest = min(oldest, edge.bounds[ROWS].start(done[reader]) + shift)
                top[buffer] = max(top[buffer], stop)
                held[buffer] = max(held[buffer], top[buffer] - oldest)
            done[i] = stop

    pull(len(units) - 1, rows[-1].stop)
    return held
