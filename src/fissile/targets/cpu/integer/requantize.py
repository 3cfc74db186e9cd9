"""The epilogue of an integer product, with its constants packed beside the weights.

Where it begins with a requantisation, that is done to four vectors at once, which leave as one of
bytes. The rest of the epilogue, such as a residual add or a table, starts from those bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fissile.ir.op import Op
from fissile.ir.types import FLOAT32, FLOAT64, INT32, INT64, Array
from fissile.ops.expression import Expr, Fn, argument
from fissile.targets.cpu.dsl import Code, Int, Val, known
from fissile.targets.cpu.epilogue import Cursor
from fissile.targets.cpu.frame import Frame
from fissile.targets.cpu.functions.lowering import expression_cycles
from fissile.targets.cpu.integer.saturation import Saturation, swizzle
from fissile.targets.cpu.integer.scaling import (
    SCALING_CYCLES,
    Scaling,
    choose_scaling,
    rounding_for,
    scaled_sums,
)
from fissile.targets.cpu.integer.tabulate import replaced
from fissile.targets.cpu.nests.shuffles import joined, part_of
from fissile.targets.cpu.target import Context
from fissile.targets.cpu.tiling.loops import vectors_of

BATCH = 4
"""How many vectors of int32 sums narrow to one vector of bytes."""
_SUMS = argument(0, INT32)


class SumVector(NamedTuple):
    """One vector of a tile's sums, with its channels' scaling numbers and its place in the tile."""

    sums: Val
    numbers: Sequence[Val]
    pixel: int
    """Columns from the tile's corner."""
    channel: int
    filled: int


def sum_vectors(
    sums: Sequence[Sequence[Val]], numbers: Sequence[Sequence[Val]], channels: int, period: int = 1
) -> list[SumVector]:
    """A tile's vectors, from `sums` by pixel and `numbers` by field. Pixels lie `period` apart."""
    parts = vectors_of(channels, sums[0][0].lanes)
    return [
        SumVector(total, [field[j] for field in numbers], i * period, *parts[j])
        for i, pixel in enumerate(sums)
        for j, total in enumerate(pixel)
    ]


@dataclass(frozen=True)
class IntegerEpilogue:
    """An epilogue, split into a requantisation (`scaling`, `saturation`) and the `rest`."""

    arity: int
    rest: Expr | None
    """What is left of the epilogue. Its argument 0 is the bytes, if there is a `saturation`."""
    scaling: Scaling | None = None
    saturation: Saturation | None = None
    fields: int = 0
    """How many int32 numbers the scaling needs for each channel."""

    @property
    def cycles(self) -> float:
        """The cycles to finish one vector of sums."""
        rest = 0 if self.rest is None else expression_cycles(self.rest)
        if self.scaling is None or self.saturation is None:
            return 1 + rest
        return 0.8 + SCALING_CYCLES[self.scaling] + 1.3 * self.saturation.keeps_sign + rest

    def rounding(self, code: Code) -> AbstractContextManager[None]:
        """The floating-point rounding mode within which a kernel's loops must run."""
        return rounding_for(self.scaling, code)

    def cursor(self, frame: Frame, at: Sequence[Int]) -> Cursor:
        """Stores through the `rest`. The output stands in for absorbed operands, never read."""
        views = [frame.output, *(view or frame.output for view in frame.views[self.arity :])]
        return Cursor(self.rest, views, [view.at(*at) for view in views])

    def store(
        self, frame: Frame, at: Sequence[Int], vectors: Sequence[SumVector], swizzled: bool = False
    ) -> None:
        """Finishes and stores a tile. If it is `swizzled`, each pixel has `BATCH` vectors."""
        cursor = self.cursor(frame, at)
        for first in range(0, len(vectors), BATCH):
            for value, vector, count in self._results(
                frame, vectors[first : first + BATCH], swizzled
            ):
                cursor.store(value, 1, count, {1: vector.channel, 3: vector.pixel})

    def _results(
        self, frame: Frame, batch: Sequence[SumVector], swizzled: bool
    ) -> list[tuple[Val, SumVector, int]]:
        """The vectors to store, each with the sums where it starts and its count of elements."""
        lanes = batch[0].sums.lanes
        if self.saturation is not None:
            steps = [self.steps(vector.sums, vector.numbers) for vector in batch]
            packed = self.saturation.narrow((steps * BATCH)[:BATCH], swizzled)
            return [
                (part_of(packed, first * lanes, size * lanes), batch[first], count)
                for first, size, count in self._contiguous(frame, batch)
            ]
        sums = [vector.sums for vector in batch]
        if swizzled:
            whole, picks = joined(sums), swizzle(lanes)
            sums = [whole.shuffle(picks[i : i + lanes]) for i in range(0, BATCH * lanes, lanes)]
        return [(total, vector, vector.filled) for total, vector in zip(sums, batch, strict=True)]

    def _contiguous(
        self, frame: Frame, batch: Sequence[SumVector]
    ) -> Iterator[tuple[int, int, int]]:
        """Groups vectors that are neighbours in the output: the first, how many, their elements."""
        lanes, stride = batch[0].sums.lanes, frame.output.strides[3]

        def follows(before: SumVector, after: SumVector) -> bool:
            gap, pixels = before.channel + lanes - after.channel, after.pixel - before.pixel
            is_flat = self.rest is None and frame.output.is_dense(1) and known(stride, gap)
            return before.filled == lanes and (pixels == 0 or (pixels == 1 and is_flat))

        first = 0
        while first < len(batch):
            for size in (4, 2, 1):
                some = batch[first : first + size]
                if first % size == 0 and len(some) == size and all(map(follows, some, some[1:])):
                    yield first, size, sum(vector.filled for vector in some)
                    first += size
                    break

    def steps(self, sums: Val, numbers: Sequence[Val]) -> Val:
        assert self.scaling is not None
        assert self.saturation is not None
        return scaled_sums(self.scaling, sums, numbers, self.saturation.keeps_sign)


