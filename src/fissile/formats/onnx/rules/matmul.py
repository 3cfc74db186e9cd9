"""Matrix products."""

from __future__ import annotations

from fissile.formats.onnx.registry import rule
from fissile.formats.onnx.tracer import Tracer
from fissile.ir.graph import Value
from fissile.ir.op import require
from fissile.ir.types import FLOAT64
from fissile.ops.lines import Determinant


@rule("MatMul")
def matmul(b: Tracer, x: Value, y: Value) -> Value:
    return b.matmul(x, y)


@rule("Gemm")
def gemm(
    b: Tracer,
    x: Value,
    y: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    fits = y.rank == 2 and (x.rank == 2 or b.opset >= 29)
    require(fits, f"it needs two matrices, not {x.type} and {y.type}")
    left = b.move_axis(x, -1, -2) if transA and x.rank > 1 else x
    right = b.transpose(y, (1, 0)) if transB else y
    product = scaled(b, b.matmul(left, right), alpha)
    if bias is None or beta == 0:
        return product
    result = b.add(product, scaled(b, bias, beta))
    require(result.shape == product.shape, f"the bias {bias.type} does not suit {product.type}")
    return result


def scaled(b: Tracer, x: Value, factor: float) -> Value:
    wide = x.dtype if x.dtype.kind == "f" else FLOAT64
    return x if factor == 1 else b.map(lambda v: (v.cast(wide) * factor).cast(x.dtype), x)


@rule("Det")
def determinant(b: Tracer, x: Value) -> Value:
    return b.apply(Determinant(), x)
