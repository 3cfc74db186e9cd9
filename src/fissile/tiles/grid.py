"""Divides a graph's outputs into tiles of about the size of the input's chunks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from fissile.errors import UnsupportedError
from fissile.ir.access import Interval, Region
from fissile.ir.graph import Graph, Value
from fissile.ir.types import Shape
from fissile.tiles.axes import Course, follow
from fissile.tiles.regions import Cropper


class Division(NamedTuple):
    """How the tiles along one input axis divide one output."""

    axis: int
    step: int


class Block(NamedTuple):
    """One output's share of a tile."""

    position: tuple[int, ...]
    region: Region


@dataclass(frozen=True)
class Grid:
    graph: Graph
    axes: tuple[int, ...]
    """The input's axes that are cut."""
    divisions: Mapping[str, Mapping[int, Division]]
    """By output, then by input axis. No two divide the same axis of an output."""
    cropper: Cropper

    def chunks(self, name: str) -> tuple[Shape, ...]:
        steps = dict(self.divisions[name].values())
        return tuple(
            tuple(min(step, extent - start) for start in range(0, extent, step))
            for axis, extent in enumerate(self.graph.outputs[name].shape)
            for step in [steps.get(axis, extent)]
        )

    def tiles(self) -> Iterator[dict[str, Block]]:
        """Each has a block of every output that reaches that far."""
        counts = {name: self._counts(name) for name in self.divisions}
        for tile in product(*(range(max(along)) for along in zip(*counts.values(), strict=True))):
            inside = [n for n in counts if all(i < c for i, c in zip(tile, counts[n], strict=True))]
            if inside:
                yield {name: self._block(name, tile) for name in inside}

    def _counts(self, name: str) -> list[int]:
        chunks, divisions = self.chunks(name), self.divisions[name]
        return [len(chunks[divisions[a].axis]) if a in divisions else 1 for a in self.axes]

    def _block(self, name: str, tile: Sequence[int]) -> Block:
        shape = self.graph.outputs[name].shape
        position, region = [0] * len(shape), [Interval(0, extent) for extent in shape]
        for source, (axis, step) in self.divisions[name].items():
            at = position[axis] = tile[self.axes.index(source)]
            region[axis] = Interval(at * step, (at + 1) * step).clip(shape[axis])
        return Block(tuple(position), tuple(region))


def make_grid(graph: Graph, chunk: Shape) -> Grid:
    """`chunk` is the shape of the input's largest chunk."""
    courses = _cut_courses(graph, chunk)
    divisions: dict[str, dict[int, Division]] = {name: {} for name in graph.outputs}
    for source, course in courses.items():
        size = _tile_size(graph, source, course, chunk[source])
        for name, output in graph.outputs.items():
            taken = {division.axis for division in divisions[name].values()}
            free = [axis for axis in _axes_along(output, course) if axis not in taken]
            if free:
                step = max(round(size * course.scales[output, free[0]]), 1)
                divisions[name][source] = Division(free[0], step)
    return Grid(graph, tuple(courses), divisions, cropper_for(graph, tuple(courses)))


def cropper_for(graph: Graph, axes: Sequence[int]) -> Cropper:
    """For tiles that divide these axes of the input."""
    return Cropper(graph, {key for axis in axes for key in follow(graph, axis).scales})


def _cut_courses(graph: Graph, chunk: Shape) -> dict[int, Course]:
    """Chunks of the channels are joined. Joining the image's would undo the point of tiles."""
    shape = graph.inputs[0].shape
    courses = [follow(graph, axis) for axis in range(len(shape))]
    image = [axis for axis, course in enumerate(courses) if course.is_spatial]
    image = image or sorted(range(len(shape)), key=lambda axis: shape[axis])[-2:]
    chunked = [axis for axis, extent in enumerate(shape) if chunk[axis] < extent]
    for axis in chunked:
        if axis in image and (node := courses[axis].obstacle):
            raise UnsupportedError(
                f"node {node.name!r} ({node.op.name}) needs the whole image along axis {axis} of "
                f"the input, so the model cannot run in tiles\n"
                f"  keep that axis in one chunk, or run the model whole with a memory budget"
            )
    return {axis: courses[axis] for axis in chunked if courses[axis].obstacle is None}


def _axes_along(output: Value, course: Course) -> list[int]:
    return [axis for axis in range(output.rank) if (output, axis) in course.scales]


def _tile_size(graph: Graph, axis: int, course: Course, chunk: int) -> int:
    """In input elements. Aligned tiles share one plan, and one below its halo is mostly waste."""
    size = max(chunk, _halo(graph, axis, course))
    if course.alignment > 2 * size:  # a resize by an odd ratio never repeats
        return size
    return max(round(size / course.alignment), 1) * course.alignment


def _halo(graph: Graph, axis: int, course: Course) -> int:
    """How far an output in the middle reads to either side."""
    middles = {
        name: tuple(
            Interval(extent // 2, extent // 2 + 1)
            if (x, a) in course.scales
            else Interval(0, extent)
            for a, extent in enumerate(x.shape)
        )
        for name, x in graph.outputs.items()
    }
    reads = Cropper(graph, course.scales).reads(middles)
    return max((read[axis].size // 2 for read in reads), default=0)
