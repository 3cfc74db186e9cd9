"""Layers as the integer ops that the TFLite writer knows as builtin ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fissile.formats.sizes import is_by_size
from fissile.formats.tflite.write.patterns import match_function
from fissile.ir.graph import Graph, Node, Value
from fissile.ir.types import FLOAT32, INT8
from fissile.ops.conv import Convolution
from fissile.ops.elementwise import Map
from fissile.ops.expression import Fn, argument, call
from fissile.ops.formulas import leaky
from fissile.ops.integer.arithmetic import Arithmetic, arithmetic
from fissile.ops.integer.grid import Grid
from fissile.ops.integer.lookup import every_value, tabulate
from fissile.ops.integer.operands import computed_constant
from fissile.ops.integer.quantize import convert, tagged
from fissile.ops.integer.quantized_sum import quantized_sum
from fissile.ops.integer.requantize import Rounding, requantize
from fissile.ops.integer.resize import IntegerBilinear, Stepped
from fissile.ops.integer.softmax import IntegerSoftmax
from fissile.ops.matmul import MatMul
from fissile.ops.move import Pad
from fissile.ops.pool import AveragePool
from fissile.ops.reduce import Reduce, Reduction
from fissile.ops.resize import Coordinates, Interpolation, Resize, Sampling
from fissile.ops.softmax import Softmax
from fissile.ops.visitor import Rewriter
from fissile.quantizing.layers import PRELU, Kind, Layer
from fissile.quantizing.lowering import lower
from fissile.quantizing.scheme import Scheme
from fissile.quantizing.weights import QuantizedWeights

_X = argument(0, FLOAT32)
_SIGMOID = call(Fn.SIGMOID, _X)
_BUILTINS = {
    _SIGMOID: "LOGISTIC",
    call(Fn.TANH, _X): "TANH",
    _X.clip(0): "RELU",
    _X.clip(0, 6): "RELU6",
}
_PROBABILITIES = Grid(INT8, 1 / 256, -128, -128, 127)
_FIXED_GRIDS = {"LOGISTIC": _PROBABILITIES, "TANH": Grid(INT8, 1 / 128, 0, -128, 127)}
"""The only results that these builtin ops have."""
_COORDINATES = (Coordinates.ASYMMETRIC, Coordinates.HALF_PIXEL, Coordinates.ALIGN_CORNERS)


def to_tflite_ops(scheme: Scheme, float_io: bool = False) -> Graph:
    """All of the scheme's layers must pass `has_tflite_form`."""
    return lower(scheme, _layer, Fn.ROUND_AWAY, float_io)


def has_tflite_form(layer: Layer) -> bool:
    op, rank = layer.op, layer.output.rank
    if isinstance(op, AveragePool):
        is_plain = rank <= 4 and max(op.dilations) == 1
        return is_plain and (op.counted == op.pads or not any(map(any, op.counted)))
    if isinstance(op, Resize) and layer.kind is Kind.BLEND:
        ways = {(x.interpolation, x.coordinates, x.antialias) for x in op.axes if x}
        is_linear = any(ways == {(Interpolation.LINEAR, where, False)} for where in _COORDINATES)
        by_size = all(is_by_size(x) for x in op.axes if x)
        return is_linear and by_size and rank == 4 and op.axes[:2] == (None, None)
    return rank <= 4 or not isinstance(op, Convolution)


