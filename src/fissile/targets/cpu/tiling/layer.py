"""`ConvLayer` describes a convolution or a matrix product as a 2-D convolution.

One kernel can then serve both: `OfMatrices` runs a kernel for images on the matrices of a product.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from fissile.arithmetic import ceil_div
from fissile.ir.op import Op
from fissile.ir.size import typical
from fissile.ir.types import Array, Shape
from fissile.ops.conv import Convolution
from fissile.ops.matmul import MatMul
from fissile.targets.cpu.dsl import Int
from fissile.targets.cpu.frame import Frame, Kernel, TensorView
from fissile.targets.cpu.nests.moves import positions
from fissile.targets.cpu.nests.nest import unwrapped
from fissile.targets.cpu.target import Context
from fissile.targets.cpu.tiling.conv_nest import ConvNest
from fissile.targets.cpu.tiling.tile import RegisterTile
from fissile.targets.cpu.tiling.window import (
    Planes,
    WindowAxis,
    image_axes,
    window_axes,
    window_parameters,
)
from fissile.targets.offer import Axes, Offer


@dataclass(frozen=True)
class ConvLayer:
    """A node's window and sizes. A matrix product is one row of pixels, the left operand's rows."""

    context: Context[Convolution | MatMul]
    rows: WindowAxis
    columns: WindowAxis
    groups: int
    filters: int
    """The output channels of one group."""
    depth: int
    """The input channels of one group."""
    channel_axis: int
    width: int
    """How many pixels a row of the result has. Unless the context is `fixed`, a typical number."""
    planes: Planes

    @staticmethod
    def of_convolution(context: Context[Convolution]) -> ConvLayer:
        op, w = context.op, context.types[1]
        rows, columns = window_axes(op, w.shape[2:])
        filters, depth = w.shape[0] // op.groups, w.shape[1]
        width = typical(context.result.shape[-1])
        planes = Planes.of(op, w.shape[2:])
        return ConvLayer(context, rows, columns, op.groups, filters, depth, 1, width, planes)

    @staticmethod
    def of_matmul(context: Context[MatMul]) -> ConvLayer:
        """The layer of a product whose right operand is a single matrix."""
        (depth, filters), result = context.types[1].shape[-2:], context.result
        last, single, width = result.rank - 1, WindowAxis(), typical(result.shape[-2])
        return ConvLayer(context, single, single, 1, filters, depth, last, width, Planes())

    @property
    def shape(self) -> Shape:
        return self.groups, self.filters, self.depth, self.window_height, self.columns.size

    @property
    def window_height(self) -> int:
        """The rows of the window, in all its planes."""
        return self.planes.size * self.rows.size

    @property
    def height(self) -> int:
        """How many rows an image of the result typically has."""
        result = self.context.result
        return typical(result.shape[-2]) if self.channel_axis == 1 and result.rank > 3 else 1

    @property
    def row_count(self) -> int:
        """How many rows the result typically has, over all its images and groups."""
        sizes = enumerate(self.context.result.shape)
        across = self.context.result.rank - (2 if isinstance(self.context.op, MatMul) else 1)
        axes = (self.channel_axis, across)
        return self.groups * prod(typical(size) for axis, size in sizes if axis not in axes)

    @property
    def kind(self) -> str:
        if isinstance(self.context.op, MatMul):
            return "matmul"
        if self.columns.transposed:
            return "transposed"
        return "pointwise" if self.window_height == self.columns.size == 1 else "direct"

    @property
    def phase_width(self) -> int:
        """How many pixels one phase of a row has."""
        return ceil_div(self.width, self.columns.stride if self.columns.transposed else 1)

    def nest(self, tile: RegisterTile, steps: int, step_size: int) -> ConvNest:
        sizes = (self.depth, self.filters, self.groups)
        return ConvNest(self.rows, self.columns, *sizes, tile, steps, step_size, self.planes)

    def arranged(self, weights: Array) -> Array:
        """The node's weights, in that `shape`."""
        is_matrix = isinstance(self.context.op, MatMul)
        return (weights.swapaxes(-1, -2) if is_matrix else weights).reshape(self.shape)

    def node_offer(self, offer: Offer, block: int) -> Offer:
        """Gives an offer the node's axes, and a granule of `block` channels."""
        rank = self.context.result.rank
        if not isinstance(self.context.op, MatMul):
            channels = self.filters if self.groups > 1 else block
            offer = replace(offer, parameters=window_parameters(self.context.op))
            return replace(offer, granule=(1, channels, *[1] * (rank - 2)), axes=image_axes(rank))
        assert isinstance(offer.code, Kernel)
        axes, leading = matrix_axes(self.context)
        return replace(offer, code=OfMatrices(offer.code), granule=(*leading, 1, block), axes=axes)


def matrix_axes(context: Context[Op]) -> tuple[Axes, list[int]]:
    """The axes of a batched matrix product, and the granule of its leading axes."""
    result = context.result
    last = result.rank - 1
    batch = last - 2 if last > 1 else None
    if batch is not None and context.fixed:
        batch = max(range(last - 1), key=lambda axis: typical(result.shape[axis]))
    leading = [int(axis == batch) for axis in range(last - 1)]
    return Axes(batch, rows=last - 1, channels=last), leading


def as_images(frame: Frame) -> Iterator[Frame]:
    """Loops over the batch. Yields each product as an image: [1, columns, 1, rows]."""
    last = len(frame.region) - 1
    for part in unwrapped(frame):
        for at in positions(part, range(last - 1), [0] * (last + 1)):

            def matrix(view: TensorView, at: list[Int] = at) -> TensorView:
                return TensorView(view.at(*at), view.shape, view.strides)

            views = tuple(view and matrix(view) for view in part.views)
            moved = replace(part, views=views, output=matrix(part.output))
            yield moved.picked((None, last, None, last - 1))


@dataclass(frozen=True)
class OfMatrices(Kernel):
    """Runs a convolution's kernel on each matrix of a batched product."""

    of_images: Kernel

    def emit(self, frame: Frame) -> None:
        for image in as_images(frame):
            self.of_images.emit(image)
