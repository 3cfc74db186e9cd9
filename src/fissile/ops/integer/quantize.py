"""The `Map`s that enter, leave and rescale quantised tensors.

Each has a constructor for readers and a matcher for writers. A matcher expects the node as its
constructor made it, before fusion. Every result ends in cast(min(max(v + zero_point, low), high)).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from typing import Any

import numpy as np

from fissile.errors import ModelError, UnsupportedError
from fissile.ir.constant import Constant
from fissile.ir.graph import Node, Value
from fissile.ir.op import require
from fissile.ir.types import FLOAT32, FLOAT64, INT32, INT64, Array, DType, Quantization, TensorType
from fissile.ops.builder import Builder
from fissile.ops.elementwise import Map
from fissile.ops.expression import Expr, Fn, argument, call, literal, round_away
from fissile.ops.reduce import Reduce, Reduction


@dataclass(frozen=True)
class Grid:
    """The integers that stand for a tensor's reals: scale * (stored - zero), from low to high."""

    dtype: DType
    scale: float
    zero: int
    low: int
    high: int

    @staticmethod
    def of(x: TensorType) -> Grid:
        """The whole range of a tensor that has one scale."""
        if x.quantization is None or x.dtype.kind not in "iu":
            raise ModelError(f"{x} has no scale and zero point")
        if x.quantization.axis is not None:
            raise UnsupportedError("a scale for each channel is supported only for weights")
        (scale,), (zero,) = x.quantization.scale, x.quantization.zero_point
        limits = np.iinfo(x.dtype)
        require(0 < scale < inf, f"{scale} cannot be a scale")
        require(limits.min <= zero <= limits.max, f"the zero point {zero} is outside {x.dtype}")
        return Grid(x.dtype, scale, zero, int(limits.min), int(limits.max))

    @property
    def quantization(self) -> Quantization:
        return Quantization((self.scale,), (self.zero,))

    def within(self, low: float | None, high: float | None) -> Grid:
        """The part between two reals, which is how TFLite fuses an activation."""
        ends = np.array([-inf if low is None else low, inf if high is None else high], FLOAT32)
        with np.errstate(all="ignore"):
            steps = round_away(ends / np.float32(self.scale)).astype(FLOAT64)
        first, last = np.clip(steps + self.zero, self.low, self.high)
        return Grid(self.dtype, self.scale, self.zero, int(first), int(last))

    def centre(self, x: Expr) -> Expr:
        """Stored integers as int32 steps from zero."""
        return x.cast(INT32) - self.zero

    def store(self, steps: Expr) -> Expr:
        """Whole steps from zero, of any type, as stored integers."""
        return (steps + self.zero).clip(self.low, self.high).cast(self.dtype)


def flipped(x: Expr) -> Expr:
    """A byte of the other signedness: an int8 plus 128, or a uint8 less 128."""
    if (original := unflipped(x)) is not None:
        return original
    return call(Fn.XOR, x.cast(np.uint8), 128).cast(np.int8 if x.dtype.kind == "u" else np.uint8)


def unflipped(x: Expr) -> Expr | None:
    """What `flipped` was given."""
    toggled = x.operands[0] if x.fn is Fn.CAST and x.dtype == np.int8 else x
    if toggled.fn is not Fn.XOR or toggled.operands[1] != literal(128, np.uint8):
        return None
    inner = toggled.operands[0]
    if toggled is not x:
        return inner
    return inner.operands[0] if inner.fn is Fn.CAST and inner.operands[0].dtype == np.int8 else None


def match_store(node: Node) -> tuple[Expr, Grid] | None:
    """The operand and the grid of a `Map` that ends in `Grid.store`."""
    scales = node.output.type.quantization
    if not isinstance(node.op, Map) or scales is None or scales.axis is not None:
        return None
    part, numbers = node.op.body, []
    part = part.operands[0] if part.fn is Fn.CAST else part
    for fn in (Fn.MIN, Fn.MAX, Fn.ADD):
        if part.fn is not fn or part.operands[1].fn is not Fn.LITERAL:
            return None
        numbers.append(int(part.operands[1].value))
        part = part.operands[0]
    high, low, zero = numbers
    return part, Grid(node.output.dtype, scales.scale[0], zero, low, high)


