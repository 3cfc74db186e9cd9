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
_LEAST_SHARE = 2.0**-8
"""Below this share of an input channel's usual energy, a panel ignores it, and it may be huge."""


@np.errstate(all="ignore")
def weight_balance(matrix: Array, k_block: int, width: int) -> Array:
    """The mean energy of each row, and then 1 or 0 for each K block and two panels of `width`.

    1 says that the filters there are finite, read all channels, and are as large as their partners.
    """
    blocks = matrix.reshape(-1, k_block, matrix.shape[1] // (2 * width), 2, width)
    rows, verdicts = [], []
    for squares in map(np.square, blocks):
        rows.append(squares.mean(axis=(1, 2, 3)))
        verdicts.append(_are_balanced(squares))
    return np.concatenate(rows + verdicts, dtype=FLOAT32)


def _are_balanced(squares: Array) -> Array:
    """The verdicts for one K block, whose squared weights are [channel, pair, panel, filter]."""
    filters = squares.mean(axis=0)
    is_similar = filters < _MOST_FILTER_RATIO * filters[:, ::-1]
    negligible = (squares <= _NEGLIGIBLE * filters).sum(axis=0, dtype=np.uint16)
    is_dense = negligible <= _MOST_NEGLIGIBLE * len(squares)
    shares = np.einsum("cpqf,pqf->cpq", squares, 1 / (filters + np.finfo(FLOAT32).tiny))
    ignores = shares < _LEAST_SHARE * shares.mean(axis=(1, 2), keepdims=True)
    return np.asarray((is_similar & is_dense).all(axis=(1, 2)) & ~ignores.any(axis=(0, 2)))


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
