"""A model with open sizes builds its programs once."""

import numpy as np
import onnx
import pytest

import fissile
from fissile.ir.interpret import interpret
from fissile.targets.opencl.writer import Family, GroupSizes
from tests.support.answers import assert_same_outputs
from tests.support.devices import opencl_device, targets_of
from tests.support.graphs import feeds_for

IMAGES = """
    (float[1, 3, h, w] x) => (float[1, 5] y, float[1, 8, m, n] z) <float[4] twice = {1, 1, 2, 2}> {
        a = Conv <strides = [2, 2], auto_pad = "SAME_UPPER"> (x, w8x3x3x3)
        b = InstanceNormalization(a, w8, w8)
        c = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (b)
        d = Conv <pads = [1, 1, 1, 1]> (c, w8x8x3x3)
        z = Resize(d, , twice)
        e = GlobalAveragePool(c)
        f = Flatten(e)
        y = MatMul(f, w8x5)
    }"""
SEQUENCES = """
    (float[1, n, 8] x) => (float[1, n, 8] y, float[1, n, n] z) {
        q = MatMul(x, w8x8)
        k = Transpose <perm = [0, 2, 1]> (x)
        scores = MatMul(q, k)
        shares = Softmax(scores)
        mixed = MatMul(shares, x)
        y = LayerNormalization(mixed, w8)
        z = MatMul(y, k)
    }"""


def parsed(text):
    """A name such as `w8x5` stands for random weights of that shape."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> net {text}')
    rng = np.random.default_rng(0)
    for name in sorted({x for node in model.graph.node for x in node.input if x.startswith("w")}):
        weights = rng.normal(size=[int(n) for n in name[1:].split("x")]).astype("f4") / 2
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


@pytest.mark.parametrize("cooperative", [0, 64])
@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        (IMAGES, [(1, 3, *size) for size in ((21, 29), (30, 56), (9, 131), (70, 45), (6, 300))]),
        (SEQUENCES, [(1, n, 8) for n in (70, 64, 65, 131, 300)]),
    ],
    ids=["images", "sequences"],
)
def test_a_new_size_builds_no_program(monkeypatch, text, shapes, cooperative):
    device = opencl_device()
    import pyopencl

    monkeypatch.setattr(device, "group_sizes", dict.fromkeys(Family, GroupSizes(8, cooperative)))
    source, built, program = parsed(text), [], pyopencl.Program
    model = fissile.compile(source, devices=["opencl"], threads=1)
    for shape in shapes:
        graph = fissile.read(source, {"x": shape})
        assert_same_outputs(model.run(feeds_for(graph)), interpret(graph, feeds_for(graph)))
        assert targets_of(model) == {"opencl"}
        assert not built, shape
        monkeypatch.setattr(pyopencl, "Program", lambda *x: built.append(x) or program(*x))
