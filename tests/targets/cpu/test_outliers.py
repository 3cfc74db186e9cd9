"""An outlier in a Winograd kernel's input reaches only the results whose window holds it."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from fissile.ops.conv import Conv
from fissile.targets.cpu.machine import host
from fissile.targets.cpu.tiling import winograd_tiles
from tests.support.answers import assert_same
from tests.support.kernel_examples import with_epilogue
from tests.support.kernels import Call, check_offers, node_of, offers_of, runnable_machines
from tests.support.ops import between, example

SAME = Conv((1, 1), (1, 1), ((1, 1), (1, 1)))
SHAPE = (1, 20, 7, 9)
METHODS = ["F(4,3)", "F(3,3)", "F(2,3)", "rows"]
SMALL_CACHES = replace(runnable_machines()["small caches"], registers=32)
WEIGHTS = np.random.default_rng(0).normal(size=(21, 20, 3, 3)).astype("f") / 12


def case_of(x):
    return example(SAME, x.astype("f"), WEIGHTS, constants=[1])


def exactly(x):
    return SAME.evaluate(x, WEIGHTS.astype("d")).astype("f")


def kernel_of(method, machine):
    node = node_of(case_of(np.zeros(SHAPE)))
    (offer,) = (offer for offer in offers_of(node, machine) if method in offer.name)
    return Call(node, offer, machine)


@cache
def shared_kernel(method):
    return kernel_of(method, SMALL_CACHES if method == "rows" else host())


def convolve(kernel, x):
    kernel.write(case_of(x).arrays)
    assert kernel.run() == 0
    return kernel.output.read()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("fill", [np.nan, -np.inf, 9.96921e36, 1e6, 2e4, 1e3, 100])
def test_an_outlier_stays_in_its_windows(method, fill):
    rng = np.random.default_rng(1)
    for y, x in np.ndindex(SHAPE[2:]):
        image, height, width = rng.normal(size=SHAPE), between(rng, 1, 3), between(rng, 1, 3)
        channels = slice(None) if rng.random() < 0.5 else between(rng, 0, SHAPE[1] - 1)
        image[0, channels, y : y + height, x : x + width] = fill
        with np.errstate(invalid="ignore"):
            found, expected = convolve(shared_kernel(method), image), exactly(image)
        assert_same(found, expected)
        for result in (found, expected):
            result[..., max(y - 1, 0) : y + height + 1, max(x - 1, 0) : x + width + 1] = 0
        assert_same(found, expected)


@pytest.mark.parametrize(
    ("window", "dilation"), [((5, 5), 1), ((3, 3), 3), ((1, 7), 1), ((4, 1), 2), ((2, 11), 2)]
)
def test_an_outlier_stays_in_long_and_dilated_windows(window, dilation):
    rng, shape = np.random.default_rng(3), (1, 16, 11, 17)
    spans = [(taps - 1) * dilation for taps in window]
    op = Conv((1, 1), (dilation,) * 2, tuple((n // 2, n - n // 2) for n in spans))
    weights = rng.normal(size=(16, 16, *window)).astype("f")
    node = node_of(example(op, np.zeros(shape, "f"), weights, constants=[1]))
    for offer in [offer for offer in offers_of(node, host()) if "F(" in offer.name]:
        kernel = Call(node, offer, host())
        for fill in [np.nan, np.inf, 1e30, 1e6, 1e4] * 8:
            image = rng.normal(size=shape).astype("f")
            y, x, height, width = (
                between(rng, *ends) for ends in ((0, 10), (0, 16), (1, 9), (1, 9))
            )
            image[..., y : y + height, x : x + width] = fill
            kernel.write((image, weights))
            assert kernel.run() == 0
            with np.errstate(invalid="ignore"):
                expected = op.evaluate(image.astype("d"), weights.astype("d")).astype("f")
            is_clean = op.evaluate((~(np.abs(image) < 100)).astype("f"), np.abs(weights)) == 0
            assert_same(*(np.where(is_clean, y, 0) for y in (kernel.output.read(), expected)))
            assert_same(kernel.output.read(), expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("background", "hot"), [(0, 1e6), (1e-6, 10)])
def test_a_hot_pixel_leaves_a_dark_image_dark(method, background, hot):
    image = np.full(SHAPE, float(background))
    image[..., 1, 1] = hot
    found = convolve(shared_kernel(method), image)
    assert_same(found[..., 3:], exactly(image)[..., 3:])


def test_tiles_with_outliers_keep_the_contract_of_every_offer():
    for seed, machine in enumerate([SMALL_CACHES, runnable_machines()["as aarch64"]]):
        rng = np.random.default_rng(seed)
        image = rng.normal(size=SHAPE)
        image[0, 3, 2::4, 1::5] = np.nan
        check_offers(with_epilogue(rng, case_of(image)), rng, machine, fixed=not seed)


def test_ordinary_images_have_no_outliers(monkeypatch):
    def give_up(source, *_):
        source.frame.code.leave(1)

    monkeypatch.setattr(winograd_tiles, "convolve_directly", give_up)
    kernel = kernel_of("F(4,3)", replace(host(), l1=host().l1 + 64))  # a machine of its own
    rng = np.random.default_rng(2)
    for scale in (1e-12, 1, 100, 1e12):
        image = np.maximum(rng.normal(size=SHAPE), 0) * scale
        convolve(kernel, image)
        image[..., 4:] /= 10
        convolve(kernel, image)
        if scale <= 100:
            image[..., 2:, :6] = 0
            convolve(kernel, image)
    kernel.write(case_of(np.full(SHAPE, np.nan)).arrays)
    assert kernel.run() == 1
