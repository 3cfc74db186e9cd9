"""The epilogue of an integer product, with its constants packed beside the weights.

Where it begins with a requantisation, that is done to four vectors at once, which leave as one of
bytes. The rest of the epilogue, such as a residual add or a table, starts from those bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import numpy as np

from fissile.ir.op import Op
from fissile.ir.types import FLOAT32, FLOAT64, INT16, INT32, INT64, Array
from fissile.ops.expression import Expr, Fn, argument
from fissile.ops.functions import rescale as fixed_rescale
from fissile.targets.cpu import maths
from fissile.targets.cpu.dsl import Int, Val, select
from fissile.targets.cpu.epilogue import Cursor
from fissile.targets.cpu.frame import Frame
from fissile.targets.cpu.integer.rescale import (
    Saturation,
    joined,
    part_of,
    rescale,
    rescale_down,
    weave,
)
from fissile.targets.cpu.integer.tabulate import replaced
from fissile.targets.cpu.lowering import expression_cycles
from fissile.targets.cpu.machine import Machine
from fissile.targets.cpu.nest import known
from fissile.targets.cpu.target import Context

BATCH = 4
"""Vectors of sums that make one of bytes."""
_NEAREST, _DOWN = 8, 9
"""AVX-512's rounding modes."""
_GRID = 2.0**-23


class Scaling(Enum):
    """How sums become steps, and from which numbers of each channel."""

    FIXED = auto()
    """`Fn.RESCALE`: multiplier and shift."""
    FIXED_DOWN = auto()
    """`rescale_down`: multiplier and right shift."""
    FLOORED = auto()
    """The same integers, as floor(x * coarse + (x * fine + offset)) in floats that round down.

    `coarse` is a multiple of 2**-23, and the inner sum is below 2 wherever the result can fit a
    byte. So neither rounding can cross a whole number. A negative x has 1 - offset as its offset.
    """
    FLOAT = auto()
    """ONNX's: one float32 factor, and a bias too if that is added as a float."""


_CYCLES = {Scaling.FIXED: 8, Scaling.FIXED_DOWN: 4, Scaling.FLOORED: 2, Scaling.FLOAT: 1.5}


class Piece(NamedTuple):
    """One vector of a tile's sums."""

    sums: Val
    numbers: Sequence[Val]
    pixel: int
    """Columns from the tile's corner."""
    channel: int
    filled: int


@dataclass(frozen=True)
class Finish:
    arity: int
    rest: Expr | None
    """What is left of the epilogue. Its argument 0 is the bytes, if there is a `saturation`."""
    scaling: Scaling | None = None
    saturation: Saturation | None = None
    fields: int = 0
    """How many int32 numbers the scaling needs for each channel."""

    @property
    def cycles(self) -> float:
        """For one vector of sums."""
        rest = 0 if self.rest is None else expression_cycles(self.rest)
        if self.scaling is None or self.saturation is None:
            return 1 + rest
        return 0.8 + _CYCLES[self.scaling] + 1.3 * self.saturation.keeps_sign + rest

    def store(
        self, frame: Frame, at: Sequence[Int], pieces: Sequence[Piece], woven: bool = False
    ) -> None:
        """Finishes a tile of an image. If it is `woven`, each pixel has `BATCH` pieces."""
        views = [frame.output, *(view or frame.output for view in frame.views[self.arity :])]
        cursor = Cursor(self.rest, views, [view.at(*at) for view in views])
        lanes = pieces[0].sums.lanes
        for first in range(0, len(pieces), BATCH):
            batch = pieces[first : first + BATCH]
            if self.saturation is None:
                sums = [piece.sums for piece in batch]
                if woven:
                    whole, picks = joined(sums), weave(lanes)
                    sums = [whole.shuffle(picks[i : i + lanes]) for i in range(0, 4 * lanes, lanes)]
                results = list(zip(sums, batch, (piece.filled for piece in batch), strict=True))
            else:
                steps = [self.steps(piece.sums, piece.numbers) for piece in batch]
                packed = self.saturation.narrow((steps * BATCH)[:BATCH], woven)
                results = [
                    (part_of(packed, i * lanes, n * lanes), batch[i], count)
                    for i, n, count in self._stretches(frame, batch)
                ]
            for value, piece, count in results:
                cursor.store(value, 1, count, {1: piece.channel, 3: piece.pixel})

    def _stretches(self, frame: Frame, batch: Sequence[Piece]) -> Iterator[tuple[int, int, int]]:
        """Neighbours in the output: the first piece, how many pieces, and how many elements."""
        lanes, stride = batch[0].sums.lanes, frame.output.strides[3]

        def follows(before: Piece, after: Piece) -> bool:
            gap, pixels = before.channel + lanes - after.channel, after.pixel - before.pixel
            is_flat = self.rest is None and frame.output.is_dense(1) and known(stride, gap)
            return before.filled == lanes and (pixels == 0 or (pixels == 1 and is_flat))

        first = 0
        while first < len(batch):
            for size in (4, 2, 1):
                some = batch[first : first + size]
                if first % size == 0 and len(some) == size and all(map(follows, some, some[1:])):
                    yield first, size, sum(piece.filled for piece in some)
                    first += size
                    break

    def steps(self, x: Val, numbers: Sequence[Val]) -> Val:
        assert self.saturation is not None
        signed = self.saturation.keeps_sign
        if self.scaling is Scaling.FIXED:
            return rescale(x, *numbers).intrinsic("smin", 2**30).intrinsic("smax", -(2**30))
        if self.scaling is Scaling.FIXED_DOWN:
            return rescale_down(x, numbers[0], numbers[1], signed)
        real, factors = x.to(FLOAT32), [number.bits_as(FLOAT32) for number in numbers]
        if self.scaling is Scaling.FLOAT:
            product = (real + factors[1] if factors[1:] else real) * factors[0]
            if _steers_rounding(x.code.machine):
                return _whole(product, _NEAREST)
            return maths.rint(product).to(INT32)
        coarse, fine, offset, *below = factors
        offset = select(x < 0, below[0], offset) if signed else offset
        return _whole(_floored(real, coarse, _floored(real, fine, offset)), _DOWN)


