"""Normalisations and softmax."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod

from fissile.errors import UnsupportedError
from fissile.formats.onnx.registry import rule
from fissile.formats.onnx.rules.casts import converted
from fissile.formats.onnx.tensors import element_type
from fissile.formats.onnx.tracer import Tracer
from fissile.ir.graph import Value
from fissile.ir.op import require
from fissile.ops.builder import resolve_axis
from fissile.ops.expression import Fn, call, select
from fissile.ops.local_response import local_response
from fissile.ops.normalize import Normalize
from fissile.ops.softmax import Softmax


@rule("Softmax")
def softmax(b: Tracer, x: Value, *, axis: int | None = None) -> Value:
    return b.apply(Softmax(_softmax_axes(b, x, axis)), x)


@rule("LogSoftmax")
def log_softmax(b: Tracer, x: Value, *, axis: int | None = None) -> Value:
    return b.apply(Softmax(_softmax_axes(b, x, axis), log=True), x)


def _softmax_axes(b: Tracer, x: Value, axis: int | None) -> tuple[int, ...]:
    if b.opset >= 13:
        return (resolve_axis(-1 if axis is None else axis, x.rank),)
    return _axes_from(x, 1 if axis is None else axis)


def _axes_from(x: Value, axis: int) -> tuple[int, ...]:
    return tuple(range(resolve_axis(axis, x.rank), x.rank))


@rule("Hardmax")
def hardmax(b: Tracer, x: Value, *, axis: int | None = None) -> Value:
    axes = _softmax_axes(b, x, axis)
    first, stop = axes[0], axes[-1] + 1
    rows = b.reshape(x, (*x.shape[:first], prod(x.shape[first:stop]), *x.shape[stop:]))
    winner, at = b.reduce("argmax", rows, first), b.positions(rows.shape, first)
    return b.reshape(b.map(lambda i, j: call(Fn.EQUAL, i, j).cast(x.dtype), winner, at), x.shape)


@rule("BatchNormalization")
def batch_normalization(
    b: Tracer,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    is_test: int = 1,
) -> list[Value]:
    if not is_test:
        raise UnsupportedError("is_test=0 is not supported")
    # Without `spatial`, every position has statistics of its own.
    flat = x if spatial and x.rank > 1 else b.flatten(x)
    scale, bias, mean, variance = (b.cast(v, x.dtype) for v in (scale, bias, mean, variance))
    running = []
    if training_mode:
        axes = (0, *range(2, flat.rank))
        centre = b.reduce("mean", flat, axes)
        spread = b.reduce("mean", b.map(lambda v, m: (v - m) * (v - m), flat, centre), axes)
        running = [
            b.map(lambda u, v: u * momentum + v * (1 - momentum), old, b.reshape(new, old.shape))
            for old, new in ((mean, centre), (variance, spread))
        ]
        mean, variance = centre, spread
    return [b.reshape(b.batch_norm(flat, scale, bias, mean, variance, epsilon), x.shape), *running]


@rule("LayerNormalization")
def layer_normalization(
    b: Tracer,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    op = Normalize(_axes_from(x, axis), epsilon)
    y = affine(b, b.apply(op, x), scale, bias)
    if b.output_count == 1:
        return [y]
    return [y, *(converted(b, v, element_type(stash_type)) for v in statistics(b, op, x))]


def statistics(b: Tracer, op: Normalize, x: Value) -> tuple[Value, Value]:
    """The mean that `op` subtracts from `x`, and the inverse deviation that it multiplies by."""
    mean = b.reduce("mean", x, op.axes)
    if not op.centre:
        return b.full(mean.shape, 0, x.dtype), op.inverse_deviation(b, x)
    return mean, op.inverse_deviation(b, b.sub(x, mean))


@rule("RMSNormalization")
@rule("SimplifiedLayerNormalization")
def rms_normalization(
    b: Tracer, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    op = Normalize(_axes_from(x, axis), epsilon, centre=False)
    y = b.typed(b.mul(b.cast(b.apply(op, x), scale.dtype), scale), b.model_type(scale))
    if b.output_count == 1:
        return [y]
    return [y, converted(b, op.inverse_deviation(b, x), element_type(stash_type))]


@rule("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    b: Tracer, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    """ONNX's own body subtracts the squared mean from the mean square, which cancels."""
    over = axes or None
    rough = b.sub(x, b.reduce("mean", x, over))
    centred = b.sub(rough, b.reduce("mean", rough, over))  # what rounding left of a large mean
    variance = b.reduce("mean", b.mul(centred, centred), over)
    return b.map(lambda v, spread: v / (call(Fn.SQRT, spread) + epsilon), centred, variance)


@rule("InstanceNormalization")
def instance_normalization(
    b: Tracer, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    y = b.apply(Normalize(_axes_from(x, 2), epsilon), x)
    scale, bias = _per_channel(b, scale, x), _per_channel(b, bias, x)
    # PyTorch spells a group normalisation so, with the real scale and bias after a reshape.
    return y if _is_all(scale, 1) and _is_all(bias, 0) else affine(b, y, scale, bias)


def _is_all(x: Value, number: float) -> bool:
    return x.constant is not None and bool((x.array == number).all())


@rule("GroupNormalization")
def group_normalization(
    b: Tracer,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    require(num_groups > 0 and x.shape[1] % num_groups == 0, "the groups must divide the channels")
    groups = b.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    y = b.apply(Normalize(_axes_from(groups, 2), epsilon), groups)
    # Before opset 21 there is one scale for each group, and since then one for each channel.
    if scale.type.size != num_groups:
        y = b.reshape(y, x.shape)
    return b.reshape(affine(b, y, _per_channel(b, scale, y), _per_channel(b, bias, y)), x.shape)


@rule("LpNormalization")
def lp_normalization(b: Tracer, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    require(p in (1, 2), "p must be 1 or 2")
    if p == 1:
        norm = b.reduce("sum", b.map(partial(call, Fn.ABS), x), axis)
    else:
        norm = b.map(partial(call, Fn.SQRT), b.reduce("sum_squares", x, axis))
    return b.map(lambda v, n: select(call(Fn.EQUAL, n, 0), 0, v / n), x, norm)


@rule("LRN")
def local_response_normalization(
    b: Tracer, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    require(size > 0 and x.rank > 1, "it needs channels, and a positive size")
    return local_response(b, x, 1, ((size - 1) // 2, size // 2), bias, alpha / size, beta)


def affine(b: Tracer, x: Value, scale: Value, bias: Value | None) -> Value:
    y = b.mul(x, scale) if bias is None else b.map(lambda v, s, t: v * s + t, x, scale, bias)
    require(y.shape == x.shape, f"its scale and bias do not suit {x.type}")
    return y


def _per_channel(b: Tracer, values: Value, x: Value) -> Value:
    return b.reshape(values, (x.shape[1], *[1] * (x.rank - 2)))