def fixed_point(real: Any) -> tuple[Array, Array]:
    """The int32 multipliers and shifts with which `Fn.RESCALE` multiplies by `real`."""
    require(np.isfinite(real).all(), "its scales give a factor that is not finite")
    fraction, shift = np.frexp(np.asarray(real, FLOAT64))
    multiplier = round_away(fraction * 2.0**31)
    carried = multiplier == 2**31
    multiplier, shift = np.where(carried, 2**30, multiplier), shift + carried
    require((shift <= 30).all(), "its scales give a factor of more than 2**30")
    kept = shift >= -31
    return np.asarray(multiplier * kept, INT32), np.asarray(shift * kept, INT32)


def scaled(x: Expr, real: float | np.floating[Any]) -> Expr:
    """An int32 expression times `real`, in TFLite's fixed point."""
    multiplier, shift = fixed_point(real)
    return call(Fn.RESCALE, x, int(multiplier), int(shift))


def halved(x: Expr, times: int) -> Expr:
    """x / 2**times with halves away from zero, for an int32 x with |x| <= 2**30."""
    # The largest multiplier leaves such an x as it is.
    return call(Fn.RESCALE, x, 2**31 - 1, -times)


def computed_constant(b: Builder, array: Array) -> Value:
    """A constant that is known by its bytes whatever its size, so that all traces share it."""
    key = (array.dtype.str, array.shape, array.tobytes())
    return b.add_constant(Constant(key, lambda: array), TensorType(array.shape, array.dtype))


class Operands:
    """Collects the inputs of a `Map` whose per-channel numbers run along `axis`."""

    def __init__(self, b: Builder, x: Value, axis: int | None) -> None:
        self.values = [x]
        self._b = b
        self._shape = [-1 if a == axis else 1 for a in range(x.rank)]

    def tensor(self, x: Value) -> Expr:
        self.values.append(self._b.reshape(x, self._shape))
        return argument(len(self.values) - 1, x.dtype)

    def numbers(self, values: Any, dtype: DType) -> Expr:
        """A literal if all channels agree, or else a constant input."""
        array = np.asarray(values, dtype).ravel()
        if (array == array[0]).all():
            return literal(array[0], dtype)
        return self.tensor(computed_constant(self._b, array))


def tagged(b: Builder, x: Value, scales: Quantization | None) -> Value:
    """The same integers, with another meaning."""
    if x.type.quantization == scales:
        return x
    if x.constant is not None:
        return b.add_constant(x.constant, TensorType(x.shape, x.dtype, quantization=scales), x.name)
    return b.apply(Map(argument(0, x.dtype), scales), x)


def quantize(b: Builder, x: Value, scales: Quantization, dtype: DType, rounding: Fn) -> Value:
    """Floats as integers. TFLite rounds with `Fn.ROUND_AWAY`, and ONNX with `Fn.ROUND`."""
    operands, limits = Operands(b, x, scales.axis), np.iinfo(dtype)
    steps = call(rounding, argument(0, x.dtype) / operands.numbers(scales.scale, x.dtype))
    stored = (steps + operands.numbers(scales.zero_point, x.dtype)).clip(limits.min, limits.max)
    return b.apply(Map(stored.cast(dtype), scales), *operands.values)


def match_quantize(node: Node) -> Fn | None:
    """The rounding of a node that `quantize` made. Its scales are in its output's type."""
    x, y = node.inputs[0], node.output
    if not isinstance(node.op, Map) or x.dtype.kind != "f" or y.type.quantization is None:
        return None
    for rounding in (Fn.ROUND, Fn.ROUND_AWAY):
        b = Builder()
        twin = quantize(b, b.add_input("x", x.type), y.type.quantization, y.dtype, rounding)
        if is_twin(node, twin):
            return rounding
    return None


def dequantize(b: Builder, x: Value, scales: Quantization, *, fold: bool = True) -> Value:
    """Integers as float32. Without `fold`, even constant ones get a node."""
    operands = Operands(b, x, scales.axis)
    steps = argument(0, x.dtype).cast(INT32) - operands.numbers(scales.zero_point, INT32)
    real = steps.cast(FLOAT32) * operands.numbers(scales.scale, FLOAT32)
    return (b.apply if fold else b.unfolded)(Map(real), *operands.values)


