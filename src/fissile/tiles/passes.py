"""Divides a model that looks at the whole image into passes that can run in tiles.

A statistic is a reduction along an axis that tiles divide. One pass computes the tensor that it
folds, and each tile gives a partial result. Later passes start from the image again, and take the
total as an input.

Any other node that needs the whole image is global, and so is whatever follows from such nodes
alone. One pass gathers the tensors that they read, and the next runs them as a single tile.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fissile.errors import UnsupportedError
from fissile.ir.graph import Graph, Node, Value
from fissile.ir.op import Partials
from fissile.ir.types import FLOAT32, FLOAT64, Shape, TensorType
from fissile.ops.builder import Builder
from fissile.ops.normalize import Normalize
from fissile.ops.pool import AveragePool, MaxPool
from fissile.ops.reduce import Reduce
from fissile.ops.views import Reshape
from fissile.ops.visitor import Rewriter, visit
from fissile.passes.simplify import simplify
from fissile.passes.statistics import norm_by_sums
from fissile.sizes import format_size
from fissile.tiles.grid import image_obstacles
from fissile.tiles.totals import Folds

LARGEST_GATHERED = 2**28
"""The most bytes in a tensor that global nodes take from tiles, or give to them."""


class Pass(NamedTuple):
    graph: Graph
    """The pass's graph. Its inputs are the image, and then the totals that it reads."""
    folds: Folds
    """The last pass has none."""


def passes_of(graph: Graph, chunk: Shape) -> list[Pass]:
    """For an input whose largest chunk has the shape `chunk`."""
    return _Divider(*_with_reductions(graph, chunk)).passes()


class _Divider:
    """Copies a graph, with a new input wherever a tensor comes from an earlier pass."""

    def __init__(self, graph: Graph, obstacles: Mapping[Node, int]) -> None:
        self._graph, self._obstacles, self._b = graph, obstacles, Rewriter(graph)
        self._tiled = {self._b[graph.inputs[0]]}
        """The new tensors that a tile computes from its part of the image."""
        self._global: dict[Value, Node] = {}
        """The tensors that global nodes compute, each with an obstacle that it follows from."""
        self._levels: dict[Value, int] = {}
        """How many passes in tiles must come before each new tensor."""
        self._gathered: dict[Value, Value] = {}
        self._outputs: dict[tuple[int, bool], dict[str, tuple[Value, Partials | None]]] = {}
        """The outputs of each pass, by its level and whether it is in tiles."""

    def passes(self) -> list[Pass]:
        b, graph = self._b, self._graph
        for node in graph.nodes:
            with b.named(*node.names, device=node.device):
                b[node.output] = self._copy(node)
        results = {name: self._for_tiles(b[x]) for name, x in graph.outputs.items()}
        earlier = [
            Pass(
                self._finish({name: x for name, (x, _) in outputs.items()}),
                {name: fold for name, (_, fold) in outputs.items()},
            )
            for _, outputs in sorted(self._outputs.items())
        ]
        return [*earlier, Pass(self._finish(results) if earlier else graph, {})]

    def _copy(self, node: Node) -> Value:
        inputs = [self._b[x] for x in node.inputs]
        if self._tiled.isdisjoint(inputs):
            y = self._apply(node, inputs)
            if cause := next((self._global[x] for x in inputs if x in self._global), None):
                self._global[y] = cause
        elif node not in self._obstacles:
            y = self._apply(node, [self._for_tiles(x) for x in inputs])
            self._tiled.add(y)
        elif fold := _fold(node):
            total = self._total(inputs[0], fold.piece.infer(*node.types), fold)
            y = self._b.apply(fold.finish, total) if fold.finish else total
            y = self._b.reshape(y, node.output.shape)
            self._levels[y] = self._levels[total]
        else:
            y = self._apply(node, [self._whole(x, node) if x in self._tiled else x for x in inputs])
            self._global[y] = node
        return y

    def _apply(self, node: Node, inputs: Sequence[Value]) -> Value:
        old = node.output
        y = self._b.apply(node.op, *inputs, name=old.name, order=old.type.order, reason=node.reason)
        self._levels[y] = max((self._levels.get(x, 0) for x in inputs), default=0)
        return y

    def _for_tiles(self, x: Value) -> Value:
        return self._whole(x, self._global[x]) if x in self._global else x

    def _whole(self, x: Value, obstacle: Node) -> Value:
        """The input through which later passes get all of `x`."""
        if x.type.nbytes > LARGEST_GATHERED:
            raise UnsupportedError(
                f"node {obstacle.name!r} ({obstacle.op.name}) needs the whole image along axis "
                f"{self._obstacles[obstacle]} of the input, so the model cannot run in tiles\n"
                f"  {x.name!r} would be held whole: it takes {format_size(x.type.nbytes)}, "
                f"and the limit is {format_size(LARGEST_GATHERED)}\n"
                f"  keep that axis in one chunk, or run the model whole with a memory budget"
            )
        if x not in self._gathered:
            self._gathered[x] = self._total(x, replace(x.type, order=()), None)
        return self._gathered[x]

    def _total(self, x: Value, type: TensorType, fold: Partials | None) -> Value:
        """Makes `x` an output of the earliest pass that has it. Gives the input for its total."""
        name = f"{self._graph.inputs[0].name}/total{len(self._b.inputs)}"
        level, is_tiled = self._levels.get(x, 0), x in self._tiled
        self._outputs.setdefault((level, is_tiled), {})[name] = x, fold
        total = self._b.add_input(name, type)
        self._levels[total] = level + is_tiled
        return total

    def _finish(self, outputs: Mapping[str, Value]) -> Graph:
        graph = self._b.finish(outputs)
        read = {graph.inputs[0], *outputs.values(), *(x for n in graph.nodes for x in n.inputs)}
        return replace(graph, inputs=tuple(x for x in graph.inputs if x in read))


