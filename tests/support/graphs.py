"""Seeded random convolutional graphs, on the sizes and shapes that cuts get wrong."""

import numpy as np

from fissile.ops.builder import Builder
from fissile.ops.expression import Fn, call
from fissile.ops.normalize import Normalize
from fissile.ops.pool import AveragePool
from tests.support.ops import between, flip, pick, tensor


def random_graph(seed, *, batch=None, blocks=None, size=None):
    """A float graph with one NCHW or NHWC input, and feeds for it. `size` is (height, width)."""
    rng = np.random.default_rng(seed)
    b = Builder()
    height, width = size or (between(rng, 7, 29), between(rng, 7, 23))
    shape = (batch or pick(rng, (1, 1, 2, 3)), pick(rng, (1, 3, 4, 8)), height, width)
    if flip(rng, 0.15):
        x = b.transpose(b.input("image", [shape[a] for a in (0, 2, 3, 1)]), (0, 3, 1, 2))
    else:
        x = b.input("image", shape)
    layers, outputs = _Layers(b, rng), {}
    with b.named("stem"):
        x = layers.same_conv(x, layers.channels())
    for i in range(blocks or between(rng, 2, 5)):
        block = pick(rng, _Layers.BLOCKS)
        with b.named(f"{block.__name__}_{i}"):
            x = block(layers, x)
        if flip(rng, 0.1):
            outputs[f"side_{i}"] = x
    with b.named("head"):
        outputs["output"] = pick(rng, _Layers.HEADS)(layers, x)
    graph = b.build(outputs)
    return graph, feeds_for(graph, seed)


def random_swept_graph(seed, *, sides=True):
    """A graph with statistics of the image and several outputs, of which some are awkward."""
    rng, b = np.random.default_rng(seed), Builder()
    shape = (pick(rng, (1, 1, 2)), 3, between(rng, 33, 70), between(rng, 33, 45))
    layers, image = _Layers(b, rng), b.input("image", shape)
    x, outputs = layers.same_conv(image, 4), {}
    for i in range(between(rng, 2, 5)):
        block = pick(rng, _Layers.STATISTICS if flip(rng, 0.4) else _Layers.BLOCKS)
        with b.named(f"{block.__name__}_{i}"):
            x = block(layers, x)
        if sides and flip(rng, 0.4):
            with b.named(f"side_{i}"):
                outputs[f"side_{i}"] = pick(rng, _Layers.SIDES)(layers, x)
    outputs["output"] = layers.same_conv(x, 3)
    if sides and flip(rng, 0.2):
        outputs["again"] = pick(rng, (image, *outputs.values()))
    graph = b.build(outputs)
    return graph, feeds_for(graph, seed)


def random_long_graph(seed):
    """A chain of about 100 kernels with long skips, a norm at one end, and perhaps a side output.

    The kernels are few in kind, so that they compile quickly.
    """
    rng, b = np.random.default_rng(seed), Builder()
    layers, outputs = _Layers(b, rng), {}
    image = b.input("image", (1, 3, between(rng, 130, 200), between(rng, 8, 12)))
    x = layers.same_conv(image, 4)
    x = first = layers.norm(x) if flip(rng) else x
    kernels = [pick(rng, ((1, 1), (1, 3), (3, 1), (3, 3), (2, 1))) for _ in range(2)]
    for _ in range(between(rng, 9, 12)):
        start = x
        for _ in range(between(rng, 7, 11)):
            x = b.tanh(b.conv(x, layers.weights(4, 4, *pick(rng, kernels)) / 2, padding="same"))
        x = b.add(x, pick(rng, (start, first)))
        if flip(rng, 0.1):
            outputs["side"] = x
    x = b.add(x, first)
    graph = b.build(outputs | {"output": layers.same_conv(layers.norm(x) if flip(rng) else x, 1)})
    return graph, feeds_for(graph, seed)


def random_volume_graph(seed, *, statistics=False):
    """A float graph with three spatial axes, and feeds for it."""
    rng, b = np.random.default_rng(seed), Builder()
    shape = (pick(rng, (1, 1, 2)), pick(rng, (1, 3, 8)), *(between(rng, 7, 15) for _ in range(3)))
    layers, outputs = _Layers(b, rng), {}
    x = layers.same_conv(b.input("volume", shape), layers.channels())
    for i in range(between(rng, 2, 3)):
        if statistics and i == 0:
            x = pick(rng, (layers.norm, layers.group_norm, layers.squeeze_excite))(x)
        x = pick(rng, _Layers.VOLUME_BLOCKS)(layers, x)
        if flip(rng, 0.4 if statistics else 0.1):
            outputs[f"side_{i}"] = x
    graph = b.build(outputs | {"output": layers.same_conv(x)})
    return graph, feeds_for(graph, seed)


