from dataclasses import dataclass

import numpy as np
import pytest

from fissile.errors import UnsupportedError
from fissile.formats.load import load, resolve_shapes
from fissile.formats.onnx.write import expressible, to_onnx
from fissile.ir.interpret import interpret
from fissile.ir.op import Op
from fissile.ops.builder import Builder
from fissile.ops.expression import select
from fissile.passes.simplify import simplify
from tests.support.answers import assert_same_outputs
from tests.support.files import case_names, load_case
from tests.support.graphs import feeds_for, random_graph
from tests.support.written import op_types, run_written

RNG = np.random.default_rng(0)


def assert_written_same(graph):
    feeds = feeds_for(graph)
    assert_same_outputs(run_written(graph, feeds), interpret(graph, feeds))


def test_layers_are_written_as_an_exporter_would():
    b = Builder()
    x = b.input("x", (1, 3, 8, 8))
    x = b.relu(b.conv(x, RNG.normal(size=(4, 3, 3, 3)), RNG.normal(size=4), padding="same"))
    x = b.clip(b.conv_transpose(x, RNG.normal(size=(4, 2, 2, 2)), [1, 2], stride=2), 0, 6)
    x = b.map(lambda v: v * (v * (1 / 6) + 0.5).clip(0, 1), x)
    x = b.map(lambda v: select(v < 0, v * 0.1, v), b.resize(x, (4, 4), mode="linear"))
    graph = b.build(b.softmax(b.add(b.matmul(b.flatten(x), RNG.normal(size=(32, 5))), np.ones(5))))
    assert op_types(graph) == [
        *("Conv", "Relu", "ConvTranspose", "Clip", "HardSwish", "Resize", "LeakyRelu"),
        *("Reshape", "Gemm", "Softmax"),
    ]
    conv = to_onnx(graph).graph.node[0]
    assert len(conv.input) == 3
    assert {a.name: list(a.ints) for a in conv.attribute}["pads"] == [1, 1, 1, 1]
    assert_written_same(graph)


def test_a_bias_stays_apart_when_the_bare_sums_are_read_too():
    b = Builder()
    sums = b.conv(b.input("x", (1, 2, 4, 4)), RNG.normal(size=(3, 2, 1, 1)))
    other = b.conv(sums, RNG.normal(size=(3, 3, 1, 1)))
    bias = RNG.normal(size=(1, 3, 1, 1))
    both = b.map(lambda v, shift: (v + shift) * v, other, bias)
    graph = b.build({"biased": b.add(sums, bias), "both": both})
    assert op_types(graph).count("Add") == 2
    assert_written_same(graph)


def test_any_tensor_can_be_an_output():
    b = Builder()
    x, _ = b.input("x", (2, 3)), b.input("unused", (1,), "int64")
    with b.named("first"):
        y = b.relu(x)
    outputs = {"x": x, "copy": x, "first": b.tanh(y), "y": y, "again": y, "fixed": b.constant(2.0)}
    assert_written_same(b.build(outputs))


def test_the_maximum_of_nothing_is_its_own_types_lowest():
    b = Builder()
    assert_written_same(b.build(b.reduce("max", b.input("x", (2, 0), "int8"), 1)))


def test_what_onnx_lacks_is_refused_by_name():
    @dataclass(frozen=True)
    class Exotic(Op):
        def infer(self, x):
            return x

        def evaluate(self, x):
            return x

    b = Builder()
    x = b.input("x", (2,))
    with b.named("odd one"):
        y = b.apply(Exotic(), x)
    assert "Exotic" in expressible(Exotic(), [x.type])
    with pytest.raises(UnsupportedError, match=r"odd one.*Exotic"):
        to_onnx(b.build(y))
    with pytest.raises(UnsupportedError, match=r"state.*'x'"):
        to_onnx(b.finish({"next": b.relu(x)}, states={"x": "next"}))


@pytest.mark.parametrize("seed", range(10))
def test_a_written_graph_reads_back(seed):
    graph, feeds = random_graph(seed)
    source = load(to_onnx(graph))
    again = source.trace(resolve_shapes(source, None))
    assert_same_outputs(interpret(again, feeds), interpret(graph, feeds))


@pytest.mark.parametrize("name", case_names(".onnx"))
def test_cases_are_written(name):
    path, feeds, expected = load_case(name)
    graph = simplify(load(path).trace({key: x.shape for key, x in feeds.items()}))
    assert_same_outputs(run_written(graph, feeds), expected)