def match_dequantize(node: Node) -> Quantization | None:
    """The scales of a node that `dequantize` made, whatever its input's type says."""
    if not isinstance(node.op, Map) or node.op.body.fn is not Fn.MUL:
        return None
    real, scale = node.op.body.operands
    if real.fn is not Fn.CAST or real.dtype != FLOAT32 or real.operands[0].fn is not Fn.SUB:
        return None
    stored, zero = real.operands[0].operands
    x, scales, zeros = node.inputs[0], known(node, scale), known(node, zero)
    if x.dtype.kind not in "iu" or stored != argument(0, x.dtype).cast(INT32):
        return None
    if scales is None or zeros is None or x.shape != node.output.shape:
        return None
    scales, zeros = np.broadcast_arrays(scales, zeros)
    axes = [axis for axis, extent in enumerate(scales.shape) if extent != 1]
    if len(axes) > 1:
        return None
    return Quantization(tuple(scales.ravel().tolist()), tuple(zeros.ravel().tolist()), *axes)


def known(node: Node, part: Expr) -> Array | None:
    """The value of a part of a `Map` that is a literal or a constant input."""
    if part.fn is Fn.LITERAL:
        return np.asarray(part.value, part.dtype)
    if part.fn is Fn.ARGUMENT and node.inputs[part.value].constant is not None:
        return np.asarray(node.inputs[part.value].array)
    return None


def is_twin(node: Node, twin: Value) -> bool:
    """Whether a constructor, called again on stand-in inputs, has made the same node."""
    other = twin.producer
    if other is None or other.op != node.op or len(other.inputs) != len(node.inputs):
        return False
    return all(
        theirs.constant is None
        or (ours.constant is not None and np.array_equal(ours.array, theirs.array))
        for ours, theirs in zip(node.inputs, other.inputs, strict=True)
    )


def convert(b: Builder, x: Value, grid: Grid) -> Value:
    """A quantised tensor on another grid, as TFLite's QUANTIZE has it."""
    source = Grid.of(x.type)
    if source == grid:
        return x
    steps = source.centre(argument(0, x.dtype))
    if source.scale != grid.scale:
        steps = scaled(steps, source.scale / grid.scale)
    return b.apply(Map(grid.store(steps), grid.quantization), x)


def match_convert(node: Node) -> Grid | None:
    x, stored = node.inputs[0], match_store(node)
    if stored is None or x.type.quantization is None or x.type.quantization.axis is not None:
        return None
    b = Builder()
    return stored[1] if is_twin(node, convert(b, b.add_input("x", x.type), stored[1])) else None


class Rounding(Enum):
    """How a sum of products is multiplied by its factor."""

    TWICE = auto()
    """`Fn.RESCALE`, in int32: TFLite's convolutions."""
    WIDE = auto()
    """In int64, by a 16-bit multiplier, with halves up: TFLite's for int16 activations."""
    FLOAT64 = auto()
    """With halves away from zero: TFLite's fully connected layer."""
    FLOAT32 = auto()
    """With halves to even: ONNX."""


def requantize(
    b: Builder,
    sums: Value,
    bias: Value | None,
    factors: Sequence[float] | Array,
    axis: int,
    grid: Grid,
    rounding: Rounding,
) -> Value:
    """(sums + bias) * factors, on `grid`. There is one factor, or one for each index of `axis`."""
    operands, total = Operands(b, sums, axis), argument(0, sums.dtype)
    require(len(factors) in (1, sums.shape[axis]), "it needs one scale, or one for each channel")
    if bias is not None:
        require(bias.dtype.kind == "i", f"its bias is {bias.dtype}, not an integer")
        require(bias.type.size == sums.shape[axis], "it needs one bias for each channel")
        offset = operands.tensor(b.cast(bias, sums.dtype))
        # ONNX's quantisers give a dead channel a bias near 2**31, where the sum could overflow.
        if rounding is Rounding.FLOAT32 and bias.constant and np.abs(bias.array / 2**30).max() > 1:
            total, offset = total.cast(FLOAT32), offset.cast(FLOAT32)
        total = total + offset
    match rounding:
        case Rounding.TWICE:
            multiplier, shift = (operands.numbers(v, INT32) for v in fixed_point(factors))
            steps = call(Fn.RESCALE, total.cast(INT32), multiplier, shift)
        case Rounding.WIDE:
            multipliers, shifts = (v.astype(INT64) for v in fixed_point(factors))
            require((shifts < 15).all(), "its scales give a factor of more than 2**14")
            short = operands.numbers(np.minimum((multipliers + 2**15) >> 16, 2**15 - 1), INT64)
            half = operands.numbers(1 << (14 - shifts), INT64)
            product = total.cast(INT64) * short + half
            steps = call(Fn.SHIFT_RIGHT, product, operands.numbers(15 - shifts, INT64)).cast(INT32)
        case Rounding.FLOAT64:
            steps = call(Fn.ROUND_AWAY, total.cast(FLOAT64) * operands.numbers(factors, FLOAT64))
        case Rounding.FLOAT32:
            steps = call(Fn.ROUND, total.cast(FLOAT32) * operands.numbers(factors, FLOAT32))
    return b.apply(Map(grid.store(steps), grid.quantization), *operands.values)


