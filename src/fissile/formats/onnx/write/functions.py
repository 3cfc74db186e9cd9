"""Each function of an expression in ONNX, with the results that ONNX leaves open spelt out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from fissile.formats.onnx.write.emitter import Emitter, Tensor, computable
from fissile.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, DType
from fissile.ops.expression import Expr, Fn

Given: TypeAlias = Tensor | Array
UINT64 = np.dtype(np.uint64)

_LOGIC = (Fn.AND, Fn.OR, Fn.XOR, Fn.NOT)
_SINGLE_ONLY = (
    *(Fn.ERF, Fn.TAN, Fn.ASIN, Fn.ACOS, Fn.ATAN),
    *(Fn.SINH, Fn.COSH, Fn.ASINH, Fn.ACOSH, Fn.ATANH),
)
"""Runtimes have these for float32 alone."""
_ROUNDING = (Fn.FLOOR, Fn.CEIL, Fn.ROUND, Fn.ROUND_AWAY)


def write_function(out: Emitter, expr: Expr, operands: Sequence[Given]) -> Tensor:
    fn, dtype = expr.fn, operands[-1].dtype
    if fn is Fn.CAST:
        return _cast(out, operands[0], expr.dtype)
    if fn in _LOGIC:
        return out.op(("" if dtype == BOOL else "Bitwise") + fn.name.title(), *operands)
    if fn is Fn.SELECT:
        return _where(out, *operands)
    if fn in _ROUNDING and dtype.kind != "f":
        return out.tensor(operands[0])
    if fn is Fn.ROUND_AWAY:
        return _round_away(out, operands[0])
    if fn is Fn.RESCALE:
        return _rescale(out, *operands)
    if fn is Fn.LOOKUP:
        # A negative index counts from the end, which is where its unsigned reading lies.
        return out.op("Gather", np.frombuffer(expr.value, expr.dtype), out.cast(operands[0], INT32))
    if fn in (Fn.SHIFT_LEFT, Fn.SHIFT_RIGHT):
        return _shift(out, fn, *operands)
    ordered = dtype == UINT64 and fn in (Fn.LESS, Fn.LESS_EQUAL, Fn.MIN, Fn.MAX)
    wide = FLOAT32 if fn in _SINGLE_ONLY else dtype if ordered else computable(dtype)
    return out.cast(_arithmetic(out, fn, [_as(out, x, wide) for x in operands]), expr.dtype)


def _arithmetic(out: Emitter, fn: Fn, operands: Sequence[Given]) -> Tensor:
    integral = operands[0].dtype.kind != "f"
    match fn:
        case Fn.EQUAL | Fn.LESS:
            return out.op(fn.name.title(), *operands, dtype=BOOL)
        case Fn.LESS_EQUAL:
            return out.op("LessOrEqual", *operands, dtype=BOOL)
        case Fn.DIV | Fn.REMAINDER if integral:
            return _divide(out, fn, *operands)
        case Fn.REMAINDER:
            return out.op("Mod", *operands, fmod=1)
    return out.op(fn.name.title(), *operands)


def _as(out: Emitter, x: Given, dtype: DType) -> Given:
    """A cast that keeps a constant one."""
    return out.cast(x, dtype) if isinstance(x, Tensor) else x.astype(dtype)


def _where(out: Emitter, condition: Given, chosen: Given, otherwise: Given) -> Tensor:
    dtype = chosen.dtype
    wide = computable(dtype)
    branches = (_as(out, chosen, wide), _as(out, otherwise, wide))
    return out.cast(out.op("Where", condition, *branches, dtype=wide), dtype)


def _divide(out: Emitter, fn: Fn, x: Given, y: Given) -> Tensor:
    """A zero divisor would stop a runtime, and here gives 0."""
    safe, zero = isinstance(y, np.ndarray) and bool(y.all()), np.array(0, x.dtype)
    undefined = None if safe else out.op("Equal", y, zero, dtype=BOOL)
    divisor = y if undefined is None else _where(out, undefined, np.array(1, x.dtype), y)
    result = out.op("Div", x, divisor)
    if fn is Fn.REMAINDER:
        result = out.op("Sub", x, out.op("Mul", result, divisor))
    return result if undefined is None else _where(out, undefined, zero, result)


def _shift(out: Emitter, fn: Fn, x: Given, count: Given) -> Tensor:
    """ONNX shifts only unsigned numbers, and by less than their width."""
    sign: Tensor | None = None
    if fn is Fn.SHIFT_RIGHT and x.dtype.kind == "i":
        wide = computable(x.dtype)
        negative = out.op("Less", _as(out, x, wide), np.array(0, wide), dtype=BOOL)
        sign = out.cast(out.op("Neg", out.cast(negative, wide)), x.dtype)
        x = out.op("BitwiseXor", x, sign)
    bits, steps = out.cast(x, UINT64), _as(out, count, UINT64)
    direction = "LEFT" if fn is Fn.SHIFT_LEFT else "RIGHT"
    if isinstance(steps, np.ndarray) and (steps < 64).all():
        bits = out.op("BitShift", bits, steps, direction=direction)
    else:
        inside = out.op("Less", steps, np.array(64, UINT64), dtype=BOOL)
        steps = out.op("BitwiseAnd", steps, np.array(63, UINT64))
        bits = out.op("BitShift", bits, steps, direction=direction)
        bits = _where(out, inside, bits, np.array(0, UINT64))
    result = out.cast(bits, x.dtype)
    return result if sign is None else out.op("BitwiseXor", result, sign)


def _round_away(out: Emitter, x: Given) -> Tensor:
    size = out.op("Abs", x)
    whole = out.op("Floor", size)
    rises = out.op("GreaterOrEqual", out.op("Sub", size, whole), np.array(0.5, x.dtype), dtype=BOOL)
    return out.op("Mul", out.op("Add", whole, out.cast(rises, x.dtype)), out.op("Sign", x))


def _rescale(out: Emitter, x: Given, multiplier: Given, shift: Given) -> Tensor:
    """`Fn.RESCALE` with products and quotients, since ONNX has no signed shift."""

    def by_shift(table: Array) -> Given:
        return (
            out.op("Gather", table, shift)
            if isinstance(shift, Tensor)
            else np.asarray(table[shift])
        )

    shifts = np.concatenate([np.arange(32), np.arange(-31, 0)])
    left, right = by_shift((1 << shifts.clip(0)).astype(INT32)), 1 << (-shifts).clip(0)
    if isinstance(left, Tensor) or (left != 1).any():
        x = out.op("Mul", x, left)
    product = out.op("Mul", out.cast(x, INT64), _as(out, multiplier, INT64))
    nudged, unit = out.op("Add", product, np.array(2**30, INT64)), np.array(2**31, INT64)
    high = out.op("Div", out.op("Sub", nudged, out.op("Mod", nudged, unit)), unit)
    away = out.op("Add", high, out.op("Mul", out.op("Sign", high), by_shift(right // 2)))
    return out.cast(out.op("Div", away, by_shift(right)), INT32)


def _cast(out: Emitter, x: Given, dtype: DType) -> Tensor:
    """Floats saturate on their way to integers, and NaN becomes 0."""
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return out.cast(x, dtype)
    limits = np.iinfo(dtype)
    wide = FLOAT32 if x.dtype == FLOAT32 and dtype.itemsize <= 2 else FLOAT64
    source, low, high = out.cast(x, wide), np.array(limits.min, wide), np.array(limits.max, wide)
    number = _where(out, out.op("IsNaN", source, dtype=BOOL), np.array(0, wide), source)
    if dtype.itemsize < 8:
        return out.cast(out.op("Clip", number, low, high), dtype)
    # The largest 64-bit integer is no float.
    inside = out.cast(out.op("Clip", number, low, np.array(np.nextafter(high, 0))), dtype)
    above = out.op("GreaterOrEqual", number, high, dtype=BOOL)
    return _where(out, above, np.array(limits.max, dtype), inside)
