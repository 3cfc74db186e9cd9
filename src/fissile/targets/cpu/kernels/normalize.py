"""Softmax and normalisation: a few passes over each group of elements, while it is in the cache."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from fissile.ir.size import typical
from fissile.ir.types import FLOAT32
from fissile.ops.expression import argument
from fissile.ops.formulas import log1p
from fissile.ops.normalize import Normalize
from fissile.ops.softmax import Softmax
from fissile.targets.cpu.dsl import Val, known, maximum, select
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Kernel
from fissile.targets.cpu.functions import maths
from fissile.targets.cpu.functions.lowering import lower
from fissile.targets.cpu.machine import Machine
from fissile.targets.cpu.nests.nest import axes_of, corner, long_axes, unwrapped
from fissile.targets.cpu.nests.reduction import Reducer, VectorRef, reducers
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.offer import Offer
from fissile.targets.registry import kernel


@kernel(CPU, Softmax)
def softmax(context: Context[Softmax]) -> Iterator[Offer]:
    op = context.op
    yield from _offer(context, "softmax", SoftmaxKernel(op.axes, context.epilogue, op.log), 10)


@kernel(CPU, Normalize)
def normalize(context: Context[Normalize]) -> Iterator[Offer]:
    op = context.op
    code = NormalizeKernel(op.axes, context.epilogue, op.epsilon, op.centre)
    yield from _offer(context, "normalize", code, 4)


def _offer(
    context: Context[Softmax | Normalize], name: str, code: _Normalizing, per_vector: float
) -> Iterator[Offer]:
    (x,), lanes = context.types, context.machine.lanes
    if x.dtype != FLOAT32:
        return
    innermost = long_axes(x)[-1:]
    groups = math.prod(n for axis, n in enumerate(x.shape) if axis not in code.axes)
    yield Offer(
        name,
        code,
        cycles=20
        + (per_vector + context.store_cycles) * typical(x.size) / lanes
        + 40 * typical(groups) / lanes,
        granule=tuple(
            0 if axis in code.axes else lanes if axis in innermost else 1 for axis in range(x.rank)
        ),
        in_place=context.epilogue_operands | {0},
    )


@dataclass(frozen=True)
class _Normalizing(Kernel):
    """The loop over the groups of elements that `axes` span, which a subclass normalises."""

    axes: tuple[int, ...]
    epilogue: Epilogue

    def emit(self, frame: Frame) -> None:
        for part in unwrapped(frame):
            views = [*self.epilogue.views(part), part.input(0)]
            kept = axes_of(part, views, (a for a in range(len(part.region)) if a not in self.axes))
            folded = axes_of(part, views, sorted(self.axes))
            count = math.prod(axis.size for axis in folded)
            start, lanes = corner(part, views), frame.machine.lanes
            for reducer in reducers(
                kept, folded, start, lanes, self._vectors(frame.machine), bundles=True
            ):
                self._group(reducer, frame.code.index(count).to(FLOAT32))

    def _vectors(self, machine: Machine) -> int:
        """How many vectors of groups go side by side."""
        return 2

    @abstractmethod
    def _group(self, reducer: Reducer, count: Val) -> None:
        """Emits the passes. Only the last may write memory that another operand could share."""


@dataclass(frozen=True)
class SoftmaxKernel(_Normalizing):
    """Softmax or its logarithm in three passes: the maximum, the sum of powers, the results."""

    log: bool

    def _group(self, reducer: Reducer, count: Val) -> None:
        # A NaN need not win here: it spoils the sum.
        tops = reducer.fold(count.like(-math.inf), VectorRef.load, maximum)
        if self.log:
            self._logarithms(reducer, count.like(0), lambda ref: ref.load() - tops[ref.group])
            return
        # The powers wait in the output, unless an operand of the epilogue might lie there.
        along = reducer.folded[0] if reducer.across is None else reducer.across
        keeps = len(reducer.pointers) == 2 and known(along.strides[0], 1)
        size = along.size if reducer.across is None else None
        is_short = isinstance(size, int) and size <= 2 * reducer.lanes
        keeps = keeps and reducer.pointers[0].dtype == FLOAT32 and not is_short

        def power(ref: VectorRef) -> Val:
            value = maths.exp_nonpositive(ref.load() - tops[ref.group])
            if keeps:
                ref.store(value)
            return value

        totals = reducer.total(count.like(0), power, unroll=1)
        factors = [1 / total for total in totals]
        for ref in reducer.refs():
            ref.finish(self.epilogue, (ref.load(0) if keeps else power(ref)) * factors[ref.group])

    def _logarithms(self, reducer: Reducer, zero: Val, shifted: Callable[[VectorRef], Val]) -> None:
        """Counts the powers that are 1 apart from the rest, as `log_of_powers` does."""

        def below_one(x: Val) -> Val:
            return select(x.equals(0), 0.0, maths.exp_nonpositive(x))

        ones = reducer.total(zero, lambda ref: shifted(ref).equals(0).to(FLOAT32))
        rests = reducer.total(zero, lambda ref: below_one(shifted(ref)), unroll=1)
        logs = [
            lower(log1p(argument(0, FLOAT32)), [n - 1 + rest].__getitem__, zero.code, n.lanes)
            for n, rest in zip(ones, rests, strict=True)
        ]
        for ref in reducer.refs():
            ref.finish(self.epilogue, shifted(ref) - logs[ref.group])


@dataclass(frozen=True)
class NormalizeKernel(_Normalizing):
    """Divides by the root mean square, after subtracting the mean if it is to `centre`."""

    epsilon: float
    centre: bool

    def _vectors(self, machine: Machine) -> int:
        """The more of each pixel a pass takes, the better memory keeps up."""
        return 2 if machine.is_microcontroller else 8

    def _group(self, reducer: Reducer, count: Val) -> None:
        element = self._centred(reducer, count) if self.centre else VectorRef.load
        squares = reducer.total(count.like(0), lambda ref: (x := element(ref)) * x)
        scales = [1 / maths.sqrt(total / count + self.epsilon) for total in squares]
        for refs in reducer.steps():
            values = [element(ref) * scales[ref.group] for ref in refs]
            parts = [(i * ref.lanes, ref.filled) for i, ref in enumerate(refs)]
            joined = self.epilogue.vectors(values, parts)
            for ref, (value, (_, filled)) in zip(
                refs[:: joined[0][0].lanes // reducer.lanes], joined, strict=True
            ):
                replace(ref, filled=filled).finish(self.epilogue, value)

    def _centred(self, reducer: Reducer, count: Val) -> Callable[[VectorRef], Val]:
        """Finds the means, and gives what loads an element less its group's."""
        # Measured from one of the group's own elements, a mean far from 0 costs no accuracy.
        origins = reducer.firsts()
        sums = reducer.total(count.like(0), lambda ref: ref.load() - origins[ref.group])
        means = [total / count for total in sums]
        return lambda ref: ref.load() - origins[ref.group] - means[ref.group]
