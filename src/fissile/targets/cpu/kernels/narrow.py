"""Float products and lookups of narrow weights, which are widened only in registers or scratch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from operator import add

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.size import typical
from fissile.ir.types import FLOAT32
from fissile.ops.narrow import NarrowGather, NarrowMatMul
from fissile.targets.cpu.dsl import Int, Pointer, Variable, minimum, multiply_add
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Kernel, Range
from fissile.targets.cpu.kernels.indexed import checked_index, index_fault
from fissile.targets.cpu.nests.moves import positions
from fissile.targets.cpu.nests.nest import strips, times, unwrapped
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tiling.loops import blocks
from fissile.targets.cpu.tiling.matrices import LEFT, Panel
from fissile.targets.cpu.tiling.narrow_panels import NarrowLayout
from fissile.targets.cpu.tiling.narrow_products import (
    STREAMS,
    Column,
    NarrowProduct,
    Totals,
    columns_of,
    few_rows,
    narrow_offer,
    rounds_input,
)
from fissile.targets.cpu.tiling.tile import RegisterTile
from fissile.targets.offer import Offer
from fissile.targets.registry import kernel
from fissile.targets.summation import CARRY_EVERY

_ROW_BLOCK = 256
"""How many rows share one decoding of a panel. More would fall out of the caches."""
_UNROLLED_STEPS = 8
"""With more steps in one turn of a loop, LLVM would spill their operands."""
_CHAINS = 4
"""The fewest independent sums that hide the latency of a multiply-add."""


@kernel(CPU, NarrowMatMul)
def narrow_matmul(context: Context[NarrowMatMul]) -> Iterator[Offer]:
    if (layout := NarrowLayout.of(context)) is None or rounds_input(context):
        return
    machine, depth = context.machine, layout.padded_depth
    decoding = (1.25 if layout.block else 0.5) * layout.vectors
    if rows := few_rows(context):
        tile = RegisterTile(rows, layout.vectors, layout.lanes)
        few = FewRowsNarrow(tile, context.epilogue, layout)
        yield narrow_offer(context, few, decoding / rows + layout.vectors / 2)
        return
    height = min((machine.registers - 1) // layout.vectors - 1, 6)
    tile = RegisterTile(height, layout.vectors, layout.lanes).summing(layout.depth)
    k_block = depth
    if context.result.dtype == FLOAT32:  # partial sums wait in the output
        count = min(ceil_div(4 * depth * layout.width, machine.l2 // 5), CARRY_EVERY)
        k_block = round_up(ceil_div(depth, count), layout.chunk)
    code = DecodedPanels(tile, context.epilogue, layout, k_block)
    offer = narrow_offer(context, code, 1.1 * layout.vectors / 2, decoding)
    in_place = offer.in_place if k_block == depth else frozenset()
    yield replace(offer, scratch=round_up(4 * k_block * layout.width, 64), in_place=in_place)


@dataclass(frozen=True)
class FewRowsNarrow(NarrowProduct):
    """A product of so few rows that each weight is decoded in a register, as it streams in."""

    def emit(self, frame: Frame) -> None:
        # Decoding integers takes longer than reading them, so more streams would only add code.
        most = _CHAINS // self.layout.vectors if self.layout.block else STREAMS
        count = max(most // self.tile.pixels, 1)
        for product in self._matrices(frame):
            for streams in self._side_by_side(frame, product, count):
                columns = columns_of(streams)
                for run in self._runs(product):
                    rows = [line[LEFT] for line in product.lines(*run, 0)]
                    for k, length, totals in self._sum_chunks(product, streams, run):
                        starts = [row + times(k, product.left_stride) for row in rows]
                        self._add_chunk(totals, starts, product.left_stride, columns, k, length)

    def _add_chunk(
        self,
        totals: Totals,
        rows: Sequence[Pointer],
        stride: Int,
        columns: Sequence[Column],
        k: Int,
        length: int,
    ) -> None:
        """Adds the products of the chunk at step `k`. The `rows` point at that step too."""
        code, layout = rows[0].code, self.layout
        zero = code.constant(0, FLOAT32, layout.lanes)
        ways = ceil_div(_CHAINS, len(rows) * len(columns))
        sums = [[[Variable(zero) for _ in range(ways)] for _ in columns] for _ in rows]
        turn = max(layout.format.per_word, _UNROLLED_STEPS)
        for first, count in blocks(code, Range(0, length), length, turn):
            weights = [panel.centred(k + first, j, prefetches=True) for panel, j in columns]
            for step in range(count):
                elements = [(start + times(first + step, stride)).reload() for start in rows]
                for j, w in enumerate(map(next, weights)):
                    for x, row in zip(elements, sums, strict=True):
                        running = row[j][step % ways]
                        running.value = multiply_add(w, x, running.value)
        for j, (panel, vector) in enumerate(columns):
            scales = panel.scales(k, vector)
            for row, total in zip(sums, totals, strict=True):
                part = reduce(add, (running.value for running in row[j]))
                total[j].value = multiply_add(part, scales, total[j].value)


@dataclass(frozen=True)
class DecodedPanels(NarrowProduct):
    """A product that decodes one panel at a time into scratch, for all its rows to read."""

    k_block: int

    def emit(self, frame: Frame) -> None:
        depth, scratch = self.layout.depth, frame.scratch.to(FLOAT32)
        row_blocks = (self._row_blocks(whole, _ROW_BLOCK) for whole in self._matrices(frame))
        for product in chain.from_iterable(row_blocks):
            tiles = ceil_div(product.rows.size, self.tile.pixels)
            for skipped in frame.code.loop(0, depth, self.k_block):
                steps = minimum(depth - skipped, self.k_block)
                span = Range(skipped, skipped + steps)
                for ((first, parts, stored, _),) in self._side_by_side(frame, product, 1):
                    stored.decode(span, len(parts), scratch)
                    width = len(parts) * self.tile.lanes
                    panel = Panel(first, parts, scratch, steps, width, skipped=skipped)
                    panel = replace(panel, is_first=skipped <= 0, is_last=skipped + steps >= depth)
                    prefetchers = stored.prefetchers(span, tiles * steps)
                    for run in self._runs(product):
                        self._tile(product, panel, run, prefetchers)


@kernel(CPU, NarrowGather)
def narrow_gather(context: Context[NarrowGather]) -> Iterator[Offer]:
    if (layout := NarrowLayout.of(context)) is not None:
        yield Offer(
            f"gather {layout.format.name}",
            NarrowRows(layout, context.epilogue),
            20 + 3 * typical(context.result.size),
            granule=(*[1] * context.types[0].rank, 0),
            weights=layout.weights(context),
            packed=frozenset(range(1, context.arity)),
            scratch=round_up(4 * layout.padded_depth * layout.lanes, 64),
            in_place=context.epilogue_operands,
            fault=index_fault(layout.channels),
        )


@dataclass(frozen=True)
class NarrowRows(Kernel):
    """For each index, decodes the vector of channels that holds its row, and stores that lane."""

    layout: NarrowLayout
    epilogue: Epilogue

    def emit(self, frame: Frame) -> None:
        layout, last, scratch = self.layout, len(frame.region) - 1, frame.scratch.to(FLOAT32)
        for part in unwrapped(frame):
            span = part.region[last]
            for at in positions(part, range(last)):
                index = checked_index(part.input(0).at(*at[:last]).load(), layout.channels)
                inside, lane = index % layout.width, index % layout.lanes
                panel = layout.panel(frame.weights, index - inside, inside - lane)
                panel.decode(Range(0, layout.depth), 1, scratch)
                for ((first, filled),) in strips(frame.code, span.size, layout.lanes):
                    k = span.start + first
                    row = (scratch + (k * layout.lanes + lane)).load(
                        layout.lanes, filled, layout.lanes
                    )
                    self.epilogue.at(part, *at[:last], k).store(row, last, filled)
