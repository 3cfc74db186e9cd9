"""TFLite's inverse square root in fixed point, and the normalisation that is made of it."""

from __future__ import annotations

from fissile.ir.graph import Value
from fissile.ir.op import require
from fissile.ir.types import INT32, UINT8
from fissile.ops.builder import Builder
from fissile.ops.expression import Expr, Fn, call, literal, select
from fissile.ops.integer.fixed_point import Q31
from fissile.ops.integer.grid import Grid
from fissile.ops.integer.multipliers import halved, times


def _pairs(x: Expr) -> Expr:
    """By how many pairs of bits `x` can shift left and stay below 2**29."""
    below: list[Expr] = [(x < 2**bit).cast(INT32) for bit in range(3, 29, 2)]
    return sum(below[1:], below[0])


def _half(x: Expr) -> Expr:
    """Half of `x` so shifted, with three integer bits."""
    return halved(call(Fn.SHIFT_RIGHT, call(Fn.SHIFT_LEFT, x, 2 * _pairs(x)), 1), 1)


def _improved(guess: Expr, half: Expr) -> Expr:
    """One of Newton's steps, with three integer bits."""
    cube = times(times(guess, guess), guess) * 64
    return (times(guess, 3 << 27) - times(half, cube)) * 8


def _multiplier(x: Expr, guess: Expr, pairs: Expr) -> Expr:
    root = times(guess, Q31.constant(0.5**0.5))
    return select(x > 1, call(Fn.SHIFT_LEFT, root, (pairs - 11).clip(0)), Q31.one)


def _shift(x: Expr, pairs: Expr) -> Expr:
    return select(x > 1, (pairs - 11).clip(None, 0), 0)


def inverse_root(b: Builder, x: Value) -> tuple[Value, Value]:
    """The multiplier and shift for `Fn.RESCALE` that divide by the root of an int32 below 2**29."""
    half, pairs = b.map(_half, x), b.map(_pairs, x)
    guess = b.map(lambda h: _improved(literal(1 << 28, INT32), h), half)
    for _ in range(4):
        guess = b.map(_improved, guess, half)
    return b.map(_multiplier, x, guess, pairs), b.map(_shift, x, pairs)


def l2_normalize(b: Builder, x: Value, grid: Grid) -> Value:
    """Along the last axis, in 128ths."""
    source = Grid.of(x.type)
    require(x.dtype.itemsize == 1 and x.shape[-1] <= 2**13, "it needs at most 8192 8-bit channels")
    squares = b.reduce("sum", b.map(lambda v: source.centre(v) * source.centre(v), x), -1)

    def divided(v: Expr, multiplier: Expr, shift: Expr) -> Expr:
        if x.dtype == UINT8:
            return grid.store(call(Fn.RESCALE, source.centre(v) * 128, multiplier, shift))
        return grid.store(call(Fn.RESCALE, source.centre(v), multiplier, shift + 7))

    return b.map(divided, x, *inverse_root(b, squares), quantization=grid.quantization)
