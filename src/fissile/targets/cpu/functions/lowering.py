"""Lowers an elementwise expression to vector instructions that compute as `Expr.evaluate` does."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from fissile.ir.types import BOOL, FLOAT32, FLOAT64, INT32, DType, is_native
from fissile.ops.expression import Expr, Fn
from fissile.targets.cpu.dsl import Code, Val, Variable, maximum, minimum, select
from fissile.targets.cpu.functions import maths
from fissile.targets.cpu.functions.shortcuts import shortcut
from fissile.targets.cpu.integer.lookup import lookup, permutes
from fissile.targets.cpu.integer.rescale import lower_rescale, rescale
from fissile.targets.cpu.integer.saturation import packed_store
from fissile.targets.cpu.integer.soft_scaling import SoftStore
from fissile.targets.cpu.integer.tabulate import shortened
from fissile.targets.cpu.machine import Machine

Rules: TypeAlias = dict[Fn, Callable[..., Val]]

FLOAT16 = np.dtype(np.float16)
_MULTIPLIED_POWERS = 16
"""Whole exponents up to this are multiplied out."""


def least(a: Val, b: Val) -> Val:
    """The smaller, or NaN if either is."""
    return _either_nan(b, minimum(a, b))


def greatest(a: Val, b: Val) -> Val:
    """As `least`."""
    return _either_nan(b, maximum(a, b))


def _either_nan(b: Val, picked: Val) -> Val:
    return select(b.differs(b), b, picked) if b.dtype.kind == "f" else picked


def cast(x: Val, dtype: DType) -> Val:
    """As `Fn.CAST`."""
    if x.dtype.kind != "f" and dtype == FLOAT16:
        return x.to(FLOAT32).to(dtype)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.to(dtype)
    limits = np.iinfo(dtype)
    raised = maximum(select(x.equals(x), x, 0.0), float(limits.min))
    if dtype.itemsize < 4:
        return minimum(raised, float(limits.max)).to(INT32).to(dtype)
    return select(x >= float(limits.max + 1), int(limits.max), raised.to(dtype))


def _unsigned(x: Val) -> Val:
    return x.to(np.dtype(f"u{x.dtype.itemsize}"))


def _harmless(y: Val) -> Val:
    """The divisor, with 1 in place of those that can trap."""
    return select(y.equals(0) | (y.dtype.kind == "i" and y.equals(-1)), 1, y)


def divide(x: Val, y: Val) -> Val:
    """As `Fn.DIV`."""
    if x.dtype.kind == "f":
        return x / y
    if x.dtype.kind == "u":
        return select(y.equals(0), 0, x // _harmless(y))
    return select(y.equals(0), 0, select(y.equals(-1), -x, x.binary("sdiv", _harmless(y))))


def _remainder(x: Val, y: Val) -> Val:
    return x.binary("srem" if x.dtype.kind == "i" else "urem", _harmless(y))


def _integer_power(x: Val, y: Val) -> Val:
    result, square, bits = Variable(x.like(1)), Variable(x), Variable(y)
    for _ in x.code.loop(8 * x.dtype.itemsize):
        result.value = select((bits.value & 1).equals(1), result.value * square.value, result.value)
        square.value, bits.value = square.value * square.value, bits.value >> 1
    inverse = select(_magnitude(x).equals(1), result.value, 0)
    return select(y < 0, inverse, result.value)


def _multiplied(x: Val, exponent: int) -> Val:
    if exponent < 0:
        return _multiplied(1 / x, -exponent)
    if exponent < 2:
        return x if exponent else x.like(1)
    root = _multiplied(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _magnitude(x: Val) -> Val:
    return select(x < 0, -x, x)


def _shift_left(x: Val, y: Val) -> Val:
    return select(_unsigned(y) < 8 * x.dtype.itemsize, x << y, 0)


def _shift_right(x: Val, y: Val) -> Val:
    bits = 8 * x.dtype.itemsize
    if x.dtype.kind == "i":
        return x >> minimum(_unsigned(y), bits - 1).to(x.dtype)
    return select(y < bits, x >> y, 0)


def _same(x: Val) -> Val:
    return x


_ANY: Rules = {
    Fn.SELECT: select,
    Fn.MIN: least,
    Fn.MAX: greatest,
    Fn.EQUAL: Val.equals,
    Fn.LESS: operator.lt,
    Fn.LESS_EQUAL: operator.le,
}
_BITS: Rules = {
    Fn.AND: operator.and_,
    Fn.OR: operator.or_,
    Fn.XOR: operator.xor,
    Fn.NOT: operator.invert,
}
_NUMBERS: Rules = _ANY | {
    Fn.ADD: operator.add,
    Fn.SUB: operator.sub,
    Fn.MUL: operator.mul,
    Fn.DIV: divide,
    Fn.NEG: operator.neg,
}
_BOOLEANS: Rules = {**_ANY, **_BITS, Fn.ADD: operator.or_, Fn.MUL: operator.and_, Fn.ABS: _same}
_INTEGERS: Rules = {
    **_NUMBERS,
    **_BITS,
    Fn.REMAINDER: _remainder,
    Fn.POW: _integer_power,
    Fn.ABS: _magnitude,
    Fn.FLOOR: _same,
    Fn.CEIL: _same,
    Fn.SHIFT_LEFT: _shift_left,
    Fn.SHIFT_RIGHT: _shift_right,
    Fn.RESCALE: rescale,
}
_DOUBLES: Rules = _NUMBERS | {
    Fn.ABS: maths.absolute,
    Fn.SQRT: maths.sqrt,
    Fn.FLOOR: maths.floor,
    Fn.CEIL: maths.ceil,
    Fn.ROUND: maths.rint,
    Fn.ROUND_AWAY: maths.round_away,
}
_FLOATS: Rules = _DOUBLES | {
    Fn.REMAINDER: maths.remainder,
    Fn.POW: maths.power,
    Fn.EXP: maths.exp,
    Fn.LOG: maths.log,
    Fn.TANH: maths.tanh,
    Fn.SIGMOID: maths.sigmoid,
    Fn.ERF: maths.erf,
    Fn.SIN: maths.sin,
    Fn.COS: maths.cos,
    Fn.TAN: maths.tan,
    Fn.ASIN: maths.asin,
    Fn.ACOS: maths.acos,
    Fn.ATAN: maths.atan,
    Fn.SINH: maths.sinh,
    Fn.COSH: maths.cosh,
    Fn.ASINH: maths.asinh,
    Fn.ACOSH: maths.acosh,
    Fn.ATANH: maths.atanh,
}

_SOFT_ROUNDINGS = {"float16": maths.round_to_float16, "bfloat16": maths.round_to_bfloat16}

_CYCLES = {
    **dict.fromkeys(_FLOATS.keys() - _DOUBLES.keys(), 30.0),
    **dict.fromkeys((Fn.EXP, Fn.SIGMOID, Fn.ERF), 7.0),
    **dict.fromkeys((Fn.DIV, Fn.SQRT, Fn.TANH, Fn.LOG), 11.0),
    Fn.REMAINDER: 300.0,
    Fn.RESCALE: 5.0,
    Fn.LOOKUP: 5.0,
    Fn.LITERAL: 0.0,
}


def _rules(node: Expr) -> Rules:
    dtype = node.operands[-1].dtype
    if dtype.kind == "f":
        return _DOUBLES if dtype == FLOAT64 else _FLOATS
    return _BOOLEANS if dtype == BOOL else _INTEGERS


def _is_round_trip(node: Expr) -> bool:
    """Whether this is a float32 that was cast to a 16-bit float and straight back."""
    if node.fn is not Fn.CAST or node.dtype != FLOAT32:
        return False
    (narrow,) = node.operands
    is_half = narrow.fn is Fn.CAST and narrow.dtype.name in _SOFT_ROUNDINGS
    return is_half and narrow.operands[0].dtype == FLOAT32


def _steps(body: Expr, machine: Machine) -> list[Expr]:
    """The nodes to lower. A round trip or a store through a type that the machine lacks is one."""
    needed = {body}
    for node in reversed(list(body.walk())):
        if node in needed and (store := SoftStore.match(node, machine)):
            needed.update((store.x, store.factor))
        elif node in needed and (found := shortcut(node)):
            needed.update(found.operands)
        elif node in needed:
            is_soft = _is_round_trip(node) and not (
                machine.converts_float16 and node.operands[0].dtype == FLOAT16
            )
            needed.update(node.operands[0].operands if is_soft else node.operands)
    return [node for node in body.walk() if node in needed]


def _supports(node: Expr, machine: Machine) -> bool:
    types = {x.dtype for x in (node, *node.operands)}
    if any(
        dtype.kind not in "biuf" or dtype.itemsize > 8 or not is_native(dtype) for dtype in types
    ):
        return False
    if FLOAT16 in types:
        narrows_twice = node.dtype == FLOAT16 and FLOAT64 in types
        if not (machine.is_arm64 or (machine.has("f16c") and not narrows_twice)):
            return False
    if FLOAT64 in types and node.fn is Fn.SQRT:
        return machine.pointer_bits == 64
    return node.fn in (Fn.ARGUMENT, Fn.LITERAL, Fn.CAST, Fn.LOOKUP) or node.fn in _rules(node)


@lru_cache(maxsize=1024)
def can_lower(body: Expr, machine: Machine) -> bool:
    return all(_is_round_trip(x) or _supports(x, machine) for x in _steps(body, machine))


@lru_cache(maxsize=1024)
def expression_cycles(body: Expr) -> float:
    """About how many cycles one vector takes."""
    return sum(
        1.0 if _whole_exponent(node) is not None else _CYCLES.get(node.fn, 0.5)
        for node in body.walk()
    )


@lru_cache(maxsize=1024)
def is_long_chain(body: Expr) -> bool:
    """Whether this is float32 arithmetic with a polynomial, whose steps wait for one another."""
    is_float = all(node.dtype in (FLOAT32, BOOL) for node in body.walk())
    return is_float and any(
        node.fn in (Fn.EXP, Fn.SIGMOID, Fn.ERF, Fn.TANH) for node in body.walk()
    )


def lower(body: Expr, argument: Callable[[int], Val], code: Code, lanes: int) -> Val:
    """Emits the expression. `argument` is called once for each argument that `body` uses."""
    known: dict[Expr, Val] = {}
    body = shortened(body, lanes == 1 or (lanes >= 8 and permutes(code.machine)))
    for node in _steps(body, code.machine):
        if node.fn is Fn.ARGUMENT:
            known[node] = argument(node.value)
        elif node.fn is Fn.LITERAL:
            known[node] = code.constant(node.value, node.dtype, lanes)
        elif store := SoftStore.match(node, code.machine):
            known[node] = store.emit(known[store.x], known[store.factor]).to(node.dtype)
        elif found := shortcut(node):
            known[node] = found.function(*(known[x] for x in found.operands))
        elif (narrow := node.operands[0]) not in known:
            known[node] = _SOFT_ROUNDINGS[narrow.dtype.name](known[narrow.operands[0]])
        else:
            # Float16 is computed in float32, and rounded after each step.
            operands = [
                known[x].to(FLOAT32) if x.dtype == FLOAT16 else known[x] for x in node.operands
            ]
            known[node] = _apply(node, operands).to(node.dtype)
    packed = packed_store(body, known)
    return known[body] if packed is None else packed


def _number(node: Expr) -> float | None:
    """A literal's value, unless it is NaN."""
    return node.value if node.fn is Fn.LITERAL and not math.isnan(node.value) else None


