"""Changes of element type."""

from __future__ import annotations

from fissile.errors import UnsupportedError
from fissile.formats.onnx.registry import rule
from fissile.formats.onnx.tensors import (
    element_type,
    is_native,
    working_type,
)
from fissile.formats.onnx.tracer import Tracer
from fissile.ir.graph import Value
from fissile.ir.types import DType


@rule("Cast")
def cast(b: Tracer, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _converted(b, x, element_type(to), saturate, round_mode)


@rule("CastLike")
def cast_like(
    b: Tracer, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return _converted(b, x, like.dtype, saturate, round_mode)


def _converted(b: Tracer, x: Value, dtype: DType, saturate: int, round_mode: str) -> Value:
    if not is_native(working_type(dtype)):
        raise UnsupportedError(f"a cast to {dtype} is not supported")
    return x if x.dtype == dtype else b.map(lambda v: v.cast(dtype).cast(working_type(dtype)), x)
