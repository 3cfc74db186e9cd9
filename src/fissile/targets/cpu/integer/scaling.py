"""The ways to scale a channel's int32 sums to quantised steps, and the choice of an exact one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto

import numpy as np

from fissile.ir.types import FLOAT32, FLOAT64, INT16, INT32, Array
from fissile.ops.functions import rescale as fixed_rescale
from fissile.targets.cpu.dsl import Code, Val, select
from fissile.targets.cpu.dsl.control import rounding_down
from fissile.targets.cpu.functions import maths
from fissile.targets.cpu.integer.rescale import rescale, rescale_down
from fissile.targets.cpu.integer.saturation import Saturation
from fissile.targets.cpu.integer.soft_scaling import rounded_product
from fissile.targets.cpu.machine import Machine

_NEAREST, _DOWN = 8, 9
"""AVX-512's rounding modes."""
_GRID = 2.0**-23
_UNDER_HALF = 0.5 - 2.0**-54
"""The float64 just below a half. Adding it and truncating rounds halves away from zero, and
unlike 0.5 does not round up the float below a half."""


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
    DOUBLE = auto()
    """The scaling of TFLite's fully connected layer: both words of a float64 factor, low first."""


SCALING_CYCLES = {
    Scaling.FIXED: 8,
    Scaling.FIXED_DOWN: 4,
    Scaling.FLOORED: 2,
    Scaling.FLOAT: 1.5,
    Scaling.DOUBLE: 7,
}


def scaled_sums(scaling: Scaling, x: Val, numbers: Sequence[Val], signed: bool) -> Val:
    """Scales sums to steps. Unless `signed`, a negative sum gives some result not above 0."""
    if scaling is Scaling.FIXED:
        return rescale(x, *numbers).intrinsic("smin", 2**30).intrinsic("smax", -(2**30))
    if scaling is Scaling.FIXED_DOWN:
        return rescale_down(x, numbers[0], numbers[1], signed)
    if scaling is Scaling.DOUBLE:
        words = numbers[0].shuffle(
            [i // 2 + i % 2 * x.lanes for i in range(2 * x.lanes)], numbers[1]
        )
        product = x.to(FLOAT64) * words.bits_as(FLOAT64)
        return (product + maths.with_sign(product.like(_UNDER_HALF), product)).to(INT32)
    if scaling is Scaling.FLOAT and len(numbers) == 1 and not x.code.machine.has_fpu:
        return rounded_product(x, numbers[0].bits_as(FLOAT32), halves_away=False)
    real, factors = x.to(FLOAT32), [number.bits_as(FLOAT32) for number in numbers]
    if scaling is Scaling.FLOAT:
        product = (real + factors[1] if factors[1:] else real) * factors[0]
        if _steers_rounding(x.code.machine) or _rounds_by_mode(x.code.machine):
            return _whole(product, _NEAREST)
        return maths.rint(product).to(INT32)
    coarse, fine, offset, *below = factors
    offset = select(x < 0, below[0], offset) if signed else offset
    return _whole(_floored(real, coarse, _floored(real, fine, offset)), _DOWN)


def _steers_rounding(machine: Machine) -> bool:
    return machine.trusts("avx512f") and machine.lanes == 16


def _rounds_by_mode(machine: Machine) -> bool:
    """Whether rounding down takes a mode of the processor, which all float instructions follow."""
    return machine.trusts("avx2") and machine.has("fma") and machine.lanes == 8


def rounding_for(scaling: Scaling | None, code: Code) -> AbstractContextManager[None]:
    """The rounding mode for `scaled_sums`, from loading its operands to storing its result."""
    needs_mode = scaling is Scaling.FLOORED and _rounds_by_mode(code.machine)
    return rounding_down(code) if needs_mode else nullcontext()


def _floored(a: Val, b: Val, c: Val) -> Val:
    if _rounds_by_mode(a.code.machine):
        return a.intrinsic("fma", b, c)
    mode = a.code.constant(_DOWN, INT32)
    return a.code.call("llvm.x86.avx512.vfmadd.ps.512", FLOAT32, 16, a, b, c, mode)


def _whole(x: Val, mode: int) -> Val:
    if _rounds_by_mode(x.code.machine):
        assert x.code.rounds_down == (mode == _DOWN), "see `rounding_for`"
        return x.code.call("llvm.x86.avx.cvt.ps2dq.256", INT32, 8, x)
    constant = x.code.constant
    others = constant(0, INT32, 16), constant(-1, INT16), constant(mode, INT32)
    return x.code.call("llvm.x86.avx512.mask.cvtps2dq.512", INT32, 16, x, *others)


def choose_scaling(
    values: Sequence[Array],
    ends: Saturation,
    machine: Machine,
    reach: Callable[[], Array],
    beside_floats: bool,
) -> tuple[Scaling, Sequence[Array]] | None:
    """The quickest scaling that is exact for every channel, and its numbers.

    If it runs `beside_floats`, which must round to nearest, it does not change the rounding mode.
    """
    if values[0].dtype == FLOAT32:
        largest = (2**31 + sum(np.abs(bias) for bias in values[1:])) * np.abs(values[0])
        fits = (largest <= 0.99 * 2**31).all()
        return (Scaling.FLOAT, [np.array(row) for row in values]) if fits else None
    if values[0].dtype == FLOAT64:
        words = np.array(values[0]).view(INT32)
        fits = (np.abs(values[0]) <= 0.99).all() and not machine.is_bare_metal
        return (Scaling.DOUBLE, [words[::2].copy(), words[1::2].copy()]) if fits else None
    multiplier, shift = (np.array(row) for row in values)
    shift[multiplier == 0] = -1
    if (multiplier >= 0).all():
        can_floor = _steers_rounding(machine) or (_rounds_by_mode(machine) and not beside_floats)
        if can_floor and (rows := _as_floats(multiplier, shift, ends, reach)):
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