def random_integer_graph(seed, *, batch=1, is_classifier=False):
    """An int8 graph whose sums are int32, and feeds for it. No cut may change a bit of it.

    A classifier's only output is a global pool.
    """
    rng = np.random.default_rng(seed)
    b = Builder()
    x = b.input(
        "image", (batch, pick(rng, (3, 8)), between(rng, 9, 25), between(rng, 9, 21)), "int8"
    )
    for i in range(between(rng, 2, 4)):
        depthwise, kernel = flip(rng, 0.3), pick(rng, (1, 3, 3, 5))
        channels = x.shape[1] if depthwise else pick(rng, (4, 8, 19))
        weights = tensor(rng, (channels, 1 if depthwise else x.shape[1], kernel, kernel), "int8")
        shift = 7 + int(np.log2(weights[0].size)) // 2
        with b.named(f"conv_{i}"):
            sums = b.conv(
                x,
                weights,
                tensor(rng, channels, "int32"),
                stride=pick(rng, (1, 1, 2)),
                padding="same",
                groups=channels if depthwise else 1,
            )
            y = b.map(
                lambda s, n=shift: call(Fn.SHIFT_RIGHT, s, n).clip(-128, 127).cast("int8"), sums
            )
            if y.shape == x.shape:
                y = b.map(lambda p, q: call(Fn.MAX, p, q), x, y)
            x = b.max_pool(y, 3, stride=1, padding=1) if flip(rng, 0.3) else y
    with b.named("head"):
        total = b.reduce("sum", b.cast(x, "int32"), (2, 3))
    if is_classifier and flip(rng):
        total = b.average_pool(x, x.shape[2:])
    graph = b.build({"total": total} if is_classifier else {"features": x, "total": total})
    return graph, feeds_for(graph, seed)


def feeds_for(graph, seed=0):
    """Noise on a slope, so that a statistic of one piece differs from that of the whole."""
    rng, feeds = np.random.default_rng(seed), {}
    for x in graph.inputs:
        noise = tensor(rng, x.shape, x.dtype)
        if x.dtype.kind == "f":
            noise += sum(np.indices(x.shape, sparse=True)) / max(sum(x.shape), 1)
        feeds[x.name] = noise
    return feeds


def _for_each_axis(x, sizes):
    """A volume's depth takes the size that its width has."""
    return (sizes[-1], *sizes)[2 - x.rank :] if np.ndim(sizes) else sizes


