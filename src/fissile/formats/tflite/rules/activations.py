"""Elementwise functions of one tensor. For quantised tensors they become tables."""

from __future__ import annotations

from collections.abc import Callable

from fissile.formats.tflite.conventions import is_quantized
from fissile.formats.tflite.registry import rule
from fissile.formats.tflite.tables import RELU_RANGES, table_steps
from fissile.ir.graph import Value
from fissile.ir.op import require
from fissile.ir.types import TensorType
from fissile.ops.builder import Builder
from fissile.ops.expression import Expr, Fn, call, select
from fissile.ops.formulas import erf_gelu, leaky, tanh_gelu
from fissile.ops.integer.grid import Grid
from fissile.ops.integer.lookup import tabulate

_DIRECT = {
    name: Fn[name]
    for name in ("ABS", "NEG", "SQRT", "EXP", "LOG", "TANH", "SIN", "COS", "FLOOR", "CEIL", "ROUND")
} | {"LOGISTIC": Fn.SIGMOID, "LOGICAL_NOT": Fn.NOT}


_COMPOUND: dict[str, Callable[[Expr, float], Expr]] = {
    "RSQRT": lambda x, _: 1 / call(Fn.SQRT, x),
    "SQUARE": lambda x, _: x * x,
    "SIGN": lambda x, _: (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype),
    "ELU": lambda x, _: select(x < 0, call(Fn.EXP, x) - 1, x),
    "HARD_SWISH": lambda x, _: x * (x + 3).clip(0, 6) * (1 / 6),
    "LEAKY_RELU": leaky,
    "GELU": lambda x, approximate: tanh_gelu(x) if approximate else erf_gelu(x),
}

_ON_INTEGERS = ("ABS", "NEG", "SQUARE", "SIGN", "LOGICAL_NOT", *RELU_RANGES)


@rule(*_DIRECT, *_COMPOUND, *RELU_RANGES)
def unary(
    b: Builder,
    x: Value,
    *,
    kind: str,
    out: TensorType,
    alpha: float = 0.0,
    approximate: bool = False,
) -> Value:
    parameter = alpha if kind == "LEAKY_RELU" else float(approximate)

    def function(v: Expr) -> Expr:
        if kind in RELU_RANGES:
            return v.clip(*RELU_RANGES[kind])
        return call(_DIRECT[kind], v) if kind in _DIRECT else _COMPOUND[kind](v, parameter)

    if not is_quantized(x):
        suits = x.dtype.kind == "f" or kind in _ON_INTEGERS
        require(
            suits and (x.dtype.kind == "b") == (kind == "LOGICAL_NOT"), f"it takes no {x.dtype}"
        )
        return b.map(function, x)
    grid = Grid.of(out).within(*RELU_RANGES.get(kind, (None, None)))
    steps = table_steps(kind, function, parameter, Grid.of(x.type), grid)
    return tabulate(b, x, steps, grid, kind, parameter)
