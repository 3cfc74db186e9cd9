"""Direct convolution: pointwise, grouped, strided, dilated and transposed, with no im2col."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import prod

from fissile.ir.types import FLOAT32, Array
from fissile.ops.conv import Convolution
from fissile.targets.cpu.dsl import Int, Pointer, ceil_div, select
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Kernel, Span
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tile import (
    Depth,
    Lookahead,
    Sums,
    Tile,
    blocks,
    choose_tile,
    pack_panels,
    padded,
    runs,
    unrolled,
    vectors_of,
)
from fissile.targets.cpu.window import Phase, Slide, as_image, image_axes, slides
from fissile.targets.offer import Offer
from fissile.targets.registry import kernel


@kernel(CPU, Convolution)
def direct(context: Context[Convolution]) -> Iterator[Offer]:
    (x, w), result, op = context.types, context.result, context.op
    if x.dtype != FLOAT32 or x.rank > 4 or not context.is_constant(1) or w.size == 0:
        return
    machine, (rows, columns) = context.machine, slides(op, w.shape[2:])
    filters, depth = w.shape[0] // op.groups, w.shape[1]
    period = columns.stride if columns.transposed else 1
    width = -(-result.shape[-1] // period)
    longest = 6 if columns.is_looped else 16
    steps, slides_by_one = prod(w.shape[1:]), columns.stride == columns.dilation == 1
    summed = Depth(
        steps,
        adjacent=depth if context.is_dense(0, 1) else 1,
        taps=columns.size if slides_by_one and not columns.is_looped else 1,
    )
    tile = choose_tile(machine, filters, width if context.fixed else None, longest, summed)
    tile = replace(tile, stored=context.weight_type)

    def pack(weights: Array) -> Array:
        shape = (op.groups, filters, depth // tile.fold, tile.fold, rows.size, columns.size)
        in_order = weights.reshape(shape).transpose(0, 4, 2, 5, 3, 1)
        return pack_panels(in_order.reshape(op.groups, steps, filters), tile)

    count = op.groups * steps * padded(filters, tile.unit)
    form = ("direct", op.groups, tile.vectors, tile.lanes, tile.fold)
    weights = context.pack_floats(1, form, count, pack)
    lines = result.size // (filters * result.shape[-1])
    products = tile.sum_cycles(machine, filters, width, summed)
    products *= rows.share_inside(x.shape[2] if x.rank == 4 else 1)
    products *= columns.share_inside(x.shape[-1]) if width <= tile.pixels and period == 1 else 1
    stores = result.shape[-1] * -(-filters // tile.lanes) * context.store_cycles
    # Panels go outermost once they no longer stay in the cache from one row to the next.
    panels_outermost = weights.nbytes > machine.l2 // 4 or op.groups > 1
    code = Direct(
        rows,
        columns,
        depth,
        filters,
        op.groups,
        tile,
        context.epilogue,
        panels_outermost,
        context.fixed and 0 < machine.l2 < result.nbytes // result.shape[0],
    )
    kind = "transposed" if rows.transposed or columns.transposed else "direct"
    yield Offer(
        f"{'pointwise' if steps == depth and kind == 'direct' else kind} {tile}",
        code,
        cycles=lines * (products + stores),
        granule=(1, filters if op.groups > 1 else tile.channels, *[1] * (x.rank - 2)),
        axes=image_axes(x.rank),
        weights=(weights,),
        packed=frozenset({1}),
        in_place=context.epilogue_operands,
    )


@dataclass(frozen=True)
class _Block:
    """One panel, and where its channels lie."""

    first: Int
    channels: int
    source_channel: Int
    panel: Pointer
    ahead: Lookahead | None


@dataclass(frozen=True)
class Direct(Kernel):
    """Panels hold their steps in the order (window row, input channel, window column)."""

    rows: Slide
    columns: Slide
    depth: int
    filters: int
    """Input and output channels of one group."""
    groups: int
    tile: Tile
    epilogue: Epilogue
    panels_outermost: bool
    fetch_results: bool
    """Whether the output and the epilogue's operands may be too large to be in the cache."""

    @property
    def steps(self) -> int:
        return self.rows.size * self.depth * self.columns.size

    def emit(self, frame: Frame) -> None:
        frame = as_image(frame)
        code, (batch, _, rows, columns) = frame.code, frame.region
        zero = code.stack(FLOAT32, self.tile.fold)
        zero.store(code.constant(0, FLOAT32, self.tile.fold))
        for phase in self.columns.each_phase(code):
            pixels = phase.pixels(columns)
            tiles = batch.size * rows.size * ceil_div(pixels.size, self.tile.pixels)
            if self.panels_outermost:
                for block in self._blocks(frame, select(tiles > 0, tiles, 1)):
                    for n in code.loop(*batch):
                        for y in code.loop(*rows):
                            for x, length in runs(code, pixels, self.tile.pixels):
                                self._tile(frame, block, phase, (n, y, x), length, zero)
                continue
            for n in code.loop(*batch):
                for y in code.loop(*rows):
                    for x, length in runs(code, pixels, self.tile.pixels):
                        for block in self._blocks(frame, None):
                            self._tile(frame, block, phase, (n, y, x), length, zero)

    def _blocks(self, frame: Frame, tiles: Int | None) -> Iterator[_Block]:
        """Loops over the region's panels. Given the `tiles` that use each, it fetches ahead."""
        code, channels, unit = frame.code, frame.region[1], self.tile.unit
        groups, inside = Span(0, 1), channels
        if self.groups > 1:
            groups = Span(channels.start // self.filters, channels.stop // self.filters)
            inside = Span(0, self.filters)
        for group in code.loop(*groups):
            for first, count in blocks(code, inside, self.filters, self.tile.channels):
                skipped = group * padded(self.filters, unit) + first
                panel = frame.weights[0].to(self.tile.stored) + skipped * self.steps
                width = padded(count, unit)
                ahead = (
                    None
                    if tiles is None
                    else Lookahead(panel + width * self.steps, width * self.tile.fold, tiles)
                )
                yield _Block(group * self.filters + first, count, group * self.depth, panel, ahead)

    def _tile(
        self,
        frame: Frame,
        block: _Block,
        phase: Phase,
        at: tuple[Int, Int, Int],
        length: int,
        zero: Pointer,
    ) -> None:
        code, source, lanes, (n, y, x) = frame.code, frame.input(0), self.tile.lanes, at
        epilogue, bias = self.epilogue, None
        if self.tile.fold == 1:
            epilogue, bias = epilogue.without_bias(frame, axis=1)
        parts = vectors_of(block.channels, lanes)
        sums = Sums.of(code, self.tile, length, block.channels)
        if bias is not None:
            biases = (
                bias.at(0, block.first + c, 0, 0).load(lanes, n, bias.strides[1]) for c, n in parts
            )
            sums = Sums(list(biases), length)
        _, stride, _, pitch = source.strides
        cursor = epilogue.at(frame, n, block.first, y, x * phase.period + phase.first)
        if self.fetch_results:
            for i, (c, _) in product(range(length), parts):
                cursor.prefetch({1: c, 3: i * phase.period})
        for row_tap, row in self.rows.taps(code, y, source.shape[2]):
            line = source.at(n, block.source_channel, row, x * phase.stride)
            panel = block.panel + row_tap * (
                self.depth // sums.fold * self.columns.size * sums.width
            )
            for taps, columns in self.columns.columns(code, phase, x, length, source.shape[3]):
                starts = [(line + j.offset * pitch).unless(j.outside, zero) for j in columns]
                # Padding stays on its zeros, while the other columns step through their channels.
                strides = [select(j.outside, 0, stride) for j in columns]
                dense = source.is_dense(1)
                products = len(taps) * length * sums.width // lanes
                for step in unrolled(code, self.depth // sums.fold, products):
                    reads = zip(starts, strides, columns, strict=True)
                    sums.window_step(
                        [
                            (start + step * sums.fold * by, j.uses, 1 if dense else by)
                            for start, by, j in reads
                        ],
                        [panel + (step * self.columns.size + tap) * sums.width for tap in taps],
                    )
                    if block.ahead is not None:
                        for _ in taps:
                            block.ahead.step()
        for i in range(length):
            for total, (c, count) in zip(sums[i], parts, strict=True):
                cursor.store(total, 1, count, {1: c, 3: i * phase.period})