def _steers_rounding(machine: Machine) -> bool:
    return machine.trusts("avx512f") and machine.lanes == 16


def _floored(a: Val, b: Val, c: Val) -> Val:
    mode = a.code.constant(_DOWN, INT32)
    return a.code.call("llvm.x86.avx512.vfmadd.ps.512", FLOAT32, 16, a, b, c, mode)


def _whole(x: Val, mode: int) -> Val:
    constant = x.code.constant
    others = constant(0, INT32, 16), constant(-1, INT16), constant(mode, INT32)
    return x.code.call("llvm.x86.avx512.mask.cvtps2dq.512", INT32, 16, x, *others)


@dataclass(frozen=True)
class Finishing:
    """A node's `Finish`, and what must be packed for it."""

    finish: Finish
    bias: Array
    """For each channel, what its sums start from."""
    numbers: Array
    """int32 [field, channel]"""
    absorbed: frozenset[int] = frozenset()
    """The node's inputs that are needed no more."""

    @property
    def key(self) -> Hashable:
        return self.bias.tobytes(), self.numbers.tobytes()


def finishing(context: Context[Op], axis: int, weights: Callable[[], Array]) -> Finishing:
    """For sums whose channels lie along `axis`. `weights` gives a row for each, less their zero."""
    body, channels = context.epilogue.body, context.result.shape[axis]
    zeros = np.zeros(channels, INT32)
    plain = Finishing(Finish(context.arity, body), zeros, np.zeros((0, channels), INT32))
    if body is None:
        return plain

    def each_channel(part: Expr) -> Array | None:
        if part.fn is Fn.LITERAL:
            return np.full(channels, part.value, part.dtype)
        if part.fn is Fn.CAST and part.dtype == FLOAT32:
            whole = each_channel(part.operands[0])
            return None if whole is None else whole.astype(FLOAT32)
        if part.fn is not Fn.ARGUMENT or part.value == 0:
            return None
        x = context.node.inputs[context.arity + part.value - 1]
        if x.constant is None or x.type.size != x.shape[axis]:
            return None
        return np.broadcast_to(np.ravel(x.array), channels)

    for node in reversed(list(body.walk())):
        stored = Saturation.match(node)
        if stored is None or (scaled := _scaled(stored[0])) is None:
            continue
        total, *factors = scaled
        bias, sums = zeros, argument(0, INT32)
        if total.fn is Fn.ADD and sums in total.operands:
            other = each_channel(total.operands[total.operands[0] == sums])
            bias, total = (bias, total) if other is None else (other, sums)
        values = [found for part in factors if (found := each_channel(part)) is not None]
        rest = replaced(body, {node: argument(0, node.dtype)})
        if total != sums or len(values) < len(factors) or sums in rest.walk():
            continue
        reach = partial(_reach, bias, weights)
        if (chosen := choose_scaling(values, stored[1], context.machine, reach)) is not None:
            scaling, numbers = chosen[0], np.stack([row.view(INT32) for row in chosen[1]])
            left = None if rest == argument(0, node.dtype) else rest
            finish = Finish(context.arity, left, scaling, stored[1], len(numbers))
            used = {context.arity + x.value - 1 for x in rest.walk() if x.fn is Fn.ARGUMENT}
            absorbed = frozenset(
                i for i in context.epilogue_operands - used if context.is_constant(i)
            )
            return Finishing(finish, bias, numbers, absorbed)
    return plain


