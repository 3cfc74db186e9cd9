"""The fixed-point exponential and its kin, bit for bit as TFLite has them. They fill tables.

A number of `bits` bits with `whole` integer bits has bits - 1 - whole after the point. All arrays
are int64, whatever width they stand for.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import exp
from typing import Any

import numpy as np

from fissile.ir.types import Array

NEWTON_START = 48 / 17
NEWTON_SLOPE = -32 / 17
"""The line that is nearest to 1 / x between 1/2 and 1."""


def halve(x: Any, times: int) -> Array:
    """x / 2**times, with halves away from zero."""
    return np.asarray(np.sign(x) * ((np.abs(x) + ((1 << times) >> 1)) >> times))


@dataclass(frozen=True)
class FixedPoint:
    bits: int

    @property
    def one(self) -> int:
        """The nearest to 1 of the numbers with no integer bits."""
        return (1 << (self.bits - 1)) - 1

    def constant(self, real: float, whole: int = 0) -> int:
        return int(halve(round(real * 2 ** (31 - whole)), 32 - self.bits))

    def saturate(self, x: Any) -> Array:
        return np.asarray(np.clip(x, -self.one - 1, self.one))

    def times(self, x: Any, y: Any) -> Array:
        """The product, which has the integer bits of both."""
        return self.saturate((x * y + (1 << (self.bits - 2))) >> (self.bits - 1))

    def exp(self, x: Array, whole: int) -> Array:
        """For x <= 0: a series on the last quarter, times a factor for each higher bit."""
        point = self.bits - 1 - whole
        quarter = 1 << (point - 2)
        last = (x & (quarter - 1)) - quarter
        result = self._exp_near_zero(self.saturate(last << whole))
        for power in range(-2, min(whole, 5)):
            factor = self.constant(exp(-(2.0**power)))
            result = np.where((last - x) >> (point + power) & 1, self.times(result, factor), result)
        return np.where(x == 0, self.one, np.where(x < -(32 << point), 0, result))

    def reciprocal(self, x: Array) -> Array:
        """1 / (1 + x), for 0 <= x < 1."""
        return self.saturate(self._twice_reciprocal(x) << 1)

    def logistic(self, x: Array, whole: int) -> Array:
        upper = self.reciprocal(self.exp(-np.abs(x), whole))
        return np.where(x == 0, self.constant(0.5), np.where(x > 0, upper, self.one - upper))

    def tanh(self, x: Array, whole: int) -> Array:
        ratio = self._twice_reciprocal(self.exp(-np.abs(x), whole + 1)) - self.constant(1, 2)
        return np.asarray(np.sign(x) * self.saturate(ratio << 2))

    def _exp_near_zero(self, x: Array) -> Array:
        """Taylor's series about -1/8, for -1/4 <= x < 0."""
        x = x + self.constant(1 / 8)
        square = self.times(x, x)
        higher = halve(self.times(square, square), 2) + self.times(square, x)
        series = x + halve(self.times(higher, self.constant(1 / 3)) + square, 1)
        centre = self.constant(exp(-1 / 8))
        return self.saturate(centre + self.times(centre, series))

    def _twice_reciprocal(self, x: Array) -> Array:
        """2 / (1 + x) with two integer bits, by three of Newton's steps."""
        half = (x + self.one + 1) >> 1
        guess = self.constant(NEWTON_START, 2) + self.times(half, self.constant(NEWTON_SLOPE, 2))
        for _ in range(3):
            error = self.constant(1, 2) - self.times(half, guess)
            guess = guess + self.saturate(self.times(guess, error) << 2)
        return guess


Q15 = FixedPoint(16)
Q31 = FixedPoint(32)
