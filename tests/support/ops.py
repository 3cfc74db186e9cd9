"""Seeded examples of every op, on awkward sizes.

`FAMILIES` maps a name to a function of a `numpy.random.Generator` that gives one `Example`.
"""

import zlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from fissile.formats.cells import run_cells
from fissile.ir.op import Op
from fissile.ir.types import TensorType
from fissile.ops.attention import Attention
from fissile.ops.blocks import BlockReduce
from fissile.ops.builder import Builder
from fissile.ops.cache import Append
from fissile.ops.conv import Conv, ConvTranspose
from fissile.ops.convert import Convert, Reinterpret
from fissile.ops.detection import DetectionPostProcess
from fissile.ops.elementwise import Fused, Map
from fissile.ops.expression import Fn, argument, call, select
from fissile.ops.frames import Frames
from fissile.ops.integer.grid import Grid
from fissile.ops.integer.lookup import lookup
from fissile.ops.integer.resize import IntegerBilinear, Stepped
from fissile.ops.integer.softmax import IntegerSoftmax
from fissile.ops.integer.sums import RunningSum, WideningSum
from fissile.ops.iota import Iota
from fissile.ops.lines import Accumulate, ArgSort, Determinant, Fourier
from fissile.ops.matmul import MatMul
from fissile.ops.move import Border, Concat, DepthToSpace, Gather, Pad, SpaceToDepth
from fissile.ops.narrow import Decode, NarrowGather, NarrowMatMul
from fissile.ops.nms import NonMaxSuppression, SoftNonMaxSuppression
from fissile.ops.normalize import Normalize
from fissile.ops.pool import AveragePool, MaxPool
from fissile.ops.recurrent import Recurrent
from fissile.ops.reduce import Reduce, Reduction
from fissile.ops.resize import Coordinates, Interpolation, Resize, Sampling
from fissile.ops.scatter import Scatter
from fissile.ops.selection import NonZero, Unique
from fissile.ops.size_tensor import SizeTensor
from fissile.ops.softmax import Softmax
from fissile.ops.views import Expand, Reshape, Slice, Transpose

FAMILIES = {}


@dataclass(frozen=True)
class Example:
    """An op with inputs that suit it. `constant` marks those that a model would hold."""

    op: Op
    arrays: tuple
    constant: tuple

    @property
    def types(self):
        return tuple(TensorType(x.shape, x.dtype) for x in self.arrays)

    def evaluate(self):
        with np.errstate(all="ignore"):
            return np.asarray(self.op.evaluate(*self.arrays))

    def graph(self):
        """A graph of this one node, whose result is "output", and its feeds."""
        b, feeds, inputs = Builder(), {}, []
        for i, (array, constant) in enumerate(zip(self.arrays, self.constant, strict=True)):
            if constant:
                inputs.append(b.constant(array, array.dtype))
            else:
                inputs.append(b.input(f"x{i}", array.shape, array.dtype))
                feeds[f"x{i}"] = array
        return b.build(b.apply(self.op, *inputs)), feeds

    def __str__(self):
        return f"{self.op!r} on {', '.join(map(str, self.types))}"


def examples(name, count):
    """The first `count` examples of a family, each with the generator that made it."""
    for seed in range(count):
        rng = np.random.default_rng([zlib.crc32(name.encode()), seed])
        yield FAMILIES[name](rng), rng


def family(generate):
    FAMILIES[generate.__name__] = generate
    return generate


def example(op, *arrays, constants=()):
    return Example(op, arrays, tuple(i in constants for i in range(len(arrays))))


def between(rng, low, high):
    """Both ends are included."""
    return int(rng.integers(low, high + 1))


def pick(rng, options):
    options = list(options)
    return options[rng.integers(len(options))]


def flip(rng, chance=0.5):
    return bool(rng.random() < chance)


def tensor(rng, shape, dtype="float32"):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    limits = np.iinfo(dtype)
    low, high = (limits.min, limits.max) if dtype.itemsize <= 2 else (max(limits.min, -99), 99)
    return np.asarray(rng.integers(low, high + 1, shape), dtype)


