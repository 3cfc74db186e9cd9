import numpy as np
import pytest

import fissile
from fissile.cli.compare.difference import difference
from fissile.cli.compare.oracle import last_rounding, may_round_input
from fissile.ops.pool import MaxPool
from tests.support.onnx_files import one_node


@pytest.mark.parametrize("options", [[], ["--split", "w:1,2", "--memory", "min"]])
def test_a_sound_model_passes(cli, network, options):
    assert "gives the reference's answers" in cli("check", network, *options).out


def test_the_first_node_that_differs_is_named(cli, monkeypatch):
    b = fissile.Builder()
    x = b.input("x", (1, 4, 8, 8))
    with b.named("before"):
        y = b.tanh(x)
    with b.named("culprit"):
        y = b.max_pool(y, 3, stride=1, padding=1)
    with b.named("after"):
        y = b.sigmoid(b.add(x, y))
    fissile.write(b.build(y), "model.onnx")
    sound = MaxPool.evaluate
    monkeypatch.setattr(MaxPool, "evaluate", lambda op, x: sound(op, x) + np.float32(0.01))
    np.save("x.npy", np.ones((1, 4, 8, 8), np.float32))
    assert "differs is 'culprit" in cli("check", "model.onnx", "x.npy", status=1).out


@pytest.mark.parametrize("level", [1, 4])
def test_a_product_that_may_round_its_input_is_known(level):
    inputs = np.ones((2, 256), "f"), np.ones((256, 8, 16), "uint8"), np.ones(2048, "f")
    sizes = {"K": 256, "N": 256, "block_size": 32, "accuracy_level": level}
    model, _ = one_node("MatMulNBits", *inputs, domain="com.microsoft", **sizes)
    assert any(map(may_round_input, fissile.read(model).nodes)) == (level == 4)


def test_a_rounding_on_the_way_is_named():
    b = fissile.Builder()
    x = b.input("x", (4,))
    of_input = b.cast(b.cast(x, "int32"), "float32")
    whole = b.cast(b.tanh(x), "int32")
    assert last_rounding(of_input.producer) is None
    assert last_rounding(b.tanh(b.cast(whole, "float32")).producer) is whole.producer


@pytest.mark.parametrize(
    ("found", "expected", "same"),
    [
        ([100, 0.009], [100, 0.0], True),
        ([100, 0.011], [100, 0.0], False),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], True),
        ([np.nan], [1.0], False),
        ([1.0], [np.nan], False),
        ([np.inf, 2], [np.inf, 1], False),
        ([2**60 + 1], [2**60], False),
        ([True], [False], False),
        ([1], [1.0], False),
        ([[1.0]], [1.0], False),
        (1.0, 1.0, True),
        ([], [], True),
    ],
)
def test_what_counts_as_the_same(found, expected, same):
    assert difference(np.array(found), np.array(expected)).is_same == same
