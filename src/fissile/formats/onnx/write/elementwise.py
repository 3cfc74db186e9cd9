"""A `Map`'s expression as ONNX nodes: activations and quantisation by name, the rest one by one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from fissile.formats.onnx.write.emitter import Emitter, Tensor, integers, writes
from fissile.formats.onnx.write.functions import write_function
from fissile.ir.graph import Value
from fissile.ir.types import FLOAT32, INT8, INT32, UINT8, Array, DType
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
        return _quantize(expr)
    activation = _hard_swish(expr) or _hard_sigmoid(expr) or _clip(expr)
    return activation or _leaky_relu(expr, inputs) or _dequantize(expr)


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


def _quantize(expr: Expr) -> Idiom | None:
    bounded = _between(expr.operands[0]) if expr.fn is Fn.CAST else None
    if expr.dtype not in (INT8, UINT8) or bounded is None or bounded[0].dtype != FLOAT32:
        return None
    steps, zero = _with_literal(bounded[0], Fn.ADD) or (bounded[0], 0.0)
    limits = np.iinfo(expr.dtype)
    if steps.fn is not Fn.ROUND or bounded[1:] != (limits.min, limits.max):
        return None
    real, scale = steps.operands[0], 1.0
    if real.fn is Fn.DIV and real.operands[1].fn is Fn.LITERAL:
        real, scale = real.operands[0], real.operands[1].value
    return _on_grid("QuantizeLinear", real, scale, zero, expr.dtype)


def _dequantize(expr: Expr) -> Idiom | None:
    scaled = _with_literal(expr, Fn.MUL)
    steps = scaled[0].operands[0] if scaled and scaled[0].fn is Fn.CAST else None
    if scaled is None or steps is None or steps.fn is not Fn.SUB or steps.dtype != INT32:
        return None
    wide, zero = steps.operands
    if wide.fn is not Fn.CAST or zero.fn is not Fn.LITERAL:
        return None
    stored = wide.operands[0]
    return _on_grid("DequantizeLinear", stored, scaled[1], zero.value, stored.dtype)


def _on_grid(op_type: str, x: Expr, scale: float, zero: float, dtype: DType) -> Idiom | None:
    if dtype not in (INT8, UINT8) or not 0 < scale < np.inf:
        return None
    if zero not in range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1):
        return None
    return op_type, [x, np.array(scale, FLOAT32), np.array(zero, dtype)], {}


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
