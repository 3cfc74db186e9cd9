"""Chooses where groups begin and end, and their schedules: a shortest path through the units."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fissile.errors import BudgetError
from fissile.plan.arena import Block, aligned, loads, pack
from fissile.plan.groups.candidates import Candidates, Estimates, alone
from fissile.plan.groups.cost import Resources
from fissile.plan.groups.fusion import groups_ending_at
from fissile.plan.groups.stream import Measure, Schedule, measure
from fissile.plan.timeline.flow import Buffer, Flow
from fissile.plan.timeline.waves import allow_overlap
from fissile.sizes import LEAST, Budget, format_size

_CORRECTIONS = 60
"""How often the search runs again because an estimate proved too low."""


@dataclass(frozen=True)
class Plan:
    """Groups in order, and where their memory lies in the arena."""

    schedules: Sequence[Schedule]
    measures: Sequence[Measure]
    offsets: dict[Buffer, int]
    working_offsets: Sequence[int]
    """Of each group's rings and scratch, one worker after another."""
    live_bytes: Sequence[int]
    arena_bytes: int


def find_plan(
    flow: Flow, resources: Resources, budget: Budget, longest: Mapping[str, int] | None = None
) -> Plan:
    """The quickest plan within the budget. `longest` limits groups, by their last result's name."""
    if budget is None:
        return _Search(flow, resources, False, longest).within(np.inf, attempts=2)
    return Survey(flow, resources).plan(budget)


class Survey:
    """A flow's estimates, made once for any number of budgets. No plan depends on earlier ones."""

    def __init__(self, flow: Flow, resources: Resources) -> None:
        self._flow, self._search = flow, _Search(flow, resources, frugal=True)

    def plan(self, budget: int | Literal["min"]) -> Plan:
        if budget != LEAST and (plan := self._search.fresh().fitting(budget)) is not None:
            return plan
        least = self._search.fresh().least()
        if budget != LEAST and least.arena_bytes > budget:
            raise BudgetError(_explain(self._flow, least, budget), least.arena_bytes)
        return least


class _NothingFits(Exception):
    pass


