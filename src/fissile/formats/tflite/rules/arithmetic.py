"""Elementwise ops of several tensors, and changes of type."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from math import log2

import numpy as np

from fissile.errors import UnsupportedError
from fissile.formats.tflite.conventions import activation_range, is_quantized, output_grid
from fissile.formats.tflite.elements import HALF_FLOATS, PACKED_BITS, dtype_of
from fissile.formats.tflite.registry import rule
from fissile.formats.tflite.schema import ElementType
from fissile.ir.graph import Value
from fissile.ir.op import require
from fissile.ir.types import BOOL, FLOAT32, INT16, Quantization, TensorType
from fissile.ops.builder import Builder
from fissile.ops.elementwise import Map
from fissile.ops.expression import Expr, Fn, argument, call, select
from fissile.ops.formulas import floor_quotient, floor_remainder, leaky
from fissile.ops.integer.arithmetic import Arithmetic, arithmetic
from fissile.ops.integer.grid import Grid
from fissile.ops.integer.multipliers import scaled
from fissile.ops.integer.quantize import convert, dequantize, quantize


def _atan2(y: Expr, x: Expr) -> Expr:
    # 1 / v has the sign of v, even if v is a zero.
    angle = select(call(Fn.EQUAL, y, 0), y, call(Fn.ATAN, y / x))
    return select(1 / x < 0, select(1 / y < 0, angle - np.pi, angle + np.pi), angle)


_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "ADD": lambda x, y: x + y,
    "SUB": lambda x, y: x - y,
    "MUL": lambda x, y: x * y,
    "DIV": lambda x, y: x / y,
    "SQUARED_DIFFERENCE": lambda x, y: (x - y) * (x - y),
    "PRELU": leaky,
    "POW": lambda x, y: call(Fn.POW, x, y),
    "FLOOR_DIV": floor_quotient,
    "FLOOR_MOD": floor_remainder,
    "ATAN2": _atan2,
    "LOGICAL_AND": lambda x, y: call(Fn.AND, x, y),
    "LOGICAL_OR": lambda x, y: call(Fn.OR, x, y),
    "BITWISE_XOR": lambda x, y: call(Fn.XOR, x, y),
    "RIGHT_SHIFT": lambda x, y: call(Fn.SHIFT_RIGHT, x, y.clip(0, 8 * x.dtype.itemsize - 1)),
}

_COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "EQUAL": lambda x, y: call(Fn.EQUAL, x, y),
    "NOT_EQUAL": lambda x, y: call(Fn.NOT, call(Fn.EQUAL, x, y)),
    "LESS": lambda x, y: x < y,
    "LESS_EQUAL": lambda x, y: x <= y,
    "GREATER": lambda x, y: x > y,
    "GREATER_EQUAL": lambda x, y: x >= y,
}


@rule(*_BINARY)
def binary(
    b: Builder,
    x: Value,
    y: Value,
    *,
    kind: str,
    out: TensorType,
    fused_activation_function: int = 0,
    pot_scale_int16: bool = False,
) -> Value:
    if not is_quantized(x):
        low, high = activation_range(fused_activation_function)
        return b.map(lambda p, q: _BINARY[kind](p, q).clip(low, high), x, y)
    if kind not in Arithmetic.__members__:
        raise UnsupportedError("it is not supported for quantised tensors")
    grid = output_grid(out, fused_activation_function)
    if pot_scale_int16 and x.dtype == INT16:
        powers = [log2(g.scale) for g in (Grid.of(x.type), Grid.of(y.type), grid)]
        if all(abs(power - round(power)) < 1e-3 for power in powers):
            kind = f"SHIFTED_{kind}"
    return arithmetic(b, Arithmetic[kind], x, y, grid)


def _on_stored(b: Builder, body: Callable[..., Expr], out: TensorType, *inputs: Value) -> Value:
    """`body` of the stored values. Quantised scalars stay inputs, so that they keep their scale."""
    if out.quantization is None:
        return b.map(body, *inputs)
    rank = max(x.rank for x in inputs)
    op = Map(body(*(argument(i, x.dtype) for i, x in enumerate(inputs))), out.quantization)
    return b.apply(op, *(b.with_rank(x, rank) for x in inputs))


@rule("MAXIMUM", "MINIMUM")
def extreme(b: Builder, x: Value, y: Value, *, kind: str, out: TensorType) -> Value:
    return _on_stored(b, lambda p, q: call(Fn[kind[:3]], p, q), out, x, y)


@rule(*_COMPARISONS)
def compare(b: Builder, x: Value, y: Value, *, kind: str) -> Value:
    if not is_quantized(x) or x.dtype == INT16:
        return b.map(_COMPARISONS[kind], x, y)

    def real(v: Expr, like: Value) -> Expr:
        grid = Grid.of(like.type)
        return scaled(grid.centre(v) * 256, grid.scale)

    return b.map(lambda p, q: _COMPARISONS[kind](real(p, x), real(q, y)), x, y)


@rule("SELECT", "SELECT_V2")
def choose(
    b: Builder, condition: Value, x: Value, y: Value, *, kind: str, out: TensorType
) -> Value:
    if kind == "SELECT" and condition.rank == 1 and x.rank > 1:
        condition = b.reshape(condition, condition.shape + (1,) * (x.rank - 1))
    return _on_stored(b, select, out, condition, x, y)


@rule("ADD_N")
def add_all(b: Builder, first: Value, *rest: Value) -> Value:
    if is_quantized(first):
        raise UnsupportedError("it is not supported for quantised tensors")
    return reduce(b.add, rest, first)


def _rounded(b: Builder, x: Value, element: ElementType) -> Value:
    """`x` rounded to a 16-bit float, and widened again to the float32 that it is computed in."""
    return b.cast(b.cast(x, dtype_of(element, x.name)), FLOAT32)


def _packed_range(element: ElementType) -> tuple[int, int]:
    limit = 1 << (PACKED_BITS[element] - 1)
    return -limit, limit - 1


@rule("CAST", ignores=("in_data_type", "out_data_type"))
def cast(b: Builder, x: Value, *, out: TensorType, element: ElementType) -> Value:
    if element in HALF_FLOATS:
        return _rounded(b, x, element)
    if element in PACKED_BITS:
        if x.dtype != FLOAT32:
            raise UnsupportedError(f"it makes {element.name} of float32, not of {x.dtype}")
        x = b.clip(x, *_packed_range(element))
    if out.dtype == BOOL and x.dtype != BOOL:
        return b.map(lambda v: call(Fn.NOT, call(Fn.EQUAL, v, 0)), x)
    return b.cast(x, out.dtype)


def _scales(x: TensorType) -> Quantization:
    per_axis = x.quantization is not None and x.quantization.axis is not None
    return x.quantization if x.quantization and per_axis else Grid.of(x).quantization


@rule("QUANTIZE")
def quantize_(b: Builder, x: Value, *, out: TensorType, element: ElementType) -> Value:
    if element in HALF_FLOATS:
        return dequantize_(b, x, element=element)
    if x.dtype.kind != "f":
        y = convert(b, x, Grid.of(out))
    else:
        y = quantize(b, x, _scales(out), out.dtype, Fn.ROUND_AWAY)
    if element not in PACKED_BITS:
        return y
    return b.map(lambda v: v.clip(*_packed_range(element)), y, quantization=y.type.quantization)


@rule("DEQUANTIZE")
def dequantize_(b: Builder, x: Value, *, element: ElementType) -> Value:
    require(x.dtype.kind != "f" or x.dtype == FLOAT32, f"it cannot take {x.dtype}")
    y = x if x.dtype == FLOAT32 else dequantize(b, x, _scales(x.type))
    return _rounded(b, y, element) if element in HALF_FLOATS else y
