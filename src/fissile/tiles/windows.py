"""Lets one plan serve all the tiles of a pass, whatever their size and position.

A window is a part of the image that holds a tile and its halo. The pass runs on it as on a smaller
image, with all its padding, and the tile is cropped from the result. A window's ends lie whole
alignments from the image's, so strides and SAME padding fall as they do on the whole image.

Ops that depend on where a pixel lies, such as a resize with aligned corners, break this. So a
window is used only if the tile has the same graph when cut from it as when cut from the image.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from fissile.arithmetic import ceil_div
from fissile.errors import ModelError
from fissile.ir.access import Interval, Region, with_interval
from fissile.ir.fragment import structure
from fissile.ir.graph import Graph, Value
from fissile.ir.op import Op
from fissile.ir.size import Scope
from fissile.ir.types import Array, Shape
from fissile.ops.resize import Sampling
from fissile.passes.tiler import Tiler
from fissile.tiles.axes import follow, with_operands
from fissile.tiles.extents import with_extents
from fissile.tiles.grid import tiler_for

Regions: TypeAlias = Mapping[str, Region]

_EXTRA_WORK = 0.25
"""The share by which a window may exceed its tile's work, however many tiles there are."""
_PLANNING_WORK = 2 * 10**9
"""For each node, the multiply-adds that take as long as planning all the kinds of tile."""
_ELEMENT_WORK = 16
"""The multiply-adds that take as long as writing one element."""
_KEPT_WINDOWS = 64


