"""A `Map`'s expression as ONNX nodes: activations by their names, and the rest one by one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from fissile.formats.onnx.write.emitter import Emitter, Tensor, integers, writes
from fissile.formats.onnx.write.functions import write_function
from fissile.ir.graph import Value
from fissile.ir.types import FLOAT32, Array
from fissile.ops.elementwise import Map, broadcast_shape
from fissile.ops.expression import Expr, Fn

Idiom: TypeAlias = tuple[str, Sequence[Expr | Array | None], dict[str, float]]
"""An ONNX op, its inputs and its attributes."""


@writes(Map)
def elementwise(out: Emitter, op: Map, *inputs: Value) -> Tensor:
    result = write_expression(out, op.body, inputs)
    read = [inputs[expr.value].shape for expr in op.body.walk() if expr.fn is Fn.ARGUMENT]
    shape = op.infer(*(x.type for x in inputs)).shape
    if (broadcast_shape(read) if read else ()) == shape:
        return result
    return out.op("Expand", result, integers(shape))


def write_expression(out: Emitter, body: Expr, inputs: Sequence[Value]) -> Tensor:
    order = list(body.walk())
    idioms = {expr: found for expr in order if (found := _idiom(expr, inputs))}
    wanted = {body}
    for expr in reversed(order):
        if expr in wanted:
            operands = idioms[expr][1] if expr in idioms else expr.operands
            wanted.update(x for x in operands if isinstance(x, Expr))

    known: dict[Expr, Tensor | Array] = {}
    for expr in filter(wanted.__contains__, order):
        if expr in idioms:
            op_type, operands, attributes = idioms[expr]
            given = (known[x] if isinstance(x, Expr) else x for x in operands)
            known[expr] = out.op(op_type, *given, dtype=expr.dtype, **attributes)
        elif expr.fn is Fn.LITERAL:
            known[expr] = np.array(expr.value, expr.dtype)
        elif expr.fn is Fn.ARGUMENT:
            x = inputs[expr.value]
            known[expr] = out.tensor(x) if x.constant is None else x.array
        else:
            known[expr] = write_function(out, expr, [known[x] for x in expr.operands])
    return out.tensor(known[body])


def _idiom(expr: Expr, inputs: Sequence[Value]) -> Idiom | None:
    if expr.dtype != FLOAT32:
        return None
    matchers: tuple[Callable[[Expr], Idiom | None], ...] = (_hard_swish, _hard_sigmoid, _clip)
    found = (match(expr) for match in matchers)
    return next(filter(None, found), None) or _leaky_relu(expr, inputs)


def _with_literal(expr: Expr, fn: Fn) -> tuple[Expr, float] | None:
    """`x` and `n`, if this is `fn` of an expression and a number, in either order."""
    if expr.fn is fn:
        for x, n in (expr.operands, expr.operands[::-1]):
            if n.fn is Fn.LITERAL and x.fn is not Fn.LITERAL and not np.isnan(n.value):
                return x, float(n.value)
    return None


def _between(expr: Expr) -> tuple[Expr, float, float] | None:
    upper = _with_literal(expr, Fn.MIN)
    lower = _with_literal(upper[0], Fn.MAX) if upper else None
    return (lower[0], lower[1], upper[1]) if upper and lower and lower[1] <= upper[1] else None


def _clip(expr: Expr) -> Idiom | None:
    if bounded := _between(expr):
        return "Clip", [bounded[0], *(np.array(n, expr.dtype) for n in bounded[1:])], {}
    lower = _with_literal(expr, Fn.MAX)
    return ("Relu", [lower[0]], {}) if lower and lower[1] == 0 else None


def _hard_sigmoid(expr: Expr) -> Idiom | None:
    bounded = _between(expr)
    shifted = _with_literal(bounded[0], Fn.ADD) if bounded and bounded[1:] == (0, 1) else None
    scaled = _with_literal(shifted[0], Fn.MUL) if shifted else None
    if shifted and scaled:
        return "HardSigmoid", [scaled[0]], {"alpha": scaled[1], "beta": shifted[1]}
    return None


def _hard_swish(expr: Expr) -> Idiom | None:
    if expr.fn is Fn.MUL:
        for x, gate in (expr.operands, expr.operands[::-1]):
            slope = {"alpha": float(np.float32(1 / 6)), "beta": 0.5}
            if _hard_sigmoid(gate) == ("HardSigmoid", [x], slope):
                return "HardSwish", [x], {}
    return None


def _leaky_relu(expr: Expr, inputs: Sequence[Value]) -> Idiom | None:
    if expr.fn is not Fn.SELECT:
        return None
    condition, scaled, x = expr.operands
    if condition != (x < 0) or scaled.fn is not Fn.MUL or scaled.operands[0] != x:
        return None
    slope = scaled.operands[1]
    if slope.fn is Fn.LITERAL:
        return "LeakyRelu", [x], {"alpha": float(slope.value)}
    # PRelu's slope may be broadcast, but its input may not.
    read = [inputs[leaf.value].shape for leaf in x.walk() if leaf.fn is Fn.ARGUMENT]
    fills = read and broadcast_shape(read) == broadcast_shape([value.shape for value in inputs])
    return ("PRelu", [x, slope], {}) if fills else None
