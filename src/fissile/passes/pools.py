"""Takes a large max pool one axis at a time, which is exact, and reads k + k elements for k * k."""

from __future__ import annotations

from fissile.ir.graph import Graph, Node, Value
from fissile.ops.pool import MaxPool
from fissile.passes.editor import Editor, edit

_EXTRA_TAPS = 10
"""What a second kernel and the tensor between the two cost, in taps for each result."""


def separate_pools(graph: Graph) -> Graph:
    return edit(graph, _separate)


def _separate(editor: Editor, node: Node) -> Value | None:
    if not isinstance(op := node.op, MaxPool) or len(op.kernel) != 2:
        return None
    (height, width), (down, across) = op.kernel, op.strides
    if height + width * down + _EXTRA_TAPS >= height * width:
        return None
    wide = MaxPool((1, across), (1, op.dilations[1]), ((0, 0), op.pads[1]), (1, width))
    tall = MaxPool((down, 1), (op.dilations[0], 1), (op.pads[0], (0, 0)), (height, 1))
    return editor.replace_node(node, tall, [editor.apply(wide, *editor.operands(node))])