def any_shape(rng, lowest_rank=1, highest_rank=4):
    """The last axis sometimes spans a few vectors, with a remainder."""
    shape = [pick(rng, (1, 2, 3, 4, 5, 7)) for _ in range(between(rng, lowest_rank, highest_rank))]
    if shape and flip(rng, 0.3):
        shape[-1] = pick(rng, (16, 17, 35))
    return tuple(shape)


def _movable(rng, shape):
    return tensor(rng, shape, pick(rng, ("float32", "float32", "int8", "int64")))


def _stretched(rng, shape):
    """A shape that broadcasts to `shape`."""
    return tuple(1 if flip(rng, 0.3) else n for n in shape)


# Windows


def _window(rng, rank=None, pads_inside=False):
    """Extents, kernel and geometry. Pads may be wider than the window, unless `pads_inside`."""
    rank = rank or pick(rng, (1, 2, 2, 2, 2, 3))
    axes = []
    for _ in range(rank):
        kernel = pick(rng, (1, 2, 3, 3, 5) if rank < 3 else (1, 2, 3))
        stride, dilation = pick(rng, (1, 1, 2, 3)), pick(rng, (1, 1, 1, 2, 3) if rank < 3 else (1,))
        span = (kernel - 1) * dilation + 1
        widest = kernel - 1 if pads_inside or flip(rng, 0.8) else span + 1
        pad = (between(rng, 0, widest), between(rng, 0, widest))
        extent = max(span - sum(pad), 1) + between(rng, 0, 11 if rank < 3 else 4)
        axes.append((extent, kernel, stride, dilation, pad))
    extents, kernel, *geometry = zip(*axes, strict=True)
    return extents, kernel, geometry


def _channels(rng):
    return pick(rng, (1, 2, 3, 5, 8, 16, 19, 33))


def _convolution(rng, kind, groups, depth, filters, dtype="float32", rank=None):
    extents, kernel, (strides, dilations, pads) = _window(rng, rank)
    if kind is ConvTranspose:
        extents = tuple(between(rng, 1, 6) for _ in extents)
        pads = []
        for n, k, s, d in zip(extents, kernel, strides, dilations, strict=True):
            room = (n - 1) * s + (k - 1) * d
            before = between(rng, -1, min(room, k))
            pads.append((before, between(rng, -s, min(room - max(before, 0), k))))
    zeros = (0, 0)
    if dtype != "float32":
        weight_zero = int(tensor(rng, (), dtype)) if dtype == "uint8" else 0
        zeros = (0 if dtype == "int16" else int(tensor(rng, (), dtype)), weight_zero)
    x = tensor(rng, (pick(rng, (1, 1, 2, 3)), groups * depth, *extents), dtype)
    w = tensor(rng, (groups * filters, depth, *kernel), "int8" if dtype == "int16" else dtype)
    return example(kind(strides, dilations, tuple(pads), groups, *zeros), x, w, constants=[1])


def _any_groups(rng):
    """Groups, inputs in each and outputs in each: plain, depthwise or grouped."""
    return pick(
        rng,
        (
            (1, _channels(rng), _channels(rng)),
            (_channels(rng), 1, 1),
            (between(rng, 2, 4), between(rng, 1, 5), between(rng, 1, 5)),
        ),
    )


@family
def conv(rng):
    return _convolution(rng, Conv, 1, _channels(rng), _channels(rng))


@family
def pointwise_conv(rng):
    depth, filters = _channels(rng), _channels(rng)
    x = tensor(rng, (between(rng, 1, 2), depth, between(rng, 1, 9), between(rng, 1, 17)))
    op = Conv((pick(rng, (1, 1, 2)),) * 2, (1, 1), ((0, 0), (0, 0)))
    return example(op, x, tensor(rng, (filters, depth, 1, 1)), constants=[1])


@family
def depthwise_conv(rng):
    return _convolution(rng, Conv, _channels(rng), 1, pick(rng, (1, 1, 1, 2)))


