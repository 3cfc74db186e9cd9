"""The `Map`s that enter and leave quantised tensors, and move them between grids."""

from __future__ import annotations

import numpy as np

from fissile.ir.graph import Node, Value
from fissile.ir.types import FLOAT32, INT32, DType, Quantization, TensorType
from fissile.ops.builder import Builder
from fissile.ops.elementwise import Map
from fissile.ops.expression import Fn, argument, call
from fissile.ops.integer.grid import Grid, match_store
from fissile.ops.integer.multipliers import scaled
from fissile.ops.integer.operands import Operands, is_twin, known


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
    """The grid of a node that `convert` made."""
    x, stored = node.inputs[0], match_store(node)
    if stored is None or x.type.quantization is None or x.type.quantization.axis is not None:
        return None
    b = Builder()
    return stored[1] if is_twin(node, convert(b, b.add_input("x", x.type), stored[1])) else None
