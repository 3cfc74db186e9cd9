"""What can be chosen about a group of several units. One setting of all the knobs is an option.

Options are estimated together, so each figure that depends on them is an array with one entry for
each. A figure that is the same for all may stay a plain number, and broadcasts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from math import gcd
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fissile.ir.types import Array
from fissile.plan.groups.candidates import steps_for
from fissile.plan.groups.cost import Resources
from fissile.plan.timeline.flow import STREAMED, Unit
from fissile.targets.offer import COLUMNS, ROWS, Offer

PerOption: TypeAlias = Any
"""An array with an entry for each option, or one number for them all."""

_MOST_TASKS = 2**20
_CALL_PIXELS = (64, 256, 1024)
_STRIP_WIDTHS = (96, 128, 192, 256, 384, 512, 768, 1024)
_NARROW_WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
"""Too slow to be worth it, except to save memory."""


class _Option(NamedTuple):
    lean: bool
    pixels: int
    batch_step: int
    row_step: int
    column_step: int
    workers: int


class Knobs:
    """Every option for a group that ends in `sink`. `frugal` adds those that only save memory."""

    def __init__(self, sink: Unit, resources: Resources, frugal: bool) -> None:
        options = sorted(set(_options(sink, resources, frugal)))
        lean, pixels, *steps, workers = np.array(options, np.int64).reshape(-1, 6).T
        self.lean: Array = lean > 0
        """Whether units take the kernel with the least scratch, and not the quickest."""
        self.pixels: Array = pixels
        """About how many a kernel computes in one call. This sets the bands."""
        self.workers: Array = workers
        self.steps: Array = np.array(steps)
        """A task's size in the sink's output, by streamed role and then by option."""
        self.counts: Array = -(-np.array([[sink.extent(role)] for role in STREAMED]) // self.steps)
        """How many tasks lie along each streamed role."""
        self.tasks: Array = self.counts.prod(axis=0)
        self.share: Array = -(-self.tasks // self.workers) / self.tasks
        """Of the work, for the busiest worker."""

    def __len__(self) -> int:
        return len(self.tasks)


@dataclass(frozen=True)
class Kernels:
    """The two offers that the `lean` knob chooses between, for one unit."""

    quick: Offer
    lean: Offer
    knobs: Knobs

    def each(self, fact: Callable[[Offer], float]) -> PerOption:
        """A fact about the offer that each option takes."""
        if self.quick is self.lean:
            return fact(self.quick)
        return np.where(self.knobs.lean, fact(self.lean), fact(self.quick))

    def chosen(self, option: int) -> Offer:
        return self.lean if self.knobs.lean[option] else self.quick


def _options(sink: Unit, resources: Resources, frugal: bool) -> Iterator[_Option]:
    """A task has one item of the batch and one strip. Rows are cut only to keep a crew busy."""
    batch, rows, columns = (sink.extent(role) for role in STREAMED)
    offer = resources.quickest(sink.offers) if sink.offers else None
    widths = _strip_widths(columns, sink.granule(offer, COLUMNS), frugal)
    crews = {1, resources.threads}
    if frugal:
        crews.add(-(-resources.threads // 2))
    leans = (False, True) if frugal else (False,)
    call_pixels = (1, *_CALL_PIXELS) if frugal else _CALL_PIXELS
    for width, crew in product(widths, crews):
        strips = batch * -(-columns // width)
        row_parts = crew // gcd(crew, strips) if strips < 4 * crew else 1
        if strips * row_parts > _MOST_TASKS:
            continue
        row_step = steps_for(rows, row_parts, sink.granule(offer, ROWS))
        workers = min(crew, strips * -(-rows // row_step))
        for lean, pixels in product(leans, call_pixels):
            yield _Option(lean, pixels, 1, row_step, width, workers)


def _strip_widths(columns: int, granule: int, frugal: bool) -> set[int]:
    """Those that divide the columns evenly: in up to three strips, or near each usual width."""
    usual = (*_NARROW_WIDTHS, *_STRIP_WIDTHS) if frugal else _STRIP_WIDTHS
    counts = {1, 2, 3, *(-(-columns // width) for width in usual)}
    if not frugal:
        counts = {count for count in counts if count == 1 or columns >= count * _NARROW_WIDTHS[-1]}
    return {steps_for(columns, count, granule) for count in counts}
