"""A layer as the `Widened` kernel runs it: its tile, its packing and its cost."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fissile.ir.types import INT8, INT16, INT32, Array
from fissile.targets.cpu.integer.dot import holds
from fissile.targets.cpu.integer.layer import Layer, by_vector
from fissile.targets.cpu.integer.requantize import Finishing
from fissile.targets.cpu.integer.widened import Widened
from fissile.targets.cpu.tiling.loops import padded, run_lengths
from fissile.targets.cpu.tiling.tile import Tile, pack_panels
from fissile.targets.offer import Offer, Weights

_STAGED = 8192
"""Bytes of scratch that a stretch aims for, so that it stays in L1 beside a panel."""
_LONG_ROW = 120
"""Stands for a row of any length."""


def widened_offers(layer: Layer, ending: Finishing) -> Iterator[tuple[Offer, Widened]]:
    """None where the windows of a stretch would not stay near."""
    context, code = layer.context, _kernel(layer, ending)
    if code is None or code.scratch > context.machine.l2 // 4:
        return
    tile, rows = code.tile, context.result.size / max(layer.filters * layer.width, 1)
    staging = code.scratch / (4 * tile.lanes) * -(-layer.width // code.stretch)
    products = code.steps * _step_cycles(tile, layer.width, layer.filters)
    stores = layer.width * -(-layer.filters // tile.lanes) * ending.finish.cycles
    offer = Offer(
        f"{layer.kind} widened {tile}",
        code,
        cycles=20 + rows * (staging + products + stores),
        granule=(),
        weights=_weights(layer, code, ending),
        packed=ending.absorbed | {1},
        scratch=code.scratch,
        in_place=context.epilogue_operands - ending.absorbed,
        repeated=rows * staging,
        pixels_per_pass=code.stretch if layer.groups == 1 else 0,
    )
    yield offer, code


def _kernel(layer: Layer, ending: Finishing) -> Widened | None:
    context, machine = layer.context, layer.context.machine
    weights = context.node.inputs[1].array
    ends = [int(end) - context.op.weight_zero for end in (weights.min(), weights.max())]
    fitting = [dtype for dtype in (INT8, INT16) if all(holds(dtype, end) for end in ends)]
    if not fitting:
        return None
    # Beside the sums, registers hold a row of the panel, a pixel and a product.
    width = max(layer.width, 1) if context.fixed else _LONG_ROW
    heights = {n: min((machine.registers - 2) // n - 1, 12, width) for n in (1, 2, 3, 4)}
    tiles = [Tile(pixels, n, machine.lanes) for n, pixels in heights.items() if pixels > 0]
    tile = min(tiles, key=lambda tile: _step_cycles(tile, width, layer.filters))
    each = INT16.itemsize * layer.rows.size * layer.columns.stride * layer.depth * tile.pixels
    stretch = max(_STAGED // each, 2) * tile.pixels
    return Widened(
        layer.rows,
        layer.columns,
        layer.depth,
        layer.filters,
        layer.groups,
        tile,
        fitting[0],
        ending.finish,
        context.op.input_zero,
        min(stretch, width) if context.fixed else stretch,
    )


def _step_cycles(tile: Tile, pixels: int, filters: int) -> float:
    """For one pair of each pixel in a row. Each product is two instructions, of four a cycle."""

    def cycles(length: int, vectors: int) -> float:
        return vectors and max((2 * length + 1) * vectors / 4, (length + vectors) / 2) + 0.4

    full, rest = divmod(-(-filters // tile.lanes), tile.vectors)
    lengths = run_lengths(pixels, tile.pixels).items()
    return sum(count * (full * cycles(n, tile.vectors) + cycles(n, rest)) for n, count in lengths)


def _weights(layer: Layer, code: Widened, ending: Finishing) -> tuple[Weights, Weights]:
    context, lanes, zero = layer.context, code.tile.lanes, layer.context.op.weight_zero
    channels = layer.groups * padded(layer.filters, lanes)
    form = ("widened", type(context.op), layer.shape, code.lines, lanes)

    def table(_: Array) -> Array:
        fields = np.vstack([ending.numbers, ending.bias]).astype(INT32)
        return by_vector(fields, layer.groups, lanes)

    def panels(weights: Array) -> Array:
        """[group, block, window row, line, pair, channel, element]"""
        centred = (layer.arranged(weights).astype(INT32) - zero).astype(code.stored)
        shape = (layer.groups, layer.rows.size * code.lines, -1, layer.filters)
        lines = centred.transpose(0, 3, 4, 2, 1).reshape(shape)
        even = np.pad(lines, ((0, 0), (0, 0), (0, lines.shape[2] % 2), (0, 0)))
        paired = replace(code.tile, lanes=2 * lanes, fold=2)
        return pack_panels(even.reshape(layer.groups, -1, layer.filters), paired)

    panel_bytes = 2 * code.steps * channels * code.stored.itemsize
    return (
        context.pack(1, (form, ending.key), 4 * channels * code.fields, table),
        context.pack(1, (form, code.tile.vectors, zero), panel_bytes, panels),
    )
