"""Elementwise functions that are no single `Fn`, which readers build and kernels may recognise."""

from __future__ import annotations

from math import pi, sqrt

from fissile.ops.expression import Expr, Fn, call, select


def erf_gelu(x: Expr) -> Expr:
    return x * 0.5 * (call(Fn.ERF, x * sqrt(0.5)) + 1)


def tanh_gelu(x: Expr) -> Expr:
    return x * 0.5 * (call(Fn.TANH, (x + x * x * x * 0.044715) * sqrt(2 / pi)) + 1)


def log1p(x: Expr) -> Expr:
    """log(1 + x). Near 0, Kahan's quotient cancels the rounding of the sum."""
    u = x + 1
    near = select(call(Fn.EQUAL, u, 1), x, call(Fn.LOG, u) * (x / (u - 1)))
    return select(call(Fn.ABS, x) < 0.5, near, call(Fn.LOG, u))


def leaky(x: Expr, slope: Expr | float) -> Expr:
    return select(x < 0, x * slope, x)


def floor_remainder(x: Expr, y: Expr) -> Expr:
    """The remainder that has the divisor's sign, as in Python."""
    rest = call(Fn.REMAINDER, x, y)
    return select(_opposed(rest, y), rest + y, rest)


def floor_quotient(x: Expr, y: Expr) -> Expr:
    """x / y, rounded toward minus infinity."""
    if x.dtype.kind == "f":
        return call(Fn.FLOOR, x / y)
    return x / y - _opposed(call(Fn.REMAINDER, x, y), y).cast(x.dtype)


def _opposed(x: Expr, y: Expr) -> Expr:
    return call(Fn.OR, call(Fn.AND, y > 0, x < 0), call(Fn.AND, y < 0, x > 0))


def softplus(x: Expr) -> Expr:
    # Split at zero, so that the exponential cannot overflow.
    tail = call(Fn.EXP, -call(Fn.ABS, x))
    total = tail + 1
    # Far below zero, the whole result is what that sum rounded away.
    return x.clip(0) + call(Fn.LOG, total) + (tail - (total - 1))
