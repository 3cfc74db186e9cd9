"""From a graph to a `ModelProto`."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from onnx import helper

from fissile.errors import UnsupportedError
from fissile.formats.onnx.write import elementwise, lines, moves, products, reductions  # noqa: F401
from fissile.formats.onnx.write.emitter import Emitter, Names, Tensor, element_type, rule_for
from fissile.formats.onnx.write.prepare import prepare
from fissile.formats.onnx.write.quantized import write_quantized
from fissile.formats.onnx.write.resize import resize_obstacle
from fissile.ir.graph import Graph, Node, Value
from fissile.ir.op import Op
from fissile.ir.types import TensorType
from fissile.ops.composite import Composite
from fissile.ops.elementwise import Fused
from fissile.ops.resize import Resize

OPSET, IR_VERSION = 19, 9
"""The oldest with wrapped padding and dilated average pools."""
LARGEST_FILE = 2**31 - 2**20


def to_onnx(graph: Graph, *, exact: bool = True) -> onnx.ModelProto:
    """The graph as standard ONNX, with fixed sizes and its own input and output names.

    Quantised layers that round as ONNX does become its QLinear and QDQ ops. TFLite's rounding is
    spelt out in integers, bit for bit. Without `exact`, those layers become ONNX's own too: they
    run faster, but each can be off by a step, and the steps add up.
    """
    if graph.states:
        kept = ", ".join(map(repr, graph.states))
        raise UnsupportedError(f"ONNX cannot keep state between runs, as this model does in {kept}")
    graph = prepare(graph, exact)
    out = Emitter([*(x.name for x in graph.inputs), *graph.outputs])
    out.written |= {x: Tensor(x.name, x.dtype) for x in graph.inputs}
    for node in graph.nodes:
        out.scope = node.name
        out.written[node.output] = write_quantized(out, node, exact) or _write(out, node)
    _name_tensors(out, graph)
    nodes, initializers = _in_use(out, graph)
    if sum(len(tensor.raw_data) for tensor in initializers) > LARGEST_FILE:
        raise UnsupportedError("the weights pass the 2 GiB that one ONNX file can hold")
    inputs = [_declared(x.name, x) for x in graph.inputs]
    outputs = [_declared(name, x) for name, x in graph.outputs.items()]
    return helper.make_model(
        helper.make_graph(nodes, "model", inputs, outputs, initializers),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="fissile",
    )


def expressible(op: Op, types: Sequence[TensorType]) -> str | None:
    """Why ONNX has no op for this, or None if it has.

    `to_onnx` still writes any Resize, but such a one becomes slow gathers and products.
    """
    if isinstance(op, Fused):
        return expressible(op.core, types[: op.arity])
    if isinstance(op, Resize):
        return resize_obstacle(op, *types)
    if isinstance(op, Composite) or rule_for(op, types):
        return None
    return f"ONNX has no form of {op.name}"


def _write(out: Emitter, node: Node) -> Tensor:
    writer = rule_for(node.op, node.types)
    if writer is None:
        raise UnsupportedError(f"node {node.name!r}: opset {OPSET} has no form of {node.op.name}")
    return writer(out, node.op, *node.inputs)


def _in_use(out: Emitter, graph: Graph) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    """What the outputs need, with a name of its own for each node."""
    used, nodes, names = set(graph.outputs), [], Names()
    for node in reversed(out.nodes):
        if used.intersection(node.output):
            used.update(node.input)
            nodes.append(node)
    for node in reversed(nodes):
        node.name = names.unique(node.name)
    return nodes[::-1], [tensor for tensor in out.initializers if tensor.name in used]


def _declared(name: str, x: Value) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(x.dtype), x.shape)


def _name_tensors(out: Emitter, graph: Graph) -> None:
    """Gives each node's last result the name that the graph has for it."""
    computed = {name for node in out.nodes for name in node.output}
    inputs = {x.name for x in graph.inputs}
    names: dict[str, str] = {}
    for name, value in graph.outputs.items():
        out.scope, tensor = name, out.tensor(value)
        if name in inputs:
            if tensor.name != name:
                raise UnsupportedError(f"in ONNX, an input and an output cannot both be {name!r}")
            continue
        if tensor.name not in computed or tensor.name in names:
            tensor = out.op("Identity", tensor)
        names[tensor.name] = name
    for value, tensor in out.written.items():
        if tensor.name in computed and tensor.name not in names:
            names[tensor.name] = out.tensor_names.unique(value.name)
    for node in out.nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
