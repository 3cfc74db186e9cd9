"""Sliding windows without stored padding, for the kernels of convolutions and pools.

Rows of the window that fall outside the input are skipped. Columns are handled a run of pixels at a
time: only the few at either end of a run can ever be outside, and only those are tested.

A kernel sees a volume as a batch of images, its planes, with a window along that batch too.
Any further spatial axes are loops around that.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import prod
from typing import NamedTuple

from fissile.arithmetic import ceil_div
from fissile.ir.size import is_symbolic, span
from fissile.ir.types import Shape
from fissile.ops.conv import ConvTranspose
from fissile.ops.window import Sliding
from fissile.targets.cpu.dsl import Bool, Code, Int, Pointer, maximum, minimum
from fissile.targets.cpu.frame import Frame, OuterAxis, Range, TensorView
from fissile.targets.cpu.nests.moves import positions
from fissile.targets.cpu.tiling.loops import blocks
from fissile.targets.offer import Axes

UNROLLED_TAPS = 7
"""A wider window is a loop, so that the code stays small."""
UNROLLED_PHASES = 8
"""A transposed window with more phases than this loops over them too."""
_MOST_PADDING = 2**16
"""Symbolic padding that has no such bound is pinned."""


@dataclass(frozen=True)
class Column:
    """An input column that a run of pixels reads, counted from the run's own start."""

    offset: Int
    outside: Bool
    uses: list[tuple[int, int]]
    """The pixels of the run that read it, each with its tap's position in the list of taps."""