@dataclass(frozen=True)
class _Axis:
    """An axis of the image that is cut. Lengths along it count steps of one alignment."""

    axis: int
    steps: Mapping[tuple[Value, int], int]
    """Each tensor axis that runs along it, with its elements in one step."""
    tile: int
    """The steps in a whole tile."""

    def margins(self, held: Sequence[tuple[Value, Region]]) -> tuple[int, int]:
        """The steps that can be left out before and after these regions."""
        spare = [
            (region[a].start // step, (x.shape[a] - region[a].stop) // step)
            for x, region in held
            for a in range(x.rank)
            if (step := self.steps.get((x, a)))
        ]
        return min((n for n, _ in spare), default=0), min((n for _, n in spare), default=0)


class Window(NamedTuple):
    """A pass at the size of one window, and where a tile lies in it."""

    graph: Graph
    wanted: Regions
    reads: Sequence[tuple[Value, Region]]

    def feeds(self, parts: Sequence[Array]) -> list[Array]:
        """The graph's inputs, from what the tile reads. No wanted output depends on the rest."""
        given = {x: (at, part) for (x, at), part in zip(self.reads, parts, strict=True)}
        return [
            _extended(*given[x], x.shape) if x in given else np.zeros(x.shape, x.dtype)
            for x in self.graph.inputs
        ]


class Windows:
    """The windows of one pass. The usual one can hold each tile of `TileGrid.diagonal`."""

    def __init__(self, tiler: Tiler, sizes: Mapping[int, int], diagonal: Sequence[Regions]) -> None:
        self._tiler, self._sizes, graph = tiler, sizes, tiler.graph
        extents = graph.inputs[0].shape
        self._tiles = prod(ceil_div(extents[axis], size) for axis, size in sizes.items())
        self._work = _work(graph) // self._tiles
        self._axes = [_axis(graph, a, size) for a, size in sizes.items() if size < extents[a]]
        spares = zip(*(map(sum, self._margins(tile)) for tile in diagonal), strict=True)
        self._usual = tuple(map(_usually_left_out, self._axes, spares))
        """For each axis, the steps that the usual window leaves out of the image."""
        self._most = tuple(map(_most_left_out, self._axes, self._usual))
        self._shrunk = lru_cache(_KEPT_WINDOWS)(self._shrink)
        self._placed = lru_cache(_KEPT_WINDOWS)(_place)

    def candidates(self, wanted: Regions, tile: Graph) -> Iterator[Window]:
        """The tile's least window and then one of the usual size, if they are exact and cheap."""
        margins, key = self._margins(wanted), tile_key(tile)
        spare = [sum(pair) for pair in margins]
        if any(n < u - a.tile for n, u, a in zip(spare, self._usual, self._axes, strict=True)):
            return
        work, planning = _work(tile), _PLANNING_WORK * len(tile.nodes) / self._tiles
        most_work = work + max(_EXTRA_WORK * max(work, self._work), planning)
        for left_out in dict.fromkeys(tuple(map(min, spare, n)) for n in (self._most, self._usual)):
            if (tiler := self._shrunk(left_out)) is None or _work(tiler.graph) > most_work:
                continue
            starts = [min(before, n) for (before, _), n in zip(margins, left_out, strict=True)]
            moved = {name: self._moved(name, region, starts) for name, region in wanted.items()}
            window, window_key = self._placed(tiler, tuple(moved.items()))
            if window_key == key and len(dict(window.reads)) == len(window.reads):
                yield window

    def usual_graph(self) -> Graph:
        """The pass at the usual window's size."""
        return with_extents(self._tiler.graph, self._extents(self._usual))

    def symbolic_graph(self) -> Graph:
        """The pass for windows of all sizes."""
        graph, scope = self._tiler.graph, Scope()
        image = graph.inputs[0]
        shape, left_out = list(image.shape), []
        for along, usual, most in zip(self._axes, self._usual, self._most, strict=True):
            whole, step = image.shape[along.axis], along.steps[image, along.axis]
            shape[along.axis] = size = whole - usual * step
            if size > 1:
                symbol = scope.symbol(f"extent{along.axis}", size, low=whole - most * step)
                symbol.high = size + along.tile * step
                scope.tune_for({symbol: size})
                shape[along.axis] = symbol.size
            left_out.append(whole // step - shape[along.axis] // step)
        return with_extents(graph, self._extents(left_out), fed=tuple(shape))

    def _margins(self, wanted: Regions) -> list[tuple[int, int]]:
        reads, restrictions = self._tiler.trace_outputs(wanted)
        held = [*reads, *((each.node.output, each.region) for each in restrictions)]
        return [along.margins(held) for along in self._axes]

    def _extents(self, left_out: Sequence[int]) -> dict[tuple[Value, int], int]:
        return {
            (x, a): x.shape[a] - steps * step
            for along, steps in zip(self._axes, left_out, strict=True)
            for (x, a), step in along.steps.items()
        }

    def _shrink(self, left_out: tuple[int, ...]) -> Tiler | None:
        """The pass with these steps left out, or None if a constant or an op fixes its size."""
        extents = self._extents(left_out)
        if any(extent < 1 for extent in extents.values()):
            return None
        try:
            return tiler_for(with_extents(self._tiler.graph, extents), tuple(self._sizes))
        except ModelError:
            return None

    def _moved(self, name: str, region: Region, starts: Sequence[int]) -> Region:
        """A region of an output, in a window that starts so many steps into the image."""
        y = self._tiler.graph.outputs[name]
        for along, steps in zip(self._axes, starts, strict=True):
            for a, (start, stop) in enumerate(region):
                shift = steps * along.steps.get((y, a), 0)
                region = with_interval(region, a, Interval(start - shift, stop - shift))
        return region


def _place(tiler: Tiler, regions: Sequence[tuple[str, Region]]) -> tuple[Window, Hashable]:
    """The window in which these regions are wanted, and the key of the tile that they make."""
    wanted = dict(regions)
    reads, _ = tiler.trace_outputs(wanted)
    return Window(tiler.graph, wanted, reads), tile_key(tiler.extract(wanted))


def tile_key(tile: Graph) -> Hashable:
    """Equal for tiles that compute the same function of the same tensors."""
    return structure(tile, _op_key), tuple(x.name for x in tile.inputs), tuple(tile.outputs)


def _op_key(part: object) -> Hashable:
    """An op's cache key, in which a sampling is known by its taps and not by its position."""
    if isinstance(part, Sampling):
        bare = replace(part, source=0, target=0, part=None)
        return bare, *(taps.tobytes() for taps in part.taps)
    if isinstance(part, tuple):
        return tuple(map(_op_key, part))
    if isinstance(part, Op):
        return type(part), *(_op_key(getattr(part, f.name)) for f in fields(part))
    return part


def _axis(graph: Graph, axis: int, size: int) -> _Axis:
    path = follow(graph, axis)
    scales = with_operands(graph, path.scales)
    steps = {key: int(scale * path.alignment) for key, scale in scales.items()}
    return _Axis(axis, steps, size // path.alignment)


def _usually_left_out(along: _Axis, spares: Sequence[int]) -> int:
    """A tile that needs far more than the middle one, such as both edges, is passed over."""
    return min(spare for spare in spares if spare >= spares[0] - along.tile)


def _most_left_out(along: _Axis, usual: int) -> int:
    """The steps that the least window leaves out. An extent of 1 would need a plan of its own."""
    limits = [(x.shape[a] - 2) // step for (x, a), step in along.steps.items() if step]
    return max(min([usual + along.tile - 1, *limits]), usual)


def _work(graph: Graph) -> int:
    return graph.macs + _ELEMENT_WORK * sum(node.output.type.size for node in graph.nodes)


def _extended(region: Region, part: Array, shape: Shape) -> Array:
    """An array of `shape` that has `part` at `region`, and repeats its edges around that."""
    pads = [(at.start, extent - at.stop) for at, extent in zip(region, shape, strict=True)]
    return np.pad(part, pads, "edge") if any(map(any, pads)) else part
