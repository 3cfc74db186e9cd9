"""The same ordinary code, run on fissile and on ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper

import fissile
from fissile import backend
from tests.support.answers import assert_same
from tests.support.onnx_files import info, make_model

X = np.arange(12, dtype="f").reshape(4, 3)


def model_bytes():
    nodes = [
        helper.make_node("Softmax", ["x"], ["shares"]),
        helper.make_node("ArgMax", ["x"], ["best"], axis=1),
        helper.make_node("Not", ["flags"], ["flipped"]),
    ]
    inputs = [info("x", shape=["rows", 3]), info("flags", "bool", [None])]
    outputs = [
        info("shares", shape=["rows", 3]),
        info("best", "int64", ["rows", 1]),
        info("flipped", "bool", [None]),
    ]
    graph = helper.make_graph(nodes, "picker", inputs, outputs, doc_string="picks")
    opsets = [helper.make_opsetid("", 17)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9, producer_name="tests")
    helper.set_model_props(model, {"labels": "a,b,c"})
    return model.SerializeToString()


def ordinary_code(onnxruntime):
    onnxruntime.set_default_logger_severity(3)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = onnxruntime.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [name for name in onnxruntime.get_available_providers() if "CPU" in name]
    session = onnxruntime.InferenceSession(model_bytes(), sess_options=options, providers=providers)
    meta = session.get_modelmeta()
    facts = [
        [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())],
        (meta.producer_name, meta.graph_name, meta.graph_description, meta.version),
        meta.custom_metadata_map,
        session.get_providers(),
        onnxruntime.__version__[0].isdigit(),
        session.get_session_options().intra_op_num_threads,
    ]
    feeds = {"x": X, "flags": np.array([True, False])}
    arrays = session.run(None, feeds) + session.run([], feeds | {"x": X[:1]})
    return facts, arrays + session.run(["best", "shares"], feeds, onnxruntime.RunOptions())


def test_ordinary_code_sees_no_difference():
    facts, arrays = ordinary_code(fissile)
    peer_facts, peer_arrays = ordinary_code(pytest.importorskip("onnxruntime"))
    assert facts == peer_facts
    for found, expected in zip(arrays, peer_arrays, strict=True):
        assert_same(found, expected)


def test_other_providers_fall_back_with_a_warning():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = fissile.InferenceSession(model_bytes(), None, [("CUDAExecutionProvider", {})])
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_a_free_dimension_can_be_fixed():
    options = fissile.SessionOptions()
    options.add_free_dimension_override_by_name("rows", 4)
    session = fissile.InferenceSession(model_bytes(), options)
    assert session.get_inputs()[0].shape == [4, 3]
    assert session.run(["best"], {"x": X, "flags": [True]})[0].shape == (4, 1)


@pytest.mark.parametrize(
    ("setting", "value", "error"),
    [
        ("enable_profiling", True, fissile.UnsupportedError),
        ("optimized_model_filepath", "small.onnx", fissile.UnsupportedError),
        ("intra_op_num_threads", -2, fissile.InputError),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(setting, value, error):
    options = fissile.SessionOptions()
    setattr(options, setting, value)
    with pytest.raises(error, match=setting.removeprefix("intra_op_num_")):
        fissile.InferenceSession(model_bytes(), options)


def test_wrong_names_are_refused():
    session = fissile.InferenceSession(model_bytes())
    with pytest.raises(fissile.InputError, match="no output 'y'"):
        session.run(["y"], {"x": X, "flags": [True]})
    with pytest.raises(fissile.InputError, match="must be a list"):
        session.run("best", {"x": X, "flags": [True]})
    with pytest.raises(fissile.InputError, match=r"'flags'.* is missing"):
        session.run(None, {"x": X})


def test_outputs_keep_their_positions_when_one_is_listed_twice():
    nodes = [helper.make_node("Relu", ["x"], ["y"]), helper.make_node("Neg", ["x"], ["z"])]
    file = make_model(nodes, {"x": X}, ("y", "y", "z"))
    session = fissile.InferenceSession(file.SerializeToString())
    for found in (
        session.run(None, {"x": X}),
        session.run((x.name for x in session.get_outputs()), {"x": X}),
        backend.run_model(file, [X]),
    ):
        assert_same(np.stack(found), np.stack([X, X, -X]))
    with pytest.raises(fissile.InputError, match="no output NodeArg"):
        session.run(session.get_outputs(), {"x": X})
