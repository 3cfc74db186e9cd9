"""Telling formats apart, and completing shapes."""

import io
import zipfile

import numpy as np
import pytest
from onnx.helper import make_node

from fissile.errors import InputError, ModelError
from fissile.formats.load import load, resolve_shapes
from fissile.ops.builder import Builder
from tests.support.onnx_files import info, make_model


def model_with(**shapes):
    model = make_model([make_node("Sum", list(shapes), ["y"])], {})
    model.graph.input.extend(info(name, shape=shape) for name, shape in shapes.items())
    return model


def checkpoint():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("model/data.pkl", b"\x80\x02")
    return buffer.getvalue()


def test_every_form_of_a_model_loads(tmp_path):
    model, path, b = model_with(x=(2, 3)), tmp_path / "modèle sans suffixe", Builder()
    path.write_bytes(model.SerializeToString())
    graph = b.build({"y": b.relu(b.input("x", (2, 3)))})
    for source in (model, path, str(path), path.read_bytes(), graph):
        assert resolve_shapes(load(source), None) == {"x": (2, 3)}
        assert list(load(source).outputs) == ["y"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (checkpoint(), "PyTorch checkpoint"),
        (b"\x93NUMPY\x01\x00", "NumPy array"),
        (b"a few words of text", "not ONNX or TFLite"),
        (model_with(x=(1,)).SerializeToString()[:30], "cut short"),
    ],
    ids=["empty", "pointer", "checkpoint", "array", "text", "truncated"],
)
def test_a_file_that_is_no_model_is_explained(tmp_path, contents, message):
    (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(ModelError, match=f"model.onnx' .*{message}"):
        load(tmp_path / "model.onnx")


def test_what_is_no_file_is_explained(tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        load(tmp_path / "absent.onnx")
    with pytest.raises(ModelError, match="is a folder"):
        load(tmp_path)
    with pytest.raises(InputError, match="not int"):
        load(3)


def test_a_symbolic_size_follows_another_input_or_is_one_if_it_leads():
    source = load(model_with(a=("batch", "n"), b=("batch", "n"), c=(None, 4)))
    given = {"a": np.array([2, 5])}
    assert resolve_shapes(source, given) == {"a": (2, 5), "b": (2, 5), "c": (1, 4)}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (None, r"symbolic shape \[batch, 3, width\]"),
        ({"z": (1,)}, "no input 'z'"),
        ({"x": (1, 4, 5)}, r"needs the shape \[batch, 3, width\], not \[1, 4, 5\]"),
        ({"x": (3, 5)}, "needs the shape"),
        ({"x": (1, 3, -5)}, "negative"),
        ({"x": (1, 3, 2.5)}, "whole numbers"),
        ([(1, 3, 5)], "must map"),
    ],
)
def test_a_shape_that_does_not_suit_is_refused(shapes, message):
    with pytest.raises(InputError, match=message):
        resolve_shapes(load(model_with(x=("batch", 3, "width"))), shapes)


def test_an_input_without_a_rank_takes_any_shape_but_needs_one():
    source = load(model_with(x=None))
    assert resolve_shapes(source, {"x": (2, 2)}) == {"x": (2, 2)}
    with pytest.raises(InputError, match="no declared shape"):
        resolve_shapes(source, None)
