"""Keeps a plan within its devices' memory: the budget, and each device's own limits.

A device runs each node whole, so the planner cannot stream there. Where the nodes do not fit, the
graph is cut into tiled spans instead, and the caller's tensors stay on the host. With spilling, so
do the large tensors that pass between spans, such as those that wait for a statistic. Without it,
those are computed again from checkpoints, and each sweep is a tiled span.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from math import inf

from fissile.budget_search import budget_error
from fissile.errors import BudgetError, UnsupportedError
from fissile.ir.graph import Graph, Value
from fissile.ir.size import typical
from fissile.passes.axes import trace_axis
from fissile.passes.budget import SpanSearch, SpanTiler, staged_tensors
from fissile.plan.program import Program
from fissile.plan.timeline.sweeps import SweepMaker, Sweeps
from fissile.sizes import LEAST, Budget, format_size
from fissile.targets.offer import Axes
from fissile.targets.registry import DeviceMemory
from fissile.targets.work import PREFETCHED

_SPILLED_SHARE = 16
"""With spilling, a whole tensor stays on the device if the budget holds this many of it."""
_MOST_ALIVE = 8
"""Few networks need more than this many of their largest tensor at once."""


def may_outgrow(graph: Graph, memories: Mapping[str, DeviceMemory]) -> bool:
    """Whether the graph may have to be tiled for a device's own limits, with no budget."""
    sizes = (typical(node.output.type.nbytes) for node in graph.nodes)
    limits = [x.largest_buffer for x in memories.values()]
    return bool(limits) and _MOST_ALIVE * max(sizes, default=0) > min(limits)