@family
def grouped_conv(rng):
    return _convolution(rng, Conv, between(rng, 2, 4), between(rng, 2, 9), between(rng, 1, 9))


@family
def integer_conv(rng):
    dtype = pick(rng, ("int8", "int8", "uint8", "int16"))
    return _convolution(rng, Conv, *_any_groups(rng), dtype, rank=2)


@family
def conv_transpose(rng):
    return _convolution(rng, ConvTranspose, *_any_groups(rng))


@family
def integer_conv_transpose(rng):
    return _convolution(rng, ConvTranspose, *_any_groups(rng), "int8", rank=2)


@family
def max_pool(rng):
    extents, kernel, geometry = _window(rng, pads_inside=flip(rng, 0.8))
    dtype = pick(rng, ("float32", "float32", "int8"))
    x = tensor(rng, (between(rng, 1, 2), _channels(rng), *extents), dtype)
    return example(MaxPool(*geometry, kernel), x)


@family
def average_pool(rng):
    extents, kernel, geometry = _window(rng, pads_inside=flip(rng, 0.8))
    counted = tuple(
        (between(rng, 0, before), between(rng, 0, after)) for before, after in geometry[2]
    )
    counted = pick(rng, (counted, geometry[2], ((0, 0),) * len(kernel)))
    dtype = pick(rng, ("float32", "float32", "int8"))
    x = tensor(rng, (between(rng, 1, 2), _channels(rng), *extents), dtype)
    return example(AveragePool(*geometry, kernel, counted), x)


@family
def resize(rng):
    shape = (between(rng, 1, 2), _channels(rng), between(rng, 1, 9), between(rng, 1, 9))
    how, where = pick(rng, Interpolation), pick(rng, Coordinates)
    options = (pick(rng, (-0.75, -0.5)), flip(rng, 0.2), how.blends and flip(rng, 0.2))
    axes = [None, None]
    for source in shape[2:]:
        scale = pick(rng, (0.4, 0.5, 1.5, 2.0, 2.0, 2.7, 3.0))
        target = max(int(source * scale), 1)
        scale = target / source if flip(rng) or source * scale < 1 else scale
        axes.append(Sampling(source, target, scale, how, where, *options))
    if flip(rng, 0.2):
        axes[between(rng, 2, 3)] = None
    return example(Resize(tuple(axes)), tensor(rng, shape) if how.blends else _movable(rng, shape))


# Products and reductions


def _product(rng, dtype, zeros=()):
    batch = any_shape(rng, 0, 2)[:2]
    m, k, n = (pick(rng, (1, 2, 5, 7, 16, 19, 35)) for _ in range(3))
    weights = flip(rng, 0.7)
    a = tensor(rng, (*(batch if weights else _stretched(rng, batch)), m, k), dtype)
    b = tensor(rng, (*((1,) * len(batch) if weights else _stretched(rng, batch)), k, n), dtype)
    return example(MatMul(*zeros), a, b, constants=[1] if weights else [])


@family
def matmul(rng):
    return _product(rng, "float32")


@family
def integer_matmul(rng):
    dtype = pick(rng, ("int8", "uint8"))
    return _product(rng, dtype, tensor(rng, 2, dtype).tolist())


