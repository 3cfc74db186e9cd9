"""The memory and time of a group of several nodes, under every option of its search space.

What a task needs of a stage follows from the stage's readers, so a group is estimated from its
sink backward, and each stage adds to running totals. The memory is what the group will be given.
The time is an estimate, which only ranks the options.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from fissile.ir.size import typical
from fissile.ir.types import Array
from fissile.plan.arena import ALIGNMENT, aligned
from fissile.plan.groups import cost
from fissile.plan.groups.candidates import Candidates
from fissile.plan.groups.config import GroupConfig, RowSchedule, state_bytes
from fissile.plan.groups.cost import Resources
from fissile.plan.groups.parts import Parts, TaskSample, hull, needed_parts
from fissile.plan.groups.rings import RingBounds, keeps_in_step, size_within
from fissile.plan.groups.search_space import SearchSpace
from fissile.plan.groups.spilling import largest_shares
from fissile.plan.timeline.schedule import STREAMED, Buffer, Schedule, accumulates
from fissile.targets.offer import BATCH, CHANNELS, COLUMNS, ROWS, Offer

MOST_WORK = 2.5
"""However little memory it would take, a group does no more than this times its own work."""

PerOption: TypeAlias = Any
"""An array with an entry for each option, or one number for them all."""


class KernelChoice:
    """One kernel for each node of a schedule, and the bounds on rings that follow from them."""

    def __init__(self, schedule: Schedule, offers: Sequence[Offer | None]) -> None:
        self.offers = offers
        granules = [n.granule(offer, ROWS) for n, offer in zip(schedule.nodes, offers, strict=True)]
        self.bounds = RingBounds(schedule, granules)
        self.without_overshoot = RingBounds(schedule, [1] * len(granules))


@dataclass(frozen=True)
class _StageFigures:
    """What a task computes of one stage. Lists have an entry for each streamed role."""

    parts: list[Parts]
    """The stage's parts in the sampled tasks."""
    mean: list[Array]
    """The mean length of a part."""
    longest: list[PerOption]
    """A bound on the length of a part, for any extents. Infinite where none is needed or known."""
    blocks: list[int]
    """How many of the stage's indices belong to each of the sink's, or 0 if tasks share some."""
    band: Array


