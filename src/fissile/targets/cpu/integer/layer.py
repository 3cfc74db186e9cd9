"""Integer convolutions and matrix products with constant weights, seen as one kind of layer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fissile.ir.types import INT32, Array, Shape
from fissile.ops.conv import Convolution
from fissile.ops.matmul import MatMul
from fissile.targets.cpu.integer.dot import holds, is_narrow
from fissile.targets.cpu.integer.requantize import Finishing, finishing
from fissile.targets.cpu.target import Context
from fissile.targets.cpu.tiling.window import Slide, slides


def can_pack(context: Context[Convolution | MatMul]) -> bool:
    x, w = context.types
    is_known = context.is_constant(1) and w.size > 0
    return is_narrow(x.dtype, w.dtype) and is_known and holds(x.dtype, context.op.input_zero)


def is_depthwise(context: Context[Convolution]) -> bool:
    (x, w), op = context.types, context.op
    return op.groups == w.shape[0] == x.shape[1] > 1 and not slides(op, w.shape[2:])[1].transposed


def by_vector(fields: Array, groups: int, lanes: int) -> Array:
    """[field, channel] as [vector of channels, field, lane]. Each group starts a vector."""
    grouped = fields.reshape(len(fields), groups, -1)
    grown = np.pad(grouped, ((0, 0), (0, 0), (0, -grouped.shape[2] % lanes)))
    return grown.reshape(len(fields), -1, lanes).transpose(1, 0, 2).ravel()


@dataclass(frozen=True)
class Layer:
    """A convolution of images. A matrix product has one row, whose pixels are the left's rows."""

    context: Context[Convolution | MatMul]
    rows: Slide
    columns: Slide
    groups: int
    filters: int
    """In each group."""
    depth: int
    """Of each filter."""
    channel_axis: int
    width: int
    """How many pixels a row of the result has."""

    @staticmethod
    def of_convolution(context: Context[Convolution]) -> Layer:
        op, w = context.op, context.types[1]
        rows, columns = slides(op, w.shape[2:])
        filters, depth = w.shape[0] // op.groups, w.shape[1]
        return Layer(context, rows, columns, op.groups, filters, depth, 1, context.result.shape[-1])

    @staticmethod
    def of_matmul(context: Context[MatMul]) -> Layer:
        """The right operand is one matrix."""
        (depth, filters), result = context.types[1].shape[-2:], context.result
        last = result.rank - 1
        return Layer(context, Slide(), Slide(), 1, filters, depth, last, result.shape[-2])

    @property
    def shape(self) -> Shape:
        return self.groups, self.filters, self.depth, self.rows.size, self.columns.size

    @property
    def kind(self) -> str:
        if self.columns.transposed:
            return "transposed"
        return "pointwise" if self.rows.size == self.columns.size == 1 else "direct"

    def arranged(self, weights: Array) -> Array:
        """The node's weights, in that `shape`."""
        is_matrix = isinstance(self.context.op, MatMul)
        return (weights.swapaxes(-1, -2) if is_matrix else weights).reshape(self.shape)

    def finishing(self) -> Finishing:
        def centred() -> Array:
            weights = self.arranged(self.context.node.inputs[1].array)
            rows = weights.reshape(self.groups * self.filters, -1)
            return rows.astype(INT32) - self.context.op.weight_zero

        return finishing(self.context, self.channel_axis, centred)
