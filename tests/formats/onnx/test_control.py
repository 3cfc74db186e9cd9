"""Staged tracing: shapes, branches and loops that depend on data."""

import numpy as np
import pytest
from onnx import helper
from onnx.helper import make_node

from fissile.errors import InputError, ModelError
from fissile.formats.load import load
from fissile.formats.onnx.recurrence import MAX_UNROLLED_STEPS
from fissile.formats.source import NeedsData
from fissile.ir.interpret import interpret
from fissile.ops.builder import Builder
from fissile.ops.scan import Scan
from tests.support.answers import assert_same
from tests.support.guards import compute
from tests.support.onnx_files import assert_as_peer, info, make_model, one_node, run, trace

X = np.arange(6, dtype="float32").reshape(2, 3) - 2
LONG = MAX_UNROLLED_STEPS + 5


def subgraph(nodes, inputs, outputs):
    return helper.make_graph(nodes, "inner", inputs, outputs)


def loop_body(*nodes, outputs=("again", "next", "item")):
    inputs = [info("i", "int64", ()), info("go", "bool", ()), info("state")]
    return subgraph(nodes, inputs, [info(outputs[0], "bool"), *map(info, outputs[1:])])


def test_a_shape_from_an_input_needs_data():
    model, feeds = one_node("Reshape", X, np.array([3, 2]), fed=2, name="turn")
    with pytest.raises(NeedsData, match=r"'turn' \(Reshape\) needs the values of 'x1'"):
        load(model).trace({name: x.shape for name, x in feeds.items()})
    assert_as_peer(model, feeds)
    with pytest.raises(InputError, match="do not fit"):
        run(model, feeds | {"x1": np.array([4, 2])})


def test_a_graph_holds_for_all_feeds_that_pass_its_guards():
    model, feeds = one_node("NonZero", X)
    guards = []

    def resolve(value, _):
        guards.append(value)
        return compute(value, feeds)

    graph, other = load(model).trace({"x0": X.shape}, resolve), {"x0": X[::-1]}
    assert [compute(guard, other) for guard in guards] == [compute(guards[0], feeds)]
    assert_same(interpret(graph, other)["y0"], np.array(np.nonzero(X[::-1])))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_branch_follows_the_data_and_sees_the_outer_graph(sign):
    grow = subgraph([make_node("Concat", ["x", "x"], ["a"], axis=0)], [], [info("a")])
    flip = subgraph([make_node("Neg", ["total"], ["b"])], [], [info("b")])
    nodes = [
        make_node("ReduceSum", ["x"], ["total"]),
        make_node("Greater", ["total", "zero"], ["big"]),
        make_node("If", ["big"], ["y"], then_branch=grow, else_branch=flip),
    ]
    feeds = {"x": X * sign}
    assert_as_peer(make_model(nodes, feeds, constants={"zero": np.float32(0)}), feeds)


@pytest.mark.parametrize("trips", [1, 3, LONG, 2**62])
def test_a_loop_ends_by_its_count_or_its_condition(trips):
    body = loop_body(
        make_node("Add", ["state", "state"], ["next"]),
        make_node("ReduceMax", ["next"], ["item"], keepdims=0),
        make_node("Less", ["item", "limit"], ["again"]),
    )
    node = make_node("Loop", ["trips", "yes", "x"], ["y", "items"], body=body)
    constants = {"trips": np.int64(trips), "yes": np.True_, "limit": np.float32(100)}
    assert_as_peer(make_model([node], {"x": X}, ("y", "items"), constants), {"x": X})


def counted_loop(*nodes):
    body = loop_body(make_node("Identity", ["go"], ["again"]), *nodes)
    node = make_node("Loop", ["trips", "yes", "x"], ["y", "items"], body=body)
    return make_model([node], {"x": X}, ("y", "items"), {"trips": np.int64(LONG), "yes": np.True_})


def test_a_long_loop_is_one_scan_that_can_be_unrolled():
    model = counted_loop(
        make_node("Cast", ["i"], ["item"], to=1),
        make_node("Sum", ["state", "item", "x"], ["next"]),
    )
    assert_as_peer(model, {"x": X})
    scan, *others = trace(model, {"x": X}).nodes
    assert isinstance(scan.op, Scan)
    assert len(others) < 10

    b = Builder()
    arrays = [x.array if x.constant else X for x in scan.inputs]
    unrolled = scan.op.decompose(b, *(b.constant(x, x.dtype) for x in arrays))
    assert_same(unrolled.array, scan.op.evaluate(*arrays))


def test_a_long_loop_whose_state_grows_is_unrolled():
    model = counted_loop(
        make_node("Concat", ["state", "x"], ["next"], axis=0),
        make_node("ReduceSum", ["next"], ["item"]),
    )
    assert_as_peer(model, {"x": X})


def test_a_long_loop_whose_shapes_follow_the_step_is_unrolled():
    model = counted_loop(
        make_node("Trilu", ["state", "i"], ["next"]),
        make_node("Size", ["x"], ["size"]),
        make_node("Range", ["i", "size", "size"], ["few"]),
        make_node("Cast", ["few"], ["floats"], to=1),
        make_node("ReduceSum", ["floats"], ["item"]),
    )
    assert_as_peer(model, {"x": X})


def test_thousands_of_recurrent_steps_make_few_nodes():
    weights = np.ones((1, 8, 2), "float32")
    model, feeds = one_node(
        "LSTM", np.ones((5000, 1, 2), "float32"), weights, weights, hidden_size=2
    )
    assert len(trace(model, feeds).nodes) < 20


def test_sequences_live_inside_a_model():
    nodes = [
        make_node("SplitToSequence", ["x"], ["columns"], axis=1, keepdims=0),
        make_node("SequenceAt", ["columns", "last"], ["column"]),
        make_node("SequenceInsert", ["columns", "column", "last"], ["more"]),
        make_node("SequenceErase", ["more"], ["fewer"]),
        make_node("ConcatFromSequence", ["fewer"], ["y"], axis=0, new_axis=1),
    ]
    assert_as_peer(make_model(nodes, {"x": X}, constants={"last": np.int64(-1)}), {"x": X})


def local_function(name, node, **keywords):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
    return helper.make_function("own", name, ["a"], ["b"], [node], opsets, **keywords)


def test_a_local_function_takes_its_caller_s_attributes_or_its_defaults():
    leak = make_node("LeakyRelu", ["a"], ["b"])
    leak.attribute.add(name="alpha", ref_attr_name="slope", type=1)
    function = local_function("Leak", leak, attribute_protos=[helper.make_attribute("slope", 0.5)])
    nodes = [
        make_node("Leak", ["x"], ["a"], domain="own", slope=0.25),
        make_node("Leak", ["a"], ["y"], domain="own"),
    ]
    model = make_model(nodes, {"x": X}, functions=[function])
    assert_same(run(model, {"x": X})["y"], np.where(X < 0, X / 8, X))


def test_a_function_that_calls_itself_is_refused():
    function = local_function("Again", make_node("Again", ["a"], ["b"], domain="own"))
    nodes = [make_node("Again", ["x"], ["y"], domain="own")]
    with pytest.raises(ModelError, match="nest"):
        load(make_model(nodes, {"x": X}, functions=[function]))
