"""Convolutions and pools with three spatial axes or more."""

import numpy as np
import pytest

import fissile
from fissile.ir.interpret import interpret
from fissile.ops.builder import Builder
from fissile.ops.conv import Conv, ConvTranspose
from fissile.ops.elementwise import core_of
from fissile.ops.pool import AveragePool, MaxPool
from fissile.ops.window import Sliding
from tests.support.answers import assert_same_outputs
from tests.support.graphs import feeds_for
from tests.support.ops import between, flip, pick, tensor
from tests.support.running import assert_all_compiled, program_of, run_poisoned
from tests.support.tangles import noise

CASES = [
    (Conv, "float32", 2, True),
    (Conv, "float32", 1, False),
    (Conv, "float32", 4, False),
    (Conv, "uint8", 1, True),
    (Conv, "uint8", 4, True),
    (ConvTranspose, "float32", 1, True),
    (ConvTranspose, "uint8", 2, True),
    (MaxPool, "uint8", 1, True),
    (AveragePool, "float32", 1, True),
]


def any_window(rng, spatial, kind, dtype, groups, is_constant):
    b, axes = Builder(), range(spatial)
    kernel, strides, dilations = (tuple(between(rng, 1, n) for _ in axes) for n in (3, 3, 2))
    pads = tuple((between(rng, 0, k - 1), between(rng, 0, k - 1)) for k in kernel)
    shape = (between(rng, 1, 2), 4, *(between(rng, 5, 6) for _ in axes))
    x, window = b.input("x", shape, dtype), (strides, dilations, pads)
    if kind is MaxPool:
        return b.build(b.apply(MaxPool(*window, kernel), x))
    if kind is AveragePool:
        counted = tuple(pick(rng, (pad, (0, 0))) for pad in pads)
        return b.build(b.apply(AveragePool(*window, kernel, counted), x))
    zeros, filters = (0, 0) if dtype == "float32" else (120, 131), (4, 4 // groups, *kernel)
    w = b.constant(tensor(rng, filters, dtype)) if is_constant else b.input("w", filters, dtype)
    y = b.apply(kind(*window, groups, *zeros), x, w)
    return b.build(b.add(y, b.input("addend", y.shape, y.dtype)) if flip(rng) else y)


@pytest.mark.parametrize(
    ("spatial", "case"), [*((4, case) for case in CASES), (3, CASES[4]), (5, CASES[0])]
)
def test_a_window_of_any_rank_is_one_kernel(spatial, case):
    graph = any_window(np.random.default_rng(CASES.index(case)), spatial, *case)
    model, feeds = fissile.compile(graph, threads=2), feeds_for(graph)
    assert_all_compiled(model)
    assert sum(isinstance(core_of(x.node.op), Sliding) for x in program_of(model).stages) == 1
    assert_same_outputs(run_poisoned(model, feeds), interpret(graph, feeds))


@pytest.mark.parametrize("options", [{}, {"memory": "min"}, {"split": "h:1,1"}], ids=str)
def test_a_small_unet_of_volumes(options):
    b = Builder()
    x = b.input("x", (1, 1, 8, 12, 16))
    skip = b.relu(b.conv(x, noise(16, 1, 3, 3, 3), noise(16), padding="same"))
    low = b.relu(b.conv(b.max_pool(skip, 2, stride=2), noise(16, 16, 3, 3, 3), padding="same"))
    up = b.conv_transpose(low, noise(16, 8, 2, 2, 2), stride=2)
    graph = b.build(b.conv(b.concat([skip, up], 1), noise(2, 24, 3, 3, 3), padding="same"))
    model, feeds = fissile.compile(graph, threads=2, **options), feeds_for(graph)
    assert_all_compiled(model)
    assert model.report.macs_uncut == graph.macs
    assert_same_outputs(run_poisoned(model, feeds), interpret(graph, feeds))
