"""Changes of element type."""

from __future__ import annotations

from fissile.errors import UnsupportedError
from fissile.formats.onnx.registry import rule
from fissile.formats.onnx.tensors import element_type, working_type
from fissile.formats.onnx.tracer import Tracer
from fissile.ir.graph import Value
from fissile.ir.op import require
from fissile.ir.types import FLOAT32, DType
from fissile.ops.convert import Convert, Reinterpret, Rounding


@rule("Cast", since=6)
def cast(b: Tracer, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(b, x, element_type(to), saturate, round_mode)


@rule("CastLike")
def cast_like(
    b: Tracer, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return converted(b, x, like.dtype, saturate, round_mode)


def converted(
    b: Tracer, x: Value, dtype: DType, saturate: int = 1, round_mode: str = "up"
) -> Value:
    """`x` as the working type of `dtype`."""
    require(round_mode.upper() in Rounding.__members__, f"{round_mode!r} is not a way to round")
    if dtype.name.startswith("float8") and x.dtype != dtype:
        return b.apply(Convert(dtype, bool(saturate), Rounding[round_mode.upper()]), x)
    # 16-bit floats are computed in float32. Only a cast there and straight back asks to round.
    return b.cast(b.cast(x, dtype) if b.is_recast else x, working_type(dtype))


@rule("BitCast")
def bit_cast(b: Tracer, x: Value, *, to: int) -> Value:
    dtype = element_type(to)
    if x.dtype == FLOAT32 and dtype.itemsize == 2:
        raise UnsupportedError("16-bit floats are computed in float32, so their bits are not kept")
    return b.cast(b.apply(Reinterpret(dtype), x), working_type(dtype))
