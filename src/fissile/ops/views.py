"""Ops that only rename elements. A plan turns them into offsets and strides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import gcd, prod
from typing import TypeAlias

import numpy as np

from fissile.ir.access import Access, AxisMap, Blocks, Region, Whole, Window, broadcasting
from fissile.ir.op import View, relabelled, require
from fissile.ir.size import always_equal, example, is_exactly, is_symbolic
from fissile.ir.types import Array, Shape, TensorType, dense_strides

Perm: TypeAlias = tuple[int, ...]


def inverted(perm: Sequence[int]) -> Perm:
    """The permutation that undoes `perm`."""
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


@dataclass(frozen=True)
class Transpose(View):
    """Output axis `i` is input axis `perm[i]`."""

    perm: Perm

    def infer(self, x: TensorType) -> TensorType:
        require(sorted(self.perm) == list(range(x.rank)), f"{self.perm} does not permute the axes")
        scales = x.quantization
        if scales is not None and scales.axis is not None:
            scales = replace(scales, axis=self.perm.index(scales.axis))
        return TensorType(tuple(x.shape[a] for a in self.perm), x.dtype, quantization=scales)

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.perm)

    def access(self, x: TensorType) -> Access:
        return (tuple(Window(self.perm.index(axis)) for axis in range(x.rank)),)

    def locate(self, x: TensorType, strides: Sequence[int]) -> tuple[int, tuple[int, ...]]:
        return 0, tuple(strides[axis] for axis in self.perm)

    def inverse(self, x: TensorType) -> Transpose:
        return Transpose(inverted(self.perm))


def matching_axes(source: Shape, target: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The smallest runs of axes that hold the same elements on both sides of a reshape.

    Axes of size 1 belong to no run. The tensor must not be empty.
    """
    left = [axis for axis, extent in enumerate(source) if extent != 1]
    right = [axis for axis, extent in enumerate(target) if extent != 1]
    while left and right:
        before, after = [left.pop(0)], [right.pop(0)]
        while left or right:
            excess = prod(source[a] for a in before) - prod(target[a] for a in after)
            # Which side grows needs no guard: only where a run ends decides what the view reads.
            if left and right and example(excess) == 0 and is_exactly(excess, 0):
                break
            if left and (example(excess) < 0 or not right):
                before.append(left.pop(0))
            else:
                after.append(right.pop(0))
        yield before, after


def _smallest_block(source: int, target: int) -> tuple[int, int] | None:
    """The ratio of two extents in its lowest terms, if it is constant and they share a factor."""
    common = gcd(example(source), example(target)) or 1
    inputs, outputs = example(source) // common, example(target) // common
    return (
        (inputs, outputs)
        if common > 1 and always_equal(source * outputs, target * inputs)
        else None
    )


