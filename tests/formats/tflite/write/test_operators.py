"""Small graphs, written as TFLite: the operators that they become, and their answers in LiteRT."""

import numpy as np
import pytest

import fissile
from fissile.formats.tflite.model import File
from fissile.ir.interpret import interpret
from fissile.ir.types import INT8, UINT8, Quantization, TensorType
from fissile.ops.builder import Builder
from fissile.ops.expression import Fn, call, select
from fissile.ops.integer.quantize import dequantize, quantize
from fissile.ops.pool import AveragePool
from tests.support.answers import assert_same_outputs
from tests.support.graphs import feeds_for, random_graph, random_integer_graph
from tests.support.tangles import noise, tangled_graph
from tests.support.tflite_files import litert, run_interpreted, schema
from tests.support.tflite_written import as_tflite, operators, run_as_tflite

SPLITS = ("h:1,1", "w:2,1,1", "cout:1,1", "cin:1,2", ["h:1,1", "w:1,1"])


def assert_written_alike(graph, original=None):
    feeds = feeds_for(graph)
    assert_same_outputs(run_as_tflite(graph, feeds), interpret(original or graph, feeds))


def written(body, shape=(1, 4, 8, 8)):
    """The operators of a graph with channels-last inputs and outputs, which must be right."""
    b = Builder()
    graph = fissile.rewrite(b.build(body(b, b.input("x", shape))), io_layout="nhwc")
    assert_written_alike(graph)
    return File(as_tflite(graph)).kinds(0)


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_uncut_and_split(seed):
    graph, _ = random_graph(seed)
    assert_written_alike(graph)
    cut = fissile.rewrite(graph, split=SPLITS[seed % len(SPLITS)])
    assert cut.cuts
    assert_written_alike(cut, graph)


@pytest.mark.parametrize("seed", range(4))
def test_integer_sums_are_exact(seed):
    assert_written_alike(random_integer_graph(seed)[0])


def test_random_transposes_and_reshapes():
    for seed in range(150):
        assert_written_alike(tangled_graph(seed))


def test_the_reader_takes_what_was_written():
    for seed in range(25, 33):
        graph, feeds = random_graph(seed)
        assert_same_outputs(*run_interpreted(as_tflite(graph), feeds), interpret(graph, feeds))


@pytest.mark.parametrize(
    ("geometry", "expected"),
    [
        ({"padding": 1}, ["CONV_2D"]),
        ({"padding": 0, "stride": 2}, ["CONV_2D"]),
        ({"padding": "same", "stride": 2}, ["CONV_2D"]),
        ({"padding": 1, "stride": 2}, ["PAD", "CONV_2D"]),
        ({"padding": 2, "dilation": 2, "groups": 4}, ["DEPTHWISE_CONV_2D"]),
        ({"padding": 1, "groups": 2}, ["CONV_2D"]),
    ],
)
def test_a_convolution_takes_its_bias_activation_and_padding(geometry, expected):
    weights = noise(8, 4 // geometry.get("groups", 1), 3, 3)
    assert written(lambda b, x: b.clip(b.conv(x, weights, noise(8), **geometry), 0, 6)) == expected


def test_a_result_with_two_readers_keeps_its_activation_apart():
    def body(b, x):
        y = b.conv(x, noise(4, 4, 1, 1))
        return {"before": y, "after": b.relu(y)}

    assert written(body) == ["CONV_2D", "RELU"]


def leaky(x, slope):
    return select(x < 0, x * slope, x)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (lambda b, x: b.div(b.mul(x, b.clip(b.add(x, 3), 0, 6)), 6), "HARD_SWISH"),
        (lambda b, x: b.mul(b.map(lambda v: (v * (1 / 6) + 0.5).clip(0, 1), x), x), "HARD_SWISH"),
        (lambda b, x: b.mul(b.map(lambda v: (call(Fn.ERF, v / 2**0.5) + 1) * v, x), 0.5), "GELU"),
        (lambda b, x: b.sigmoid(x), "LOGISTIC"),
        (lambda b, x: b.map(lambda v: leaky(v, 0.1), x), "LEAKY_RELU"),
        (lambda b, x: b.map(leaky, x, noise(4, 1, 1)), "PRELU"),
        (lambda b, x: b.clip(b.add(x, noise(4, 8, 1)), -1, 1), "ADD"),
        (lambda b, x: b.softmax(x, 1), "SOFTMAX"),
        (lambda b, x: b.resize(x, (16, 16)), "RESIZE_NEAREST_NEIGHBOR"),
        (lambda b, x: b.resize(x, (13, 9), mode="linear", align_corners=True), "RESIZE_BILINEAR"),
        (lambda b, x: b.conv_transpose(x, noise(4, 3, 2, 2), noise(3), stride=2), "TRANSPOSE_CONV"),
        (lambda b, x: b.depth_to_space(x, 2, channels_outermost=True), "DEPTH_TO_SPACE"),
    ],
)
def test_one_operator_is_found_for_what_has_one(body, kind):
    assert written(body) == [kind]


