"""Gather and Scatter. Each index is checked before it is used."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fissile.arithmetic import round_up
from fissile.ir.size import typical
from fissile.ir.types import INT32, INT64
from fissile.ops.expression import Expr, argument, call
from fissile.ops.move import Gather
from fissile.ops.scatter import Scatter
from fissile.targets.cpu.dsl import Int, Val, known, select
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Kernel, TensorView
from fissile.targets.cpu.functions.lowering import can_lower
from fissile.targets.cpu.nests.moves import (
    BoxWriter,
    can_move,
    memory_order,
    move_cycles,
    positions,
)
from fissile.targets.cpu.nests.nest import (
    Followed,
    axes_of,
    corner,
    followed,
    lanes_for,
    long_axes,
    strips,
    unwrapped,
)
from fissile.targets.cpu.nests.sweep import short_axes, sweep
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.offer import Offer
from fissile.targets.registry import kernel


def index_fault(extent: int) -> str:
    return f"an index is outside an axis of size {extent}"


def checked_index(indices: Val, extent: Int, filled: Int = 1) -> Val:
    """Normalises negative indices, as words. The kernel returns a fault if one is out of range."""
    code, lanes = indices.code, indices.lanes
    wide, size = indices.to(INT64), code.index(extent).to(INT64)
    if indices.dtype.kind == "i":
        wide = select(wide < 0, wide + size, wide)
    outside = (wide < 0) | (wide >= size)
    if not known(filled, lanes) and lanes > 1:
        counts = code.iota(lanes, INT32) < code.index(filled).to(INT32)
        outside, wide = outside & counts, select(counts, wide, 0)
    with code.when(outside.any()):
        code.leave(1)
    return wide.to(code.word)


@kernel(CPU, Gather)
def gather(context: Context[Gather]) -> Iterator[Offer]:
    if can_move(context):
        op, result = context.op, context.result
        picked = range(op.axis, op.axis + context.types[1].rank)
        innermost = long_axes(result)[-1:]
        is_scattered = any(axis in picked for axis in innermost)
        # Each piece of a row that is cut reads and checks its index again.
        run = 1 if is_scattered else 32 * context.machine.lanes
        whole = short_axes([result], run)
        yield Offer(
            "gather",
            GatherKernel(op.axis, followed(op.access(*context.types)), context.epilogue),
            move_cycles(context, context.machine.lanes if is_scattered else 1),
            granule=tuple(
                0 if axis in whole else run if axis in innermost else 1
                for axis in range(result.rank)
            ),
            in_place=context.epilogue_operands,
            fault=index_fault(context.types[0].shape[op.axis]),
        )


@dataclass(frozen=True)
class GatherKernel(Kernel):
    """Copies a box for each index, or gathers vectors if the index changes innermost."""

    axis: int
    followed: Followed
    epilogue: Epilogue

    def emit(self, frame: Frame) -> None:
        for part in unwrapped(frame, self.followed):
            x, indices, order = part.input(0), part.input(1), memory_order(part)
            last = max((i for i, axis in enumerate(order) if axis in self.followed[1]), default=-1)
            if order and last == len(order) - 1:
                for at in positions(part, order[:-1]):
                    self._elements(part, at, order[-1])
                continue
            boxes, inner = BoxWriter(part, self.epilogue, x.dtype), order[last + 1 :]
            sides = boxes.spanning({a: x.strides[self.followed[0].index(a)] for a in inner})
            for at in positions(part, order[: last + 1]):
                index = checked_index(indices.at(*self._place(1, at)).load(), x.shape[self.axis])
                boxes.copy(at, x.at(*self._place(0, at, index)), sides)

    def _place(self, operand: int, at: Sequence[Int], index: Int = 0) -> list[Int]:
        return [index if axis is None else at[axis] for axis in self.followed[operand]]

    def _elements(self, frame: Frame, at: list[Int], axis: int) -> None:
        """A line of the output along which the index changes."""
        x, indices, span = frame.input(0), frame.input(1), frame.region[axis]
        lanes = lanes_for(frame.machine, [x.dtype, INT64])
        stride = indices.strides[self.followed[1].index(axis)]
        for ((first, filled),) in strips(frame.code, span.size, lanes):
            at[axis] = span.start + first
            some = indices.at(*self._place(1, at)).load(lanes, filled, stride)
            offsets = checked_index(some, x.shape[self.axis], filled) * x.strides[self.axis]
            value = x.at(*self._place(0, at)).gather(offsets)
            self.epilogue.at(frame, *at).store(value, axis, filled)


@kernel(CPU, Scatter)
def scatter(context: Context[Scatter]) -> Iterator[Offer]:
    (x, _, updates), combine = context.types, context.op.combine
    old, new = argument(0, x.dtype), argument(1, x.dtype)
    body = new if combine is None else call(combine, old, new)
    if can_lower(body, context.machine):
        yield Offer(
            "scatter",
            ScatterKernel(body, context.epilogue),
            move_cycles(context)
            + 4 * typical(updates.shape[0])
            + typical(updates.size) / context.machine.lanes,
            granule=(0, *[1] * (x.rank - 1)),
            scratch=0 if context.result.dtype == x.dtype else round_up(x.nbytes, 64),
            fault=index_fault(x.shape[0]),
        )


@dataclass(frozen=True)
class ScatterKernel(Kernel):
    """Copies the input, and then updates the indexed rows in order.

    The rows change in the output, or in scratch if the epilogue gives them another type.
    """

    body: Expr
    """The new row, as an expression of the old row and of its update."""
    epilogue: Epilogue

    def emit(self, frame: Frame) -> None:
        for part in unwrapped(frame):
            x, indices, updates, output = part.input(0), part.input(1), part.input(2), part.output
            every = range(len(part.region))
            if output.dtype != x.dtype:
                strides: list[Int] = [1]
                for extent in reversed(x.shape[1:]):
                    strides.insert(0, strides[0] * extent)
                output = TensorView(part.scratch.to(x.dtype), x.shape, tuple(strides))
            views = [output, x]
            sweep(argument(0, x.dtype), axes_of(part, views, every), corner(part, views))
            start = [span.start for span in part.region]
            row = axes_of(part, [output, output, updates], every[1:])
            for i in frame.code.loop(indices.shape[0]):
                target = output.at(checked_index(indices.at(i).load(), x.shape[0]), *start[1:])
                sweep(self.body, row, [target, target, updates.at(i, *start[1:])])
            if self.epilogue.body is not None:
                boxes = BoxWriter(part, self.epilogue, x.dtype)
                sides = boxes.spanning(dict(enumerate(output.strides)))
                boxes.copy(start, output.at(*start), sides)
