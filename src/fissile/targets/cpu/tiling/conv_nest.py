"""The loop nest that every direct convolution shares, whatever its type of number.

The output is covered by register tiles, each a `PixelRun` by a `FilterBlock`. `ConvNest` orders the
two loops, and finds and prefetches the panels. A kernel adds only the code of one tile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.types import INT32
from fissile.targets.cpu.dsl import Code, Int, Pointer, known
from fissile.targets.cpu.frame import Frame, Range, TensorView
from fissile.targets.cpu.nests.nest import unwrapped
from fissile.targets.cpu.tiling.loops import blocks, even_runs, run_lengths, runs
from fissile.targets.cpu.tiling.prefetch import Prefetcher
from fissile.targets.cpu.tiling.tile import RegisterTile
from fissile.targets.cpu.tiling.window import Phase, Planes, WindowAxis, WindowRow, window_rows

SHORT_ROW = 48
"""A short row has fewer pixels than this, so a last tile that is not full costs much of it."""
_MOST_LENGTHS = 3
"""Each length of run is another copy of a tile's code."""
_Pixels = TypeVar("_Pixels")


class PixelRun(NamedTuple):
    """The pixels of one tile: `length` neighbours from `x`, counted within their phase."""

    n: Int
    y: Int
    x: Int
    length: int
    phase: Phase

    @property
    def column(self) -> Int:
        """The output column of the first pixel."""
        return self.phase.column(self.x)


class FilterBlock(NamedTuple):
    """The output channels of one tile, and their weights."""

    first: Int
    channels: int
    position: Int
    """The first channel's place in packed tables, where each group fills whole vectors."""
    panel: Pointer
    prefetchers: Sequence[Prefetcher]
    """These fetch the next panel while this one is in use."""


