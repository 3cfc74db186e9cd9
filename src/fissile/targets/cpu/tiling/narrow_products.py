"""What the float and the integer products of narrow weights share: their loops and their offer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from math import prod
from typing import NamedTuple, TypeAlias

from fissile.arithmetic import ceil_div
from fissile.ir.size import is_symbolic, typical
from fissile.ir.types import FLOAT32, INT8
from fissile.ops.narrow import NarrowMatMul
from fissile.targets.cpu.dsl import Bool, Int, Pointer, Val, Variable, minimum
from fissile.targets.cpu.frame import Frame, Range, TensorView
from fissile.targets.cpu.integer.dot import Dot, DotInstruction
from fissile.targets.cpu.target import Context
from fissile.targets.cpu.tiling.layer import matrix_axes
from fissile.targets.cpu.tiling.loops import blocks, vectors_of
from fissile.targets.cpu.tiling.matrices import BIAS, MatMulKernel, Matrices, Parts
from fissile.targets.cpu.tiling.narrow_panels import NarrowLayout, NarrowPanel
from fissile.targets.offer import Offer

FEW_ROWS = 3
"""Up to this many rows decode weights in registers. More share a panel in scratch."""
STREAMS = 4
"""How many panels a single row reads side by side."""
Totals: TypeAlias = list[list[Variable[Val]]]
"""The float sums of a tile, by row and vector."""
Column: TypeAlias = tuple[NarrowPanel, int]
"""A panel, and one of its vectors."""


class Stream(NamedTuple):
    """A panel, and the columns of the output that it gives."""

    first: Int
    parts: Parts
    panel: NarrowPanel
    counts: Bool = True
    """False if it only repeats another, to fill a group of panels."""


def columns_of(streams: Sequence[Stream]) -> list[Column]:
    """The vectors of all the streams, which make one wide tile."""
    return [(stream.panel, j) for stream in streams for j in range(len(stream.parts))]


@dataclass(frozen=True)
class NarrowProduct(MatMulKernel):
    """The loops over the batch and over the panels, for a product of narrow weights."""

    layout: NarrowLayout

    def _matrices(self, frame: Frame) -> Iterator[Matrices]:
        rank = len(frame.region)
        return self._products(frame, TensorView(frame.weights[0], (1,) * rank, (0,) * rank))

    def _side_by_side(self, frame: Frame, product: Matrices, count: int) -> Iterator[list[Stream]]:
        """Loops over the panels, `count` at a time from places that are far apart.

        One core reads memory quicker in several sequences than in one.
        """
        layout, span = self.layout, product.span
        whole = layout.channels - layout.channels % layout.width
        if whole:
            stop, parts = minimum(span.stop, whole), vectors_of(layout.width, layout.lanes)
            spacing = self._spacing(product, count)
            for offset in frame.code.loop(0, spacing, layout.width):
                starts = [span.start + offset + i * spacing for i in range(count)]
                firsts = [minimum(start, stop - layout.width) for start in starts]
                yield [
                    Stream(first, parts, layout.panel(frame.weights, first), start < stop)
                    for start, first in zip(starts, firsts, strict=True)
                ]
        if whole < layout.channels:
            parts = vectors_of(layout.channels - whole, layout.lanes)
            with frame.code.when(span.stop > whole):
                yield [Stream(whole, parts, layout.panel(frame.weights, whole))]

    def _prefetch_starts(self, frame: Frame, product: Matrices, count: int) -> None:
        """Asks for the first weights of each sequence that `_side_by_side` will read."""
        spacing = self._spacing(product, count)
        for i in range(count):
            self.layout.panel(frame.weights, product.span.start + i * spacing).prefetch_start()

    def _spacing(self, product: Matrices, count: int) -> Int:
        """The channels in each of `count` sequences of whole panels."""
        layout, span = self.layout, product.span
        stop = minimum(span.stop, layout.channels - layout.channels % layout.width)
        return ceil_div(stop - span.start, count * layout.width) * layout.width

    def _sum_chunks(
        self, product: Matrices, streams: Sequence[Stream], run: tuple[Int, int]
    ) -> Iterator[tuple[Int, int, Totals]]:
        """Loops over the chunks of a tile, for the caller to add to the sums, and stores those.

        It yields each chunk's first step and length, with the sums of all the streams' vectors.
        """
        code, layout = streams[0].panel.words.code, self.layout
        totals = [self._totals(product, product.lines(*run, x.first), x.parts) for x in streams]
        joined = [list(chain(*row)) for row in zip(*totals, strict=True)]
        for k, length in blocks(code, Range(0, layout.depth), layout.depth, layout.chunk):
            yield k, length, joined
        for stream, sums in zip(streams, totals, strict=True):
            with code.when(stream.counts):
                for line, row in zip(product.lines(*run, stream.first), sums, strict=True):
                    product.store(line, [x.value for x in row], stream.parts)

    def _totals(
        self, product: Matrices, lines: Sequence[Sequence[Pointer]], parts: Parts
    ) -> Totals:
        """The float sums of a tile, by row. They start from the bias."""
        first = [lines[0][0].code.constant(0, FLOAT32, self.layout.lanes)] * len(parts)
        if product.has_bias:
            first = product.load(lines[0], BIAS, parts, self.layout.lanes)
        return [list(map(Variable, first)) for _ in lines]


def few_rows(context: Context[NarrowMatMul]) -> int:
    """The number of rows, if it is fixed and at most `FEW_ROWS`. Otherwise 0."""
    rows = prod(context.result.shape[:-1])
    return rows if context.fixed and not is_symbolic(rows) and rows <= FEW_ROWS else 0


def rounds_input(context: Context[NarrowMatMul]) -> bool:
    """Whether the product is one of integers. Costs have no say, since this changes the answer."""
    dot = Dot.choose(context.machine, INT8, INT8)
    return context.op.decode.rounds_input and dot.instruction is not DotInstruction.PLAIN


def narrow_offer(
    context: Context[NarrowMatMul], code: NarrowProduct, step: float, decoding: float = 0
) -> Offer:
    """A `step` through a panel takes so many cycles for each row, and `decoding` once for all."""
    layout, (axes, leading) = code.layout, matrix_axes(context)
    rows = typical(prod(context.result.shape[:-1]))
    panel = layout.depth * (rows * step + decoding) + rows * layout.vectors * context.store_cycles
    return Offer(
        f"matmul {code.tile} {layout.format.name}",
        code,
        20 + panel * ceil_div(layout.channels, layout.width),
        (*leading, code.tile.pixels, layout.width),
        axes,
        weights=layout.weights(context),
        packed=frozenset(range(1, context.arity)),
        in_place=context.epilogue_operands,
    )
