"""The candidates for a group of one node: any of its kernels, cut for threads along any axis."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil, gcd, prod
from typing import TypeAlias

import numpy as np

from fissile.arithmetic import ceil_div
from fissile.ir.size import typical
from fissile.plan.arena import aligned
from fissile.plan.groups import cost
from fissile.plan.groups.candidates import Candidates, steps_for
from fissile.plan.groups.config import GroupConfig, RowSchedule
from fissile.plan.groups.cost import Resources
from fissile.plan.groups.spilling import largest_shares
from fissile.plan.timeline.schedule import ROLES, Schedule, ScheduledNode, accumulates
from fissile.targets.offer import BATCH, CHANNELS, COLUMNS, ROWS, Offer

LONGEST_CALL = 1e8
"""The most cycles in one kernel call, since a run can be stopped only between calls."""


@dataclass(frozen=True)
class _Cut:
    """One way to divide a kernel's work into tasks."""

    steps: tuple[int, ...]
    workers: int
    band: int
    cycles: float
    """The estimated time of the busiest worker."""


KnownCuts: TypeAlias = dict[Hashable, list[_Cut]]
"""The cuts found for each kind of node and kernel, cached because layers repeat."""


def alone(
    schedule: Schedule, position: int, live_bytes: int, resources: Resources, known: KnownCuts
) -> Candidates:
    """The options for the node at `position`. `live_bytes` are those of the whole tensors."""
    scheduled = schedule.nodes[position]
    extents = tuple(max(scheduled.extent(role), 1) for role in ROLES)
    traffic = sum(typical(x.type.nbytes) for x in scheduled.tensors)
    stored = [x for x in scheduled.tensors if scheduled.offers and schedule.buffers[x].is_spilled]
    spilled = sum(x.type.nbytes for x in stored)
    shares = largest_shares(scheduled, max((x.type.nbytes for x in stored), default=0))
    options: list[tuple[Offer | None, _Cut]] = []
    whole_bytes: list[int] = []
    for offer in scheduled.offers:
        sizes = (extents, traffic, offer.granule, offer.weight_bytes, offer.scratch)
        costs = (offer.cycles, offer.repeated, offer.pixels_per_pass, offer.sequential)
        kind = (scheduled.axes, accumulates(scheduled.node), *shares.items(), *sizes, *costs)
        if kind not in known:
            known[kind] = [
                _cut(
                    scheduled,
                    offer,
                    extents,
                    _within(steps, shares, scheduled, offer),
                    traffic,
                    resources,
                )
                for steps in _task_sizes(scheduled, offer, extents, resources.threads)
            ]
        saved = (
            aligned(scheduled.buffer.arena_bytes) if schedule.overwritten(position, offer) else 0
        )
        options += [(offer, cut) for cut in known[kind]]
        whole_bytes += [live_bytes - saved] * len(known[kind])
    if not scheduled.offers:  # an alias
        options, whole_bytes = [(None, _Cut(extents, workers=1, band=1, cycles=0))], [live_bytes]

    def config(option: int) -> GroupConfig:
        offer, cut = options[option]
        row_schedule = RowSchedule(offer, cut.band, scheduled.granule(offer, ROWS), in_step=False)
        return GroupConfig(position, (row_schedule,), cut.steps, cut.workers)

    scratch = [cut.workers * aligned(offer.scratch) if offer else 0 for offer, cut in options]
    return Candidates(
        position,
        cycles=np.array([cut.cycles + spilled * _paging(cut, extents) for _, cut in options]),
        live_bytes=np.add(whole_bytes, scratch),
        config=config,
    )


def _within(
    steps: Sequence[int], shares: Mapping[int, float], scheduled: ScheduledNode, offer: Offer
) -> tuple[int, ...]:
    """A task's size, cut down to these shares of the extents as far as the kernel allows."""
    found = list(steps)
    for role, share in () if offer.sequential else shares.items():
        parts, granule = ceil(1 / share), scheduled.granule(offer, role)
        if role == BATCH or not accumulates(scheduled.node):
            found[role] = min(found[role], steps_for(scheduled.extent(role), parts, granule))
    return tuple(found)


def _paging(cut: _Cut, extents: Sequence[int]) -> float:
    """The cost for each spilled byte. Every cut within a row visits all of its pages."""
    visits = prod(ceil_div(extents[role], cut.steps[role]) for role in (COLUMNS, CHANNELS))
    return cost.SPILLED * visits / cut.workers


def _task_sizes(
    scheduled: ScheduledNode, offer: Offer, extents: Sequence[int], threads: int
) -> list[tuple[int, ...]]:
    """The task sizes to try: the whole output, and cuts along the batch and one other axis."""
    found = [tuple(extents)]
    if threads == 1 or offer.sequential:
        return found
    # More tasks than threads let those that are quick take over from those that are not.
    roles = (CHANNELS,) if accumulates(scheduled.node) else (ROWS, COLUMNS, CHANNELS)
    for parts, role in product((threads, 4 * threads), roles):
        batches = gcd(parts, extents[BATCH]) if extents[BATCH] < 4 * parts else parts
        steps = [steps_for(extents[BATCH], batches, scheduled.granule(offer, BATCH)), *extents[1:]]
        step = steps_for(extents[role], parts // batches, scheduled.granule(offer, role))
        steps[role] = min(step, extents[role])
        found.append(tuple(steps))
    # A few items that the threads cannot share evenly, such as three heads, may be all there is.
    found.append(
        (steps_for(extents[BATCH], threads, scheduled.granule(offer, BATCH)), *extents[1:])
    )
    return list(dict.fromkeys(found))


def _cut(
    scheduled: ScheduledNode,
    offer: Offer,
    extents: Sequence[int],
    steps: tuple[int, ...],
    traffic: int,
    resources: Resources,
) -> _Cut:
    """Estimates one task size. `traffic` is the bytes of the node's inputs and output."""
    tasks = prod(ceil_div(n, step) for n, step in zip(extents, steps, strict=True))
    workers = min(tasks, resources.threads)
    rounds = ceil_div(tasks, workers)
    # One task's part of the output, and of its channels.
    share = prod(step / n for n, step in zip(extents, steps, strict=True))
    across = steps[CHANNELS] / scheduled.extent(CHANNELS)

    narrowing = (1 + cost.ROW / steps[COLUMNS]) / (1 + cost.ROW / scheduled.extent(COLUMNS))
    compute = rounds * share * (offer.cycles * narrowing + offer.repeated * (1 / across - 1))

    weights, pixels = offer.weight_bytes * across, scheduled.pixels * share / across
    passes = max(ceil_div(pixels, offer.pixels_per_pass), 1) if offer.pixels_per_pass else 1
    cold_passes = rounds if across < 1 else 1
    warm_passes = rounds * passes - cold_passes
    rereading = weights * warm_passes * resources.byte_cost(weights + offer.scratch)

    # A cut across channels reads all the input in each thread, and leaves its output in two caches.
    moved = traffic * (rounds * share if across == 1 else (1 + rounds * share) / 2)
    moving = moved * resources.byte_cost(moved + min(weights, resources.cache / 4), traffic)
    waiting = 0 if workers == 1 else cost.FORK + cost.STRAGGLING * compute / rounds
    waiting += 0 if across == 1 else moved * cost.FAR / 2

    running = resources.with_weights(compute, weights * cold_passes)
    cycles = float(running + rereading + moving + waiting + rounds * cost.CALL)
    calls = 1 + int(offer.cycles * share / LONGEST_CALL)
    return _Cut(
        steps, workers, steps_for(steps[ROWS], calls, scheduled.granule(offer, ROWS)), cycles
    )
