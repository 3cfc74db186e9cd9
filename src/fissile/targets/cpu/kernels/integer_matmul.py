"""Integer matrix products, as convolutions of one row whose pixels are the rows of the left."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from fissile.ir.types import INT32, DType
from fissile.ops.matmul import MatMul, accumulator
from fissile.targets.cpu.dot import holds, is_narrow
from fissile.targets.cpu.dsl import Int
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Kernel, View
from fissile.targets.cpu.kernels.integer_conv import Layer, can_pack
from fissile.targets.cpu.moves import positions
from fissile.targets.cpu.nest import strips, times, unwrapped
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.cpu.tile import Sums, Tile, runs
from fissile.targets.cpu.window import Slide
from fissile.targets.offer import Axes, Offer
from fissile.targets.registry import kernel


@kernel(CPU, MatMul)
def integer_matmul(context: Context[MatMul]) -> Iterator[Offer]:
    (a, b), result, op, machine = context.types, context.result, context.op, context.machine
    if not is_narrow(a.dtype, b.dtype):
        return
    (depth, columns), last = b.shape[-2:], result.rank - 1
    batch = last - 2 if last > 1 else None
    if batch is not None and context.fixed:
        batch = max(range(last - 1), key=result.shape.__getitem__)
    leading, axes = (
        [int(axis == batch) for axis in range(last - 1)],
        Axes(batch, last - 1, None, last),
    )
    if can_pack(context, op.input_zero) and prod(b.shape[:-2]) == 1:
        shape = (1, columns, depth, 1, 1)
        zeros = op.input_zero, op.weight_zero
        layer = Layer(Slide(), Slide(), shape, *zeros, lambda w: w.swapaxes(-1, -2).reshape(shape))
        offer, code = layer.offer(context, last, result.shape[-2])
        name, granule = offer.name.replace("pointwise", "matmul"), code.tile.channels
        yield replace(
            offer, name=name, code=Packed(code), granule=(*leading, 1, granule), axes=axes
        )
    elif holds(a.dtype, op.input_zero) and holds(b.dtype, op.weight_zero):
        sums = accumulator(a.dtype, b.dtype)
        tile = Tile(max(machine.registers // 4 - 1, 1), 2, machine.lanes_of(sums))
        yield Offer(
            f"matmul plain {tile}",
            Computed(op, sums, tile, context.epilogue),
            20 + result.size / tile.lanes * (2 * depth + context.store_cycles),
            (*leading, 1, tile.channels),
            axes,
            in_place=context.epilogue_operands,
        )


def _matrices(frame: Frame) -> Iterator[Frame]:
    """Loops over the batch. Yields each product as an image: [1, columns, 1, rows]."""
    last = len(frame.region) - 1
    for part in unwrapped(frame):
        for at in positions(part, range(last - 1), [0] * (last + 1)):

            def matrix(view: View, at: list[Int] = at) -> View:
                return View(view.at(*at), view.shape, view.strides)

            views = tuple(view and matrix(view) for view in part.views)
            moved = replace(part, views=views, output=matrix(part.output))
            yield moved.picked((None, last, None, last - 1))


@dataclass(frozen=True)
class Packed(Kernel):
    """The right operand is one constant matrix."""

    products: Kernel

    def emit(self, frame: Frame) -> None:
        for image in _matrices(frame):
            self.products.emit(image)


@dataclass(frozen=True)
class Computed(Kernel):
    """Both operands are read where they lie, and widened."""

    op: MatMul
    sums: DType
    tile: Tile
    epilogue: Epilogue

    def emit(self, frame: Frame) -> None:
        for image in _matrices(frame):
            _, columns, _, rows = image.region
            for parts in strips(frame.code, columns.size, self.tile.lanes, self.tile.vectors):
                vectors = [(columns.start + first, filled) for first, filled in parts]
                for row, length in runs(frame.code, rows, self.tile.pixels):
                    self._tile(image, vectors, row, length)

    def _tile(self, image: Frame, vectors: list[tuple[Int, Int]], row: Int, length: int) -> None:
        code, left, right, lanes = image.code, image.input(0), image.input(1), self.tile.lanes
        sums = Sums.zeros(code, length, len(vectors) * lanes, lanes, self.sums)
        wide = INT32 if left.dtype.itemsize + right.dtype.itemsize < 4 else self.sums
        for k in code.loop(left.shape[1]):
            line, stride = right.at(0, 0, 0, k), right.strides[1]
            weights = [
                (line + times(first, stride)).load(lanes, filled, stride).to(wide)
                - self.op.weight_zero
                for first, filled in vectors
            ]
            for i in range(length):
                element = left.at(0, k, 0, row + i).load().to(wide) - self.op.input_zero
                terms = zip(sums[i], weights, strict=True)
                sums[i] = [total + (weight * element).to(self.sums) for total, weight in terms]
        for i in range(length):
            for total, (first, filled) in zip(sums[i], vectors, strict=True):
                self.epilogue.at(image, 0, first, 0, row + i).store(total, 1, filled)
