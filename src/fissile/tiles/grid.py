"""Divides a graph's outputs into tiles of about the size of the input's chunks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import getitem

import numpy as np

from fissile.ir.access import Interval, Region, between
from fissile.ir.graph import Graph, Node
from fissile.ir.types import Shape
from fissile.passes.tiler import Tiler
from fissile.tiles.axes import AxisPath, follow, with_operands


@dataclass(frozen=True)
class TileGrid:
    """The division of a graph's outputs into tiles."""

    tiler: Tiler
    sizes: Mapping[int, int]
    """A tile's size along each of the input's axes that are cut."""
    chunks: Mapping[str, Sequence[Sequence[Interval]]]
    """For each axis of each output, the intervals of its chunks."""
    cut_as: Mapping[str, Mapping[int, int]]
    """For each output, which of its axes each of those divides. No two divide the same one."""

    def tiles(self) -> Iterable[dict[str, tuple[Shape, Region]]]:
        """Each tile, as the position and region of its chunk in the outputs that reach so far."""
        tiles: dict[Shape, dict[str, tuple[Shape, Region]]] = {}
        for name, cut_as in self.cut_as.items():
            for at in np.ndindex(*map(len, self.chunks[name])):
                tile = tuple(at[cut_as[axis]] if axis in cut_as else 0 for axis in self.sizes)
                tiles.setdefault(tile, {})[name] = at, tuple(map(getitem, self.chunks[name], at))
        return tiles.values()

    def diagonal(self) -> list[dict[str, Region]]:
        """The regions of the middle tile, the first and the last."""
        return [
            {
                name: tuple(axis[(len(axis) - 1) * halves // 2] for axis in chunks)
                for name, chunks in self.chunks.items()
            }
            for halves in (1, 0, 2)
        ]


def make_grid(graph: Graph, chunk: Shape) -> TileGrid:
    """The grid for an input whose largest chunk has the shape `chunk`."""
    paths = _cut_paths(graph, chunk)
    chunks = {name: [between((0, n)) for n in y.shape] for name, y in graph.outputs.items()}
    cut_as: dict[str, dict[int, int]] = {name: {} for name in graph.outputs}
    sizes = {axis: _tile_size(graph, axis, path, chunk[axis]) for axis, path in paths.items()}
    for source, path in paths.items():
        size = sizes[source]
        for name, y in graph.outputs.items():
            along = [a for a in range(y.rank) if (y, a) in path.scales]
            if free := [a for a in along if a not in cut_as[name].values()]:
                axis = cut_as[name][source] = free[0]
                step = max(round(size * path.scales[y, axis]), 1)
                chunks[name][axis] = between([*range(0, y.shape[axis], step), y.shape[axis]])
    return TileGrid(tiler_for(graph, tuple(paths)), sizes, chunks, cut_as)


def tiler_for(graph: Graph, axes: Sequence[int]) -> Tiler:
    """The tiler for tiles that divide these axes of the input."""
    paths = (follow(graph, axis) for axis in axes)
    return Tiler(graph, {key for path in paths for key in with_operands(graph, path.scales)})


def image_obstacles(graph: Graph, chunk: Shape) -> dict[Node, int]:
    """The nodes that need all of an axis of the image which is in several chunks, with the axis."""
    shape = graph.inputs[0].shape
    paths = [follow(graph, axis) for axis in range(len(shape))]
    image = [axis for axis, path in enumerate(paths) if path.is_spatial]
    image = image or sorted(range(len(shape)), key=lambda axis: shape[axis])[-2:]
    return {node: a for a in image if chunk[a] < shape[a] for node in paths[a].obstacles}


def _cut_paths(graph: Graph, chunk: Shape) -> dict[int, AxisPath]:
    """The paths of the axes that tiles divide. One that a node needs all of is left whole."""
    shape = graph.inputs[0].shape
    paths = {axis: follow(graph, axis) for axis, n in enumerate(shape) if chunk[axis] < n}
    return {axis: path for axis, path in paths.items() if not path.obstacles}


def _tile_size(graph: Graph, axis: int, path: AxisPath, chunk: int) -> int:
    """A tile's size along one axis, in input elements.

    Aligned tiles can share a plan, and a tile that is smaller than its halo is mostly waste.
    """
    size = max(chunk, _halo(graph, axis, path))
    if path.alignment > 2 * size:  # a resize by an odd ratio never repeats
        return size
    return max(round(size / path.alignment), 1) * path.alignment


def _halo(graph: Graph, axis: int, path: AxisPath) -> int:
    """How far an output in the middle reads to either side."""
    middles = {
        name: tuple(
            Interval(extent // 2, extent // 2 + 1) if (x, a) in path.scales else Interval(0, extent)
            for a, extent in enumerate(x.shape)
        )
        for name, x in graph.outputs.items()
    }
    reads, _ = Tiler(graph, path.scales).trace_outputs(middles)
    return max((read[axis].size // 2 for x, read in reads if x is graph.inputs[0]), default=0)
