"""Adds an op with its ONNX rule, a CPU kernel for it, and a target, from outside fissile."""

from dataclasses import dataclass

import numpy as np

from fissile import extend


# 1. An op. `access` is what lets fissile split it, stream it and share it among threads.
@dataclass(frozen=True)
class RowDifference(extend.Op):
    """Each row of an [N, C, H, W] image, taken from the row `distance` below it."""

    distance: int

    def infer(self, x):
        extend.require(x.rank == 4 and x.dtype.kind == "f", "it needs an image of floats")
        n, c, h, w = x.shape
        extend.require(0 < self.distance < h, "the distance does not suit the image")
        return extend.TensorType((n, c, h - self.distance, w), x.dtype)

    def evaluate(self, x):
        return x[:, :, self.distance :] - x[:, :, : -self.distance]

    def access(self, x):
        rows = extend.Window(2, size=2, dilation=self.distance)
        return ((extend.Window(0), extend.Window(1), rows, extend.Window(3)),)


@extend.onnx_rule("RowDifference", domain="com.example")
def read_row_difference(b, x, *, distance=1):
    return b.apply(RowDifference(distance), x)


# 2. A kernel. It writes the loops for any region of the output, and LLVM compiles them.
@dataclass(frozen=True)
class Subtract(extend.Kernel):
    distance: int

    def emit(self, frame):
        x, loop = frame.input(0), frame.code.loop
        batch, channels, rows, columns = frame.region
        for n in loop(*batch):
            for y in loop(*rows):
                for c in loop(*channels):
                    for column in loop(*columns):
                        above, below = (x.at(n, c, y + d, column)[0] for d in (0, self.distance))
                        frame.output.at(n, c, y, column)[0] = below - above


@extend.kernel("cpu", RowDifference)
def row_difference(context):
    if context.result.dtype == np.float32:
        code = Subtract(context.op.distance)
        yield extend.Offer("row difference", code, context.result.size, granule=(1, 1, 1, 1))


# 3. A target, on which NumPy's BLAS stands in for an accelerator that only multiplies matrices.
@extend.target
class Blas(extend.Target):
    name = "blas"
    description = "matrix products, in NumPy's BLAS"


@extend.kernel("blas", extend.MatMul)
def matrix_product(node):
    if node.output.dtype == np.float32:
        yield extend.whole_offer(node, "sgemm", np.matmul, cycles=node.macs / 16)