def _whole_exponent(node: Expr) -> int | None:
    exponent = _number(node.operands[1]) if node.fn is Fn.POW else None
    lowest = -_MULTIPLIED_POWERS if node.dtype.kind == "f" else 0
    if exponent is None or not lowest <= exponent <= _MULTIPLIED_POWERS or exponent % 1:
        return None
    return int(exponent)


def _apply(node: Expr, operands: list[Val]) -> Val:
    """Follows the rule, unless a literal operand allows fewer instructions."""
    if node.fn is Fn.CAST:
        return cast(operands[0], node.dtype)
    if node.fn is Fn.RESCALE:
        return lower_rescale(node, *operands)
    if node.fn is Fn.LOOKUP:
        return lookup(operands[0], node.value, node.dtype)
    if (exponent := _whole_exponent(node)) is not None:
        return _multiplied(operands[0], exponent)
    if node.fn in (Fn.MIN, Fn.MAX):
        for literal, other in ((1, 0), (0, 1)):
            if _number(node.operands[literal]) is not None:
                pick = minimum if node.fn is Fn.MIN else maximum
                return pick(operands[other], operands[literal])
    if node.fn is Fn.POW and node.dtype == FLOAT32 and _number(node.operands[1]) == 0.5:
        return maths.sqrt(operands[0])
    return _rules(node)[node.fn](*operands)