def _narrow_weights(rng, rounds_input=False):
    """A `Decode`, and a matrix of weights as it takes them."""
    rows, depth = between(rng, 1, 70), between(rng, 1, 100)
    if not rounds_input and flip(rng, 0.3):
        dtype = pick(rng, (np.float16, ml_dtypes.bfloat16, np.float32))
        scale = pick(rng, (1, 1e-5))
        return Decode(), [(scale * rng.standard_normal((rows, depth))).astype(dtype)]
    bits, block = pick(rng, (2, 4, 8)), pick(rng, (16, 32, 64, depth))
    blocks, is_signed = -(-depth // block), flip(rng)
    low = -(2**bits) // 2 * is_signed
    if is_signed:
        data = rng.integers(low, -low, (rows, depth), "int8")
    else:
        data = rng.integers(0, 256, (rows, -(-blocks * block * bits // 8)), "uint8")
    numbers = [rng.standard_normal((rows, blocks), "float32")]
    if flip(rng):
        zeros = rng.integers(low, low + 2**bits, (rows, blocks))
        numbers.append(zeros.astype(pick(rng, (data.dtype, "float32"))))
    return Decode(bits, depth, block, low + 2**bits // 2, rounds_input), [data, *numbers]


@family
def decode(rng):
    op, stored = _narrow_weights(rng)
    return example(op, *stored)


def _narrow_product(rng, rounds_input):
    op, stored = _narrow_weights(rng, rounds_input)
    rows = pick(rng, ((1,), (3,), (1, 2), (between(rng, 4, 15),), (2, between(rng, 1, 7))))
    shape = (*rows, op.evaluate(*stored).shape[1])
    # Each group holds whole multiples of its peak over 127, so rounding them loses nothing.
    x = rng.integers(-127, 128, shape).astype("float32")
    x[..., ::4] = 127
    x *= rng.uniform(-1, 1, (*rows, 4)).astype("float32").repeat(32, -1)[..., : shape[-1]]
    return example(NarrowMatMul(op), x, *stored, constants=(1, 2, 3))


@family
def narrow_matmul(rng):
    return _narrow_product(rng, False)


@family
def narrow_matmul_that_may_round(rng):
    return _narrow_product(rng, True)


@family
def narrow_gather(rng):
    op, stored = _narrow_weights(rng)
    shape = pick(rng, ((), (5,), (2, 3)))
    indices = rng.integers(-len(stored[0]), len(stored[0]), shape)
    return example(NarrowGather(op), np.asarray(indices), *stored, constants=(1, 2, 3))


@family
def reduce(rng):
    kind, shape = pick(rng, Reduction), any_shape(rng)
    count = 1 if kind.gives_index else between(rng, 1, len(shape))
    axes = tuple(sorted(rng.permutation(len(shape))[:count].tolist()))
    x = tensor(rng, shape, pick(rng, ("float32", "float32", "int32")))
    if kind is Reduction.PRODUCT:
        x = 1 + x / 16 if x.dtype.kind == "f" else x % 2 * 2 - 1
    if kind.gives_index:
        x = np.round(x)  # makes ties
    return example(Reduce(kind, axes, flip(rng), kind.gives_index and flip(rng)), x)


@family
def block_reduce(rng):
    kind = pick(rng, (Reduction.SUM, Reduction.SUM_SQUARES, Reduction.MIN, Reduction.MAX))
    x = tensor(rng, any_shape(rng), pick(rng, ("float32", "float64")))
    return example(BlockReduce(kind, tuple(pick(rng, (1, 1, 2, 5)) for _ in x.shape)), x)


@family
def widening_sum(rng):
    x = tensor(rng, any_shape(rng), pick(rng, ("int8", "uint8", "int16")))
    axes = tuple(axis for axis in range(x.ndim) if flip(rng)) or (0,)
    return example(WideningSum(axes, flip(rng), np.dtype(pick(rng, ("int16", "int32")))), x)


@family
def running_sum(rng):
    shape = [between(rng, 1, 11) for _ in range(4)]
    return example(RunningSum(), tensor(rng, shape, pick(rng, ("int8", "uint8", "int16"))))


@family
def softmax(rng):
    shape = any_shape(rng)
    first = between(rng, 0, len(shape) - 1)
    axes = (first,) if flip(rng, 0.7) else tuple(range(first, len(shape)))
    return example(Softmax(axes, flip(rng, 0.3)), 4 * tensor(rng, shape))


@family
def attention(rng):
    batch = tuple(between(rng, 1, 3) for _ in range(between(rng, 0, 2)))
    rows, keys = pick(rng, (1, 5, 31)), pick(rng, (1, 7, 16, 37, 115))
    depth, width = pick(rng, (1, 6, 32)), pick(rng, (1, 19, 32, 70))

    def some(shape):
        return tuple(n if flip(rng, 0.7) else 1 for n in shape)

    q, k = tensor(rng, (*batch, rows, depth)), tensor(rng, (*some(batch), depth, keys))
    v, scores = tensor(rng, (*some(batch), keys, width)), (*batch, rows, keys)
    score, offset, hidden = argument(0, "float32"), argument(1, "float32"), argument(2, "bool")
    if flip(rng, 0.3):
        return example(Attention(Map(score), Map(score)), q, k, v)
    before = Map(select(hidden, pick(rng, (-1e4, -3e38)), score * 0.3 + offset))
    after = Map(select(hidden, 0.0, score) if flip(rng) else score)
    *others, columns = some(scores)
    first, last = rng.integers(0, keys // 2 + 1, (2, *others, 1)) + between(rng, 0, keys // 2)
    outside = (np.arange(columns) < first - keys // 3) | (np.arange(columns) > last)
    masks = (
        tensor(rng, some(scores)),
        outside if flip(rng, 0.7) else rng.random(outside.shape) < 0.3,
    )
    return example(Attention(before, after), q, k, v, *masks)


@family
def append(rng):
    batch, heads, size = between(rng, 1, 3), between(rng, 1, 3), pick(rng, (1, 8, 19, 80))
    old, added = between(rng, 0, 6), between(rng, 1, 4)
    past, new = (tensor(rng, (batch, heads, rows, size)) for rows in (old, added))
    if flip(rng, 0.3):
        order = rng.permutation(4).tolist()
        past, new = (np.ascontiguousarray(x.transpose(order)) for x in (past, new))
        return example(Append(order.index(2), old + added), past, new)
    kept = rng.integers(0, old + 1, batch, "int32")
    return example(Append(2, int(kept.max()) + added + between(rng, 0, 2)), past, new, kept)


# Elementwise work


def _float_body(rng, count):
    """An expression that reads every argument, and is smooth enough to compare."""
    body = argument(0, "float32")
    for i in range(1, count):
        body = call(pick(rng, (Fn.ADD, Fn.SUB, Fn.MUL, Fn.MAX)), body, argument(i, "float32"))
    return pick(
        rng,
        (
            body + 0.5,
            body.clip(0),
            body.clip(0, 6),
            body * call(Fn.SIGMOID, body),
            call(Fn.TANH, body),
            select(body < 0, body * 0.1, body),
            body * (body / 6 + 0.5).clip(0, 1),
        ),
    )


@family
def map_floats(rng):
    shape, count = any_shape(rng), between(rng, 1, 3)
    arrays = [tensor(rng, _stretched(rng, shape)) for _ in range(count)]
    constants = [i for i in range(1, count) if flip(rng)]
    return example(Map(_float_body(rng, count)), *arrays, constants=constants)


@family
def map_integers(rng):
    shape, dtype = any_shape(rng), pick(rng, ("int8", "uint8", "int32", "int64"))
    fn = pick(rng, (Fn.ADD, Fn.SUB, Fn.MUL, Fn.MIN, Fn.MAX, Fn.LESS, Fn.EQUAL, Fn.AND, Fn.XOR))
    x, y = tensor(rng, shape, dtype), tensor(rng, _stretched(rng, shape), dtype)
    return example(Map.binary(fn, x.dtype), x, y)


@family
def fused(rng):
    core = pick(rng, (conv, pointwise_conv, depthwise_conv, grouped_conv, conv_transpose, matmul))
    inner = core(rng)
    shape = inner.op.infer(*inner.types).shape
    channel = len(shape) - 1 if core is matmul else 1
    bias = tensor(rng, [n if axis == channel else 1 for axis, n in enumerate(shape)])
    extras = [bias, tensor(rng, shape)][: between(rng, 0, 2)]
    op = Fused(inner.op, 2, Map(_float_body(rng, 1 + len(extras))))
    return Example(op, (*inner.arrays, *extras), (*inner.constant, *(True, False)[: len(extras)]))


# Moves and views


@family
def concat(rng):
    shape = any_shape(rng)
    axis, first = between(rng, 0, len(shape) - 1), _movable(rng, shape)
    others = (
        tensor(rng, (*shape[:axis], between(rng, 1, 6), *shape[axis + 1 :]), first.dtype)
        for _ in range(between(rng, 1, 3))
    )
    return example(Concat(axis), first, *others)


@family
def pad(rng):
    shape, pads = any_shape(rng), []
    for extent in shape:
        widest = pick(rng, (0, 0, 2, min(extent - 1, 4), min(2 * extent + 1, 9)))
        before = between(rng, -min(extent - 1, 2) if flip(rng, 0.2) else 0, widest)
        room = extent + min(before, 0) - 1
        pads.append((before, between(rng, -min(room, 2) if flip(rng, 0.2) else 0, widest)))
    return example(Pad(tuple(pads), pick(rng, Border), pick(rng, (0, 3))), _movable(rng, shape))


@family
def gather(rng):
    shape = any_shape(rng, 1, 3)
    axis = between(rng, 0, len(shape) - 1)
    indices = np.asarray(rng.integers(-shape[axis], shape[axis], any_shape(rng, 0, 2)))
    return example(Gather(axis), _movable(rng, shape), indices, constants=[1] * flip(rng))


@family
def depth_to_space(rng):
    block = between(rng, 2, 3)
    shape = (between(rng, 1, 2), between(rng, 1, 5) * block**2, *rng.integers(1, 7, 2).tolist())
    return example(DepthToSpace(block, flip(rng)), _movable(rng, shape))


@family
def space_to_depth(rng):
    block = between(rng, 2, 3)
    shape = (between(rng, 1, 2), between(rng, 1, 5), *(block * rng.integers(1, 6, 2)).tolist())
    return example(SpaceToDepth(block), _movable(rng, shape))


@family
def transpose(rng):
    shape = any_shape(rng, 2, 5)
    return example(Transpose(tuple(rng.permutation(len(shape)).tolist())), _movable(rng, shape))


@family
def reshape(rng):
    factors = [pick(rng, (1, 2, 2, 3, 4, 5)) for _ in range(between(rng, 1, 5))]

    def grouped():
        shape = [1]
        for factor in rng.permutation(factors).tolist() if flip(rng, 0.2) else factors:
            shape[-1] *= factor
            shape += [1] * flip(rng, 0.6)
        return tuple(shape)

    return example(Reshape(grouped()), _movable(rng, grouped()))


@family
def strided_slice(rng):
    shape, ranges = any_shape(rng), []
    for extent in shape:
        step = pick(rng, (1, 1, 1, 2, 3, -1, -2))
        picked = range(extent)[between(rng, 0, extent - 1) if flip(rng) else None :: step]
        ranges.append(picked[: between(rng, 1, len(picked))] if flip(rng) else picked)
    op = Slice(*zip(*((r.start, len(r), r.step) for r in ranges), strict=True))
    return example(op, _movable(rng, shape))


@family
def expand(rng):
    shape = any_shape(rng)
    return example(Expand(shape), _movable(rng, _stretched(rng, shape)))


@family
def normalize(rng):
    shape = any_shape(rng, 2)
    first = between(rng, 1, len(shape) - 1)
    axes = tuple(range(first, len(shape))) if flip(rng, 0.8) else (first,)
    return example(Normalize(axes, 1e-3, flip(rng, 0.7)), 2 * tensor(rng, shape) + 1)


# Quantised tensors


@family
def map_rescale(rng):
    shape = any_shape(rng)
    each = _stretched(rng, shape)
    multipliers = rng.integers(2**30, 2**31, each, dtype="int32")
    shifts = rng.integers(-14, 3, each, dtype="int32")
    steps = call(Fn.RESCALE, *(argument(i, "int32") for i in range(3)))
    body = (steps + 3).clip(-128, 127).cast("int8") if flip(rng) else steps
    sums = rng.integers(-(2**17), 2**17, shape, dtype="int32")
    return example(Map(body), sums, multipliers, shifts, constants=[1, 2])


@family
def map_lookup(rng):
    x = tensor(rng, any_shape(rng), pick(rng, ("int8", "uint8")))
    return example(Map(lookup(argument(0, x.dtype), tensor(rng, 256, x.dtype))), x)


@family
def integer_softmax(rng):
    shape, dtype = any_shape(rng), np.dtype(pick(rng, ("int8", "int8", "uint8")))
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    scale, grid = pick(rng, (0.02, 0.1)), Grid(dtype, 1 / 256, low, low, high)
    op = IntegerSoftmax(between(rng, 0, len(shape) - 1), scale, 1.0, grid)
    return example(op, tensor(rng, shape, dtype))


@family
def integer_bilinear(rng):
    shape = (1, _channels(rng), between(rng, 1, 7), between(rng, 1, 7))
    where = pick(rng, (Coordinates.ASYMMETRIC, Coordinates.HALF_PIXEL, Coordinates.ALIGN_CORNERS))
    fixed, axes = flip(rng), [None, None]
    for source in shape[2:]:
        target = between(rng, 1, 3 * source)
        how = (target / source, Interpolation.LINEAR, where)
        axes.append(Stepped(source, target, *how, fixed_point=fixed))
    return example(IntegerBilinear(tuple(axes)), tensor(rng, shape, "int8" if fixed else "uint8"))


# Rarer ops


@family
def accumulate(rng):
    shape = any_shape(rng)
    op = Accumulate(pick(rng, (Fn.ADD, Fn.MUL)), between(rng, 0, len(shape) - 1))
    return example(op, 1 + tensor(rng, shape) / 8)


@family
def arg_sort(rng):
    shape = any_shape(rng)
    axis = between(rng, 0, len(shape) - 1)
    op = ArgSort(axis, between(rng, 1, shape[axis]), flip(rng))
    return example(op, np.round(2 * tensor(rng, shape)))


@family
def fourier(rng):
    shape, inverse, one_sided = any_shape(rng, 2, 3), flip(rng), flip(rng, 0.3)
    op = Fourier(between(rng, 1, len(shape) - 1), between(rng, 2, 9), inverse, one_sided)
    parts = 1 + inverse if one_sided else between(rng, 1, 2)
    return example(op, tensor(rng, (*shape, parts)))


@family
def determinant(rng):
    size = between(rng, 1, 4)
    return example(Determinant(), tensor(rng, (*any_shape(rng, 0, 2), size, size)))


@family
def scatter(rng):
    shape, combine = any_shape(rng, 1, 3), pick(rng, (None, Fn.ADD, Fn.MUL, Fn.MIN, Fn.MAX))
    indices = rng.choice(shape[0], between(rng, 1, shape[0]), replace=combine is not None)
    updates = tensor(rng, (len(indices), *shape[1:]))
    return example(Scatter(combine), tensor(rng, shape), indices, updates)


@family
def suppress(rng):
    images, classes, count = between(rng, 1, 3), between(rng, 1, 3), between(rng, 1, 9)
    limits = np.array(between(rng, -1, 9)), np.array(0.3, "f"), *[np.array(0, "f")] * flip(rng)
    boxes, scores = tensor(rng, (images, count, 4)), tensor(rng, (images, classes, count))
    return example(NonMaxSuppression(between(rng, 1, 5)), boxes, scores, *limits)


@family
def suppress_softly(rng):
    count, limits = between(rng, 1, 30), (0.4, pick(rng, (-9, 0)), pick(rng, (0, -2)))
    operands = tensor(rng, (count, 4)), tensor(rng, (count,)), *(np.array(x, "f") for x in limits)
    return example(SoftNonMaxSuppression(between(rng, 1, 12)), *operands)


@family
def detect(rng):
    count, classes = between(rng, 1, 9), between(rng, 1, 3)
    counts = between(rng, 1, 5), between(rng, 1, 2), classes
    op = DetectionPostProcess(*counts, 0.0, 0.3, 10.0, 9.0, 5.0, 4.0, 2, flip(rng))
    scores, anchors = tensor(rng, (1, count, classes + flip(rng))), np.abs(tensor(rng, (count, 4)))
    return example(op, tensor(rng, (1, count, 4)), scores, anchors)


@family
def non_zero(rng):
    return example(NonZero(), rng.random(pick(rng, (0, 1, 5, 37, 200))) < pick(rng, (0.02, 0.5, 1)))


@family
def unique(rng):
    x = rng.integers(-1, 3, (pick(rng, (0, 1, 2, 9, 40)), pick(rng, (0, 1, 1, 1, 3))))
    if flip(rng):
        return example(Unique(flip(rng)), x.astype(pick(rng, ("bool", "uint8", "int64"))))
    return example(Unique(flip(rng)), np.array([0, -0.0, np.nan, -2], pick(rng, "fd"))[x])


@family
def frames(rng):
    length, hop = between(rng, 1, 20), between(rng, 1, 7)
    shape = between(rng, 1, 3), length + between(rng, 0, 30), between(rng, 1, 2)
    return example(Frames(length, hop), tensor(rng, shape))


@family
def recurrent(rng):
    """A gated cell with a projection. It may normalise its sums, or keep its output in bytes."""
    frames, batch, directions = between(rng, 0, 4), pick(rng, (1, 1, 2, 7, 29)), between(rng, 1, 2)
    cells, width = pick(rng, (1, 4, 19, 45)), pick(rng, (1, 3, 10))
    kind, b = pick(rng, ("plain", "computed", "normalised", "integer")), Builder()
    dtype, arrays = "int8" if kind == "integer" else "float32", {}

    def given(array):
        x = b.input(f"x{len(arrays)}", array.shape, array.dtype)
        arrays[x] = array
        return x

    def cell(states, items):
        (hidden, memory), (item,) = states, items
        weights = b.constant(tensor(rng, (width, 2 * cells), dtype))
        if kind == "integer":
            sums = b.add(b.cast(b.apply(MatMul(-7), hidden, weights), "int16"), item)
            memory = b.map(lambda u, v, m: u * v + m, *b.split(sums, [cells] * 2, 1), memory)
            hidden = b.apply(
                MatMul(), b.cast(memory, dtype), b.constant(tensor(rng, (cells, width), dtype))
            )
            return [b.cast(hidden, dtype), memory, b.cast(hidden, dtype)]
        sums = b.add(b.matmul(hidden, weights), item)
        if kind == "normalised":
            sums = b.mul(b.sub(sums, b.reduce("mean", sums, 1)), tensor(rng, 2 * cells))
        gate, candidate = b.split(sums, [cells] * 2, 1)
        memory = b.add(b.mul(b.sigmoid(gate), memory), b.tanh(candidate))
        hidden = b.matmul(memory, tensor(rng, (cells, width)) / cells)
        return [hidden, memory, hidden]

    wide = "int16" if kind == "integer" else dtype
    states = [
        given(tensor(rng, (batch, directions, n), t)) for n, t in ((width, dtype), (cells, wide))
    ]
    sequence = given(tensor(rng, (frames, batch, directions, 2 * cells), wide))
    run_cells(b, [cell] * directions, [flip(rng) for _ in range(directions)], states, [sequence])
    node = next(node for node in b.nodes if isinstance(node.op, Recurrent))
    inputs = [x.array if x.constant else arrays[x] for x in node.inputs]
    return example(node.op, *inputs, constants=range(3, 0 if kind == "computed" else len(inputs)))


@family
def convert(rng):
    narrow = pick(rng, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn))
    return example(Convert(np.dtype("float32")), tensor(rng, any_shape(rng)).astype(narrow))


@family
def iota(rng):
    return example(Iota(between(rng, 1, 9), np.dtype(pick(rng, ("int64", "float32")))))


@family
def size_tensor(rng):
    shape = pick(rng, ((), (3,), (2, 2)))
    sizes = tuple(between(rng, 0, 99) for _ in np.ndindex(shape))
    return example(SizeTensor(sizes, shape, np.dtype(pick(rng, ("int64", "int32", "float32")))))


@family
def reinterpret(rng):
    return example(Reinterpret(np.dtype("int32")), tensor(rng, any_shape(rng)))