class _Search:
    def __init__(
        self,
        flow: Flow,
        resources: Resources,
        frugal: bool,
        longest: Mapping[str, int] | None = None,
    ) -> None:
        def groups(last: int, live: int) -> Iterator[Candidates]:
            most = (
                last + 1 if longest is None else longest.get(flow.units[last].node.output.name, 1)
            )
            for found in groups_ending_at(flow, last, live, resources, frugal) if most > 1 else ():
                yield found
                if last - found.first + 1 >= most:
                    return

        self._flow = flow
        self._buffers = list(dict.fromkeys(flow.buffers.values()))
        alive = loads([Block(aligned(b.arena_bytes), b.first, b.last) for b in self._buffers])
        known: Estimates = {}
        self._ending = [
            [
                alone(flow, last, live, resources, known),
                *groups(last, live),
            ]
            for last, live in enumerate(alive)
        ]
        self._measured: dict[tuple[int, int, int], tuple[Schedule, Measure]] = {}

    def fresh(self) -> _Search:
        """A copy to search in, since searching corrects the estimates."""
        twin = copy(self)
        twin._measured = {}
        twin._ending = [
            [replace(c, working_bytes=c.working_bytes.copy(), exact=c.exact.copy()) for c in ending]
            for ending in self._ending
        ]
        return twin

    def fitting(self, budget: int) -> Plan | None:
        """Gaps in the arena can push a plan over the budget: then the next must leave more room."""
        limit = budget
        for _ in range(8):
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

    def within(self, limit: float | None, attempts: int = 200, thrift: float = 0) -> Plan:
        """The quickest plan that keeps what is alive within `limit`, or with None, the least."""
        for attempt in range(_CORRECTIONS + 1):
            trusting = attempt < _CORRECTIONS
            bound = self._lowest_peak(trusting) if limit is None else limit
            chosen = self._quickest(bound, trusting, thrift)
            found = [self._measure(candidates, option) for candidates, option in chosen]
            if all(c.whole_bytes[i] + c.working_bytes[i] <= bound for c, i in chosen):
                break
        return self._lay_out(
            [schedule for schedule, _ in found], [size for _, size in found], attempts
        )

    def _lowest_peak(self, trusting: bool) -> float:
        peaks = [0.0]
        for ending in self._ending:
            usable = ((c, np.isfinite(c.cycles) & (c.exact | trusting)) for c in ending)
            needs = (
                (c, (c.whole_bytes + c.working_bytes).min(where=ok, initial=2**62))
                for c, ok in usable
            )
            peaks.append(min(max(peaks[c.first], need) for c, need in needs))
        return peaks[-1]

    def _quickest(
        self, limit: float, trusting: bool, thrift: float
    ) -> list[tuple[Candidates, int]]:
        """`thrift` makes a group dearer the closer it comes to the limit."""
        totals, choices = [0.0], []
        for ending in self._ending:
            best: tuple[float, Candidates, int] = (np.inf, ending[0], 0)
            for candidates in ending:
                needs = candidates.whole_bytes + candidates.working_bytes
                cycles = (
                    candidates.cycles * (1 + thrift * (needs / limit) ** 4)
                    if thrift
                    else candidates.cycles
                )
                cycles = np.where((needs <= limit) & (candidates.exact | trusting), cycles, np.inf)
                option = int(cycles.argmin())
                if totals[candidates.first] + cycles[option] < best[0]:
                    best = (totals[candidates.first] + cycles[option], candidates, option)
            totals.append(best[0])
            choices.append(best[1:])
        if totals[-1] == np.inf:
            raise _NothingFits
        chosen, stop = [], len(choices)
        while stop:
            chosen.append(choices[stop - 1])
            stop = chosen[-1][0].first
        return chosen[::-1]

    def _measure(self, candidates: Candidates, option: int) -> tuple[Schedule, Measure]:
        key = (candidates.first, candidates.last, option)
        if key not in self._measured:
            schedule = candidates.schedule(option)
            self._measured[key] = schedule, measure(self._flow, schedule)
            working = candidates.working_bytes
            exact = self._measured[key][1].worker_bytes * schedule.workers
            if exact > working[option] > 0:  # its other estimates are likely as far out
                working[~candidates.exact] *= (exact / working[option]) ** 0.5
            working[option], candidates.exact[option] = exact, True
        return self._measured[key]

    def _lay_out(self, schedules: list[Schedule], measures: list[Measure], attempts: int) -> Plan:
        group_of = [i for i, schedule in enumerate(schedules) for _ in schedule.paces]
        rolling = {buffer for found in measures for buffer in found.rings}
        heirs: dict[Buffer, Buffer] = {}
        for schedule in schedules:
            offer = schedule.paces[0].offer if len(schedule.paces) == 1 else None
            if offer is not None and (taken := self._flow.overwritten(schedule.first, offer)):
                heirs[self._flow.units[schedule.first].buffer] = heirs.get(taken, taken)
        spans: dict[Buffer, Block] = {}
        for buffer in self._buffers:
            if buffer.in_arena and buffer not in rolling:
                owner = heirs.get(buffer, buffer)
                spans[owner] = Block(
                    aligned(buffer.arena_bytes), group_of[owner.first], group_of[buffer.last]
                )
        working = [
            Block(m.worker_bytes * s.workers, i, i)
            for i, (s, m) in enumerate(zip(schedules, measures, strict=True))
        ]
        blocks = [*working, *spans.values()]
        if self._flow.is_shared:
            lanes = {owner: set(owner.lanes) for owner in spans}
            for buffer, owner in heirs.items():
                lanes[owner] |= buffer.lanes
            groups = [self._flow.wave_and_lanes(s.first, s.last) for s in schedules]
            blocks = allow_overlap(blocks, [*(own for _, own in groups), *lanes.values()], groups)
        places, size = pack(blocks, attempts)
        offsets = dict(zip(spans, places[len(working) :], strict=True))
        offsets |= {buffer: offsets[owner] for buffer, owner in heirs.items()}
        return Plan(schedules, measures, offsets, places[: len(working)], loads(blocks), size)


def _explain(flow: Flow, least: Plan, budget: int) -> str:
    peak = least.schedules[int(np.argmax(least.live_bytes))]
    node, needed = flow.units[peak.last].node, format_size(least.arena_bytes)
    return (
        f"the model does not fit in {format_size(budget)}\n"
        f"  the smallest plan needs {needed}; its peak is at {node.name!r} ({node.output.type})\n"
        f"  try --memory {needed.replace(' ', '')}"
    )
