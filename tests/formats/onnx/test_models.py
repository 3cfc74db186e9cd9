"""Real models and the hard cases, read and interpreted."""

import numpy as np
import pytest

from fissile.formats.load import load
from tests.support.answers import assert_same_outputs
from tests.support.files import case_names, load_case, model_path
from tests.support.onnx_files import assert_as_peer, run

MODELS = {
    "mnist": {},
    "fastestdet": {},
    "ultraface_rfb_320": {},
    "yunet_n_dynamic": {"batch": 2, "height": 64, "width": 96},
    "dtln_1": {},
    "gtcrn": {},
    "mobilenetv3": {},
    "unet": {"H": 24, "W": 36},
    "minilm": {"batch_size": 2, "sequence_length": 9},
}


@pytest.mark.parametrize("name", case_names(".onnx"))
def test_a_case_gives_its_expected_outputs(name):
    path, feeds, expected = load_case(name)
    assert_same_outputs(run(path, feeds), expected)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_answers_as_onnx_runtime_does(name):
    path, rng, feeds = model_path(f"{name}.onnx"), np.random.default_rng(0), {}
    for key, declared in load(path).inputs.items():
        shape = [MODELS[name].get(size, size) for size in declared.shape]
        feeds[key] = (rng.random(shape) * 2).astype(declared.dtype)
    assert_as_peer(path, feeds)
