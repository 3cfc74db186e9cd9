"""`precision="bf16"`."""

import ml_dtypes
import numpy as np
import pytest

import fissile
from fissile.api import dispatcher_of
from fissile.ir.interpret import interpret
from fissile.targets.cpu.tiling.narrow import narrowed
from tests.support.answers import assert_same
from tests.support.files import model_path
from tests.support.running import run_poisoned

RANDOM = np.random.default_rng(0)
LAYERS = {
    "matmul": ((9, 150), (150, 131), lambda b, x, w: b.matmul(x, w)),
    "direct": ((1, 48, 9, 9), (43, 48, 3, 3), lambda b, x, w: b.conv(x, w, stride=2)),
    "pointwise": ((1, 2000, 3, 5), (10, 2000, 1, 1), lambda b, x, w: b.conv(x, w)),
    "winograd": ((1, 48, 20, 20), (43, 48, 3, 3), lambda b, x, w: b.conv(x, w)),
}


def packed_bytes(model):
    return dispatcher_of(model).engine.weights.packed


def layer(name, rounded):
    shape, weights, make = LAYERS[name]
    b, w = fissile.Builder(), RANDOM.normal(size=weights).astype("f")
    w = w.astype(ml_dtypes.bfloat16).astype("f") if rounded else w
    return b.build(make(b, b.input("x", shape), w)), {"x": RANDOM.normal(size=shape).astype("f")}


def error(found, expected):
    return max(abs(found[name] - x).max() / abs(x).max() for name, x in expected.items())


@pytest.mark.parametrize("isa", ["host", "avx2", "portable"])
@pytest.mark.parametrize("name", ["matmul", "direct", "pointwise"])
def test_weights_that_bf16_holds_lose_nothing(name, isa, monkeypatch):
    monkeypatch.setenv("FISSILE_ISA", isa)
    graph, feeds = layer(name, rounded=True)
    model, full = (fissile.compile(graph, threads=2, precision=p) for p in ("bf16", "f32"))
    assert_same(run_poisoned(model, feeds)["output"], interpret(graph, feeds)["output"])
    assert packed_bytes(model) <= packed_bytes(full) / 2 + 64


@pytest.mark.parametrize("name", LAYERS)
def test_other_weights_are_rounded(name):
    graph, feeds = layer(name, rounded=False)
    model = fissile.compile(graph, threads=1, precision="bf16")
    assert any(s.kernel.startswith(name) and "bf16" in s.kernel for s in model.report.steps)
    assert 1e-4 < error(model.run(feeds), interpret(graph, feeds)) < 2e-2


def test_rounding_keeps_what_is_finite_and_what_is_not():
    weights = np.float32([np.finfo("f").max, -np.inf, np.nan, 1 + 3 * 2**-8])
    found = narrowed(weights, 4).view(ml_dtypes.bfloat16).astype("f")
    largest = float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)
    np.testing.assert_array_equal(found, [largest, -np.inf, np.nan, 1 + 2**-6])


@pytest.mark.parametrize("name", ["dtln_1", "resnet18"])
def test_real_models_keep_their_answers_in_half_the_weights(name):
    path = model_path(f"{name}.onnx")
    model, full = (fissile.compile(path, threads=1, precision=p) for p in ("bf16", "f32"))
    shapes = {x.name: x.shape for x in dispatcher_of(model).current_plan().graph.inputs}
    feeds = {name: RANDOM.uniform(size=shape).astype("f") for name, shape in shapes.items()}
    assert error(model.run(feeds), full.run(feeds)) < 2e-2
    assert packed_bytes(model) < 0.55 * packed_bytes(full)
