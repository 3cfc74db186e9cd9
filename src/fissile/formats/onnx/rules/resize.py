"""Resizing."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fissile.errors import UnsupportedError
from fissile.formats.onnx.registry import rule
from fissile.formats.onnx.tracer import Tracer
from fissile.ir.graph import Value
from fissile.ir.op import require
from fissile.ir.types import FLOAT32
from fissile.ops.builder import resolve_axis
from fissile.ops.resize import Coordinates, Interpolation, Resize, Sampling

_NEAREST = {
    "round_prefer_floor": Interpolation.ROUND_DOWN,
    "round_prefer_ceil": Interpolation.ROUND_UP,
    "floor": Interpolation.FLOOR,
    "ceil": Interpolation.CEIL,
}
_BLENDS = {"linear": Interpolation.LINEAR, "cubic": Interpolation.CUBIC}
_COORDINATES = {
    "half_pixel": Coordinates.HALF_PIXEL,
    "pytorch_half_pixel": Coordinates.HALF_PIXEL,
    "half_pixel_symmetric": Coordinates.HALF_PIXEL_SYMMETRIC,
    "align_corners": Coordinates.ALIGN_CORNERS,
    "asymmetric": Coordinates.ASYMMETRIC,
    "tf_half_pixel_for_nn": Coordinates.PIXEL_CENTRE,
}


@rule("Upsample", since=7)
@rule("Resize", since=10)
def upsample(
    b: Tracer,
    x: Value,
    factors: Value | None = None,
    *,
    mode: str = "nearest",
    scales: Sequence[float] = (),
) -> Value:
    given = b.known(factors).tolist() if factors else scales
    require(mode in ("nearest", "linear", "bilinear"), f"{mode!r} is not a way to resize")
    require(len(given) == x.rank, "it needs one scale for each axis")
    axes = []
    for extent, scale in zip(x.shape, given, strict=True):
        nearest = Interpolation.FLOOR if scale >= 1 else Interpolation.CEIL
        how = nearest if mode == "nearest" else Interpolation.LINEAR
        axes.append(Sampling(extent, _scaled(extent, scale), scale, how, Coordinates.ASYMMETRIC))
    return _resized(b, x, axes)


@rule("Resize", since=11)
def resize(
    b: Tracer,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    how = _NEAREST.get(nearest_mode) if mode == "nearest" else _BLENDS.get(mode)
    where = _COORDINATES.get(coordinate_transformation_mode)
    if how is None or where is None:
        raise UnsupportedError(
            f"the modes {mode!r}, {nearest_mode!r} and {coordinate_transformation_mode!r} "
            "are not supported together"
        )
    chosen = [resolve_axis(axis, x.rank) for axis in axes or range(x.rank)]
    extents = [x.shape[axis] for axis in chosen]
    targets = _targets(b, extents, scales, sizes, keep_aspect_ratio_policy)
    samplings: list[Sampling | None] = [None] * x.rank
    for axis, extent, (target, scale) in zip(chosen, extents, targets, strict=True):
        at_origin = coordinate_transformation_mode == "pytorch_half_pixel" and target == 1
        samplings[axis] = Sampling(
            extent,
            target,
            scale,
            how,
            Coordinates.ASYMMETRIC if at_origin else where,
            cubic_coeff_a,
            bool(exclude_outside),
            bool(antialias),
        )
    return _resized(b, x, samplings)


def _scaled(extent: int, scale: float) -> int:
    require(0 < scale < math.inf, f"the scale {scale} is not positive")
    return int(np.float32(scale) * np.float32(extent))


def _targets(
    b: Tracer, extents: Sequence[int], scales: Value | None, sizes: Value | None, policy: str
) -> list[tuple[int, float]]:
    """The size and the scale of each axis."""
    given = [x for x in (scales, sizes) if x is not None and x.type.size]
    require(len(given) == 1, "it needs either scales or sizes")
    require(given[0].shape == (len(extents),), f"it needs {len(extents)} scales or sizes")
    pairs = list(zip(extents, b.known(given[0]).tolist(), strict=True))
    if given[0] is scales:
        return [(_scaled(extent, scale), scale) for extent, scale in pairs]
    if policy == "stretch":
        return [(size, size / extent if extent else 1.0) for extent, size in pairs]
    require(policy in ("not_larger", "not_smaller"), f"{policy!r} is not a policy")
    scale = (min if policy == "not_larger" else max)(size / extent for extent, size in pairs)
    return [(int(scale * extent + 0.5), scale) for extent in extents]


def _resized(b: Tracer, x: Value, samplings: Sequence[Sampling | None]) -> Value:
    axes = tuple(s if s and (s.scale != 1 or s.source != s.target) else None for s in samplings)
    shape = [s.target if s else extent for s, extent in zip(axes, x.shape, strict=True)]
    if 0 in shape or not any(axes):
        return b.full(shape, 0, x.dtype) if 0 in shape else x
    if x.dtype.kind == "f" or not any(s and s.interpolation.blends for s in axes):
        return b.apply(Resize(axes), x)
    return b.cast(b.apply(Resize(axes), b.cast(x, FLOAT32)), x.dtype)
