"""Each kind of layer, quantised for both formats, and run by that format's own runtime."""

import numpy as np
import pytest

import fissile
from fissile.formats.load import load
from fissile.formats.tflite.model import File
from fissile.ir.interpret import interpret
from fissile.ops.formulas import erf_gelu, leaky
from fissile.ops.pool import AveragePool
from fissile.quantizing import calibrate, has_tflite_form, to_qdq, to_tflite_ops, worst_layers
from fissile.rewriting import serialize
from tests.support.answers import assert_same_outputs
from tests.support.graphs import feeds_for
from tests.support.tflite_files import run_interpreted, run_litert


def noise(*shape):
    return np.random.default_rng(shape).normal(0, 0.3, shape).astype("f")


def conv(b, x, filters=4):
    return b.conv(x, noise(filters, x.shape[1], 3, 3), noise(filters), padding=1)


def attention(b, x, mask=None):
    rows = b.matmul(b.reshape(x, (1, 32, 8)), noise(8, 6))
    scores = b.mul(b.matmul(rows, b.transpose(rows, (0, 2, 1))), 0.3)
    return b.matmul(b.softmax(scores if mask is None else b.add(scores, mask)), rows)


def padded_pool(counted):
    return lambda b, x: b.apply(AveragePool((2, 2), (1, 1), ((1, 1),) * 2, (3, 3), counted), x)


LAYERS = {
    "residual": (lambda b, x: b.relu(b.add(x, conv(b, b.clip(conv(b, x, 5), 0, 6)))), "ADD"),
    "depthwise": (lambda b, x: b.conv(x, noise(4, 1, 3, 3), groups=4), "DEPTHWISE_CONV_2D"),
    "one channel": (lambda b, x: b.relu(conv(b, x, 1)), "CONV_2D"),
    "dead channel": (
        lambda b, x: b.conv(x, noise(2, 4, 1, 1) * [[[[0]]], [[[1]]]], [1, 0]),
        "CONV_2D",
    ),
    "transposed": (
        lambda b, x: b.conv_transpose(x, noise(4, 3, 2, 2), noise(3), stride=2),
        "TRANSPOSE_CONV",
    ),
    "head": (
        lambda b, x: b.add(b.matmul(b.flatten(b.reduce("mean", x, (2, 3))), noise(4, 5)), noise(5)),
        "MEAN",
    ),
    "swish": (lambda b, x: b.mul(x, b.sigmoid(x)), "LOGISTIC"),
    "hard swish": (lambda b, x: b.div(b.mul(x, b.clip(b.add(x, 3), 0, 6)), 6), "HARD_SWISH"),
    "gelu": (lambda b, x: b.map(erf_gelu, x), "GELU"),
    "tanh": (lambda b, x: b.tanh(x), "TANH"),
    "leaky": (lambda b, x: b.map(lambda v: leaky(v, 0.1), x), "LEAKY_RELU"),
    "prelu": (lambda b, x: b.map(leaky, x, noise(4, 1, 1)), "PRELU"),
    "any function": (lambda b, x: conv(b, b.clip(b.add(b.div(x, 6), 0.5), 0, 1)), "GATHER"),
    "affine": (lambda b, x: b.div(b.sub(x, noise(4, 1, 1)), 2 + noise(4, 1, 1)), "SUB"),
    "join": (lambda b, x: b.concat([x, b.sigmoid(x), conv(b, x)], 1), "CONCATENATION"),
    "max pool": (
        lambda b, x: b.max_pool(b.pad(conv(b, x), [(0, 0)] * 2 + [(1, 1)] * 2), 2),
        "MAX_POOL_2D",
    ),
    "counted pool": (padded_pool(((1, 1),) * 2), "AVERAGE_POOL_2D"),
    "uncounted pool": (padded_pool(((0, 0),) * 2), "AVERAGE_POOL_2D"),
    "nearest": (lambda b, x: b.resize(x, (16, 16)), "RESIZE_NEAREST_NEIGHBOR"),
    "bilinear": (lambda b, x: b.resize(x, (16, 12), mode="linear"), "RESIZE_BILINEAR"),
    "rows": (lambda b, x: b.matmul(x, noise(8, 5)), "FULLY_CONNECTED"),
    "attention": (attention, "SOFTMAX"),
}


