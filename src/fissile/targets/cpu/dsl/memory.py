"""Pointers. A partial or strided vector touches no byte beyond its first and last element."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fissile.ir.types import BOOL, INT32, UINT8, DType
from fissile.targets.cpu.dsl.values import Bool, Int, Val, mangled, type_text

if TYPE_CHECKING:
    from fissile.targets.cpu.dsl.code import Code

_FEW = 4
"""Up to this many strided elements move one by one, and up to this stride one load covers them."""


class Pointer:
    """The address of an element of `dtype`. Offsets count elements."""

    __slots__ = ("code", "dtype", "ref")

    def __init__(self, code: Code, dtype: DType, ref: str) -> None:
        self.code, self.dtype, self.ref = code, dtype, ref

    def __str__(self) -> str:
        return f"ptr {self.ref}"

    @property
    def _stored(self) -> DType:
        return UINT8 if self.dtype == BOOL else self.dtype

    @property
    def _alignment(self) -> int:
        """Integers also stand for a few bytes from anywhere. Cortex-M cannot load floats so."""
        return self.dtype.itemsize if self.dtype.kind == "f" else 1

    def __add__(self, offset: Int) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        text = f"getelementptr {type_text(self._stored)}, {self}, {self.code.index(offset)}"
        return Pointer(self.code, self.dtype, self.code.instruction(text))

    def __getitem__(self, offset: Int) -> Val:
        return (self + offset).load()

    def __setitem__(self, offset: Int, value: Val | float) -> None:
        (self + offset).store(self.code.constant(0, self.dtype).like(value))

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.code, dtype, self.ref)

    def unless(self, condition: Bool, other: Pointer) -> Pointer:
        """`other` if the condition holds, else this pointer."""
        if not isinstance(condition, Val):
            return other if condition else self
        text = f"select {condition}, {other}, {self}"
        return Pointer(self.code, self.dtype, self.code.instruction(text))

    def address(self) -> Val:
        word = self.code.word
        return self.code.value(word, 1, f"ptrtoint {self} to {type_text(word)}")

    def prefetch(self, level: int = 1) -> None:
        """Asks for this line in the cache of that level. It never faults, wherever it points."""
        flags = (self.code.constant(n, INT32) for n in (0, 4 - level, 1))
        self.code.call_void("llvm.prefetch.p0", self, *flags)

    def reload(self) -> Val:
        """A load that happens here and now: LLVM would rather spill a value than load it twice."""
        text = f"load volatile {type_text(self.dtype)}, {self}, align {self._alignment}"
        return self.code.value(self.dtype, 1, text)

    def load(self, lanes: int = 1, count: Int | None = None, stride: Int = 1) -> Val:
        """`count` elements, from 1 to `lanes`, `stride` apart. The other lanes are 0 or repeats."""
        if self.dtype == BOOL:
            return self.to(UINT8).load(lanes, count, stride).differs(0)
        code, dtype = self.code, self.dtype
        count = lanes if count is None else count
        if lanes == 1:
            return code.value(dtype, 1, f"load {type_text(dtype)}, {self}, align {self._alignment}")
        if _equal(stride, 0):
            return self.load().splat(lanes)
        zeros = code.constant(0, dtype, lanes)
        if _equal(stride, 1) or _equal(count, 1):
            if _equal(count, lanes):
                return code.value(
                    dtype, lanes, f"load {zeros.type}, {self}, align {self._alignment}"
                )
            if isinstance(count, int) and not code.machine.has_masks:
                return self.load(count).shuffle([min(i, count) for i in range(lanes)])
            name = f"llvm.masked.load.{mangled(dtype, lanes)}.p0"
            alignment = code.constant(self._alignment, INT32)
            return code.call(name, dtype, lanes, self, alignment, self.mask(lanes, count), zeros)
        if isinstance(count, int) and count <= _FEW:
            for i in range(count):
                zeros = zeros.with_lane(i, self[i * stride])
            return zeros
        if isinstance(stride, int) and 0 < stride <= _FEW:
            span = self.load(lanes * stride, (count - 1) * stride + 1)
            return span.shuffle(range(0, lanes * stride, stride))
        return self.gather(code.iota(lanes) * code.index(stride), self.mask(lanes, count))

    def store(self, value: Val, count: Int | None = None, stride: Int = 1) -> None:
        """The first `count` lanes, `stride` apart."""
        if self.dtype == BOOL:
            self.to(UINT8).store(value.to(UINT8), count, stride)
            return
        assert value.dtype == self.dtype, f"{value.dtype} is stored as {self.dtype}"
        code, lanes = self.code, value.lanes
        count = lanes if count is None else count
        suffix, alignment = mangled(value.dtype, lanes), code.constant(self._alignment, INT32)
        if lanes == 1 or (_equal(stride, 1) and _equal(count, lanes)):
            code.statement(f"store {value}, {self}, align {self._alignment}")
        elif _equal(count, 1):
            # LLVM 22 makes a masked store of one truncated lane as wide as the lane was before.
            self.store(value.lane(0))
        elif _equal(stride, 1) and isinstance(count, int) and not code.machine.has_masks:
            self.store(value.shuffle(range(count)))
        elif _equal(stride, 1):
            mask = self.mask(lanes, count)
            code.call_void(f"llvm.masked.store.{suffix}.p0", value, self, alignment, mask)
        elif isinstance(count, int) and count <= _FEW:
            for i in range(count):
                self[i * stride] = value.lane(i)
        else:
            places = self._each(code.iota(lanes) * code.index(stride))
            name = f"llvm.masked.scatter.{suffix}.v{lanes}p0"
            code.call_void(name, value, places, alignment, self.mask(lanes, count))

    def gather(self, offsets: Val, mask: Val | None = None) -> Val:
        """The element at each offset, and 0 where `mask` is false."""
        if self.dtype == BOOL:
            return self.to(UINT8).gather(offsets, mask).differs(0)
        code, lanes = self.code, offsets.lanes
        if lanes == 1:
            assert mask is None
            return self[offsets.to(code.word)]
        mask = code.constant(1, BOOL, lanes) if mask is None else mask
        name = f"llvm.masked.gather.{mangled(self.dtype, lanes)}.v{lanes}p0"
        alignment, zeros = (
            code.constant(self._alignment, INT32),
            code.constant(0, self.dtype, lanes),
        )
        return code.call(name, self.dtype, lanes, self._each(offsets), alignment, mask, zeros)

    def _each(self, offsets: Val) -> str:
        text = f"getelementptr {type_text(self.dtype)}, {self}, {offsets}"
        return f"<{offsets.lanes} x ptr> {self.code.instruction(text)}"

    def mask(self, lanes: int, count: Int) -> Val:
        """True in the first `count` lanes."""
        if isinstance(count, int):
            return self.code.vector([i < count for i in range(lanes)], BOOL)
        return self.code.iota(lanes, INT32) < count.to(INT32)


def _equal(number: Int, known: int) -> bool:
    return isinstance(number, int) and number == known
