"""Windows over each channel by itself: depthwise convolution and pools.

Vectors run along the channels. A run of pixels is computed at once, so that each input column is
loaded once for all the windows that hold it.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from operator import mul
from typing import ClassVar

import numpy as np

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.size import always_equal, typical
from fissile.ir.types import FLOAT32, INT32, Array, DType, Shape
from fissile.ops.conv import Convolution
from fissile.ops.pool import AveragePool, MaxPool, lowest
from fissile.ops.window import Sliding
from fissile.targets.cpu.dsl import Code, Int, Pointer, Val, maximum, minimum, multiply_add, select
from fissile.targets.cpu.dsl.control import forget_loads
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Kernel, Range
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tiling.accumulators import Accumulators, Float32
from fissile.targets.cpu.tiling.loops import blocks, pieces, runs
from fissile.targets.cpu.tiling.window import (
    Phase,
    Planes,
    WindowAxis,
    as_planes,
    image_axes,
    window_axes,
    window_parameters,
    window_rows,
)
from fissile.targets.offer import Offer, Weights
from fissile.targets.registry import kernel
from fissile.targets.summation import is_long_sum

_ROWS_DOWN, _VECTORS_ACROSS = 8, 8
"""The size of a cache block. Going down one finds the rows that windows share still in L1."""
_TAPS_TOGETHER = 5
_LEAST_SUMS = 9
"""A run of fewer pixels waits for the latency of its multiply-adds."""


@dataclass(frozen=True)
class Channelwise(Kernel):
    """The loop nest of depthwise convolutions and pools. A subclass combines the elements."""

    planes: Planes
    rows: WindowAxis
    columns: WindowAxis
    channels: int
    lanes: int
    pixels: int
    epilogue: Epilogue
    adds: ClassVar[bool] = True
    """Whether `fold` is an addition."""

    @property
    def taps(self) -> int:
        return self.planes.size * self.rows.size * self.columns.size

    def padding(self, dtype: DType) -> float:
        """An element that changes no result."""
        return 0

    def begin(self, frame: Frame, channel: Int, count: int) -> tuple[Val, Epilogue]:
        """What a window's total starts from, and what is then left of the epilogue."""
        dtype = frame.input(0).dtype
        return frame.code.constant(self.padding(dtype), dtype, self.lanes), self.epilogue

    def weight(self, frame: Frame, channel: Int, count: int, tap: Sequence[Int]) -> Val | None:
        """The weights of `count` channels at that place in the window, if the op has weights."""
        return None

    def tap_groups(self, code: Code, taps: int, length: int) -> Iterator[range]:
        """Divides a row of the window into groups whose weights are in registers together."""
        yield range(taps)

    @abstractmethod
    def fold(self, total: Val, element: Val, weight: Val | None) -> Val: ...

    def finish(self, frame: Frame, total: Val, at: Sequence[Int]) -> Val:
        """The result of the window `at` that plane, row and column."""
        return total

    def emit(self, frame: Frame) -> None:
        for images in as_planes(frame, self.epilogue.arity):
            self._slide(images)

    def _slide(self, frame: Frame) -> None:
        code, (batch, channels, rows, columns) = frame.code, frame.region
        source = frame.input(0)
        outside = code.filled(self.padding(source.dtype), source.dtype, self.lanes)
        shares_rows = self.rows.span > self.rows.stride
        down = _ROWS_DOWN if shares_rows and not frame.machine.is_microcontroller else 1
        if self.planes.inner.span > self.planes.inner.stride:  # the plane before is still cached
            bands = ((n, band) for band in pieces(code, rows, down) for n in code.loop(*batch))
        else:
            bands = ((n, band) for n in code.loop(*batch) for band in pieces(code, rows, down))
        for n, band in bands:
            for phase in self.columns.each_phase(frame):
                for x, length in runs(code, phase.pixels(columns), self.pixels):
                    for c, count, y in self._blocks(code, channels, band):
                        self._run(frame, phase, (n, c, y, x), length, count, outside)

    def _blocks(self, code: Code, channels: Range, band: Range) -> Iterator[tuple[Int, int, Int]]:
        for block in pieces(code, channels, _VECTORS_ACROSS * self.lanes):
            for y in code.loop(*band):
                yield from ((*one, y) for one in blocks(code, block, self.channels, self.lanes))

    def _run(
        self, frame: Frame, phase: Phase, at: Sequence[Int], length: int, count: int, pad: Pointer
    ) -> None:
        code, source, (n, c, y, x) = frame.code, frame.input(0), at
        first, epilogue = self.begin(frame, c, count)
        is_long = self.adds and is_long_sum(self.taps, first.dtype)
        sums = Accumulators(Float32(self.lanes), [first], length, is_long)
        totals = [vectors[0] for vectors in sums.running]
        for plane_tap, row_tap, row in window_rows(frame, self.planes, self.rows, n, y):
            line = row.at(c, x * phase.stride)
            for taps, columns in self.columns.columns(code, phase, x, length, source.shape[3]):
                for held in self.tap_groups(code, len(taps), length):
                    weights = {
                        i: self.weight(frame, c, count, (plane_tap, row_tap, taps[i])) for i in held
                    }
                    for column in columns:
                        if uses := [(pixel, tap) for pixel, tap in column.uses if tap in held]:
                            start = (line + column.offset * source.strides[3]).unless(
                                column.outside, pad
                            )
                            element = start.load(
                                self.lanes, count, source.channel_stride(column.outside)
                            )
                            for pixel, tap in uses:
                                totals[pixel].value = self.fold(
                                    totals[pixel].value, element, weights[tap]
                                )
                sums.count_terms(len(taps))
        cursor = epilogue.at(frame, n, c, y, phase.column(x))
        for i in range(length):
            result = self.finish(frame, sums.results(i)[0], (n, y, x + i))
            cursor.store(result, 1, count, {3: i * phase.period})


