"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from fissile.formats.onnx.registry import rule
from fissile.formats.onnx.rules.arithmetic import in_floats
from fissile.formats.onnx.tracer import Tracer
from fissile.formats.recipes import accumulated
from fissile.ir.graph import Value
from fissile.ir.types import FLOAT64
from fissile.ops.builder import resolve_axis
from fissile.ops.elementwise import Map
from fissile.ops.expression import Fn, argument, call, select
from fissile.ops.reduce import Reduce, Reduction
from fissile.ops.softmax import log_of_powers

Fold: TypeAlias = Callable[[Tracer, Value, tuple[int, ...], bool], Value]


def _fold(kind: str, b: Tracer, x: Value, axes: tuple[int, ...], keep_dims: bool) -> Value:
    if axes:
        return b.reduce(kind, x, axes, keep_dims=keep_dims)
    return b.mul(x, x) if kind == "sum_squares" else x


def _as_floats(b: Tracer, x: Value) -> Value:
    """For a sum that could pass the range of integers although the result does not."""
    return x if x.dtype.kind == "f" else b.cast(x, FLOAT64)


def _l1(b: Tracer, x: Value, axes: tuple[int, ...], keep_dims: bool) -> Value:
    return _fold("sum", b, b.map(partial(call, Fn.ABS), x), axes, keep_dims)


def _l2(b: Tracer, x: Value, axes: tuple[int, ...], keep_dims: bool) -> Value:
    squares = _fold("sum_squares", b, _as_floats(b, x), axes, keep_dims)
    return b.cast(in_floats(b, Fn.SQRT, squares), x.dtype)


def _log_sum(b: Tracer, x: Value, axes: tuple[int, ...], keep_dims: bool) -> Value:
    return in_floats(b, Fn.LOG, _fold("sum", b, x, axes, keep_dims))


def _log_sum_exp(b: Tracer, x: Value, axes: tuple[int, ...], keep_dims: bool) -> Value:
    wide = _as_floats(b, x)
    largest = _fold("max", b, wide, axes, True)
    shift = b.map(lambda m: select(call(Fn.ABS, m) < math.inf, m, 0), largest)
    folded = tuple(sorted({resolve_axis(axis, x.rank) for axis in axes}))
    logs = log_of_powers(b, b.sub(wide, shift), folded, keep_dims)
    return b.cast(b.add(logs, b.reshape(shift, logs.shape)), x.dtype)


@rule("Log")
def log(b: Tracer, x: Value) -> Value:
    """A log-sum-exp that is spelt out is computed as carefully as ReduceLogSumExp."""
    total = x.producer
    if total and isinstance(total.op, Reduce) and total.op.kind is Reduction.SUM:
        powers = total.inputs[0].producer
        if powers and powers.op == Map(call(Fn.EXP, argument(0, x.dtype))):
            return _log_sum_exp(b, powers.inputs[0], total.op.axes, total.op.keep_dims)
    return in_floats(b, Fn.LOG, x)


_FOLDS: dict[str, Fold] = {
    "ReduceL1": _l1,
    "ReduceL2": _l2,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": partial(_fold, "max"),
    "ReduceMean": partial(_fold, "mean"),
    "ReduceMin": partial(_fold, "min"),
    "ReduceProd": partial(_fold, "product"),
    "ReduceSum": partial(_fold, "sum"),
    "ReduceSumSquare": partial(_fold, "sum_squares"),
}


def _reduction(
    fold: Fold,
    b: Tracer,
    x: Value,
    chosen: Value | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    given = () if chosen and not chosen.type.size else b.integers(chosen or axes)
    everything = () if noop_with_empty_axes else tuple(range(x.rank))
    return fold(b, x, given or everything, bool(keepdims))


def _arg_reduction(
    kind: Reduction,
    b: Tracer,
    x: Value,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Value:
    axes = (resolve_axis(axis, x.rank),)
    return b.apply(Reduce(kind, axes, bool(keepdims), bool(select_last_index)), x)


def _accumulation(
    fn: Fn, b: Tracer, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    return accumulated(b, fn, x, b.number(axis), exclusive=bool(exclusive), reverse=bool(reverse))


rule("CumSum")(partial(_accumulation, Fn.ADD))
rule("CumProd")(partial(_accumulation, Fn.MUL))
for _op_type, _how in _FOLDS.items():
    rule(_op_type)(partial(_reduction, _how))
rule("ArgMax")(partial(_arg_reduction, Reduction.ARGMAX))
rule("ArgMin")(partial(_arg_reduction, Reduction.ARGMIN))
