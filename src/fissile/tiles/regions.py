"""The graph that computes some regions of another graph's outputs, and what it reads."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from fissile.ir.access import Interval, Region, grains, needed, whole
from fissile.ir.constant import Constant
from fissile.ir.draft import Draft
from fissile.ir.graph import Graph, Node, Value
from fissile.ops.move import Border, Pad
from fissile.ops.views import Slice
from fissile.ops.visitor import Rewriter, visit

Demand: TypeAlias = dict[Value, list[Region]]
"""The parts of each tensor that are needed. Parts of one tensor never touch."""


@dataclass(frozen=True)
class Cropper:
    graph: Graph
    cut: Collection[tuple[Value, int]]
    """The tensor axes that tiles divide. All others are computed whole, so weights stay whole."""

    @property
    def input(self) -> Value:
        return self.graph.inputs[0]

    @cached_property
    def _grains(self) -> dict[Node, tuple[int, ...]]:
        return {node: grains(node.access, node.output.shape) for node in self.graph.nodes}

    def reads(self, wanted: Mapping[str, Region]) -> list[Region]:
        """What these regions of the outputs need of the input: the inputs of `crop`, in order."""
        return self._demand(wanted).get(self.input, [])

    def crop(self, wanted: Mapping[str, Region]) -> Graph:
        demand, draft = self._demand(wanted), Draft()
        parts: dict[Value, list[tuple[Region, Value]]] = {self.input: []}
        for i, region in enumerate(demand.get(self.input, ())):
            part = draft.add_input(f"{self.input.name}/{i}", _sliced(region).infer(self.input.type))
            parts[self.input].append((region, part))

        def fetch(x: Value, region: Region) -> Value:
            if _is_empty(region):
                nothing = _sliced(region).infer(x.type)
                return draft.add_constant(Constant.of(np.empty(nothing.shape, x.dtype)), nothing)
            if x.constant is not None:
                have, part = whole(x.shape), draft.add_constant(x.constant, x.type, x.name)
            else:
                have, part = next(p for p in parts[x] if _hull(p[0], region) == p[0])
            return part if have == region else draft.apply(_sliced(region, have), part)

        for node in self.graph.nodes:
            for region in demand.get(node.output, ()):
                with draft.named(*node.names, device=node.device):
                    inputs = [fetch(x, read) for x, read in _operands(node, region)]
                    op = node.op.restrict(region, node.types)
                    part = draft.apply(op, *inputs, name=node.output.name)
                parts.setdefault(node.output, []).append((region, part))
        outputs = self.graph.outputs
        return draft.finish({name: fetch(outputs[name], at) for name, at in wanted.items()})

    def _demand(self, wanted: Mapping[str, Region]) -> Demand:
        demand: Demand = {}
        for name, region in wanted.items():
            demand.setdefault(self.graph.outputs[name], []).append(region)
        for node in reversed(self.graph.nodes):
            if node.output in demand:
                steps = self._grains[node]
                demand[node.output] = self._settled(node.output, demand[node.output], steps)
                for region in demand[node.output]:
                    for x, read in _operands(node, region):
                        if x.constant is None and not _is_empty(read):
                            demand.setdefault(x, []).append(read)
        if self.input in demand:
            steps = (1,) * self.input.rank
            demand[self.input] = self._settled(self.input, demand[self.input], steps)
        return demand

    def _settled(self, x: Value, regions: Iterable[Region], steps: tuple[int, ...]) -> list[Region]:
        """Widens the regions to what can be computed, and joins those that touch."""
        settled: list[Region] = []
        for asked in regions:
            region = tuple(
                Interval(start // step * step, min(-(-stop // step) * step, extent))
                if (x, axis) in self.cut
                else Interval(0, extent)
                for axis, ((start, stop), step, extent) in enumerate(
                    zip(asked, steps, x.shape, strict=True)
                )
            )
            while touched := [other for other in settled if _touch(other, region)]:
                settled.remove(touched[0])
                region = _hull(touched[0], region)
            settled.append(region)
        return settled


def _operands(node: Node, region: Region) -> Iterator[tuple[Value, Region]]:
    for x, maps in zip(node.inputs, node.access, strict=True):
        yield x, needed(maps, x.shape, region)


def _is_empty(region: Region) -> bool:
    return not all(interval.size for interval in region)


def _touch(first: Region, second: Region) -> bool:
    return all(a.start <= b.stop and b.start <= a.stop for a, b in zip(first, second, strict=True))


def _hull(first: Region, second: Region) -> Region:
    pairs = zip(first, second, strict=True)
    return tuple(Interval(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)


def _sliced(region: Region, within: Region | None = None) -> Slice:
    return Slice.of(region if within is None else relative(region, within))


def relative(region: Region, within: Region) -> Region:
    """`region` in the coordinates of an array that holds `within`."""
    pairs = zip(region, within, strict=True)
    return tuple(Interval(a.start - b.start, a.stop - b.start) for a, b in pairs)


def unwrap(graph: Graph) -> Graph:
    """Spells wrapped padding as slices and a join.

    One interval that holds both edges is the whole axis. Apart, each edge is a thin strip.
    """

    def rule(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Pad) or node.op.border is not Border.WRAP:
            return None
        if not node.output.type.size:
            return None
        x = b[node.inputs[0]]
        for axis, (before, after) in enumerate(node.op.pads):
            extent = x.shape[axis]
            laps = range(-before // extent * extent, extent + after, extent)
            runs = [Interval(-before - lap, extent + after - lap).clip(extent) for lap in laps]
            x = b.concat([b.slice(x, axis, *run) for run in runs], axis)
        return x

    return visit(graph, rule)