@dataclass(frozen=True)
class Depthwise(Channelwise):
    """Float depthwise convolution.

    Constant weights are packed as (vector of channels, tap, lane). Others are read in place.
    """

    def begin(self, frame: Frame, channel: Int, count: int) -> tuple[Val, Epilogue]:
        epilogue, bias = self.epilogue.without_bias(frame, axis=1)
        if bias is None:
            return super().begin(frame, channel, count)
        return bias.at(0, channel, 0, 0).load(self.lanes, count, bias.strides[1]), epilogue

    def weight(self, frame: Frame, channel: Int, count: int, tap: Sequence[Int]) -> Val:
        z, y, x = tap
        if (view := frame.views[1]) is not None:
            start = view.at(channel, 0, *self.planes.indices(z), y, x)
            return start.load(self.lanes, count, view.strides[0])
        position = (y + z * self.rows.size) * self.columns.size + x
        offset = channel * self.taps + position * self.lanes
        return (frame.weights[0].to(FLOAT32) + offset).load(self.lanes)

    def tap_groups(self, code: Code, taps: int, length: int) -> Iterator[range]:
        room = code.machine.registers - length - 1 if code.machine.is_x86 else taps
        size = ceil_div(taps, ceil_div(taps, room))
        for first in range(0, taps, size):
            if first:
                forget_loads(code)
            yield range(first, min(first + size, taps))

    def fold(self, total: Val, element: Val, weight: Val | None) -> Val:
        assert weight is not None
        return multiply_add(element, weight, total)


@dataclass(frozen=True)
class MaxPoolKernel(Channelwise):
    """The largest element of each window, or NaN if it holds one."""

    adds = False

    def padding(self, dtype: DType) -> float:
        return lowest(dtype)

    def fold(self, total: Val, element: Val, weight: Val | None) -> Val:
        larger = maximum(total, element)
        return (
            select(element.differs(element), element, larger) if total.dtype.kind == "f" else larger
        )


@dataclass(frozen=True)
class AveragePoolKernel(Channelwise):
    """The mean of each window, in which the counted part of the padding counts as zeros.

    The last parameters are that part, before and after the planes' axes, the rows and the columns.
    """

    counts_all: tuple[bool, ...]
    """Whether that is all the padding, along each of those axes."""

    def begin(self, frame: Frame, channel: Int, count: int) -> tuple[Val, Epilogue]:
        dtype = frame.input(0).dtype
        wide = dtype if dtype.kind == "f" else INT32
        return frame.code.constant(0, wide, self.lanes), self.epilogue

    def fold(self, total: Val, element: Val, weight: Val | None) -> Val:
        return total + element.to(total.dtype)

    def finish(self, frame: Frame, total: Val, at: Sequence[Int]) -> Val:
        source = frame.input(0)
        extents = (source.shape[axis] for axis in (0, 2, 3))
        places = [*(axis[:2] for axis in frame.outer), *zip(at, extents, strict=True)]
        taps = reduce(mul, (self._counted(frame, i, *place) for i, place in enumerate(places)))
        divisor = frame.code.index(maximum(taps, 1)).to(total.dtype)
        if total.dtype.kind == "f":
            return total * (1.0 / divisor)
        magnitude = (maximum(total, -total) + (divisor >> 1)) // divisor
        return select(total < 0, -magnitude, magnitude).to(source.dtype)

    def _counted(self, frame: Frame, axis: int, at: Int, extent: Int) -> Int:
        """How many taps count along one of those axes."""
        window = (*self.planes.axes, self.rows, self.columns)[axis]
        if self.counts_all[axis]:
            return window.size
        before, after = frame.parameters[-2 * len(self.counts_all) :][2 * axis : 2 * axis + 2]
        origin, end = window.origin(frame, at), extent + after
        first = ceil_div(maximum(-before - origin, 0), window.dilation)
        stop = minimum(ceil_div(maximum(end - origin, 0), window.dilation), window.size)
        return maximum(stop - first, 0)