@dataclass(frozen=True)
class Requantization:
    """What `requantize` was given. The factors follow from the scales of the product's inputs."""

    bias: Value | None
    grid: Grid
    rounding: Rounding


def match_requantize(node: Node) -> Requantization | None:
    stored, sums = match_store(node), argument(0, node.inputs[0].dtype)
    if stored is None or sums.dtype not in (INT32, INT64):
        return None
    total, grid = stored
    paths = {
        Rounding.TWICE: (Fn.RESCALE,),
        Rounding.WIDE: (Fn.SHIFT_RIGHT, Fn.ADD, Fn.MUL),
        Rounding.FLOAT64: (Fn.ROUND_AWAY, Fn.MUL),
        Rounding.FLOAT32: (Fn.ROUND, Fn.MUL),
    }
    # The first operands lead from the result down to the sums.
    spine = [total]
    while spine[-1].operands:
        spine.append(spine[-1].operands[0])
    steps = [part for part in spine[:-1] if part.fn is not Fn.CAST]
    bias, offset = None, argument(1, sums.dtype)
    if steps and steps[-1] in (sums + offset, sums.cast(FLOAT32) + offset.cast(FLOAT32)):
        bias, steps = node.inputs[1], steps[:-1]
    for rounding, path in paths.items():
        if spine[-1] == sums and tuple(part.fn for part in steps) == path:
            return Requantization(bias, grid, rounding)
    return None


def quantized_sum(
    b: Builder,
    x: Value,
    axes: Sequence[int],
    grid: Grid,
    *,
    keep_dims: bool,
    mean: bool,
    in_floats: bool = False,
) -> Value:
    """A cast to int32, a `Reduce`, and a `Map` that rescales as TFLite or, `in_floats`, as ONNX."""
    source, sums = Grid.of(x.type), b.reduce("sum", b.cast(x, INT32), axes, keep_dims=keep_dims)
    count = x.type.size // max(sums.type.size, 1)
    total, divisor = argument(0, INT32) - source.zero * count, max(count, 1) if mean else 1
    if in_floats:
        steps = call(Fn.ROUND, total.cast(FLOAT32) * (source.scale / (grid.scale * divisor)))
    else:
        multiplier, shift = map(int, fixed_point(source.scale / grid.scale))
        extra = min(divisor.bit_length() - 1, 32, 31 + shift)
        steps = call(Fn.RESCALE, total, (multiplier << extra) // divisor, shift - extra)
    return b.apply(Map(grid.store(steps), grid.quantization), sums)


@dataclass(frozen=True)
class QuantizedSum:
    x: Value
    axes: tuple[int, ...]
    keep_dims: bool
    mean: bool


def match_quantized_sum(node: Node) -> QuantizedSum | None:
    """Given the last of the three nodes that `quantized_sum` made."""
    stored, fold = match_store(node), node.inputs[0].producer
    if stored is None or fold is None or not isinstance(fold.op, Reduce):
        return None
    widen = fold.inputs[0].producer
    if widen is None or fold.op.kind is not Reduction.SUM:
        return None
    x, axes, keep_dims = widen.inputs[0], fold.op.axes, fold.op.keep_dims
    if x.type.quantization is None or widen.op != Map(argument(0, x.dtype).cast(INT32)):
        return None
    for mean in (True, False):
        b = Builder()
        stand_in = b.add_input("x", x.type)
        options = {"keep_dims": keep_dims, "mean": mean, "in_floats": stored[0].dtype == FLOAT32}
        if is_twin(node, quantized_sum(b, stand_in, axes, stored[1], **options)):
            return QuantizedSum(x, axes, keep_dims, mean)
    return None