def _layer(b: Rewriter, layer: Layer, sources: Sequence[Value], grid: Grid) -> Value:
    op, x = layer.op, sources[0]
    source, grid = Grid.of(x.type), grid.within(*layer.bounds or (None, None))
    match op:
        case _ if layer.kind is Kind.SELECTION:
            others = (b[v] for v in layer.nodes[0].inputs[len(sources) :])
            op = replace(op, fill=source.zero) if isinstance(op, Pad) else op
            return b.apply(op, *(convert(b, v, grid) for v in sources), *others)
        case Convolution() | MatMul() if layer.kind is Kind.WEIGHTED:
            return _weighted(b, layer, op, x, grid)
        case MatMul():
            other = Grid.of(sources[1].type)
            sums = b.apply(MatMul(source.zero, other.zero), *sources)
            factor = source.scale * other.scale / grid.scale
            return requantize(b, sums, None, [factor], sums.rank - 1, grid, Rounding.TWICE)
        case Map() if layer.kind is Kind.ARITHMETIC:
            kind = Arithmetic.PRELU if op == PRELU else Arithmetic[op.body.fn.name]
            return arithmetic(b, kind, x, sources[1], grid)
        case Map() if op.body in (_X * _SIGMOID, _SIGMOID * _X):
            gate = _table(b, x, Map(_SIGMOID), _PROBABILITIES, "LOGISTIC")
            return arithmetic(b, Arithmetic.MUL, x, gate, grid)
        case Map():
            name, parameter = _builtin(layer.nodes[0], op)
            return _table(b, x, op, _FIXED_GRIDS.get(name, grid), name, parameter)
        case Reduce():
            is_mean = op.kind is Reduction.MEAN
            return quantized_sum(b, x, op.axes, grid, keep_dims=op.keep_dims, mean=is_mean)
        case AveragePool():
            if op.counted == op.pads:  # the padding counts, as real zeros
                x = b.pad(x, [(0, 0), (0, 0), *op.pads], fill=source.zero)
                op = replace(op, pads=(none := ((0, 0),) * len(op.pads)), counted=none)
            return b.apply(op, x)
        case Resize():
            return b.apply(_bilinear(op, x), x)
    assert isinstance(op, Softmax)
    return b.apply(IntegerSoftmax(op.axes[0], source.scale, 1.0, _PROBABILITIES), x)


def _weighted(b: Rewriter, layer: Layer, op: Convolution | MatMul, x: Value, grid: Grid) -> Value:
    source = Grid.of(x.type)
    stored, scales, bias, _ = QuantizedWeights.of(layer, source.scale)
    weights = tagged(b, computed_constant(b, stored), scales)
    sums = b.apply(replace(op, input_zero=source.zero), x, weights)
    factors, axis = source.scale * np.array(scales.scale) / grid.scale, layer.channel_axes[1]
    rounding = Rounding.FLOAT64 if isinstance(op, MatMul) else Rounding.TWICE
    return requantize(b, sums, computed_constant(b, bias), factors, axis, grid, rounding)


def _builtin(node: Node, op: Map) -> tuple[str, float]:
    """The name and parameter of a function's op. One with no name is gathered from a table."""
    if (found := match_function(node)) and found[1] is node.inputs[0]:
        return found[0].kind, float(found[0].options.get("approximate", 0))
    for part in op.body.walk():
        if part.fn is Fn.LITERAL and part.dtype == FLOAT32 and op.body == leaky(_X, part):
            return "LEAKY_RELU", part.value
    return _BUILTINS.get(op.body, ""), 0.0


def _table(b: Rewriter, x: Value, op: Map, grid: Grid, name: str, parameter: float = 0) -> Value:
    source = Grid.of(x.type)
    with np.errstate(all="ignore"):
        results = op.evaluate(((every_value(INT8) - source.zero) * source.scale).astype(FLOAT32))
    return tabulate(b, x, np.rint(results / grid.scale), grid, name, parameter)


def _bilinear(op: Resize, x: Value) -> IntegerBilinear:
    where = next(axis.coordinates for axis in op.axes if axis)

    def stepped(extent: int, axis: Sampling | None) -> Stepped:
        target = extent if axis is None else axis.target
        return Stepped.to_size(extent, target, Interpolation.LINEAR, where, fixed_point=True)

    return IntegerBilinear((None, None, *map(stepped, x.shape[2:], op.axes[2:])))
