"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import math
from functools import partial, reduce

from fissile.errors import ModelError
from fissile.formats.onnx.registry import rule
from fissile.formats.onnx.tracer import Tracer
from fissile.ir.graph import Value
from fissile.ir.op import require
from fissile.ir.types import FLOAT32, FLOAT64, is_native
from fissile.ops.expression import Expr, Fn, call, select
from fissile.ops.formulas import floor_remainder, log1p

_UNARY = {
    "Abs": Fn.ABS,
    "Acos": Fn.ACOS,
    "Acosh": Fn.ACOSH,
    "Asin": Fn.ASIN,
    "Asinh": Fn.ASINH,
    "Atan": Fn.ATAN,
    "Atanh": Fn.ATANH,
    "BitwiseNot": Fn.NOT,
    "Ceil": Fn.CEIL,
    "Cos": Fn.COS,
    "Cosh": Fn.COSH,
    "Erf": Fn.ERF,
    "Exp": Fn.EXP,
    "Floor": Fn.FLOOR,
    "Neg": Fn.NEG,
    "Not": Fn.NOT,
    "Round": Fn.ROUND,
    "Sigmoid": Fn.SIGMOID,
    "Sin": Fn.SIN,
    "Sinh": Fn.SINH,
    "Sqrt": Fn.SQRT,
    "Tan": Fn.TAN,
    "Tanh": Fn.TANH,
}
_BINARY = {
    "Add": Fn.ADD,
    "And": Fn.AND,
    "BitwiseAnd": Fn.AND,
    "BitwiseOr": Fn.OR,
    "BitwiseXor": Fn.XOR,
    "Div": Fn.DIV,
    "Equal": Fn.EQUAL,
    "Less": Fn.LESS,
    "LessOrEqual": Fn.LESS_EQUAL,
    "Mul": Fn.MUL,
    "Or": Fn.OR,
    "Sub": Fn.SUB,
    "Xor": Fn.XOR,
}
_VARIADIC = {"Max": Fn.MAX, "Min": Fn.MIN, "Sum": Fn.ADD}
_BITWISE = (Fn.NOT, Fn.AND, Fn.OR, Fn.XOR)


def in_floats(b: Tracer, fn: Fn, x: Value) -> Value:
    """A function that only floats have. Integers go through float64."""
    wide = x.dtype if x.dtype.kind == "f" else FLOAT64
    return b.map(lambda v: call(fn, v.cast(wide)).cast(x.dtype), x)


def _unary(fn: Fn, b: Tracer, x: Value) -> Value:
    return _apply(fn, b, x) if fn in (Fn.NOT, Fn.ABS, Fn.NEG) else in_floats(b, fn, x)


def _binary(fn: Fn, b: Tracer, x: Value, y: Value) -> Value:
    return _apply(fn, b, x, y)


def _variadic(fn: Fn, b: Tracer, first: Value, *rest: Value) -> Value:
    return reduce(partial(_apply, fn, b), rest, first)


def _apply(fn: Fn, b: Tracer, *inputs: Value) -> Value:
    dtype = inputs[0].dtype
    if dtype.kind not in ("biu" if fn in _BITWISE else "biuf" if fn is Fn.EQUAL else "iuf"):
        raise ModelError(f"it cannot take {dtype}")
    return b.map(partial(call, fn), *inputs)


for _table, _rule in ((_UNARY, _unary), (_BINARY, _binary), (_VARIADIC, _variadic)):
    for _op_type, _fn in _table.items():
        rule(_op_type)(partial(_rule, _fn))


@rule("Greater")
def greater(b: Tracer, x: Value, y: Value) -> Value:
    return b.map(lambda u, v: u > v, x, y)


@rule("GreaterOrEqual")
def greater_or_equal(b: Tracer, x: Value, y: Value) -> Value:
    return b.map(lambda u, v: u >= v, x, y)


@rule("Mean")
def mean(b: Tracer, first: Value, *rest: Value) -> Value:
    return b.div(reduce(b.add, rest, first), 1 + len(rest))


