"""Narrow weights, packed as panels that products and lookups all read.

The words, the scales and the zero points are three arrays, each [panel, step, channel]. The layout
depends on the weights alone, so a tied table is packed once, for any number of rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.types import FLOAT32, INT32, UINT8, Array, DType
from fissile.ops.narrow import NarrowGather, NarrowMatMul
from fissile.targets.cpu.dsl import Int, Pointer, Val
from fissile.targets.cpu.frame import Range
from fissile.targets.cpu.target import Context
from fissile.targets.cpu.tiling.prefetch import L1, Prefetcher, prefetch_range
from fissile.targets.cpu.tiling.weight_formats import (
    FORMATS,
    IntegerFormat,
    WeightFormat,
    exact_format,
)
from fissile.targets.offer import Weights

_CHUNKS = (32, 16)
"""The lengths that a chunk of integers may have."""
_FLOAT_CHUNK = 8
"""Chunks of floats are shorter, since a long burst of prefetches would stall."""
_PIECE = 2**18
"""About how many weights are packed at a time, which bounds the size of temporaries."""
_AHEAD = 768
"""How many bytes ahead weights are prefetched as they stream in."""
_NUMBERS_AHEAD = 12
"""The same for scales and zero points, in blocks."""


@dataclass(frozen=True)
class NarrowLayout:
    """The shape of packed narrow weights."""

    format: WeightFormat
    channels: int
    depth: int
    chunk: int
    """How many steps along the inner axis one turn of a loop takes. They share their scales."""
    lanes: int
    vectors: int
    block: int = 0
    """How many steps share a scale; 0 if there are no scales."""
    zero: int = 0
    zero_type: DType | None = None
    """The type of the packed zero points, or None if they are all `zero`."""
    scale_format: WeightFormat = FORMATS["float32"]

    @staticmethod
    def of(context: Context[NarrowMatMul | NarrowGather]) -> NarrowLayout | None:
        """The layout of a node's weights, if a kernel can take them."""
        (_, *stored), decode, machine = context.types, context.op.decode, context.machine
        if machine.is_microcontroller or not all(map(context.is_constant, range(1, context.arity))):
            return None
        channels, depth = decode.infer(*stored).shape
        shape, tile = (channels, depth), (machine.lanes, 4 if machine.registers >= 32 else 2)
        if decode.is_float:
            return NarrowLayout(FORMATS[stored[0].dtype.name], *shape, _FLOAT_CHUNK, *tile)
        form = FORMATS[f"int{decode.bits}"]
        assert isinstance(form, IntegerFormat)
        block = decode.block if decode.blocks > 1 else round_up(decode.depth, _CHUNKS[0])
        chunk = next((n for n in _CHUNKS if block % n == 0), None)
        if chunk is None:
            return None
        zero, zero_type = decode.zero + form.offset(stored[0].dtype), None
        if len(stored) > 2:
            zero, zero_type = 0, UINT8 if stored[2].dtype == stored[0].dtype else FLOAT32
        layout = NarrowLayout(form, *shape, chunk, *tile, block, zero, zero_type)
        if layout.blocks == 1:
            return layout
        scales = context.node.inputs[2].array.astype(FLOAT32, copy=False)
        return replace(layout, scale_format=exact_format(scales, machine))

    @property
    def width(self) -> int:
        """The channels in a panel."""
        return self.vectors * self.lanes

    @property
    def padded_depth(self) -> int:
        return round_up(self.depth, self.chunk)

    @property
    def words(self) -> int:
        """The words of one channel."""
        return self.padded_depth // self.format.per_word

    @property
    def blocks(self) -> int:
        return ceil_div(self.depth, self.block) if self.block else 0

    def weights(self, context: Context[NarrowMatMul | NarrowGather]) -> tuple[Weights, ...]:
        """The packed words, then the scales and the zero points where there are any."""
        form, dtype = self.format, context.types[1].dtype
        elements = self.padded_depth // context.op.decode.per_element(dtype)
        offset = form.offset(dtype) if isinstance(form, IntegerFormat) else 0

        def words(rows: Array) -> Array:
            padded = np.zeros((len(rows), elements), dtype)
            padded[:, : rows.shape[1]] = rows[:, :elements]
            return form.words(padded)

        def zeros(rows: Array) -> Array:
            return rows.astype(FLOAT32) + offset

        def packed(
            position: int, steps: int, kept: WeightFormat, rule: Callable[[Array], Array]
        ) -> Weights:
            key = ("narrow", kept, self.lanes, self.vectors, steps, offset)
            nbytes = round_up(self.channels, self.width) * steps * kept.word.itemsize
            return context.pack(position, key, nbytes, lambda x: self._panels(x, steps, kept, rule))

        found = [packed(1, self.words, form, words)]
        if self.block:
            found.append(packed(2, self.blocks, self.scale_format, self.scale_format.narrowed))
        if self.zero_type is not None:
            found.append(packed(3, self.blocks, WeightFormat(word=self.zero_type), zeros))
        return tuple(found)

    def _panels(
        self, rows: Array, steps: int, form: WeightFormat, rule: Callable[[Array], Array]
    ) -> Array:
        """Packs a row for each channel, which `rule` turns into `steps` words."""
        width, count = self.width, ceil_div(_PIECE, self.width * self.depth)
        packed = np.empty((ceil_div(len(rows), width), steps, width), form.word)
        for first in range(0, len(packed), count):
            part = rule(rows[first * width : (first + count) * width])
            if missing := -len(part) % width:
                part = np.pad(part, ((0, missing), (0, 0)))
            panels = part.reshape(-1, width, steps).swapaxes(1, 2)
            packed[first : first + count] = form.arranged(panels, self.lanes)
        return packed

    def panel(self, weights: Sequence[Pointer], first: Int, skipped: Int = 0) -> NarrowPanel:
        """The panel that starts at channel `first`, without its first `skipped` channels."""
        words, *numbers = weights
        types = zip(numbers, (self.scale_format.word, self.zero_type or FLOAT32), strict=False)
        return NarrowPanel(
            self,
            words.to(self.format.word) + (first * self.words + skipped),
            [at.to(dtype) + (first * self.blocks + skipped) for at, dtype in types],
        )


