"""Integer layers on `pmaddwd`, with an input that is widened to 16 bits in scratch.

`IntegerDirect` spends a third of its instructions there on making 16-bit pairs from bytes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from fissile.arithmetic import ceil_div
from fissile.ir.types import INT8, INT16, INT32, INT64, Array, DType
from fissile.targets.cpu.dsl import Int, Pointer, Val, Variable
from fissile.targets.cpu.frame import Frame
from fissile.targets.cpu.integer.dot import holds, paired_products
from fissile.targets.cpu.integer.layer import by_vector
from fissile.targets.cpu.integer.requantize import IntegerEpilogue, PackedEpilogue, sum_vectors
from fissile.targets.cpu.machine import Machine
from fissile.targets.cpu.tiling.accumulators import UNROLLED_PRODUCTS, Accumulators, Element
from fissile.targets.cpu.tiling.conv_nest import FilterBlock, PixelRun
from fissile.targets.cpu.tiling.layer import ConvLayer
from fissile.targets.cpu.tiling.packed_input import InputPacking, InputPatch, PackedInputConv
from fissile.targets.cpu.tiling.tile import RegisterTile
from fissile.targets.offer import Offer

_LONG_ROW = 120
"""The width that stands for a row of any length."""
_CROSSED_SHARE = 0.8
"""The time of `CrossedConv`, as a share of that of `WidenedConv`."""


def widened_offers(layer: ConvLayer, packed: PackedEpilogue, fits_bytes: bool) -> Iterator[Offer]:
    """Yields at most one offer. Weights are stored less their zero point, as bytes if they fit."""
    context, zero = layer.context, layer.context.op.weight_zero
    if not all(holds(INT16, end - zero) for end in (-128, 255)):
        return
    crosses = _crosses(layer)
    width, stored = (
        max(layer.width, 1) if context.fixed else _LONG_ROW,
        INT8 if fits_bytes else INT16,
    )
    tile = paired_tile(context.machine, width, layer.filters, stored, crosses)
    if (packing := InputPacking.of(layer, tile, has_spare=crosses)) is None:
        return
    code = (CrossedConv if crosses else WidenedConv)(
        packing, packed.epilogue, context.op.input_zero
    )

    def centred(weights: Array) -> Array:
        return layer.arranged(weights).astype(INT32) - zero

    def table(weights: Array) -> Array:
        starts = packed.bias - _own_products(centred(weights)) if crosses else packed.bias
        fields = np.vstack([packed.numbers, starts]).astype(INT32)
        return by_vector(fields, layer.groups, tile.lanes)

    def panels(weights: Array) -> Array:
        return packing.packed(centred(weights).astype(tile.stored))

    form = (packing.form, layer.kind, zero)
    products = packing.nest.steps * tile.row_cycles(layer.width, layer.filters, paired_step_cycles)
    stores = layer.width * ceil_div(layer.filters, tile.lanes) * packed.epilogue.cycles
    offer = Offer(
        f"{layer.kind} {'crossed' if crosses else 'widened'} {tile}",
        code,
        cycles=products * (_CROSSED_SHARE if crosses else 1) + stores,
        granule=(),
        weights=(
            context.pack(
                1,
                (form, crosses, packed.key),
                4 * packing.nest.padded_channels * code.fields,
                table,
            ),
            context.pack(1, form, packing.panel_bytes, panels),
        ),
        packed=packed.absorbed | {1},
        in_place=context.epilogue_operands - packed.absorbed,
    )
    yield packing.offer_for(layer, offer)


def _crosses(layer: ConvLayer) -> bool:
    """Whether `CrossedConv` applies, and has the pixels and filters to repay its corrections."""
    machine, axes = layer.context.machine, (*layer.planes.axes, layer.rows, layer.columns)
    is_pointwise = all(axis.size == 1 and not (axis.before or axis.after) for axis in axes)
    is_large = min(layer.depth, layer.filters) >= 8 * machine.lanes and layer.width >= 4
    fits = layer.depth % (2 * machine.lanes) == 0 and abs(layer.context.op.weight_zero) < 2**8
    return machine.integer_multipliers == 1 and is_pointwise and is_large and fits


def _own_products(weights: Array) -> Array:
    """For each filter, what `CrossedConv` adds by multiplying its weights with each other."""
    groups, filters, depth = weights.shape[:3]
    steps = weights.reshape(groups * filters, depth // 4, 2, 2)
    return np.asarray(np.sum(steps[:, :, 0] * steps[:, :, 1], (1, 2), INT64))


def paired_tile(
    machine: Machine, width: int, filters: int, stored: DType, crosses: bool = False
) -> RegisterTile:
    """The quickest tile that leaves registers for a row of the panel, a pixel and a product."""
    held = 1 + crosses
    heights = {n: min((machine.registers - 2 * held) // n - held, 12, width) for n in (1, 2, 3, 4)}
    tiles = [RegisterTile(p, n, machine.lanes, 1, stored) for n, p in heights.items() if p > 0]
    return min(tiles, key=lambda tile: tile.row_cycles(width, filters, paired_step_cycles))


def paired_step_cycles(pixels: int, vectors: int) -> float:
    """The cycles of one step of a tile. A cycle takes five instructions, four on vectors."""
    arithmetic = (2 * pixels + 1) * vectors
    return vectors and max(arithmetic / 4, (arithmetic + pixels) / 5) + 0.4


@dataclass(frozen=True)
class WidenedConv(PackedInputConv):
    """A convolution on pairs of int16. Its first weights are a table of each channel's numbers."""

    epilogue: IntegerEpilogue
    input_zero: int

    @property
    def fields(self) -> int:
        """The numbers for each channel: the epilogue's, and then the bias."""
        return self.epilogue.fields + 1

    def emit(self, frame: Frame) -> None:
        with self.epilogue.rounding(frame.code):
            super().emit(frame)

    def converted(self, elements: Val) -> Val:
        return elements.to(INT16) - self.input_zero

    def begin(self, frame: Frame, block: FilterBlock) -> Sequence[Val]:
        return self._field(frame, block, self.epilogue.fields)

    def add(self, total: Val, x: Val, w: Val) -> Val:
        return total + paired_products(x, w)

    def store(
        self, frame: Frame, block: FilterBlock, at: Sequence[Int], sums: list[list[Val]]
    ) -> None:
        numbers = [self._field(frame, block, number) for number in range(self.epilogue.fields)]
        self.epilogue.store(frame, at, sum_vectors(sums, numbers, block.channels))

    def _field(self, frame: Frame, block: FilterBlock, number: int) -> list[Val]:
        lanes = self.packing.nest.tile.lanes
        start = frame.weights[0].to(INT32) + (block.position * self.fields + number * lanes)
        return [(start + c * self.fields).load(lanes) for c in range(0, block.channels, lanes)]