@dataclass(frozen=True)
class PackedEpilogue:
    """A node's `IntegerEpilogue`, and the numbers for each channel that are packed for it."""

    epilogue: IntegerEpilogue
    bias: Array
    """For each channel, what its sums start from."""
    numbers: Array
    """int32 [field, channel]"""
    absorbed: frozenset[int] = frozenset()
    """The node's inputs that these numbers replace."""

    @property
    def key(self) -> Hashable:
        return self.bias.tobytes(), self.numbers.tobytes()


def pack_epilogue(context: Context[Op], axis: int, weights: Callable[[], Array]) -> PackedEpilogue:
    """Splits the epilogue of sums whose channels lie along `axis`.

    `weights` gives a row for each channel, less the zero point.
    """
    body, channels = context.epilogue.body, context.result.shape[axis]
    if body is not None:
        for store in reversed(list(body.walk())):
            if (found := _requantising(context, axis, weights, body, store)) is not None:
                return found
    bias, numbers = np.zeros(channels, INT32), np.zeros((0, channels), INT32)
    return PackedEpilogue(IntegerEpilogue(context.arity, body), bias, numbers)


def _requantising(
    context: Context[Op], axis: int, weights: Callable[[], Array], body: Expr, store: Expr
) -> PackedEpilogue | None:
    """Matches a `store` that makes bytes of the sums by constants, if `body` needs only those."""
    if (stored := Saturation.match(store)) is None:
        return None
    steps, saturation = stored
    if (scaled := _scaled(steps)) is None:
        return None
    total, *factors = scaled
    bias, stored_bytes = _bias(context, axis, total), argument(0, store.dtype)
    values = [x for part in factors if (x := _per_channel(context, axis, part)) is not None]
    rest = replaced(body, {store: stored_bytes})
    if bias is None or len(values) < len(factors) or _SUMS in rest.walk():
        return None
    has_floats = any(x.dtype.kind == "f" for x in rest.walk())
    reach = partial(_reach, bias, weights)
    chosen = choose_scaling(values, saturation, context.machine, reach, has_floats)
    if chosen is None:
        return None
    scaling, rows = chosen
    left = None if rest == stored_bytes else rest
    used = {context.arity + x.value - 1 for x in rest.walk() if x.fn is Fn.ARGUMENT}
    return PackedEpilogue(
        IntegerEpilogue(context.arity, left, scaling, saturation, len(rows)),
        bias,
        numbers=np.stack([row.view(INT32) for row in rows]),
        absorbed=frozenset(filter(context.is_constant, context.epilogue_operands - used)),
    )


def _bias(context: Context[Op], axis: int, total: Expr) -> Array | None:
    """What `total` adds to each channel's sums, if that is all that it does."""
    if total == _SUMS:
        return np.zeros(context.result.shape[axis], INT32)
    if total.fn is not Fn.ADD or _SUMS not in total.operands:
        return None
    left, right = total.operands
    return _per_channel(context, axis, right if left == _SUMS else left)


def _per_channel(context: Context[Op], axis: int, part: Expr) -> Array | None:
    """The value of `part` for each channel, if it is a constant that varies along no other axis."""
    channels = context.result.shape[axis]
    if part.fn is Fn.LITERAL:
        return np.full(channels, part.value, part.dtype)
    if part.fn is Fn.CAST and part.dtype == FLOAT32:
        whole = _per_channel(context, axis, part.operands[0])
        return None if whole is None else whole.astype(FLOAT32)
    if part.fn is not Fn.ARGUMENT or part.value == 0:
        return None
    x = context.node.inputs[context.arity + part.value - 1]
    if x.constant is None or x.type.size != x.shape[axis]:
        return None
    return np.broadcast_to(np.ravel(x.array), channels)


def _reach(bias: Array, weights: Callable[[], Array]) -> Array:
    """Bounds below and above each channel's sums of products with bytes."""
    return np.asarray(bias + np.outer((-255, 255), np.abs(weights()).sum(axis=1, dtype=INT64)))


def _scaled(steps: Expr) -> Sequence[Expr] | None:
    """The operands of a scaling: its input, then a multiplier and shift or the float numbers."""
    if steps.fn is Fn.RESCALE:
        return steps.operands
    if steps.fn is Fn.ROUND_AWAY and steps.dtype == FLOAT64 and steps.operands[0].fn is Fn.MUL:
        real, factor = steps.operands[0].operands
        return (real.operands[0], factor) if real.fn is Fn.CAST else None
    if steps.fn is Fn.ROUND and steps.dtype == FLOAT32 and steps.operands[0].fn is Fn.MUL:
        real, factor = steps.operands[0].operands
        if real.fn is Fn.CAST:
            return real.operands[0], factor
        if real.fn is Fn.ADD and real.operands[0].fn is Fn.CAST:
            return real.operands[0].operands[0], factor, real.operands[1]
    return None
