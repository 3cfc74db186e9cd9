"""Strassen's algorithm keeps rows, columns and input channels apart, whatever their sizes."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from fissile.ops.conv import Conv
from fissile.ops.matmul import MatMul
from fissile.targets.cpu.machine import host
from tests.support.answers import assert_same
from tests.support.kernel_examples import with_epilogue
from tests.support.kernels import Call, check_offers, node_of, offers_of
from tests.support.ops import example

MACHINE = replace(host(), vector_bytes=32, registers=16, l2=2**17)
ROWS, DEPTH, COLUMNS = 101, 384, 96
pytestmark = pytest.mark.skipif(not MACHINE.is_x86, reason="only x86 has this kernel")


@cache
def operands():
    rng = np.random.default_rng(0)
    return rng.normal(size=(ROWS, DEPTH)), rng.normal(size=(DEPTH, COLUMNS))


def multiply(x, w):
    """The kernel's product, and the exact one."""
    case = example(MatMul(), x.astype("f"), w.astype("f"), constants=[1])
    node = node_of(case)
    (offer,) = (offer for offer in offers_of(node, MACHINE) if "strassen" in offer.name)
    call = Call(node, offer, MACHINE)
    call.write(case.arrays)
    assert call.run() == 0
    with np.errstate(all="ignore"):
        return call.output.read(), np.matmul(*case.arrays, dtype="d").astype("f")


def assert_each_row_is_close(found, expected):
    assert_same(found, expected)
    for row, exact in zip(found, expected, strict=True):
        if np.isfinite(exact).all():
            np.testing.assert_allclose(row, exact, rtol=0, atol=2e-5 * np.abs(exact).max())


def test_balanced_rows_take_seven_products_and_are_accurate():
    x, w = operands()
    found, expected = multiply(x, w)
    assert_each_row_is_close(found, expected)
    apart, _ = multiply(x * (np.arange(ROWS) % 4 > 0)[:, None], w)
    assert (found[1::4] != apart[1::4]).mean() > 0.5


@pytest.mark.parametrize("factor", [np.nan, np.inf, 1e30, 1e4, 100, 10, 1e-4, 1e-30, 0])
def test_an_odd_row_disturbs_no_other(factor):
    x, w = operands()
    x = x.copy()
    x[[0, 21, ROWS - 1]] *= factor
    x[[40, 63], [5, 300]] *= factor
    assert_each_row_is_close(*multiply(x, w))


@pytest.mark.parametrize("factor", [np.nan, np.inf, 1e30, 1e4, 7, 1e-4, 0])
def test_an_odd_column_disturbs_no_other(factor):
    x, w = operands()
    w = w.copy()
    w[:, 3] *= factor
    w[7, 90] *= factor
    assert_each_row_is_close(*(result.T for result in multiply(x, w)))


@pytest.mark.parametrize("factor", [1e20, 1e5, 1e3, 200, 30, 1e-3, 1e-20])
def test_large_input_channels_may_have_small_weights(factor):
    x, w = operands()
    scales = np.where(np.arange(DEPTH) % 77 == 5, factor, 1)
    assert_each_row_is_close(*multiply(x * scales, w / scales[:, None]))


def test_a_huge_channel_leaves_alone_the_head_that_ignores_it():
    x, w = (operand.copy() for operand in operands())
    x[:, 3] *= 1e5
    w[3, :24] = 0
    assert_each_row_is_close(*(result.T[:24] for result in multiply(x, w)))


def test_a_filter_bank_picks_out_small_inputs():
    x, w = operands()
    bands = np.abs(np.arange(DEPTH)[:, None] - 4 * np.arange(COLUMNS)) < 9
    found, expected = multiply(np.abs(x) * np.geomspace(1, 1e-9, DEPTH), np.abs(w) * bands)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (MatMul(), [(215, 192), (192, 48)]),
        (MatMul(), [(2, 3, 43, 192), (1, 1, 192, 48)]),
        (Conv((2,), (3,), ((0, 0),)), [(1, 192, 203), (32, 192, 2)]),
        (Conv((1, 2), (2, 1), ((0, 0), (0, 0))), [(2, 192, 13, 19), (48, 192, 2, 2)]),
    ],
)
def test_it_keeps_the_contract_of_every_offer(op, shapes, fixed):
    rng = np.random.default_rng(len(shapes[1]) + fixed)
    x, w = (rng.normal(size=shape).astype("f") for shape in shapes)
    x.flat[::9001] = 1e3
    case = with_epilogue(rng, example(op, x, w / 14, constants=[1]))
    assert any("strassen" in offer.name for offer in offers_of(node_of(case), MACHINE))
    check_offers(case, rng, MACHINE, fixed=fixed)


@pytest.mark.parametrize("shape", [(384, 96), (1024, 128), (4096, 64)])
def test_plans_for_any_number_of_rows_share_their_panels(shape):
    machine = replace(MACHINE, l2=2**19)
    case = example(MatMul(), np.ones((128, shape[0]), "f"), np.ones(shape, "f"), constants=[1])
    plain, strassen = offers_of(node_of(case), machine, fixed=False)
    assert plain.weights[-1].key == strassen.weights[-1].key
