"""Follows each axis of a graph's input along the access maps, to learn how it can be cut."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from math import lcm

from fissile.ir.access import AxisMap, Follows, Sampled, Transposed, Window
from fissile.ir.graph import Graph, Node, Value
from fissile.passes.split.axes import Link, links

_LOCAL_WINDOW = 5
"""A window up to this size is no statistic, even where a small image makes it cover everything."""


@dataclass(frozen=True)
class Course:
    """Where one axis of the input goes."""

    scales: dict[tuple[Value, int], Fraction]
    """Each tensor axis that runs along it, and how far that moves for one step of the input."""
    alignment: int
    """Moving a tile by this many input elements moves every tensor by whole grains."""
    is_spatial: bool
    """Whether some node reads neighbours along it."""
    obstacle: Node | None
    """The first node that needs all of it at once."""


def follow(graph: Graph, axis: int) -> Course:
    scales = {(graph.inputs[0], axis): Fraction(1)}
    alignment, is_spatial, obstacle = 1, False, None
    for node, link in _readings(graph, scales):
        rule = link.rule
        is_spatial = is_spatial or _reads_neighbours(rule)
        if link.extent > 1 and _reads_all(node, link):
            obstacle = obstacle or node
        elif isinstance(rule, Follows):
            scale = scales[link.value, link.axis] / _slope(node, link)
            # A tensor that is broadcast says nothing of the scale, if another input does.
            if link.extent > 1 or (node.output, rule.axis) not in scales:
                scales[node.output, rule.axis] = scale
            alignment = lcm(alignment, (scale / rule.grain).denominator)
    return Course(scales, alignment, is_spatial, obstacle)


def _readings(
    graph: Graph, reached: dict[tuple[Value, int], Fraction]
) -> Iterator[tuple[Node, Link]]:
    """`reached` grows as the caller goes."""
    for node in graph.nodes:
        yield from ((node, link) for link in links(node) if link[:2] in reached)


def _reads_neighbours(rule: AxisMap) -> bool:
    return isinstance(rule, Sampled | Transposed) or (isinstance(rule, Window) and rule.size > 1)


def _reads_all(node: Node, link: Link) -> bool:
    rule = link.rule
    if not isinstance(rule, Follows):
        return True
    # Exporters spell a global pool as a window of the image's size.
    covers = isinstance(rule, Window) and rule.size >= link.extent > _LOCAL_WINDOW
    return covers and node.output.shape[rule.axis] == 1


def _slope(node: Node, link: Link) -> Fraction:
    """Input elements for each output element."""
    assert isinstance(link.rule, Follows)
    bounds = link.rule.bounds(link.extent)
    overall = Fraction(link.extent, node.output.shape[link.rule.axis])
    return Fraction(bounds.scale, bounds.divisor) or overall
