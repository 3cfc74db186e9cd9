import numpy as np
import pytest

from fissile.formats.load import load, resolve_shapes
from fissile.ir.interpret import interpret
from fissile.ir.types import INT8
from fissile.ops.builder import Builder
from fissile.ops.conv import Conv
from fissile.ops.expression import Fn, call
from fissile.ops.integer.arithmetic import Arithmetic, arithmetic
from fissile.ops.integer.grid import Grid
from fissile.ops.integer.quantize import dequantize, quantize
from fissile.ops.integer.requantize import Rounding, requantize
from fissile.ops.integer.softmax import IntegerSoftmax
from fissile.passes.simplify import simplify
from fissile.passes.split import parse_splits, split
from tests.support.answers import assert_same_outputs
from tests.support.files import case_names, load_case, model_path
from tests.support.graphs import feeds_for
from tests.support.ops import tensor
from tests.support.written import op_types, run_written

SOURCE = Grid(INT8, 0.03, -7, -128, 127)
RESULT = Grid(INT8, 0.05, 4, -128, 127)


def conv(b, x, rounding):
    rng = np.random.default_rng(0)
    op = Conv((1, 1), (1, 1), ((1, 1), (0, 2)), input_zero=SOURCE.zero)
    sums = b.apply(op, x, b.constant(tensor(rng, (6, 4, 3, 3), "int8")))
    bias, factors = b.constant(50 * tensor(rng, 6, "int32")), rng.uniform(0.002, 0.006, 6)
    return requantize(b, sums, bias, factors, 1, RESULT.within(0, 6), rounding)


def quantized_input(b, name="x"):
    return quantize(b, b.input(name, (1, 4, 9, 7)), SOURCE.quantization, INT8, Fn.ROUND)


def test_layers_that_round_as_onnx_does_are_its_own_ops():
    b = Builder()
    graph = b.build(
        dequantize(b, conv(b, quantized_input(b), Rounding.FLOAT32), RESULT.quantization)
    )
    assert op_types(graph) == ["QuantizeLinear", "QLinearConv", "Clip", "DequantizeLinear"]
    feeds = feeds_for(graph)
    assert_same_outputs(run_written(graph, feeds), interpret(graph, feeds))


def test_a_map_between_two_grids_is_written_as_qdq():
    def added(*stored):
        first, second = (SOURCE.centre(x).cast("float32") * SOURCE.scale for x in stored)
        return RESULT.store(call(Fn.ROUND, (first + second) / 0.047))

    b = Builder()
    graph = b.build(b.map(added, b.input("x", (99,), "int8"), b.input("y", (99,), "int8")))
    assert op_types(graph) == ["DequantizeLinear", "DequantizeLinear", "Add", "QuantizeLinear"]
    feeds = feeds_for(graph)
    assert_same_outputs(run_written(graph, feeds), interpret(graph, feeds))


LAYERS = {
    "QLinearConv": lambda b, x: conv(b, x, Rounding.TWICE),
    "Add": lambda b, x: arithmetic(b, Arithmetic.ADD, x, quantized_input(b, "y"), RESULT),
    "Softmax": lambda b, x: b.apply(
        IntegerSoftmax(1, SOURCE.scale, 1.0, Grid(INT8, 1 / 256, -128, -128, 127)), x
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_tflite_layers_are_exact_or_else_native_and_within_a_step(name):
    b = Builder()
    graph = b.build(LAYERS[name](b, quantized_input(b)))
    feeds = feeds_for(graph)
    expected = interpret(graph, feeds)
    assert_same_outputs(run_written(graph, feeds), expected)
    native = set(op_types(graph, exact=False))
    assert native - {"QuantizeLinear", "DequantizeLinear", "Clip"} == {name}
    found = run_written(graph, feeds, exact=False)["output"]
    assert np.abs(found.astype(int) - expected["output"]).max() <= 1


@pytest.mark.parametrize("name", case_names(".tflite"))
def test_tflite_cases_convert_bit_for_bit(name):
    path, feeds, expected = load_case(name)
    graph = simplify(load(path).trace({key: x.shape for key, x in feeds.items()}))
    assert_same_outputs(run_written(graph, feeds), expected)


@pytest.mark.parametrize("name", ["mlperf_resnet8_int8", "mlperf_kws_int8", "mlperf_resnet8_float"])
def test_tflite_models_convert_whole_and_cut(name):
    source = load(model_path(f"{name}.tflite"))
    graph = simplify(source.trace(resolve_shapes(source, None)))
    feeds = feeds_for(graph)
    expected = interpret(graph, feeds)
    for request in (None, "h:2,1", "w:1,1", "cin:1,1", "cout:1,2"):
        cut = split(graph, parse_splits(request))
        assert_same_outputs(interpret(cut, feeds), expected)
        assert_same_outputs(run_written(cut, feeds, optimised=True), expected)
