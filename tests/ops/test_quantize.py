"""The quantised ops' own laws: what a constructor makes, its matcher and no other recognises."""

import pickle
from fractions import Fraction
from math import floor

import numpy as np
import pytest

from fissile.ir.access import Interval, index, needed
from fissile.ir.types import INT8, INT16, INT32, UINT8, Quantization, TensorType
from fissile.ops.builder import Builder
from fissile.ops.expression import Fn, argument
from fissile.ops.functions import rescale, round_away
from fissile.ops.integer.arithmetic import Arithmetic, arithmetic, match_arithmetic
from fissile.ops.integer.grid import Grid
from fissile.ops.integer.lookup import every_value, lookup, match_table, tabulate
from fissile.ops.integer.quantize import (
    convert,
    dequantize,
    match_convert,
    match_dequantize,
    match_quantize,
    quantize,
)
from fissile.ops.integer.quantized_sum import QuantizedSum, match_quantized_sum, quantized_sum
from fissile.ops.integer.requantize import Rounding, match_requantize, requantize
from fissile.ops.integer.resize import IntegerBilinear, Stepped
from fissile.ops.resize import Coordinates, Interpolation

GRID = Grid(INT8, 0.25, -3, -3, 100)
PER_AXIS = Quantization((0.5, 0.25, 2.0), (1, 0, -1), 1)
MATCHERS = (
    match_quantize,
    match_dequantize,
    match_convert,
    match_requantize,
    match_quantized_sum,
    match_arithmetic,
    match_table,
)


def tensor(b, name, dtype=INT8, scale=0.125):
    scales = Quantization((scale,), (0 if dtype == INT16 else 5,)) if scale else None
    return b.add_input(name, TensorType((2, 3, 4), np.dtype(dtype), quantization=scales))


def matches(y):
    return [found for matcher in MATCHERS if (found := matcher(y.producer)) is not None]


def test_rescale_rounds_twice():
    rng = np.random.default_rng(0)
    for x, m, s in rng.integers([-9999, 2**30, -12], [9999, 2**31, 4], (500, 3)).tolist():
        high = floor(Fraction(x * 2 ** max(s, 0) * m, 2**31) + Fraction(1, 2))
        magnitude = floor(Fraction(abs(high), 2 ** max(-s, 0)) + Fraction(1, 2))
        assert rescale(x, m, s) == np.sign(high) * magnitude


def test_halves_go_away_from_zero_and_nothing_below_them_does():
    values = np.array([0.5, -0.5, 2.5, np.nextafter(0.5, 0), -1.4])
    assert round_away(values).tolist() == [1, -1, 3, 0, -1]


def test_lookups_differ_by_their_tables_and_survive_pickling():
    x, values = argument(0, INT8), every_value(INT8)
    first, second = (lookup(x, (values + k).astype(INT32), "TANH") for k in (0, 1))
    assert first != second
    assert pickle.loads(pickle.dumps(second)) == second
    assert second.evaluate([np.int8([-128, -1, 127])]).tolist() == [-127, 0, 128]


@pytest.mark.parametrize("scales", [GRID.quantization, PER_AXIS])
@pytest.mark.parametrize("rounding", [Fn.ROUND, Fn.ROUND_AWAY])
def test_quantize_and_dequantize_are_recognised(scales, rounding):
    b = Builder()
    y = quantize(b, b.input("x", (2, 3, 4)), scales, INT8, rounding)
    assert matches(y) == [rounding]
    assert matches(dequantize(b, y, scales)) == [scales]


@pytest.mark.parametrize("rounding", Rounding)
@pytest.mark.parametrize("factors", [[0.1], [0.1, 0.2, 0.3]])
@pytest.mark.parametrize("biased", [False, True])
def test_requantize_is_recognised(rounding, factors, biased):
    b = Builder()
    bias = b.constant([1, 2, 3], INT32) if biased else None
    (found,) = matches(requantize(b, tensor(b, "x", INT32, 0), bias, factors, 1, GRID, rounding))
    assert (found.grid, found.rounding) == (GRID, rounding)
    assert found.bias.array.ravel().tolist() == [1, 2, 3] if biased else found.bias is None


@pytest.mark.parametrize(
    ("kind", "in_floats"),
    [*((kind, False) for kind in Arithmetic), *((Arithmetic[k], True) for k in ("ADD", "MUL"))],
)
def test_arithmetic_is_recognised(kind, in_floats):
    b = Builder()
    y = arithmetic(b, kind, tensor(b, "x"), tensor(b, "y", scale=0.25), GRID, in_floats=in_floats)
    assert matches(y) == [(kind, GRID)]


@pytest.mark.parametrize("mean", [False, True])
@pytest.mark.parametrize("in_floats", [False, True])
def test_sums_are_recognised(mean, in_floats):
    b = Builder()
    x = tensor(b, "x")
    y = quantized_sum(b, x, (1, 2), GRID, keep_dims=False, mean=mean, in_floats=in_floats)
    assert matches(y) == [QuantizedSum(x, (1, 2), False, mean)]


def test_a_huge_onnx_bias_does_not_overflow():
    b = Builder()
    bias = b.constant([2**31 - 5] * 3, INT32)
    y = requantize(b, tensor(b, "x", INT32, 0), bias, [2**-25], 1, GRID, Rounding.FLOAT32)
    assert (
        y.producer.op.evaluate(np.full(y.shape, 99, INT32), matches(y)[0].bias.array) == 61
    ).all()


def test_conversions_and_tables_are_recognised():
    b = Builder()
    x = tensor(b, "x", UINT8)
    assert matches(convert(b, x, GRID)) == [GRID]
    (table,) = matches(tabulate(b, x, every_value(UINT8), GRID, "LEAKY_RELU", 0.5))
    assert (table.function, table.parameter) == ("LEAKY_RELU", 0.5)


@pytest.mark.parametrize("dtype", [INT8, UINT8])
@pytest.mark.parametrize("where", ["ASYMMETRIC", "HALF_PIXEL", "ALIGN_CORNERS"])
def test_a_piece_of_an_integer_resize_is_that_part_of_the_whole(dtype, where):
    rng = np.random.default_rng(0)
    for _ in range(10):
        sources, targets = rng.integers(1, 20, (2, 2)).tolist()
        how = Interpolation.LINEAR, Coordinates[where]
        sides = zip(sources, targets, strict=True)
        op = IntegerBilinear(
            (None, *(Stepped(n, m, m / n, *how, fixed_point=dtype == INT8) for n, m in sides))
        )
        x = rng.integers(0, 256, (2, *sources)).astype(dtype)
        whole, type = op.evaluate(x), TensorType(x.shape, dtype)
        assert whole.shape == op.infer(type).shape
        ends = (sorted(rng.choice(n + 1, 2, replace=False).tolist()) for n in whole.shape)
        region = tuple(Interval(*pair) for pair in ends)
        read = x[index(needed(op.access(type)[0], x.shape, region))]
        assert np.array_equal(op.restrict(region, [type]).evaluate(read), whole[index(region)])
