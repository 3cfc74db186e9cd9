"""What the ops mean, as `Builder` spells them, against NumPy and plain loops."""

import numpy as np
import pytest

from fissile.errors import ModelError
from fissile.ir.interpret import interpret
from fissile.ir.types import INT8, Quantization, TensorType
from fissile.ops.builder import Builder
from tests.support.answers import assert_same

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 4, 5, 6)).astype("float32")
ROW = RNG.normal(size=6).astype("float32")
GAIN = np.array([1, 2, 3, 4], "float32")
PADS = [(0, 0), (1, 0), (6, 2), (0, 7)]


def run(build):
    b = Builder()
    return interpret(b.build(build(b, b.input("x", X.shape))), {"x": X})["output"]


SAME_AS_NUMPY = {
    "broadcast": (lambda b, x: b.div(b.sub(1, x), ROW), (1 - X) / ROW),
    "clip": (lambda b, x: b.clip(x, -0.5, 1), X.clip(-0.5, 1)),
    "cast": (lambda b, x: b.cast(b.mul(x, 100), "int8"), (X * 100).clip(-128, 127).astype("int8")),
    "batch norm": (
        lambda b, x: b.batch_norm(x, GAIN, GAIN, -GAIN, 4 + 0 * GAIN, epsilon=0),
        ((X.T + GAIN[:, None]) / 2 * GAIN[:, None] + GAIN[:, None]).T,
    ),
    "matrix by vector": (lambda b, x: b.matmul(x, ROW), X @ ROW),
    "vector by matrix": (lambda b, x: b.matmul(ROW[:5], x), ROW[:5] @ X),
    "mean": (lambda b, x: b.reduce("mean", x, (-1, 1), keep_dims=False), X.mean((1, 3))),
    "argmax": (lambda b, x: b.reduce("argmax", x, 2), X.argmax(2, keepdims=True)),
    "softmax": (lambda b, x: b.softmax(x, 1), np.exp(X) / np.exp(X).sum(1, keepdims=True)),
    "reversed slice": (lambda b, x: b.slice(x, -1, 4, None, -2), X[..., 4::-2]),
    "empty slice": (lambda b, x: b.slice(x, 1, 3, 1), X[:, 3:1]),
    "split and concat": (
        lambda b, x: b.concat(b.split(x, [1, 0, 3], 1)[::-1], 1),
        X[:, [1, 2, 3, 0]],
    ),
    "gather one": (lambda b, x: b.gather(x, -1, 2), X[:, :, -1]),
    "gather many": (lambda b, x: b.gather(x, [[0, -2]], 3), X.take([[0, -2]], 3)),
    "nearest": (lambda b, x: b.resize(x, (10, 6)), X.repeat(2, 2)),
    "max pool": (lambda b, x: b.max_pool(x, (5, 2)), X.reshape(2, 4, 1, 5, 3, 2).max((3, 5))),
    "blocks and back": (
        lambda b, x: b.space_to_depth(b.depth_to_space(x, 2), 2),
        X,
    ),
    **{
        f"pad {mode}": (lambda b, x, mode=mode: b.pad(x, PADS, mode=mode), np.pad(X, PADS, mode))
        for mode in ("constant", "edge", "reflect", "wrap")
    },
}


@pytest.mark.parametrize("name", SAME_AS_NUMPY)
def test_same_as_numpy(name):
    build, expected = SAME_AS_NUMPY[name]
    assert_same(run(build), expected)


def test_a_convolution_is_its_loops():
    weights, bias = RNG.normal(size=(6, 2, 3, 2)), RNG.normal(size=6)
    geometry = {"stride": (2, 1), "dilation": (1, 2), "padding": [(1, 2), 1], "groups": 2}
    found = run(lambda b, x: b.conv(x, weights, bias, **geometry))
    padded, expected = np.pad(X, [(0, 0), (0, 0), (1, 2), (1, 1)]), np.empty((2, 6, 3, 6), "f")
    for n, c, y, x in np.ndindex(expected.shape):
        group = c // 3 * 2
        seen = padded[n, group : group + 2, 2 * y : 2 * y + 3, x : x + 3 : 2]
        expected[n, c, y, x] = (seen * weights[c]).sum() + bias[c]
    assert_same(found, expected)


