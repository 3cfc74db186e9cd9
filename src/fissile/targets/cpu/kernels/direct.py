"""Direct float convolution: pointwise, grouped, strided, dilated and transposed, with no im2col.

Constant weights are packed into panels once. Weights that the model computes are packed into
scratch as the kernel runs, one panel at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from fissile.arithmetic import ceil_div, round_up
from fissile.ir.size import typical
from fissile.ir.types import FLOAT32, Array
from fissile.ops.conv import Convolution
from fissile.targets.cpu.dsl import Code, Int, Pointer, known, select
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Kernel, TensorView
from fissile.targets.cpu.machine import Machine
from fissile.targets.cpu.nests.shuffles import joined
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tiling.accumulators import Accumulators, Element
from fissile.targets.cpu.tiling.conv_nest import SHORT_ROW, ConvNest, FilterBlock, PixelRun
from fissile.targets.cpu.tiling.layer import ConvLayer
from fissile.targets.cpu.tiling.loops import vectors_of
from fissile.targets.cpu.tiling.prefetch import L1, Prefetcher, prefetch_range
from fissile.targets.cpu.tiling.tile import InnerAxis, choose_tile, pack_panels
from fissile.targets.cpu.tiling.window import Phase, WindowAxis, as_planes
from fissile.targets.offer import Offer
from fissile.targets.registry import kernel

_COLOURS = 4
"""The most channels in a pixel of a picture."""
_FEW_WEIGHTS = 4096
"""Fewer weights than this are not worth prefetching."""
_DILATED_TAPS = 3
"""A wider dilated window is a loop: its taps share few inputs, and their pointers would spill."""
_MOST_ZEROS = 512
"""The floats of padding that a kernel may keep on its stack."""


@kernel(CPU, Convolution)
def direct(context: Context[Convolution]) -> Iterator[Offer]:
    (x, w), machine = context.types, context.machine
    if x.dtype != FLOAT32 or w.size == 0:
        return
    layer, is_constant = ConvLayer.of_convolution(context), context.is_constant(1)
    if layer.columns.dilation > 1:
        layer = replace(layer, columns=replace(layer.columns, most_unrolled=_DILATED_TAPS))
    rows, columns, filters, width = layer.rows, layer.columns, layer.filters, layer.phase_width
    is_shared = columns.stride == columns.dilation == 1 and not columns.is_looped
    adjacent = layer.depth if context.is_dense(0, 1) else 1
    inner = InnerAxis(prod(w.shape[1:]), adjacent, columns.size if is_shared else 1)
    longest = 6 if columns.is_looped else 16
    stored = context.weight_type if is_constant else FLOAT32
    # Widening weights takes a register. Inside a loop of planes, LLVM frees it by spilling sums.
    needs_spare = stored != FLOAT32 and layer.planes.size > 1
    room = replace(machine, registers=machine.registers - 1) if needs_spare else machine
    if layer.kind == "pointwise" and columns.stride == 1 and context.fixed and width < SHORT_ROW:
        width *= layer.height
    tile = choose_tile(room, filters, width if context.fixed else None, longest, inner)
    tile = replace(tile.summing(inner.steps), stored=stored)
    nest = layer.nest(tile, inner.steps // tile.k_lanes, tile.k_lanes)
    # Panels go outermost once they no longer stay in the cache from one row to the next.
    is_large = nest.weight_count * tile.stored.itemsize > machine.l2 // 4
    outermost = is_large or layer.groups > 1 or not is_constant
    # A single pixel reads its panels in sequence, which the processor prefetches better by itself.
    prefetches = is_constant and tile.pixels > 1
    nest = replace(nest, panels_outermost=outermost, prefetches_panels=prefetches)

    products = tile.sum_cycles(machine, filters, width, inner) * layer.phase_width / width
    products *= rows.fraction_inside(typical(x.shape[-2]) if x.rank > 3 else 1)
    products *= prod(map(WindowAxis.fraction_inside, layer.planes.axes, map(typical, x.shape[2:])))
    if width <= tile.pixels and not (columns.transposed and columns.stride > 1):
        products *= columns.fraction_inside(typical(x.shape[-1]))
    stores = layer.width * ceil_div(filters, tile.lanes) * context.store_cycles
    cycles = layer.row_count * (products + stores)
    code = Direct(nest, context.epilogue)
    offer = Offer(f"{layer.kind} {tile}", code, cycles, (), in_place=context.epilogue_operands)
    if is_constant:
        form = ("direct", columns.is_looped, layer.groups, tile.vectors, tile.lanes, tile.k_lanes)
        weights = context.pack_floats(1, form, nest.weight_count, code.pack)
        offer = replace(offer, weights=(weights,), packed=frozenset({1}))
    else:
        cycles += 2 * tile.k_lanes * nest.weight_count / tile.lanes
        offer = replace(offer, cycles=cycles, scratch=round_up(4 * inner.steps * tile.channels, 64))
    yield layer.node_offer(offer, tile.channels)


@dataclass(frozen=True)
class Direct(Kernel):
    """Each tile sums over the whole window, in the order (plane, row, input channel, column).

    Where the columns are a loop, they come before the channels.
    """

    nest: ConvNest
    epilogue: Epilogue

    def pack(self, weights: Array) -> Array:
        """The panels of constant weights."""
        nest, window = self.nest, (self.nest.window_height, self.nest.columns.size)
        split = weights.reshape(nest.groups, nest.filters, -1, nest.step_size, *window)
        in_order = split.transpose(0, 4, *((5, 2) if nest.columns.is_looped else (2, 5)), 3, 1)
        return pack_panels(in_order.reshape(nest.groups, -1, nest.filters), nest.tile)

    def _pack_now(self, frame: Frame, first: Int, count: int) -> Pointer:
        """Packs the panel of `count` computed filters into scratch."""
        code, weights, panel = frame.code, frame.input(1), frame.scratch.to(FLOAT32)
        nest, size, written = self.nest, self.nest.tile.vector_channels, code.counter(0)
        side_by_side = [i * size + lane for lane in range(size) for i in range(nest.step_size)]
        window = ((z, y) for z in code.loop(nest.planes.size) for y in code.loop(nest.rows.size))
        for z, y in window:
            row = (*nest.planes.indices(z), y)
            for c, x in self._row_of_window(code):
                for f, filled in vectors_of(count, size):
                    starts = (weights.at(first + f, c + i, *row, x) for i in range(nest.step_size))
                    parts = [start.load(size, filled, weights.strides[0]) for start in starts]
                    (panel + written.value).store(joined(parts).shuffle(side_by_side))
                    written.value += nest.tile.lanes
        return panel

    def _row_of_window(self, code: Code) -> Iterator[tuple[Int, Int]]:
        """Loops over the channels and the columns, in the order of a panel."""
        channels = partial(code.loop, 0, self.nest.depth, self.nest.step_size)
        columns = partial(code.loop, self.nest.columns.size)
        if self.nest.columns.is_looped:
            return ((c, x) for x in columns() for c in channels())
        return ((c, x) for c in channels() for x in columns())

    def _has_line_of_zeros(self, frame: Frame) -> bool:
        """Whether padding has a zero for each channel, so that all columns share one index."""
        is_small = self.nest.depth <= _MOST_ZEROS and not frame.machine.is_microcontroller
        return is_small and self.nest.columns.is_looped and frame.input(0).is_dense(1)

    def emit(self, frame: Frame) -> None:
        for images in as_planes(frame, self.epilogue.arity):
            for nest, part in self.nest.joined_rows(images):
                replace(self, nest=nest)._convolve(part)

    def _convolve(self, frame: Frame) -> None:
        nest = self.nest
        line = nest.depth if self._has_line_of_zeros(frame) else nest.step_size
        zeros = frame.code.filled(0, FLOAT32, line)
        pack = None if frame.weights else self._pack_now
        for phase in nest.columns.each_phase(frame):
            count = nest.count_runs(frame.region, phase)
            runs = partial(self._runs, frame, phase, self._prefetch_next_layers(frame, count))
            for group in nest.each_group(frame):
                for block, (run, prefetchers) in nest.tiles(frame, group, runs, count, pack):
                    self._tile(frame, group, block, run, zeros, [*block.prefetchers, *prefetchers])

    def _runs(
        self, frame: Frame, phase: Phase, prefetchers: list[Prefetcher]
    ) -> Iterator[tuple[PixelRun, list[Prefetcher]]]:
        """Loops over the runs, and yields each with what to prefetch while it is computed."""
        for run in self.nest.runs(frame.code, frame.region, phase):
            yield run, prefetchers + self._prefetch_next_run(frame, run)

    def _steps_of_run(self, frame: Frame) -> Int:
        """How often the inner loop turns for one run, before the next begins."""
        nest = self.nest
        panels = 1 if nest.panels_outermost else ceil_div(frame.region[1].size, nest.tile.channels)
        return panels * nest.steps

    def _prefetch_next_layers(self, frame: Frame, runs: Int) -> list[Prefetcher]:
        """While this layer's panels stay in the cache, fetches the weights that lie after them.

        Those are likely to be about as many, and to be shared among the threads in the same way.
        """
        nest, stored = self.nest, self.nest.tile.stored
        size = min(2 * nest.weight_count, frame.machine.l2 // 5 // stored.itemsize)
        if nest.panels_outermost or not nest.prefetches_panels or size < _FEW_WEIGHTS:
            return []
        own = frame.weights[0].to(stored) + frame.region[1].start * (nest.steps * nest.step_size)
        return [Prefetcher(own + nest.weight_count, size, runs * self._steps_of_run(frame))]

    def _prefetch_next_run(self, frame: Frame, run: PixelRun) -> list[Prefetcher]:
        """Fetches the next run's part of each tensor that is too large to be in the cache."""
        nest, rows, columns = self.nest, self.nest.rows, self.nest.columns
        if columns.transposed or nest.groups > 1 or (nest.panels_outermost and frame.weights):
            return []
        x, steps = run.x + run.length, self._steps_of_run(frame)
        places = [(view, run.n, run.y, 1) for view in self.epilogue.views(frame)]
        if rows.stride == 1 and columns.stride <= columns.span:
            newest = nest.planes.inner.origin(frame, run.n) + (nest.planes.inner.span - 1)
            lowest = run.y + rows.span - 1 - rows.before
            places.append((frame.input(0), newest, lowest, columns.stride))
        return [
            Prefetcher(view.at(n, 0, y, x * step), run.length * step * view.strides[3], steps)
            for view, n, y, step in places
            if _outgrows_cache(view, frame.machine)
        ]

    def _prefetch_next_row(self, source: TensorView, line: Pointer, run: PixelRun) -> None:
        """Fetches what the run below will read of a picture, in planes or with its few colours.

        A tile loads dozens of elements from each cache line, so one miss stalls all its loads.
        """
        (_, _, row_pitch, pitch), rows = source.strides, self.nest.rows
        if line.code.machine.is_microcontroller or source.ring_axis is not None or rows.transposed:
            return
        if isinstance(pitch, int) and 0 < pitch <= _COLOURS and not known(source.shape[2], 1):
            width = run.length * min(run.phase.stride, self.nest.columns.size) * pitch
            prefetch_range(line + rows.stride * row_pitch, width, L1)

    def _tile(
        self,
        frame: Frame,
        group: Int,
        block: FilterBlock,
        run: PixelRun,
        zeros: Pointer,
        prefetchers: Sequence[Prefetcher],
    ) -> None:
        code, source, nest, (n, y, x, length, phase) = frame.code, frame.input(0), self.nest, run
        lanes, k_lanes, window = nest.tile.lanes, nest.tile.k_lanes, nest.columns
        (_, stride, _, pitch), is_dense = source.strides, source.is_dense(1)
        parts, steps = vectors_of(block.channels, lanes), nest.depth // k_lanes
        epilogue, biases, stays = self.epilogue, [], not self._has_line_of_zeros(frame)
        per_step, per_tap = (1, steps) if window.is_looped else (window.size, 1)
        if k_lanes == 1:
            epilogue, bias = epilogue.without_bias(frame, axis=1)
            if bias is not None:
                first, by = bias.at(0, block.first, 0, 0), bias.strides[1]
                biases = [(first + c * by).load(lanes, count, by) for c, count in parts]
        sums = Accumulators.of(code, nest.tile, length, block.channels, biases)
        cursor = epilogue.at(frame, n, block.first, y, run.column)
        for row_tap, row in nest.window_rows(frame, n, y):
            line = row.at(group * nest.depth, x * phase.stride)
            if is_dense or window.is_looped:
                for plane in code.loop(1 if is_dense else nest.depth):
                    self._prefetch_next_row(source, line + plane * stride, run)
            panel = block.panel + row_tap * (steps * window.size * sums.width)
            for taps, columns in window.columns(code, phase, x, length, source.shape[3]):
                starts = [(line + j.offset * pitch).unless(j.outside, zeros) for j in columns]
                # Padding stays on its zeros, while the other columns step through their channels.
                strides = [select(stays and j.outside, 0, stride) for j in columns]
                for step in sums.loop(steps, prefetchers, len(taps)):
                    if not (is_dense or window.is_looped):
                        self._prefetch_next_row(source, line + step * k_lanes * stride, run)
                    elements = [
                        Element(start + step * k_lanes * by, j.uses, 1 if is_dense else by)
                        for start, by, j in zip(starts, strides, columns, strict=True)
                    ]
                    rows = (panel + (step * per_step + tap * per_tap) * sums.width for tap in taps)
                    sums.step(elements, [sums.row(start) for start in rows])
        for i in range(length):
            for total, (c, count) in epilogue.vectors(sums.results(i), parts):
                cursor.store(total, 1, count, {1: c, 3: i * phase.period})


def _outgrows_cache(view: TensorView, machine: Machine) -> bool:
    """Whether an image is whole, has its pixels one after another, and is larger than L2."""
    match view.shape, view.strides:
        case (_, int(channels), int(rows), _), (_, 1, int(row_pitch), int(pitch)):
            is_large = 0 < machine.l2 < rows * row_pitch * view.dtype.itemsize
            return is_large and view.ring_axis is None and 0 < pitch <= 2 * channels
    return False
