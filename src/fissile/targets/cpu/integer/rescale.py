"""Fixed-point rescaling, table look-up and saturation to bytes, as vector instructions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np

from fissile.ir.types import INT8, INT16, INT32, INT64, UINT8, DType
from fissile.ops.expression import Expr, Fn
from fissile.ops.integer.sign import unflipped
from fissile.targets.cpu.dsl import Code, Pointer, Val, maximum, minimum, select
from fissile.targets.cpu.integer import micro
from fissile.targets.cpu.machine import Machine

_PACKS = {16: "sse2.{}.128", 32: "avx2.{}", 64: "avx512.{}.512"}


def joined(parts: Sequence[Val]) -> Val:
    """The lanes of all these vectors in one. They are alike, and a power of two in number."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


def part_of(x: Val, first: int, lanes: int) -> Val:
    return x if lanes == x.lanes else x.shuffle(range(first, first + lanes))


def _high_halves(x: Val, multiplier: Val, shift: Val | None, signed: bool) -> Val:
    """Bits 32 and up of x * multiplier + 2**30 + 2**(30 + shift), less 2**31 if x is negative.

    With no `shift`, bits 31 and up of x * multiplier + 2**30.
    """

    def total(x: Val, multiplier: Val, shift: Val | None) -> Val:
        product = x * multiplier
        if shift is None:
            return (product + 2**30) << 1
        product = product + ((shift.like(2**30) << shift) + 2**30)
        return product - (x & 2**31) if signed else product

    if not x.code.machine.is_x86 or x.lanes % 2:
        wide = total(x.to(INT64), multiplier.to(INT64), None if shift is None else shift.to(INT64))
        return (wide >> 32).to(INT32)

    # x86 multiplies the even lanes where they lie, and the odd ones after a swap.
    def half(v: Val, odd: bool) -> Val:
        moved = v.shuffle([i | 1 for i in range(v.lanes)]) if odd else v
        return (moved.bits_as(INT64) << 32) >> 32

    even, odd = (
        total(half(x, k), half(multiplier, k), None if shift is None else half(shift, k))
        for k in (False, True)
    )
    picks = [i + x.lanes if i % 2 else i + 1 for i in range(x.lanes)]
    return even.bits_as(INT32).shuffle(picks, odd.bits_as(INT32))


def rescale_down(x: Val, multiplier: Val, right: Val, signed: bool = True) -> Val:
    """`Fn.RESCALE` by a multiplier >= 0 and a shift of -`right` <= -1: both roundings in one shift.

    Unless it is `signed`, a negative `x` gives some result that is not positive.
    """
    if x.code.machine.is_cortex_m:
        return micro.rescale_down(x, multiplier, right, signed)
    machine = x.code.machine
    if not (machine.is_arm64 and machine.trusts("neon") and x.lanes == 4):
        return _high_halves(x, multiplier, right, signed) >> (right - 1)
    high = x.code.call("llvm.aarch64.neon.sqrdmulh.v4i32", INT32, 4, x, multiplier)
    nudged = high + (high >> 31) if signed else high
    return x.code.call("llvm.aarch64.neon.srshl.v4i32", INT32, 4, nudged, -right)


def rescale(x: Val, multiplier: Val, shift: Val) -> Val:
    """As `Fn.RESCALE`."""
    right = maximum(-shift, 0)
    high = _high_halves(x << maximum(shift, 0), multiplier, None, True)
    mask = (right.like(1) << right) - 1
    return (high >> right) + ((high & mask) > (mask >> 1) - (high >> 31)).to(INT32)


def lower_rescale(node: Expr, x: Val, multiplier: Val, shift: Val) -> Val:
    numbers = [part.value for part in node.operands[1:] if part.fn is Fn.LITERAL]
    if numbers == [2**30, 0]:
        return (x >> 1) + (x & 1)
    if len(numbers) == 2 and numbers[0] >= 0 > numbers[1]:
        return rescale_down(x, multiplier, -shift)
    return rescale(x, multiplier, shift)


def constant_table(code: Code, contents: bytes, dtype: DType) -> Pointer:
    """Read-only data that lies with the code."""
    name = f"table.{blake2b(contents, digest_size=12).hexdigest()}"
    if name not in code.declarations:
        text = "\\" + contents.hex("\\")
        code.declarations[name] = (
            f'@{name} = private unnamed_addr constant [{len(contents)} x i8] c"{text}", align 64'
        )
    return Pointer(code, dtype, f"@{name}")


