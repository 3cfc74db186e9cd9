"""Winograd's F(4, 3) along the rows only, for small maps with many weights.

There the time goes to reading weights, and transformed ones are larger. So these are stored as they
are, and transformed in registers. One tile holds a whole patch of the map, for one vector of output
channels and one of the six positions, so that each transformed weight serves all of it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.size import typical
from fissile.ir.types import BOOL, FLOAT32, Array, DType
from fissile.ops.conv import Conv
from fissile.targets.cpu.dsl import Bool, Int, Pointer, Val, Variable, minimum, multiply_add
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Kernel, Range
from fissile.targets.cpu.kernels.winograd import is_plain_3x3
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tiling import toom_cook
from fissile.targets.cpu.tiling.accumulators import Accumulators, Element, Float32
from fissile.targets.cpu.tiling.loops import blocks, pieces
from fissile.targets.cpu.tiling.outliers import OutlierTest, PaddedInput, convolve_directly
from fissile.targets.cpu.tiling.prefetch import Prefetcher
from fissile.targets.cpu.tiling.tile import RegisterTile, pack_panels
from fissile.targets.cpu.tiling.tile_axis import TAPS, TileAxis
from fissile.targets.cpu.tiling.weight_formats import BF16, load_weights
from fissile.targets.cpu.tiling.window import WindowAxis, image_axes, window_axes
from fissile.targets.offer import Offer
from fissile.targets.registry import kernel
from fissile.targets.summation import is_long_sum

SIZE, POSITIONS = 4, 6
_SPARE_REGISTERS = 8
"""The registers for three weights, an input, and the factors and steps of a transform."""
_MIXES = toom_cook.WEIGHTS[SIZE]
_SCALES = [float(mix[mix != 0][0]) for mix in _MIXES]
"""Each position's first factor. The inputs take it, which saves the weights a multiply."""


