"""Integer depthwise convolution. Vectors run along the channels.

Four rows of a column are interleaved, so that one dot product takes a whole column of the window,
and that serves every window of a run that holds the column. Padding reads a line of zero points.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.size import typical
from fissile.ir.types import INT16, INT64, UINT8, Array
from fissile.ops.conv import Convolution
from fissile.targets.cpu.dsl import Bool, Int, Pointer, Val, Variable, select
from fissile.targets.cpu.frame import Frame, Kernel, Range, TensorView
from fissile.targets.cpu.integer.dot import Dot, DotInstruction, Ready
from fissile.targets.cpu.integer.layer import can_pack, is_depthwise, packed_epilogue_of
from fissile.targets.cpu.integer.requantize import BATCH, IntegerEpilogue, sum_vectors
from fissile.targets.cpu.integer.saturation import swizzle
from fissile.targets.cpu.nests.shuffles import joined, unpacked
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tiling.layer import ConvLayer
from fissile.targets.cpu.tiling.loops import blocks, runs
from fissile.targets.cpu.tiling.window import (
    Column,
    Planes,
    WindowAxis,
    as_planes,
    image_axes,
    window_parameters,
)
from fissile.targets.offer import Offer
from fissile.targets.registry import kernel


@kernel(CPU, Convolution, priority=2)
def integer_depthwise(context: Context[Convolution]) -> Iterator[Offer]:
    (x, w), op, machine = context.types, context.op, context.machine
    if not can_pack(context) or not is_depthwise(context):
        return
    layer = ConvLayer.of_convolution(context)
    window, columns = (layer.planes, layer.rows, layer.columns), layer.columns
    dot = Dot.choose(machine, x.dtype, w.dtype)
    weights = context.node.inputs[1].array.reshape(-1, layer.window_height, columns.size)
    centred = weights.astype(INT64) - op.weight_zero
    packed = packed_epilogue_of(layer)
    terms, held = _terms(centred, dot), max(machine.registers * 3 // 4, BATCH)
    if dot.instruction is DotInstruction.MADD:
        held = machine.registers // 2
    code = IntegerDepthwise(*window, len(weights), dot, packed.epilogue, terms.shape[3], held)

    def table() -> Array:
        starts = packed.bias - dot.zero(x.dtype, op.input_zero) * centred.sum(axis=(1, 2))
        fields = code.arranged(np.vstack([packed.numbers, starts]).astype(dot.sums).T)
        zeros = np.full(BATCH * dot.lanes, op.input_zero, x.dtype)
        return np.concatenate([fields.swapaxes(1, 2).ravel().view(UINT8), zeros.view(UINT8)])

    form = ("depthwise", dot, op.weight_zero, code.wide)
    nbytes = code.table_bytes + BATCH * dot.lanes * x.dtype.itemsize
    numbers = context.pack(1, (form, op.input_zero, x.dtype, packed.key), nbytes, lambda _: table())
    nbytes = terms.nbytes // code.channels * code.padded_channels
    taps = context.pack(1, form, nbytes, lambda _: np.moveaxis(code.arranged(terms), 1, -2))
    products = code.steps * min(dot.effort, 2) / 2
    shuffles = code.row_groups * min(1.25 * columns.stride * columns.dilation, columns.size)
    vectors = typical(context.result.size) // code.channels * code.padded_channels // dot.lanes
    yield Offer(
        f"depthwise {dot.instruction.value}",
        code,
        cycles=20 + vectors * (products + 1.3 * shuffles + code.epilogue.cycles + 0.5),
        granule=(1, code.block, *[1] * (x.rank - 2)),
        axes=image_axes(x.rank),
        weights=(numbers, taps),
        packed=packed.absorbed | {1},
        in_place=context.epilogue_operands - packed.absorbed,
        parameters=window_parameters(op),
    )


def _terms(weights: Array, dot: Dot) -> Array:
    """[channel, row, column] as [channel, group of rows, column, term, row in group].

    Terms add up to the weights: there are several if a zero point gives those a ninth bit. For
    `pmaddwd` they are the even rows and the odd, widened already, since each is used only once.
    """
    grown = np.pad(weights, ((0, 0), (0, -weights.shape[1] % dot.group), (0, 0)))
    rest = grown.reshape(len(grown), -1, dot.group, grown.shape[2]).swapaxes(2, 3)
    if dot.instruction is DotInstruction.MADD:
        return np.stack([rest[..., ::2], rest[..., 1::2]], axis=3).astype(INT16)
    limits, terms = np.iinfo(dot.weights), list[Array]()
    while rest.any() or not terms:
        terms.append(np.clip(rest, limits.min, limits.max).astype(dot.weights))
        rest = rest - terms[-1]
    return np.stack(terms, axis=3)


class _InputRow(NamedTuple):
    """One row of a run's windows, which is the line of zero points if it is `outside`."""

    start: Pointer
    outside: Bool
    pixel_stride: Int


