"""Combines the tiles' partial results into the totals of a pass, always in the same order."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from fissile.ir.access import Interval, Region, index
from fissile.ir.graph import Graph
from fissile.ir.op import Partials
from fissile.ir.types import BOOL, Array, DType, Shape, TensorType
from fissile.ops.expression import literal, select
from fissile.ops.pool import highest, lowest
from fissile.ops.reduce import Reduce, Reduction
from fissile.ops.visitor import Rewriter

Folds: TypeAlias = Mapping[str, Partials | None]
"""How each output of a pass becomes the total of the same name. With None, it is gathered whole."""
PartialResults: TypeAlias = dict[tuple[str, Region], Array]
"""By a total's name and a region of it. Tiles of different batch items have different regions."""


def folded(graph: Graph, folds: Folds, is_masked: bool = False) -> Graph:
    """The graph, with each output reduced to its partial result.

    If it `is_masked`, it takes the further inputs that `masks` gives, and folds what they select.
    """
    b = Rewriter(graph)
    b.copy_all(graph.nodes)
    results = {name: b[x] for name, x in graph.outputs.items()}
    for name, x in results.items():
        if (piece := _piece(folds, name)) is None:
            continue
        neutral = literal(_neutral(piece.kind, x.dtype), x.dtype)
        for axis in piece.axes if is_masked else ():
            type = TensorType(_along(x.shape, axis), BOOL)
            mask = b.add_input(f"{name}/mask{axis}", type)
            x = b.map(partial(select, otherwise=neutral), mask, x)
        results[name] = b.apply(piece, x)
    return b.finish(results)


def masks(graph: Graph, folds: Folds, wanted: Mapping[str, Region]) -> list[Array]:
    """For each axis that is folded, which indices are wanted. No pixel then counts in two tiles."""
    found = []
    for name, x in graph.outputs.items():
        for axis in _folded_axes(folds, name):
            mask = np.zeros(x.shape[axis], BOOL)
            if name in wanted:
                mask[slice(*wanted[name][axis])] = True
            found.append(mask.reshape(_along(x.shape, axis)))
    return found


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
