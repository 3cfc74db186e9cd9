"""Takes a resize with many taps one axis at a time, which reads k + k elements for k * k."""

from __future__ import annotations

from math import prod

from fissile.ir.graph import Graph, Node, Value
from fissile.ir.size import typical
from fissile.ops.resize import Resize
from fissile.passes.editor import Editor, edit

_FEW_TAPS = 8
"""Up to this many taps cost less than a second kernel and the tensor between the two."""


def separate_resizes(graph: Graph) -> Graph:
    return edit(graph, _separate)


def _separate(editor: Editor, node: Node) -> Value | None:
    if not isinstance(op := node.op, Resize):
        return None
    taps = {at: typical(axis.tap_count) for at, axis in enumerate(op.axes) if axis}
    if len(taps) < 2 or prod(taps.values()) <= _FEW_TAPS:
        return None
    *firsts, last = (
        Resize(tuple(axis if i == at else None for i, axis in enumerate(op.axes))) for at in taps
    )
    (x,) = editor.operands(node)
    for step in firsts:
        x = editor.apply(step, x)
    return editor.replace_node(node, last, [x])
