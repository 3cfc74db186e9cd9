"""Finds the outputs that continue an input, as a decoder's cache does, so that they can grow."""

from __future__ import annotations

from fissile.ir.graph import Graph, Node, Value
from fissile.ir.size import depends_on_data, is_symbolic
from fissile.ops.cache import Append
from fissile.ops.move import Concat
from fissile.passes.editor import Editor, edit


def give_caches_room(graph: Graph) -> Graph:
    """Makes each such output an `Append` with symbols for its `rooms`, which the runtime sets.

    The graph must have its layouts already, since a copy in between would undo the gain.
    """
    if (scope := graph.scope) is None:
        return graph
    unclaimed = set(graph.inputs)

    def rule(editor: Editor, node: Node) -> Value | None:
        op, present = node.op, node.output
        if not isinstance(op, Append | Concat):
            return None
        past, rows = node.inputs[0], present.shape[op.axis]
        if not (
            past in unclaimed
            and graph.is_output(present)
            and (isinstance(op, Append) or len(node.inputs) == 2)
            and is_symbolic(past.shape[op.axis])
            and not depends_on_data(*present.shape)
            and list(present.type.order) == sorted(present.type.order)
        ):
            return None
        unclaimed.remove(past)
        before, after = (scope.symbol(f"room of {x.name}", 0).size for x in (past, present))
        append = Append(op.axis, rows, (before, after))
        return editor.replace_node(node, append, editor.operands(node))

    return edit(graph, rule)
