"""At the limits of the driver and of narrow types, the answer stays right."""

import numpy as np
import pytest

import fissile
from fissile.ir.interpret import interpret
from tests.support.answers import assert_same, assert_same_outputs
from tests.support.graphs import feeds_for
from tests.support.running import run_poisoned


@pytest.mark.parametrize(("count", "target"), [(30, "cpu"), (31, "reference"), (80, "reference")])
def test_a_map_of_more_operands_than_the_driver_holds(count, target):
    b = fissile.Builder()
    inputs = [b.input(f"x{i}", (4, 5)) for i in range(count)]
    model = fissile.compile(b.build(b.map(lambda *x: sum(x[1:], x[0]), *inputs)), threads=1)
    found = model.run({f"x{i}": np.full((4, 5), i, "float32") for i in range(count)})["output"]
    assert_same(found, np.full((4, 5), sum(range(count)), "float32"))
    assert [step.target for step in model.report.steps] == [target]


@pytest.mark.parametrize("options", [{"memory": "min"}, {"split": "h:1,1"}])
def test_a_cut_mean_of_float16_does_not_overflow(options):
    b = fissile.Builder()
    graph = b.build(b.reduce("mean", b.relu(b.input("x", (1, 2, 30, 30), "float16")), (2, 3)))
    model = fissile.compile(graph, threads=1, **options)
    assert (
        model.run(np.full((1, 2, 30, 30), 200, "float16"))["output"].ravel().tolist() == [200] * 2
    )


@pytest.mark.parametrize("side", [3, 30])
def test_a_mean_of_bytes_does_not_wrap(side):
    b = fissile.Builder()
    graph = b.build(b.reduce("mean", b.input("x", (2, side, side), "uint8"), (1, 2)))
    found = fissile.compile(graph, threads=1).run(np.full((2, side, side), 200, "uint8"))
    assert_same(found["output"], np.full((2, 1, 1), 200, "uint8"))


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "padding", "groups"),
    [(1024, 256, 1, 0, 1), (30, 12, 1, (7, 2), 1), (5, 10, 2, (1, -3), 1), (32, 16, 1, 8, 4)],
)
def test_a_transposed_window_with_a_long_stride(kernel, stride, dilation, padding, groups):
    b = fissile.Builder()
    weights = np.random.default_rng(0).normal(size=(4, 1, kernel))
    geometry = {"stride": stride, "dilation": dilation, "padding": [padding], "groups": groups}
    graph = b.build(b.conv_transpose(b.input("x", (1, 4, 37)), weights, **geometry))
    model, feeds = fissile.compile(graph, threads=3), feeds_for(graph)
    assert_same_outputs(run_poisoned(model, feeds), interpret(graph, feeds))


def test_a_long_signal_runs_in_narrow_strips():
    b, rng = fissile.Builder(), np.random.default_rng(0)
    x = b.conv(b.input("x", (1, 1, 50_000)), rng.normal(size=(8, 1, 3)), padding=1)
    graph = b.build(b.conv(b.relu(x), rng.normal(size=(1, 8, 3)), padding=1))
    model, feeds = fissile.compile(graph, threads=1, memory="min"), feeds_for(graph)
    assert model.report.arena_bytes <= 512
    assert_same_outputs(run_poisoned(model, feeds), interpret(graph, feeds))
