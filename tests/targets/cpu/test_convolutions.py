"""Which kernel a convolution gets, and how exact that is. `test_kernels` has their contract."""

from dataclasses import replace

import numpy as np
import pytest

import fissile
from fissile.ir.interpret import interpret
from fissile.ops.builder import Builder
from fissile.ops.conv import Conv
from fissile.targets.cpu.machine import host
from tests.support.answers import assert_same_outputs
from tests.support.graphs import feeds_for
from tests.support.kernel_examples import all_examples, with_epilogue
from tests.support.kernels import check_offers, compute, node_of, offers_of, runnable_machines
from tests.support.ops import example, flip
from tests.support.running import assert_all_compiled, run_poisoned


@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize("memory", [None, "min"])
def test_a_convolution_whose_weights_are_an_input_is_compiled(groups, memory):
    b = Builder()
    x, w = b.input("x", (2, 8, 20, 17)), b.input("w", (8, 8 // groups, 3, 3), np.float32)
    graph = b.build(b.conv(b.relu(x), b.tanh(w), padding="same", groups=groups))
    model, feeds = fissile.compile(graph, threads=2, memory=memory), feeds_for(graph)
    assert_all_compiled(model)
    assert_same_outputs(run_poisoned(model, feeds), interpret(graph, feeds))


def test_small_maps_with_many_weights_are_offered_winograd_along_rows():
    machine, names = replace(runnable_machines()["small caches"], registers=32), []
    for found, rng in all_examples("small_map_conv", 10):
        names += check_offers(with_epilogue(rng, found) if flip(rng) else found, rng, machine, True)
    assert len({name for name in names if name.startswith("winograd rows")}) >= 5


def test_winograd_rounds_little():
    rng = np.random.default_rng(0)
    x, w = np.maximum(rng.normal(size=(1, 128, 26, 26)), 0), rng.normal(size=(16, 128, 3, 3))
    op = Conv((1, 1), (1, 1), ((0, 0), (0, 0)))
    case = example(op, x.astype("f"), w.astype("f"), constants=[1])
    assert offers_of(node_of(case), host())[0].name.startswith("winograd F(4,3)")
    exact = op.evaluate(*(array.astype("d") for array in case.arrays))
    assert np.std(compute(case, host()) - exact) < 1.5e-6 * np.std(exact)


@pytest.mark.parametrize("memory", [None, "min", "40KiB"])
@pytest.mark.parametrize(("height", "width"), [(7, 7), (14, 14), (9, 13), (30, 2), (11, 5)])
def test_pointwise_tiles_run_on_from_one_short_row_to_the_next(height, width, memory):
    rng, b = np.random.default_rng(0), Builder()

    def conv(x, filters, size=1, **options):
        shape = (filters, x.shape[1] // options.get("groups", 1), size, size)
        return b.conv(x, rng.normal(size=shape) / 5, rng.normal(size=filters), **options)

    x = conv(b.input("x", (2, 3, height, width)), 24)
    wide = conv(b.relu(conv(x, 100)), 100, 3, padding=1, groups=100)
    gate = b.input("gate", (1, 1, height, 1))
    graph = b.build(b.concat([b.add(conv(wide, 24), x), b.mul(conv(x, 9), gate)], 1))
    model, feeds = fissile.compile(graph, threads=2, memory=memory), feeds_for(graph)
    assert_same_outputs(run_poisoned(model, feeds), interpret(graph, feeds))


@pytest.mark.parametrize(("taps", "stride", "width"), [(7, 1, 14), (7, 1, 25), (5, 2, 47)])
def test_wide_depthwise_windows_take_their_taps_in_groups(taps, stride, width):
    rng, pads = np.random.default_rng(width), ((taps // 2, taps // 2),) * 2
    x, w = (
        rng.normal(size=shape).astype("f") for shape in [(1, 11, 5, width), (11, 1, taps, taps)]
    )
    case = example(Conv((stride, stride), (1, 1), pads, 11), x, w, constants=[1])
    assert "depthwise" in check_offers(case, rng, replace(host(), registers=16), fixed=True)
