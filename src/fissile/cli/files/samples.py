"""Inputs for a model when the user gives none."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fissile.formats.load import resolve_shapes
from fissile.formats.source import Source, TensorInfo
from fissile.ir.types import Array, Shape


def random_feeds(source: Source, shapes: Mapping[str, Shape], seed: int = 0) -> dict[str, Array]:
    """`shapes` may leave out the inputs whose sizes the model tells."""
    generator = np.random.default_rng(seed)
    return {
        name: np.asarray(_random(generator, source.inputs[name], shape), source.inputs[name].dtype)
        for name, shape in resolve_shapes(source, shapes).items()
    }


def _random(generator: np.random.Generator, info: TensorInfo, shape: Shape) -> Array:
    if info.dtype.kind not in "iub":
        return generator.standard_normal(shape, np.float32)
    if info.dtype.kind != "b" and (info.quantization or info.dtype.itemsize == 1):
        limits = np.iinfo(info.dtype)
        return generator.integers(limits.min, limits.max, shape, info.dtype, endpoint=True)
    # Wide integers are indices or masks, and these two are in range for nearly all of them.
    return generator.integers(0, 1, shape, endpoint=True)