class NarrowPanel(NamedTuple):
    """One panel of narrow weights. A chunk is named by its first step, `k`."""

    layout: NarrowLayout
    words: Pointer
    numbers: Sequence[Pointer]
    """The scales and the zero points, as far as there are any."""

    def scales(self, k: Int, vector: int) -> Val:
        if not self.numbers:
            return self.words.code.constant(1, FLOAT32, self.layout.lanes)
        return next(self.layout.scale_format.load(self._numbers(0, k, vector), self.layout.lanes))

    def zeros(self, k: Int, vector: int) -> Val:
        """The zero points, as float32."""
        if self.layout.zero_type is None:
            return self.words.code.constant(self.layout.zero, FLOAT32, self.layout.lanes)
        stored = self._numbers(1, k, vector).load(self.layout.lanes)
        return stored if stored.dtype == FLOAT32 else stored.to(INT32).to(FLOAT32)

    def centred(self, k: Int, vector: int, prefetches: bool = False) -> Iterator[Val]:
        """One vector of float32 for each step of a chunk, before it is scaled."""
        form, zeros = self.layout.format, self.zeros(k, vector)
        for at in self._words(k, vector, prefetches):
            if not isinstance(form, IntegerFormat):
                yield from form.load(at, zeros.lanes)
            elif self.layout.zero_type is None or self.layout.zero_type == UINT8:
                yield from form.load_centred(at, zeros)
            else:
                yield from (w - zeros for w in form.load_centred(at, zeros.like(0)))

    def bytes(self, k: Int, vector: int, prefetches: bool = False) -> Iterator[Val]:
        """The integers of a chunk, four to a lane, in the order of `IntegerFormat.load_bytes`."""
        form = self.layout.format
        assert isinstance(form, IntegerFormat)
        for at in self._words(k, vector, prefetches):
            yield from form.load_bytes(at, self.layout.lanes)

    def decode(self, steps: Range, vectors: int, into: Pointer) -> None:
        """Writes the first vectors as float32, [step, channel], up to the end of a chunk."""
        layout = self.layout
        width = vectors * layout.lanes
        for k in into.code.loop(*steps, layout.chunk):
            for j in range(vectors):
                scales, at = (
                    self.scales(k, j),
                    into + ((k - steps.start) * width + j * layout.lanes),
                )
                for i, w in enumerate(self.centred(k, j)):
                    (at + i * width).store(w * scales)

    def prefetch_start(self) -> None:
        """Asks for the first lines, which a kernel that prefetches as it reads would skip."""
        prefetch_range(self.words, _AHEAD // self.words.dtype.itemsize, L1)
        for at in self.numbers:
            prefetch_range(at, min(self.layout.blocks, _NUMBERS_AHEAD) * self.layout.width, L1)

    def prefetchers(self, span: Range, turns: Int) -> list[Prefetcher]:
        """They bring in these steps of the next panel, over so many turns of a loop."""
        layout = self.layout
        start = next(self._words(span.start + layout.padded_depth, 0))
        return [Prefetcher(start, span.size * layout.width // layout.format.per_word, turns)]

    def _words(self, k: Int, vector: int, prefetches: bool = False) -> Iterator[Pointer]:
        """The addresses in a chunk. If it `prefetches`, the first vector asks for later rows."""
        layout, per_word = self.layout, self.layout.format.per_word
        start = self.words + (k // per_word * layout.width + vector * layout.lanes)
        prefetches &= not vector
        for which in range(len(self.numbers)) if prefetches and layout.blocks > 1 else ():
            ahead = self._numbers(which, k, 0) + _NUMBERS_AHEAD * layout.width
            prefetch_range(ahead, layout.width, L1)
        for at in (start + i * layout.width for i in range(layout.chunk // per_word)):
            if prefetches:
                prefetch_range(at + _AHEAD // at.dtype.itemsize, layout.width, L1)
            yield at

    def _numbers(self, which: int, k: Int, vector: int) -> Pointer:
        layout = self.layout
        block = k // layout.block if layout.blocks > 1 else 0
        return self.numbers[which] + (block * layout.width + vector * layout.lanes)
