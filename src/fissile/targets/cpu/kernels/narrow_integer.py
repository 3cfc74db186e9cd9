"""Products of narrow weights whose file lets the input be rounded to 8 bits.

Rows of the input are quantised into scratch, with a scale for each group along the inner axis.
A group's products are summed exactly in integers, and the groups are summed in float32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import NamedTuple

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.size import typical
from fissile.ir.types import FLOAT32, INT8, INT16, INT32
from fissile.ops.narrow import NarrowMatMul
from fissile.targets.cpu.dsl import Int, Pointer, Val, maximum, minimum, multiply_add
from fissile.targets.cpu.dsl.control import opaque
from fissile.targets.cpu.frame import Frame, Range
from fissile.targets.cpu.integer.dot import Dot, DotInstruction, paired_bytes, paired_products
from fissile.targets.cpu.nests.nest import times
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tiling.loops import blocks, pieces, runs
from fissile.targets.cpu.tiling.matrices import LEFT, Matrices
from fissile.targets.cpu.tiling.narrow_panels import NarrowLayout, NarrowPanel
from fissile.targets.cpu.tiling.narrow_products import (
    STREAMS,
    Column,
    NarrowProduct,
    Stream,
    Totals,
    columns_of,
    few_rows,
    narrow_offer,
    rounds_input,
)
from fissile.targets.cpu.tiling.tile import RegisterTile
from fissile.targets.offer import Offer
from fissile.targets.registry import kernel

GROUP = 16
"""How many inputs share a scale. It is less than a usual block, since outliers cost their whole
group its precision."""
_MOST_ROWS = 192
"""More rows in one pass would only take scratch."""
_ROUNDER = 1.5 * 2.0**23
"""Adding this to a small float rounds it, and leaves the integer in its lowest bits."""
_ROUNDER_BITS = 0x4B400000
_LEAST_PEAK = (127 - 100) << 23
"""A group is scaled as if it held at least 2**-100, so that its gain is finite."""
_MULTIPLES = 2**14
"""How many units the larger scale of a pair of groups has."""


@kernel(CPU, NarrowMatMul)
def narrow_integer_matmul(context: Context[NarrowMatMul]) -> Iterator[Offer]:
    if (layout := NarrowLayout.of(context)) is None or not rounds_input(context):
        return
    machine, few = context.machine, few_rows(context)
    # Each row holds integer sums and float sums, so tiles are lower than those of floats.
    tile = RegisterTile(few or (4 if layout.vectors <= 2 else 3), layout.vectors, layout.lanes)
    dot, quantizing = Dot.choose(machine, INT8, INT8), 0.5 * typical(context.types[0].size)
    # Products of so few bits can be summed in 16, with no saturation, for a whole group.
    is_paired = dot.instruction is DotInstruction.MADD and machine.has("ssse3")
    is_paired &= layout.format.bits < 8

    def offer(rows: int, unpacks: bool) -> Offer:
        code = IntegerNarrow(tile, context.epilogue, layout, dot, is_paired, rows, unpacks)
        step, decoding = 0.2 * layout.vectors, 0.15 * layout.vectors
        costs = (step, decoding) if unpacks else (step + 2 * decoding / tile.pixels, 0)
        found = narrow_offer(context, code, *costs)
        return replace(
            found,
            name=f"{found.name} by int8" + " in registers" * (not few and not unpacks),
            cycles=found.cycles + quantizing,
            repeated=quantizing,
            pixels_per_pass=rows,
            scratch=round_up(code.panel_bytes + rows * code.row_bytes, 64),
        )

    if not few:
        # The quantised rows of one pass stay in L2, while the panels go by.
        rows = min(ceil_div(machine.l2 // 4, layout.depth), _MOST_ROWS)
        yield offer(round_up(rows, tile.pixels), unpacks=True)
    yield offer(tile.pixels, unpacks=False)


class _Row(NamedTuple):
    """A quantised row in scratch."""

    steps: Pointer
    """Its int8 elements, in the order of the weights' bytes."""
    scales: Pointer
    """Two words for each chunk: its groups' scales, or else their unit and their multiples."""
    sums: Pointer
    """For each chunk, minus the sum of what its elements stand for, times any shared zero point."""


