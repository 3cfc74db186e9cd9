"""From a graph to a program: schedules the nodes, groups them, and writes the result down."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Literal

import numpy as np

from fissile.budget_search import budget_error
from fissile.errors import BudgetError
from fissile.ir.graph import Graph, Node
from fissile.ir.size import typical
from fissile.plan.emit.writer import write_program
from fissile.plan.groups.cost import Resources
from fissile.plan.groups.packing import Grouping
from fissile.plan.groups.search import BudgetedSearch, quickest_grouping
from fissile.plan.program import Program
from fissile.plan.timeline.placement import Placement
from fissile.plan.timeline.schedule import Schedule
from fissile.plan.timeline.storage import assign_storage
from fissile.plan.timeline.sweeps import SweepMaker, Sweeps
from fissile.sizes import LEAST, Budget
from fissile.targets.cpu import CPU

_LEAST_SPILLED = 2**16
_WORTH_SHARING = 2**24
"""A smaller budget could not hold the scratch file's resident pages anyway."""
_WORTH_SPILLING = 2**24
"""From this size of the least arena on, a refusal mentions spilling."""


class Planner:
    """Plans one graph in any budget. With symbolic sizes, a budget holds for the typical ones.

    If no grouping of the graph as it is fits, large tensors go to scratch files where that is
    allowed. Otherwise the graph is rewritten as sweeps, with ever fewer checkpoints.
    """

    def __init__(
        self,
        graph: Graph,
        place: Callable[[Node], Placement],
        resources: Resources,
        spilled: Container[str] = (),
        keeps_order: bool = False,
    ) -> None:
        """The tensors named in `spilled` lie in the scratch file from the start.

        A graph that has been cut into tiles `keeps_order`, so that one ends before the next.
        """
        self._place, self._resources = place, resources
        self._schedule_of = partial(
            Schedule,
            graph,
            place=place,
            spills=lambda x: x.name in spilled,
            keeps_order=keeps_order,
        )
        self._schedule = self._schedule_of(assign_storage(graph))
        self._spilling, self._sweeping = cache(self._spill), cache(self._sweep)

    def plan(self, budget: Budget) -> Program:
        if budget is None:
            schedule, grouping = self._schedule, quickest_grouping(self._schedule, self._resources)
        else:
            schedule, grouping = self._within(budget)
        return write_program(schedule, grouping, threaded=self._resources.threads > 1)

    def _within(self, budget: int | Literal["min"]) -> tuple[Schedule, Grouping]:
        if budget != LEAST:
            for rivals in self._searches(budget):
                found = [(x.schedule, fit) for x in rivals if (fit := _fitting(x, budget))]
                if found:
                    return min(found, key=lambda each: each[1].cycles)
        schedule, least = self._least
        if budget != LEAST and least.arena_bytes > budget:
            raise self._refusal(budget, schedule, least)
        return schedule, least

    def _searches(self, budget: int) -> Iterator[Sequence[BudgetedSearch]]:
        """Those that may fit the budget, those with the least work first."""
        yield self._plain
        if self._resources.spills:
            limits = (max(budget // share, _LEAST_SPILLED) for share in (4, 32))
            yield from ([self._spilling(x)] for x in dict.fromkeys((*limits, _LEAST_SPILLED)))
        for number, sweeps in enumerate(self._sweeps):
            if sweeps.checkpoint_bytes <= budget:
                yield [self._sweeping(number)]

    @cached_property
    def _least(self) -> tuple[Schedule, Grouping]:
        searches = [self._sweeping(len(self._sweeps) - 1)] if self._sweeps else []
        searches += [self._spilling(_LEAST_SPILLED)] if self._resources.spills else []
        found: list[tuple[Schedule, Grouping]] = []
        for search in (*searches, *reversed(self._plain)):
            below = min((grouping.arena_bytes for _, grouping in found), default=np.inf)
            if (grouping := search.least(below)) is not None:
                found.insert(0, (search.schedule, grouping))
        return min(found, key=lambda each: each[1].arena_bytes)

    @cached_property
    def _plain(self) -> list[BudgetedSearch]:
        """For the graph as it is, and with its skips copied out of concats if it has such."""
        schedules, graph = [self._schedule], self._schedule.graph
        storage = assign_storage(graph, copies_skips=True)
        if len(storage.nodes) != len(self._schedule.storage.nodes):
            schedules.append(self._schedule_of(storage))
        return [BudgetedSearch(schedule, self._resources) for schedule in schedules]

    @cached_property
    def _sweeps(self) -> list[Sweeps]:
        """Only those that repeat no work, where that is forbidden or spilling can do instead."""
        schedule, resources = self._schedule, self._resources
        if schedule.has_several_queues:
            return []
        unstreamed = frozenset(
            x.node.output for x in schedule.nodes if x.placement and x.placement.target != CPU
        )
        choices = SweepMaker(schedule.graph, schedule.axes, unstreamed).choices()
        if resources.recompute and resources.cache and not resources.spills:
            return list(choices)
        macs = schedule.graph.macs
        return [x for x in list(choices)[:1] if x.joins and typical(x.graph.macs) <= typical(macs)]

    def _sweep(self, number: int) -> BudgetedSearch:
        graph, ends = self._sweeps[number][:2]
        schedule = Schedule(graph, assign_storage(graph), self._place, ends)
        return BudgetedSearch(schedule, self._resources)

    def _spill(self, limit: int) -> BudgetedSearch:
        graph = self._schedule.graph
        schedule = Schedule(
            graph, assign_storage(graph), self._place, spills=lambda x: x.type.nbytes > limit
        )
        return BudgetedSearch(schedule, self._resources)

    def _refusal(self, budget: int, schedule: Schedule, least: Grouping) -> BudgetError:
        peak = least.configs[int(np.argmax(least.live_bytes))]
        node = next(x.node for x in schedule.nodes[peak.last :: -1] if x.placement)
        error = budget_error(budget, least.arena_bytes, f"{node.name!r} ({node.output.type})")
        is_redone = schedule.graph.nodes != self._schedule.graph.nodes
        is_option = self._resources.can_spill and not self._resources.spills
        if not is_option or (least.arena_bytes < _WORTH_SPILLING and not is_redone):
            return error
        advice = "or --spill FOLDER, which keeps whole tensors in scratch files"
        return BudgetError(f"{error}\n  {advice}", error.minimum)


def _fitting(search: BudgetedSearch, budget: int) -> Grouping | None:
    """A plan that spills leaves half the budget for the file's resident pages, if it can."""
    found = search.fitting(budget)
    if found and found.spill_bytes and budget >= _WORTH_SHARING and found.arena_bytes > budget // 2:
        return search.fitting(budget // 2) or found
    return found
