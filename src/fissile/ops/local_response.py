"""Local response normalisation, decomposed into core ops for the readers of both formats."""

from __future__ import annotations

from functools import reduce
from math import prod

import numpy as np

from fissile.ir.graph import Value
from fissile.ops.builder import Builder
from fissile.ops.expression import Expr, Fn, call

FEW_TAPS = 16


def local_response(
    b: Builder, x: Value, axis: int, reach: tuple[int, int], bias: float, gain: float, power: float
) -> Value:
    """x / (bias + gain * sum of squares) ** power, over `reach` neighbours on each side."""
    extent = x.shape[axis]
    before, after = (min(side, extent) for side in reach)  # a wider window only sees more padding
    taps, squares = before + after + 1, b.mul(x, x)
    if taps <= FEW_TAPS:  # shifted views fill whole vectors in any layout
        wide = b.pad(squares, [(before, after) if a == axis else (0, 0) for a in range(x.rank)])
        sums = reduce(b.add, (b.slice(wide, axis, tap, tap + extent) for tap in range(taps)))
    else:
        lines = b.reshape(squares, (prod(x.shape[:axis]), 1, extent, prod(x.shape[axis + 1 :])))
        sums = b.reshape(
            b.conv(lines, np.ones((1, 1, taps, 1)), padding=[(before, after), 0]), x.shape
        )
    return b.map(lambda v, total: _divided(v, total * gain + bias, power), x, sums)


def _divided(x: Expr, base: Expr, power: float) -> Expr:
    """x / base ** power. The usual powers are square roots, which are several times as quick."""
    root = call(Fn.SQRT, base)
    divisors = {0.5: root, 0.75: root * call(Fn.SQRT, root)}
    return x / divisors[power] if power in divisors else x * call(Fn.POW, base, -power)
