"""Keeps an outlier in the input of a Winograd kernel from spoiling results that do not read it.

Winograd's transforms mix all the inputs of a tile, and rely on cancellation to part them again. A
NaN, an infinity or a number far above its neighbours does not cancel. `OutlierTest` finds such
tiles while they are transformed, and `convolve_directly` computes them without the transforms.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from fissile.ir.types import FLOAT32
from fissile.targets.cpu.dsl import (
    Bool,
    Int,
    Pointer,
    Val,
    Variable,
    known,
    minimum,
    multiply_add,
    select,
)
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Range
from fissile.targets.cpu.nests.shuffles import lane_sums
from fissile.targets.cpu.tiling.accumulators import Accumulators, Element
from fissile.targets.cpu.tiling.loops import blocks
from fissile.targets.cpu.tiling.tile import RegisterTile
from fissile.targets.cpu.tiling.tile_axis import TileAxis
from fissile.targets.cpu.tiling.window import WindowAxis

_MOST_ENERGY = 2.0**18
"""The highest ratio of a tile's energy to a sample's. Among equal pixels it is about 200."""
_ZERO_ENERGY = 16
"""What each channel of a pixel of zeros counts as, since zeros say nothing of an image's scale."""


class PaddedInput:
    """The input of a convolution, with `zero` around the part that the frame's region reads.

    Rows and columns beyond that part may not exist yet, so they count as padding too.
    """

    def __init__(
        self,
        frame: Frame,
        planes: WindowAxis,
        windows: tuple[WindowAxis, WindowAxis],
        depth: int,
        lanes: int,
        zero: int = 0,
    ) -> None:
        self.frame, self.view, self.planes = frame, frame.input(0), planes
        self.depth, self.lanes = depth, lanes
        self.zeros = frame.code.filled(zero, self.view.dtype, lanes)
        self.bottom, self.right = (
            minimum(frame.region[axis].stop + (x.span - 1 - x.before), self.view.shape[axis])
            for axis, x in enumerate(windows, 2)
        )

    def planes_of(self, n: Int) -> Iterator[tuple[Int, Int]]:
        """Loops over the planes that output plane `n` reads. Yields each after its tap."""
        return self.planes.taps(self.frame, n, self.view.shape[0])

    def lacks_row(self, row: Int) -> Bool:
        return (row < 0) | (row >= self.bottom)

    def lacks_column(self, column: Int) -> Bool:
        return (column < 0) | (column >= self.right)

    def load(self, start: Pointer, count: int, is_padding: Bool = False) -> Val:
        """A vector of `count` channels."""
        stride = self.view.channel_stride(is_padding)
        return start.unless(is_padding, self.zeros).load(self.lanes, count, stride)


class OutlierTest:
    """Compares the energy of a tile, a sum of squares over all channels, with that of its samples.

    Every window in the tile holds a sample (`TileAxis.samples`). If none of those is far below the
    tile as a whole, then no result is small beside the rounding errors of the transforms.
    """

    def __init__(self, source: PaddedInput) -> None:
        self._source, self._zero = source, source.frame.code.constant(0, FLOAT32, source.lanes)
        self._energy = Variable(self._zero)

    def add(self, transformed: Val) -> None:
        """Counts a vector of transformed inputs in the tile's energy."""
        self._energy.value = multiply_add(transformed, transformed, self._energy.value)

    def fails(self, n: Int, rows: Sequence[Int], columns: Sequence[Int]) -> Val:
        """Whether the tile has an outlier. Its samples, at most four, are where these cross."""
        source, view, depth = self._source, self._source.view, self._source.depth
        if not (rows and columns):
            return (~(self._energy.value < math.inf)).any()
        lines = [view.at(n, 0, row, 0) for row in rows]
        offsets = [column * view.strides[3] for column in columns]
        samples = [(line + offset, Variable(self._zero)) for line in lines for offset in offsets]
        for c, count in blocks(source.frame.code, Range(0, depth), depth, source.lanes):
            for start, energy in samples:
                x = source.load(start + c * view.strides[1], count)
                energy.value = multiply_add(x, x, energy.value)
        energies = lane_sums([energy.value for _, energy in samples])
        limits = select(energies > 0, energies, _ZERO_ENERGY * depth) * _MOST_ENERGY
        return (~(lane_sums([self._energy.value]) < limits)).any()


def convolve_directly(
    source: PaddedInput,
    tile: RegisterTile,
    corner: tuple[Int, Int, Int],
    axes: tuple[TileAxis, TileAxis],
    weights: Callable[[Int, Int, Int], Sequence[Val]],
    epilogue: Epilogue,
) -> None:
    """Computes the region's part of one Winograd tile, in little code.

    `weights` takes a first filter, a step along the input channels of all the window's planes and
    pieces, and a row of that piece. It gives a vector for each of the piece's columns.
    """
    frame, view, (n, top, x), (down, across) = source.frame, source.view, corner, axes
    code, (_, channels, rows, columns), size = frame.code, frame.region, tile.vector_channels
    pixels, taps, filters = range(across.size), range(across.taps), frame.output.shape[1]
    uses = [[(j - t, t) for t in taps if j - t in pixels] for j in range(across.side)]
    steps, pieces = source.depth // tile.k_lanes, down.pieces * across.pieces
    terms = source.planes.size * pieces * down.taps * across.taps * source.depth

    def lines(y: Int) -> Iterator[tuple[Int, Int, Pointer, Int]]:
        """Yields each row of each piece: the piece's number, the tap, the line and its start."""
        for plane_tap, plane in source.planes_of(n):
            for piece in code.loop(pieces):
                for tap in code.loop(down.taps):
                    row = down.origin(y, piece // across.pieces) + tap * down.step
                    left = across.origin(x, piece % across.pieces)
                    with code.when((row >= 0) & (row < source.bottom)):
                        yield piece + plane_tap * pieces, tap, view.at(plane, 0, row, left), left

    for c in code.loop(*channels, size):
        for y in code.loop(top, minimum(top + down.period, rows.stop), down.step):
            sums = Accumulators.of(code, tile.summing(terms), across.size, size)
            for piece, tap, line, left in lines(y):
                offsets = range(0, across.side * across.step, across.step)
                outside = [source.lacks_column(left + j) for j in offsets]
                strides = [select(is_padding, 0, view.strides[1]) for is_padding in outside]
                starts = [
                    (line + j * view.strides[3]).unless(is_padding, source.zeros)
                    for j, is_padding in zip(offsets, outside, strict=True)
                ]
                for k in sums.loop(steps, rows=across.taps, unroll=0):
                    elements = [
                        Element(start + k * tile.k_lanes * by, used, 1 if view.is_dense(1) else by)
                        for start, by, used in zip(starts, strides, uses, strict=True)
                    ]
                    vectors = weights(c, k + piece * steps, tap)
                    sums.step(elements, [[vector] for vector in vectors])
            cursor = epilogue.at(frame, n, c, y, x)
            count = size if known(filters % size, 0) else minimum(filters - c, size)
            for j in pixels:
                with code.when(x + j * across.step < columns.stop):
                    cursor.store(sums.results(j)[0], 1, count, {3: j * across.step})
