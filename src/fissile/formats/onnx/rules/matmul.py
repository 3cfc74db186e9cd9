"""Matrix products."""

from __future__ import annotations

from fissile.formats.onnx.registry import rule
from fissile.formats.onnx.tracer import Tracer
from fissile.ir.graph import Value
from fissile.ir.op import require
from fissile.ir.types import FLOAT64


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
    require(x.rank == y.rank == 2, f"it needs two matrices, not {x.type} and {y.type}")
    left = b.transpose(x, (1, 0)) if transA else x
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
