"""The worked example, found through its entry point by a process that never imports it."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import fissile
from fissile import extend
from tests.support.answers import assert_same

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "extension"
SCRIPT = """
import json, sys, numpy, fissile
model = fissile.compile("model.onnx", threads=2, split="h:1,1", devices=["blas"])
numpy.save("y.npy", model.run({"x": numpy.load("x.npy")})["y"])
print(json.dumps([(step.target, step.kernel) for step in model.report.steps]))
"""


def run_with(folder, entries, *arguments):
    """As if a package with these entry points had been installed."""
    info = folder / "some_package-1.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: some-package\nVersion: 1\n")
    lines = (f"[{g}]\n{k} = {v}\n" for g, named in entries.items() for k, v in named.items())
    (info / "entry_points.txt").write_text("".join(lines))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (folder, EXAMPLE)))}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_package_adds_an_op_a_kernel_and_a_target(tmp_path):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(1, 3, 20, 8)).astype("f4"), rng.normal(size=(8, 5)).astype("f4")
    nodes = [
        helper.make_node("RowDifference", ["x"], ["d"], domain="com.example", distance=2),
        helper.make_node("Relu", ["d"], ["r"]),
        helper.make_node("MatMul", ["r", "w"], ["y"]),
    ]
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("x", x.shape), ("y", None))
    ]
    graph = helper.make_graph(nodes, "edges", *ends, [numpy_helper.from_array(w, "w")])
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("com.example", 1)]
    model = helper.make_model(graph, opset_imports=opsets)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    np.save(tmp_path / "x.npy", x)
    entries = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    done = run_with(tmp_path, entries, "-c", SCRIPT)
    assert done.returncode == 0, done.stderr
    assert_same(np.load(tmp_path / "y.npy"), np.maximum(x[:, :, 2:] - x[:, :, :-2], 0) @ w)
    steps = json.loads(done.stdout)
    assert steps.count(["cpu", "row difference"]) == 2
    assert ["blas", "sgemm"] in steps
    assert "BLAS" in run_with(tmp_path, entries, "-m", "fissile", "devices").stdout


def test_an_extension_that_cannot_be_loaded_is_named(tmp_path):
    entries = {"fissile.extensions": {"broken": "no_such_module"}}
    done = run_with(tmp_path, entries, "-m", "fissile", "devices")
    assert done.returncode == 2
    assert "the extension 'broken'" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("name", ["cpu", "two words", "a:b"])
def test_a_targets_name_must_be_new_and_plain(name):
    with pytest.raises(fissile.InputError, match="target"):
        extend.target(type("Mine", (extend.Target,), {"name": name}))