@dataclass(frozen=True)
class ConvNest:
    """A convolution's sizes, and how tiles cover it. The panels are a kernel's last weights."""

    rows: WindowAxis
    columns: WindowAxis
    depth: int
    filters: int
    """With `depth`, the output and the input channels of one group."""
    groups: int
    tile: RegisterTile
    steps: int
    """The rows of a panel, each of which is one step of the inner loop."""
    step_size: int
    """How many weights a row of a panel holds for each filter."""
    planes: Planes
    panels_outermost: bool = False
    """Whether one panel serves all the pixels before the next is read, or the reverse."""
    prefetches_panels: bool = False
    lengths: tuple[int, ...] = ()
    """The possible run lengths, if `joined_rows` joined a count of rows known only at run time."""

    @property
    def padded_channels(self) -> int:
        """The output channels, with those that fill each group's last vector."""
        return self.groups * round_up(self.filters, self.tile.vector_channels)

    @property
    def weight_count(self) -> int:
        """The elements of all the panels."""
        return self.padded_channels * self.steps * self.step_size

    @property
    def window_height(self) -> int:
        """The rows of the window, in all its planes."""
        return self.planes.size * self.rows.size

    def window_rows(self, frame: Frame, n: Int, y: Int) -> Iterator[tuple[Int, WindowRow]]:
        """Loops over the window's rows that are not padding. Yields each after its number."""
        for plane_tap, row_tap, row in window_rows(frame, self.planes, self.rows, n, y):
            yield row_tap + plane_tap * self.rows.size, row

    def joined_rows(self, frame: Frame) -> Iterator[tuple[ConvNest, Frame]]:
        """Takes the short rows of a pointwise layer as one, so that tiles need not end with them.

        Yields the nest and the frames to run. Where rows are not end to end, they stay as they are.
        """
        lengths = self._joined_lengths(frame)
        if not 0 < len(lengths) <= _MOST_LENGTHS:
            yield self, frame
            return
        width = frame.region[3].size
        for part in unwrapped(frame):
            batch, channels, (top, bottom), _ = part.region
            region = (batch, channels, Range(0, 1), Range(top * width, bottom * width))
            is_known = isinstance(bottom - top, int)
            yield self if is_known else replace(self, lengths=lengths), replace(part, region=region)

    def _joined_lengths(self, frame: Frame) -> tuple[int, ...]:
        """The lengths of run that joined rows would take, or none if they cannot be joined."""
        (height, width), longest = frame.output.shape[2:], self.tile.pixels
        views = [frame.output, *filter(None, frame.views)]
        if not (
            self.rows == self.columns == WindowAxis()
            and self.planes == Planes()
            and isinstance(height, int)
            and isinstance(width, int)
            and height > 1
            and width < SHORT_ROW
            and width % longest
            and known(frame.region[3].size, width)
            and frame.weights
            and all(_is_end_to_end(view, width) for view in views)
        ):
            return ()
        is_whole = known(frame.region[2].size, height) and all(x.ring_axis is None for x in views)
        counts = [height] if is_whole else range(1, height + 1)
        found = {n for rows in counts for n in run_lengths(rows * width, longest)}
        return tuple(sorted({longest, *found}, reverse=True))

    def each_group(self, frame: Frame) -> Iterator[Int]:
        """Loops over the groups in the region, which is cut only between them."""
        bounds = (0, 1) if self.groups == 1 else (c // self.filters for c in frame.region[1])
        return frame.code.loop(*bounds)

    def runs(self, code: Code, region: Sequence[Range], phase: Phase) -> Iterator[PixelRun]:
        """Loops over one phase of the region's pixels."""
        batch, rows, pixels = region[0], region[2], phase.pixels(region[3])
        for n in code.loop(*batch):
            for y in code.loop(*rows):
                for x, length in (
                    even_runs(code, pixels, self.lengths)
                    if self.lengths
                    else runs(code, pixels, self.tile.pixels)
                ):
                    yield PixelRun(n, y, x, length, phase)

    def count_runs(self, region: Sequence[Range], phase: Phase) -> Int:
        batch, _, rows, columns = region
        return batch.size * rows.size * ceil_div(phase.pixels(columns).size, self.tile.pixels)

    def tiles(
        self,
        frame: Frame,
        group: Int,
        pixels: Callable[[], Iterator[_Pixels]],
        count: Int = 1,
        pack: Callable[[Frame, Int, int], Pointer] | None = None,
    ) -> Iterator[tuple[FilterBlock, _Pixels]]:
        """Loops over the tiles of one group. `pixels` loops over `count` runs, and prepares each.

        If the weights are not packed beforehand, `pack` makes the panel for a block of channels.
        """

        def filter_blocks() -> Iterator[FilterBlock]:
            tile, size = self.tile, self.tile.vector_channels
            inside = frame.region[1] if self.groups == 1 else Range(0, self.filters)
            for c, channels in blocks(frame.code, inside, self.filters, tile.channels):
                first, position = group * self.filters + c, group * round_up(self.filters, size) + c
                if pack is None:
                    panel = frame.weights[-1].to(tile.stored)
                    panel += position * (self.steps * self.step_size)
                else:
                    panel = pack(frame, first, channels)
                prefetchers = []
                if self.panels_outermost and self.prefetches_panels:
                    row_bytes = round_up(channels, size) * self.step_size * tile.stored.itemsize
                    words, width = panel.to(INT32), ceil_div(row_bytes, INT32.itemsize)
                    prefetchers = [Prefetcher.of_next_panel(words, width, self.steps, count)]
                yield FilterBlock(first, channels, position, panel, prefetchers)

        if self.panels_outermost:
            return ((block, run) for block in filter_blocks() for run in pixels())
        return ((block, run) for run in pixels() for block in filter_blocks())


def _is_end_to_end(view: TensorView, width: int) -> bool:
    """Whether each row of an image starts where the one before it ends."""
    down, across = view.strides[2:]
    return isinstance(across, int) and known(down, width * across)
