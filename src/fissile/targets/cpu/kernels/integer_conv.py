"""Integer convolution with constant weights: its tile, its packing and its cost."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from fissile.ir.op import Op
from fissile.ir.types import INT32, INT64, UINT8, Array, DType, Shape
from fissile.ops.conv import Convolution
from fissile.targets.cpu.integer.dot import Dot, holds, is_narrow
from fissile.targets.cpu.integer.products import Products
from fissile.targets.cpu.integer.requantize import finishing
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tile import (
    choose_tile,
    padded,
)
from fissile.targets.cpu.window import Slide, image_axes, slides
from fissile.targets.offer import Offer, Weights
from fissile.targets.registry import kernel

_LONGEST_JOINED = 48
"""Elements in a row of the window that is read as one line."""


@kernel(CPU, Convolution)
def integer_convolution(context: Context[Convolution]) -> Iterator[Offer]:
    (x, w), op = context.types, context.op
    if x.rank > 4 or not can_pack(context, op.input_zero) or is_depthwise(context):
        return
    rows, columns = slides(op, w.shape[2:])
    shape = (op.groups, w.shape[0] // op.groups, w.shape[1], rows.size, columns.size)
    layer = Layer(rows, columns, shape, op.input_zero, op.weight_zero, lambda w: w.reshape(shape))
    offer, code = layer.offer(context, 1, context.result.shape[-1])
    channels = code.filters if op.groups > 1 else code.tile.channels
    yield replace(offer, granule=(1, channels, *[1] * (x.rank - 2)), axes=image_axes(x.rank))


def can_pack(context: Context[Op], input_zero: int) -> bool:
    x, w = context.types
    is_known = context.is_constant(1) and w.size > 0
    return is_narrow(x.dtype, w.dtype) and is_known and holds(x.dtype, input_zero)


def is_depthwise(context: Context[Convolution]) -> bool:
    (x, w), op = context.types, context.op
    return op.groups == w.shape[0] == x.shape[1] > 1 and not slides(op, w.shape[2:])[1].transposed


@dataclass(frozen=True)
class Layer:
    """A node, seen as a convolution of images."""

    rows: Slide
    columns: Slide
    shape: Shape
    """Groups, filters in each, their depth, and the window's rows and columns."""
    input_zero: int
    weight_zero: int
    arrange: Callable[[Array], Array]
    """Gives the node's weights that shape."""

    def offer(self, context: Context[Op], axis: int, width: int) -> tuple[Offer, Products]:
        """Channels lie along `axis`, and rows have `width` pixels. The granule is left to set."""
        (x, w), machine, columns = context.types, context.machine, self.columns
        groups, filters, depth = self.shape[:3]
        dot, array = Dot.choose(machine, x.dtype, w.dtype), context.node.inputs[1].array

        def centred() -> Array:
            return (
                self.arrange(array).reshape(groups * filters, -1).astype(INT32) - self.weight_zero
            )

        ending = finishing(context, axis, centred)
        offset, excess = dot.stored(array, self.weight_zero)
        is_line = groups == columns.dilation == 1 and not columns.transposed
        joins = (
            is_line and depth % dot.group != 0 and depth < depth * columns.size <= _LONGEST_JOINED
        )
        pixels = -(-width // (columns.stride if columns.transposed else 1))
        longest = 6 if columns.is_looped and not joins else 12 if joins else 16
        room = replace(machine, vector_bytes=4 * dot.lanes, registers=dot.registers(machine))
        tile = choose_tile(room, filters, pixels if context.fixed else None, longest)
        outermost = w.nbytes > machine.l1 // 2 or groups > 1
        code = Products(
            self.rows,
            columns,
            depth,
            filters,
            groups,
            tile,
            dot,
            ending.finish,
            joins,
            excess,
            outermost,
        )

        def signed(weights: Array) -> Array:
            wide = self.arrange(weights).astype(INT32) - offset if offset else self.arrange(weights)
            return wide.astype(dot.weights, copy=False)

        def numbers(weights: Array) -> Array:
            return self._table(code, signed(weights), ending.bias, ending.numbers, x.dtype)

        form = (self.shape, dot, joins, tile.vectors, offset)
        key = (form, self.rows, columns, self.input_zero, excess, x.dtype, ending.key)
        panels = code.steps * dot.group * padded(filters, dot.lanes) * groups * dot.weights.itemsize
        weights: tuple[Weights, ...] = (
            context.pack(1, key, code.table_bytes + code.line * x.dtype.itemsize, numbers),
            context.pack(1, form, panels, lambda array: _panels(code, signed(array))),
        )
        steps = code.steps / (self.rows.stride if self.rows.transposed else 1)
        each = steps * tile.step_cycles(pixels, filters) * dot.effort
        each += width * (-(-filters // dot.lanes) * code.finish.cycles + 4 * bool(excess))
        kind = "pointwise" if prod(self.shape[3:]) == 1 else "direct"
        offer = Offer(
            f"{'transposed' if columns.transposed else kind} {dot.instruction.value} {tile}",
            code,
            cycles=20 + each * context.result.size / max(filters * width, 1),
            granule=(),
            weights=weights,
            packed=ending.absorbed | {1},
            in_place=context.epilogue_operands - ending.absorbed,
        )
        return offer, code

    def _table(self, code: Products, w: Array, bias: Array, numbers: Array, x: DType) -> Array:
        """[vector of channels, field, lane], and then a line of zero points."""
        dot, (groups, filters, depth) = code.dot, self.shape[:3]
        totals = w.sum(axis=2, dtype=INT64).reshape(groups * filters, *self.shape[3:])
        totals = (totals + code.excess * depth) * -dot.zero(x, self.input_zero)
        phases = [[tap for tap, _ in phase.taps] for phase in self.columns.phases()]
        rows = np.concatenate([totals[:, :, taps].sum(axis=2).T for taps in phases])
        starts = [bias[None], rows] if code.skips_rows else [bias + totals.sum(axis=(1, 2))[None]]
        fields = np.concatenate([numbers, *starts]).astype(dot.sums).reshape(-1, groups, filters)
        fields = np.pad(fields, ((0, 0), (0, 0), (0, -filters % dot.lanes)))
        table = fields.reshape(len(fields), -1, dot.lanes).transpose(1, 0, 2).ravel()
        return np.concatenate(
            [table.view(UINT8), np.full(code.line, self.input_zero, x).view(UINT8)]
        )


def _panels(code: Products, w: Array) -> Array:
    """[group, block, window row, step along a line, window column, channel, element]"""
    dot, tile = code.dot, code.tile
    if code.joins:
        w = w.transpose(0, 1, 3, 4, 2).reshape(*w.shape[:2], w.shape[3], -1, 1).swapaxes(2, 3)
    whole, rest = divmod(code.line, dot.group)
    if rest:
        # The last group of a line is read so that it ends with the line, if the line is that long.
        at = whole * dot.group if whole else rest
        w = np.insert(w, [at] * (dot.group - rest), 0, axis=2)
    w = np.pad(w, ((0, 0), (0, -code.filters % dot.lanes), (0, 0), (0, 0), (0, 0)))
    w = w.reshape(*w.shape[:2], -1, dot.group, *w.shape[3:]).transpose(0, 4, 2, 5, 1, 3)
    parts = (w[..., c : c + tile.channels, :] for c in range(0, code.filters, tile.channels))
    return np.concatenate([part.reshape(code.groups, -1) for part in parts], axis=1)
