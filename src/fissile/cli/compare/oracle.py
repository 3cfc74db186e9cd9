"""What a model's every node should give, and where a compiled one first departs from that."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from fissile.cli.compare.difference import Difference, difference
from fissile.cli.settings import Settings
from fissile.dispatch.dispatcher import Dispatcher
from fissile.errors import BudgetError
from fissile.formats.source import Examples, GraphSource, Source, Tracing
from fissile.ir.constant import Constant
from fissile.ir.fragment import ancestors
from fissile.ir.graph import Graph, Node, Value
from fissile.ir.interpret import interpret
from fissile.ir.size import Scope
from fissile.ir.types import Array, initial_state
from fissile.ops.narrow import Decode
from fissile.passes.integer.fold import fold_quantization


class Oracle:
    def __init__(self, source: Source, feeds: Mapping[str, Array]) -> None:
        self._source, self._feeds = source, feeds
        shapes = {name: array.shape for name, array in feeds.items()}
        traced = source.trace(shapes, Tracing(Scope(), Examples.EXACT, feeds))
        # QDQ patterns stand for integer ops. In floats they would round the other way now and then.
        self._graph = fold_quantization(traced)

    def _with_states(self, graph: Graph) -> dict[str, Array]:
        states = {x.name: initial_state(x.type) for x in graph.inputs if x.name not in self._feeds}
        return {**self._feeds, **states}

    def outputs(self) -> dict[str, Array]:
        results = interpret(self._graph, self._with_states(self._graph))
        return {name: results[name] for name in self._source.outputs}

    def first_to_differ(self, settings: Settings) -> tuple[Node, Difference] | None:
        """Bisects, by compiling with the tensors that are alive after a node as extra outputs.

        Showing every tensor at once would undo the fusing and streaming that may be at fault.
        """
        graph = self._graph
        expected: dict[Value, Array] = {}
        interpret(graph, self._with_states(graph), lambda n, y: expected.update({n.output: y}))

        @cache
        def faults(position: int) -> list[tuple[Node, Difference]]:
            later = {x for node in graph.nodes[position + 1 :] for x in node.inputs}
            alive = {
                f"fissile check {i}": node
                for i, node in enumerate(graph.nodes[: position + 1])
                if node.output in later or graph.is_output(node.output)
            }
            shown = {**graph.outputs, **{name: node.output for name, node in alive.items()}}
            answer = self._run(replace(graph, outputs=shown), settings)
            found = (
                (node, difference(answer[name], expected[node.output], settings.precision))
                for name, node in alive.items()
            )
            return [(node, gap) for node, gap in found if not gap.is_same]

        first = bisect_left(range(len(graph.nodes)), True, key=lambda i: bool(faults(i)))
        return faults(first)[0] if first < len(graph.nodes) else None

    def _run(self, graph: Graph, settings: Settings) -> dict[str, Array]:
        try:
            model = settings.compile(GraphSource(graph), {})
        except BudgetError:
            model = replace(settings, memory="min").compile(GraphSource(graph), {})
        return run_repeatably(model, self._feeds)


def run_repeatably(model: Dispatcher, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """A new model's first run, with the random numbers that an `Oracle` draws."""
    model.has_entropy = False
    return model.run(feeds)


def may_round_input(node: Node) -> bool:
    """Whether the file lets this product round its input to int8, which the reference does not."""

    def allows(weights: Constant | None) -> bool:
        if weights is None or (source := weights.source) is None:
            return False
        is_decoded = isinstance(source.op, Decode) and source.op.rounds_input
        return is_decoded or any(map(allows, source.inputs))

    return any(allows(x.constant) for x in node.inputs)


def last_rounding(node: Node) -> Node | None:
    """The last node up to this one that makes integers of floats which the model has computed."""
    for earlier in reversed(ancestors([node.output])):
        computed = (x.dtype.kind == "f" for x in earlier.inputs if x.producer is not None)
        if earlier.output.dtype.kind in "iu" and any(computed):
            return earlier
    return None
