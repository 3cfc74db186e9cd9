"""Examples that reach the corners of the CPU kernels, beside those that every op shares."""

import zlib

import numpy as np

from fissile.ops.attention import Attention
from fissile.ops.conv import Conv, ConvTranspose
from fissile.ops.convert import Reinterpret
from fissile.ops.elementwise import Fused, Map
from fissile.ops.expression import Fn, argument, call, select
from fissile.ops.lines import Accumulate, ArgSort, Fourier
from fissile.ops.matmul import MatMul
from fissile.ops.move import Gather, Pad
from fissile.ops.nms import NonMaxSuppression
from fissile.ops.normalize import Normalize
from fissile.ops.pool import AveragePool, MaxPool
from fissile.ops.reduce import Reduce, Reduction
from fissile.ops.resize import Coordinates, Interpolation, Resize, Sampling
from fissile.ops.scatter import Scatter
from fissile.ops.softmax import Softmax
from tests.support.ops import FAMILIES, Example, any_shape, between, example, flip, pick, tensor

CORNERS = {}
TYPES = ("float32", "float32", "float32", "bool", "uint8", "int16", "int32", "int64", "float64")


def corner(generate):
    CORNERS[generate.__name__] = generate
    return generate


def all_examples(name, count):
    """As `examples`, for the families of both kinds."""
    for seed in range(count):
        rng = np.random.default_rng([zlib.crc32(name.encode()), seed])
        yield (FAMILIES | CORNERS)[name](rng), rng


def with_epilogue(rng, inner):
    """The example with a bias, a residual or a change of type fused onto it."""
    if isinstance(inner.op, Fused | Map):
        return inner
    result = inner.op.infer(*inner.types)
    along = pick(rng, (1, result.rank - 1))
    bias = tensor(rng, [n if a == along else 1 for a, n in enumerate(result.shape)], result.dtype)
    extras = [bias, tensor(rng, result.shape, result.dtype)][: between(rng, 0, 2)]
    body = argument(0, result.dtype)
    for i in range(len(extras)):
        body = body + argument(i + 1, result.dtype)
    if flip(rng, 0.2):
        body = body.cast("float64")
    elif result.dtype.kind != "b":
        body = call(Fn.MAX, body, 0) + 1
    op = Fused(inner.op, len(inner.arrays), Map(body))
    return Example(op, (*inner.arrays, *extras), (*inner.constant, *[False] * len(extras)))


def _long_shape(rng):
    """Two or three axes, of which one or two span many vectors."""
    shape = [pick(rng, (1, 2, 3, 4, 6, 9, 16, 24, 37)), pick(rng, (33, 64, 130, 301))]
    shape += [between(rng, 1, 5)] * flip(rng)
    return tuple(rng.permutation(shape).tolist())


def _any_axes(rng, rank):
    return tuple(sorted(rng.permutation(rank)[: between(rng, 1, rank)].tolist()))


def _spoiled(rng, x, *values):
    for value in values:
        if x.size and x.dtype.kind == "f" and flip(rng, 0.3):
            x.flat[rng.integers(x.size, size=2)] = value
    return x


def long_sums(terms=250**2):
    """Each op that adds, with its result. The terms are equal, so their errors lean one way."""

    def filled(*shape):
        return np.full(shape, 0.7, "f")

    def conv(x, w, groups=1, constants=(1,)):
        op = Conv((1, 1), (1, 1), ((0, 0), (0, 0)), groups)
        return example(op, filled(*x), filled(*w), constants=constants)

    same, pads, side = Map(argument(0, "f")), ((0, 0), (0, 0)), int(terms**0.5)
    for case in (
        example(MatMul(), filled(15, terms), filled(terms, 9), constants=[1]),
        example(MatMul(), filled(1, terms), filled(terms, 3), constants=[1]),
        example(MatMul(), filled(3, terms), filled(terms, 3)),
        conv((1, terms, 1, 2), (9, terms, 1, 1)),
        conv((1, 1, side, side + 1), (3, 1, side, side), constants=()),
        conv((1, 2, 1, terms + 1), (2, 1, 1, terms), groups=2),
    ):
        yield case, 0.49 * terms
    pool = AveragePool((1, 1), (1, 1), pads, (side, side), pads)
    yield example(pool, filled(1, 3, side, side)), 0.7
    yield example(Attention(same, same), filled(2, 1), filled(1, terms), filled(terms, 3)), 0.7


