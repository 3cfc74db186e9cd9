"""Large float products and unpadded convolutions, by one level of Strassen's algorithm.

That takes 7/8 of the multiplies (`tiling/seven_products.py`), wherever it is about as accurate
(`tiling/balance.py`). A product shares its packed weights with `PackedMatMul`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.size import always_equal
from fissile.ir.types import FLOAT32, Array
from fissile.ops.conv import Conv
from fissile.ops.matmul import MatMul
from fissile.targets.cpu.dsl import Int, Val, Variable, known, maximum, minimum
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Kernel, Range
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tiling.balance import weight_balance
from fissile.targets.cpu.tiling.layer import ConvLayer
from fissile.targets.cpu.tiling.loops import even_pieces, vectors_of
from fissile.targets.cpu.tiling.matrices import (
    choose_product_tile,
    choose_shared_tile,
    k_block_of,
    pack_k_blocks,
    suits_strassen,
)
from fissile.targets.cpu.tiling.prefetch import L2, prefetch_range
from fissile.targets.cpu.tiling.seven_products import BlockProduct, BlockShape
from fissile.targets.cpu.tiling.tile import RegisterTile
from fissile.targets.cpu.tiling.window import WindowAxis
from fissile.targets.offer import Offer, Weights
from fissile.targets.registry import kernel
from fissile.targets.summation import CARRY_EVERY

_LEAST_PIXELS = 96
"""A smaller layer would spend on additions what it saves."""
_FEW_PIXELS, _MOST_PIXELS = 40, 208
"""A block of fewer pixels takes all eight products, and one of more is cut."""
_MOST_DEPTH = 2048
"""The longest K block, which bounds the scratch."""
_PIXELS_AHEAD = 6


@kernel(CPU, MatMul, Conv, priority=-1)
def strassen(context: Context[MatMul | Conv]) -> Iterator[Offer]:
    if (layer := _layer(context)) is None:
        return
    machine, filters, pixels = context.machine, layer.filters, layer.row_count * layer.width
    tile = choose_shared_tile(machine, filters, layer.depth)
    k_block, width = k_block_of(layer.depth, tile, machine), 2 * tile.channels
    depth = layer.depth * layer.rows.size * layer.columns.size
    is_divisible = filters % width == k_block % (2 * tile.lanes) == layer.depth % k_block == 0
    if not is_divisible or k_block > _MOST_DEPTH or depth > k_block * CARRY_EVERY:
        return
    most = min(pixels, _MOST_PIXELS) if context.fixed else _MOST_PIXELS
    shape = BlockShape(round_up(ceil_div(most, 2), tile.pixels), k_block // 2, tile)
    count, usual = round_up(pixels, 2 * tile.pixels), choose_product_tile(machine, filters, None)
    # Starting and ending a tile's sums costs as much as so many steps.
    overhead = 12 if tile == usual else 28
    products = depth * usual.step_cycles(None, filters) * (7 / 8 + overhead / k_block)
    packing = depth * 1.2
    code = Strassen(
        _image_axes(layer), layer.rows, layer.columns, layer.depth, filters, shape, context.epilogue
    )
    offer = Offer(
        f"strassen {tile}",
        code,
        count * (products + packing + filters / tile.lanes * context.store_cycles),
        (),
        weights=_weights(layer, tile, k_block),
        packed=frozenset({1}),
        scratch=round_up(shape.scratch_bytes, 64),
        in_place=context.epilogue_operands if k_block == depth else frozenset(),
        repeated=count * packing,
        pixels_per_pass=_MOST_PIXELS,
        warm_up=tile.pixels / (1 if layer.kind == "matmul" else layer.width),
    )
    yield replace(layer.node_offer(offer, width), code=code)


def _weights(layer: ConvLayer, tile: RegisterTile, k_block: int) -> tuple[Weights, Weights]:
    """What `weight_balance` finds, and the panels."""
    context, w = layer.context, layer.context.types[1]
    form = (layer.kind, w.shape, tile.vectors, tile.lanes, k_block)
    findings = w.size // layer.filters + w.size // (k_block * 2 * tile.channels)

    def matrix(weights: Array) -> Array:
        return layer.arranged(weights).transpose(0, 3, 4, 2, 1).reshape(-1, layer.filters)

    def balance(weights: Array) -> Array:
        return weight_balance(matrix(weights), k_block, tile.channels)

    def panels(weights: Array) -> Array:
        return pack_k_blocks(matrix(weights), tile, k_block)

    found = context.pack(1, (form, "balance"), 4 * findings, balance)
    return found, context.pack_floats(1, form, w.size, panels)


def _image_axes(layer: ConvLayer) -> tuple[int | None, ...]:
    """The result's axes that serve as batch, channels, rows and columns."""
    others = [axis for axis in range(layer.context.result.rank) if axis != layer.channel_axis]
    *outer, columns = others
    batch, rows = (*outer, None, None)[:2]
    return batch, layer.channel_axis, rows, columns


