"""Sums narrow integers where they lie, so that a quantised mean stores no int32 copy of them."""

from __future__ import annotations

from fissile.ir.graph import Graph, Node, Value
from fissile.ir.types import INT16, INT32
from fissile.ops.elementwise import Map
from fissile.ops.expression import argument
from fissile.ops.integer.sums import WideningSum
from fissile.ops.reduce import Reduce, Reduction
from fissile.passes.editor import Editor, edit

_BYTES_IN_INT16 = 128
"""This many 8-bit numbers add up in int16 without wrapping."""


def widened_input(wide: Value) -> Value | None:
    """The tensor of narrower integers that `wide` is a cast of to int32, if there is one."""
    widen = wide.producer
    if widen is None or not isinstance(widen.op, Map) or len(widen.inputs) != 1:
        return None
    (x,) = widen.inputs
    is_narrow = x.dtype.kind in "iu" and x.dtype.itemsize < INT32.itemsize
    return x if is_narrow and widen.op.body == argument(0, x.dtype).cast(INT32) else None


def sum_narrow_integers(graph: Graph) -> Graph:
    def rule(editor: Editor, node: Node) -> Value | None:
        op = node.op
        if not isinstance(op, Reduce) or op.kind is not Reduction.SUM or node.output.dtype != INT32:
            return None
        if (x := widened_input(editor[node.inputs[0]])) is None:
            return None
        if x.dtype.itemsize > 1 or op.count(x.type) > _BYTES_IN_INT16:
            return editor.replace_node(node, WideningSum(op.axes, op.keep_dims, INT32), [x])
        # These may be the sums of rows, which are kept until the last row has passed.
        short = editor.apply(WideningSum(op.axes, op.keep_dims, INT16), x)
        return editor.replace_node(node, Map(argument(0, INT16).cast(INT32)), [short])

    return edit(graph, rule)