def lookup(x: Val, contents: bytes, dtype: DType) -> Val:
    """As `Fn.LOOKUP`."""
    code, index = x.code, x.to(np.dtype(f"u{x.dtype.itemsize}"))
    table = constant_table(code, contents, dtype)
    if (
        len(contents) == 256
        and dtype.kind in "iu"
        and 8 <= x.lanes <= 64
        and permutes(code.machine)
    ):
        picks = index.shuffle([i % x.lanes for i in range(64)])
        rows = [(table.to(UINT8) + first).load(64) for first in range(0, 256, 64)]
        low, high = (
            code.call("llvm.x86.avx512.vpermi2var.qi.512", UINT8, 64, rows[i], picks, rows[i + 1])
            for i in (0, 2)
        )
        return part_of(select(picks.to(INT8) < 0, high, low), 0, x.lanes).to(dtype)
    return table.gather(index.to(INT32))


def permutes(machine: Machine) -> bool:
    """Whether a table of 256 bytes is read in three instructions."""
    return machine.trusts("avx512vbmi") and machine.vector_bytes == 64


@dataclass(frozen=True)
class Saturation:
    """`Grid.store` for bytes: steps + zero, kept from low to high."""

    dtype: DType
    zero: int
    low: int
    high: int

    @staticmethod
    def match(node: Expr) -> tuple[Expr, Saturation] | None:
        """The steps, too, if `node` is such a store."""
        if (original := unflipped(node)) is not None and (found := Saturation.match(original)):
            ends, shift = found[1], 128 if node.dtype == UINT8 else -128
            moved = (number + shift for number in (ends.zero, ends.low, ends.high))
            return found[0], Saturation(node.dtype, *moved)
        if node.fn is not Fn.CAST or node.dtype not in (INT8, UINT8):
            return None
        part, limits = node.operands[0], np.iinfo(node.dtype)
        numbers = []
        for fn in (Fn.MIN, Fn.MAX, Fn.ADD):
            number = part.operands[1] if part.fn is fn else part
            if part.fn is fn and number.fn is Fn.LITERAL and float(number.value).is_integer():
                numbers.append(int(number.value))
                part = part.operands[0]
            elif fn is Fn.ADD:
                numbers.append(0)
            else:
                return None
        high, low, zero = numbers
        if not (limits.min <= low <= high <= limits.max and limits.min <= zero <= limits.max):
            return None
        return part, Saturation(node.dtype, zero, low, high)

    @property
    def keeps_sign(self) -> bool:
        """Whether negative steps differ from none."""
        return self.low < self.zero

    def narrow(self, steps: Sequence[Val], woven: bool = False) -> Val:
        """Four vectors of int32 steps as one of bytes. Adding `zero` to them must not wrap."""
        code, lanes = steps[0].code, steps[0].lanes
        if not packs(code.machine) or lanes != code.machine.lanes:
            assert not woven or lanes == 4
            wide = joined(steps) + self.zero
            return minimum(maximum(wide, self.low), self.high).to(self.dtype)

        def pack(name: str, dtype: DType, a: Val, b: Val) -> Val:
            callee = f"llvm.x86.{_PACKS[4 * lanes].format(name)}"
            return code.call(callee, dtype, 2 * a.lanes, a, b)

        words = [pack("packssdw", INT16, *steps[i : i + 2]) for i in (0, 2)]
        dtype, late = (self.dtype, 0) if self.keeps_sign else (UINT8, self.zero)
        if self.zero != late:
            words = [word.intrinsic("sadd.sat", self.zero) for word in words]
        packed = pack("packuswb" if dtype == UINT8 else "packsswb", dtype, *words)
        packed = minimum(maximum(packed, self.low - late), self.high - late).to(self.dtype) + late
        if woven or lanes == 4:
            return packed
        return (
            packed.bits_as(INT32)
            .shuffle(np.argsort(weave(lanes)[::4]).tolist())
            .bits_as(self.dtype)
        )


def packed_store(body: Expr, known: Mapping[Expr, Val]) -> Val | None:
    """A store to bytes from several registers, in fewer instructions than the rules give."""
    if (stored := Saturation.match(body)) is None:
        return None
    steps, ends = known[stored[0]], stored[1]
    machine, shift = steps.code.machine, stored[0].operands[-1:]
    count = steps.lanes // machine.lanes
    if not packs(machine) or steps.dtype != INT32 or count not in (2, 4) or not shift:
        return None
    # Only a halved number is sure not to wrap when the zero point is added.
    right = {Fn.RESCALE: -1, Fn.SHIFT_RIGHT: 1}.get(stored[0].fn, 0)
    if shift[0].fn is not Fn.LITERAL or shift[0].value * right < 1:
        return None
    parts = [part_of(steps, i % count * machine.lanes, machine.lanes) for i in range(4)]
    return part_of(ends.narrow(parts), 0, steps.lanes)


def packs(machine: Machine) -> bool:
    return machine.trusts("sse2") and machine.vector_bytes in _PACKS


def weave(lanes: int) -> list[int]:
    """For each byte that packing four vectors gives, which of their lanes it comes from.

    x86 packs and unpacks within 128 bits. Vectors are woven if their bytes come out in order.
    """
    return [j * lanes + k + i for k in range(0, lanes, 4) for j in range(4) for i in range(4)]
