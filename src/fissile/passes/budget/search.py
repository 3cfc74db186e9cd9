"""Chooses the cheapest stages that fit, by estimate, and holds the result to a true measure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import inf
from typing import Literal, NamedTuple, TypeAlias

from fissile.errors import BudgetError, UnsupportedError
from fissile.ir.graph import Graph
from fissile.passes.budget.stages import Option, stage_options
from fissile.passes.budget.tiles import Stage, Tiler, build_stages
from fissile.sizes import LEAST, format_size

Measure: TypeAlias = Callable[[Graph, bool], Mapping[str, int]]
"""By the name of each value that a runtime stores: the bytes alive while it is computed.

The flag says whether the inputs stay alive to the end.
"""

ATTEMPTS = 6
LEAST_ATTEMPTS = 3
NODE_BYTES = 200
"""About what TFLite Micro keeps for each node, beside the tensors."""


class _Measured(NamedTuple):
    graph: Graph
    peak: int
    where: str
    """The value that is being computed at the peak."""


class _Choice(NamedTuple):
    """Stages for the nodes up to some point, with their estimates."""

    cost: float
    peak: int
    stages: tuple[Stage, ...]


def fit_budget(graph: Graph, budget: int | Literal["min"], measure: Measure) -> Graph:
    """The graph with the least recomputing that `measure` finds within `budget`.

    Some runtimes never reuse an input's memory, so a plan that allows for that is preferred,
    unless it has many more nodes.
    """
    tiler = Tiler(graph)
    search = _Search(tiler, measure, keep_inputs=False)
    if budget != LEAST and (found := search.within(budget)) is not None:
        if found is graph:
            return graph
        roomy = _Search(tiler, measure, keep_inputs=True).within(budget) or found
        records = (len(roomy.nodes) - len(found.nodes)) * NODE_BYTES
        return roomy if records <= budget // 8 else found
    least, peak, where = search.least()
    if budget == LEAST or peak <= budget:
        return least
    raise BudgetError(
        f"the model does not fit in {format_size(budget)}\n"
        f"  the smallest plan needs {format_size(peak)}; its peak is at {where!r}\n"
        f"  try --memory {format_size(peak).replace(' ', '')}",
        peak,
    )


class _Search:
    """Shortest paths through the nodes, each of which runs whole or in a stage."""

    def __init__(self, tiler: Tiler, measure: Measure, keep_inputs: bool) -> None:
        self._tiler, self._measure, self._keep_inputs = tiler, measure, keep_inputs
        self._live = measure(tiler.graph, keep_inputs)
        self._whole = [self._live.get(node.output.name, 0) for node in tiler.graph.nodes]
        self._options: dict[int, list[Option]] | None = None
        self._tried: dict[tuple[Stage, ...], _Measured] = {}
        self._tried[()] = _measured(tiler.graph, self._live)

    def within(self, budget: int) -> Graph | None:
        """Where the estimate proves too low, the search is held to a tighter limit."""
        if self._tried[()].peak <= budget:
            return self._tiler.graph
        limit: float = budget
        for _ in range(ATTEMPTS):
            if (found := self._cheapest(limit)) is None:
                break
            built = self._built(found.stages)
            if built.peak <= budget:
                return built.graph
            limit = max(found.peak * budget / built.peak, 0.8 * found.peak) - 1
        return None

    def least(self) -> _Measured:
        """It does not depend on what was tried before, so its peak is a budget that works."""
        lowest: list[float] = [0]
        for stop, whole in enumerate(self._whole, 1):
            peaks = (max(lowest[k.stage.start], k.peak) for k in self._ending_at(stop))
            lowest.append(min([max(lowest[-1], whole), *peaks]))
        plans = [self._tried[()]]
        for attempt in range(LEAST_ATTEMPTS):
            if found := self._cheapest(lowest[-1] * (1 + attempt / 20)):
                plans.append(self._built(found.stages))
        return min(plans, key=lambda plan: plan.peak)

    def _ending_at(self, stop: int) -> list[Option]:
        if self._options is None:
            self._options = defaultdict(list)
            for option in stage_options(self._tiler, self._live, self._keep_inputs):
                self._options[option.stage.stop].append(option)
        return self._options[stop]

    def _cheapest(self, limit: float) -> _Choice | None:
        best = [_Choice(0, 0, ())]
        for stop, whole in enumerate(self._whole, 1):
            cost, peak, stages = best[-1]
            choice = _Choice(cost if whole <= limit else inf, max(peak, whole), stages)
            for option in self._ending_at(stop):
                cost, peak, stages = best[option.stage.start]
                cost += option.cost
                if option.peak <= limit and cost < choice.cost:
                    choice = _Choice(cost, max(peak, option.peak), (*stages, option.stage))
            best.append(choice)
        return best[-1] if best[-1].cost < inf else None

    def _built(self, stages: tuple[Stage, ...]) -> _Measured:
        if stages not in self._tried:
            self._tried[stages] = self._tried[()]
            # A format may have no form for the pieces of a node.
            with suppress(UnsupportedError):
                graph = build_stages(self._tiler, stages)
                self._tried[stages] = _measured(graph, self._measure(graph, self._keep_inputs))
        return self._tried[stages]


def _measured(graph: Graph, live: Mapping[str, int]) -> _Measured:
    peak, where = max(((count, name) for name, count in live.items()), default=(0, ""))
    return _Measured(graph, peak, where)