@rule("Reciprocal")
def reciprocal(b: Tracer, x: Value) -> Value:
    return b.div(1, x)


@rule("Log1p")
def log_one_plus(b: Tracer, x: Value) -> Value:
    return b.map(log1p, x)


@rule("Expm1")
def exp_minus_one(b: Tracer, x: Value) -> Value:
    def body(v: Expr) -> Expr:
        u = call(Fn.EXP, v)
        near = select(call(Fn.EQUAL, u, 1), v, (u - 1) * (v / call(Fn.LOG, u)))
        return select(call(Fn.ABS, v) < 0.5, near, u - 1)

    return b.map(body, x)


@rule("Sign")
def sign(b: Tracer, x: Value) -> Value:
    if x.dtype.kind == "u":
        return b.clip(x, None, 1)
    return b.map(lambda v: select(v > 0, 1, select(v < 0, -1, v)), x)


@rule("Pow")
def power(b: Tracer, x: Value, y: Value) -> Value:
    exponent = y.array.item() if y.constant is not None and y.type.size == 1 else None

    def body(base: Expr, index: Expr) -> Expr:
        if exponent in (1, 2, 3, 4):
            square = base * base
            return (base, square, square * base, square * square)[int(exponent) - 1]
        if base.dtype.kind != "f":
            wide = FLOAT64 if index.dtype.kind == "f" else base.dtype
            return call(Fn.POW, base.cast(wide), index.cast(wide)).cast(base.dtype)
        if exponent in (-1, -2):
            return 1 / (base if exponent == -1 else base * base)
        if exponent in (0.5, -0.5):
            return call(Fn.SQRT, base) if exponent == 0.5 else 1 / call(Fn.SQRT, base)
        return call(Fn.POW, base, index.cast(base.dtype))

    return b.map(body, x, y)


@rule("Mod")
def modulo(b: Tracer, x: Value, y: Value, *, fmod: int = 0) -> Value:
    return b.map(partial(call, Fn.REMAINDER) if fmod else floor_remainder, x, y)


@rule("BitShift")
def bit_shift(b: Tracer, x: Value, y: Value, *, direction: str) -> Value:
    require(direction in ("LEFT", "RIGHT"), f"{direction!r} is not a direction")
    require(x.dtype.kind in "iu", "it needs integers")
    return b.map(partial(call, Fn[f"SHIFT_{direction}"]), x, y)


@rule("IsNaN")
def is_nan(b: Tracer, x: Value) -> Value:
    return b.map(lambda v: call(Fn.NOT, call(Fn.EQUAL, v, v)), x)


@rule("IsInf")
def is_inf(b: Tracer, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    def body(v: Expr) -> Expr:
        above = call(Fn.EQUAL, v, math.inf if detect_positive else math.nan)
        return call(Fn.OR, above, call(Fn.EQUAL, v, -math.inf if detect_negative else math.nan))

    return b.map(body, x if is_native(x.dtype) else b.cast(x, FLOAT32))


@rule("Where")
def where(b: Tracer, condition: Value, x: Value, y: Value) -> Value:
    return b.map(select, condition, x, y)


@rule("Clip")
def clip_by_attributes(
    b: Tracer, x: Value, *, min: float | None = None, max: float | None = None
) -> Value:
    return b.clip(x, *(None if v is None or math.isnan(v) else v for v in (min, max)))


def _bound(b: Tracer, bound: Value, unbounded: float) -> Value:
    """A bound of NaN clips nothing, as in ONNX Runtime."""
    if bound.dtype.kind != "f":
        return bound
    return b.map(lambda v: select(call(Fn.EQUAL, v, v), v, unbounded), bound)


@rule("Clip", since=11)
def clip(b: Tracer, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    low, high = low and _bound(b, low, -math.inf), high and _bound(b, high, math.inf)
    if low is not None and high is not None:
        return b.map(Expr.clip, x, b.reshape(low, ()), b.reshape(high, ()))
    if bound := low or high:
        return b.map(partial(call, Fn.MAX if low else Fn.MIN), x, b.reshape(bound, ()))
    return x
