"""Seeded random graphs full of transposes and reshapes, and what tests of passes ask of graphs."""

from math import prod

import numpy as np

from fissile.ir.interpret import interpret
from fissile.ir.verify import verify
from fissile.ops.builder import Builder
from fissile.ops.conv import Convolution
from fissile.ops.matmul import MatMul
from fissile.ops.normalize import Normalize
from tests.support.answers import assert_same_outputs
from tests.support.graphs import feeds_for
from tests.support.ops import between, flip, pick, tensor


def products(node):
    """A `takes_epilogue` for `fuse`."""
    return isinstance(node.op, Convolution | MatMul)


def op_names(graph):
    return [node.op.name for node in graph.nodes]


def checked(graph, transform):
    """`transform(graph)`, which must be valid, have unique names and give the same answers."""
    result = transform(graph)
    verify(result)
    names = [x.name for x in (*result.inputs, *(node.output for node in result.nodes))]
    assert len(set(names)) == len(names)
    for name, value in graph.outputs.items():
        assert result.outputs[name].type.quantization == value.type.quantization
    feeds = feeds_for(graph)
    assert_same_outputs(interpret(result, feeds), interpret(graph, feeds))
    return result


def noise(*shape):
    return tensor(np.random.default_rng(shape), shape)


def tangled_graph(seed, *, steps=None, shape=None, moves=None, sides=0.15):
    """Any ops on any earlier tensors. Half the graphs begin with axes of equal size."""
    rng = np.random.default_rng(seed)
    b = Builder()
    if shape is None:
        sizes = (6,) if flip(rng) else (1, 2, 3, 4, 5, 6, 8)
        shape = [pick(rng, (1, 1, 2)), *(pick(rng, sizes) for _ in range(between(rng, 2, 4)))]
    tangle = _Tangle(b, rng, [b.input("x", shape)])
    for step in range(steps or between(rng, 3, 14)):
        x = tangle.values[-1] if flip(rng, 0.75) else pick(rng, tangle.values)
        move = pick(rng, moves or _Tangle.MOVES)
        with b.named(f"{move}_{step}"):
            y = getattr(tangle, move)(x)
        if 1 < y.rank <= 5 and y.type.size <= 6000:
            tangle.values.append(y)
    extra = {f"side_{i}": x for i, x in enumerate(tangle.values[1:-1]) if flip(rng, sides)}
    return b.build({"output": tangle.values[-1], **extra})


class _Tangle:
    MOVES = (
        *("transpose", "reshape", "slice"),
        *("transpose", "transpose", "reshape", "activate", "scale", "join", "join", "concat"),
        *("reduce", "softmax", "pad", "gather", "resize", "expand", "conv", "conv", "pool"),
        *("matmul", "dense"),
    )

    def __init__(self, b, rng, values):
        self.b, self.rng, self.values = b, rng, values

    def axis(self, x):
        return between(self.rng, 0, x.rank - 1)

    def transpose(self, x):
        return self.b.transpose(x, self.rng.permutation(x.rank).tolist())

    def reshape(self, x):
        shape = list(x.shape)
        for _ in range(between(self.rng, 1, 2)):
            at = between(self.rng, 0, len(shape) - 1)
            if flip(self.rng):
                shape[at : at + 2] = [prod(shape[at : at + 2])]
            else:
                part = pick(self.rng, [n for n in range(1, shape[at] + 1) if shape[at] % n == 0])
                shape[at : at + 1] = [part, shape[at] // part]
        return self.b.reshape(x, shape)

    def slice(self, x):
        axis = self.axis(x)
        start, step = between(self.rng, 0, x.shape[axis] - 1), pick(self.rng, (1, 1, 2, 3, -1, -2))
        stop = start + 1 if step > 0 and flip(self.rng, 0.3) else None
        return self.b.slice(x, axis, start, stop, step)

    def activate(self, x):
        b = self.b
        return pick(self.rng, (b.relu, b.tanh, lambda v: b.mul(v, b.sigmoid(v))))(x)

    def scale(self, x):
        chance = pick(self.rng, (0, 0.3, 0.6))
        shape = [n if flip(self.rng, chance) else 1 for n in x.shape]
        if flip(self.rng):
            axis = pick(self.rng, (1, x.rank - 1))
            shape = [n if a == axis else 1 for a, n in enumerate(x.shape)]
        combine = pick(self.rng, (self.b.mul, self.b.add, self.b.sub, self.b.div))
        return combine(x, np.abs(tensor(self.rng, shape)) + np.float32(0.5))

    def partner(self, x):
        """An earlier tensor of the same shape, transposed if need be."""
        y = pick(self.rng, [v for v in self.values if sorted(v.shape) == sorted(x.shape)])
        spare = self.rng.permutation(x.rank).tolist() if flip(self.rng) else list(range(x.rank))
        perm = []
        for extent in x.shape:
            perm.append(next(a for a in spare if y.shape[a] == extent and a not in perm))
        return self.b.transpose(y, perm)

    def join(self, x):
        y = self.partner(x)
        if flip(self.rng, 0.25):
            y = self.b.reduce("mean", y, self.axis(x))
        return self.b.add(*((x, y) if flip(self.rng) else (y, x)))

    def concat(self, x):
        return self.b.concat([self.partner(x), x], self.axis(x))

    def reduce(self, x):
        axes = [self.axis(x) for _ in range(between(self.rng, 1, 2))]
        return self.b.reduce(pick(self.rng, ("mean", "max")), x, axes, keep_dims=flip(self.rng))

    def softmax(self, x):
        if flip(self.rng):
            return self.b.apply(Normalize((self.axis(x),), 0.1), x)
        return self.b.softmax(x, self.axis(x))

    def pad(self, x):
        pads = [(between(self.rng, 0, 1), between(self.rng, 0, 1)) for _ in x.shape]
        pads[:2] = [(0, 0)] * 2 if flip(self.rng) else pads[:2]
        return self.b.pad(x, pads, mode=pick(self.rng, ("constant", "constant", "edge")))

    def gather(self, x):
        axis, shape = self.axis(x), pick(self.rng, ((), (2,), (4,), (2, 3)))
        return self.b.gather(x, self.rng.integers(-x.shape[axis], x.shape[axis], shape), axis)

    def resize(self, x):
        size = [n * pick(self.rng, (1, 2)) for n in x.shape[2:]]
        return self.b.resize(x, size, mode=pick(self.rng, ("nearest", "linear")))

    def expand(self, x):
        return self.b.expand(x, [3 if n == 1 and flip(self.rng) else n for n in x.shape])

    def weights(self, shape, depth):
        return tensor(self.rng, shape) / np.float32(np.sqrt(depth))

    def conv(self, x):
        if x.rank < 3:
            return x
        shape = (pick(self.rng, (2, 6, 6)), x.shape[1], *[pick(self.rng, (1, 2))] * (x.rank - 2))
        bias = tensor(self.rng, shape[0]) if flip(self.rng) else None
        return self.b.conv(x, self.weights(shape, prod(shape[1:])), bias, padding="same")

    def pool(self, x):
        pool = pick(self.rng, (self.b.max_pool, self.b.average_pool))
        return x if x.rank < 3 else pool(x, 2, stride=1, padding="same")

    def matmul(self, x):
        return self.b.matmul(x, self.weights((x.shape[-1], 6), x.shape[-1]))

    def dense(self, x):
        return self.matmul(self.b.flatten(x))
