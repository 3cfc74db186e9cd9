"""Flattens nested concats, and reads a slice of a concat from the one input that it lies in."""

from __future__ import annotations

from dataclasses import replace

from fissile.ir.graph import Graph, Node, Value
from fissile.ops.move import Concat
from fissile.ops.views import Slice
from fissile.passes.editor import Editor, edit


def simplify_concats(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Concat) for node in graph.nodes):
        return graph
    return edit(graph, _simplify)


def _simplify(editor: Editor, node: Node) -> Value | None:
    if isinstance(node.op, Slice):
        return _slice(editor, node, node.op)
    if isinstance(node.op, Concat) and not _is_nested(editor.source, node.output):
        return _flatten(editor, node)
    return None


def _is_nested(graph: Graph, x: Value) -> bool:
    """A concat that has other readers stays: its inputs can lie side by side in only one place."""
    inner, outer = x.producer, graph.sole_consumer(x)
    if inner is None or outer is None or outer.inputs.count(x) > 1:
        return False
    return (inner.op, inner.device) == (outer.op, outer.device)


def _flatten(editor: Editor, node: Node) -> Value | None:
    leaves, merged, pending = [], [], list(reversed(node.inputs))
    while pending:
        x = pending.pop()
        if x.producer is not None and _is_nested(editor.source, x):
            merged.append(x.producer)
            pending += reversed(x.producer.inputs)
        else:
            leaves.append(editor[x])
    return editor.succeed(node, node.op, leaves, merged=merged[::-1]) if merged else None


def _slice(editor: Editor, node: Node, op: Slice) -> Value | None:
    x = whole = editor[node.inputs[0]]
    while node.output.type.size and (found := _narrowed(op, x)) is not None:
        op, x = found
    if x is whole:
        return None
    if op.sizes == x.shape and min(op.steps) > 0:
        return x
    return editor.succeed(node, op, (x,))


def _narrowed(op: Slice, x: Value) -> tuple[Slice, Value] | None:
    """The same slice, of one input of the concat that made `x`."""
    if x.producer is None or not isinstance(concat := x.producer.op, Concat):
        return None
    axis = concat.axis
    first = op.starts[axis]
    low, high = sorted((first, first + (op.sizes[axis] - 1) * op.steps[axis]))
    for part, start in zip(x.producer.inputs, concat.starts(x.producer.types), strict=True):
        inside = start <= low and high < start + part.shape[axis]
        if inside and part.type.quantization == x.type.quantization:
            starts = (*op.starts[:axis], first - start, *op.starts[axis + 1 :])
            return replace(op, starts=starts), part
    return None
