"""Chooses where groups begin and end, and how each runs: a shortest path through the nodes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TypeAlias

import numpy as np

from fissile.budget_search import lowest_peak, quickest_path
from fissile.plan.arena import Block, aligned, loads
from fissile.plan.groups.alone import KnownCuts, alone
from fissile.plan.groups.candidates import Candidates
from fissile.plan.groups.config import USUAL_STAGES
from fissile.plan.groups.cost import Resources
from fissile.plan.groups.fusion import Fusion, pulls_parts
from fissile.plan.groups.packing import Grouping, pack_grouping
from fissile.plan.timeline.schedule import Schedule

_TIGHTENINGS = 8
"""How often the search runs with a lower limit, when gaps push the arena over the budget."""
_QUICK_PACKING, _TIGHT_PACKING = 2, 200
"""The number of attempts at packing an arena: with no budget, and with one."""
_FIRST_CEILING = 2**16

_Endings: TypeAlias = Sequence[Sequence[Candidates]]
"""For each node, the groups that could end with it."""


def quickest_grouping(schedule: Schedule, resources: Resources) -> Grouping:
    endings = _Listing(schedule, resources, budgeted=False).endings(np.inf)
    grouping = _quickest(schedule, endings, np.inf, _QUICK_PACKING)
    assert grouping is not None
    return grouping


class BudgetedSearch:
    """A schedule's candidates, which are listed once and then serve any number of budgets."""

    def __init__(self, schedule: Schedule, resources: Resources) -> None:
        self.schedule, self._listing = schedule, _Listing(schedule, resources, budgeted=True)

    def fitting(self, budget: int) -> Grouping | None:
        """Gaps in the arena can push a plan over the budget: then the next must leave more room."""
        limit, endings = budget, self._listing.endings(budget)
        for _ in range(_TIGHTENINGS):
            grouping = _quickest(self.schedule, endings, limit, _TIGHT_PACKING)
            if grouping is None or grouping.arena_bytes <= budget:
                return grouping
            limit = max(grouping.live_bytes) - max((grouping.arena_bytes - budget) // 4, 1)
        return None

    def least(self, below: float = np.inf) -> Grouping | None:
        """The smallest arena found, if it may be `below` that. A tight plan may pack badly."""
        ceiling: float = _FIRST_CEILING
        while (limit := lowest_peak(endings := self._listing.endings(ceiling))) > ceiling:
            if ceiling >= below:
                return None
            ceiling = min(4 * ceiling, limit, below)
        groupings = []
        for penalty in (0, 4, 64):
            grouping = _quickest(self.schedule, endings, limit, _TIGHT_PACKING, penalty)
            assert grouping is not None
            groupings.append(grouping)
            if grouping.arena_bytes <= limit:
                break
        return min(groupings, key=lambda grouping: grouping.arena_bytes)


def _quickest(
    schedule: Schedule, endings: _Endings, limit: float, attempts: int, memory_penalty: float = 0
) -> Grouping | None:
    """The quickest plan that keeps the live bytes within `limit`, if there is one."""
    if (path := quickest_path(endings, limit, memory_penalty)) is None:
        return None
    configs = [candidates.config(option) for candidates, option in path]
    cycles = sum(candidates.time(option) for candidates, option in path)
    return pack_grouping(schedule, configs, cycles, attempts)


class _Listing:
    """Lists the groups that end with a node only once a plan could afford to stop there."""

    def __init__(self, schedule: Schedule, resources: Resources, budgeted: bool) -> None:
        whole = [Block(aligned(b.arena_bytes), b.first, b.last) for b in schedule.distinct_buffers]
        self._nodes, self._live, self._budgeted = schedule.nodes, loads(whole), budgeted
        self._left = list(self._live)
        """The bytes that outlive each node."""
        for block in whole:
            self._left[block.last] -= block.size
        known: KnownCuts = {}
        self._alone = [alone(schedule, *node, resources, known) for node in enumerate(self._live)]
        self._fusion, self._fused = Fusion(schedule, resources, budgeted), cache(self._list)

    def endings(self, ceiling: float) -> _Endings:
        """All that can be part of a plan within `ceiling`."""
        return [
            [single, *(self._fused(last) if self._left[last] <= ceiling else ())]
            for last, single in enumerate(self._alone)
        ]

    def _list(self, last: int) -> list[Candidates]:
        """A group may have any length if it leaves less behind than stopping earlier would."""
        left, earlier = self._left[last], self._left[max(last - USUAL_STAGES, 0) : last]
        # The last part of a concat or a join leaves as little, but cannot pull the others.
        while pulls_parts(self._nodes[last]) and earlier and earlier[-1] == left:
            earlier.pop()
        is_unbounded = self._budgeted and left < min(earlier, default=0)
        longest = last + 1 if is_unbounded else USUAL_STAGES
        return list(self._fusion.groups_ending_at(last, self._live[last], longest))
