"""Chooses a layout for every tensor, and the copies to make of it, to move the fewest bytes.

The layouts worth trying spread from the boundary and the kernels' demands along the links. A
tensor's state is the layout that it is made in, with the copies that several readers share. A
reader that finds nothing it accepts pays for a copy of its own, so every choice can be carried out.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import combinations
from math import inf
from typing import TypeAlias

import numpy as np

from fissile.ir.graph import Graph, Node, Value
from fissile.ir.types import Array, Order
from fissile.ops.elementwise import core_of
from fissile.ops.matmul import MatMul
from fissile.passes.demand import ANY, Demand, Want
from fissile.passes.elimination import Factor, minimise
from fissile.passes.links import Layout, Link, Recut, Wanted, natural_link

MOST_LAYOUTS = 6
"""How many spread to one tensor. Those that its own producer and readers name are always tried."""
MOST_SHARED_COPIES = 2
TIE_BREAK = 1e-6
"""In bytes: of equal choices, the layout that reached a tensor first wins."""

State: TypeAlias = tuple[Layout, ...]
"""The layout that a tensor is made in, and then those of its shared copies."""


@dataclass(eq=False)
class Tensor:
    """A value that is not constant, as the search sees it."""

    value: Value
    made: Wanted
    sources: dict[int, tuple[Tensor, Link]] = field(default_factory=dict)
    """By position among its node's inputs, those that have more than one layout."""
    readers: list[tuple[Tensor | None, Link]] = field(default_factory=list)
    """None is the caller, who reads an output."""
    layouts: list[Layout] = field(default_factory=list)
    state: State = ()


def choose_layouts(
    graph: Graph, demands: Mapping[Node, Demand | None], boundary: Mapping[Value, Order]
) -> dict[Value, Tensor]:
    """Every input and computed value, with its `state`."""
    tensors = _linked(graph, demands, boundary)
    ordered = list(tensors.values())
    _spread(ordered)
    states = [_states(tensor) for tensor in ordered]
    chosen = minimise([len(found) for found in states], _factors(ordered, states))
    for tensor, found, at in zip(ordered, states, chosen, strict=True):
        tensor.state = found[at]
    return tensors


def _linked(
    graph: Graph, demands: Mapping[Node, Demand | None], boundary: Mapping[Value, Order]
) -> dict[Value, Tensor]:
    wanted = cache(Wanted.of)
    tensors = {x: Tensor(x, wanted(Want(boundary[x]), x.shape)) for x in graph.inputs}
    for node in graph.nodes:
        demand, y = demands[node], node.output
        tensor = tensors[y] = Tensor(y, wanted(demand.output if demand else ANY, y.shape))
        if demand is not None and demand.output != ANY:
            tensor.layouts.append(tensor.made.layout)
        for at, x in enumerate(node.inputs):
            if x.constant is not None or len(tensors[x].made.layout) < 2:
                continue
            want = demand.inputs[at] if demand else None
            link: Link = natural_link(node, at) if want is None else wanted(want, x.shape)
            if isinstance(link, Recut) and _feeds_only_weights(graph, y, link):
                link = replace(link, loose=True)
            tensor.sources[at] = tensors[x], link
            tensors[x].readers.append((tensor, link))
    for x in graph.inputs:
        tensors[x].layouts.append(tensors[x].made.layout)
    for x in dict.fromkeys(graph.outputs.values()):
        if x.constant is None and len(tensors[x].made.layout) > 1:
            tensors[x].readers.append((None, wanted(Want(boundary[x]), x.shape)))
    return tensors


def _feeds_only_weights(graph: Graph, flat: Value, link: Recut) -> bool:
    """Whether a reshape merges axes into one that only products with constants sum over."""
    if len(link.sources[-1]) < 2 or link.results[-1] != (flat.rank - 1,) or graph.is_output(flat):
        return False

    def can_permute(node: Node) -> bool:
        if not isinstance(core_of(node.op), MatMul) or flat in node.inputs[1:]:
            return False
        weights, scales = node.inputs[1], node.inputs[1].type.quantization
        return weights.constant is not None and (scales is None or scales.axis != flat.rank - 2)

    per_axis = flat.type.quantization is not None and flat.type.quantization.axis is not None
    return not per_axis and all(map(can_permute, graph.consumers(flat)))


