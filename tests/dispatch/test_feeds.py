"""Arrays as people have them: the right answer, or an error that names the cause."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import fissile
from fissile.dispatch.feeds import take_inputs
from fissile.formats.source import TensorInfo
from fissile.ir.types import Quantization

X = np.arange(24, dtype=np.float32).reshape(1, 4, 6) - 9


@pytest.fixture(scope="module")
def model():
    b = fissile.Builder()
    return fissile.compile(b.build({"y": b.relu(b.input("x", (1, 4, 6)))}), threads=1)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


class Tracked:
    """Like a PyTorch tensor with a gradient, it gives no array until it is detached."""

    def __array__(self, *_, **__):
        raise RuntimeError("it requires grad")

    def detach(self):
        return SimpleNamespace(cpu=lambda: X)


@pytest.mark.parametrize(
    "given",
    [
        np.asfortranarray(X),
        np.repeat(X, 2, axis=2)[:, :, ::2],
        X.astype(">f4"),
        X.astype(np.float64),
        read_only(X),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape),
        X[0],
        Tracked(),
        X.astype(int).tolist(),
    ],
)
def test_any_form_of_the_same_numbers(model, given):
    np.testing.assert_array_equal(model.run({"x": given})["y"], np.maximum(X, 0))


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, r"'x' \(float32\[1x4x6\]\) is missing"),
        ({"x": X, "z": X}, "no input 'z'"),
        ({"x": X.reshape(1, 6, 4)}, r"'x'.*1, 4, 6.*1, 6, 4"),
        ({"x": X.astype(np.uint8)}, r"'x' must be float32\[1x4x6\], but uint8\[1x4x6\] came"),
        ({"x": "cat.png"}, "'x' must be float32"),
        ({"x": [[1], [2, 3]]}, "'x' is no array"),
    ],
)
def test_wrong_inputs(model, feeds, message):
    with pytest.raises(fissile.InputError, match=message):
        model.run(feeds)


def test_many_missing_inputs_make_a_short_error():
    info = TensorInfo(("batch", 3, "length"), X.dtype)
    wanted = r"\(float32\[batch, 3, length\]\) is missing; missing too: 'past1'.* and 51 more\."
    with pytest.raises(fissile.InputError, match=wanted) as caught:
        take_inputs({}, {f"past{i}": info for i in range(60)})
    assert len(str(caught.value)) < 300


def test_memory_mapped_files(model, tmp_path):
    np.save(tmp_path / "x.npy", X)
    out = {"y": np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float32, X.shape)}
    assert model.run({"x": np.load(tmp_path / "x.npy", mmap_mode="r")}, out)["y"] is out["y"]
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), np.maximum(X, 0))


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"z": X.copy()}, "no output 'z'"),
        ({"y": X[0].copy()}, "must be an array of float32"),
        ({"y": X.astype(np.float64)}, "float64"),
        ({"y": read_only(X)}, "writeable"),
        ({"y": np.asfortranarray(X)}, "C-contiguous"),
        ({"y": X}, "shares memory"),
    ],
)
def test_outputs_that_are_unsafe_to_write(model, out, message):
    with pytest.raises(fissile.InputError, match=message):
        model.run({"x": X}, out)


@pytest.mark.parametrize(
    ("given", "message"),
    [("cat.png", "text came"), (None, "a Python object came"), (X.astype(np.uint8), "scale it")],
)
def test_what_came_is_named_plainly(model, given, message):
    with pytest.raises(fissile.InputError, match=message):
        model.run({"x": given})


def test_shapes_must_be_named():
    b = fissile.Builder()
    with pytest.raises(fissile.InputError, match="shapes must map"):
        fissile.compile(b.build(b.relu(b.input("x", (2, 3)))), shapes=np.array([2, 3]))


class Narrow(Tracked):
    """Like a PyTorch tensor of bfloat16, it gives no array until it is widened."""

    dtype = "torch.bfloat16"

    def detach(self):
        return SimpleNamespace(cpu=lambda: self)

    def float(self):
        return X


@pytest.mark.parametrize("given", [Narrow(), X.astype(ml_dtypes.bfloat16)])
def test_bfloat16_is_widened(model, given):
    np.testing.assert_array_equal(model.run(given)["y"], np.maximum(X, 0))


@pytest.mark.parametrize(
    ("grid", "given", "advice"),
    [
        (None, np.array([300]), "do not fit in int8"),
        (None, np.array([0.5]), "np.rint(x).astype('int8')"),
        (Quantization((0.5,), (-3,)), np.array([100], np.uint8), "stored ones, give x.astype("),
        (Quantization((0.5,), (-3,)), np.array([1.0]), "np.clip(np.rint(x / 0.5) + -3, -128, 127)"),
    ],
)
def test_a_refused_type_comes_with_the_reason(grid, given, advice):
    with pytest.raises(fissile.InputError) as caught:
        take_inputs(given, {"x": TensorInfo((1,), np.dtype(np.int8), grid)})
    assert advice in str(caught.value)