class _Layers:
    """Each block takes an NCHW tensor of any size, and gives another. Some take NCDHW too."""

    def __init__(self, b, rng):
        self.b, self.rng = b, rng

    def channels(self):
        return pick(self.rng, (3, 4, 6, 8, 12, 17, 32))

    def weights(self, *shape):
        return tensor(self.rng, shape) * np.float32(1.4 / np.sqrt(np.prod(shape[1:])))

    def activation(self, x):
        b = self.b
        choices = (b.relu, b.tanh, lambda v: b.clip(v, 0, 6), lambda v: b.mul(v, b.sigmoid(v)))
        return pick(self.rng, choices)(x) if flip(self.rng, 0.7) else x

    def layer(self, x, channels, kernel, groups=1, **geometry):
        weights = self.weights(channels, x.shape[1] // groups, *_for_each_axis(x, kernel))
        bias = tensor(self.rng, channels) / 4 if flip(self.rng, 0.8) else None
        return self.activation(self.b.conv(x, weights, bias, groups=groups, **geometry))

    def same_conv(self, x, channels=None):
        kernel = pick(self.rng, ((1, 1), (3, 3), (3, 3), (5, 5), (1, 3), (4, 2)))
        dilation = _for_each_axis(x, pick(self.rng, (1, 1, 1, 2, (3, 1))))
        return self.layer(x, channels or x.shape[1], kernel, dilation=dilation, padding="same")

    def window(self, x):
        """A kernel, strides and uneven pads that fit. A stride may exceed its kernel."""
        kernel, strides, pads = [], [], []
        for extent in x.shape[2:]:
            size = pick(self.rng, (1, 2, 3, 3, 5))
            before, after = between(self.rng, 0, size - 1), between(self.rng, 0, size - 1)
            kernel.append(size)
            strides.append(pick(self.rng, (1, 2, 2, 3)) if extent > 7 else 1)
            pads.append((before, max(after, size - extent - before)))
        return tuple(kernel), tuple(strides), tuple(pads)

    def conv(self, x):
        kernel, stride, padding = self.window(x)
        return self.layer(x, self.channels(), kernel, stride=stride, padding=padding)

    def separable(self, x):
        kernel, stride, padding = self.window(x)
        channels, multiplier = x.shape[1], pick(self.rng, (1, 1, 1, 2))
        y = self.layer(x, channels * multiplier, kernel, channels, stride=stride, padding=padding)
        return self.layer(y, self.channels(), (1, 1))

    def grouped(self, x):
        groups = pick(self.rng, (2, 3, 4))
        y = self.layer(x, groups * between(self.rng, 2, 4), (1, 1))
        y = self.layer(y, groups * between(self.rng, 1, 3), (3, 3), groups, padding=1)
        if flip(self.rng):
            return y
        count, _, *spatial = y.shape
        shuffled = self.b.transpose(
            self.b.reshape(y, (count, groups, -1, *spatial)), (0, 2, 1, 3, 4)
        )
        return self.b.reshape(shuffled, y.shape)

    def residual(self, x):
        y = x
        for _ in range(between(self.rng, 1, 3)):
            y = self.same_conv(y)
        return self.activation(self.b.add(x, y))

    def projection(self, x):
        channels = self.channels()
        y = self.same_conv(self.layer(x, channels, (3, 3), stride=2, padding=1))
        return self.b.add(y, self.layer(x, channels, (1, 1), stride=2))

    def branches(self, x):
        deep = self.same_conv(self.same_conv(x, 4), 5)
        pooled = self.b.max_pool(x, 3, stride=1, padding=1)
        return self.b.concat([deep, pick(self.rng, (x, pooled)), self.same_conv(x, 3)], 1)

    def pool(self, x):
        kernel, stride, padding = self.window(x)
        if flip(self.rng):
            return self.b.max_pool(x, kernel, stride=stride, padding=padding)
        # With ceil mode, only the declared part of the padding counts.
        ceil_like = tuple((before, max(after - 1, 0)) for before, after in padding)
        counted = pick(self.rng, (padding, ceil_like, ((0, 0),) * len(kernel)))
        return self.b.apply(AveragePool(stride, (1,) * len(kernel), padding, kernel, counted), x)

    def resize(self, x, size=None):
        scale = pick(self.rng, (0.5, 1.5, 2, 2, 3) if max(x.shape[2:]) < 20 else (0.5, 0.7))
        size = size or [max(int(n * scale), 1) for n in x.shape[2:]]
        mode = pick(self.rng, ("nearest", "nearest", "linear", "linear", "cubic"))
        corners = mode != "nearest" and flip(self.rng, 0.3)
        return self.b.resize(x, size, mode=mode, align_corners=corners)

    def transposed(self, x):
        stride = pick(self.rng, (2, 2, 3, (2, 1))) if max(x.shape[2:]) < 20 else 1
        kernel, channels = pick(self.rng, (1, 2, 3, 4)), self.channels()
        crop = (kernel - 1) // 2
        padding = [(between(self.rng, 0, crop), between(self.rng, -1, crop)) for _ in x.shape[2:]]
        weights = self.weights(channels, x.shape[1], *[kernel] * (x.rank - 2)).swapaxes(0, 1)
        stride = _for_each_axis(x, stride)
        geometry = {"stride": stride, "padding": padding, "dilation": pick(self.rng, (1, 1, 2))}
        return self.b.conv_transpose(x, weights, tensor(self.rng, channels), **geometry)

    def unet(self, x):
        if min(x.shape[2:]) < 4:
            return self.residual(x)
        low = self.same_conv(self.b.max_pool(x, 2), self.channels())
        if flip(self.rng):
            up = self.resize(low, x.shape[2:])
        else:
            weights = self.weights(low.shape[1], 4, *[2] * (x.rank - 2))
            up = self.b.conv_transpose(low, weights / 2, stride=2)
            up = self.b.pad(up, [(0, 0), (0, 0), *((0, n % 2) for n in x.shape[2:])])
        return self.same_conv(self.b.concat([x, up], 1), self.channels())

    def padded(self, x):
        mode = pick(self.rng, ("constant", "edge", "reflect", "wrap"))
        pads = [[between(self.rng, 0, min(n - 1, 3)) for _ in range(2)] for n in x.shape[2:]]
        y = self.b.pad(x, [(0, 0), (0, 0), *pads], mode=mode, fill=pick(self.rng, (0, 0.5)))
        return self.layer(y, self.channels(), [min(n, 3) for n in y.shape[2:]])

    def squeeze_excite(self, x):
        squeezed = self.layer(self.b.reduce("mean", x, tuple(range(2, x.rank))), 4, (1, 1))
        return self.b.mul(x, self.b.sigmoid(self.layer(squeezed, x.shape[1], (1, 1))))

    def norm(self, x):
        axes = (*pick(self.rng, ((), (), (1,), (0,))), *range(2, x.rank))
        y = self.b.apply(Normalize(axes, 1e-2, centre=flip(self.rng, 0.8)), x)
        return self.b.add(x, self.same_conv(y)) if flip(self.rng) else self.activation(y)

    def group_norm(self, x):
        y = self.same_conv(x, 6)
        groups = self.b.reshape(y, (y.shape[0], pick(self.rng, (1, 2, 3)), -1))
        return self.b.reshape(self.b.apply(Normalize((2,), 1e-2), groups), y.shape)

    def image_pool(self, x):
        pooled = self.layer(self.b.reduce(pick(self.rng, ("mean", "max")), x, (2, 3)), 3, (1, 1))
        return self.b.concat([x, self.b.resize(pooled, x.shape[2:], mode="nearest")], 1)

    def itself(self, x):
        return x

    def cropped(self, x):
        axis = between(self.rng, 1, 3)
        return self.b.slice(x, axis, 0, -(-x.shape[axis] // 2))

    def channels_last(self, x):
        return self.b.transpose(x, (0, 2, 3, 1))

    def pixel_shuffle(self, x):
        b = self.b
        even = b.pad(x, [(0, 0), (0, 0), *((0, n % 2) for n in x.shape[2:])], mode="edge")
        y = self.same_conv(b.space_to_depth(even, 2), 12)
        y = b.depth_to_space(y, 2, channels_outermost=flip(self.rng))
        return b.slice(b.slice(y, 2, 0, x.shape[2]), 3, 0, x.shape[3])

    def rearranged(self, x):
        if flip(self.rng, 0.3):
            return self.same_conv(self.b.transpose(x, (0, 1, *range(3, x.rank), 2)))
        axis = between(self.rng, 2, x.rank - 1)
        start, step = pick(self.rng, ((None, -1), (x.shape[axis] // 4, 1), (0, 2)))
        return self.same_conv(self.b.slice(x, axis, start, None, step))

    def classifier(self, x):
        pooled = self.b.reduce(pick(self.rng, ("mean", "max")), x, (2, 3), keep_dims=False)
        logits = self.b.matmul(pooled, self.weights(10, x.shape[1]).T)
        return self.b.softmax(self.b.add(logits, tensor(self.rng, 10)))

    def dense(self, x):
        flat = self.b.flatten(self.layer(x, 3, (1, 1)))
        return self.activation(self.b.matmul(flat, self.weights(7, flat.shape[1]).T))

    def tokens(self, x):
        rows = self.b.reshape(self.b.transpose(x, (0, 2, 3, 1)), (x.shape[0], -1, x.shape[1]))
        return self.b.softmax(self.b.matmul(rows, self.weights(5, x.shape[1]).T))

    BLOCKS = (
        conv,
        separable,
        grouped,
        residual,
        projection,
        branches,
        pool,
        resize,
        transposed,
        unet,
        padded,
        squeeze_excite,
        pixel_shuffle,
        rearranged,
    )
    STATISTICS = (norm, norm, group_norm, squeeze_excite, image_pool)
    SIDES = (itself, cropped, channels_last, conv, pool, resize, branches, classifier, tokens)
    VOLUME_BLOCKS = (*(x for x in BLOCKS if x.__name__ not in ("grouped", "pixel_shuffle")), norm)
    HEADS = (same_conv, same_conv, same_conv, classifier, dense, tokens)