def plan_on_devices(
    graph: Graph,
    budget: Budget,
    memories: Mapping[str, DeviceMemory],
    plan: Callable[[Graph, Budget, frozenset[str]], Program],
    spills: bool,
) -> Program:
    """A program whose arena is within the budget, and so are each device's twins.

    `memories` has the limits of each device that has some, by its name. `plan` also takes the names
    of the tensors to spill, of which there are some only if the user `spills`.
    """

    @cache
    def usage(graph: Graph, budget: Budget, spilled: frozenset[str] = frozenset()) -> _Usage:
        return _Usage(plan(graph, budget, spilled), memories)

    with suppress(BudgetError):
        if (whole := usage(graph, budget)).fits(budget):
            return whole.program
    limit = min(x.largest_buffer for x in memories.values())
    limit = min(limit, budget) if isinstance(budget, int) else limit
    plain = _Tiling(graph, usage)
    spilling = [_Tiling(graph, usage, spilled_above=limit // _SPILLED_SHARE)] if spills else []
    sweeps = [] if spills else _sweeps(graph)
    sweeping = {x.checkpoint_bytes: _Tiling(x.graph, usage, x.ends) for x in sweeps}
    if budget != LEAST:
        for tiling in (plain, *spilling, *(x for size, x in sweeping.items() if size < limit)):
            if (found := tiling.within(limit)) is not None and found.fits(budget):
                return found.program
    smallest = [plain.least(), *(x.least() for x in list(sweeping.values())[-1:])]
    # What is spilled depends on the budget, so a refusal cannot name such a plan's size.
    smallest += [found for x in spilling if (found := x.least()).fits(budget)]
    smallest += [] if budget is None else [usage(graph, LEAST)]
    best = min(smallest, key=lambda x: (bool(x.excess), x.peak))
    if best.excess:
        raise UnsupportedError(best.excess)
    if isinstance(budget, int) and best.peak > budget:
        live = best.live_bytes()
        error = budget_error(budget, best.peak, repr(max(live, key=live.__getitem__)))
        advice = (
            "" if spills else "\n  or --spill FOLDER, which keeps whole tensors in scratch files"
        )
        raise BudgetError(f"{error}{advice}", error.minimum)
    return best.program


def _sweeps(graph: Graph) -> list[Sweeps]:
    """The ways to recompute what waits for a statistic, with ever fewer checkpoints."""
    axes = {x: Axes(rows=axis) for x, axis in trace_axis(graph, "h").items()}
    choices = SweepMaker(graph, axes, in_tiles=True).choices()
    return [x for x in choices if len(x.graph.nodes) > len(graph.nodes)]


@dataclass
class _Tiling:
    """The plans of one graph in tiled spans. `ends` are those of its sweeps, if it has such."""

    graph: Graph
    usage: Callable[[Graph, Budget, frozenset[str]], _Usage]
    ends: frozenset[Value] = frozenset()
    spilled_above: float = inf

    def within(self, limit: int) -> _Usage | None:
        found = self._search.within(limit)
        return None if found is None else self._usage(found)

    def least(self) -> _Usage:
        return self._usage(self._search.least().graph)

    @cached_property
    def _staged(self) -> frozenset[Value]:
        return staged_tensors(self.graph, self.spilled_above)

    @cached_property
    def _search(self) -> SpanSearch:
        tiler = SpanTiler(self.graph, self._staged, self.ends)
        return SpanSearch(tiler, lambda graph, _: self._usage(graph).live_bytes())

    def _usage(self, graph: Graph) -> _Usage:
        spilled = frozenset(x.name for x in self._staged if x.type.nbytes > self.spilled_above)
        return self.usage(graph, None, spilled)


class _Usage:
    """The buffers that a program needs on its devices."""

    def __init__(self, program: Program, memories: Mapping[str, DeviceMemory]) -> None:
        self.program, self._memories = program, memories
        self._buffers: dict[str, dict[int, int]] = {name: {} for name in memories}
        """For each device, the size of its buffer for each of a run's memories."""
        callers = [x.nbytes for x in (*program.inputs.values(), *program.outputs.values())]
        for dependency in program.dependencies:
            if (work := dependency.work) is not None and dependency.queue in memories:
                used = {x.memory for call in work.calls for x in call.variables} - work.staged
                sizes = [work.arena_bytes or 0, *callers, program.spill_bytes]
                self._buffers[dependency.queue] |= {memory: sizes[memory] for memory in used}
                if memories[dependency.queue].own_bytes is not None:
                    self._buffers[dependency.queue][PREFETCHED] = work.prefetch_bytes

    def _charged(self, device: str) -> dict[int, int]:
        """The buffers that take memory of the device's own, or that it cannot make at all."""
        limits, buffers = self._memories[device], self._buffers[device]
        if limits.own_bytes is not None:
            return buffers
        return {memory: size for memory, size in buffers.items() if size > limits.largest_buffer}

    @property
    def peak(self) -> int:
        """The most bytes on the host or on any one device."""
        on_devices = (sum(self._charged(name).values()) for name in self._memories)
        return max(self.program.arena_bytes, *on_devices)

    @property
    def excess(self) -> str:
        """The refusal of a program that passes a device's own limits, and otherwise nothing."""
        for name, limits in self._memories.items():
            sizes = self._buffers[name].values()
            for what, needed, most in (
                ("a buffer of", max(sizes, default=0), limits.largest_buffer),
                ("buffers of", sum(sizes), limits.own_bytes),
            ):
                if most is not None and needed > most:
                    return (
                        f"the model needs {what} {format_size(needed)} on {name!r}, "
                        f"which allows {format_size(most)}\n  try a smaller input, or the CPU"
                    )
        return ""

    def fits(self, budget: Budget) -> bool:
        """Whether no other plan needs to be tried. One may always be smaller."""
        return not self.excess and (budget is None or (budget != LEAST and self.peak <= budget))

    def live_bytes(self) -> dict[str, int]:
        """By each result's name, the bytes that its kernel needs. The most is `peak`."""
        program = self.program
        live = {value.name: 0 for value in program.results}
        for (target, groups), dependency in zip(
            program.segments(), program.dependencies, strict=True
        ):
            charged = self._charged(target) if target in self._memories else {}
            twins = {
                call.node: sum(charged.get(x.memory, 0) for x in call.variables if x.memory)
                for call in (dependency.work.calls if dependency.work else ())
            }
            for group in groups:
                for node in (stage.node for stage in group.stages if stage.offer):
                    needed = min(group.live_bytes + twins.get(node, 0), self.peak)
                    live[node.output.name] = max(live.get(node.output.name, 0), needed)
        return live | {max(live, key=live.__getitem__): self.peak}
