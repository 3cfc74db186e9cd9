"""Stores 8-bit activations with the signedness that the machine's dot product takes.

Flipping the top bit is free where a map writes the tensor, and costs an instruction for each step
where a product reads it. The zero point moves with the integers, so no result changes.
"""

from __future__ import annotations

from dataclasses import replace

from fissile.ir.graph import Graph, Node, Value
from fissile.ir.op import Op
from fissile.ir.types import DType, Quantization
from fissile.ops.conv import Convolution
from fissile.ops.elementwise import Fused, Map, core_of
from fissile.ops.expression import argument
from fissile.ops.integer.sign import flipped
from fissile.ops.matmul import MatMul
from fissile.passes.editor import Editor, edit


def prefer_signedness(graph: Graph, wanted: DType | None) -> Graph:
    """`graph` is fused. Only tensors that go from a map to products and other maps change."""
    if wanted is None:
        return graph
    chosen = {node.output for node in graph.nodes if _gains(graph, node, wanted)}
    shift = 128 if wanted.kind == "u" else -128

    def rule(editor: Editor, node: Node) -> Value | None:
        if chosen.isdisjoint((*node.inputs, node.output)):
            return None
        op, inputs = node.op, editor.operands(node)
        core, finish, arity = core_of(op), _map_of(op), _arity(node)
        if isinstance(core, Convolution | MatMul) and node.inputs[0] in chosen:
            core = replace(core, input_zero=core.input_zero + shift)
        type = node.output.type
        if finish is not None:
            read = [*([None] if arity else []), *node.inputs[arity:]]
            sums = core.infer(*(x.type for x in inputs[:arity])).dtype if arity else wanted
            body = finish.body.substitute(
                [
                    flipped(argument(i, wanted))
                    if x in chosen
                    else argument(i, x.dtype if x else sums)
                    for i, x in enumerate(read)
                ]
            )
            finish = replace(finish, body=body)
            if node.output in chosen:
                finish = Map(flipped(body), _moved(finish.quantization, shift))
                type = replace(type, dtype=wanted, quantization=_moved(type.quantization, shift))
        new = core if finish is None else Fused(core, arity, finish) if arity else finish
        return editor.succeed(node, new, inputs, type)

    return edit(graph, rule) if chosen else graph


def _map_of(op: Op) -> Map | None:
    return op.epilogue if isinstance(op, Fused) else op if isinstance(op, Map) else None


def _arity(node: Node) -> int:
    """How many inputs are not the map's."""
    op = node.op
    return op.arity if isinstance(op, Fused) else 0 if isinstance(op, Map) else len(node.inputs)


def _gains(graph: Graph, node: Node, wanted: DType) -> bool:
    x = node.output
    if x.dtype.kind not in "iu" or x.dtype.itemsize > 1 or x.dtype == wanted:
        return False
    if _map_of(node.op) is None or graph.is_output(x):
        return False
    cores = [n for n in graph.consumers(x) if x in n.inputs[: _arity(n)]]
    return bool(cores) and all(
        isinstance(core_of(n.op), Convolution | MatMul) and n.inputs[1] is not x for n in cores
    )


def _moved(scales: Quantization | None, shift: int) -> Quantization | None:
    return scales and replace(scales, zero_point=tuple(z + shift for z in scales.zero_point))