@dataclass(frozen=True)
class Reshape(View):
    """The same elements, in logical row-major order, in a new shape."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        fits = is_exactly(prod(self.shape), x.size) and all(n >= 0 for n in self.shape)
        require(fits, f"{x.size} elements do not fit the shape {self.shape}")
        result, scales = x.with_shape(self.shape), x.quantization
        if scales is not None and scales.axis is not None and x.size:
            for before, after in matching_axes(x.shape, self.shape):
                if before == [scales.axis] and len(after) == 1:
                    return replace(result, quantization=replace(scales, axis=after[0]))
        return result

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def access(self, x: TensorType) -> Access:
        maps: list[AxisMap] = [Whole()] * x.rank
        for before, after in matching_axes(x.shape, self.shape) if x.size else ():
            # Only the outermost axes of a run keep intervals whole.
            source, target = x.shape[before[0]], self.shape[after[0]]
            if len(before) == len(after) == 1 or always_equal(source, target):
                maps[before[0]] = Window(after[0])
            elif (block := _smallest_block(source, target)) is not None:
                maps[before[0]] = Blocks(after[0], *block)
        return (tuple(maps),)

    def restrict(self, region: Region, inputs: Sequence[TensorType]) -> Reshape:
        return Reshape(tuple(interval.size for interval in region))

    def locate(self, x: TensorType, strides: Sequence[int]) -> tuple[int, tuple[int, ...]] | None:
        result = [0] * len(self.shape)
        if x.size == 0:
            return 0, dense_strides(self.shape, tuple(range(len(self.shape))))
        for before, after in matching_axes(x.shape, self.shape):
            for outer, inner in pairwise(before):
                if not always_equal(strides[outer], strides[inner] * x.shape[inner]):
                    return None
            step = strides[before[-1]]
            for axis in reversed(after):
                result[axis] = step
                step *= self.shape[axis]
        return 0, tuple(result)

    def inverse(self, x: TensorType) -> Reshape:
        return Reshape(x.shape)


@dataclass(frozen=True)
class Slice(View):
    """Output index `i` is input index `start + i * step` on each axis. Steps may be negative."""

    starts: tuple[int, ...]
    sizes: Shape
    steps: tuple[int, ...]

    @staticmethod
    def of(region: Region) -> Slice:
        starts, sizes = tuple(i.start for i in region), tuple(i.size for i in region)
        return Slice(starts, sizes, (1,) * len(region))

    def infer(self, x: TensorType) -> TensorType:
        require(
            len(self.starts) == len(self.sizes) == len(self.steps) == x.rank, "the ranks differ"
        )
        for start, size, step, extent in zip(
            self.starts, self.sizes, self.steps, x.shape, strict=True
        ):
            low, high = (start, start + (size - 1) * step)[:: 1 if step > 0 else -1]
            # The builder has seen to symbolic bounds, and an empty slice may lie anywhere.
            if size and not is_symbolic(start, size, extent):
                require(low >= 0 and high < extent, "the slice leaves the tensor")
        result, scales = x.with_shape(self.sizes), x.quantization
        if scales is not None and scales.axis is not None:
            picked = self._range(scales.axis)
            scale, zero = (scales.scale[i] for i in picked), (scales.zero_point[i] for i in picked)
            scales = replace(scales, scale=tuple(scale), zero_point=tuple(zero))
            return replace(result, quantization=scales)
        return result

    def evaluate(self, x: Array) -> Array:
        picks = (
            slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0, 0)
            for r in self.ranges()
        )
        return x[(*picks, ...)]

    def access(self, x: TensorType) -> Access:
        axes = enumerate(zip(self.starts, self.steps, strict=True))
        return (tuple(Window(axis, stride=step, before=-start) for axis, (start, step) in axes),)

    def restrict(self, region: Region, inputs: Sequence[TensorType]) -> Slice:
        sizes = tuple(interval.size for interval in region)
        starts = (max((1 - n) * step, 0) for n, step in zip(sizes, self.steps, strict=True))
        return Slice(tuple(starts), sizes, self.steps)

    def relabel(self, perm: Sequence[int]) -> Slice:
        return Slice(*(relabelled(x, perm) for x in (self.starts, self.sizes, self.steps)))

    def locate(self, x: TensorType, strides: Sequence[int]) -> tuple[int, tuple[int, ...]]:
        offset = sum(start * stride for start, stride in zip(self.starts, strides, strict=True))
        return offset, tuple(a * b for a, b in zip(self.steps, strides, strict=True))

    def ranges(self) -> list[range]:
        return [self._range(axis) for axis in range(len(self.sizes))]

    def _range(self, axis: int) -> range:
        start, step = self.starts[axis], self.steps[axis]
        return range(start, start + self.sizes[axis] * step, step)


@dataclass(frozen=True)
class Expand(View):
    """Repeats the axes of size 1 to fill `shape`."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        fits = x.rank == len(self.shape) and all(
            have in (1, want) and want >= 0 for have, want in zip(x.shape, self.shape, strict=True)
        )
        require(fits, f"it does not broadcast to {self.shape}")
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)

    def access(self, x: TensorType) -> Access:
        return (broadcasting(x.shape, self.shape),)

    def restrict(self, region: Region, inputs: Sequence[TensorType]) -> Expand:
        return Expand(tuple(interval.size for interval in region))

    def relabel(self, perm: Sequence[int]) -> Expand:
        return Expand(relabelled(self.shape, perm))

    def locate(self, x: TensorType, strides: Sequence[int]) -> tuple[int, tuple[int, ...]]:
        return 0, tuple(s if n != 1 else 0 for s, n in zip(strides, x.shape, strict=True))
