"""ONNX Runtime's own quantised ops, spelt in floats. `fold_quantization` makes them integer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from fissile.formats.onnx.geometry import geometry, with_ceil_mode
from fissile.formats.onnx.registry import MICROSOFT, rule
from fissile.formats.onnx.rules.matmul import gemm
from fissile.formats.onnx.rules.pool import global_average_pool
from fissile.formats.onnx.rules.quantized import dequantize_linear, quantize_linear
from fissile.formats.onnx.tracer import Tracer
from fissile.ir.graph import Value
from fissile.ir.types import FLOAT32, Shape
from fissile.ops.builder import resolve_axis
from fissile.ops.expression import Fn, call
from fissile.ops.formulas import leaky
from fissile.ops.pool import AveragePool
from fissile.ops.softmax import Softmax


def _like(b: Tracer, y: Value, scale: Value, zero: Value | None, x: Value) -> Value:
    return quantize_linear(b, y, scale, zero or b.constant(0, x.dtype))


def _qlinear_binary(
    fn: Fn,
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y: Value,
    y_scale: Value,
    y_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    reals = dequantize_linear(b, x, x_scale, x_zero), dequantize_linear(b, y, y_scale, y_zero)
    return _like(b, b.map(partial(call, fn), *reals), scale, zero, x)


rule("QLinearAdd", domain=MICROSOFT)(partial(_qlinear_binary, Fn.ADD))
rule("QLinearMul", domain=MICROSOFT)(partial(_qlinear_binary, Fn.MUL))


@rule("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    return _like(b, b.sigmoid(dequantize_linear(b, x, x_scale, x_zero)), scale, zero, x)


@rule("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    y = b.map(lambda v: leaky(v, alpha), dequantize_linear(b, x, x_scale, x_zero))
    return _like(b, y, scale, zero, x)


@rule("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    at = resolve_axis(axis, x.rank)
    op = Softmax((at,) if opset >= 13 else tuple(range(at, x.rank)))
    return _like(b, b.apply(op, dequantize_linear(b, x, x_scale, x_zero)), scale, zero, x)


@rule("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    scale: Value,
    zero: Value,
    *,
    channels_last: int = 0,
) -> Value:
    real = dequantize_linear(b, b.move_axis(x, -1 if channels_last else 1, 1), x_scale, x_zero)
    y = _like(b, global_average_pool(b, real), scale, zero, x)
    return b.move_axis(y, 1, -1 if channels_last else 1)


@rule("QLinearAveragePool", domain=MICROSOFT)
def qlinear_average_pool(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    kernel_shape: Shape,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    real = dequantize_linear(b, b.move_axis(x, -1 if channels_last else 1, 1), x_scale, x_zero)
    window = geometry(real.shape[2:], kernel_shape, auto_pad, pads, strides, ())
    if ceil_mode:
        window = with_ceil_mode(window, real.shape[2:], kernel_shape)
    # Unlike AveragePool, this op also counts the taps that ceil_mode lets overhang the padding.
    counted = window.pads if count_include_pad else ((0, 0),) * len(kernel_shape)
    y = b.apply(AveragePool(*window, kernel_shape, counted), real)
    return b.move_axis(_like(b, y, scale, zero, x), 1, -1 if channels_last else 1)


@rule("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(b: Tracer, scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    inputs = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    joined = b.concat([dequantize_linear(b, *triple) for triple in inputs], axis)
    return quantize_linear(b, joined, scale, zero)


@rule("QGemm", domain=MICROSOFT)
def qgemm(
    b: Tracer,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    left = dequantize_linear(b, x, x_scale, x_zero)
    right = dequantize_linear(b, w, w_scale, w_zero, axis=0 if transB else 1)
    offset = bias and b.mul(b.cast(bias, FLOAT32), b.mul(x_scale, w_scale))
    y = gemm(b, left, right, offset, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _like(b, y, scale, zero, x) if scale else y
