"""Resizing with TFLite's own arithmetic, where a last bit would show."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fissile.ir.access import Access, Region
from fissile.ir.graph import Value
from fissile.ir.op import require
from fissile.ir.types import FLOAT32, INT32, INT64, Array, DType, TensorType
from fissile.ops.builder import Builder, evaluate_decomposed
from fissile.ops.composite import Composite
from fissile.ops.expression import Expr, Fn, call
from fissile.ops.integer.operands import computed_constant
from fissile.ops.resize import Coordinates, Interpolation, Resize, Sampling


@dataclass(frozen=True)
class Listed(Sampling):
    """A nearest sampling whose indices are given, since rounding moves some of them."""

    picks: tuple[int, ...] = ()

    def _whole_taps(self) -> tuple[Array, Array]:
        return np.array(self.picks, INT64)[:, None], np.ones((self.target, 1))


@dataclass(frozen=True)
class Stepped(Sampling):
    """A linear sampling that multiplies by a rounded step, in float32 or in 1024ths."""

    fixed_point: bool = False

    def _whole_taps(self) -> tuple[Array, Array]:
        corners = self.coordinates is Coordinates.ALIGN_CORNERS and self.target > 1
        centres = self.coordinates is Coordinates.HALF_PIXEL
        span, count = self.source - corners, self.target - corners
        at: Array
        if self.fixed_point:
            step = (1024 * span + count // 2) // count
            at = (np.arange(self.target) * step + (step // 2 - 512) * centres) / 1024
        else:
            offset = np.float32(0.5 * centres)
            at = (np.arange(self.target, dtype=FLOAT32) + offset) * (np.float32(span) / count)
            at = at - offset
        indices = np.clip(np.stack([np.floor(at), np.ceil(at)], axis=1), 0, self.source - 1)
        fraction = at - indices[:, 0]
        return indices.astype(INT64), np.stack([1 - fraction, fraction], axis=1)


@dataclass(frozen=True)
class IntegerBilinear(Composite):
    """Blends the integers of two axes, each with a `Stepped` sampling.

    With fixed-point samplings, the result is the exact blend with halves away from zero. Otherwise
    it is the float32 sum, never contracted, of x * row weight * column weight at the upper left,
    lower left, upper right and lower right, plus 0.5, truncated.
    """

    axes: tuple[Sampling | None, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.kind in "iu" and x.dtype.itemsize <= 2, "it needs 8- or 16-bit integers")
        require(sum(axis is not None for axis in self.axes) == 2, "it needs two axes")
        return x.with_shape(Resize(self.axes).infer(TensorType(x.shape)).shape)

    def evaluate(self, x: Array) -> Array:
        return evaluate_decomposed(self, x)

    def access(self, x: TensorType) -> Access:
        return Resize(self.axes).access(x)

    def restrict(self, region: Region, inputs: Sequence[TensorType]) -> IntegerBilinear:
        return replace(self, axes=Resize(self.axes).restrict(region, inputs).axes)

    @property
    def fixed_point(self) -> bool:
        return any(isinstance(axis, Stepped) and axis.fixed_point for axis in self.axes)

    def decompose(self, b: Builder, x: Value) -> Value:
        rows, columns = (at for at, axis in enumerate(self.axes) if axis is not None)
        wide = (INT64 if x.dtype.itemsize > 1 else INT32) if self.fixed_point else FLOAT32

        def blend(*parts: Expr) -> Expr:
            upper_left, lower_left, upper_right, lower_right = (p.cast(wide) for p in parts[:4])
            upper, lower, left, right = parts[4:]
            total = upper_left * upper * left + lower_left * lower * left
            total = total + upper_right * upper * right + lower_right * lower * right
            if not self.fixed_point:
                return (total + 0.5).cast(x.dtype)
            return call(Fn.SHIFT_RIGHT, total + 2**19 - (total < 0).cast(wide), 20).cast(x.dtype)

        corners = [
            self._corner(b, x, {rows: row, columns: column}) for column in (0, 1) for row in (0, 1)
        ]
        weights = [self._weights(b, at, tap, wide) for at in (rows, columns) for tap in (0, 1)]
        return b.map(blend, *corners, *weights, quantization=x.type.quantization)

    def _corner(self, b: Builder, x: Value, taps: dict[int, int]) -> Value:
        axes: list[Sampling | None] = [None] * x.rank
        for at, axis in enumerate(self.axes):
            if axis is not None:
                picks = tuple(axis.taps[0][:, taps[at]].tolist())
                how = Interpolation.FLOOR, Coordinates.ASYMMETRIC
                axes[at] = Listed(x.shape[at], len(picks), axis.scale, *how, picks=picks)
        return b.apply(Resize(tuple(axes)), x)

    def _weights(self, b: Builder, at: int, tap: int, dtype: DType) -> Value:
        axis = self.axes[at]
        assert axis is not None
        weights = axis.taps[1][:, tap] * (1024 if self.fixed_point else 1)
        shape = [-1 if a == at else 1 for a in range(len(self.axes))]
        return computed_constant(b, weights.astype(dtype).reshape(shape))