@dataclass(frozen=True)
class WindowAxis:
    """A sliding window along one axis, with its padding `before` and `after`.

    Where the padding depends on a symbolic size, these are the most that it can be. For a
    transposed window, whose padding crops the result, they are the least.
    """

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    transposed: bool = False
    parameter: int | None = None
    """Which of a call's parameters has the padding before, if that is symbolic."""
    most_unrolled: int = UNROLLED_TAPS
    together: int = 1
    """If the taps are a loop, how many of them one turn takes."""

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def actual_before(self, frame: Frame) -> Int:
        return self.before if self.parameter is None else frame.parameters[self.parameter]

    def origin(self, frame: Frame, y: Int) -> Int:
        """The input index of the first tap of output `y`."""
        return y * self.stride - self.actual_before(frame)

    def taps(self, frame: Frame, y: Int, extent: Int) -> Iterator[tuple[Int, Int]]:
        """Loops over the taps of output `y` that lie inside. Yields each with its input index."""
        code = frame.code
        if self.transposed:
            for tap in code.loop(self.size):
                scaled = code.index(y + self.actual_before(frame) - tap * self.dilation)
                source = scaled // self.stride
                with code.when(
                    (scaled >= 0) & scaled.equals(source * self.stride) & (source < extent)
                ):
                    yield tap, source
            return
        origin = self.origin(frame, y)
        first = ceil_div(maximum(-origin, 0), self.dilation) if self.before else 0
        stop: Int = self.size
        if self.after:
            stop = minimum(ceil_div(maximum(extent - origin, 0), self.dilation), self.size)
        yield from ((tap, origin + tap * self.dilation) for tap in code.loop(first, stop))

    def fraction_inside(self, extent: int) -> float:
        """About what fraction of the taps lie inside an input of this extent."""
        if self.transposed:
            return 1 / self.stride
        skipped = sum(pad * (pad + 1) / 2 for pad in (self.before, self.after)) / self.dilation
        return max(1 - skipped / (self.size * max(extent, 1)), 1 / self.size)

    @property
    def is_looped(self) -> bool:
        return self.size > self.most_unrolled and not self.transposed

    def columns(
        self, code: Code, phase: Phase, start: Int, length: int, extent: Int, skips: bool = True
    ) -> Iterator[tuple[list[Int], list[Column]]]:
        """Loops over one row of the window for a run of pixels. Yields taps and what they read.

        If it `skips`, columns that are known to be padding are left out.
        """
        if self.is_looped:
            for first, count in blocks(code, Range(0, self.size), self.size, self.together):
                shifts = range(0, count * self.dilation, self.dilation)
                found, moved = [], first * self.dilation + (phase.shift - self.before)
                for j, uses in _uses(shifts, length, self.stride):
                    at = start * self.stride + moved + j
                    outside = bool(self.before or self.after) and (at < 0) | (at >= extent)
                    found.append(Column(moved + j, outside, uses))
                yield [first + i for i in range(count)], found
            return
        found = [
            Column(j + phase.shift, phase.outside(start, length, j, extent), uses)
            for j, uses in _uses([shift for _, shift in phase.taps], length, phase.stride)
        ]
        if inside := [column for column in found if not skips or column.outside is not True]:
            yield [tap for tap, _ in phase.taps], inside

    def phases(self, frame: Frame | None = None) -> list[Phase]:
        """Without a `frame`, they are as if the padding were just `before`."""
        before = self.before if frame is None else self.actual_before(frame)
        if not self.transposed:
            taps = tuple((k, k * self.dilation - self.before) for k in range(self.size))
            safe = self.span - 1 - self.before - self.after
            return [Phase(taps, self.stride, safe, shift=self.before - before)]
        found = []
        for first in range(self.stride):
            shifts = ((k, first + self.before - k * self.dilation) for k in range(self.size))
            taps = tuple((k, at // self.stride) for k, at in shifts if at % self.stride == 0)
            beyond = (self.span - self.before - self.after - 1 - first) // self.stride
            found.append(Phase(taps, 1, -beyond, first, self.stride, cropped=before - self.before))
        return found

    def each_phase(self, frame: Frame) -> Iterator[Phase]:
        """Loops over the phases. Where there are many, those that read alike share their code."""
        phases = self.phases(frame)
        if len(phases) <= UNROLLED_PHASES:
            yield from phases
            return

        def reads(phase: Phase) -> object:
            return [(tap - phase.first, shift) for tap, shift in phase.taps], phase.safe

        for _, alike in groupby(phases, reads):
            head, *rest = alike
            for later in frame.code.loop(1 + len(rest)):
                taps = tuple((tap + later, shift) for tap, shift in head.taps)
                yield replace(head, taps=taps, first=head.first + later)


def _uses(
    shifts: Sequence[int], length: int, stride: int
) -> list[tuple[int, list[tuple[int, int]]]]:
    """Each offset that a run of pixels reads through taps with these shifts, and its uses."""
    uses: dict[int, list[tuple[int, int]]] = {}
    for position, shift in enumerate(shifts):
        for pixel in range(length):
            uses.setdefault(pixel * stride + shift, []).append((pixel, position))
    return sorted(uses.items())


@dataclass(frozen=True)
class Phase:
    """The output columns `first + j * period`, which all use the same taps.

    Pixel `j` reads the input at `j * stride + offset` for each tap. A transposed convolution has a
    phase for each step of its stride, and any other window has one.
    """

    taps: tuple[tuple[Int, int], ...]
    """Each tap's position in the window, and its offset."""
    stride: int
    safe: int
    """The largest offset that is inside the input even for the last pixel."""
    first: Int = 0
    period: int = 1
    shift: Int = 0
    """What every offset grows by, where a call has less than the most padding."""
    cropped: Int = 0
    """What every output column falls by, where a transposed call has more than the least."""

    def pixels(self, columns: Range) -> Range:
        return Range(*(ceil_div(x + self.cropped - self.first, self.period) for x in columns))

    def column(self, pixel: Int) -> Int:
        return pixel * self.period + self.first - self.cropped

    def outside(self, start: Int, length: int, column: int, extent: Int) -> Bool:
        """Whether a run of pixels from `start` finds padding at `start * stride + column`."""
        low, high = column < 0, column - (length - 1) * self.stride > self.safe
        if not (low or high):
            return False
        at = start * self.stride + column + self.shift
        return (at < 0 if low else False) | (at >= extent if high else False)


@dataclass(frozen=True)
class Planes:
    """A window along all spatial axes but the last two, whose taps are numbered in row-major order.

    That of an image is the image alone.
    """

    axes: tuple[WindowAxis, ...] = (WindowAxis(),)

    @staticmethod
    def of(op: Sliding, kernel: Shape) -> Planes:
        axes = _window_axes(op, kernel)
        return Planes(tuple(axes[2:-2] or axes[:1]))

    @property
    def size(self) -> int:
        return prod(axis.size for axis in self.axes)

    @property
    def inner(self) -> WindowAxis:
        """The window along the batch of a frame from `as_planes`."""
        return self.axes[-1]

    def indices(self, tap: Int) -> list[Int]:
        """A tap's position along each axis."""
        found = []
        for axis in reversed(self.axes[1:]):
            found.append(tap % axis.size)
            tap = tap // axis.size
        return [tap, *reversed(found)]

    def taps(self, frame: Frame, n: Int) -> Iterator[tuple[Int, TensorView, Int]]:
        """Loops over the taps that lie inside. Yields each with a volume, and its plane in that."""

        def nest(
            level: int, number: Int, view: TensorView
        ) -> Iterator[tuple[Int, TensorView, Int]]:
            axis = self.axes[level]
            if level == len(frame.outer):
                for tap, plane in axis.taps(frame, n, view.shape[0]):
                    yield tap + number * axis.size, view, plane
                return
            at, extent, stride = frame.outer[level]
            for tap, index in axis.taps(frame, at, extent):
                moved = replace(view, base=view.base + index * stride)
                yield from nest(level + 1, tap + number * axis.size, moved)

        return nest(0, 0, frame.input(0))


def window_axes(op: Sliding, kernel: Shape) -> tuple[WindowAxis, WindowAxis]:
    """An op's window along the rows and along the columns. A 1-D window is one row."""
    *_, rows, columns = _window_axes(op, kernel)
    return rows, columns


def _window_axes(op: Sliding, kernel: Shape) -> list[WindowAxis]:
    axes = zip(kernel, op.strides, op.dilations, op.pads, strict=True)
    found, transposed = [], isinstance(op, ConvTranspose)
    for i, (size, stride, dilation, pads) in enumerate(axes):
        before, after = (span(pad)[not transposed] for pad in pads)
        parameter = i if is_symbolic(pads[0]) else None
        if parameter is not None and abs(before) > _MOST_PADDING:
            before, parameter = int(pads[0]), None
        found.append(WindowAxis(size, stride, dilation, before, after, transposed, parameter))
    return [WindowAxis(), WindowAxis(), *found]


class WindowRow(NamedTuple):
    """A row of the input."""

    volume: TensorView
    plane: Int
    row: Int

    def at(self, channel: Int, column: Int) -> Pointer:
        return self.volume.at(self.plane, channel, self.row, column)


def window_rows(
    frame: Frame, planes: Planes, rows: WindowAxis, n: Int, y: Int
) -> Iterator[tuple[Int, Int, WindowRow]]:
    """Loops over the rows of a window that lie inside. Yields each after its two taps."""
    for plane_tap, volume, plane in planes.taps(frame, n):
        for row_tap, row in rows.taps(frame, y, volume.shape[2]):
            yield plane_tap, row_tap, WindowRow(volume, plane, row)


def window_parameters(op: Sliding) -> tuple[int, ...]:
    """The first parameters of an offer whose kernel has `window_axes`."""
    return tuple(before for before, _ in op.pads)


def as_image(frame: Frame) -> Frame:
    """A call on [N, C, W] as one on [N, C, 1, W]."""
    return frame.picked((0, 1, None, 2)) if len(frame.region) == 3 else frame


def as_planes(frame: Frame, arity: int) -> Iterator[Frame]:
    """Yields a call as calls on images. Each volume of a batch becomes [D, C, H, W].

    The inputs between the first and `arity` are weights, which get at least three spatial axes.
    """

    def with_weights(images: Frame, weights: Frame) -> Frame:
        first, rest = images.views[0], images.views[arity:]
        return replace(images, views=(first, *weights.views[1:arity], *rest))

    if len(frame.region) < 5:
        image = as_image(frame)
        yield with_weights(image, image.picked((0, 1, None, 2, 3)))
        return
    source, depth = frame.input(0), len(frame.region) - 3
    looped = (0, *range(2, depth))
    for at in positions(frame, looped):

        def item(view: TensorView, axes: Sequence[int], at: Sequence[Int] = at) -> TensorView:
            return replace(view, base=view.base + sum(view.offset(a, at[a]) for a in axes))

        views = (item(source, looped[:1]), *(x and item(x, looped) for x in frame.views[1:]))
        outer = tuple(OuterAxis(at[a], source.shape[a], source.strides[a]) for a in looped[1:])
        volume = replace(frame, views=views, output=item(frame.output, looped), outer=outer)
        yield with_weights(volume.picked((depth, 1, depth + 1, depth + 2)), frame)


def image_axes(rank: int) -> Axes:
    """The roles of an image's axes. Spatial axes before a volume's three have no role."""
    if rank > 4:
        return Axes(batch=rank - 2, rows=rank - 3, columns=rank - 1, channels=1)
    return Axes(0, 2 if rank == 4 else None, rank - 1, 1)