@dataclass(frozen=True)
class CrossedConv(WidenedConv):
    """A pointwise layer by Winograd's inner product, which trades half the multiplies for adds.

    (x0 + w1) * (x1 + w0) is x0 * w0 + x1 * w1, plus x0 * x1 and w0 * w1. The weights' own products
    are taken off the bias, and each pixel's are summed once, after its column in scratch.
    """

    def _pack_row(self, frame: Frame, patch: InputPatch, y: Int) -> None:
        super()._pack_row(frame, patch, y)
        code, depth, lanes = frame.code, self.packing.nest.depth, self.packing.nest.tile.lanes
        for x in code.loop(*patch.columns):
            column, total = (
                self._column(frame, patch, y, x),
                Variable(code.constant(0, INT32, lanes)),
            )
            for k in code.loop(0, depth, 2 * lanes):
                pairs = (column + k).load(2 * lanes)
                swapped = pairs.shuffle([i ^ 2 for i in range(2 * lanes)])
                total.value += paired_products(pairs, swapped)
            # The odd lanes repeat the even ones.
            own = reduce(add, map(total.value.lane, range(0, lanes, 2)))
            (column + depth).to(INT32).store(own)

    def _column(self, frame: Frame, patch: InputPatch, y: Int, x: Int) -> Pointer:
        step = self.packing.nest.columns.stride * self.packing.pitch
        return self._slot(frame, patch, y, 0) + (x - patch.columns.start) * step

    def _tile(
        self, frame: Frame, patch: InputPatch, block: FilterBlock, run: PixelRun
    ) -> list[list[Val]]:
        depth, first = self.packing.nest.depth, self._column(frame, patch, run.y, run.x)
        step = self.packing.nest.columns.stride * self.packing.pitch
        columns = [first + i * step for i in range(run.length)]
        sums = Accumulators(self, self.begin(frame, block), run.length)
        for k in sums.loop(depth // 4, block.prefetchers, rows=2, unroll=UNROLLED_PRODUCTS // 4):
            rows = [list(sums.row(block.panel + (4 * k + i) * sums.width)) for i in (0, 2)]
            for column, totals in zip(columns, sums.running, strict=True):
                x0, x1 = (self.broadcast(Element(column + (4 * k + i), ())) for i in (0, 2))
                for total, w0, w1 in zip(totals, *rows, strict=True):
                    total.value = self.add(total.value, x0 + w1, x1 + w0)
        owns = [(column + depth).to(INT32).load() for column in columns]
        return [[total - own for total in sums.results(i)] for i, own in enumerate(owns)]
