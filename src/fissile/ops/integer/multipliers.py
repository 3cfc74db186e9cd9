"""Multiplies int32 expressions by reals as TFLite does, with `Fn.RESCALE`."""

from __future__ import annotations

from typing import Any

import numpy as np

from fissile.ir.op import require
from fissile.ir.types import FLOAT64, INT32, Array
from fissile.ops.expression import Expr, Fn, call
from fissile.ops.functions import round_away


def fixed_point(real: Any) -> tuple[Array, Array]:
    """The int32 multipliers and shifts with which `Fn.RESCALE` multiplies by `real`."""
    require(np.isfinite(real).all(), "its scales give a factor that is not finite")
    fraction, shift = np.frexp(np.asarray(real, FLOAT64))
    multiplier = round_away(fraction * 2.0**31)
    carried = multiplier == 2**31
    multiplier, shift = np.where(carried, 2**30, multiplier), shift + carried
    require((shift <= 30).all(), "its scales give a factor of more than 2**30")
    kept = shift >= -31
    return np.asarray(multiplier * kept, INT32), np.asarray(shift * kept, INT32)


def scaled(x: Expr, real: float | np.floating[Any]) -> Expr:
    """An int32 expression times `real`, in TFLite's fixed point."""
    multiplier, shift = fixed_point(real)
    return call(Fn.RESCALE, x, int(multiplier), int(shift))


def halved(x: Expr, count: int) -> Expr:
    """x / 2**count with halves away from zero, for an int32 x with |x| <= 2**30."""
    # The largest multiplier leaves such an x as it is.
    return call(Fn.RESCALE, x, 2**31 - 1, -count)


def times(x: Expr, y: Expr | int) -> Expr:
    """`FixedPoint.times` of two 32-bit numbers."""
    return call(Fn.RESCALE, x, y, 0)
