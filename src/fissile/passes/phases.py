"""Turns a transposed 1-D convolution with few filters into a plain one whose filters are phases.

An inverse Fourier transform is written that way, as is the last layer of many speech models: one
filter and a long stride. Kernels have their vectors along the filters, which one cannot fill.
"""

from __future__ import annotations

from fissile.ir.graph import Graph, Node, Value
from fissile.ir.size import is_symbolic
from fissile.ops.conv import Conv, ConvTranspose
from fissile.ops.views import Slice
from fissile.passes.editor import Editor, edit
from fissile.passes.simplify import simplify

_FEW_FILTERS = 4


def filters_from_phases(graph: Graph) -> Graph:
    result = edit(graph, _rewrite)
    return graph if result is graph else simplify(result)


def _rewrite(editor: Editor, node: Node) -> Value | None:
    op, y = node.op, node.output
    if not isinstance(op, ConvTranspose) or y.rank != 3 or y.dtype.kind != "f":
        return None
    (x, w), (stride,), (crop,) = editor.operands(node), op.strides, op.pads
    if w.constant is None or op.groups > 1 or op.dilations != (1,) or is_symbolic(*crop):
        return None
    (filters, depth, size), batch = w.shape, y.shape[0]
    # Taps of zero to fill the last phases would take a NaN to results that do not read it.
    if not filters <= _FEW_FILTERS < stride or size % stride or min(crop) < 0:
        return None
    taps = size // stride
    by_phase = editor.transpose(editor.reshape(w, (filters, depth, taps, stride)), (3, 0, 1, 2))
    backward = Slice((0, 0, taps - 1), (stride * filters, depth, taps), (1, 1, -1))
    weights = editor.apply(backward, editor.reshape(by_phase, backward.sizes))
    phases = editor.apply(Conv((1,), (1,), ((taps - 1, taps - 1),)), x, weights)
    frames = editor.reshape(phases, (batch, stride, filters, phases.shape[2]))
    length = phases.shape[2] * stride
    whole = editor.reshape(editor.transpose(frames, (0, 2, 3, 1)), (batch, filters, length))
    return editor.replace_node(node, Slice((0, 0, crop[0]), y.shape, (1, 1, 1)), [whole])
