"""The ways to run each stretch of units, with estimates of their time and memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd, prod
from typing import TypeAlias

import numpy as np

from fissile.ir.types import Array
from fissile.plan.arena import aligned
from fissile.plan.groups import cost
from fissile.plan.groups.cost import Resources
from fissile.plan.groups.stream import Pace, Schedule
from fissile.plan.timeline.flow import Flow, Unit
from fissile.targets.offer import BATCH, CHANNELS, ROWS, Offer

MOST_TASKS = 2**20
LONGEST_CALL = 3e7
"""Cycles. A run can be stopped only between calls."""


@dataclass
class Candidates:
    """Schedules for the units from `first` to `last`, as arrays with an entry for each."""

    first: int
    last: int
    cycles: Array
    whole_bytes: Array
    """Of the whole tensors that are alive meanwhile."""
    working_bytes: Array
    """Of rings and scratch, for all workers."""
    exact: Array
    """Where `working_bytes` is no estimate."""
    schedule: Callable[[int], Schedule]


def steps_for(extent: int, parts: int, granule: int) -> int:
    """The size of each part, so that there are no more than `parts`."""
    return max(-(-extent // (parts * granule)) * granule, 1)


Estimates: TypeAlias = dict[object, list[tuple[float, Schedule]]]
"""For each kind of unit and kernel, the cycles of each cut. Layers repeat."""


def alone(
    flow: Flow, position: int, live_bytes: int, resources: Resources, known: Estimates | None = None
) -> Candidates:
    """A group of one: any of its kernels, cut for threads along any axis."""
    unit, known = flow.units[position], {} if known is None else known
    found: list[tuple[float, int, int, Offer | None, Schedule]] = []
    extents = tuple(max(unit.extent(role), 1) for role in range(4))
    if not unit.offers:
        idle = Schedule(position, (Pace(None, 1, 1, False),), extents, 1)
        found.append((0, live_bytes, 0, None, idle))
    touched = (x for x in (*unit.node.inputs, unit.node.output) if x.constant is None)
    traffic = sum(x.type.nbytes for x in touched)
    for offer in unit.offers:
        whole = live_bytes - (
            aligned(unit.buffer.arena_bytes) if flow.overwritten(position, offer) else 0
        )
        sizes = (unit.axes, extents, traffic, offer.granule, offer.weight_bytes, offer.scratch)
        kind = (*sizes, offer.cycles, offer.repeated, offer.pixels_per_pass, offer.sequential)
        threads, cuts = 1 if offer.sequential else resources.threads, known.setdefault(kind, [])
        for steps in () if cuts else _cuts(unit, offer, extents, threads):
            tasks = prod(-(-n // step) for n, step in zip(extents, steps, strict=True))
            workers, granule = min(tasks, resources.threads), unit.granule(offer, ROWS)
            share = prod(step / n for n, step in zip(extents, steps, strict=True))
            band = steps_for(steps[ROWS], 1 + int(offer.cycles * share / LONGEST_CALL), granule)
            schedule = Schedule(position, (Pace(offer, band, granule, False),), steps, workers)
            cycles = _lone_cycles(unit, offer, schedule, tasks, share, traffic, resources)
            cuts.append((cycles, schedule))
        scratch = aligned(offer.scratch)
        found += [(cycles, whole, like.workers * scratch, offer, like) for cycles, like in cuts]

    def chosen(option: int) -> Schedule:
        *_, offer, like = found[option]
        pace = Pace(offer, like.paces[0].band, like.paces[0].granule, False)
        return Schedule(position, (pace,), like.steps, like.workers)

    costs, whole_bytes, working = (np.array([entry[i] for entry in found]) for i in range(3))
    exact = np.ones(len(found), bool)
    return Candidates(position, position, costs, whole_bytes, working, exact, chosen)


def _cuts(
    unit: Unit, offer: Offer, extents: Sequence[int], threads: int
) -> Iterator[tuple[int, ...]]:
    """Task sizes: whole, then with the batch and one other axis shared among the threads."""
    found = [tuple(extents)]
    # More tasks than threads let those that are quick take over from those that are not.
    for parts, role in product((threads, 4 * threads), range(ROWS, 4)) if threads > 1 else ():
        batches = gcd(parts, extents[BATCH]) if extents[BATCH] < 4 * parts else parts
        steps = [steps_for(extents[BATCH], batches, unit.granule(offer, BATCH)), *extents[1:]]
        steps[role] = min(
            steps_for(extents[role], parts // batches, unit.granule(offer, role)), extents[role]
        )
        found.append(tuple(steps))
    yield from dict.fromkeys(found)


def _lone_cycles(
    unit: Unit,
    offer: Offer,
    schedule: Schedule,
    tasks: int,
    share: float,
    traffic: int,
    resources: Resources,
) -> float:
    """For the busiest worker. `share` is one task's part of the output."""
    steps, workers = schedule.steps, schedule.workers
    rounds, across = -(-tasks // workers), steps[CHANNELS] / unit.extent(CHANNELS)
    narrowing = (1 + cost.ROW / steps[2]) / (1 + cost.ROW / unit.extent(2))
    compute = rounds * share * (offer.cycles * narrowing + offer.repeated * (1 / across - 1))
    weights = offer.weight_bytes * across
    pixels = unit.pixels * share / across
    passes = max(-(-pixels // offer.pixels_per_pass), 1) if offer.pixels_per_pass else 1
    fresh = rounds if across < 1 else 1
    again = weights * (rounds * passes - fresh) * resources.byte_cost(weights + offer.scratch)
    # A cut across channels reads all the input in each thread, and leaves its output in two caches.
    moved = traffic * (rounds * share if across == 1 else (1 + rounds * share) / 2)
    waiting = 0 if workers == 1 else cost.FORK + 0.04 * compute / rounds
    waiting += 0 if across == 1 else moved * cost.FAR / 2
    memory = moved * resources.byte_cost(moved + min(weights, resources.cache / 4))
    return float(
        resources.with_weights(compute, weights * fresh)
        + again
        + memory
        + waiting
        + rounds * cost.CALL
    )
