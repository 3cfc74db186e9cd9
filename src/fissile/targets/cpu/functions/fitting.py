"""Polynomials, fitted to a function when code first needs them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from fissile.ir.types import Array

Coefficients = tuple[float, ...]
"""The lowest power first."""

_POINTS = 96
_ROUNDS = 12


def _chebyshev_points(low: float, high: float, count: int) -> Array:
    return (low + high) / 2 + (high - low) / 2 * np.cos((np.arange(count) + 0.5) * np.pi / count)


@cache
def polynomial(
    function: Callable[[float], float], low: float, high: float, degree: int, slack: float = 0
) -> Coefficients:
    """The polynomial of this degree with nearly the least relative error, over `value ** slack`.

    If the range holds 0, the value there is exact. `function` is never asked for it: it must be 1.
    """
    x = _chebyshev_points(low, high, _POINTS)
    y = np.array([function(point) for point in x.tolist()])
    scale = np.abs(y) ** (1 + slack)
    pinned = int(low <= 0 <= high)
    powers = np.vander(x, degree + 1, increasing=True)
    terms = powers[:, pinned:]
    sizes, emphasis = np.abs(terms).max(axis=0), np.ones(_POINTS)
    # Lawson's iteration: least squares, with ever more weight on the points that fit worst.
    for _ in range(_ROUNDS):
        weights = np.sqrt(emphasis) / scale
        system = terms / sizes * weights[:, None]
        found = (np.linalg.lstsq(system, (y - pinned) * weights, rcond=None)[0] / sizes).tolist()
        fitted = [1.0] * pinned + found
        emphasis *= np.abs(powers @ fitted - y) / scale + 1e-17
        emphasis /= emphasis.max()
    return tuple(fitted)


def through(
    function: Callable[[float], float], low: float, high: float, count: int
) -> Coefficients:
    """The polynomial that meets `function` at `count` Chebyshev points."""
    x = _chebyshev_points(low, high, count)
    y = [function(point) for point in x.tolist()]
    return tuple(np.linalg.solve(np.vander(x, increasing=True), y).tolist())