class GroupEstimate:
    """A group that ends at position `last`, and grows backward one node at a time."""

    def __init__(
        self,
        schedule: Schedule,
        last: int,
        live_bytes: int,
        space: SearchSpace,
        kernels: tuple[KernelChoice, KernelChoice],
        resources: Resources,
    ) -> None:
        """`kernels` are the quickest and those with the least scratch.

        `live_bytes` are those of the whole tensors that are alive while the sink runs alone.
        """
        self._schedule, self._last, self._space = schedule, last, space
        self._kernels, self._resources = kernels, resources
        sink = schedule.nodes[last]
        self._samples = [TaskSample(sink.extent(role), space.steps[role]) for role in STREAMED]
        self._stages: dict[int, _StageFigures] = {}
        zeros = np.zeros(len(space))

        self._whole_bytes = live_bytes
        self._ring_bytes = self._scratch_bytes = zeros
        """What one worker needs."""
        self._rings: dict[Buffer, list[PerOption]] = {}
        """Each ring's size along each streamed role. Infinity stands for the whole extent."""
        self._overlaps: dict[Buffer, Array] = {}
        """For whole buffers, the options in which two tasks may write the same bytes."""
        self._too_wide: dict[Buffer, Array] = {}
        """For spilled buffers, the options in which a task would keep too many pages resident."""
        self._starts_at_top = True
        """Whether every stage's part starts at its first row if the sink's does."""
        self._is_sequential = False

        self.weight_bytes = self._kernel_cycles = zeros
        self._work = self._needed_work = zeros + 1
        """The cycles of all the kernels, with and without the halos that are computed twice."""
        self._idle_bytes = zeros
        """The part of the rings that only the worst case fills, and that loads no cache."""
        self._reused_bytes = zeros
        """What is read again from wherever the group's whole footprint fits: rings and weights."""
        self._touched: dict[Buffer, int] = {}
        """The bytes that are read or written in each whole buffer."""

    def prepend(self, position: int) -> None:
        """Adds the node before the group's first, whose readers must all be in the group."""
        scheduled = self._schedule.nodes[position]
        stage = self._stages[position] = self._figures(position)
        if position < self._last:
            self._starts_at_top &= any(edge.bounds[ROWS].low <= 0 for edge in scheduled.readers)
        if scheduled.placement:
            self._add_kernel(position, stage)
        for buffer in dict.fromkeys(self._schedule.buffers[value] for value in scheduled.tensors):
            if buffer.last == position < self._last:  # it would have died before the sink
                self._whole_bytes += aligned(buffer.arena_bytes)
            is_inside = buffer.first == position and buffer.last <= self._last
            is_result = buffer is self._schedule.nodes[self._last].buffer
            if is_inside and buffer.can_be_ring and buffer.writers and not is_result:
                self._add_ring(buffer)

    def candidates(self, first: int) -> Candidates:
        """The group as it stands, which starts at `first`."""
        worker_bytes = self._ring_bytes + _round_up(self._scratch_bytes, ALIGNMENT)
        worker_bytes += state_bytes(self._last + 1 - first)
        charge = self._recomputing_charge()
        return Candidates(
            first,
            cycles=np.where(self._ruled_out(), np.inf, self._cycles() + charge),
            live_bytes=self._whole_bytes + worker_bytes * self._space.workers,
            config=partial(self._config, first),
            charge=charge,
        )

    def _per_option(self, figure: Callable[[KernelChoice], PerOption]) -> PerOption:
        """A figure that depends on which kernels an option takes."""
        quickest, least_scratch = self._kernels
        if quickest is least_scratch:
            return figure(quickest)
        return np.where(self._space.least_scratch, figure(least_scratch), figure(quickest))

    def _of_offer(self, position: int, fact: Callable[[Offer], float]) -> PerOption:
        """A fact about the kernel that each option takes for a node that is no alias."""
        quickest, least_scratch = (kernels.offers[position] for kernels in self._kernels)
        assert quickest is not None
        assert least_scratch is not None
        usual, other = fact(quickest), fact(least_scratch)
        return usual if usual == other else np.where(self._space.least_scratch, other, usual)

    # Parts and bands

    def _figures(self, position: int) -> _StageFigures:
        scheduled = self._schedule.nodes[position]
        parts, mean, longest, blocks = map(
            list, zip(*(self._along(position, role) for role in STREAMED), strict=True)
        )
        band = np.minimum(np.ceil(self._space.pixels / mean[COLUMNS]), scheduled.extent(ROWS))
        if position < self._last:
            # A band is no more than a reader asks for at a time. An alias just passes that on.
            demand: PerOption = 0
            for edge in scheduled.readers:
                scale, divisor = edge.bounds[ROWS][:2]
                asked = self._stages[edge.reader].band * (scale / divisor)
                demand = np.maximum(demand, asked if scale else asked + scheduled.extent(ROWS))
            band = np.minimum(band, demand) if scheduled.placement else demand
        granule = self._granule(position, ROWS)
        return _StageFigures(parts, mean, longest, blocks, _round_up(band, granule))

    def _along(self, position: int, role: int) -> tuple[Parts, Array, PerOption, int]:
        """The fields of `_StageFigures` for one role."""
        scheduled, sample, space = self._schedule.nodes[position], self._samples[role], self._space
        needs_bound = role != ROWS and (space.is_symbolic or not sample.is_complete)
        longest: PerOption = np.inf
        if position == self._last:
            parts, block = sample.sink, 1
            if needs_bound:
                longest = np.where(space.counts[role] > 1, space.steps[role], np.inf)
        else:
            parts = needed_parts(scheduled, role, lambda at: self._stages[at].parts[role])
            blocks = {
                edge.bounds[role].scale * self._stages[edge.reader].blocks[role]
                if edge.is_identity(role) or role in edge.partitions
                else 0
                for edge in scheduled.readers
            }
            # Readers that divide the stage differently need parts whose hulls overlap.
            block = blocks.pop() if len(blocks) == 1 else 0
            if needs_bound:
                limits = self._kernels[0].bounds.part(position, role)
                longest = size_within(limits, lambda at: self._stages[at].longest[role])
        # A crop saves work, but that must not hide the work that is done twice.
        mean = np.maximum(sample.mean(parts), scheduled.extent(role) / space.counts[role])
        return parts, mean, longest, block

    def _granule(self, position: int, role: int) -> PerOption:
        scheduled = self._schedule.nodes[position]
        if scheduled.placement is None:
            return 1
        return self._of_offer(position, lambda offer: scheduled.granule(offer, role))

    # Memory

    def _add_ring(self, buffer: Buffer) -> None:
        """Turns a buffer that lives and dies inside the group into a ring."""
        sizes = self._rings[buffer] = [self._ring_size(buffer, role) for role in STREAMED]
        batch, rows, columns = (np.minimum(sizes[role], buffer.extent(role)) for role in STREAMED)
        row_bytes = buffer.pixel_bytes * batch * columns
        if any(len(self._schedule.nodes[writer].readers) > 1 for writer in buffer.writers):
            # Overshoots add up along a branch, and on average each is half of its bound.
            least = self._ring_rows(buffer, self._kernels[0].without_overshoot)
            self._idle_bytes = self._idle_bytes + np.maximum(rows - least, 0) / 2 * row_bytes
        self._ring_bytes = self._ring_bytes + _round_up(rows * row_bytes, ALIGNMENT)
        self._whole_bytes -= aligned(buffer.arena_bytes)
        self._overlaps.pop(buffer, None)
        self._too_wide.pop(buffer, None)
        # A ring's traffic counts once: what is read was written just before, and is still near.
        self._reused_bytes = self._reused_bytes + self._touched.pop(buffer, 0) * self._space.share

    def _ring_size(self, buffer: Buffer, role: int) -> PerOption:
        """The derived bound or, where the extents are fixed and it is less, the longest part."""
        stages, sample = self._stages, self._samples[role]
        size: PerOption = np.inf
        if role == ROWS:
            size = self._per_option(lambda kernels: self._ring_rows(buffer, kernels.bounds))
        elif self._space.is_symbolic or not sample.is_complete:
            limits = self._kernels[0].bounds.width(buffer, role)
            size = size_within(limits, lambda at: stages[at].longest[role])
        if self._space.is_symbolic:
            return size
        written = hull(stages[writer].parts[role] for writer in buffer.writers)
        return np.minimum(size, sample.longest(written))

    def _ring_rows(self, buffer: Buffer, bounds: RingBounds) -> PerOption:
        limits = [bounds.rows(buffer, from_top) for from_top in (False, True)]
        size = partial(size_within, length=lambda position: self._stages[position].band)
        if limits[0] == limits[1] or not self._starts_at_top:
            return size(limits[0])
        return np.where(self._space.counts[ROWS] > 1, size(limits[0]), size(limits[1]))

    # Time

    def _add_kernel(self, position: int, stage: _StageFigures) -> None:
        scheduled, space, share = self._schedule.nodes[position], self._space, self._space.share
        resources, mean, band = self._resources, stage.mean, stage.band
        needed = self._of_offer(position, lambda offer: offer.cycles)
        weights = self._of_offer(position, lambda offer: offer.weight_bytes)
        scratch = self._of_offer(position, lambda offer: offer.scratch)
        pixels_per_pass = self._of_offer(position, lambda offer: offer.pixels_per_pass or np.inf)

        self._scratch_bytes = np.maximum(self._scratch_bytes, scratch)
        self._is_sequential |= any(offer.sequential for offer in scheduled.offers)
        for role in STREAMED:
            if not stage.blocks[role] or (role != BATCH and accumulates(scheduled.node)):
                earlier = self._overlaps.get(scheduled.buffer, False)
                self._overlaps[scheduled.buffer] = earlier | (space.counts[role] > 1)
        for value in scheduled.tensors:
            buffer = self._schedule.buffers[value]
            touched = self._touched.get(buffer, 0) + typical(value.type.nbytes)
            self._touched[buffer] = min(touched, typical(buffer.type.nbytes))
            shares = largest_shares(scheduled, value.type.nbytes) if buffer.is_spilled else {}
            for role, most in shares.items():
                too_wide = mean[role] > max(most * scheduled.extent(role), 1)
                self._too_wide[buffer] = self._too_wide.get(buffer, False) | too_wide

        calls = space.tasks * np.ceil(mean[ROWS] / band)
        call_pixels = np.minimum(band, mean[ROWS]) * mean[COLUMNS] * mean[BATCH]
        warming = 1 + self._of_offer(position, lambda offer: offer.warm_up) / np.minimum(
            band, mean[ROWS]
        )
        passes = calls * np.maximum(np.ceil(call_pixels / pixels_per_pass), 1)
        self._kernel_cycles = (
            self._kernel_cycles
            + resources.with_weights(self._in_tasks(needed * warming, position) * share, weights)
            + calls * share * cost.CALL
            # Between passes over the weights in one call, only this kernel goes through the cache.
            + (passes - calls) * share * weights * resources.byte_cost(weights + scratch)
        )
        # Between calls, the whole group does.
        self._reused_bytes = self._reused_bytes + weights * np.maximum(calls * share - 1, 0)
        self.weight_bytes = self.weight_bytes + weights
        self._needed_work = self._needed_work + needed
        computed = reduce(np.multiply, mean, space.tasks)
        self._work = self._work + needed * computed / scheduled.pixels

    def _in_tasks(self, cycles: PerOption, position: int) -> PerOption:
        """Adds to an uncut kernel's cycles the tasks' halos, part granules and row starts."""
        for role, size in enumerate(self._stages[position].mean):
            granule, start = self._granule(position, role), cost.ROW if role == COLUMNS else 0
            if np.max(granule) > 1:
                size = _round_up(size, granule)
            uncut = _round_up(self._schedule.nodes[position].extent(role), granule) + start
            cycles = cycles * self._space.counts[role] * (size + start) / uncut
        return cycles

    def _cycles(self) -> Array:
        """The busiest worker's kernels, its memory traffic, and waits."""
        space, byte_cost = self._space, self._resources.byte_cost
        footprint = self._ring_bytes - self._idle_bytes + self._scratch_bytes + self.weight_bytes
        whole = sum(self._touched.values())
        moved = whole * space.share
        spilled = sum(n for buffer, n in self._touched.items() if buffer.is_spilled)
        waiting = cost.FORK + cost.STRAGGLING * self._kernel_cycles * space.workers / space.tasks
        total: Array = (
            self._kernel_cycles
            + self._reused_bytes * byte_cost(footprint)
            + moved * byte_cost(moved + footprint, whole)
            + spilled * cost.SPILLED * space.counts[COLUMNS] * space.share
            + (space.workers > 1) * waiting
        )
        return total

    def _recomputing_charge(self) -> PerOption:
        needed = self._needed_work
        twice = np.maximum(self._work - needed, 0)
        excess = cost.excess_charge(twice / needed) * needed if self._space.budgeted else 0
        return ((cost.RECOMPUTED - 1) * twice + excess) * self._space.share

    # The options

    def _ruled_out(self) -> Array:
        most_work = MOST_WORK if self._resources.recompute else 1 + 1e-9
        ruled_out: Array = self._work > most_work * self._needed_work
        # Two threads may not write the same bytes, even the same values.
        for overlaps in self._overlaps.values():
            ruled_out |= overlaps & (self._space.workers > 1)
        for too_wide in self._too_wide.values():
            ruled_out |= too_wide
        if self._is_sequential:
            ruled_out |= self._space.tasks > 1
        return ruled_out

    def _config(self, first: int, option: int) -> GroupConfig:
        space, nodes = self._space, self._schedule.nodes

        def chosen(size: PerOption) -> int | None:
            found = np.broadcast_to(size, len(space))[option]
            return int(found) if np.isfinite(found) else None

        offers, row_schedules = self._kernels[int(space.least_scratch[option])].offers, []
        for at in range(first, self._last + 1):
            granule, band = nodes[at].granule(offers[at], ROWS), int(self._stages[at].band[option])
            in_step = at < self._last and keeps_in_step(nodes[at], granule)
            row_schedules.append(RowSchedule(offers[at], band, granule, in_step))
        steps = (*space.steps[:, option].tolist(), nodes[self._last].extent(CHANNELS))
        # The group may have grown since it started at `first`.
        rings = {
            b: tuple(map(chosen, s)) for b, s in reversed(self._rings.items()) if b.first >= first
        }
        return GroupConfig(first, tuple(row_schedules), steps, int(space.workers[option]), rings)


def _round_up(size: PerOption, multiple: PerOption) -> PerOption:
    """`arithmetic.round_up` for sizes that need not be whole numbers."""
    return np.ceil(size / multiple) * multiple
