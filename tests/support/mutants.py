"""Generated ONNX models with a seeded change that keeps them well-formed as protobuf."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

import fissile
from tests.support.graphs import random_graph, random_integer_graph
from tests.support.ops import pick, tensor

INTEGERS = (0, 0, 1, 1, 2, 3, 5, -1, -1, -2, -7, 64, 2**31, 2**40, 2**63 - 1, -(2**63))
FLOATS = (0, -1, 0.5, 3, 1e-30, 1e30, np.inf, np.nan)
TYPES = ("float32", "float64", "float16", "int8", "uint8", "int32", "int64", "uint64", "bool")


@cache
def written(seed):
    """The bytes of a small random network."""
    graph, _ = random_integer_graph(seed) if seed % 5 == 4 else random_graph(seed, blocks=2)
    with tempfile.TemporaryDirectory() as folder:
        fissile.write(graph, Path(folder) / "model.onnx")
        return (Path(folder) / "model.onnx").read_bytes()


def mutant(data, rng):
    model = onnx.load_from_string(data)
    for output in model.graph.output:
        output.ClearField("type")
    for _ in range(pick(rng, (1, 1, 2))):
        pick(rng, _CHANGES)(model, rng)
    return model


def feeds_of(graph, rng):
    return {
        x.name: tensor(rng, x.shape, x.dtype if x.dtype.isbuiltin == 1 else "f").astype(x.dtype)
        for x in graph.inputs
    }


def _any(rng, items):
    return items[int(rng.integers(len(items)))] if len(items) else None


def _attribute(model, rng):
    found = _any(rng, [a for node in model.graph.node for a in node.attribute])
    if found is None:
        return
    if found.type == AttributeProto.INTS and found.ints and rng.random() < 0.8:
        found.ints[int(rng.integers(len(found.ints)))] = _any(rng, INTEGERS)
    elif found.type == AttributeProto.INTS:
        found.ints[:] = _any(rng, ([], found.ints[1:], [*found.ints, 1]))
    elif rng.random() < 0.1:
        found.type = _any(rng, (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.INTS))
    found.i, found.f = _any(rng, INTEGERS), _any(rng, FLOATS)


def _constant(model, rng):
    if (found := _any(rng, model.graph.initializer)) is None:
        return
    array, choice = numpy_helper.to_array(found).copy(), rng.random()
    if choice < 0.7 and array.size:
        value = np.array(_any(rng, FLOATS if array.dtype.kind == "f" else INTEGERS))
        array.flat[rng.integers(array.size)] = value.astype(array.dtype)
    elif choice < 0.85:
        array = _any(rng, (array.ravel(), array[None], array.ravel()[:0], array.T))
    else:
        array = array.astype(_any(rng, TYPES))
    found.CopyFrom(numpy_helper.from_array(array, found.name))


def _input(model, rng):
    if (found := _any(rng, model.graph.input)) is None:
        return
    declared, choice = found.type.tensor_type, rng.random()
    if choice < 0.7 and declared.shape.dim:
        _any(rng, declared.shape.dim).dim_value = abs(_any(rng, INTEGERS[:-1]))
    elif choice < 0.8 and declared.shape.dim:
        del declared.shape.dim[0]
    else:
        declared.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(_any(rng, TYPES)))


def _wire(model, rng):
    graph = model.graph
    names = [x.name for x in (*graph.input, *graph.initializer)]
    names += [name for node in graph.node for name in node.output]
    if (node := _any(rng, graph.node)) is not None and node.input:
        node.input[int(rng.integers(len(node.input)))] = _any(rng, [*names, ""])


def _op(model, rng):
    if (node := _any(rng, model.graph.node)) is not None:
        schemas = onnx.defs.get_all_schemas()
        fit = {s.name for s in schemas if s.min_input <= len(node.input) <= s.max_input}
        node.op_type = _any(rng, sorted(fit))
        del node.attribute[:]


def _opset(model, rng):
    model.opset_import[0].version = int(rng.integers(0, 30))


_CHANGES = (_attribute, _attribute, _constant, _constant, _input, _input, _wire, _op, _opset)