def model(body):
    b = fissile.Builder()
    graph = fissile.rewrite(b.build(body(b, b.input("x", (1, 4, 8, 8)))))
    return graph, {"x": noise(1, 4, 8, 8) * 4}


def stored(graph, feeds):
    (((scale,), (zero,)),) = {
        (x.type.quantization.scale, x.type.quantization.zero_point) for x in graph.inputs
    }
    return {
        name: np.int8(np.clip(np.rint(x / scale) + zero, -128, 127)) for name, x in feeds.items()
    }


def assert_close(found, graph, expected, share=0.05):
    scales = graph.outputs["output"].type.quantization
    real = (found.astype("f") - scales.zero_point[0]) * scales.scale[0]
    assert np.abs(real - expected).max() <= share * np.abs(expected).max()


@pytest.mark.parametrize("name", LAYERS)
def test_tflite_layers_are_builtin_integer_ops(name):
    (graph, feeds), kind = model(LAYERS[name][0]), LAYERS[name][1]
    quantized = to_tflite_ops(calibrate(graph, [feeds], has_form=has_tflite_form))
    data, given = serialize(quantized, "m.tflite").data, stored(quantized, feeds)
    assert kind in File(data).kinds(0)
    assert all(x.type.dtype.kind == "i" for x in File(data).subgraph(0).tensors)
    (found,) = run_litert(data, given)
    assert_close(found["output"], quantized, interpret(graph, feeds)["output"])
    assert_same_outputs(*run_interpreted(data, given), found)


@pytest.mark.parametrize("name", LAYERS)
def test_onnx_layers_are_qdq_and_fold_again(name):
    runtime = pytest.importorskip("onnxruntime")
    graph, feeds = model(LAYERS[name][0])
    data = serialize(to_qdq(calibrate(graph, [feeds])), "m.onnx").data
    read = fissile.rewrite(fissile.read(data))
    assert load(data).outputs["output"].quantization == read.outputs["output"].type.quantization
    assert all(
        node.output.dtype == "int32"
        for node in read.nodes
        if node.op.name.startswith(("Conv", "MatMul"))
    )
    given, expected = stored(read, feeds), interpret(graph, feeds)["output"]
    options = runtime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or AVX2 sums saturate
    assert_close(*runtime.InferenceSession(data, options).run(None, given), read, expected)
    assert_close(interpret(read, given)["output"], read, expected)


@pytest.mark.parametrize("fill", [-1e4, -np.inf])
def test_a_mask_is_added_in_floats(fill):
    mask = np.triu(np.full((32, 32), fill, "f"), 1)
    graph, feeds = model(lambda b, x: attention(b, x, mask))
    quantized = to_qdq(calibrate(graph, [feeds]))
    found = interpret(quantized, stored(quantized, feeds))["output"]
    assert_close(found, quantized, interpret(graph, feeds)["output"])


def test_the_worst_layers_are_those_round_an_outlier():
    b = fissile.Builder()
    x = b.input("x", (1, 6))
    gains = {
        "first": np.eye(6),
        "loud": np.diag([300, 1, 1, 1, 1, 1]),
        "deaf": np.diag([0, 1, 1, 1, 1, 1]),
    }
    for name, matrix in (gains | {"last": np.eye(6)}).items():
        with b.named(name):
            x = b.matmul(x, np.float32(matrix))
    graph = b.build(x)
    feeds = feeds_for(graph)
    worst = worst_layers(calibrate(graph, [feeds]), feeds, 2)
    assert {layer.names[0] for layer, _ in worst} == {"loud", "deaf"}
    scheme = calibrate(graph, [feeds], keep_float=["loud", "de*"])
    assert scheme.float_nodes == ("loud", "deaf")
    found, expected = (interpret(g, feeds)["output"] for g in (to_qdq(scheme, True), graph))
    assert np.abs(found - expected).max() < 0.02 * np.abs(expected).max()


def test_a_bias_makes_up_for_rounded_weights():
    b, weights = fissile.Builder(), np.full((400, 1), 0.0035, "f")
    weights[0] = 1  # the others then round to 0
    graph = b.build(b.matmul(b.input("x", (50, 400)), weights))
    feeds = {"x": 1 + noise(50, 400) / 3}
    found, expected = (
        interpret(g, feeds)["output"] for g in (to_qdq(calibrate(graph, [feeds]), True), graph)
    )
    assert np.abs(found - expected).max() < 0.02 * expected.max()
