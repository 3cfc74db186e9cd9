"""Recognises formulas that have a quicker form than their steps have one by one."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from fissile.ir.types import FLOAT32
from fissile.ops.expression import Expr, Fn
from fissile.ops.formulas import softplus
from fissile.targets.cpu.dsl import Val
from fissile.targets.cpu.functions import maths


class Shortcut(NamedTuple):
    """A node's value, as a function of expressions further down."""

    function: Callable[..., Val]
    operands: tuple[Expr, ...]


@lru_cache(maxsize=4096)
def shortcut(node: Expr) -> Shortcut | None:
    """Finds GELU and the 1 + tanh of its approximation, Mish, and a product with a sigmoid."""
    if node.dtype != FLOAT32:
        return None
    if (tanh := _beside(node, Fn.ADD, 1)) is not None and tanh.fn is Fn.TANH:
        return Shortcut(maths.one_plus_tanh, tanh.operands)
    if node.fn is Fn.TANH:
        for x in (part.operands[0] for part in node.walk() if part.fn is Fn.ABS):
            if x.dtype == FLOAT32 and node.operands[0] == softplus(x):
                return Shortcut(maths.tanh_of_softplus, (x,))
    for product, factor in _either_way(node, Fn.MUL):
        if factor.fn is Fn.SIGMOID:
            return Shortcut(maths.times_sigmoid, (product, *factor.operands))
        for a, b in _either_way(product, Fn.MUL):
            for x, half, step in ((a, b, factor), (a, factor, b), (factor, a, b)):
                if _is_near(half, 0.5) and _is_erf_step(step, x):
                    return Shortcut(maths.gelu, (x,))
    return None


def _is_erf_step(node: Expr, x: Expr) -> bool:
    """Whether `node` is 1 + erf(x / sqrt(2))."""
    erf = _beside(node, Fn.ADD, 1)
    if erf is None or erf.fn is not Fn.ERF:
        return False
    (scaled,) = erf.operands
    if scaled.fn is Fn.DIV:
        return scaled.operands[0] == x and _is_near(scaled.operands[1], math.sqrt(2))
    return _beside(scaled, Fn.MUL, math.sqrt(0.5)) == x


def _either_way(node: Expr, fn: Fn) -> list[tuple[Expr, ...]]:
    """The operands in both orders, if `node` is a call of `fn`."""
    return [node.operands, node.operands[::-1]] if node.fn is fn else []


def _beside(node: Expr, fn: Fn, number: float) -> Expr | None:
    """The other operand, if `node` is a call of `fn` on this number."""
    return next((x for x, other in _either_way(node, fn) if _is_near(other, number)), None)


def _is_near(node: Expr, number: float) -> bool:
    """Whether `node` is the float32 nearest to `number`."""
    return node.fn is Fn.LITERAL and bool(FLOAT32.type(node.value) == FLOAT32.type(number))