@dataclass(frozen=True)
class IntegerDepthwise(Kernel):
    """Depthwise convolution on `Dot` instructions, which sum along the rows of all planes.

    Its taps lie as (vector of channels, group of rows, column, term, lane, row in group).
    """

    planes: Planes
    rows: WindowAxis
    columns: WindowAxis
    channels: int
    dot: Dot
    epilogue: IntegerEpilogue
    terms: int
    held: int
    """How many vectors of sums a run may have."""

    @property
    def block(self) -> int:
        return self.dot.lanes * self.dot.group

    @property
    def wide(self) -> int:
        """How many channels go in swizzled blocks, which take fewer shuffles than vectors."""
        if self.dot.instruction not in (DotInstruction.VNNI, DotInstruction.MADD):
            return 0
        rest = self.channels % self.block
        return self.channels - rest + (self.block if rest > 3 * self.dot.lanes else 0)

    @property
    def padded_channels(self) -> int:
        return round_up(self.channels, self.dot.lanes)

    @property
    def row_groups(self) -> int:
        return ceil_div(self.planes.size * self.rows.size, self.dot.group)

    @property
    def steps(self) -> int:
        return self.row_groups * self.columns.size * self.terms

    @property
    def table_bytes(self) -> int:
        return self.padded_channels * (self.epilogue.fields + 1) * self.dot.sums.itemsize

    def arranged(self, array: Array) -> Array:
        """[channel, ...] as [vector, lane, ...]"""
        lanes, order = self.dot.lanes, np.arange(self.padded_channels)
        if self.wide:
            swizzled = order[: self.wide].reshape(-1, self.block)[:, np.argsort(swizzle(lanes))]
            order[: self.wide] = swizzled.ravel()
        grown = np.pad(array, [(0, len(order) - self.channels), *[(0, 0)] * (array.ndim - 1)])
        return grown[order].reshape(-1, lanes, *array.shape[1:])

    def emit(self, frame: Frame) -> None:
        with self.epilogue.rounding(frame.code):
            for images in as_planes(frame, arity=2):
                self._loops(images)

    def _loops(self, frame: Frame) -> None:
        code, (batch, channels, rows, columns) = frame.code, frame.region
        for n in code.loop(*batch):
            for y in code.loop(*rows):
                for first, count in blocks(code, channels, self.channels, self.block):
                    if self.wide and count > 3 * self.dot.lanes:
                        for x, length in runs(code, columns, self._longest(BATCH)):
                            self._run(frame, (n, first, y, x), length, count, swizzled=True)
                        continue
                    for c, filled in blocks(code, Range(0, count), count, self.dot.lanes):
                        for x, length in runs(code, columns, self._longest(1)):
                            self._run(frame, (n, first + c, y, x), length, filled, swizzled=False)

    def _longest(self, vectors: int) -> int:
        return min(self.held // vectors, 4 if self.columns.is_looped else 12)

    def _run(
        self, frame: Frame, at: Sequence[Int], length: int, count: int, swizzled: bool
    ) -> None:
        code, source, dot, (_, c, _, x) = frame.code, frame.input(0), self.dot, at
        lanes, fields, vectors = dot.lanes, self.epilogue.fields + 1, BATCH if swizzled else 1
        table = frame.weights[0].to(dot.sums) + c * fields
        weights = frame.weights[1].to(dot.weights) + c * (self.steps * dot.group)
        zeros = (frame.weights[0] + self.table_bytes).to(source.dtype)

        def field(vector: int, number: int) -> Val:
            return (table + (vector * fields + number) * lanes).load(lanes)

        totals = [[Variable(field(j, fields - 1)) for j in range(vectors)] for _ in range(length)]
        (phase,) = self.columns.phases(frame)
        for group, rows in self._row_groups(frame, at, zeros):
            window = self.columns.columns(code, phase, x, length, source.shape[3], skips=False)
            for taps, columns in window:
                for column in columns:
                    loaded = [_load(source, r, column, zeros, lanes * vectors, count) for r in rows]
                    for j, stacked in enumerate(self._stacked(loaded, swizzled)):
                        element = dot.ready(stacked)
                        for pixel, tap in column.uses:
                            step = (group * self.columns.size + taps[tap]) * self.terms
                            start = weights + (j * self.steps + step) * self.block
                            self._add(totals[pixel][j], element, start)
        by_vector = [[field(j, k) for k in range(fields - 1)] for j in range(vectors)]
        sums = [[total.value for total in pixel] for pixel in totals]
        numbers = list(zip(*by_vector, strict=True))
        self.epilogue.store(frame, at, sum_vectors(sums, numbers, count), swizzled)

    def _add(self, total: Variable[Val], element: Ready, start: Pointer) -> None:
        terms = [(start + i * self.block).reload(self.block) for i in range(self.terms)]
        if self.dot.instruction is DotInstruction.MADD:
            total.value = self.dot.add(total.value, element, tuple(t.bits_as(INT16) for t in terms))
            return
        for term in terms:
            total.value = self.dot.add(total.value, element, self.dot.ready(term))

    def _row_groups(
        self, frame: Frame, at: Sequence[Int], zeros: Pointer
    ) -> Iterator[tuple[Int, list[_InputRow]]]:
        (n, c, y, x), source, size = at, frame.input(0), self.dot.group
        windows = (*self.planes.axes, self.rows)
        places = [*(axis[:2] for axis in frame.outer), (n, source.shape[0]), (y, source.shape[2])]

        def row(tap: Int) -> _InputRow:
            plane_tap = tap // self.rows.size if self.planes.size > 1 else 0
            taps = (*self.planes.indices(plane_tap), tap - plane_tap * self.rows.size)
            found = [
                _tapped(frame, w, t, *p) for w, t, p in zip(windows, taps, places, strict=True)
            ]
            (*outer, plane, index), tests = zip(*found, strict=True)
            outside = reduce(or_, tests)
            start = source.at(plane, c, index, x * self.columns.stride)
            start += sum(i * axis.stride for i, axis in zip(outer, frame.outer, strict=True))
            pitch = select(outside, 0, source.strides[3])
            return _InputRow(start.unless(outside, zeros), outside, pitch)

        whole, rest = divmod(self.planes.size * self.rows.size, size)
        for group in frame.code.loop(whole):
            yield group, [row(group * size + i) for i in range(size)]
        if rest:
            yield whole, [row(whole * size + i) for i in range(rest)]

    def _stacked(self, rows: Sequence[Val], swizzled: bool) -> list[Val]:
        """For each vector of sums, its channels' groups. Missing rows are repeats, of no weight."""
        dot, lanes = self.dot, self.dot.lanes
        if dot.group == 1:
            return [rows[0]]
        if not swizzled:
            stack = dot.flipped(joined([*rows, *[rows[-1]] * (4 - len(rows))]))
            picks = [min(r, len(rows) - 1) * lanes + i for i in range(lanes) for r in range(4)]
            return [stack.shuffle(picks)]
        rows = [dot.flipped(row) for row in rows]
        pairs = [unpacked(rows[i], rows[min(i + 1, len(rows) - 1)]) for i in range(0, len(rows), 2)]
        halves = zip(pairs[0], pairs[-1], strict=True)
        quads = (unpacked(upper.bits_as(INT16), lower.bits_as(INT16)) for upper, lower in halves)
        return [part.bits_as(dot.elements) for both in quads for part in both]


def _tapped(frame: Frame, window: WindowAxis, tap: Int, at: Int, extent: Int) -> tuple[Int, Bool]:
    """The index that a tap of output `at` reads, and whether that is padding."""
    reach = tap * window.dilation
    index = window.origin(frame, at) + reach
    # A known tap is tested only at an edge where it can meet the padding.
    outside: Bool = False
    if not isinstance(reach, int) or reach < window.before:
        outside = outside | (index < 0)
    if not isinstance(reach, int) or window.span - 1 - reach < window.after:
        outside = outside | (index >= extent)
    return index, outside


def _load(
    source: TensorView, row: _InputRow, column: Column, zeros: Pointer, lanes: int, count: int
) -> Val:
    start = (row.start + column.offset * row.pixel_stride).unless(column.outside, zeros)
    return start.load(lanes, count, source.channel_stride(row.outside | column.outside))
