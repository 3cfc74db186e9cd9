"""Chooses the tiled spans that fit a budget by estimate, and checks the choice by measuring it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, TypeAlias

from fissile.budget_search import budget_error, lowest_peak, quickest_path
from fissile.errors import UnsupportedError
from fissile.ir.graph import Graph
from fissile.passes.budget.estimates import Tilings, list_tilings
from fissile.passes.budget.spans import SpanTiler, TiledSpan
from fissile.sizes import LEAST

LiveBytes: TypeAlias = Callable[[Graph, bool], Mapping[str, int]]
"""Gives the bytes alive while a runtime computes each value that it stores, by the value's name.

The flag says whether the graph's inputs stay alive to the end.
"""

ATTEMPTS = 6
LEAST_ATTEMPTS = 3
NODE_BYTES = 200
"""About what TFLite Micro keeps for each node, beside the tensors."""


class _Measured(NamedTuple):
    graph: Graph
    peak: int
    peak_at: str
    """The name of the value that is being computed at the peak."""


def fit_budget(graph: Graph, budget: int | Literal["min"], measure: LiveBytes) -> Graph:
    """The graph with the least recomputing that `measure` finds within `budget`.

    Some runtimes never reuse an input's memory, so a graph that allows for that is preferred,
    unless it has many more nodes.
    """
    tiler = SpanTiler(graph)
    search = SpanSearch(tiler, measure)
    if budget != LEAST and (found := search.within(budget)) is not None:
        if found is graph:
            return graph
        with_inputs = SpanSearch(tiler, measure, keep_inputs=True).within(budget) or found
        records = (len(with_inputs.nodes) - len(found.nodes)) * NODE_BYTES
        return with_inputs if records <= budget // 8 else found
    least, peak, peak_at = search.least()
    if budget != LEAST and peak > budget:
        raise budget_error(budget, peak, repr(peak_at))
    return least


class SpanSearch:
    """Builds and measures the paths that `quickest_path` proposes."""

    def __init__(self, tiler: SpanTiler, measure: LiveBytes, keep_inputs: bool = False) -> None:
        self._tiler, self._measure, self._keep_inputs = tiler, measure, keep_inputs
        self._live = measure(tiler.graph, keep_inputs)
        self._uncut = _measured(tiler.graph, self._live)
        self._built: dict[tuple[TiledSpan, ...], _Measured] = {(): self._uncut}

    def within(self, budget: int) -> Graph | None:
        """A graph that fits, if one is found. An estimate that proves low tightens the limit."""
        if self._uncut.peak <= budget:
            return self._uncut.graph
        endings = list_tilings(self._tiler, self._live, self._keep_inputs, budget)
        limit: float = budget
        for _ in range(ATTEMPTS):
            if (path := quickest_path(endings, limit)) is None:
                break
            built = self._build(path)
            if built.peak <= budget:
                return built.graph
            estimate = max(tilings.live_bytes[option] for tilings, option in path)
            limit = estimate * max(budget / built.peak, 0.8) - 1
        return None

    def least(self) -> _Measured:
        """The smallest graph found. Earlier searches do not affect it, so its peak always fits."""
        endings = list_tilings(self._tiler, self._live, self._keep_inputs)
        lowest = lowest_peak(endings)
        limits = (lowest * (1 + attempt / 20) for attempt in range(LEAST_ATTEMPTS))
        built = [self._build(quickest_path(endings, limit) or ()) for limit in limits]
        return min([self._uncut, *built], key=lambda measured: measured.peak)

    def _build(self, path: Sequence[tuple[Tilings, int]]) -> _Measured:
        spans = tuple(span for tilings, option in path if (span := tilings.spans[option]))
        if spans not in self._built:
            self._built[spans] = self._uncut
            # A format may have no form for the pieces of a node.
            with suppress(UnsupportedError):
                graph = self._tiler.build(spans)
                self._built[spans] = _measured(graph, self._measure(graph, self._keep_inputs))
        return self._built[spans]


def _measured(graph: Graph, live: Mapping[str, int]) -> _Measured:
    peak, peak_at = max(((count, name) for name, count in live.items()), default=(0, ""))
    return _Measured(graph, peak, peak_at)
