"""Direct convolution: pointwise, grouped, strided, dilated and transposed, with no im2col."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from fissile.ir.types import FLOAT32, Array
from fissile.ops.conv import Convolution
from fissile.targets.cpu.dsl import Int, Pointer, ceil_div, select
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Kernel, Span
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tile import (
    Lookahead,
    Sums,
    Tile,
    blocks,
    choose_tile,
    pack_panels,
    padded,
    runs,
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
    tile = choose_tile(machine, filters, width if context.fixed else None, longest)

    def pack(weights: Array) -> Array:
        return pack_panels(
            weights.reshape(op.groups, filters, depth, rows.size, columns.size)
            .transpose(0, 3, 2, 4, 1)
            .reshape(op.groups, -1, filters),
            tile,
        )

    steps = prod(w.shape[1:])
    nbytes = 4 * op.groups * steps * padded(filters, tile.lanes)
    weights = context.pack(1, ("direct", op.groups, tile.vectors, tile.lanes), nbytes, pack)
    lines = result.size // (filters * result.shape[-1])
    products = steps * tile.step_cycles(width, filters) / (rows.stride if rows.transposed else 1)
    stores = result.shape[-1] * -(-filters // tile.lanes) * context.store_cycles
    # Panels go outermost once they no longer stay in the cache from one row to the next.
    panels_outermost = nbytes > machine.l2 // 4 or op.groups > 1
    code = Direct(
        rows, columns, depth, filters, op.groups, tile, context.epilogue, panels_outermost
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

    @property
    def steps(self) -> int:
        return self.rows.size * self.depth * self.columns.size

    def emit(self, frame: Frame) -> None:
        frame = as_image(frame)
        code, (batch, _, rows, columns) = frame.code, frame.region
        zero = code.stack(FLOAT32, 1)
        zero[0] = 0.0
        for phase in self.columns.phases():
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
        code, channels, lanes = frame.code, frame.region[1], self.tile.lanes
        groups, inside = Span(0, 1), channels
        if self.groups > 1:
            groups = Span(channels.start // self.filters, channels.stop // self.filters)
            inside = Span(0, self.filters)
        for group in code.loop(*groups):
            for first, count in blocks(code, inside, self.filters, self.tile.channels):
                skipped = group * padded(self.filters, lanes) + first
                panel = frame.weights[0].to(FLOAT32) + skipped * self.steps
                width = padded(count, lanes)
                ahead = (
                    None if tiles is None else Lookahead(panel + width * self.steps, width, tiles)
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
        epilogue, bias = self.epilogue.without_bias(frame, axis=1)
        parts = vectors_of(block.channels, lanes)
        sums = Sums.zeros(code, length, block.channels, lanes)
        if bias is not None:
            start, stride = bias.at(0, block.first, 0, 0), bias.strides[1]
            sums = Sums(
                [(start + c * stride).load(lanes, count, stride) for c, count in parts], length
            )
        for row_tap, row in self.rows.taps(code, y, source.shape[2]):
            line = source.at(n, block.source_channel, row, x * phase.stride)
            panel = block.panel + row_tap * (self.depth * self.columns.size * sums.width)
            for taps, columns in self.columns.columns(code, phase, x, length, source.shape[3]):
                # Padding stays on one zero, while the other columns step through their channels.
                starts = [
                    (line + j.offset * source.strides[3]).unless(j.outside, zero) for j in columns
                ]
                strides = [select(j.outside, 0, source.strides[1]) for j in columns]
                for c in code.loop(self.depth):
                    reads = zip(starts, strides, columns, strict=True)
                    sums.window_step(
                        [(start + c * stride, j.uses) for start, stride, j in reads],
                        [panel + (c * self.columns.size + tap) * sums.width for tap in taps],
                    )
                    if block.ahead is not None:
                        for _ in taps:
                            block.ahead.step()
        cursor = epilogue.at(frame, n, block.first, y, x * phase.period + phase.first)
        for i in range(length):
            for total, (c, count) in zip(sums[i], parts, strict=True):
                cursor.store(total, 1, count, {1: c, 3: i * phase.period})