def _spread(tensors: Sequence[Tensor]) -> None:
    """Gives each tensor the layouts that some neighbour, near or far, has a reason to want."""
    pending = [(tensor, layout) for tensor in tensors for layout in tensor.layouts]

    def offer(tensor: Tensor, layout: Layout | None, limit: float = MOST_LAYOUTS) -> None:
        if layout is not None and layout not in tensor.layouts and len(tensor.layouts) < limit:
            tensor.layouts.append(layout)
            pending.append((tensor, layout))

    def flood() -> None:
        while pending:
            tensor, layout = pending.pop()
            for reader, link in tensor.readers:
                if reader is not None:
                    offer(reader, link.forward(layout))
            if _cost_of_making(tensor, layout) < inf:
                for source, link in tensor.sources.values():
                    if not isinstance(link, Wanted):
                        offer(source, link.backward(layout))

    flood()
    for tensor in tensors:
        for _, link in tensor.readers:
            if isinstance(link, Wanted) and link.penalty:
                offer(tensor, link.layout, inf)
    flood()
    for tensor in tensors:
        # Row-major suits every reshape, so there is always something that a node can make.
        merges = any(isinstance(k, Recut) and k.merges for _, k in tensor.sources.values())
        if merges or all(_cost_of_making(tensor, layout) == inf for layout in tensor.layouts):
            offer(tensor, tensor.made.layout, inf)
            flood()


def _cost_of_making(tensor: Tensor, layout: Layout) -> float:
    for _, link in tensor.sources.values():
        if isinstance(link, Recut) and link.backward(layout) is None:
            return inf
    return 0 if tensor.made.accepts(layout) else tensor.made.penalty * tensor.value.type.nbytes


def _states(tensor: Tensor) -> tuple[State, ...]:
    made = [layout for layout in tensor.layouts if _cost_of_making(tensor, layout) < inf]
    choosy = sum(link.penalty > 0 for _, link in tensor.readers)
    return tuple(
        (layout, *copies)
        for count in range(min(choosy // 2, MOST_SHARED_COPIES) + 1)
        for layout in made
        for copies in combinations([x for x in tensor.layouts if x != layout], count)
    )


def _factors(tensors: Sequence[Tensor], states: Sequence[tuple[State, ...]]) -> Iterator[Factor]:
    """The costs, in bytes. A tensor that has only one state takes no part in the search."""
    number = {tensor: at for at, tensor in enumerate(tensors)}
    misses = cache(_misses)
    for at, tensor in enumerate(tensors):
        own, nbytes = states[at], tensor.value.type.nbytes
        if len(own) > 1:
            costs = [
                _cost_of_making(tensor, state[0]) + nbytes * (len(state) - 1) + TIE_BREAK * rank
                for rank, state in enumerate(own)
            ]
            yield Factor((at,), np.array(costs))
        for reader, link in tensor.readers:
            theirs = states[number[reader]] if reader else (((),),)
            if len(own) == len(theirs) == 1 or not link.penalty:
                continue
            table = misses(link, own, theirs) * (min(link.penalty, 1) * nbytes)
            if reader is None or len(theirs) == 1:
                yield Factor((at,), table[:, 0])
            elif len(own) == 1:
                yield Factor((number[reader],), table[0])
            else:
                yield Factor((at, number[reader]), table)


def _misses(link: Link, sources: Sequence[State], results: Sequence[State]) -> Array:
    """1 for each pair of states in which the reader accepts no layout that its input has."""
    accepts = cache(link.accepts)
    return np.array(
        [[not any(accepts(x, result[0]) for x in have) for result in results] for have in sources],
        float,
    )
