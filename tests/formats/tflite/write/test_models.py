"""Real models, converted in both directions."""

import numpy as np
import pytest

import fissile
from fissile.formats.tflite.model import File
from tests.support.answers import assert_same_outputs
from tests.support.files import VISION, case_names, load_case, model_path
from tests.support.tflite_files import litert, random_feeds, run_litert, with_bias_axes_corrected
from tests.support.tflite_written import as_tflite, operators, run_as_tflite
from tests.support.written import run_written

CONVOLUTIONAL = (
    "deeplabv3_int8",
    "mcunet_detection_int8",
    "mcunet_vww_int8",
    "micro_speech_int8",
    "mlperf_kws_hybrid",
    "mlperf_kws_int8",
    "mlperf_resnet8_float",
    "mlperf_resnet8_int8",
    "mlperf_vww_float",
    "mlperf_vww_int8",
    "mobilenet_v1_128_uint8",
    "mobilenet_v2_224_int8",
    "movenet_lightning_int8",
    "person_detect_int8",
    "ultraface_slim_320",
)


def original(name):
    """The graph of a TFLite model, inputs for it, and LiteRT's answers."""
    data = model_path(f"{name}.tflite").read_bytes()
    feeds = random_feeds(data)
    return fissile.read(data), feeds, run_litert(with_bias_axes_corrected(data), feeds)[0]


def assert_identical(found, expected):
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], name, strict=True)


def transposed(arrays, perm):
    return {
        k: np.ascontiguousarray(x.transpose(perm)) if x.ndim == 4 else x for k, x in arrays.items()
    }


def from_onnx(name, io_layout):
    """The file, LiteRT's answers from it, and ONNX Runtime's from the original."""
    runtime, path = pytest.importorskip("onnxruntime"), model_path(f"{name}.onnx")
    graph = fissile.read(path, {"input": (1, 3, 48, 64)} if name == "unet" else None)
    rng = np.random.default_rng(0)
    feeds = {x.name: rng.standard_normal(x.shape, np.float32) for x in graph.inputs}
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    expected = dict(
        zip(graph.outputs, runtime.InferenceSession(path, options).run(None, feeds), strict=True)
    )
    if io_layout:
        feeds, expected = transposed(feeds, (0, 2, 3, 1)), transposed(expected, (0, 2, 3, 1))
    data = as_tflite(fissile.rewrite(graph, io_layout=io_layout))
    found = litert.Interpreter(model_content=data, num_threads=1).get_signature_runner()(**feeds)
    return data, found, expected


@pytest.mark.parametrize("name", [*VISION, "unet"])
def test_the_vision_set_needs_no_transpose(name):
    data, found, expected = from_onnx(name, "nhwc")
    assert_same_outputs(found, expected)
    assert "TRANSPOSE" not in operators(data)


@pytest.mark.parametrize(("name", "transposes"), [("mobilenetv3", 1), ("espcn", 0), ("unet", 2)])
def test_inputs_and_outputs_keep_their_shapes(name, transposes):
    data, found, expected = from_onnx(name, None)
    assert_same_outputs(found, expected)
    assert operators(data)["TRANSPOSE"] == transposes


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2"])
def test_qdq_models_become_int8_within_rounding(name):
    data, found, expected = from_onnx(f"{name}_qdq", "nhwc")
    real = from_onnx(name, "nhwc")[2]["output"]
    error, quantising = (np.abs(x - expected["output"]).max() for x in (found["output"], real))
    assert error <= quantising
    kinds = operators(data)
    assert (kinds["QUANTIZE"], kinds["DEQUANTIZE"], kinds["CAST"]) == (1, 1, 0)


@pytest.mark.parametrize("name", [*CONVOLUTIONAL, "mlperf_ad_int8"])
def test_tflite_models_keep_every_bit_in_tflite_and_agree_in_onnx(name):
    graph, feeds, expected = original(name)
    graph = fissile.rewrite(graph)
    assert_identical(run_as_tflite(graph, feeds), expected)
    assert "TRANSPOSE" not in operators(as_tflite(graph))
    assert_same_outputs(run_written(graph, feeds, optimised=True), expected)


@pytest.mark.parametrize("name", ["mlperf_resnet8_int8", "micro_speech_int8", "mlperf_kws_hybrid"])
def test_layers_keep_their_operators_and_names(name):
    def layers(data):
        main = File(data).subgraph(0)
        return [
            (k.kind, main.tensors[k.outputs[0]].name) for k in main.operators if k.kind != "RESHAPE"
        ]

    data = model_path(f"{name}.tflite").read_bytes()
    assert layers(as_tflite(fissile.read(data))) == layers(data)


@pytest.mark.parametrize("name", ["mlperf_resnet8_float", "mcunet_detection_int8"])
def test_channels_first_inputs_and_outputs_leave_onnx_no_transpose(name):
    graph, feeds, expected = original(name)
    graph = fissile.rewrite(graph, io_layout="nchw")
    feeds, expected = transposed(feeds, (0, 3, 1, 2)), transposed(expected, (0, 3, 1, 2))
    assert_same_outputs(run_written(graph, feeds), expected)
    assert_identical(run_as_tflite(graph, feeds), expected)
    assert "Transpose" not in [node.op.name for node in graph.nodes]


@pytest.mark.parametrize("split", ["h:1,1", "w:2,1", "cout:1,1,1"])
@pytest.mark.parametrize(
    "name", ["mlperf_resnet8_int8", "mobilenet_v1_128_uint8", "mlperf_kws_hybrid"]
)
def test_split_models_keep_their_answers(name, split):
    graph, feeds, expected = original(name)
    check = assert_same_outputs if "hybrid" in name else assert_identical
    check(run_as_tflite(fissile.rewrite(graph, split=split), feeds), expected)


@pytest.mark.parametrize("split", ["h:1,1", "w:1,1,2", ["h:2,1", "w:1,1,2"], ["w:1,1", "h:1,1"]])
@pytest.mark.parametrize("name", case_names(".tflite", "tflite_int8_mean"))
def test_an_int8_mean_across_pieces_keeps_every_bit(name, split):
    path, feeds, expected = load_case(name)
    graph = fissile.rewrite(fissile.read(path), split=split)
    assert_same_outputs(run_as_tflite(graph, feeds), expected)


def test_an_int8_cut_of_the_input_channels_is_refused(tmp_path):
    graph = fissile.rewrite(fissile.read(model_path("mlperf_resnet8_int8.tflite")), split="cin:1,1")
    with pytest.raises(fissile.UnsupportedError, match="int8 C_IN cut cannot be exact"):
        fissile.write(graph, tmp_path / "cut.tflite")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["mnist_lstm_float", "mnist_lstm_int8"])
def test_state_is_refused_by_name(name):
    with pytest.raises(fissile.UnsupportedError, match="state that is kept between runs"):
        as_tflite(fissile.read(model_path(f"{name}.tflite")))


@pytest.mark.parametrize("name", case_names(".onnx") + case_names(".tflite"))
def test_the_cases(name):
    path, feeds, expected = load_case(name)
    found = run_as_tflite(fissile.rewrite(fissile.read(path)), feeds)
    if name == "reduce_infinities_and_nan":
        # LiteRT's maximum and minimum start from the largest finite float.
        limit = np.finfo(np.float32).max
        found, expected = (
            {k: x.clip(-limit, limit) for k, x in d.items()} for d in (found, expected)
        )
    assert_same_outputs(found, expected)