def _reach(bias: Array, weights: Callable[[], Array]) -> Array:
    """Bounds below and above each channel's sums of products with bytes."""
    return np.asarray(bias + np.outer((-255, 255), np.abs(weights()).sum(axis=1, dtype=INT64)))


def _scaled(steps: Expr) -> Sequence[Expr] | None:
    """What is scaled, and then the multiplier and shift, or the float32 numbers."""
    if steps.fn is Fn.RESCALE:
        return steps.operands
    if steps.fn is Fn.ROUND and steps.dtype == FLOAT32 and steps.operands[0].fn is Fn.MUL:
        real, factor = steps.operands[0].operands
        if real.fn is Fn.CAST:
            return real.operands[0], factor
        if real.fn is Fn.ADD and real.operands[0].fn is Fn.CAST:
            return real.operands[0].operands[0], factor, real.operands[1]
    return None


def choose_scaling(
    values: Sequence[Array], ends: Saturation, machine: Machine, reach: Callable[[], Array]
) -> tuple[Scaling, Sequence[Array]] | None:
    """The quickest that is exact for every channel."""
    if values[0].dtype == FLOAT32:
        largest = (2**31 + sum(np.abs(bias) for bias in values[1:])) * np.abs(values[0])
        fits = (largest <= 0.99 * 2**31).all()
        return (Scaling.FLOAT, [np.array(row) for row in values]) if fits else None
    multiplier, shift = (np.array(row) for row in values)
    shift[multiplier == 0] = -1
    if (multiplier >= 0).all():
        if _steers_rounding(machine) and (rows := _as_floats(multiplier, shift, ends, reach)):
            return Scaling.FLOORED, rows
        if (shift < 0).all():
            return Scaling.FIXED_DOWN, [multiplier, -shift]
    return Scaling.FIXED, [multiplier, shift]


def _as_floats(
    multiplier: Array, shift: Array, ends: Saturation, reach: Callable[[], Array]
) -> list[Array]:
    """The numbers of `Scaling.FLOORED`, or none if it would not be exact."""
    real = np.ldexp(multiplier.astype(FLOAT64), shift - 31)
    coarse = (np.round(real / _GRID) * _GRID).astype(FLOAT32)
    bend = np.where(shift < 0, np.ldexp(0.5, shift), 0)
    rows = np.stack([coarse, real - coarse, 0.5 + bend, 0.5 - bend])
    fits = (rows == rows.astype(FLOAT32)).all(axis=0)
    if not (fits & (real >= 2.0**-16) & (real < 0.99) & (shift <= 0)).all():
        # A channel with an extreme factor is still exact if its sums cannot go far.
        sums = reach()
        largest = np.abs(sums).max(axis=0)
        stays = np.ldexp(largest, np.maximum(shift, 0)) < 2**31 - 2**24
        fits &= stays & ((real >= 2.0**-16) | (largest <= 2**24))
        steps = fixed_rescale(sums, multiplier, shift)
        first, last = np.clip(steps, ends.low - ends.zero, ends.high - ends.zero)
        is_dead = stays & (first == last)
        rows = np.where(is_dead, np.outer((0, 0, 1, 1), first + 0.5), rows)
        fits |= is_dead
    return list(rows[: 3 + ends.keeps_sign].astype(FLOAT32)) if fits.all() else []
