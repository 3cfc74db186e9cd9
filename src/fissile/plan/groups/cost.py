"""What costs time besides arithmetic, in cycles. The figures rank plans, and predict no times."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fissile.targets.offer import Offer

CALL = 200
"""The driver's work around one kernel call, and the kernel's start and end."""
ROW = 1.5
"""What starting a row costs, in pixels' worth of work."""
FORK = 2500
"""Handing a group to other threads, and waiting for the last of them."""
STRAGGLING = 0.04
"""The share of one task's time for which the other threads wait at the end."""
NEAR, FAR, MEMORY, COLD = 0.015, 0.08, 0.6, 0.2
"""The cost of a byte from L2, from L3, from memory, and of weights, which are never cached."""
SPILLED = 1.5
"""What a byte in a scratch file costs beyond that, for its page's faults.

Each strip pays it anew, since pages span whole rows. Wide strips also keep few of them resident.
"""
RECOMPUTED = 2
"""The weight of work done twice. It burns energy for nothing, so near-ties go against it."""
_LEAST_OUTER = 2**20
"""L3 is taken to grow with L2, but a small L2 does not mean a small L3."""


@dataclass(frozen=True)
class Resources:
    """What a plan may use, and the cost of memory traffic on this machine."""

    threads: int
    cache: int
    """The size of one core's L2 cache. 0 where all memory is equally far."""
    recompute: bool = True
    """Whether tasks may overlap, to save memory or time."""
    spills: bool = False
    """Whether whole tensors may lie in a scratch file."""
    can_spill: bool = False
    """Whether they could, if the user named a folder."""

    def byte_cost(self, footprint: Any, shared: Any = 0) -> Any:
        """The cost of a byte that is used again after `footprint` bytes have gone by in a core.

        Meanwhile `shared` bytes have gone through L3, if that is more.
        """
        if not self.cache:
            return NEAR
        outer = max(self.cache, _LEAST_OUTER)
        beyond_l2 = np.interp(footprint / self.cache, (0.65, 1.35), (NEAR, FAR))
        beyond_l3 = np.interp(np.maximum(footprint, shared) / outer, (7, 22), (0, MEMORY - FAR))
        return beyond_l2 + beyond_l3

    def with_weights(self, cycles: Any, weight_bytes: Any) -> Any:
        """Adds the time to fetch weights. Kernels prefetch, so the two mostly overlap."""
        fetch = weight_bytes * (COLD if self.cache else 0)
        return np.maximum(cycles, fetch) + 0.3 * np.minimum(cycles, fetch)

    def quickest(self, offers: tuple[Offer, ...]) -> Offer:
        if len(offers) == 1:
            return offers[0]
        return min(offers, key=lambda offer: self.with_weights(offer.cycles, offer.weight_bytes))


def excess_charge(twice: Any) -> Any:
    """The extra cost, under a budget, of recomputing. Both it and `twice` are shares of the work.

    It keeps recomputation within 5% where a plan nearly as quick can, but never outweighs a thread.
    """
    return np.interp(twice, (0.015, 0.045, 0.05), (0, 0.36, 0.55))


def with_least_scratch(offers: tuple[Offer, ...], rows_axis: int | None) -> Offer:
    """The kernel with the least scratch, run a row at a time even if it is best with more."""
    offer = min(offers, key=lambda offer: (offer.scratch, offer.cycles))
    if rows_axis is None or offer.granule[rows_axis] <= 1:
        return offer
    granule = tuple(1 if axis == rows_axis else size for axis, size in enumerate(offer.granule))
    return replace(offer, granule=granule, cycles=2 * offer.cycles)
