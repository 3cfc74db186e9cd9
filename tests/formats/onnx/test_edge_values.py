"""Rules at the edges of their inputs and attributes, against ONNX Runtime."""

import numpy as np
import pytest

import fissile
from tests.support.answers import assert_same
from tests.support.onnx_files import assert_as_peer, one_node, parsed, run

F, NAN = np.float32, np.float32("nan")
X = np.random.default_rng(0).normal(size=(1, 3, 4)).astype(F)
ONES, SCALE, ZERO = np.ones(4, F), F(1), np.uint8(0)
CONTRIB = {"domain": "com.microsoft"}
CEIL = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}

CASES = {
    "NaN low": one_node("Clip", X, NAN, F(0.5)),
    "NaN high, fed": one_node("Clip", X, F(0), NAN, fed=3),
    "only padding": one_node("MaxPool", X[..., :2], kernel_shape=[2], dilations=[3], pads=[1, 1]),
    "empty axis": one_node("ConvTranspose", X[..., :0], np.ones((3, 4, 3), F), X[0, 0]),
    "skip": one_node("SkipLayerNormalization", X, X, ONES, outputs=4, **CONTRIB),
    "skip RMS": one_node("SkipSimplifiedLayerNormalization", X, X, ONES, outputs=4, **CONTRIB),
    "RMS": one_node("SimplifiedLayerNormalization", X, ONES, outputs=2),
    "infinite mask": one_node(
        "MultiHeadAttention",
        *(X, X, X, None, np.int32([[1, 0, 1]])),
        num_heads=2,
        mask_filter_value=-np.inf,
        **CONTRIB,
    ),
    "stated defaults": one_node(
        "RotaryEmbedding",
        *(X, np.int64([[0, 2, 1]]), X[0, :, :2], X[0, :, 2:]),
        scale=1.0,
        is_packed_batching=0,
        **CONTRIB,
    ),
    "overhang": one_node(
        "QLinearAveragePool",
        *(np.full((1, 1, 3, 3), 80, "u1"), SCALE, ZERO, SCALE, ZERO),
        **CEIL,
        **CONTRIB,
    ),
    "no opset": (parsed("(float[1,3,4] x) => (float[] y) {y = com.microsoft.Gelu(x)}"), {"x": X}),
}


@pytest.mark.parametrize("name", CASES)
def test_as_onnx_runtime(name):
    assert_as_peer(*CASES[name])


@pytest.mark.parametrize("trips", ['""', "most"])
def test_a_loop_without_a_condition_is_ended_by_its_body(trips):
    model = parsed(f"""(float x) => (float y) <int64 most = {{1000}}, float end = {{100}}> {{
        y = Loop({trips}, "", x) <body = b (int64 i, bool go, float v) => (bool on, float w) {{
            w = Add(v, v) on = Less(w, end)}}>}}""")
    assert run(model, {"x": np.array(3, F)})["y"] == 192


def test_a_large_mean_does_not_cancel_the_variance():
    x = X.reshape(1, 1, 3, 4) + F(10_000)
    centred = x.astype("d") - x.astype("d").mean()
    found = run(*one_node("MeanVarianceNormalization", x))["y0"]
    assert_same(found, (centred / centred.std()).astype(F))


def test_a_resize_with_too_many_taps_is_refused():
    model, _ = one_node("Resize", X, None, None, np.int64([1, 3, 2 * 10**9]), mode="linear")
    with pytest.raises(fissile.UnsupportedError, match="taps"):
        fissile.compile(model)


def test_placeholder_size_names_tie_no_sizes_together():
    model = parsed("(float[None,None] x, float[None,1] z) => (float[] y) {y = Add(x, z)}")
    assert [x.shape for x in fissile.read(model, {"x": (1, 5)}).inputs] == [(1, 5), (1, 1)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("devices", ["cpu", "reference"])
def test_a_log_probability_near_zero_keeps_its_digits(dtype, devices):
    x = np.array([[0, -20, -21], [-60, 0, -np.inf], [3, 3, -30]], dtype)
    model, feeds = one_node("LogSoftmax", x)
    (found,) = fissile.compile(model.SerializeToString(), devices=devices).run(feeds).values()
    wanted = [-np.exp(-20) - np.exp(-21), -np.exp(-60), -np.log(2)]
    np.testing.assert_allclose(found.max(1), wanted, rtol=1e-5)


def test_sampling_gathers_whole_pixels():
    image, grid = np.ones((1, 32, 9, 9), F), np.zeros((1, 12, 12, 2), F)
    model, _ = one_node("GridSample", image, grid, fed=2)
    steps = fissile.compile(model.SerializeToString()).report.steps
    assert [step.kernel for step in steps].count("transpose") == 2
