"""How Winograd tiles cover one axis of a convolution with a stride of 1.

A window of more than three taps is a sum of pieces of three, which count as further input channels.
The last piece may overlap the one before it, and then each has half of the taps that they share. So
no piece reads outside the window. A dilated window has tiles whose pixels lie as far apart as its
taps, and the tiles of the other phases fill the gaps.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fissile.arithmetic import ceil_div
from fissile.ir.types import FLOAT32, Array
from fissile.targets.cpu.dsl import Int, maximum, minimum
from fissile.targets.cpu.tiling import toom_cook
from fissile.targets.cpu.tiling.window import WindowAxis

TAPS = 3


@dataclass(frozen=True)
class TileAxis:
    """Tiles of `size` outputs. With a size of 1 there is no transform, and each tap is a piece."""

    window: WindowAxis
    size: int

    @staticmethod
    def of(window: WindowAxis, size: int) -> TileAxis:
        return TileAxis(window, size if window.size >= TAPS else 1)

    @property
    def taps(self) -> int:
        """How many taps one piece has."""
        return TAPS if self.size > 1 else 1

    @property
    def side(self) -> int:
        """The inputs of one piece of a tile, and so its positions."""
        return self.size + self.taps - 1

    @property
    def pieces(self) -> int:
        return ceil_div(self.window.size, self.taps)

    @property
    def step(self) -> int:
        """The distance between a tile's pixels."""
        return self.window.dilation if self.size > 1 else 1

    @property
    def period(self) -> int:
        """The period is the fewest consecutive outputs that make whole tiles."""
        return self.size * self.step

    def count(self, extent: Int) -> Int:
        """The tiles that cover so many outputs."""
        if self.step == 1:
            return ceil_div(extent, self.size)
        return extent // self.period * self.step + minimum(extent % self.period, self.step)

    def start(self, tile: Int) -> Int:
        """A tile's first output, counted from that of the first tile."""
        if self.step == 1:
            return tile * self.size
        return tile // self.step * self.period + tile % self.step

    def first_tap(self, piece: Int) -> Int:
        return minimum(piece * self.taps, self.window.size - self.taps)

    def origin(self, output: Int, piece: Int) -> Int:
        """The input under a piece's first tap."""
        return output + (self.first_tap(piece) * self.window.dilation - self.window.before)

    def samples(self, output: Int, end: Int) -> list[Int]:
        """Inputs before `end`, of which the window of each of a tile's outputs holds one.

        One that would be padding moves to the nearest input under the same taps.
        """
        found, apart = [], self.window.dilation
        for i in toom_cook.SAMPLES[self.size]:
            at = self.origin(output, self.pieces // 2) + i * self.step
            if apart > 1:
                at -= ceil_div(maximum(at + 1 - end, 0), apart) * apart
                at += ceil_div(maximum(-at, 0), apart) * apart
            found.append(minimum(maximum(at, 0), end - 1))
        return found

    def split(self, weights: Array, axis: int) -> Array:
        """Replaces an axis of taps with two: the pieces, and the taps of each."""
        if self.window.size % self.taps:
            taps = np.array([[self.first_tap(i)] for i in range(self.pieces)]) + range(self.taps)
            shares = (1 / np.bincount(taps.ravel())[taps]).astype(FLOAT32)
            factors = np.expand_dims(shares, [*range(2, weights.ndim - axis + 1)])
            return np.asarray(weights.take(taps, axis) * factors)
        return weights.reshape(*weights.shape[:axis], -1, self.taps, *weights.shape[axis + 1 :])
