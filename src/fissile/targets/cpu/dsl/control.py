"""Atomics, waiting, the processor's floating-point modes, and a barrier to LLVM's rewriting."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from fissile.ir.types import BOOL, INT32
from fissile.targets.cpu.dsl.code import Code, Int, Pointer, Val
from fissile.targets.cpu.dsl.types import type_text


def shared_load(at: Pointer) -> Val:
    if not at.code.machine.has_threads:  # some such processors have no atomic instructions
        return at.load()
    text = f"load atomic {type_text(at.dtype)}, {at} seq_cst, align {at.dtype.itemsize}"
    return at.code.value(at.dtype, 1, text)


def shared_store(at: Pointer, value: Int) -> None:
    stored = at.code.index(value)
    if not at.code.machine.has_threads:
        at.store(stored)
        return
    at.code.statement(f"store atomic {stored}, {at} seq_cst, align {at.dtype.itemsize}")


def atomic(operation: str, at: Pointer, value: Int) -> Val:
    """LLVM's `atomicrmw`. Returns what was there before."""
    return at.code.value(at.dtype, 1, f"atomicrmw {operation} {at}, {at.code.index(value)} seq_cst")


def compare_and_swap(at: Pointer, expected: Val, new: Val) -> Val:
    pair = at.code.instruction(f"cmpxchg {at}, {expected}, {new} seq_cst seq_cst")
    return at.code.value(BOOL, 1, f"extractvalue {{{expected.type}, i1}} {pair}, 1")


def forget_loads(code: Code) -> None:
    """Makes LLVM load again what it has loaded, and not keep it or spill it. It emits nothing."""
    code.statement('fence syncscope("singlethread") seq_cst')


def relax(code: Code) -> None:
    """One turn of a spinning wait: some tens of cycles."""
    if code.machine.is_x86:
        code.call_void("llvm.x86.sse2.pause")
    elif code.machine.is_arm64:
        code.call_void("llvm.aarch64.isb", code.constant(15, INT32))


@contextmanager
def _x86_mode(code: Code, field: int, bits: int) -> Iterator[None]:
    saved, changed = code.stack(INT32, 1), code.stack(INT32, 1)
    code.call_void("llvm.x86.sse.stmxcsr", saved)
    changed[0] = saved[0] & ~field | bits
    code.call_void("llvm.x86.sse.ldmxcsr", changed)
    yield
    code.call_void("llvm.x86.sse.ldmxcsr", saved)


@contextmanager
def rounding_down(code: Code) -> Iterator[None]:
    """Makes x86 round down. LLVM ignores the mode, so operands must be loaded and stored within."""
    with _x86_mode(code, 0x6000, 0x2000):
        code.rounds_down = True
        yield
        code.rounds_down = False


def flushing_subnormals(code: Code) -> AbstractContextManager[None]:
    """On x86, sets the FTZ and DAZ flags, and restores the caller's afterwards."""
    return _x86_mode(code, 0x8040, 0x8040)


def opaque(vector: Val) -> Val:
    """The same vector, but on x86 LLVM cannot see through it, and so keeps the written order."""
    if not vector.code.machine.is_x86:
        return vector
    text = f'call {vector.type} asm "", "=v,0"({vector}) nounwind memory(none)'
    return vector.code.value(vector.dtype, vector.lanes, text)
