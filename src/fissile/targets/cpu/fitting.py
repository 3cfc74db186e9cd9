"""Polynomials and ratios of them, fitted to a function when code first needs them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

Coefficients = tuple[float, ...]
"""The lowest power first."""

_POINTS = 96
_ROUNDS = 12


@cache
def ratio(
    function: Callable[[float], float], low: float, high: float, above: int, below: int
) -> tuple[Coefficients, Coefficients]:
    """A numerator and a denominator of these degrees, with nearly the least relative error.

    If the range holds 0, the value there is exact. `function` is never asked for it: it must be 1.
    """
    x = (low + high) / 2 + (high - low) / 2 * np.cos((np.arange(_POINTS) + 0.5) * np.pi / _POINTS)
    y = np.array([function(point) for point in x.tolist()])
    pinned = int(low <= 0 <= high)
    powers = np.vander(x, max(above, below) + 1, increasing=True)
    terms = np.hstack([powers[:, pinned : above + 1], -y[:, None] * powers[:, 1 : below + 1]])
    sizes = np.abs(terms).max(axis=0)
    emphasis, denominator = np.ones(_POINTS), np.ones(_POINTS)
    # Lawson's iteration: least squares, with ever more weight on the points that fit worst.
    for _ in range(_ROUNDS):
        weights = np.sqrt(emphasis) / np.abs(y * denominator)
        system = terms / sizes * weights[:, None]
        found = (np.linalg.lstsq(system, (y - pinned) * weights, rcond=None)[0] / sizes).tolist()
        top = [1.0] * pinned + found[: above + 1 - pinned]
        bottom = [1.0, *found[above + 1 - pinned :]]
        denominator = powers[:, : below + 1] @ bottom
        emphasis *= np.abs(powers[:, : above + 1] @ top / (denominator * y) - 1) + 1e-17
        emphasis /= emphasis.max()
    return tuple(top), tuple(bottom)


def polynomial(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> Coefficients:
    """As `ratio`, with no denominator."""
    return ratio(function, low, high, degree, 0)[0]


def through(
    function: Callable[[float], float], low: float, high: float, count: int
) -> Coefficients:
    """The polynomial that meets `function` at `count` Chebyshev points."""
    x = (low + high) / 2 + (high - low) / 2 * np.cos((np.arange(count) + 0.5) * np.pi / count)
    y = [function(point) for point in x.tolist()]
    return tuple(np.linalg.solve(np.vander(x, increasing=True), y).tolist())
