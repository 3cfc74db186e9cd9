"""The shape of a register tile, its cost, and the packing of the weights that it reads.

A tile holds the sums of a few pixels by a few vectors of output channels. Each step broadcasts one
input element for each pixel, and multiplies it by a row of a panel: the weights of those channels,
packed in the order in which they are read. `accumulators.py` emits that loop.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.types import FLOAT32, Array, DType
from fissile.targets.cpu.machine import Machine
from fissile.targets.cpu.tiling.loops import run_lengths
from fissile.targets.cpu.tiling.weight_formats import BF16
from fissile.targets.summation import is_long_sum

FROM_L2, LANE_SUM = 2.55, 3
"""The cycles to load a vector of weights from L2, and to add up two vectors' `k_lanes`."""
OVERLAP = 0.08
"""Loads and multiply-adds overlap, but for this fraction of whichever takes less time."""
_FEW_CHANNELS = 4
"""Fewer channels in a vector of sums pay only where the whole layer has hardly more."""


@dataclass(frozen=True)
class RegisterTile:
    """The accumulators that stay in registers: `pixels` by `vectors`, each of `lanes`."""

    pixels: int
    vectors: int
    lanes: int
    k_lanes: int = 1
    """How many input elements one step takes. Each channel then has that many lanes of partial
    sums, so that few channels fill whole vectors, and one broadcast feeds more multiply-adds."""
    stored: DType = FLOAT32
    """The elements of its panels: float32, `BF16`, or integers."""
    is_long: bool = False
    """Whether its sums have so many terms that they must be compensated."""

    def summing(self, terms: int) -> RegisterTile:
        """This tile, for float sums of so many terms."""
        return replace(self, is_long=is_long_sum(terms))

    @property
    def vector_channels(self) -> int:
        """Channels in one vector of sums."""
        return self.lanes // self.k_lanes

    @property
    def channels(self) -> int:
        return self.vectors * self.vector_channels

    def __str__(self) -> str:
        split = f"/{self.k_lanes}" * (self.k_lanes > 1)
        return f"{self.pixels}x{self.channels}{split}" + " bf16" * (self.stored == BF16)

    def step_cycles(
        self, pixels: int | None, channels: int, sharing: int = 1, in_l1: bool = False
    ) -> float:
        """The cycles of one input element for a row of `pixels`, at all the channels.

        If `pixels` is None, they are for one pixel of a long row. `sharing` is how many taps of a
        window use each element that is loaded.
        """

        def cycles(length: int, vectors: int) -> float:
            # Two multiply-adds and one wide load a cycle, and up to five cycles of latency.
            products, loads = length * vectors / 2, (length - 1) / sharing + 1 + vectors
            bound = max(products, loads, 5, 0 if in_l1 else FROM_L2 * vectors)
            return bound + OVERLAP * min(products, loads) + 0.1 if vectors else 0

        total = self.row_cycles(self.pixels if pixels is None else pixels, channels, cycles)
        return total / self.k_lanes / (self.pixels if pixels is None else 1)

    def row_cycles(self, pixels: int, channels: int, cycles: Callable[[int, int], float]) -> float:
        """Adds up what `cycles` gives for the pixels and vectors of each tile in a row."""
        full, rest = divmod(ceil_div(channels, self.vector_channels), self.vectors)
        runs = run_lengths(pixels, self.pixels).items()
        return sum(count * (full * cycles(n, self.vectors) + cycles(n, rest)) for n, count in runs)

    def sum_cycles(
        self, machine: Machine, channels: int, pixels: int | None, depth: InnerAxis
    ) -> float:
        """As `step_cycles`, for the whole inner axis."""
        panel = 4 * depth.steps * self.channels
        held = (self.pixels + depth.taps) * self.vectors < machine.registers
        sharing, in_l1 = depth.taps if held else 1, 4 * depth.steps * channels < machine.l1 // 2
        steps = depth.steps * self.step_cycles(pixels, channels, sharing, in_l1)
        # A panel shares L2 with the next, which is on its way, and with the input.
        if 0 < machine.l2 * 0.4 < panel:
            steps *= 1.3
        stores = ceil_div(channels, self.channels) * ceil_div(self.channels, self.lanes)
        return steps + (pixels or 1) * stores * LANE_SUM * self._lane_sums

    @property
    def _lane_sums(self) -> int:
        """How many pairs of vectors are added up to give one of finished sums."""
        vectors = self.k_lanes if self.vector_channels >= _FEW_CHANNELS else self.vectors
        return sum(ceil_div(vectors, 2**n) for n in range(1, self.k_lanes.bit_length()))


class InnerAxis(NamedTuple):
    """The axis that a tile sums over, as far as it bears on the tile's cost."""

    steps: int = 1
    adjacent: int = 1
    """How many of those elements in a row are neighbours in memory."""
    taps: int = 1
    """How many neighbouring pixels use each element."""


@lru_cache(maxsize=1024)
def choose_tile(
    machine: Machine,
    channels: int,
    pixels: int | None,
    longest: int = 16,
    depth: InnerAxis | None = None,
) -> RegisterTile:
    """The quickest tile for rows of `pixels`, or for long rows of any length."""
    tiles, depth = [], depth or InnerAxis()
    fewest = 1 if channels < 2 * _FEW_CHANNELS and not machine.is_microcontroller else _FEW_CHANNELS
    for k_lanes in (1, 2, 4, 8, 16):
        if k_lanes > 1 and (k_lanes * fewest > machine.lanes or depth.adjacent % k_lanes):
            continue
        for vectors in range(1, min(ceil_div(channels * k_lanes, machine.lanes), 8) + 1):
            # One register holds the pixel, and one each of the weights.
            most = min((machine.registers - 1 - vectors) // vectors, longest, pixels or longest)
            heights = range(most, most // 2, -1)
            tiles += [RegisterTile(n, vectors, machine.lanes, k_lanes) for n in heights]
    return min(tiles, key=lambda tile: tile.sum_cycles(machine, channels, pixels, depth))


def pack_panels(matrix: Array, tile: RegisterTile) -> Array:
    """Packs [..., steps, channels] as panels, [..., block, step, channel], flat for each matrix.

    Channels are padded with zeros to whole vectors, so block `c` starts at `c * steps`. Each
    channel has `k_lanes` consecutive steps side by side.
    """
    *batch, steps, channels = matrix.shape
    packed = np.zeros((*batch, steps * round_up(channels, tile.vector_channels)), matrix.dtype)
    stepped = (*batch, steps // tile.k_lanes)
    for first in range(0, channels, tile.channels):
        part = matrix[..., first : first + tile.channels]
        width = round_up(part.shape[-1], tile.vector_channels)
        panel = packed[..., first * steps : (first + width) * steps]
        rows = panel.reshape(*stepped, width, tile.k_lanes).swapaxes(-1, -2)
        rows[..., : part.shape[-1]] = part.reshape(*stepped, tile.k_lanes, part.shape[-1])
    return packed