def _layer(context: Context[MatMul | Conv]) -> ConvLayer | None:
    """The node as a layer, if it is of a kind and a size that gain."""
    (x, w), op, machine = context.types, context.op, context.machine
    is_float = x.dtype == context.result.dtype == context.weight_type == FLOAT32
    if not (is_float and context.is_constant(1) and w.size and x.rank <= 4):
        return None
    if isinstance(op, MatMul):
        is_plain = op == MatMul() and w.size == w.shape[-2] * w.shape[-1]
        layer = ConvLayer.of_matmul(context) if is_plain else None  # type: ignore[arg-type]
    else:
        is_unpadded = all(always_equal(pad, 0) for pads in op.pads for pad in pads)
        is_plain = is_unpadded and op.groups == 1
        layer = ConvLayer.of_convolution(context) if is_plain else None  # type: ignore[arg-type]
    is_large = (
        layer
        and layer.row_count * layer.width >= _LEAST_PIXELS
        and suits_strassen(machine, layer.depth)
    )
    return layer if is_large else None


@dataclass(frozen=True)
class Strassen(Kernel):
    """Computes a block of pixels at a time, for one K block of one tap after another.

    The sums of earlier K blocks wait in the output.
    """

    axes: tuple[int | None, ...]
    rows: WindowAxis
    columns: WindowAxis
    depth: int
    filters: int
    shape: BlockShape
    epilogue: Epilogue

    def emit(self, frame: Frame) -> None:
        frame = frame.picked(self.axes)
        code, (batch, channels, rows, columns) = frame.code, frame.region
        tile, k_block = self.shape.tile, 2 * self.shape.half
        width, depth = 2 * tile.channels, self.rows.size * self.columns.size * self.depth
        balance, panels = (weights.to(FLOAT32) for weights in frame.weights)
        total = batch.size * rows.size * columns.size
        for block in even_pieces(code, total, 2 * self.shape.pairs, 2 * tile.pixels):
            product = BlockProduct(self.shape, frame.scratch, block.size)
            for k in code.loop(0, depth, k_block):
                has_outliers = self._pack(frame, product, block, k)
                for c in code.loop(*channels, width):
                    is_unfit = balance[depth + (k // k_block * self.filters + c) // width] < 1
                    start = panels + (k * self.filters + c * k_block)
                    product.multiply(start, is_unfit | (block.size < _FEW_PIXELS), has_outliers)
                    for i, n, y, x in _pixels(frame, block):
                        self._store(frame, product.results(i), (n, c, y, x), k, depth)

    def _pack(self, frame: Frame, product: BlockProduct, block: Range, k: Int) -> Val:
        """Gives `product` the pixels of the K block from `k`. Tells if any pair is unbalanced."""
        source, tap = frame.input(0), k // self.depth
        down = tap // self.columns.size * self.rows.dilation
        across = tap % self.columns.size * self.columns.dilation
        for i, n, y, x in _pixels(frame, block):
            row, column = y * self.rows.stride + down, x * self.columns.stride + across
            product.locate(i, source.at(n, k % self.depth, row, column))
        return product.pack(source.strides[1], frame.weights[0].to(FLOAT32) + k)

    def _store(
        self, frame: Frame, sums: list[Val], at: tuple[Int, ...], k: Int, depth: int
    ) -> None:
        code, output, lanes = frame.code, frame.output, self.shape.tile.lanes
        parts, totals = vectors_of(len(sums) * lanes, lanes), [Variable(x) for x in sums]
        for view in self.epilogue.views(frame):
            if view.is_dense(1) and not known(view.strides[3], 0):
                prefetch_range(
                    view.at(*at) + _PIXELS_AHEAD * view.strides[3], len(sums) * lanes, L2
                )
        for resumes in code.either(k > 0):
            for total, (c, _) in zip(totals, parts, strict=True) if resumes else ():
                stride = output.strides[1]
                total.value += (output.at(*at) + c * stride).load(lanes, stride=stride)
        for is_last in code.either(k + 2 * self.shape.half >= depth):
            epilogue = self.epilogue if is_last else Epilogue(None, len(frame.views))
            cursor = epilogue.at(frame, *at)
            for value, (first, count) in epilogue.vectors([total.value for total in totals], parts):
                cursor.store(value, 1, count, {1: first})


def _pixels(frame: Frame, block: Range) -> Iterator[tuple[Val, Int, Int, Int]]:
    """Loops over a block of the region's pixels. Yields each one's number in it, and its place."""
    code, (batch, _, rows, columns) = frame.code, frame.region
    for line in code.loop(block.start // columns.size, ceil_div(block.stop, columns.size)):
        n, y = batch.start + line // rows.size, rows.start + line % rows.size
        first = block.start - line * columns.size
        for x in code.loop(maximum(first, 0), minimum(first + block.size, columns.size)):
            yield code.index(x - first), n, y, columns.start + x
