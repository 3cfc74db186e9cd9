"""Expressions as vector instructions."""

from __future__ import annotations

import operator
from collections.abc import Callable

from fissile.ops.expression import Expr, Fn
from fissile.targets.cpu.dsl import Code, Val, maximum, minimum, select
from fissile.targets.cpu.machine import Machine

_RULES: dict[Fn, Callable[..., Val]] = {
    Fn.SELECT: select,
    Fn.ADD: operator.add,
    Fn.SUB: operator.sub,
    Fn.MUL: operator.mul,
    Fn.MIN: minimum,
    Fn.MAX: maximum,
}


def can_lower(body: Expr, machine: Machine) -> bool:
    return all(node.fn in (Fn.ARGUMENT, Fn.LITERAL, *_RULES) for node in body.walk())


def expression_cycles(body: Expr) -> float:
    """About what one vector costs."""
    return sum(0.5 for node in body.walk() if node.fn is not Fn.LITERAL)


def lower(body: Expr, argument: Callable[[int], Val], code: Code, lanes: int) -> Val:
    """`argument` gives the value of each argument that `body` uses, once."""
    known: dict[Expr, Val] = {}
    for node in body.walk():
        if node.fn is Fn.ARGUMENT:
            known[node] = argument(node.value)
        elif node.fn is Fn.LITERAL:
            known[node] = code.constant(node.value, node.dtype, lanes)
        else:
            known[node] = _RULES[node.fn](*(known[x] for x in node.operands))
    return known[body]
