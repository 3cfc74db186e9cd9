"""Knows the functions that TFLite has one operator for, however many nodes compute them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any, NamedTuple

from fissile.ir.graph import Node, Value
from fissile.ir.types import FLOAT32
from fissile.ops.elementwise import Map
from fissile.ops.expression import Expr, Fn, argument, call, select
from fissile.ops.formulas import erf_gelu, tanh_gelu

MOST_NODES = 10
MOST_PARTS = 40


class Function(NamedTuple):
    kind: str
    options: dict[str, Any]


_DECOMPOSITIONS: tuple[tuple[Function, Callable[[Expr], Expr]], ...] = (
    (Function("HARD_SWISH", {}), lambda x: x * (x + 3).clip(0, 6) / 6),
    (Function("HARD_SWISH", {}), lambda x: x * (x / 6 + 0.5).clip(0, 1)),
    (Function("GELU", {}), erf_gelu),
    (Function("GELU", {"approximate": True}), tanh_gelu),
    (Function("ELU", {}), lambda x: select(x < 0, call(Fn.EXP, x) - 1, x)),
)


@cache
def _functions() -> dict[Hashable, Function]:
    return {
        _canonical(formula(argument(0, FLOAT32))): function for function, formula in _DECOMPOSITIONS
    }


def match_function(node: Node) -> tuple[Function, Value] | None:
    """The function whose last step `node` is, and its argument."""
    if node.output.dtype != FLOAT32:
        return None
    for x in _sources(node):
        body = _inlined(node.output, x, MOST_NODES)
        if body is not None and (function := _functions().get(_canonical(body))):
            return function, x
    return None


def _sources(node: Node) -> Iterator[Value]:
    step: Node | None = node
    for _ in range(MOST_NODES):
        if step is None or not isinstance(step.op, Map):
            return
        yield step.inputs[0]
        step = step.inputs[0].producer


def _inlined(y: Value, x: Value, depth: int) -> Expr | None:
    """`y` as a small expression of `x` alone."""
    if y is x:
        return argument(0, x.dtype)
    node = y.producer
    if not depth or node is None or not isinstance(node.op, Map) or y.shape != x.shape:
        return None
    operands = []
    for value in node.inputs:
        if (operand := _inlined(value, x, depth - 1)) is None:
            return None
        operands.append(operand)
    body = node.op.body.substitute(operands)
    return body if body.size <= MOST_PARTS else None


def _canonical(expr: Expr) -> Hashable:
    """Equal for expressions that differ only in how their sums and products are arranged."""
    if expr.fn is Fn.LITERAL:
        return _rounded(expr.value)
    if expr.fn is Fn.ADD:
        return Fn.ADD, frozenset(Counter(map(_canonical, expr.operands)).items())
    gain, factors = _factors(expr)
    if factors != [expr]:
        if len(factors) == 1 and _rounded(gain) == _rounded(1):
            return _canonical(factors[0])
        return _rounded(gain), frozenset(Counter(map(_canonical, factors)).items())
    return expr.fn, expr.dtype, tuple(map(_canonical, expr.operands))


def _factors(expr: Expr) -> tuple[float, list[Expr]]:
    if expr.fn is Fn.LITERAL:
        return expr.value, []
    if expr.fn is Fn.MUL:
        (first, left), (second, right) = map(_factors, expr.operands)
        return first * second, left + right
    if expr.fn is Fn.DIV and expr.operands[1].fn is Fn.LITERAL and expr.operands[1].value:
        gain, factors = _factors(expr.operands[0])
        return gain / expr.operands[1].value, factors
    return 1.0, [expr]


def _rounded(number: float) -> str:
    return f"{number:.5g}"
