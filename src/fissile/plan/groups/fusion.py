"""Estimates for groups of several units, for all their schedules at once.

A group has one output: every other unit is read only inside it. So a group grows backward from its
last unit, and each unit's halo, band and ring follow from those of its readers, which are known.
Memory is estimated here; `stream.measure` gives the exact figure for the schedules that are chosen.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import gcd
from typing import Any

import numpy as np

from fissile.ir.access import Bounds
from fissile.ir.types import Array
from fissile.ops.move import Concat
from fissile.plan.arena import ALIGNMENT, aligned
from fissile.plan.groups import cost
from fissile.plan.groups.candidates import MOST_TASKS, Candidates, steps_for
from fissile.plan.groups.cost import Resources, leanest
from fissile.plan.groups.stream import Pace, Schedule, rolls
from fissile.plan.timeline.flow import STREAMED, Buffer, Flow, Unit
from fissile.targets.cpu.target import CPU
from fissile.targets.offer import BATCH, CHANNELS, COLUMNS, ROWS, Offer

MOST_UNITS = 64
MOST_WORK = 2.5
"""However little memory it would take, a group does no more than this times its own work."""
_STRIP_WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)


class _Options:
    """The knobs of a group, with one entry in each array for every combination."""

    def __init__(self, sink: Unit, offer: Offer | None, resources: Resources, frugal: bool) -> None:
        batch, rows, columns = (sink.extent(role) for role in STREAMED)
        wanted = [-(-columns // width) for width in _STRIP_WIDTHS if frugal or width >= 96]
        strips = dict.fromkeys(
            steps_for(columns, n, sink.granule(offer, COLUMNS))
            for n in (1, 2, 3, *wanted)
            if frugal or n == 1 or columns >= 64 * n
        )
        crews = {resources.threads, *((1, -(-resources.threads // 2)) if frugal else (1,))}
        found = set()
        for lean, pixels, width, crew in product(
            range(1 + frugal), (1, 64, 256, 1024)[1 - frugal :], strips, crews
        ):
            across = batch * -(-columns // width)
            parts = crew // gcd(crew, across) if across < 4 * crew else 1
            step = steps_for(rows, parts, sink.granule(offer, ROWS))
            if across * parts <= MOST_TASKS:
                found.add((lean, pixels, 1, step, width, min(crew, across * -(-rows // step))))
        table = np.array(sorted(found), np.int64).reshape(-1, 6).T
        self.lean, self.pixels, self.steps, self.workers = (
            table[0] > 0,
            table[1],
            table[2:5],
            table[5],
        )
        self.counts = -(-np.array([[batch], [rows], [columns]]) // self.steps)
        self.tasks = self.counts.prod(axis=0)
        self.share = -(-self.tasks // self.workers) / self.tasks
        """Of the work, for the busiest worker."""

    def parts(self, extents: Array, ratios: Array, halos: Array) -> tuple[Array, Array]:
        """A unit's mean and largest size in a task, by streamed role. Each cut adds one halo."""
        halos = np.maximum(halos, 0)[:, None]
        mean = (extents + (self.counts - 1) * halos) / self.counts
        cut_sides = np.minimum(self.counts - 1, 2)
        most = np.ceil(self.steps * ratios[:, None] + halos * cut_sides / 2)
        return np.minimum(mean, extents), np.where(cut_sides, np.minimum(most, extents), extents)


@dataclass(frozen=True)
class _Reach:
    """How a unit stands to the group's last. Rows count from that one's current band."""

    ratios: Sequence[float]
    before: Sequence[float]
    after: Sequence[float]
    """Its halo on each side, for each streamed role."""
    band: Array
    newest: Array
    """The end of the rows that it has computed."""
    oldest: Array
    """The start of its current band or, for an alias, of what its readers still need."""


def groups_ending_at(
    flow: Flow, last: int, live_bytes: int, resources: Resources, frugal: bool
) -> Iterator[Candidates]:
    """Ever longer groups. `frugal` adds the schedules that only a memory budget would choose."""
    sink = flow.units[last]
    if (_streams(sink) and sink.placement) or (
        isinstance(sink.node.op, Concat) and sink.node.output.type.size
    ):
        yield from _Group(flow, last, live_bytes, resources, frugal).grow()


