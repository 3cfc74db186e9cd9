"""A tile's accumulators, and the steps that add to them."""

from __future__ import annotations

from collections.abc import Sequence

from fissile.ir.types import FLOAT32, FLOAT64, DType
from fissile.targets.cpu.dsl import Code, Int, Pointer, Val, Variable, multiply_add
from fissile.targets.cpu.tiling.narrow import load_weights
from fissile.targets.cpu.tiling.tile import Tile


class Sums:
    """The accumulators of one tile."""

    def __init__(self, first: Sequence[Val], pixels: int, fold: int = 1) -> None:
        self.lanes, self.fold = first[0].lanes, fold
        self._sums = [[Variable(start) for start in first] for _ in range(pixels)]

    @staticmethod
    def zeros(code: Code, pixels: int, channels: int, lanes: int, dtype: DType = FLOAT32) -> Sums:
        return Sums([code.constant(0, dtype, lanes)] * -(-channels // lanes), pixels)

    @staticmethod
    def of(code: Code, tile: Tile, pixels: int, channels: int) -> Sums:
        """Zeros, folded as the tile is."""
        zero = code.constant(0, FLOAT32, tile.lanes)
        return Sums([zero] * -(-channels // tile.unit), pixels, tile.fold)

    @property
    def width(self) -> int:
        """Elements in a row of this tile's panel."""
        return len(self._sums[0]) * self.lanes

    def __getitem__(self, pixel: int) -> list[Val]:
        """One pixel's sums, with a lane for each channel."""
        sums = [total.value for total in self._sums[pixel]]
        even, odd = range(0, 2 * self.lanes, 2), range(1, 2 * self.lanes, 2)
        for _ in range(self.fold.bit_length() - 1):
            seconds: list[Val | float] = [*sums[1::2], 0]
            pairs = zip(sums[::2], seconds, strict=False)
            sums = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in pairs]
        return sums

    def __setitem__(self, pixel: int, values: Sequence[Val]) -> None:
        for total, value in zip(self._sums[pixel], values, strict=True):
            total.value = value

    def step(self, pixels: Sequence[Pointer], row: Pointer) -> None:
        """Adds each pixel's element times one row of the panel."""
        self.window_step([(pixel, [(i, 0)], 1) for i, pixel in enumerate(pixels)], [row])

    def window_step(
        self,
        elements: Sequence[tuple[Pointer, Sequence[tuple[int, int]], Int]],
        rows: Sequence[Pointer],
    ) -> None:
        """Several steps that share elements.

        Each element comes with the (pixel, row) that use it, and the stride of its fold.
        """
        vectors = len(self._sums[0])
        together = (len(self._sums) + len(rows)) * vectors < rows[0].code.machine.registers
        for held in [range(len(rows))] if together else [[row] for row in range(len(rows))]:
            weights = {
                row: [load_weights(rows[row] + j * self.lanes, self.lanes) for j in range(vectors)]
                for row in held
            }
            for pointer, uses, stride in elements:
                wanted = [(pixel, row) for pixel, row in uses if row in weights]
                element = self._broadcast(pointer, stride) if wanted else None
                for pixel, row in wanted:
                    assert element is not None
                    for total, weight in zip(self._sums[pixel], weights[row], strict=True):
                        total.value = multiply_add(element, weight, total.value)

    def _broadcast(self, pointer: Pointer, stride: Int) -> Val:
        if self.fold == 1:
            return pointer.reload().splat(self.lanes)
        if self.fold == 2 and isinstance(stride, int) and stride == 1:
            return pointer.to(FLOAT64).reload().splat(self.lanes // 2).bits_as(FLOAT32)
        # As `reload`, which at this width would not become one instruction with the broadcast.
        pointer.code.statement('fence syncscope("singlethread") seq_cst')
        elements = pointer.load(self.fold, stride=stride)
        return elements.shuffle([lane % self.fold for lane in range(self.lanes)])
