"""Follows each axis of a graph's input along the access maps, to learn how it can be cut."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from math import lcm

from fissile.ir.access import AxisMap, Follows, Sampled, Transposed, Window
from fissile.ir.graph import Graph, Node, Value
from fissile.passes.axes import InputAxis, followed, input_axes

_LOCAL_WINDOW = 5
"""A window up to this size is no statistic, even where a small image makes it cover everything."""


@dataclass(frozen=True)
class AxisPath:
    """The way that one axis of the graph's input takes through the graph."""

    scales: dict[tuple[Value, int], Fraction]
    """Each tensor axis that runs along it, and how far that moves for one step of the input."""
    alignment: int
    """Moving a tile by this many input elements moves every tensor by whole grains."""
    is_spatial: bool
    """Whether some node reads neighbours along it."""
    obstacles: list[Node]
    """The nodes that need all of it at once."""


def follow(graph: Graph, axis: int) -> AxisPath:
    scales = {(graph.inputs[0], axis): Fraction(1)}
    alignment, is_spatial, obstacles = 1, False, []
    for node, along in _reached_axes(graph, scales):
        rule = along.rule
        is_spatial = is_spatial or _reads_neighbours(rule)
        if along.extent > 1 and _reads_all(node, along):
            obstacles.append(node)
        elif isinstance(rule, Follows):
            scale = scales[along.value, along.axis] / _slope(node, along)
            # A tensor that is broadcast says nothing of the scale, if another input does.
            if along.extent > 1 or (node.output, rule.axis) not in scales:
                scales[node.output, rule.axis] = scale
            alignment = lcm(alignment, (scale / rule.grain).denominator)
    return AxisPath(scales, alignment, is_spatial, obstacles)


def with_operands(
    graph: Graph, scales: Mapping[tuple[Value, int], Fraction]
) -> dict[tuple[Value, int], Fraction]:
    """Adds the axes that run along these in tensors which come from earlier passes alone."""
    found, from_image = dict(scales), {graph.inputs[0]}
    for node in graph.nodes:
        if not from_image.isdisjoint(node.inputs):
            from_image.add(node.output)
    for node in reversed(graph.nodes):
        for along in input_axes(node):
            axis = followed(along.rule)
            if along.value not in from_image and axis is not None and (node.output, axis) in found:
                found[along.value, along.axis] = found[node.output, axis] * _slope(node, along)
    return found


def _reached_axes(
    graph: Graph, reached: dict[tuple[Value, int], Fraction]
) -> Iterator[tuple[Node, InputAxis]]:
    """The input axes, node by node, that are in `reached`. The caller adds to it on the way."""
    for node in graph.nodes:
        yield from ((node, along) for along in input_axes(node) if along[:2] in reached)


def _reads_neighbours(rule: AxisMap) -> bool:
    return isinstance(rule, Sampled | Transposed) or (isinstance(rule, Window) and rule.size > 1)


def _reads_all(node: Node, along: InputAxis) -> bool:
    rule = along.rule
    if not isinstance(rule, Follows):
        return True
    # Exporters write a global pool as a window of the image's size.
    covers = isinstance(rule, Window) and rule.size >= along.extent > _LOCAL_WINDOW
    return covers and node.output.shape[rule.axis] == 1


def _slope(node: Node, along: InputAxis) -> Fraction:
    """The number of input elements for each output element."""
    assert isinstance(along.rule, Follows)
    bounds = along.rule.bounds(along.extent)
    overall = Fraction(along.extent, node.output.shape[along.rule.axis])
    return Fraction(bounds.scale, bounds.divisor) or overall
