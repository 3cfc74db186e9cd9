"""Reductions of narrow integers: sums that widen, and ArgMin and ArgMax of bytes in one pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fissile.ir.size import typical
from fissile.ir.types import INT32, INT64, UINT8, DType
from fissile.ops.integer.sums import RunningSum, WideningSum
from fissile.ops.reduce import Reduce, Reduction
from fissile.targets.cpu.dsl import Int, Val, Variable, known, minimum, select
from fissile.targets.cpu.frame import Frame, Kernel
from fissile.targets.cpu.kernels.reduce import ReduceKernel, reduce
from fissile.targets.cpu.machine import Machine
from fissile.targets.cpu.nests.nest import lanes_for, strips
from fissile.targets.cpu.nests.reduction import Reducer, VectorRef
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tiling.window import image_axes
from fissile.targets.offer import Offer
from fissile.targets.registry import kernel

_KEY = np.dtype(np.uint16)


@kernel(CPU, WideningSum)
def widening_sum(context: Context[WideningSum]) -> Iterator[Offer]:
    op = context.op
    for offer in reduce(Context(context.node, op.reduce, context.machine, context.fixed)):
        yield replace(offer, code=Widening(op.reduce, context.epilogue, op.dtype))


@dataclass(frozen=True)
class Widening(ReduceKernel):
    """Sums elements after converting them to the `wide` type."""

    wide: DType

    def _fold(self, reducer: Reducer, dtype: DType, count: Int) -> list[Val]:
        zero = reducer.code.constant(0, self.wide)
        return reducer.total(zero, lambda ref: ref.load().to(self.wide))


@kernel(CPU, RunningSum)
def running_sum(context: Context[RunningSum]) -> Iterator[Offer]:
    (x,), lanes = context.types, context.machine.lanes_of(INT32)
    if context.epilogue.body is None:
        cycles = 20 + 1.5 * typical(x.size) / lanes
        code, granule = RunningSumKernel(), (1, lanes, 1, 1)
        yield Offer("running sum", code, cycles, granule, image_axes(x.rank), epilogue=False)


@dataclass(frozen=True)
class RunningSumKernel(Kernel):
    """Adds a region of the input to the output. The region with the first pixel must come first."""

    def emit(self, frame: Frame) -> None:
        code, x, y = frame.code, frame.input(0), frame.output
        batch, channels, rows, columns = frame.region
        lanes, resumes = frame.machine.lanes_of(INT32), rows.start + columns.start > 0
        for n in code.loop(*batch):
            for ((first, filled),) in strips(code, channels.size, lanes):
                c = channels.start + first
                result, total = y.at(n, c, 0, 0), Variable(code.constant(0, INT32, lanes))
                for has_total in code.either(resumes):
                    if has_total:
                        total.value = result.load(lanes, filled, y.strides[1])
                for row in code.loop(*rows):
                    for column in code.loop(*columns):
                        pixel = x.at(n, c, row, column).load(lanes, filled, x.strides[1])
                        total.value += pixel.to(INT32)
                result.store(total.value, filled, y.strides[1])


@kernel(CPU, Reduce, priority=1)
def byte_position(context: Context[Reduce]) -> Iterator[Offer]:
    (x,), op = context.types, context.op
    is_byte = x.dtype.kind in "iu" and x.dtype.itemsize == 1
    if is_byte and op.kind.gives_index and context.fixed and op.count(x) <= 256:
        for offer in reduce(context):
            code = KeyedPosition(op, context.epilogue)
            yield replace(offer, code=code, cycles=0.9 * offer.cycles)


@dataclass(frozen=True)
class KeyedPosition(ReduceKernel):
    """Finds the least 16-bit key, made of an element's rank and then its position."""

    def lanes(self, machine: Machine, dtype: DType) -> int:
        return lanes_for(machine, [_KEY])

    def _fold(self, reducer: Reducer, dtype: DType, count: Int) -> list[Val]:
        rank = (128 if dtype.kind == "i" else 0) ^ (255 if self.op.kind is Reduction.ARGMAX else 0)
        order = 255 if self.op.last else 0
        worst = reducer.code.constant(2**16 - 1, _KEY, reducer.lanes)

        def key(ref: VectorRef) -> Val:
            element = ref.load().to(UINT8).to(_KEY)
            return (element << 8) ^ (reducer.positions(ref).to(_KEY) ^ (rank << 8 | order))

        if reducer.across is not None or reducer.lanes == 1:
            least = reducer.fold(worst, key, minimum)
        else:
            best = Variable(worst)
            for ref in reducer.refs():
                found = key(ref)
                if not known(ref.filled, reducer.lanes):
                    filled = reducer.code.index(ref.filled).to(INT32)
                    found = select(reducer.code.iota(reducer.lanes, INT32) < filled, found, worst)
                best.value = minimum(best.value, found)
            name = f"llvm.vector.reduce.umin.v{reducer.lanes}i16"
            least = [reducer.code.call(name, _KEY, 1, best.value)]
        return [(found.to(UINT8) ^ order).to(INT64) for found in least]