def test_a_function_that_is_only_near_hard_swish_is_spelt_out():
    assert "HARD_SWISH" not in written(lambda b, x: b.map(lambda v: v * (v + 3).clip(0, 5) / 6, x))


@pytest.mark.parametrize("fn", [Fn.ERF, Fn.ROUND_AWAY, Fn.SINH, Fn.COSH, Fn.ASINH])
def test_functions_that_tflite_lacks(fn):
    assert len(written(lambda b, x: b.map(lambda v: call(fn, v), x))) > 1


def test_a_flatten_before_a_product_costs_no_transpose():
    def body(b, x):
        return b.relu(b.add(b.matmul(b.flatten(x), noise(256, 5)), noise(5)))

    assert written(body) == ["RESHAPE", "FULLY_CONNECTED"]


def test_a_reshaped_tensor_is_not_overwritten_while_it_is_needed():
    b = Builder()
    y = b.add(b.matmul(b.input("x", (6, 4)), noise(4, 4)), noise(6, 4))
    first = b.sub(b.reshape(y, (3, 8)), noise(3, 8))
    assert_written_alike(b.build({"first": b.tanh(first), "second": b.tanh(y)}))


def test_a_long_concatenation_is_nested_for_tflite_micro():
    b = Builder()
    x = b.input("x", (2, 3))
    graph = b.build(b.concat([b.mul(x, i + 2) for i in range(23)], 1))
    assert_written_alike(graph)
    assert max(len(k.inputs) for k in File(as_tflite(graph)).subgraph(0).operators) == 10


def test_outputs_that_are_inputs_constants_or_each_other():
    b = Builder()
    x = b.input("x", (2, 3))
    y = b.relu(x)
    assert_written_alike(b.build({"same": x, "fixed": b.constant(noise(4)), "a": y, "b": y}))


@pytest.mark.parametrize("split", ["h:1,1", "w:1,2"])
def test_pieces_of_an_integer_average_pool_keep_every_bit(split):
    b = Builder()
    x = b.add_input("x", TensorType((1, 2, 9, 9), INT8, quantization=Quantization((0.5,), (3,))))
    pool = AveragePool((2, 2), (1, 1), ((1, 1), (1, 1)), (3, 3), ((0, 0), (0, 0)))
    graph = b.build(b.apply(pool, x))
    assert_written_alike(fissile.rewrite(graph, split=split), graph)


@pytest.mark.parametrize(("dtype", "zero"), [(INT8, -3), (UINT8, 120)])
def test_qdq_layers_become_int8_ones_within_a_step(dtype, zero):
    def rounded(x, scale):
        scales = Quantization((scale,), (zero,))
        return dequantize(b, quantize(b, x, scales, dtype, Fn.ROUND), scales)

    b = Builder()
    x = rounded(b.input("x", (1, 4, 8, 8)), 0.03)
    stored = b.constant(np.clip(noise(4, 4, 3, 3) * 40, -127, 127), INT8)
    weights = dequantize(b, stored, Quantization((2e-3, 3e-3, 4e-3, 1e-3), (0,) * 4, 0), fold=False)
    y = rounded(b.relu(b.conv(x, weights, padding=1)), 0.04)
    graph = b.build(rounded(b.add(x, y), 0.06))
    feeds = feeds_for(graph)
    gap = run_as_tflite(graph, feeds)["output"] - interpret(graph, feeds)["output"]
    assert np.abs(gap).max() <= 0.0601
    main = File(as_tflite(graph)).subgraph(0)
    layers = [k for k in main.operators if k.kind in ("CONV_2D", "ADD")]
    assert [main.tensors[k.outputs[0]].type.dtype for k in layers] == [INT8, INT8]


def test_the_file_has_a_signature_names_and_aligned_weights():
    b = Builder()
    with b.named("stem"):
        y = b.conv(b.input("image", (1, 3, 5, 5)), noise(7, 3, 3, 3))
    graph = b.build({"scores": b.sigmoid(y)})
    data, feeds = as_tflite(graph), feeds_for(graph)
    run = litert.Interpreter(model_content=data).get_signature_runner("serving_default")
    assert_same_outputs(run(**feeds), interpret(graph, feeds))
    assert "stem" in [x.name for x in File(data).subgraph(0).tensors]
    model = schema.Model.GetRootAs(data, 0)
    buffers = [model.Buffers(i) for i in range(1, model.BuffersLength())]
    assert {buffer._tab.Vector(buffer._tab.Offset(4)) % 16 for buffer in buffers} == {0}
    assert operators(data)["TRANSPOSE"] == 2


@pytest.mark.parametrize(
    ("dtype", "fn", "message"), [("float32", Fn.ATAN, "atan"), ("float64", Fn.EXP, "float64")]
)
def test_what_has_no_form_is_refused_by_name(dtype, fn, message, tmp_path):
    b = Builder()
    with b.named("odd"):
        graph = b.build(b.map(lambda v: call(fn, v), b.input("x", (3,), dtype)))
    with pytest.raises(fissile.UnsupportedError, match=f"'odd'.*{message}"):
        fissile.write(graph, tmp_path / "odd.tflite")
    assert not list(tmp_path.iterdir())