def loop_nest(
    context: Context[Sliding], window: Shape, lanes: int
) -> tuple[Planes, WindowAxis, WindowAxis, int, int, int, Epilogue]:
    """The fields of `Channelwise` for a node."""
    rows, columns = window_axes(context.op, window)
    # Neighbouring taps read the same columns, which they then load and check once.
    if columns.is_looped and columns.dilation == 1 and not context.machine.is_microcontroller:
        columns = replace(columns, together=_TAPS_TOGETHER)
    held = columns.together if columns.is_looped else columns.size
    most = 4 if columns.is_looped and held == 1 else 14
    pixels = max(min(context.machine.registers - held - 3, most), 1)
    planes = Planes.of(context.op, window)
    return planes, rows, columns, context.result.shape[1], lanes, pixels, context.epilogue


def offer(
    name: str, context: Context[Sliding], code: Channelwise, weights: tuple[Weights, ...] = ()
) -> Offer:
    result = context.result
    vectors = typical(result.size) // code.channels * ceil_div(code.channels, code.lanes)
    loads = code.planes.size * code.rows.size * min(code.columns.stride, code.columns.size)
    each = max(0.6 * code.taps, 1.5 * loads) + context.store_cycles
    return Offer(
        name,
        code,
        cycles=vectors * each,
        granule=(1, code.lanes, *[1] * (result.rank - 2)),
        axes=image_axes(result.rank),
        weights=weights,
        packed=frozenset({1} if weights else ()),
        in_place=context.epilogue_operands,
        parameters=window_parameters(context.op),
    )


@kernel(CPU, Convolution, priority=2)
def depthwise(context: Context[Convolution]) -> Iterator[Offer]:
    (x, w), lanes = context.types, context.machine.lanes
    channels, taps = w.shape[0], prod(w.shape[2:])
    applies = x.dtype == FLOAT32 and w.size > 0
    if not applies or not context.op.groups == channels == x.shape[1]:
        return

    def pack(weights: Array) -> Array:
        grown = np.pad(weights.reshape(channels, taps), ((0, -channels % lanes), (0, 0)))
        return grown.reshape(-1, lanes, taps).transpose(0, 2, 1)

    nbytes = 4 * round_up(channels, lanes) * taps
    packed = (
        (context.pack(1, ("depthwise", lanes), nbytes, pack),) if context.is_constant(1) else ()
    )
    code, machine = Depthwise(*loop_nest(context, w.shape[2:], lanes)), context.machine
    if (
        code.pixels < _LEAST_SUMS
        and context.fixed
        and machine.is_x86
        and not code.columns.is_looped
    ):
        # Loading each input more than once costs less than waiting for so few sums.
        is_one_run = typical(context.result.shape[-1]) <= machine.registers - 2
        code = replace(code, pixels=machine.registers - (2 if is_one_run else 4))
    yield offer("depthwise", context, code, packed)


@kernel(CPU, MaxPool)
def max_pool(context: Context[MaxPool]) -> Iterator[Offer]:
    (x,) = context.types
    if x.dtype == FLOAT32 or x.dtype.kind in "iu":
        lanes = context.machine.lanes_of(x.dtype)
        nest = loop_nest(context, context.op.kernel, lanes)
        yield offer("max pool", context, MaxPoolKernel(*nest))


@kernel(CPU, AveragePool)
def average_pool(context: Context[AveragePool]) -> Iterator[Offer]:
    (x,), op = context.types, context.op
    fits_int32 = x.dtype.kind in "iu" and prod(op.kernel) << 8 * x.dtype.itemsize < 2**31
    if x.dtype == FLOAT32 or fits_int32:
        nest = loop_nest(context, op.kernel, context.machine.lanes)
        counted, pads = ((*[(0, 0)] * (3 - len(each)), *each) for each in (op.counted, op.pads))
        counts_all = tuple(map(always_equal, counted, pads))
        made = offer("average pool", context, AveragePoolKernel(*nest, counts_all))
        yield replace(made, parameters=(*made.parameters, *(n for pair in counted for n in pair)))