def test_a_transposed_convolution_is_the_adjoint():
    weights, other = RNG.normal(size=(4, 3, 3, 3)), RNG.normal(size=(2, 6, 9, 11))
    geometry = {"stride": 2, "padding": 1, "groups": 2}
    spread = run(lambda b, x: b.conv_transpose(x, weights, **geometry))
    gathered = run(lambda b, x: b.conv(b.constant(other), weights, **geometry))
    assert (spread * other).sum() == pytest.approx((gathered * X).sum(), rel=1e-4)


def test_a_constant_is_a_copy():
    array = np.ones(3, "float32")
    value = Builder().constant(array)
    array[0] = 7
    assert value.array.tolist() == [1, 1, 1]


def test_sizes_may_be_numpy_integers():
    def build(one):
        return lambda b, x: b.reduce("sum", b.max_pool(x, one + one, stride=one, padding=one), one)

    assert_same(run(build(np.int64(1))), run(build(1)))


@pytest.mark.parametrize("axis", [0, 1])
def test_parts_joined_again_keep_their_scales(axis):
    b, scales = Builder(), Quantization((0.1, 0.2, 0.3), (1, 2, 3), axis=1)
    x = b.add_input("x", TensorType((3, 3), INT8, quantization=scales))
    assert b.concat(b.split(x, [1, 2], axis), axis).type == x.type


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda b, x: b.add(x, np.ones(5)), "do not broadcast"),
        (lambda b, x: b.reshape(x, (7, -1)), "do not fit"),
        (lambda b, x: b.transpose(x, (0, 1, 2, 2)), "does not permute"),
        (lambda b, x: b.softmax(x, 4), "axis 4 does not exist"),
        (lambda b, x: b.max_pool(x, 7), "larger than the padded input"),
        (lambda b, x: b.conv(x, np.ones((2, 4, 3))), "rank"),
        (lambda b, x: b.conv(x, np.ones((2, 4, 1, 1)), padding="full"), "not a way to pad"),
        (lambda b, x: b.matmul(x, np.ones((5, 2))), "inner sizes"),
        (lambda b, x: b.reduce("median", x), "not a kind of reduction"),
        (lambda b, x: b.split(x, [1, 1], 1), "do not add up"),
        (lambda b, x: b.input("y", (1, "N")), "needs fixed sizes"),
        (lambda b, x: b.input("y", (1,), "complex64"), "not supported"),
        (lambda b, x: b.cast(x, "float33"), "not an element type"),
        (lambda b, x: b.reduce(x, "mean"), "not a kind of reduction"),
        (lambda b, x: b.map("relu", x), "a function first"),
        (lambda b, x: b.map(lambda a: a), "needs a tensor"),
        (lambda b, x: b.map(np.exp, x), "cannot call its function"),
        (lambda b, x: b.map(lambda a: 1.0, x), "must return an expression"),
        (lambda b, x: b.mul(b.cast(x, "uint8"), 0.5), "uint8 cannot hold 0.5"),
        (lambda b, x: b.map(lambda a: a.cast("int32") * 0.5, x), "int32 cannot hold 0.5"),
        (lambda b, x: b.add(b.cast(x, "uint8"), [300] * 6), "uint8 cannot hold 300"),
        (lambda b, x: b.clip(b.cast(x, "int32"), 0, np.inf), "int32 cannot hold inf"),
        (lambda b, x: b.conv(b.cast(x, "uint8"), -np.ones((1, 4, 1, 1))), "cannot hold -1"),
        (lambda b, x: b.pad(b.cast(x, "int8"), PADS, fill=200), "int8 cannot hold 200"),
        (lambda b, x: b.gather(x, [0.5, 1]), "int64 cannot hold 0.5"),
        (lambda b, x: b.sigmoid(b.cast(x, "int32")), "needs floats"),
        (lambda b, x: b.add(x, None), "needs real numbers"),
        (lambda b, x: b.constant([[1], [1, 2]]), "differ in length"),
        (lambda b, x: b.max_pool(x, 2, padding=[(1, 1, 1), 0]), "one amount, or a pair"),
        (lambda b, x: b.build([x]), "a dict of them"),
        (lambda b, x: b.build(b.relu(Builder().input("z", (1,)))), "another Builder"),
    ],
)
def test_mistakes_are_named(build, cause):
    with pytest.raises(ModelError, match=cause):
        run(build)