@kernel(CPU, Conv, priority=-1)
def winograd_rows(context: Context[Conv]) -> Iterator[Offer]:
    w, op, machine = context.types[1], context.op, context.machine
    if not is_plain_3x3(context) or is_long_sum(TAPS * w.shape[1]):
        return
    filters, depth = w.shape[:2]
    count, _, height, width = map(typical, context.result.shape)
    across, room = ceil_div(width, SIZE), machine.registers - _SPARE_REGISTERS
    if not (context.fixed and 0 < machine.l2 < w.nbytes and 0 < height * across <= room):
        return
    lanes, windows = machine.lanes, window_axes(op, w.shape[2:])
    k_block = max(machine.l1 // 2 // (TAPS**2 * machine.vector_bytes) // lanes, 1) * lanes
    stored, epilogue = context.weight_type, context.epilogue
    code = WinogradRows(depth, filters, windows, lanes, height, across, k_block, stored, epilogue)

    def pack(weights: Array) -> Array:
        return pack_panels(weights.reshape(filters, -1).T, RegisterTile(1, 1, lanes))

    products = (TAPS * height - sum(op.pads[0])) * across
    transforming = ceil_div(depth, lanes) * (height + 2) * across * POSITIONS * 4.5
    each = depth * 0.55 * (POSITIONS * products + 4 * 2 * TAPS)
    each += height * across * (POSITIONS * 2 + SIZE * context.store_cycles)
    floats = TAPS**2 * depth * round_up(filters, lanes)
    yield Offer(
        f"winograd rows {height}x{across * SIZE}" + " bf16" * (code.stored == BF16),
        code,
        cycles=count * (transforming + ceil_div(filters, lanes) * each),
        granule=(1, lanes, height, across * SIZE),
        axes=image_axes(4),
        weights=(context.pack_floats(1, ("winograd rows", lanes), floats, pack),),
        packed=frozenset({1}),
        scratch=round_up(4 * (code.transformed_size + POSITIONS * height * across * lanes), 64),
        in_place=context.epilogue_operands,
        repeated=count * transforming,
        pixels_per_pass=height * across * SIZE,
    )


@dataclass(frozen=True)
class _MapPatch:
    """The corner of the output pixels that one register tile holds."""

    n: Int
    y: Int
    x: Int
    outside: Sequence[Bool]
    """For each row of its input, whether that is padding."""


@dataclass(frozen=True)
class WinogradRows(Kernel):
    """Computes patches of `height` rows by `across` segments, each of four pixels.

    Scratch holds a patch's transformed inputs by (row, segment, position), then its sums by
    position.
    """

    depth: int
    filters: int
    windows: tuple[WindowAxis, WindowAxis]
    lanes: int
    height: int
    across: int
    k_block: int
    """So many input channels' weights stay in L1 for all the positions."""
    stored: DType
    epilogue: Epilogue

    @property
    def _pitch(self) -> int:
        """One vector more than a segment holds, so that segments fall in different cache sets."""
        return POSITIONS * round_up(self.depth, self.lanes) + self.lanes

    @property
    def transformed_size(self) -> int:
        return (self.height + TAPS - 1) * self.across * self._pitch

    def _transformed(self, frame: Frame, row: Int, segment: Int, position: int) -> Pointer:
        offset = (row * self.across + segment) * self._pitch
        return frame.scratch.to(FLOAT32) + offset + position * round_up(self.depth, self.lanes)

    def _sum(self, frame: Frame, row: Int, segment: Int, position: int) -> Pointer:
        vector = (position * self.height + row) * self.across + segment
        return frame.scratch.to(FLOAT32) + (self.transformed_size + vector * self.lanes)

    def emit(self, frame: Frame) -> None:
        code, (batch, channels, rows, columns) = frame.code, frame.region
        source = PaddedInput(frame, WindowAxis(), self.windows, self.depth, self.lanes)
        for n in code.loop(*batch):
            for y in code.loop(*rows, self.height):
                inputs = [y - self.windows[0].before + i for i in range(self.height + TAPS - 1)]
                outside = [source.lacks_row(row) for row in inputs]
                for x in code.loop(*columns, self.across * SIZE):
                    patch = _MapPatch(n, y, x, outside)
                    has_outlier = self._transform(source, patch)
                    with code.when(has_outlier, rarely=True):
                        self._convolve_directly(source, patch)
                    with code.when(~has_outlier):
                        for first, count in blocks(code, channels, self.filters, self.lanes):
                            self._multiply(frame, patch, first)
                            self._store(frame, patch, first, count)

    def _transform(self, source: PaddedInput, patch: _MapPatch) -> Val:
        """Transforms the inputs of a patch, and tells whether they hold an outlier."""
        frame, code = source.frame, source.frame.code
        has_outlier = Variable(code.constant(0, BOOL))
        for i in code.loop(len(patch.outside)):
            row = patch.y - self.windows[0].before + i
            for segment in code.loop(self.across):
                left, test = patch.x + segment * SIZE - self.windows[1].before, OutlierTest(source)
                for c, count in blocks(code, Range(0, self.depth), self.depth, self.lanes):
                    elements = []
                    for column in (left + j for j in range(POSITIONS)):
                        outside = source.lacks_row(row) | source.lacks_column(column)
                        start = source.view.at(patch.n, c, row, column)
                        elements.append(source.load(start, count, outside))
                    for position, value in enumerate(toom_cook.transform_input(elements)):
                        to = self._transformed(frame, i, segment, position) + c
                        to.store(value * _SCALES[position])
                        test.add(value)
                with code.when((row >= 0) & (row < source.bottom)):
                    across = TileAxis(self.windows[1], SIZE)
                    samples = across.samples(patch.x + segment * SIZE, source.right)
                    has_outlier.value |= test.fails(patch.n, [row], samples)
        return has_outlier.value

    def _taps(self, frame: Frame, first: Int, channel: Int, row: Int) -> Pointer:
        """One row of the window, for one input channel and the filters from `first`."""
        panel = frame.weights[0].to(self.stored) + first * (TAPS**2 * self.depth)
        return panel + (channel * (TAPS**2 * self.lanes) + row * TAPS * self.lanes)

    def _convolve_directly(self, source: PaddedInput, patch: _MapPatch) -> None:
        def weights(first: Int, channel: Int, row: Int) -> list[Val]:
            taps = self._taps(source.frame, first, channel, row)
            return [load_weights(taps + j * self.lanes, self.lanes) for j in range(TAPS)]

        # A patch that is one row high still has three taps.
        axes = TileAxis(self.windows[0], max(self.height, 2)), TileAxis(self.windows[1], SIZE)
        tile = RegisterTile(SIZE, 1, self.lanes)
        for segment in source.frame.code.loop(self.across):
            corner = (patch.n, patch.y, patch.x + segment * SIZE)
            convolve_directly(source, tile, corner, axes, weights, self.epilogue)

    def _multiply(self, frame: Frame, patch: _MapPatch, first: Int) -> None:
        code, lanes, step = frame.code, self.lanes, TAPS**2 * self.lanes
        prefetcher = Prefetcher(self._taps(frame, first, 2 * self.k_block, 0), step, POSITIONS)
        places = list(product(range(self.height), range(self.across)))
        zeros = code.constant(0, FLOAT32, lanes)
        for vector in code.loop(POSITIONS * len(places)):
            self._sum(frame, 0, vector, 0).store(zeros)
        inputs = {
            (i, j): [(places.index((i - t, j)), t) for t in range(TAPS) if (i - t, j) in places]
            for i, j in product(range(len(patch.outside)), range(self.across))
            if patch.outside[i] is not True
        }
        for k_block in pieces(code, Range(0, self.depth), self.k_block):
            for position in range(POSITIONS):
                sums = Accumulators(Float32(lanes), [zeros], len(places))
                for pixel, at in enumerate(places):
                    sums.resume(pixel, [self._sum(frame, *at, position).load(lanes)])
                for c in code.loop(*k_block):
                    taps = (self._taps(frame, first, c, row) for row in range(TAPS))
                    weights = [[self._weight(row, position)] for row in taps]
                    elements = [
                        Element(self._transformed(frame, *at, position) + c, uses)
                        for at, uses in inputs.items()
                    ]
                    sums.step(elements, weights)
                    prefetcher.advance()
                for pixel, at in enumerate(places):
                    self._sum(frame, *at, position).store(sums.results(pixel)[0])

    def _weight(self, taps: Pointer, position: int) -> Val:
        """The transformed weight at a position, from the three taps of one row of the window."""
        factors = _MIXES[position] / _SCALES[position]
        lanes = self.lanes
        terms = [(load_weights(taps + j * lanes, lanes), f) for j, f in enumerate(factors) if f]
        total = terms[0][0]
        for tap, factor in terms[1:]:
            total = multiply_add(tap, factor, total)
        return total

    def _store(self, frame: Frame, patch: _MapPatch, first: Int, count: int) -> None:
        code, (*_, rows, columns) = frame.code, frame.region
        for i in code.loop(minimum(rows.stop - patch.y, self.height)):
            for segment in code.loop(self.across):
                x = patch.x + segment * SIZE
                sums = [self._sum(frame, i, segment, p).load(self.lanes) for p in range(POSITIONS)]
                cursor = self.epilogue.at(frame, patch.n, first, patch.y + i, x)
                for j, value in enumerate(toom_cook.transform_output(sums)):
                    with code.when(x + j < columns.stop):
                        cursor.store(value, 1, count, {3: j})
