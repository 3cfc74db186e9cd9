"""No output of a command replaces one of its inputs."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image


@pytest.mark.parametrize(
    "line",
    [
        "bench m.onnx --trace m.onnx",
        "bench m.onnx image=x.npy --trace ./x.npy",
        "bench outside.onnx --trace weights.bin",
        "inspect m.onnx --html link",
        "inspect m.onnx image=x.npy --html x.npy",
        "rewrite m.onnx -o m.onnx",
        "run m.onnx x.npy -o features=x.npy",
        "run m.onnx x.png -o x.png",
        "run m.onnx x.png --labels names.npy -o names.npy",
        "build model.h -o .",
    ],
)
def test_an_output_that_is_an_input_is_refused(cli, network, line):
    for name in ("m.onnx", "model.h"):
        shutil.copy(network, name)
    apart = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(onnx.load(network), "outside.onnx", **apart)
    Path("link").symlink_to("m.onnx")
    Path("names.npy").write_text("cat")
    np.save("x.npy", np.ones((1, 3, 16, 12), np.float32))
    Image.new("RGB", (12, 16)).save("x.png")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "would overwrite the input" in cli(*line.split(), status=2).err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