@dataclass(frozen=True)
class IntegerNarrow(NarrowProduct):
    """Quantises up to `rows` rows at a time, and multiplies them by every panel."""

    dot: Dot
    """The weights take the place of its `elements`, which may be unsigned."""
    is_paired: bool
    """Whether each half of a 32-bit lane sums one of a chunk's two groups, in int16.

    Their scales are then whole multiples of one unit, so one `pmaddwd` scales and adds both.
    """
    rows: int
    unpacks: bool
    """Whether each panel is first spread out in scratch, with a byte for each weight."""

    @property
    def panel_bytes(self) -> int:
        return self.unpacks * self.layout.padded_depth * self.layout.width

    @property
    def row_bytes(self) -> int:
        depth = self.layout.padded_depth
        return round_up(depth + 12 * (depth // self.layout.chunk), 16)

    @property
    def _flip(self) -> int:
        """What is taken off each weight so that it fits the instruction's type."""
        return 128 * (self.layout.format.bits == 8 and self.dot.elements == INT8)

    def emit(self, frame: Frame) -> None:
        code = frame.code
        count = 1 if self.unpacks else STREAMS // self.tile.pixels
        for product in self._matrices(frame):
            self._prefetch_starts(frame, product, count)
            for span in pieces(code, Range(0, product.rows.size), self.rows):
                for row in code.loop(*span):
                    source = product.lines(row, 1, 0)[0][LEFT]
                    self._quantize(source, product.left_stride, self._row(frame, row - span.start))
                for streams in self._side_by_side(frame, product, count):
                    self._multiply(frame, product, span, streams)

    def _multiply(
        self, frame: Frame, product: Matrices, span: Range, streams: Sequence[Stream]
    ) -> None:
        """Multiplies the quantised rows of `span` by some panels, which share each broadcast."""
        layout, columns, prefetchers = self.layout, columns_of(streams), []
        if self.unpacks:
            ((_, parts, panel, _),), depth = streams, layout.padded_depth
            self._unpack(panel, len(parts), frame.scratch)
            turns = ceil_div(span.size, self.tile.pixels) * (depth // layout.chunk)
            prefetchers = panel.prefetchers(Range(0, depth), turns)
        for row, count in runs(frame.code, span, self.tile.pixels):
            rows = [self._row(frame, row - span.start + i) for i in range(count)]
            for k, _, totals in self._sum_chunks(product, streams, (row, count)):
                if self.unpacks:
                    weights = [self._reloaded(frame.scratch, k, j) for _, j in columns]
                else:
                    weights = [self._weights(panel, k, j, prefetches=True) for panel, j in columns]
                self._add_chunk(totals, rows, columns, k, weights)
                for prefetcher in prefetchers:
                    prefetcher.advance()

    def _row(self, frame: Frame, row: Int) -> _Row:
        depth, start = (
            self.layout.padded_depth,
            frame.scratch + (self.panel_bytes + row * self.row_bytes),
        )
        scales = (start + depth).to(FLOAT32)
        return _Row(start.to(INT8), scales, scales + 2 * (depth // self.layout.chunk))

    def _quantize(self, source: Pointer, stride: Int, into: _Row) -> None:
        """A NaN or an infinity makes a scale one too, and so spoils the row's results."""
        code, layout, chunk = source.code, self.layout, self.layout.chunk
        per_byte = 8 // layout.format.bits
        order = [
            word + byte * per_byte + field
            for word in range(0, chunk, 4 * per_byte)
            for field in range(per_byte)
            for byte in range(4)
        ]
        run = 2 * per_byte if self.is_paired else GROUP

        def chunks() -> Iterator[tuple[Int, Val]]:
            for k, length in blocks(code, Range(0, layout.depth), layout.depth, chunk):
                loaded = (source + times(k, stride)).load(chunk, length, stride)
                yield k, loaded.shuffle([i if i < length else chunk for i in range(chunk)])

        def noted(k: Int) -> Pointer:
            """Until a chunk is rounded, its place holds what one pass leaves for the next."""
            return (into.steps + k).to(FLOAT32)

        # In one loop, each chunk would wait for its own long chain of divisions and shuffles.
        for k, x in chunks():
            noted(k).store(_by_group(_larger, x.bits_as(INT32) & 0x7FFFFFFF, run).bits_as(FLOAT32))
        groups = min(chunk // run, 2)
        for k in code.loop(0, layout.depth, chunk):
            peaks = maximum(noted(k).to(INT32).load(groups), _LEAST_PEAK)
            scales = self._store_scales(peaks, into.scales + 2 * (k // chunk))
            noted(k).store(scales)
            (noted(k) + 2).store(1 / scales)
        for k, x in chunks():
            scales, gains = noted(k).load(groups), (noted(k) + 2).load(groups)
            gains = gains.shuffle([i // run % 2 for i in range(chunk)])
            steps = multiply_add(x, gains, _ROUNDER).bits_as(INT32) - _ROUNDER_BITS
            (into.steps + k).store(steps.to(INT8).shuffle(order))
            sums = _by_group(add, steps, run).to(FLOAT32) * scales
            zero = layout.zero - self._flip if layout.zero_type is None else 1
            into.sums[k // chunk] = reduce(add, map(sums.lane, range(sums.lanes))) * -zero

    def _store_scales(self, peaks: Val, into: Pointer) -> Val:
        """Chooses the scales of a chunk's groups, from the bits of their largest magnitudes."""
        if not self.is_paired:
            into.store(scales := peaks.bits_as(FLOAT32) * (1 / 127))
            return scales
        top = _larger(peaks.lane(0), peaks.lane(1)).bits_as(FLOAT32)
        into[0] = unit = top * (1 / 127 / _MULTIPLES)
        above = multiply_add(peaks.bits_as(FLOAT32), _MULTIPLES / top, _ROUNDER + 1)
        multiples = minimum(above, _ROUNDER + _MULTIPLES)
        (into + 1).to(INT16).store(multiples.bits_as(INT32).to(INT16))
        return (multiples - _ROUNDER) * unit

    def _weights(
        self, panel: NarrowPanel, k: Int, vector: int, prefetches: bool = False
    ) -> Iterator[Val]:
        """A chunk's bytes, as the type that the instruction takes."""
        stored = panel.bytes(k, vector, prefetches)
        return (self.dot.flipped(w) if self._flip else w.to(self.dot.elements) for w in stored)

    def _unpacked(self, scratch: Pointer, k: Int, vector: int) -> list[Pointer]:
        layout = self.layout
        start = scratch.to(self.dot.elements) + (k * layout.width + 4 * vector * layout.lanes)
        return [start + i * layout.width for i in range(0, layout.chunk, 4)]

    def _unpack(self, panel: NarrowPanel, vectors: int, scratch: Pointer) -> None:
        for k in scratch.code.loop(0, self.layout.padded_depth, self.layout.chunk):
            for j in range(vectors):
                for at, w in zip(
                    self._unpacked(scratch, k, j), self._weights(panel, k, j), strict=True
                ):
                    at.store(w)

    def _reloaded(self, scratch: Pointer, k: Int, vector: int) -> Iterator[Val]:
        return (at.reload(4 * self.layout.lanes) for at in self._unpacked(scratch, k, vector))

    def _add_chunk(
        self,
        totals: Totals,
        rows: Sequence[_Row],
        columns: Sequence[Column],
        k: Int,
        weights: Sequence[Iterator[Val]],
    ) -> None:
        """Adds one chunk's products to a tile's sums."""
        layout = self.layout
        size, parts = layout.chunk if self.is_paired else GROUP, list[list[Val]]()
        for start in range(0, layout.chunk, size):
            sums = self._exact_sums([row.steps + (k + start) for row in rows], weights, size)
            for i, (row, exact) in enumerate(zip(rows, sums, strict=True)):
                at = row.scales + (2 * (k // layout.chunk) + start // size)
                if self.is_paired:
                    multiples = (at + 1).to(INT32).reload().splat(layout.lanes).bits_as(INT16)
                    exact = [paired_products(pairs, multiples) for pairs in exact]
                if not start:
                    parts.append(self._offsets(row, columns, k))
                scale, pairs = at.reload(), zip(exact, parts[i], strict=True)
                parts[i] = [multiply_add(x.to(FLOAT32), scale, part) for x, part in pairs]
        for j, (panel, vector) in enumerate(columns):
            scales = panel.scales(k, vector)
            for part, total in zip(parts, totals, strict=True):
                total[j].value = multiply_add(part[j], scales, total[j].value)

    def _offsets(self, row: _Row, columns: Sequence[Column], k: Int) -> list[Val]:
        """What the weights' zero points add to a chunk's products, for each vector."""
        amount = (row.sums + k // self.layout.chunk).reload()
        if self.layout.zero_type is None:
            return [amount.splat(self.layout.lanes)] * len(columns)
        return [(panel.zeros(k, j) - self._flip) * amount for panel, j in columns]

    def _exact_sums(
        self, rows: Sequence[Pointer], weights: Sequence[Iterator[Val]], size: int
    ) -> list[list[Val]]:
        """The sums of `size` steps, by row and vector: int32, or pairs of int16."""
        dot, zero = self.dot, rows[0].code.constant(0, INT32, self.dot.lanes)
        sums = [[zero.bits_as(INT16) if self.is_paired else zero] * len(weights) for _ in rows]
        for step in range(0, size, 4):
            words = ((row + step).to(INT32).reload() for row in rows)
            broadcasts = [word.splat(dot.lanes).bits_as(INT8) for word in words]
            for j, w in enumerate(map(next, weights)):
                for x, running in zip(broadcasts, sums, strict=True):
                    if self.is_paired:
                        # As a tree, which LLVM would prefer, the sums need too many registers.
                        running[j] = opaque(running[j] + paired_bytes(w, x))
                    else:
                        running[j] = dot.add(running[j], dot.ready(w), dot.ready(x))
        return sums


def _larger(a: Val, b: Val) -> Val:
    return a.intrinsic("smax", b)


def _by_group(combine: Callable[[Val, Val], Val], x: Val, run: int) -> Val:
    """Folds a chunk to a lane for each group. The groups take turns, `run` elements at a time."""
    while x.lanes > 2 * run:
        x = combine(x.shuffle(range(x.lanes // 2)), x.shuffle(range(x.lanes // 2, x.lanes)))
    for distance in (run >> n for n in range(1, run.bit_length())):
        x = combine(x, x.shuffle([i ^ distance for i in range(x.lanes)]))
    return x.shuffle(range(0, x.lanes, run))
