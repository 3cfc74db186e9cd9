"""Maps, and the ops that pick or blend elements: a work item for each vector of the output."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np

from fissile.ir.types import INT32, Array, DType
from fissile.ops.elementwise import Map
from fissile.ops.move import Border, DepthToSpace, Gather, Pad, SpaceToDepth
from fissile.ops.resize import Resize
from fissile.targets.offer import Offer, Weights
from fissile.targets.opencl.context import OPENCL, NodeContext
from fissile.targets.opencl.lowering import c_number, c_type, can_lower
from fissile.targets.opencl.writer import Index, KernelWriter, Vector
from fissile.targets.registry import kernel


@kernel(OPENCL, Map)
def elementwise(context: NodeContext[Map]) -> Iterator[Offer]:
    body = context.op.body

    def write(code: KernelWriter) -> None:
        where = code.each_vector()
        result = code.compute(body, where.lanes, lambda i: code.load(code.input(i), where))
        code.finish(result, where)

    if can_lower(body, context.profile):
        yield context.offer("copy" if context.op.is_copy else "map", write)


@kernel(OPENCL, Pad)
def pad(context: NodeContext[Pad]) -> Iterator[Offer]:
    op, dtype = context.op, context.result.dtype

    def source(at: str, extent: Index) -> str:
        period = extent
        if op.border is Border.REFLECT:
            period = f"({extent} > 1 ? 2 * {extent} - 2 : 1)"
        turn = f"(({at} % {period} + {period}) % {period})"
        if op.border is Border.REFLECT:
            return f"{turn} < {extent} ? {turn} : {period} - {turn}"
        clamped = f"{at} < 0 ? 0 : {at} < {extent} ? {at} : {extent} - 1"
        return turn if op.border is Border.WRAP else clamped

    def write(code: KernelWriter) -> None:
        x = code.input(0)
        read = where = code.each_vector([a for a, pad in enumerate(op.pads) if not any(pad)])
        inside = []
        for axis, pad in enumerate(op.pads):
            if any(pad):
                at = code.index(f"{where.at[axis]} - ({code.size(pad[0])})")
                extent = code.along(axis, x.shape[axis])
                read = read.moved(axis, code.index(source(at, extent)))
                inside.append(f"{at} >= 0 && {at} < {extent}")
        value = code.load(x, read)
        if inside and op.border is Border.CONSTANT:
            fill = c_number(op.fill, dtype, where.lanes)
            code.line(f"if (!({' && '.join(inside)})) {value} = {fill};")
        code.finish(value, where)

    yield context.offer("pad", write)


def _table(key: object, contents: Array, dtype: DType) -> Weights:
    return Weights(
        (OPENCL, key, dtype), contents.size * dtype.itemsize, partial(contents.astype, dtype)
    )


@kernel(OPENCL, Resize)
def resize(context: NodeContext[Resize]) -> Iterator[Offer]:
    dtype = context.result.dtype
    sampled = {a: sampling for a, sampling in enumerate(context.op.axes) if sampling is not None}
    tables: list[Weights] = []
    for sampling in sampled.values():
        tables.append(_table(sampling, sampling.taps[0], INT32))
        if sampling.interpolation.blends:
            tables.append(_table(sampling, sampling.taps[1], dtype))

    def write(code: KernelWriter) -> None:
        read = where = code.each_vector([a for a in range(context.result.rank) if a not in sampled])
        total, factors = code.let(c_type(dtype, where.lanes), 0), []
        numbers = iter(range(len(tables)))
        with ExitStack() as loops:
            for axis, sampling in sampled.items():
                count = sampling.taps[0].shape[1]
                entry = f"{where.at[axis]} * {count} + {loops.enter_context(code.loop(count))}"
                indices = code.weights(next(numbers), INT32)
                read = read.moved(axis, code.index(f"{indices}[{entry}]"))
                if sampling.interpolation.blends:
                    factors.append(f"{code.weights(next(numbers), dtype)}[{entry}]")
            term = " * ".join([*factors, code.load(code.input(0), read)])
            code.line(f"{total} {'+=' if factors else '='} {term};")
        code.finish(total, where)

    yield context.offer("resize", write, weights=tuple(tables))


@kernel(OPENCL, Gather)
def gather(context: NodeContext[Gather]) -> Iterator[Offer]:
    """Offers a gather only if its indices are known to be in range: a kernel cannot raise."""
    axis, (x, indices), known = context.op.axis, context.types, context.node.inputs[1].constant
    extent, stop = x.shape[axis], axis + indices.rank
    if known is None or not np.all((known.array >= -extent) & (known.array < extent)):
        return

    def write(code: KernelWriter) -> None:
        where = code.each_vector([*range(axis), *range(stop, context.result.rank)])
        index = code.index(code.load(code.input(1), Vector(where.at[axis:stop], None, 1)))
        wrapped = f"{index} < 0 ? {index} + {code.size(extent)} : {index}"
        at = (*where.at[:axis], wrapped, *where.at[stop:])
        along = where.axis
        if along is not None and along >= axis:
            along -= indices.rank - 1
        code.finish(code.load(code.input(0), Vector(at, along, where.lanes)), where)

    yield context.offer("gather", write)


@kernel(OPENCL, DepthToSpace)
def depth_to_space(context: NodeContext[DepthToSpace]) -> Iterator[Offer]:
    block, depth = context.op.block, context.result.shape[1]

    def write(code: KernelWriter) -> None:
        where = code.each_vector(() if context.op.channels_outermost else (1,))
        n, c, y, x = where.at
        cell = f"({y} % {block} * {block} + {x} % {block})"
        outermost = context.op.channels_outermost
        channel = f"{c} * {block * block} + {cell}" if outermost else f"{cell} * {depth} + {c}"
        read = where._replace(at=(n, channel, f"{y} / {block}", f"{x} / {block}"))
        code.finish(code.load(code.input(0), read), where)

    yield context.offer("depth to space", write)


@kernel(OPENCL, SpaceToDepth)
def space_to_depth(context: NodeContext[SpaceToDepth]) -> Iterator[Offer]:
    block, depth = context.op.block, context.types[0].shape[1]

    def write(code: KernelWriter) -> None:
        where = code.each_vector(())
        n, c, y, x = where.at
        row, column = f"{c} / {depth * block}", f"{c} / {depth} % {block}"
        at: tuple[Index, ...] = (
            n,
            f"{c} % {depth}",
            f"{y} * {block} + {row}",
            f"{x} * {block} + {column}",
        )
        code.finish(code.load(code.input(0), where._replace(at=at)), where)

    yield context.offer("space to depth", write)
