"""Combines the tiles' partial results into the totals of a pass, always in the same order."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from fissile.ir.access import Interval, Region, index
from fissile.ir.graph import Graph, Value
from fissile.ir.op import Partials
from fissile.ir.types import BOOL, FLOAT32, FLOAT64, Array, DType, Shape, TensorType
from fissile.ops.elementwise import Map
from fissile.ops.expression import argument, literal, select
from fissile.ops.pool import highest, lowest
from fissile.ops.reduce import Reduce, Reduction
from fissile.ops.visitor import Rewriter
from fissile.passes.statistics import block_moments

Folds: TypeAlias = Mapping[str, Partials | None]
"""How each output of a pass becomes the total of the same name. With None, it is gathered whole."""
PartialResults: TypeAlias = dict[tuple[str, Region], Array]
"""By a total's name and a region of it. Tiles of different batch items have different regions."""

_WIDEN = Map(argument(0, FLOAT32).cast(FLOAT64))
_MOMENTS = Reduction.SUM, Reduction.SUM_SQUARES


def folded(graph: Graph, folds: Folds, is_masked: bool = False) -> Graph:
    """The graph, with each output reduced to its partial result.

    If it `is_masked`, it takes the further inputs that `masks` gives, and folds what they select.
    """
    b = Rewriter(graph)
    b.copy_all(graph.nodes)
    selected = {
        (x, axis): b.add_input(f"{x.name}/mask{axis}", TensorType(_along(x.shape, axis), BOOL))
        for x, axis in (_folded_together(graph, folds) if is_masked else ())
    }
    results = {name: b[x] for name, x in graph.outputs.items()}
    for name, x in graph.outputs.items():
        if piece := _piece(folds, name):
            given = [selected[x, axis] for axis in piece.axes] if is_masked else []
            results[name] = _reduced(b, piece, b[x], given)
    return b.finish(results)


def masks(graph: Graph, folds: Folds, wanted: Mapping[str, Region]) -> list[Array]:
    """For each axis that is folded, which indices are wanted. No pixel then counts in two tiles."""
    found = []
    for (x, axis), name in _folded_together(graph, folds).items():
        mask = np.zeros(x.shape[axis], BOOL)
        if name in wanted:
            mask[slice(*wanted[name][axis])] = True
        found.append(mask.reshape(_along(x.shape, axis)))
    return found


def _folded_together(graph: Graph, folds: Folds) -> dict[tuple[Value, int], str]:
    """Each tensor axis that is folded, with one of the outputs that fold it."""
    outputs = graph.outputs.items()
    return {(x, axis): name for name, x in outputs for axis in _folded_axes(folds, name)}


def _reduced(b: Rewriter, piece: Reduce, x: Value, selected: Sequence[Value]) -> Value:
    """A norm's float64 sums are taken from blocks of its float32 input, which is never widened."""
    is_cast = x.producer is not None and x.producer.op == _WIDEN and piece.kind in _MOMENTS
    y = x.producer.inputs[0] if x.producer and is_cast else x
    neutral = literal(_neutral(piece.kind, y.dtype), y.dtype)
    for mask in selected:
        y = b.map(partial(select, otherwise=neutral), mask, y)
    if is_cast and (sums := block_moments(b, y, piece.axes)):
        return sums[_MOMENTS.index(piece.kind)]
    return b.apply(piece, b.cast(y, x.dtype))


def kept(folds: Folds, name: str, region: Region) -> Region:
    """What is left of a region of an output once it is folded."""
    axes = _folded_axes(folds, name)
    return tuple(Interval(0, 1) if a in axes else at for a, at in enumerate(region))


def _neutral(kind: Reduction, dtype: DType) -> float:
    """The element that changes no result."""
    others = {Reduction.MIN: highest(dtype), Reduction.MAX: lowest(dtype), Reduction.PRODUCT: 1}
    return others.get(kind, 0)


def _piece(folds: Folds, name: str) -> Reduce | None:
    if (fold := folds.get(name)) is None:
        return None
    assert isinstance(fold.piece, Reduce)
    return fold.piece


def _folded_axes(folds: Folds, name: str) -> tuple[int, ...]:
    return piece.axes if (piece := _piece(folds, name)) else ()


def _along(shape: Shape, axis: int) -> Shape:
    return tuple(extent if a == axis else 1 for a, extent in enumerate(shape))


def merged(folds: Folds, *all_results: PartialResults) -> PartialResults:
    found: PartialResults = {}
    for results in all_results:
        for key, array in results.items():
            if key in found and (fold := folds[key[0]]):
                with np.errstate(all="ignore"):
                    found[key] = fold.combine.evaluate(found[key], array)
            else:
                found[key] = array
    return found


def assembled(
    earlier: Mapping[str, Array], needed: Container[str], results: PartialResults
) -> dict[str, Array]:
    """The totals of earlier passes that are still `needed`, and those whose parts `results` has."""
    totals = {name: total for name, total in earlier.items() if name in needed}
    for name in dict.fromkeys(name for name, _ in results):
        parts = {region: array for (own, region), array in results.items() if own == name}
        axes: Sequence[Sequence[Interval]] = list(zip(*parts, strict=True))
        shape = [max(stop for _, stop in axis) for axis in axes]
        totals[name] = np.empty(shape, next(iter(parts.values())).dtype)
        for region, array in parts.items():
            totals[name][index(region)] = array
    return totals
