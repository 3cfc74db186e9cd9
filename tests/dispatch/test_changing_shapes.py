"""From the third size on, a model generates no code and packs no weights."""

import numpy as np
import pytest

import fissile
from fissile.api import dispatcher_of
from tests.support.answers import assert_same_outputs
from tests.support.files import model_path
from tests.support.onnx_files import run_peer

RANDOM = np.random.default_rng(0)
IMAGES = [(1, 3, 64, 64), (1, 3, 96, 64), (1, 3, 64, 160), (1, 3, 224, 288), (1, 3, 192, 320)]
SIZES = {
    "denoiser": [(1, 3, 20, 20), (1, 3, 37, 20), (1, 3, 9, 131), (1, 3, 150, 300)],
    "unet": IMAGES,
    "yunet_n_dynamic": IMAGES,
    "minilm": [(1, 64), (1, 100), (1, 8), (1, 128), (1, 117)],
    "resnet18": [(n, 3, 224, 224) for n in (1, 2, 5, 3)],
}


def feeds_for(model, shape):
    if "input_ids" not in model.inputs:
        return {"input": RANDOM.uniform(size=shape).astype("f")}
    return {
        "input_ids": RANDOM.integers(1000, 9000, shape),
        "attention_mask": np.broadcast_to(np.arange(shape[1]) < shape[1] - 2, shape).astype(int),
        "token_type_ids": np.zeros(shape, int),
    }


@pytest.mark.parametrize("name", SIZES)
def test_later_sizes_share_code_and_weights(name):
    path, (first, second, *later) = model_path(f"{name}.onnx"), SIZES[name]
    model = fissile.compile(path, threads=2)
    for shape in (first, second):
        model.run(feeds_for(model, shape))
    loader, weights = dispatcher_of(model).engine.loader, dispatcher_of(model).engine.weights
    functions = len(loader)
    for shape in later:
        feeds, before = feeds_for(model, shape), weights.packed
        assert_same_outputs(model.run(feeds), run_peer(path, feeds))
        assert len(loader) == functions, shape
        # All that is new are the tables that grow with the input: of positions, or of a resize.
        assert weights.packed - before < 0.01 * before, shape


def test_batches_of_sentences_share_code_too():
    path = model_path("minilm.onnx")
    model = fissile.compile(path, threads=2)
    for shape in ((2, 9), (3, 21)):
        model.run(feeds_for(model, shape))
    functions, feeds = len(dispatcher_of(model).engine.loader), feeds_for(model, (5, 14))
    assert_same_outputs(model.run(feeds), run_peer(path, feeds))
    assert len(dispatcher_of(model).engine.loader) == functions
