"""Normal noise. A graph is a pure function, so each node draws once, for all runs."""

from __future__ import annotations

import zlib

import numpy as np

from fissile.formats.onnx.registry import rule
from fissile.formats.onnx.tensors import element_type, working_type
from fissile.formats.onnx.tracer import Tracer
from fissile.ir.graph import Value
from fissile.ir.limits import check_constant
from fissile.ir.types import Shape, TensorType


@rule("RandomNormal")
def random_normal(
    b: Tracer,
    *,
    shape: Shape,
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _noise(b, TensorType(shape, working_type(element_type(dtype))), mean, scale, seed)


@rule("RandomNormalLike")
def random_normal_like(
    b: Tracer,
    x: Value,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    result = x.dtype if dtype is None else working_type(element_type(dtype))
    return _noise(b, TensorType(x.shape, result), mean, scale, seed)


def _noise(b: Tracer, type: TensorType, mean: float, scale: float, seed: float | None) -> Value:
    check_constant(type, "its result")
    generator = np.random.default_rng(zlib.crc32(repr((seed, next(b.draws))).encode()))
    return b.constant(generator.normal(mean, scale, type.shape), type.dtype)
