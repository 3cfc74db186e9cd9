"""Compiled TFLite models give LiteRT's reference answers, however they are cut and run.

Each small model is tried in one way. FISSILE_EXHAUSTIVE=1 tries all in every way, for many minutes.
"""

from functools import cache

import numpy as np
import pytest

import fissile
from tests.support.answers import assert_same_outputs
from tests.support.files import IS_EXHAUSTIVE, SHARED, case_names, load_case, model_path
from tests.support.tflite_files import random_feeds, run_litert, with_bias_axes_corrected

WAYS = {
    "uncut": {"threads": 1},
    "two threads": {"threads": 2},
    "three threads": {"threads": 3},
    "least memory": {"threads": 1, "memory": "min"},
    **{axis: {"threads": 2, "split": f"{axis}:2,1"} for axis in ("h", "w", "cin", "cout")},
    "avx2": {"threads": 1, "isa": "avx2"},
    "sse4": {"threads": 2, "isa": "sse4"},
}
MODELS = sorted(path.name for path in SHARED.glob("models/*.tflite")) or ["absent.tflite"]
LARGE = ("deeplabv3", "movenet", "mobilenet_v2", "ultraface", "mcunet", "mlperf_vww")


def trials(names):
    if IS_EXHAUSTIVE:
        return [(name, way) for name in names for way in WAYS]
    small = [name for name in names if not name.startswith(LARGE)]
    return [(name, list(WAYS)[(3 * i + 3) % len(WAYS)]) for i, name in enumerate(small)]


def compiled(source, way, monkeypatch, feeds):
    options = dict(WAYS[way])
    if "isa" in options:
        monkeypatch.setenv("FISSILE_ISA", options.pop("isa"))
    try:
        return fissile.compile(source, {name: x.shape for name, x in feeds.items()}, **options)
    except fissile.InputError as error:
        if way not in ("h", "w") or "cannot cut any node" not in str(error):
            raise
    # It has no image, so only its channels can be cut.
    return compiled(source, "cout", monkeypatch, feeds)


def assert_all_on_cpu(model):
    assert [step.reason for step in model.report.steps if step.target != "cpu"] == []


def with_picture(feeds):
    """The same feeds, with a photograph in place of each image."""
    from PIL import Image

    def picture(x):
        if x.ndim != 4 or x.shape[3] not in (1, 3) or x.dtype.itemsize > 1:
            return x
        image = Image.open(model_path("astronaut.png")).convert("RGB" if x.shape[3] == 3 else "L")
        pixels = np.asarray(image.resize(x.shape[2:0:-1]), int).reshape(x.shape)
        return (pixels + np.iinfo(x.dtype).min).astype(x.dtype)

    return {name: picture(x) for name, x in feeds.items()}


@cache
def expected_of(name):
    data = model_path(name).read_bytes()
    runs = [random_feeds(data), with_picture(random_feeds(data, 1))]
    return runs, run_litert(with_bias_axes_corrected(data), *runs)


@pytest.mark.parametrize(("name", "way"), trials(MODELS))
def test_models(name, way, monkeypatch):
    runs, expected = expected_of(name)
    model = compiled(model_path(name), way, monkeypatch, runs[0])
    for feeds, theirs in zip(runs, expected, strict=True):
        assert_same_outputs(model.run(feeds), theirs)
    assert_all_on_cpu(model)


@pytest.mark.parametrize("way", WAYS if IS_EXHAUSTIVE else ["uncut", "least memory"])
@pytest.mark.parametrize("name", case_names(".tflite"))
def test_cases(name, way, monkeypatch):
    path, feeds, expected = load_case(name)
    model = compiled(path, way, monkeypatch, feeds)
    assert_same_outputs(model.run(feeds), expected)
    assert_all_on_cpu(model)
