"""Float32 matrix products, on the register tile that convolutions use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.size import typical
from fissile.ir.types import FLOAT32, Array, Shape, dense_strides
from fissile.ops.matmul import MatMul
from fissile.targets.cpu.dsl import Int, Pointer, known, minimum
from fissile.targets.cpu.frame import Frame, Range, TensorView
from fissile.targets.cpu.nests.nest import (
    VectorSpan,
    strips,
    times,
)
from fissile.targets.cpu.nests.transpose import load_block, row_blocks
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tiling.layer import matrix_axes
from fissile.targets.cpu.tiling.loops import blocks, vectors_of
from fissile.targets.cpu.tiling.matrices import (
    RIGHT,
    MatMulKernel,
    Matrices,
    Panel,
    choose_product_tile,
    choose_shared_tile,
    k_block_of,
    pack_k_blocks,
)
from fissile.targets.cpu.tiling.prefetch import Prefetcher
from fissile.targets.cpu.tiling.tile import RegisterTile
from fissile.targets.offer import Offer
from fissile.targets.registry import kernel

_ONE_ROW_VECTORS = 8
"""How many vectors of sums a single row keeps, to hide the latency of its multiply-adds."""
_LEAST_ROW_BLOCK = 96
"""Each block of rows reads all the weights again, so smaller ones would wait for memory."""
_FAR_APART, _MANY_ROWS = 512, 24
"""A right operand of so many columns is packed, if so many rows read it. In place, a panel would
take a page for every row or two, and crowd into a few sets of the cache."""


@kernel(CPU, MatMul)
def matmul(context: Context[MatMul]) -> Iterator[Offer]:
    a, b = context.types
    if a.dtype == FLOAT32 and context.op == MatMul():
        yield from [_packed(context)] if context.is_constant(1) and b.size else _computed(context)


def _rows(context: Context[MatMul]) -> int:
    """The typical number of rows that share one right operand."""
    shape, shares = context.result.shape, prod(context.types[1].shape[:-2]) == 1
    return typical(prod(shape[:-1]) if shares else shape[-2])


def _choose_tile(context: Context[MatMul], width: int, rows: int | None) -> RegisterTile:
    return choose_product_tile(context.machine, width, rows).summing(context.types[1].shape[-2])


def _offer(context: Context[MatMul], code: MatMulKernel) -> Offer:
    tile, (axes, leading) = code.tile, matrix_axes(context)
    m, (k, n) = _rows(context), map(typical, context.types[1].shape[-2:])
    each = k * tile.step_cycles(m, n) + m * ceil_div(n, tile.lanes) * context.store_cycles
    return Offer(
        f"matmul {tile}",
        code,
        20 + each * typical(context.result.size) / (m * n),
        (*leading, tile.pixels, tile.channels),
        axes,
        in_place=context.epilogue_operands,
    )


def _computed(context: Context[MatMul]) -> Iterator[Offer]:
    b, fixed = context.types[1], context.fixed
    depth, columns = b.shape[-2:]
    width = columns if fixed else 4 * context.machine.lanes
    tile = _choose_tile(context, width, _rows(context) if fixed else None)
    is_transposed = b.order.index(b.rank - 2) > b.order.index(b.rank - 1) and columns != 1
    is_scattered = typical(columns) >= _FAR_APART and _rows(context) >= _MANY_ROWS
    if is_transposed or (is_scattered and not context.machine.is_microcontroller):
        offer = _offer(context, ComputedMatMul(tile, context.epilogue, repacks=True))
        copying = (5 if is_transposed else 2) * typical(b.size) / tile.lanes
        scratch = round_up(4 * depth * tile.channels, 64)
        yield replace(offer, cycles=offer.cycles + copying, scratch=scratch)
    if not is_transposed:
        offer = _offer(context, ComputedMatMul(tile, context.epilogue, repacks=False))
        name = f"{offer.name} in place" if is_scattered else offer.name
        yield replace(offer, name=name, cycles=offer.cycles * (1.4 if is_scattered else 1))


def _packed(context: Context[MatMul]) -> Offer:
    b, machine = context.types[1], context.machine
    depth, columns = b.shape[-2:]
    count = b.size // columns * round_up(columns, machine.lanes)
    is_large = count * context.weight_type.itemsize > machine.l2 // 4
    rows = _rows(context) if context.fixed else None
    # A decoder's steps have one row. They read the panels that are packed for its prompts.
    shares_panels = rows == 1 and is_large and not machine.is_microcontroller
    if rows is None or shares_panels:
        tile = choose_shared_tile(machine, columns, depth).summing(depth)
    else:
        tile = _choose_tile(context, columns, rows)
    tile = replace(tile, stored=context.weight_type)

    # Partial sums wait in the output.
    k_block = depth
    rereads = rows is None or rows > tile.pixels or shares_panels
    if context.result.dtype == FLOAT32 and rereads and not machine.is_microcontroller:
        k_block = k_block_of(depth, tile, machine)
    row_block = 0
    if is_large and not machine.is_microcontroller:
        row_block = max(machine.l2 // 2 // (4 * k_block), _LEAST_ROW_BLOCK)

    def pack(weights: Array) -> Array:
        return pack_k_blocks(weights, tile, k_block)

    running = tile
    if shares_panels:
        together = max(_ONE_ROW_VECTORS // tile.vectors, 1)
        running = replace(tile, pixels=1, vectors=together * tile.vectors)
    code = PackedMatMul(
        running, context.epilogue, b.shape, tile.channels, k_block, is_large, row_block
    )
    form = ("matmul", b.shape, tile.vectors, tile.lanes, k_block)
    return replace(
        _offer(context, code),
        weights=(context.pack_floats(1, form, count, pack),),
        packed=frozenset({1}),
        pixels_per_pass=0 if is_large else tile.pixels,
        in_place=context.epilogue_operands if k_block == depth else frozenset(),
    )


@dataclass(frozen=True)
class PackedMatMul(MatMulKernel):
    """A product whose right operand is a constant, packed as panels for each K block."""

    shape: Shape
    width: int
    """The channels in a packed panel. A tile of one row may span several panels."""
    k_block: int
    panels_outermost: bool
    row_block: int
    """The most rows that go by every panel together, so that they stay in L2; 0 for any number."""

    def emit(self, frame: Frame) -> None:
        *batch, depth, columns = self.shape
        sizes = (*batch, depth * round_up(columns, self.tile.lanes))
        dense = dense_strides(sizes, tuple(range(len(sizes))))
        strides = [stride * (n > 1) for n, stride in zip(batch, dense, strict=False)]
        right = TensorView(frame.weights[0].to(self.tile.stored), self.shape, (*strides, 0, 0))
        for whole in self._products(frame, right):
            if not self.panels_outermost or self.tile.pixels == 1:
                for skipped in frame.code.loop(0, depth, self.k_block):
                    for run in self._runs(whole):
                        for panel in self._panels(whole, skipped):
                            self._tile(whole, panel, run)
                continue
            for product in self._row_blocks(whole, self.row_block):
                tiles = ceil_div(product.rows.size, self.tile.pixels)
                for skipped in frame.code.loop(0, depth, self.k_block):
                    for panel in self._panels(product, skipped):
                        width = len(panel.parts) * self.tile.lanes
                        prefetcher = Prefetcher.of_next_panel(
                            panel.start, width, panel.depth, tiles
                        )
                        for run in self._runs(product):
                            self._tile(product, panel, run, [prefetcher])

    def _panels(self, product: Matrices, skipped: Int) -> Iterator[Panel]:
        (depth, columns), lanes = self.shape[-2:], self.tile.lanes
        start = product.pointers[RIGHT] + skipped * round_up(columns, lanes)
        steps = minimum(depth - skipped, self.k_block) if depth % self.k_block else self.k_block
        for first, count in blocks(start.code, product.span, columns, self.tile.channels):
            parts, width = vectors_of(count, lanes), round_up(count, lanes)
            panel = Panel(first, parts, start + first * steps, steps, width, split=self.width)
            yield replace(
                panel, skipped=skipped, is_first=skipped <= 0, is_last=skipped + steps >= depth
            )


@dataclass(frozen=True)
class ComputedMatMul(MatMulKernel):
    """A product whose right operand is read in place or, if it `repacks`, from scratch."""

    repacks: bool

    def emit(self, frame: Frame) -> None:
        right = frame.input(1)
        (depth, _), (row_stride, stride) = right.shape[-2:], right.strides[-2:]
        for product in self._products(frame, right):
            for first, parts in self._columns(frame, product.span):
                start = product.pointers[RIGHT] + times(first, stride)
                panel = Panel(first, parts, start, depth, row_stride, stride, is_padded=False)
                if self.repacks:
                    panel = self._repacked(panel, frame.scratch.to(FLOAT32))
                for run in self._runs(product):
                    self._tile(product, panel, run)

    def _columns(
        self, frame: Frame, span: Range
    ) -> Iterator[tuple[Int, Sequence[tuple[Int, Int]]]]:
        code, total, tile = frame.code, frame.output.shape[-1], self.tile
        if isinstance(total, int):
            for first, count in blocks(code, span, total, tile.channels):
                yield first, vectors_of(count, tile.lanes)
            return
        for parts in strips(code, span.size, tile.lanes, tile.vectors):
            inside = [VectorSpan(i * tile.lanes, part.filled) for i, part in enumerate(parts)]
            yield span.start + parts[0].first, inside

    def _repacked(self, panel: Panel, scratch: Pointer) -> Panel:
        code, lanes = scratch.code, self.tile.lanes
        width = len(panel.parts) * lanes
        full = [part for part in panel.parts if known(part[1], lanes)]

        def copy(first: Int, filled: Int) -> None:
            for k, rows in row_blocks(code, panel.depth, lanes):
                start = panel.start + times(k, panel.row_stride) + times(first, panel.stride)
                block = load_block(start, rows, panel.row_stride, lanes, filled, panel.stride)
                for i, row in enumerate(block):
                    (scratch + ((k + i) * width + first)).store(row)

        if known(panel.stride, 1):
            for k in code.loop(panel.depth):
                for (first, _), vector in zip(panel.parts, panel.vectors(k, lanes), strict=True):
                    (scratch + (k * width + first)).store(vector)
            return Panel(panel.first, panel.parts, scratch, panel.depth, width)
        for first in code.loop(0, len(full) * lanes, lanes):
            copy(first, lanes)
        for part in panel.parts[len(full) :]:
            copy(*part)
        return Panel(panel.first, panel.parts, scratch, panel.depth, width)