def _fold(node: Node) -> Partials | None:
    if not isinstance(node.op, Reduce):
        return None
    return replace(node.op, keep_dims=True).partials(node.types)


def _with_reductions(graph: Graph, chunk: Shape) -> tuple[Graph, dict[Node, int]]:
    """Lowers the norms and global pools that stand in the way, and gives the obstacles that remain.

    An axis cannot be followed past a norm, so more of them may show once one is lowered.
    """
    while True:
        obstacles = image_obstacles(graph, chunk)
        views = (node.output for node in obstacles if isinstance(node.op, Reshape))
        suspects = [*obstacles, *(node for x in views for node in graph.consumers(x))]
        # Layers repeat, so all that are alike go in one visit.
        kinds = {(node.op, node.output.rank) for node in suspects if _is_lowered(node)}
        if not kinds:
            return graph, obstacles
        chosen = {n for n in graph.nodes if _is_lowered(n) and (n.op, n.output.rank) in kinds}
        graph = simplify(visit(graph, partial(_lower, chosen)))


def _is_lowered(node: Node) -> bool:
    if isinstance(op := node.op, AveragePool | MaxPool):
        is_global = op.kernel == node.inputs[0].shape[2:] and not any(map(any, op.pads))
        return is_global and (isinstance(op, MaxPool) or node.output.dtype == FLOAT32)
    return isinstance(op, Normalize) and node.output.dtype == FLOAT32


def _lower(chosen: set[Node], b: Rewriter, node: Node) -> Value | None:
    if node not in chosen:
        return None
    if isinstance(node.op, Normalize):
        return norm_by_sums(b, node, partial(_moments, b))
    x = b[node.inputs[0]]
    return b.reduce("max" if isinstance(node.op, MaxPool) else "mean", x, range(2, x.rank))


def _moments(b: Builder, x: Value, axes: Sequence[int]) -> list[Value]:
    wide = b.cast(x, FLOAT64)
    return [b.reduce(kind, wide, axes) for kind in ("sum", "sum_squares")]