@corner
def copies(rng):
    x = tensor(rng, _long_shape(rng) if flip(rng, 0.8) else any_shape(rng, 0, 6), pick(rng, TYPES))
    return example(Map(argument(0, x.dtype)), x)


@corner
def scaled_images(rng):
    channels = pick(rng, (2, 3, 4, 5, 12, 20))
    x = tensor(
        rng, (between(rng, 1, 2), channels, between(rng, 1, 5), between(rng, 5, 40)), "uint8"
    )
    scale = tensor(rng, (1, channels, 1, 1))
    mask = tensor(rng, (1, 1, *x.shape[2:]), "bool")
    body = select(argument(2, bool), argument(0, "uint8").cast("f") * argument(1, "f"), 1)
    return example(Map(body), x, scale, mask)


@corner
def reinterpret(rng):
    return example(Reinterpret(np.dtype("int32")), tensor(rng, any_shape(rng)))


@corner
def wide_conv(rng):
    """Deep and large enough for Winograd, for several panels, and for runs of whole tiles."""
    depth, filters = pick(rng, (16, 24, 35, 64)), pick(rng, (16, 40, 83))
    size, is_depthwise = pick(rng, (3, 3, 3, 1, 5)), flip(rng, 0.25)
    x = tensor(rng, (between(rng, 1, 2), depth, between(rng, 5, 14), between(rng, 5, 30)))
    w = tensor(rng, (depth, 1, size, size) if is_depthwise else (filters, depth, size, size))
    pads = tuple((between(rng, 0, size // 2), between(rng, 0, size // 2)) for _ in range(2))
    op = Conv((pick(rng, (1, 1, 1, 2)),) * 2, (1, 1), pads, depth if is_depthwise else 1)
    return example(op, x, w, constants=[1])


@corner
def few_filters_conv(rng):
    """A last layer, whose vectors run along the input channels."""
    depth, size = pick(rng, (8, 12, 16, 48)), pick(rng, (1, 3, 3, 9))
    x = tensor(rng, (1, depth, between(rng, 2, 6), between(rng, 5, 30)))
    w = tensor(rng, (between(rng, 1, 7), depth, size, size))
    return example(
        Conv((1, 1), (1, 1), ((size // 2,) * 2,) * 2), x, w, constants=[1] * flip(rng, 0.8)
    )


@corner
def computed_weights_conv(rng):
    names = ["conv", "pointwise_conv", "depthwise_conv", "grouped_conv", "conv_transpose"]
    found = wide_conv(rng) if flip(rng, 0.3) else FAMILIES[pick(rng, names)](rng)
    return example(found.op, *found.arrays)


@corner
def small_map_conv(rng):
    """More weights than a small cache holds, for a map that fits in registers."""
    depth, filters = pick(rng, (19, 48, 70)), pick(rng, (16, 21, 40))
    x = tensor(rng, (between(rng, 1, 2), depth, between(rng, 3, 7), between(rng, 3, 9)))
    pads = tuple((between(rng, 0, 2), between(rng, 0, 1)) for _ in range(2))
    return example(
        Conv((1, 1), (1, 1), pads), x, tensor(rng, (filters, depth, 3, 3)), constants=[1]
    )


@corner
def winograd_window(rng):
    """Long, dilated or grouped windows of any rank, and sometimes an outlier under them."""
    depth, filters, groups = pick(rng, (8, 16, 19)), pick(rng, (3, 16, 21)), pick(rng, (1, 1, 3))
    window = [pick(rng, (1, 2, 3, 3, 4, 5, 7)) for _ in range(pick(rng, (1, 2, 2, 2, 3)))]
    window[-pick(rng, (1, 2)[: len(window)])] = pick(rng, (3, 3, 5, 6, 8))
    dilations = tuple(pick(rng, (1, 1, 2, 5)) for _ in window)
    spans = [(k - 1) * d + 1 for k, d in zip(window, dilations, strict=True)]
    pads = tuple(tuple(pick(rng, (0, span // 2, span - 1)) for _ in "ab") for span in spans)
    least = [max(span - sum(pad), 1) for span, pad in zip(spans, pads, strict=True)]
    extents = [n + between(rng, 0, 24 // len(window)) for n in least]
    x = tensor(rng, (between(rng, 1, 2), groups * depth, *extents))
    if flip(rng):
        x.flat[between(rng, 0, x.size - 1)] = np.nan
    w = tensor(rng, (groups * filters, depth, *window))
    return example(Conv((1,) * len(window), dilations, pads, groups), x, w, constants=[1])


@corner
def winograd_volume(rng):
    """Any window across the planes, and sometimes an outlier in one of them."""
    depth, filters, taps = (
        pick(rng, (8, 16, 19)),
        pick(rng, (16, 21, 70)),
        pick(rng, (1, 2, 3, 3, 5)),
    )
    stride, dilation = pick(rng, (1, 1, 1, 2)), pick(rng, (1, 1, 1, 2))
    planes = (taps - 1) * dilation + between(rng, 1, 5)
    x = tensor(rng, (between(rng, 1, 2), depth, planes, between(rng, 3, 14), between(rng, 3, 20)))
    pads = tuple((between(rng, 0, 2), between(rng, 0, 2)) for _ in range(3))
    op, w = Conv((stride, 1, 1), (dilation, 1, 1), pads), tensor(rng, (filters, depth, taps, 3, 3))
    return example(op, _spoiled(rng, x, np.nan), w, constants=[1])


def _volume_and_window(rng, channels, dtype="float32"):
    kernel, strides, dilations = (tuple(between(rng, 1, n) for _ in range(3)) for n in (3, 3, 2))
    pads = tuple((between(rng, 0, k - 1), between(rng, 0, k - 1)) for k in kernel)
    shape = (between(rng, 1, 2), channels, *(between(rng, 5, 8) for _ in range(3)))
    return tensor(rng, shape, dtype), kernel, (strides, dilations, pads)


@corner
def volume_conv(rng):
    (x, kernel, window), groups = _volume_and_window(rng, 4), pick(rng, (1, 1, 2, 4))
    w = tensor(rng, (pick(rng, (4, 4, 20)), 4 // groups, *kernel))
    op = pick(rng, (Conv, ConvTranspose))(*window, groups)
    return example(op, x, w, constants=[1] * flip(rng, 0.6))


@corner
def volume_pool(rng):
    x, kernel, window = _volume_and_window(rng, pick(rng, (3, 19)), pick(rng, ("float32", "int8")))
    counted = tuple(pick(rng, (pad, (pad[0], 0), (0, 0))) for pad in window[2])
    return example(pick(rng, (MaxPool(*window, kernel), AveragePool(*window, kernel, counted))), x)


@corner
def large_matmul(rng):
    m, k, n = pick(rng, (1, 3, 29, 50)), pick(rng, (0, 1, 40, 97)), pick(rng, (1, 10, 70, 150, 515))
    batch = pick(rng, ((), (1,), (3,), (2, 3)))
    right = tuple(extent if flip(rng) else 1 for extent in batch)
    a, b = tensor(rng, (*batch, m, k)), tensor(rng, (*right, k, n))
    return example(MatMul(), a, b, constants=[1] * flip(rng))


@corner
def long_reduce(rng):
    kind, shape = pick(rng, Reduction), _long_shape(rng)
    axes = _any_axes(rng, len(shape))[: 1 if kind.gives_index else None]
    if not kind.gives_index and flip(rng, 0.1):
        shape = tuple(0 if axis == axes[0] else n for axis, n in enumerate(shape))
    x = tensor(rng, shape, pick(rng, ("float32", "float32", "float64", "int8", "int32", "int64")))
    if kind is Reduction.MEAN and x.dtype == "int8":
        x = x.astype("int32")
    if x.dtype.kind == "f":
        x = np.sign(x) if kind is Reduction.PRODUCT else np.round(x) if kind.gives_index else x
    op = Reduce(kind, axes, flip(rng), kind.gives_index and flip(rng))
    return example(op, _spoiled(rng, x, np.nan, np.inf, -np.inf))


@corner
def long_softmax(rng):
    x = _spoiled(rng, 30 * tensor(rng, _long_shape(rng)), np.nan, np.inf, -np.inf)
    return example(Softmax(_any_axes(rng, x.ndim), flip(rng, 0.3)), x)


@corner
def long_normalize(rng):
    x = tensor(rng, _long_shape(rng)) + pick(rng, (0, 1e4))
    return example(Normalize(_any_axes(rng, x.ndim), 1e-5, flip(rng, 0.7)), x)


@corner
def groups_of_channels(rng):
    """Row-major, this is an image with its channels last, in groups of a few."""
    x = tensor(rng, (between(rng, 1, 2), 3, 5, between(rng, 1, 21), pick(rng, (2, 3, 4, 8))))
    return example(pick(rng, (Normalize((1, 2, 4), 1e-5), Softmax((1, 4)))), x + 100)


@corner
def resize_any_axes(rng):
    shape, how = any_shape(rng, 1, 3), pick(rng, Interpolation)
    axes = []
    for source in shape:
        target = pick(rng, (1, 3, 19, 40))
        where, antialias = pick(rng, Coordinates), how.blends and flip(rng, 0.3)
        sampling = Sampling(source, target, target / source, how, where, antialias=antialias)
        axes.append(sampling if flip(rng, 0.7) else None)
    return example(Resize(tuple(axes)), tensor(rng, shape, "f" if how.blends else pick(rng, TYPES)))


@corner
def pad_of_little(rng):
    shape = tuple(pick(rng, (0, 1, 40)) for _ in range(between(rng, 0, 2)))
    pads = tuple((between(rng, 0, 20), between(rng, 0, 3)) for _ in shape)
    return example(Pad(pads, fill=1), tensor(rng, shape, pick(rng, TYPES)))


@corner
def long_gather(rng):
    x = tensor(rng, any_shape(rng, 1, 2), pick(rng, TYPES))
    axis, dtype = between(rng, 0, x.ndim - 1), pick(rng, ("int32", "int64", "uint8"))
    lowest = 0 if dtype == "uint8" else -x.shape[axis]
    return example(Gather(axis), x, rng.integers(lowest, x.shape[axis], 37).astype(dtype))


@corner
def scatter_rows(rng):
    x = tensor(rng, any_shape(rng), pick(rng, TYPES))
    indices = rng.integers(-len(x), len(x), between(rng, 0, 9))
    updates = tensor(rng, (len(indices), *x.shape[1:]), x.dtype)
    return example(Scatter(pick(rng, (None, Fn.ADD, Fn.MAX))), x, indices, updates)


@corner
def running_sums(rng):
    x = tensor(rng, any_shape(rng), pick(rng, ("float32", "int64")))
    return example(Accumulate(pick(rng, (Fn.ADD, Fn.MUL)), between(rng, 0, x.ndim - 1)), x)


@corner
def sorts(rng):
    x = tensor(rng, _long_shape(rng), pick(rng, TYPES))
    x = _spoiled(rng, np.round(3 * x) if x.dtype.kind == "f" else x, np.nan, np.inf)
    axis = between(rng, 0, x.ndim - 1)
    return example(ArgSort(axis, between(rng, 1, x.shape[axis]), flip(rng)), x)


@corner
def sorted_extremes(rng):
    """A few of many, among the numbers at which a sort key could misorder them."""
    dtype = np.dtype(pick(rng, ("float32", "float32", "uint32", "int32")))
    bits = np.array([0, 1, 0x7F800000, 0x7F800001, 0x7FFFFFFF], np.uint32)
    x = rng.choice(np.concatenate([bits, bits | 2**31]), (3, 45)).view(dtype)
    return example(ArgSort(1, between(rng, 1, 45), flip(rng)), x)


@corner
def crowded_boxes(rng):
    """Many picks, tied and NaN scores, and boxes that are empty or NaN."""
    count = pick(rng, (0, 1, 70, 300))
    corners = np.round(4 * tensor(rng, (2, count, 2)))
    boxes = np.concatenate([corners, corners + rng.integers(-3, 4, corners.shape)], 2, dtype="f")
    scores = _spoiled(rng, np.round(4 * tensor(rng, (2, 3, count))), np.nan, -np.inf)
    limits = np.array(pick(rng, (20, 2**63 - 1))), np.array(pick(rng, (0, 0.25, 1)), "f")
    threshold = [np.array(1, "f")] * flip(rng)
    op = NonMaxSuppression(max(count, 1))
    return example(op, _spoiled(rng, boxes, np.nan), scores, *limits, *threshold)


@corner
def long_transforms(rng):
    """Every radix, large prime factors, and signals that are padded or cut."""
    length = pick(rng, (1, 17, 58, 77, 130, 400, 512, 1009, 4374))
    shape = [pick(rng, (1, 2, 3)), pick(rng, (1, 5, 19))]
    axis = between(rng, 0, 2)
    shape.insert(axis, pick(rng, (length, length, length // 2 + 1, length + 3)))
    inverse, one_sided = flip(rng), flip(rng, 0.4)
    x = tensor(rng, (*shape, between(rng, 1, 2)), pick(rng, ("float32", "float32", "float64")))
    return example(Fourier(axis, length, inverse, one_sided), x)
