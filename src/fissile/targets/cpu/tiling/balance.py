"""Tells where Strassen's algorithm is about as accurate as the usual sums.

It adds up two pixels, two filters and two input channels before it multiplies, and relies on
cancellation to part them again. So each result has the rounding error of the largest of them, and a
NaN or an infinity spreads. Filters are compared as they are packed, and the rest as a kernel runs.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fissile.ir.types import FLOAT32, Array
from fissile.targets.cpu.dsl import Code, Val, Variable, multiply_add
from fissile.targets.cpu.nests.shuffles import lane_sums

_MOST_FILTER_RATIO = 64
"""The highest ratio of the energies, or sums of squares, of two filters that are added up."""
_MOST_PIXEL_RATIO = 256
"""The highest ratio of the energy of all that a pair mixes to either pixel's. It is 4 at least."""
_NEGLIGIBLE, _MOST_NEGLIGIBLE = 2.0**-12, 0.25
"""A filter is sparse if more than a quarter of its weights have so little of the mean energy.

A sparse filter, as in a filter bank, may pick small inputs out from among large ones.
"""


@np.errstate(all="ignore")
def weight_balance(matrix: Array, k_block: int, width: int) -> Array:
    """The mean energy of each row, and then 1 or 0 for each K block and two panels of `width`.

    1 says that the filters there are dense, finite, and of similar size to their partners.
    """
    rows, verdicts = [], []
    for block in matrix.reshape(-1, k_block, matrix.shape[1]):
        squares = np.square(block)
        filters = squares.mean(axis=0)
        negligible = (squares <= _NEGLIGIBLE * filters).sum(axis=0, dtype=np.uint16)
        is_dense = (negligible <= _MOST_NEGLIGIBLE * k_block).reshape(-1, 2, width)
        pairs = filters.reshape(-1, 2, width)
        is_similar = pairs < _MOST_FILTER_RATIO * pairs[:, ::-1]
        rows.append(squares.mean(axis=1))
        verdicts.append((is_dense & is_similar).all(axis=(1, 2)))
    return np.concatenate(rows + verdicts, dtype=FLOAT32)


class BalanceTest:
    """Compares the energy of each pixel's own products with that of all that a pair mixes."""

    def __init__(self, code: Code, lanes: int) -> None:
        self._energies = [Variable(code.constant(0, FLOAT32, lanes)) for _ in range(3)]

    def add(self, upper: Sequence[Val], lower: Sequence[Val], weights: Sequence[Val]) -> None:
        """Counts a vector from each half of both pixels. `weights` are those rows' energies."""
        squares = [[x * x for x in pixel] for pixel in (upper, lower)]
        crossed = [a + b for a, b in zip(*squares, strict=True)][::-1]
        for energy, (first, second) in zip(self._energies, (*squares, crossed), strict=True):
            energy.value += multiply_add(first, weights[0], second * weights[1])

    def fails(self) -> Val:
        """Whether the pair is unbalanced, which it is too with a NaN, an infinity or all zeros."""
        upper, lower, crossed = (energy.value for energy in self._energies)
        own = lane_sums([upper, lower])
        return (~(lane_sums([upper + lower + crossed]) < own * _MOST_PIXEL_RATIO)).any()
