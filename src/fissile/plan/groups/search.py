"""Chooses where groups begin and end, and their schedules: a shortest path through the units.

The path is found with estimates of memory. Its groups are then measured, and if one of them needs
more than the limit, the search runs again with what it has learnt.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from fissile.errors import BudgetError
from fissile.plan.arena import Block, aligned, loads
from fissile.plan.groups.alone import KnownCuts, alone
from fissile.plan.groups.candidates import Candidates
from fissile.plan.groups.cost import Resources
from fissile.plan.groups.fusion import groups_ending_at
from fissile.plan.groups.packing import Plan, pack_plan
from fissile.plan.groups.stream import Measure, Schedule, measure
from fissile.plan.timeline.flow import Flow
from fissile.sizes import LEAST, Budget, format_size

_CORRECTIONS = 60
"""How often the search runs again because an estimate proved too low."""
_TIGHTENINGS = 8
"""How often it runs with a lower limit because gaps pushed the arena over the budget."""
_QUICK_PACKING, _TIGHT_PACKING = 2, 200
"""The attempts at packing an arena: with no budget, and with one."""

_Endings: TypeAlias = Sequence[Sequence[Candidates]]
"""For each unit, the groups that could end with it."""


def find_plan(
    flow: Flow, resources: Resources, budget: Budget, longest: Mapping[str, int] | None = None
) -> Plan:
    """The quickest plan within the budget. `longest` limits groups, by their last result's name."""
    if budget is not None:
        return Survey(flow, resources).plan(budget)
    endings = _list_candidates(flow, resources, frugal=False, longest=longest)
    return _Search(flow, endings).within(np.inf, attempts=_QUICK_PACKING)


class Survey:
    """A flow's estimates, made once for any number of budgets. No plan depends on earlier ones."""

    def __init__(self, flow: Flow, resources: Resources) -> None:
        self._flow, self._endings = flow, _list_candidates(flow, resources, frugal=True)

    def plan(self, budget: int | Literal["min"]) -> Plan:
        if budget != LEAST and (plan := self._new_search().fitting(budget)) is not None:
            return plan
        least = self._new_search().least()
        if budget != LEAST and least.arena_bytes > budget:
            raise BudgetError(_explain(self._flow, least, budget), least.arena_bytes)
        return least

    def _new_search(self) -> _Search:
        """Searching corrects the estimates, so each has its own."""
        copies = [[candidates.copy() for candidates in ending] for ending in self._endings]
        return _Search(self._flow, copies)


def _list_candidates(
    flow: Flow, resources: Resources, frugal: bool, longest: Mapping[str, int] | None = None
) -> _Endings:
    whole = [Block(aligned(b.arena_bytes), b.first, b.last) for b in flow.distinct_buffers]
    known: KnownCuts = {}
    endings = []
    for last, live_bytes in enumerate(loads(whole)):
        most = last + 1 if longest is None else longest.get(flow.units[last].node.output.name, 1)
        ending = [alone(flow, last, live_bytes, resources, known)]
        if most > 1:
            for candidates in groups_ending_at(flow, last, live_bytes, resources, frugal):
                ending.append(candidates)
                if last - candidates.first + 1 >= most:
                    break
        endings.append(ending)
    return endings


class _Choice(NamedTuple):
    candidates: Candidates
    option: int

    def fits(self, limit: float) -> bool:
        return bool(self.candidates.live_bytes[self.option] <= limit)


class _NothingFits(Exception):
    pass


class _Search:
    def __init__(self, flow: Flow, endings: _Endings) -> None:
        self._flow, self._endings = flow, endings
        self._measured: dict[tuple[int, int, int], tuple[Schedule, Measure]] = {}

    def fitting(self, budget: int) -> Plan | None:
        """Gaps in the arena can push a plan over the budget: then the next must leave more room."""
        limit = budget
        for _ in range(_TIGHTENINGS):
            try:
                plan = self.within(limit)
            except _NothingFits:
                return None
            if plan.arena_bytes <= budget:
                return plan
            limit = max(plan.live_bytes) - max((plan.arena_bytes - budget) // 4, 1)
        return None

    def least(self) -> Plan:
        """The smallest arena found. A plan that is tight everywhere may pack badly."""
        plans = [self.within(None)]
        if plans[0].arena_bytes > max(plans[0].live_bytes, default=0):
            plans += [self.within(None, thrift=thrift) for thrift in (4, 64)]
        return min(plans, key=lambda plan: plan.arena_bytes)

    def within(
        self, limit: float | None, attempts: int = _TIGHT_PACKING, thrift: float = 0
    ) -> Plan:
        """The quickest plan that keeps what is alive within `limit`, or with None, the least.

        The last round does not trust estimates, and takes only options that have been measured.
        """
        for corrections in range(_CORRECTIONS + 1):
            trusting = corrections < _CORRECTIONS
            bound = self._lowest_peak(trusting) if limit is None else limit
            path = self._quickest(bound, trusting, thrift)
            measured = [self._measure(choice) for choice in path]
            if all(choice.fits(bound) for choice in path):
                break
        schedules = [schedule for schedule, _ in measured]
        return pack_plan(self._flow, schedules, [found for _, found in measured], attempts)

    def _lowest_peak(self, trusting: bool) -> float:
        """The least limit within which there is a path."""
        peaks = [0.0]  # of the best path up to each unit
        for ending in self._endings:
            lowest = np.inf
            for candidates in ending:
                usable = np.isfinite(candidates.cycles) & (candidates.exact | trusting)
                least = candidates.live_bytes.min(where=usable, initial=2**62)
                lowest = min(lowest, max(peaks[candidates.first], least))
            peaks.append(lowest)
        return peaks[-1]

    def _quickest(self, limit: float, trusting: bool, thrift: float) -> list[_Choice]:
        """`thrift` makes a group dearer the closer it comes to the limit."""
        totals = [0.0]  # of the best path up to each unit
        finals: list[_Choice] = []  # the group that ends each of those paths
        for ending in self._endings:
            lowest, final = np.inf, _Choice(ending[0], 0)
            for candidates in ending:
                cycles, needs = candidates.cycles, candidates.live_bytes
                if thrift:
                    cycles = cycles * (1 + thrift * (needs / limit) ** 4)
                cycles = np.where((needs <= limit) & (candidates.exact | trusting), cycles, np.inf)
                option = int(cycles.argmin())
                if (total := totals[candidates.first] + cycles[option]) < lowest:
                    lowest, final = total, _Choice(candidates, option)
            totals.append(lowest)
            finals.append(final)
        if totals[-1] == np.inf:
            raise _NothingFits
        path, stop = [], len(finals)
        while stop:
            path.append(finals[stop - 1])
            stop = path[-1].candidates.first
        return path[::-1]

    def _measure(self, choice: _Choice) -> tuple[Schedule, Measure]:
        """Also corrects the choice's estimate."""
        candidates, option = choice
        key = (candidates.first, candidates.last, option)
        if key not in self._measured:
            schedule = candidates.schedule(option)
            found = measure(self._flow, schedule)
            candidates.correct(option, found.worker_bytes * schedule.workers)
            self._measured[key] = schedule, found
        return self._measured[key]


def _explain(flow: Flow, least: Plan, budget: int) -> str:
    peak = least.schedules[int(np.argmax(least.live_bytes))]
    node, needed = flow.units[peak.last].node, format_size(least.arena_bytes)
    return (
        f"the model does not fit in {format_size(budget)}\n"
        f"  the smallest plan needs {needed}; its peak is at {node.name!r} ({node.output.type})\n"
        f"  try --memory {needed.replace(' ', '')}"
    )
