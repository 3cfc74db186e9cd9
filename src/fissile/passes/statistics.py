"""Lets the statistics of a whole image be gathered as it streams by, so that it need not be whole.

A norm becomes sums and a map. Each block or row is folded by itself, and the partial results are
then combined. No two threads add to one total, so the answer does not depend on which comes first,
nor on where a plan cuts the image. Integers add up exactly, so they can keep one running sum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod

from fissile.ir.graph import Graph, Node, Value
from fissile.ir.size import always_equal, depends_on_data, is_symbolic, typical
from fissile.ir.types import FLOAT32, FLOAT64, INT32, TensorType
from fissile.ops.blocks import BlockReduce
from fissile.ops.builder import Builder
from fissile.ops.expression import Fn, call, select
from fissile.ops.integer.sums import RunningSum
from fissile.ops.normalize import Normalize
from fissile.ops.pool import AveragePool
from fissile.ops.reduce import Reduce, Reduction
from fissile.ops.views import Reshape
from fissile.ops.visitor import Rewriter, visit
from fissile.passes.integer.narrow_sums import widened_input

_LEAST_IMAGE, _LEAST_SIGNAL = 1024, 8192
"""The pixels or samples from which blocks are used. A shorter last axis is taken for features."""
_BLOCK_COLUMNS, _BLOCK_ROWS = 32, 64
_MOST_UNSHARED = 2**17
"""A running sum takes one thread. A larger image keeps a sum for each row, which threads share."""
_BY_BLOCKS = (Reduction.SUM, Reduction.MEAN, Reduction.SUM_SQUARES, Reduction.MIN, Reduction.MAX)


def use_running_sums(graph: Graph, threads: int) -> Graph:
    """Makes a `RunningSum` of each global pool of narrow integers that nothing else reads."""

    def is_streamed(x: Value) -> bool:
        is_narrow = x.dtype.kind in "iu" and x.dtype.itemsize < INT32.itemsize
        if not is_narrow or x.rank != 4 or is_symbolic(*x.shape[1:]) or prod(x.shape[2:]) < 2:
            return False
        is_worthwhile = threads == 1 or typical(x.type.nbytes) <= _MOST_UNSHARED
        return is_worthwhile and x.producer is not None and graph.sole_consumer(x) is not None

    def rule(b: Rewriter, node: Node) -> Value | None:
        op = node.op
        if isinstance(op, AveragePool) and is_streamed(x := node.inputs[0]) and _is_global(op, x):
            return _rounded_mean(b, b.apply(RunningSum(), b[x]), prod(op.kernel), node.output.type)
        if isinstance(op, Reduce) and op.kind is Reduction.SUM and op.axes == (2, 3):
            narrow = widened_input(wide := node.inputs[0])
            if narrow is not None and is_streamed(narrow) and graph.sole_consumer(wide) is not None:
                return b.reshape(b.apply(RunningSum(), b[narrow]), node.output.shape)
        return None

    return visit(graph, rule)


def _is_global(op: AveragePool, x: Value) -> bool:
    """Whether its one window is the whole image, whose sum fits in int32."""
    is_plain = always_equal((op.pads, op.dilations), (((0, 0), (0, 0)), (1, 1)))
    fits = prod(x.shape[2:]) << 8 * x.dtype.itemsize < 2**30
    return is_plain and fits and always_equal(op.kernel, x.shape[2:])


def _rounded_mean(b: Builder, total: Value, count: int, type: TensorType) -> Value:
    """Halves round away from zero, and the division truncates."""
    return b.map(
        lambda v: (select(v < 0, v - count // 2, v + count // 2) / count).cast(type.dtype),
        total,
        quantization=type.quantization,
    )


def stream_statistics(graph: Graph, by_blocks: bool, norms_by_rows: bool = False) -> Graph:
    """`by_blocks` allows float64 sums, with which an image can also be cut into strips.

    Without it a norm stays whole, unless `norms_by_rows`, which has only its totals in float64.
    """
    moments = block_moments if by_blocks else _moments_by_rows if norms_by_rows else None

    def rule(b: Rewriter, node: Node) -> Value | None:
        if isinstance(node.op, Reduce):
            x = node.inputs[0]
            spatial = _spatial_axes(x, node.op.axes)
            if by_blocks and spatial and x.dtype == FLOAT32 and node.op.kind in _BY_BLOCKS:
                return _reduced(b, node.op, b[x], spatial)
            # A small tensor that another node reads later may as well be kept whole.
            if x.producer is not None and (spatial or graph.sole_consumer(x) is not None):
                return _by_rows(b, node.op, b[x])
        elif moments and isinstance(node.op, Normalize) and node.output.dtype == FLOAT32:
            return norm_by_sums(b, node, partial(moments, b))
        return None

    return visit(graph, rule)


def _spatial_axes(x: Value, axes: Sequence[int]) -> list[int]:
    """Those of the folded `axes` along which `x` may stream. None if it is too small to matter."""
    long = [axis for axis in axes if x.shape[axis] not in (0, 1)]
    if x.rank > 4 and x.rank - 1 in axes and x.rank - 2 not in axes:
        # Channels come last, in groups. Those of a group are folded afterwards.
        long = [axis for axis in long if 0 < axis < x.rank - 1]
    elif x.rank > 3 and x.rank - 1 in axes:  # batch and channels are folded afterwards
        long = [axis for axis in long if axis > 1]
    least = _LEAST_IMAGE if len(long) > 1 else _LEAST_SIGNAL
    is_large = prod(typical(x.shape[axis]) for axis in long) >= least
    return long if is_large and x.rank > 2 and x.type.size and not depends_on_data(*x.shape) else []


def _partials(b: Builder, x: Value, spatial: Sequence[int], *kinds: Reduction) -> list[Value]:
    """For each kind, a small tensor that folds to the same result as `x`.

    The first step takes one row at a time, so that only its own results wait for the second.
    """
    rows, *others = spatial
    along = others[-1:] or [rows]
    first = tuple(_BLOCK_COLUMNS if axis in along else 1 for axis in range(x.rank))
    # Of a volume, each plane is folded in small squares.
    first = tuple(8 if axis in others[:-1] else size for axis, size in enumerate(first))
    second = tuple(_BLOCK_ROWS if axis == rows else 1 for axis in range(x.rank))
    side = next((axis for axis in (1, x.rank - 1, 0) if axis not in spatial), x.rank - 1)
    joined = b.concat([b.apply(BlockReduce(kind, first), x) for kind in kinds], side)
    folded = b.apply(BlockReduce(_combining(kinds[0]), second), joined)
    return b.split(folded, [folded.shape[side] // len(kinds)] * len(kinds), side)


def _combining(kind: Reduction) -> Reduction:
    return Reduction.SUM if kind in (Reduction.MEAN, Reduction.SUM_SQUARES) else kind


def _reduced(b: Builder, op: Reduce, x: Value, spatial: Sequence[int]) -> Value:
    is_mean, count = op.kind is Reduction.MEAN, op.count(x.type)
    (partials,) = _partials(b, x, spatial, Reduction.SUM if is_mean else op.kind)
    total = b.apply(replace(op, kind=_combining(op.kind)), partials)
    return b.cast(b.map(lambda v: v / count, total) if is_mean else total, x.dtype)


def block_moments(b: Builder, x: Value, axes: Sequence[int]) -> list[Value]:
    """The float64 sum and sum of squares over `axes`, or none if `x` is too small for blocks."""
    if not (spatial := _spatial_axes(x, axes)):
        return []
    partials = _partials(b, x, spatial, Reduction.SUM, Reduction.SUM_SQUARES)
    return [b.reduce("sum", part, axes) for part in partials]


def _moments_by_rows(b: Builder, x: Value, axes: Sequence[int]) -> list[Value]:
    """Squares are taken about each row's own mean, so float32 stays accurate under a large one."""
    if not (within_row := _spatial_axes(x, axes)[1:]):
        return []
    length, count = (prod(x.shape[axis] for axis in some) for some in (within_row, axes))
    means = b.reduce("mean", x, within_row)
    within = b.reduce("sum", b.reduce("sum_squares", b.sub(x, means), within_row), axes)
    mean = b.reduce("mean", means, axes)
    between = b.reduce("sum_squares", b.sub(means, mean), axes)
    mean, within, between = (b.cast(y, FLOAT64) for y in (mean, within, between))
    squares = b.map(lambda m, u, v: m * m * count + u + v * length, mean, within, between)
    return [b.map(lambda m: m * count, mean), squares]