def _streams(unit: Unit) -> bool:
    return unit.placement is None or unit.placement.target == CPU


class _Group:
    def __init__(
        self, flow: Flow, last: int, live_bytes: int, resources: Resources, frugal: bool
    ) -> None:
        self._flow, self._last, self._resources, self._frugal = flow, last, resources, frugal
        sink = flow.units[last]
        self._options = _Options(
            sink, resources.quickest(sink.offers) if sink.offers else None, resources, frugal
        )
        self._reaches: dict[int, _Reach] = {}
        self._offers: dict[int, tuple[Offer, Offer]] = {}
        self._whole_bytes = live_bytes
        self._parts: dict[Buffer, Array] = {}
        """The part of each buffer that is needed at once."""
        self._shared: set[Buffer] = set()
        """Whole buffers whose parts overlap from one task to the next."""
        self._touched: dict[Buffer, int] = {}
        zeros = np.zeros(len(self._options.tasks))
        self._rings = self._scratch = self._weights = self._reread = self._cycles = zeros
        self._work = self._needed_work = zeros + 1

    def grow(self) -> Iterator[Candidates]:
        flow, last, kernels, largest = self._flow, self._last, 0, 0
        for first in range(last, max(last - MOST_UNITS, -1), -1) if len(self._cycles) else ():
            unit = flow.units[first]
            outside = unit.escapes or any(edge.reader > last for edge in unit.readers)
            outside = outside or unit.wave != flow.units[last].wave
            if first < last and (outside or not _streams(unit)):
                return
            self._add(first, unit)
            kernels += unit.placement is not None
            if kernels > 1 and unit.placement is not None:
                yield self._candidates(first)
            largest = max(largest, unit.node.output.type.nbytes)
            if not self._frugal and self._is_long_enough(kernels, largest):
                return

    def _is_long_enough(self, kernels: int, largest_bytes: int) -> bool:
        """Whether a longer group could save little time: small tensors stay in the cache anyway."""
        cache, threads = self._resources.cache, self._resources.threads
        is_small = largest_bytes < cache // 8 and kernels >= (4 if threads == 1 else 9)
        return is_small or bool(self._weights.min() > max(2 * cache, largest_bytes / 4))

    def _add(self, position: int, unit: Unit) -> None:
        options, buffer = self._options, unit.buffer
        if unit.offers:
            self._offers[position] = (
                self._resources.quickest(unit.offers),
                leanest(unit.offers, unit.axes.rows),
            )
        granules = [
            self._per_option(position, partial(unit.granule, role=role), 1)
            for role in (ROWS, COLUMNS)
        ]
        ratios, before, after = self._halos(position, unit)
        extents = np.array([[unit.extent(role)] for role in STREAMED])
        mean, most = options.parts(extents, np.array(ratios), np.add(before, after))
        band, newest, oldest = self._rows(position, unit, granules[0], mean[COLUMNS])
        own = newest - band if unit.placement or position == self._last else oldest
        self._reaches[position] = _Reach(ratios, before, after, band, newest, own)
        held = np.minimum(np.ceil(newest - oldest), most[ROWS])
        part = most[BATCH] * held * most[COLUMNS] / extents.prod()
        self._parts[buffer] = np.maximum(self._parts.get(buffer, 0), part)
        if unit.placement:
            self._add_work(position, unit, mean, granules, band)
            if any(before) or any(after) or any(ratio != 1 for ratio in ratios):
                self._shared.add(buffer)
        self._add_buffers(position, unit)

    def _per_option(self, position: int, fact: Callable[[Offer], float], default: float = 0) -> Any:
        if position not in self._offers:
            return default
        quick, lean = self._offers[position]
        return (
            fact(quick) if quick is lean else np.where(self._options.lean, fact(lean), fact(quick))
        )

    def _halos(self, position: int, unit: Unit) -> tuple[list[float], list[float], list[float]]:
        if position == self._last:
            return [1.0] * 3, [0.0] * 3, [0.0] * 3
        ratios, before, after = [0.0] * 3, [-np.inf] * 3, [-np.inf] * 3
        for edge, role in product(unit.readers, STREAMED):
            reader, bounds = self._reaches[edge.reader], edge.bounds[role]
            slope = bounds.scale / bounds.divisor
            low, high = -_first(bounds, -reader.before[role]), _stop(bounds, reader.after[role])
            if not bounds.scale:  # all of it, whatever part the reader computes
                slope = 1.0
                low = high = unit.extent(role) if self._options.counts[role].max() > 1 else 0
            ratios[role] = max(ratios[role], reader.ratios[role] * slope)
            before[role], after[role] = max(before[role], low), max(after[role], high)
        return ratios, before, after

    def _rows(
        self, position: int, unit: Unit, granule: Any, width: Array
    ) -> tuple[Array, Array, Array]:
        """The band, the end of the rows computed, and the start of those still needed."""
        extent = unit.extent(ROWS)
        band = np.minimum(np.ceil(self._options.pixels / width), extent)
        if position == self._last:
            band = np.ceil(band / granule) * granule
            return band, band, 0 * band
        demand, newest, oldest = (np.full(len(band), start) for start in (0, -np.inf, np.inf))
        for edge in unit.readers:
            reader, bounds = self._reaches[edge.reader], edge.bounds[ROWS]
            is_ahead = len(unit.readers) > 1 and self._is_shortcut(self._flow.units[edge.reader])
            low = _first(bounds, reader.newest if is_ahead else reader.oldest)
            high = _stop(bounds, reader.newest)
            step = reader.band * bounds.scale / bounds.divisor
            if not bounds.scale:
                high = step = low + extent
            demand, newest, oldest = (
                np.maximum(demand, step),
                np.maximum(newest, high),
                np.minimum(oldest, low),
            )
        if unit.placement is None:
            return np.ceil(demand), newest, oldest
        band = np.ceil(np.minimum(band, demand) / granule) * granule
        slack = np.where((demand % granule == 0) & _in_step(unit, granule), 0, granule - 1)
        return band, newest + slack, oldest

    def _is_shortcut(self, unit: Unit) -> bool:
        """Whether a unit has finished its band by the time that a longer branch begins its own."""
        if unit.placement is None or not len(unit.edges) == len(unit.readers) == 1:
            return False
        return self._flow.units[unit.readers[0].reader].edges[-1] is not unit.readers[0]

    def _add_work(
        self, position: int, unit: Unit, mean: Array, granules: Sequence[Any], band: Array
    ) -> None:
        options, pick = self._options, partial(self._per_option, position)
        work = needed = pick(lambda offer: offer.cycles)
        for role, granule in zip((BATCH, ROWS, COLUMNS), (1, *granules), strict=True):
            extent, start = unit.extent(role), cost.ROW if role == COLUMNS else 0
            size = mean[role] if np.max(granule) == 1 else np.ceil(mean[role] / granule) * granule
            work = (
                work
                * options.counts[role]
                * (size + start)
                / (np.ceil(extent / granule) * granule + start)
            )
        calls = options.tasks * np.ceil(mean[ROWS] / band)
        weights, per_pass = (
            pick(lambda offer: offer.weight_bytes),
            pick(lambda offer: offer.pixels_per_pass or np.inf),
        )
        passes = calls * np.maximum(
            np.ceil(np.minimum(band, mean[ROWS]) * mean[COLUMNS] / per_pass), 1
        )
        self._cycles = (
            self._cycles
            + self._resources.with_weights(work * options.share, weights)
            + calls * options.share * cost.CALL
        )
        # Between calls the whole group goes through the cache; within one, only this kernel.
        own = self._resources.byte_cost(weights + pick(lambda offer: offer.scratch))
        self._cycles = self._cycles + (passes - calls) * options.share * weights * own
        self._reread = self._reread + weights * np.maximum(calls * options.share - 1, 0)
        self._weights = self._weights + weights
        self._scratch = np.maximum(self._scratch, pick(lambda offer: offer.scratch))
        self._needed_work = self._needed_work + needed
        self._work = self._work + needed * (options.counts * mean).prod(axis=0) / unit.pixels

    def _add_buffers(self, position: int, unit: Unit) -> None:
        flow = self._flow
        values = [x for x in (*unit.node.inputs, unit.node.output) if x.constant is None]
        for value in values if unit.placement else ():
            buffer = flow.buffers[value]
            self._touched[buffer] = min(
                self._touched.get(buffer, 0) + value.type.nbytes, buffer.type.nbytes
            )
        for buffer in {flow.buffers[value] for value in values}:
            if buffer.last == position < self._last:
                self._whole_bytes += aligned(buffer.arena_bytes)
            if buffer.first == position and rolls(flow, buffer, position, self._last):
                self._whole_bytes -= aligned(buffer.arena_bytes)
                self._rings = (
                    self._rings
                    + np.ceil(self._parts[buffer] * buffer.type.nbytes / ALIGNMENT) * ALIGNMENT
                )
                # A ring counts once: what is read was written just before, and is still near.
                self._reread = self._reread + self._touched.pop(buffer, 0) * self._options.share
                self._shared.discard(buffer)

    def _candidates(self, first: int) -> Candidates:
        options, resources = self._options, self._resources
        footprint = self._rings + self._scratch + self._weights
        moved = sum(self._touched.values()) * options.share
        cycles = self._cycles + self._reread * resources.byte_cost(footprint)
        cycles = cycles + moved * resources.byte_cost(moved + footprint)
        twice = np.maximum(self._work - self._needed_work, 0)
        excess = np.maximum(twice - cost.TOLERATED * self._needed_work, 0) * self._frugal
        cycles = cycles + ((cost.RECOMPUTED - 1) * twice + cost.EXCESSIVE * excess) * options.share
        cycles = cycles + (options.workers > 1) * (
            cost.FORK + 0.04 * self._cycles * options.workers / options.tasks
        )
        # Two threads may not write the same bytes of a whole tensor, even the same values.
        racing = bool(self._shared) & (options.workers > 1)
        cycles = np.where(racing | (self._work > MOST_WORK * self._needed_work), np.inf, cycles)
        if any(quick.sequential for quick, _ in self._offers.values()):
            cycles = np.where(options.tasks > 1, np.inf, cycles)
        if not resources.recompute:
            cycles = np.where(self._work > self._needed_work * (1 + 1e-9), np.inf, cycles)
        working = (self._rings + np.ceil(self._scratch / ALIGNMENT) * ALIGNMENT) * options.workers
        whole = np.full(len(cycles), self._whole_bytes)
        exact = np.zeros(len(cycles), bool)
        return Candidates(
            first, self._last, cycles, whole, working, exact, partial(self._schedule, first)
        )

    def _schedule(self, first: int, option: int) -> Schedule:
        options, paces = self._options, []
        for position in range(first, self._last + 1):
            unit = self._flow.units[position]
            offer = self._offers[position][int(options.lean[option])] if unit.offers else None
            granule, is_sink = unit.granule(offer, ROWS), position == self._last
            band = (
                int(self._reaches[position].band[option]) if offer or is_sink else unit.extent(ROWS)
            )
            paces.append(Pace(offer, band, granule, not is_sink and bool(_in_step(unit, granule))))
        channels = self._flow.units[self._last].extent(CHANNELS)
        steps = (*options.steps[:, option].tolist(), channels)
        return Schedule(first, tuple(paces), steps, int(options.workers[option]))


def _in_step(unit: Unit, granule: Any) -> Any:
    """A short first call wastes part of a granule, which is worth it on a tall tensor."""
    return unit.extent(ROWS) >= 24 * granule


def _first(bounds: Bounds, start: Any) -> Any:
    return (bounds.scale * start + bounds.low) // bounds.divisor


def _stop(bounds: Bounds, stop: Any) -> Any:
    return (bounds.scale * (stop - 1) + bounds.high) // bounds.divisor + 1
