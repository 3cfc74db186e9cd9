"""Offers for integer convolutions: the tile, packing and cost of `IntegerDirect`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from fissile.arithmetic import ceil_div
from fissile.ir.types import INT32, INT64, UINT8, Array, DType
from fissile.ops.conv import Convolution
from fissile.targets.cpu.integer.direct import IntegerDirect, joins_columns
from fissile.targets.cpu.integer.dot import Dot, DotInstruction
from fissile.targets.cpu.integer.layer import by_vector, can_pack, is_depthwise, packed_epilogue_of
from fissile.targets.cpu.integer.requantize import IntegerEpilogue, PackedEpilogue
from fissile.targets.cpu.integer.widened import widened_offers
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tiling.layer import ConvLayer
from fissile.targets.cpu.tiling.tile import choose_tile
from fissile.targets.offer import Offer, Weights
from fissile.targets.registry import kernel


@kernel(CPU, Convolution)
def integer_convolution(context: Context[Convolution]) -> Iterator[Offer]:
    if can_pack(context) and not is_depthwise(context):
        yield from layer_offers(ConvLayer.of_convolution(context))


def layer_offers(layer: ConvLayer) -> Iterator[Offer]:
    context, packed = layer.context, packed_epilogue_of(layer)
    dot = Dot.choose(context.machine, *(operand.dtype for operand in context.types))
    offset, excess = dot.stored(context.node.inputs[1].array, context.op.weight_zero)
    if dot.instruction is DotInstruction.MADD:
        yield from widened_offers(layer, packed, fits_bytes=not excess)
    yield _direct_offer(layer, dot, packed, offset, excess)


def _direct_offer(
    layer: ConvLayer, dot: Dot, packed: PackedEpilogue, offset: int, excess: int
) -> Offer:
    context = layer.context
    code = _direct(layer, dot, packed.epilogue, excess)
    offer = Offer(
        f"{layer.kind} {dot.instruction.value} {code.nest.tile}",
        code,
        cycles=_cycles(layer, code),
        granule=(),
        weights=_weights(layer, code, packed, offset),
        packed=packed.absorbed | {1},
        in_place=context.epilogue_operands - packed.absorbed,
    )
    return layer.node_offer(offer, code.nest.tile.channels)


def _direct(layer: ConvLayer, dot: Dot, epilogue: IntegerEpilogue, excess: int) -> IntegerDirect:
    context, machine = layer.context, layer.context.machine
    longest = 12 if joins_columns(layer, dot) else 6 if layer.columns.is_looped else 16
    room = replace(machine, vector_bytes=4 * dot.lanes, registers=dot.registers(machine))
    tile = choose_tile(room, layer.filters, layer.phase_width if context.fixed else None, longest)
    code = IntegerDirect.of(layer, tile, dot, epilogue, excess)
    outermost = context.types[1].nbytes > machine.l1 // 2 or layer.groups > 1
    prefetches = dot.group > 1 and not machine.is_microcontroller
    nest = replace(code.nest, panels_outermost=outermost, prefetches_panels=prefetches)
    return replace(code, nest=nest)


def _cycles(layer: ConvLayer, code: IntegerDirect) -> float:
    dot, filters, width = code.dot, layer.filters, layer.width
    phases = prod(axis.stride for axis in (*layer.planes.axes, layer.rows) if axis.transposed)
    steps = code.nest.steps / phases
    each_row = steps * code.nest.tile.step_cycles(layer.phase_width, filters) * dot.effort
    storing = ceil_div(filters, dot.lanes) * code.epilogue.cycles + 4 * bool(code.excess)
    each_row += width * storing
    return 20 + each_row * layer.row_count


def _weights(
    layer: ConvLayer, code: IntegerDirect, packed: PackedEpilogue, offset: int
) -> tuple[Weights, ...]:
    """The table and the panels, for weights that are stored less `offset`."""
    context, dot = layer.context, code.dot
    x, input_zero = context.types[0].dtype, context.op.input_zero

    def signed(weights: Array) -> Array:
        arranged = layer.arranged(weights)
        wide = arranged.astype(INT32) - offset if offset else arranged
        return wide.astype(dot.weights, copy=False)

    form = (layer.shape, dot, code.joins, code.nest.tile.vectors, offset)
    key = (form, layer.planes, layer.rows, layer.columns, input_zero, code.excess, x, packed.key)
    table_bytes = code.table_bytes + code.line * x.itemsize
    panel_bytes = code.nest.weight_count * dot.weights.itemsize
    return (
        context.pack(1, key, table_bytes, lambda w: _table(code, signed(w), packed, x, input_zero)),
        context.pack(1, form, panel_bytes, lambda w: _panels(code, signed(w))),
    )


def _table(
    code: IntegerDirect, w: Array, packed: PackedEpilogue, x: DType, input_zero: int
) -> Array:
    """[vector of channels, field, lane], and then a line of zero points."""
    dot, groups, filters, bias = code.dot, code.nest.groups, code.nest.filters, packed.bias
    totals = w.sum(axis=2, dtype=INT64).reshape(groups * filters, *w.shape[3:])
    totals = (totals + code.excess * code.nest.depth) * -dot.zero(x, input_zero)
    phases = [[tap for tap, _ in phase.taps] for phase in code.nest.columns.phases()]
    rows = np.concatenate([totals[:, :, taps].sum(axis=2).T for taps in phases])
    starts = [bias[None], rows] if code.skips_rows else [bias + totals.sum(axis=(1, 2))[None]]
    table = by_vector(np.concatenate([packed.numbers, *starts]).astype(dot.sums), groups, dot.lanes)
    return np.concatenate([table.view(UINT8), np.full(code.line, input_zero, x).view(UINT8)])


def _panels(code: IntegerDirect, w: Array) -> Array:
    """[group, block, window row, step along a line, window column, channel, element]"""
    dot, tile = code.dot, code.nest.tile
    if code.joins:
        w = w.transpose(0, 1, 3, 4, 2).reshape(*w.shape[:2], w.shape[3], -1, 1).swapaxes(2, 3)
    whole, rest = divmod(code.line, dot.group)
    if rest:
        # The last group of a line is read so that it ends with the line, if the line is that long.
        at = whole * dot.group if whole else rest
        w = np.insert(w, [at] * (dot.group - rest), 0, axis=2)
    w = np.pad(w, ((0, 0), (0, -code.nest.filters % dot.lanes), (0, 0), (0, 0), (0, 0)))
    w = w.reshape(*w.shape[:2], -1, dot.group, *w.shape[3:]).transpose(0, 4, 2, 5, 1, 3)
    parts = (w[..., c : c + tile.channels, :] for c in range(0, code.nest.filters, tile.channels))
    return np.concatenate([part.reshape(code.nest.groups, -1) for part in parts], axis=1)
