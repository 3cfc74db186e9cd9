"""The same ordinary code, run on fissile and on ONNX Runtime."""

import queue

import numpy as np
import pytest
from onnx import helper

import fissile
from fissile import backend
from fissile.session import errors
from tests.support.answers import assert_same
from tests.support.onnx_files import info, make_model, parsed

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


def opened(text, **constants):
    options = fissile.SessionOptions()
    options.intra_op_num_threads = 1
    return fissile.InferenceSession(parsed(text, **constants).SerializeToString(), options)


def test_only_the_outputs_that_are_asked_for_are_computed():
    session = opened("""(float[n,3] x, int64[1] i) => (picked, negated, places) {
        picked = Gather(x, i) negated = Neg(x) places = NonZero(x)
    }""")
    feeds = {"x": X, "i": np.array([99])}
    assert_same(session.run(["negated"], feeds)[0], -X)
    assert_same(session.run(["places", "negated"], feeds)[0], np.array(X.nonzero()))
    with pytest.raises(errors.InvalidArgument, match="outside an axis"):
        session.run(None, feeds)


def test_a_scalar_may_come_with_any_shape():
    session = opened("(float[3] x, float s) => (y) { y = Mul(x, s) }")
    for scale in (np.float32(2), np.float32([2]), np.float32([[2]]), X[1], X):
        assert_same(session.run(None, {"x": X[2], "s": scale})[0], X[2] * scale)


def test_errors_have_both_classes(tmp_path):
    unknown = parsed("(float[3] x) => (y) { y = Unknown(x) }").SerializeToString()
    for model, theirs, ours in (
        (tmp_path / "absent.onnx", errors.NoSuchFile, fissile.ModelError),
        (b"no model", errors.InvalidProtobuf, fissile.ModelError),
        (unknown, errors.NotImplemented, fissile.UnsupportedError),
    ):
        with pytest.raises(theirs) as raised:
            fissile.InferenceSession(model)
        assert isinstance(raised.value, ours)


def test_terminate_ends_an_endless_run_from_another_thread():
    session = opened("""(float[3] x, bool go) => (y) {
        y = Loop<body = turn(int64 i, bool on, old) => (again, new) {
            new = Neg(old) most = ReduceMax<keepdims = 0>(new) again = Equal(most, most)
        }>(, go, x)
    }""")
    options, answers = fissile.RunOptions(), queue.Queue()

    def start(go):
        feeds = {"x": X[0], "go": np.array(go)}
        session.run_async(None, feeds, lambda *answer: answers.put(answer), "mine", options)

    start(False)
    assert answers.get(timeout=60)[1:] == ("mine", "")
    start(True)
    with pytest.raises(queue.Empty):
        answers.get(timeout=0.2)
    options.terminate = True
    results, _, fault = answers.get(timeout=60)
    assert results == []
    assert "terminate" in fault
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, {"x": X[0], "go": False}, options)
    options.terminate = False
    assert_same(session.run(None, {"x": X[0], "go": False}, options)[0], X[0])


def bound_code(onnxruntime):
    session, wrap = onnxruntime.InferenceSession(model_bytes()), onnxruntime.OrtValue
    x, flags, shares = X.copy(), np.array([True, False]), np.zeros((4, 3), "f")
    binding, value = session.io_binding(), wrap.ortvalue_from_numpy(flags)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_input("flags", value)
    binding.bind_output("flipped")
    binding.bind_output("shares", "cpu", 0, 1, shares.shape, shares.ctypes.data)
    x[0, 0] = 5
    value.update_inplace(~flags)
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[1].data_ptr() == shares.ctypes.data
    (best,) = session.run_with_ort_values(["best"], {"x": wrap.from_dlpack(x), "flags": value})
    facts = best.shape(), best.data_type(), best.element_type(), best.tensor_size_in_bytes()
    return facts, [shares, *binding.copy_outputs_to_cpu(), best.numpy(), flags]


def test_bound_memory_is_used_as_onnx_runtime_uses_it():
    facts, arrays = bound_code(fissile)
    peer_facts, peer_arrays = bound_code(pytest.importorskip("onnxruntime"))
    assert facts == peer_facts
    for found, expected in zip(arrays, peer_arrays, strict=True):
        assert_same(found, expected)


def test_an_output_may_be_bound_over_an_input():
    session, state = opened("(float[3,3] x) => (y) { y = Transpose(x) }"), X[:3].copy()
    binding, value = session.io_binding(), fissile.OrtValue.ortvalue_from_numpy(state)
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    assert_same(state, X[:3].T)
    binding.bind_ortvalue_output("y", fissile.OrtValue.ortvalue_from_shape_and_type([2], "f"))
    with pytest.raises(errors.InvalidArgument, match="must be an array"):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize("use", ["address", "update", "dlpack"])
def test_a_value_that_holds_a_growing_cache_is_dense_and_its_own(use):
    session = opened(
        "(float[4,n,64] past, float[4,1,64] new) => (y) {y = Concat<axis=1>(past, new)}"
    )
    whole = np.random.default_rng(0).standard_normal((4, 44, 64), "f")
    values, binding = [fissile.OrtValue.ortvalue_from_numpy(whole[:, :40])], session.io_binding()
    binding.bind_output("y")
    for i in range(40, 43):
        binding.bind_ortvalue_input("past", values[-1])
        binding.bind_cpu_input("new", whole[:, i : i + 1])
        session.run_with_iobinding(binding)
        values += binding.get_outputs()
    older, past = values[-2:]
    assert np.shares_memory(older.numpy(), past.numpy())
    binding.bind_ortvalue_input("past", past)
    binding.bind_cpu_input("new", -whole[:, 43:])
    if use == "address":
        address = binding.get_outputs()[0].data_ptr()
        binding.bind_input("past", "cpu", 0, np.float32, past.shape(), address)
        past.numpy()[:] *= -1
    elif use == "update":
        past.update_inplace(-whole[:, :43])
    else:
        assert np.from_dlpack(past).flags.c_contiguous
        past.numpy()[:] *= -1
    session.run_with_iobinding(binding)
    assert_same(binding.get_outputs()[0].numpy(), -whole)
    assert_same(older.numpy(), whole[:, :42])


def test_what_cannot_be_honoured_is_named():
    for name, use in {
        "SparseTensor.sparse_coo_from_numpy": lambda: fissile.SparseTensor.sparse_coo_from_numpy,
        "LoraAdapter": fissile.LoraAdapter,
        "add_initializer": lambda: fissile.SessionOptions().add_initializer("w", None),
        "'cuda'": lambda: fissile.OrtValue.ortvalue_from_numpy(X, "cuda"),
    }.items():
        with pytest.raises(fissile.UnsupportedError, match=name):
            use()


@pytest.mark.parametrize(
    "name", ["InferenceSession", "SessionOptions", "RunOptions", "IOBinding", "OrtValue"]
)
def test_no_member_of_a_class_is_missing(name):
    peer = pytest.importorskip("onnxruntime")
    if peer.__version__ != fissile.session.VERSION:
        pytest.skip("another release of ONNX Runtime has other members")
    members = {member for member in dir(getattr(peer, name)) if not member.startswith("_")}
    assert members <= set(dir(getattr(fissile, name)))