def norm_by_sums(
    b: Rewriter, node: Node, moments: Callable[[Value, Sequence[int]], list[Value]]
) -> Value | None:
    """A `Normalize` as a map of its input and of sums.

    `moments` gives a tensor's float64 sum and sum of squares over some axes, or declines with none.
    """
    op, x, image = node.op, b[node.inputs[0]], _image_of_groups(node)
    assert isinstance(op, Normalize)
    if image is not None and (sums := moments(b[image], range(2, image.rank))):
        # The image keeps its axes, and each channel gets the statistics of its group.
        grouped = (*x.shape[:2], image.shape[1] // x.shape[1])
        totals = [b.reduce("sum", b.reshape(each, grouped), 2) for each in sums]
        found = _coefficients(b, op, totals, grouped[2] * prod(image.shape[2:]))
        spread = (b.reshape(b.expand(y, grouped), sums[0].shape) for y in found)
        return b.reshape(_standardised(b, b[image], *spread), x.shape)
    if sums := moments(x, op.axes):
        count = prod(x.shape[axis] for axis in op.axes)
        return _standardised(b, x, *_coefficients(b, op, sums, count))
    return None


def _coefficients(b: Builder, op: Normalize, sums: Sequence[Value], count: int) -> list[Value]:
    """In float32: the mean, the scale, and the shift that makes up for rounding the mean."""
    total, squares = sums
    mean = b.map(lambda v: v / count, total) if op.centre else b.constant(0, total.dtype)
    variance = b.relu(b.map(lambda v, m: v / count - m * m, squares, mean))
    scale = b.map(lambda v: 1 / call(Fn.SQRT, v + op.epsilon), variance)
    rounded = b.cast(mean, FLOAT32)
    shift = b.map(lambda r, m, s: (r.cast(FLOAT64) - m) * s, rounded, mean, scale)
    return [rounded, b.cast(scale, FLOAT32), b.cast(shift, FLOAT32)]


def _standardised(b: Builder, x: Value, *coefficients: Value) -> Value:
    return b.map(lambda v, mean, scale, shift: (v - mean) * scale + shift, x, *coefficients)


def _image_of_groups(node: Node) -> Value | None:
    """The image of a group norm, which exporters reshape to [batch, groups, ...]."""
    (flat,), view = node.inputs, node.inputs[0].producer
    assert isinstance(node.op, Normalize)
    if view is None or not isinstance(view.op, Reshape) or flat.rank < 3:
        return None
    image = view.inputs[0]
    if node.op.axes != tuple(range(2, flat.rank)) or image.rank < 3 or not image.type.size:
        return None
    if is_symbolic(image.shape[1], flat.shape[1]) or image.shape[1] % flat.shape[1]:
        return None
    return image if always_equal(image.shape[0], flat.shape[0]) else None


def _by_rows(b: Builder, op: Reduce, x: Value) -> Value | None:
    """Folds each row, and then the rows' results."""
    within_row = tuple(axis for axis in op.axes if x.shape[axis] != 1)[1:]
    is_mean, count = op.kind is Reduction.MEAN, op.count(x.type)
    piece = replace(op, kind=Reduction.SUM) if is_mean else op
    if not within_row or piece.partials([x.type]) is None:
        return None
    rows = b.apply(Reduce(piece.kind, within_row), x)
    total = b.apply(replace(op, kind=_combining(op.kind)), rows)
    return b.map(lambda v: v / count, total) if is_mean else total
