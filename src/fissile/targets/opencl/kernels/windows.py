"""Pools, and depthwise and transposed convolutions: a work item for each vector of channels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from math import prod

from fissile.ir.access import Window
from fissile.ir.types import INT64
from fissile.ops.conv import Conv, Convolution, ConvTranspose
from fissile.ops.expression import Fn, argument, call
from fissile.ops.pool import AveragePool, MaxPool, lowest
from fissile.targets.offer import Offer, Weights
from fissile.targets.opencl.context import OPENCL, NodeContext
from fissile.targets.opencl.kernels.products import is_depthwise
from fissile.targets.opencl.lowering import c_number, c_type, convert
from fissile.targets.opencl.sums import CompensatedSums, add_product, centred
from fissile.targets.opencl.writer import DeviceTensor, KernelWriter, Vector
from fissile.targets.registry import kernel

MOST_UNROLLED = 25


@contextmanager
def _taps(
    code: KernelWriter, where: Vector, windows: Sequence[Window], transposed: bool = False
) -> Iterator[tuple[list[str], Vector]]:
    """Loops over the taps that lie inside the input, and gives each with what it reads."""
    shape, unrolled = code.input(0).shape, prod(v.size for v in windows) <= MOST_UNROLLED
    limits = [(code.along(v.axis, v.before), code.along(v.axis, shape[v.axis])) for v in windows]
    with ExitStack() as loops:
        taps = []
        for v, (before, extent) in zip(windows, limits, strict=True):
            taps.append(loops.enter_context(code.loop(v.size, unrolled and not transposed)))
            shift = f"({taps[-1]} * {v.dilation} - ({before}))"
            if transposed:
                spread = code.index(f"{where.at[v.axis]} - {shift}")
                code.line(f"if ({spread} % {v.stride}) continue;")
                at = code.index(f"{spread} / {v.stride}")
            else:
                at = code.index(f"{where.at[v.axis]} * {v.stride} + {shift}")
            code.line(f"if ({at} < 0 || {at} >= {extent}) continue;")
            where = where.moved(v.axis, at)
        yield taps, where


@kernel(OPENCL, MaxPool)
def max_pool(context: NodeContext[MaxPool]) -> Iterator[Offer]:
    op, dtype = context.op, context.result.dtype
    larger = call(Fn.MAX, argument(0, dtype), argument(1, dtype))

    def write(code: KernelWriter) -> None:
        where = code.each_vector((1,))
        best = code.let(c_type(dtype, where.lanes), c_number(lowest(dtype), dtype, where.lanes))
        with _taps(code, where, op.windows(op.kernel)) as (_, read):
            pair = [best, code.load(code.input(0), read)]
            code.line(f"{best} = {code.compute(larger, where.lanes, pair.__getitem__)};")
        code.finish(best, where)

    yield context.offer("max pool", write)


@kernel(OPENCL, AveragePool)
def average_pool(context: NodeContext[AveragePool]) -> Iterator[Offer]:
    op, dtype = context.op, context.result.dtype
    wide, windows = dtype if dtype.kind == "f" else INT64, op.windows(op.kernel)

    def write(code: KernelWriter) -> None:
        x, where = code.input(0), code.each_vector((1,))
        kind, counts = c_type(wide, where.lanes), []
        total = code.let(kind, 0)
        compensated = CompensatedSums(code, [total], wide, where.lanes, prod(op.kernel))
        with _taps(code, where, windows) as (_, read):
            code.line(f"{total} += {convert(code.load(x, read), wide, where.lanes)};")
            compensated.count_term()
        compensated.finish()
        for v, (before, after) in zip(windows, op.counted, strict=True):
            counts.append(code.index(0))
            padding, start, stop = (
                code.along(v.axis, n) for n in (v.before, -before, x.shape[v.axis] + after)
            )
            with code.loop(v.size) as tap:
                at = f"{where.at[v.axis]} * {v.stride} + {tap} * {v.dilation} - ({padding})"
                code.line(f"{counts[-1]} += {at} >= {start} && {at} < {stop};")
        count = code.let(c_type(wide), f"max({' * '.join(counts)}, (position)1)")
        if dtype.kind == "f":
            code.finish(f"{total} / {count}", where)
            return
        away = f"({total} < 0L ? {total} - {count} / 2 : {total} + {count} / 2)"
        code.finish(convert(f"{away} / {count}", dtype, where.lanes), where)

    yield context.offer("average pool", write)


def _offer(context: NodeContext[Convolution], name: str) -> Iterator[Offer]:
    """Offers `_convolve`, with any constant weights packed with their filters innermost."""
    (_, w), constant = context.types, context.node.inputs[1].constant
    if constant is None:
        yield context.offer(name, partial(_convolve, context, False))
        return
    order = (*range(2, w.rank), 1, 0)
    weights = Weights((constant.key, order), w.nbytes, lambda: constant.array.transpose(order))
    write = partial(_convolve, context, True)
    yield context.offer(name, write, weights=(weights,), packed=frozenset({1}))


@kernel(OPENCL, Conv)
def depthwise(context: NodeContext[Conv]) -> Iterator[Offer]:
    if is_depthwise(context.op, context.types[1].shape):
        yield from _offer(context, "depthwise conv")


@kernel(OPENCL, ConvTranspose)
def transposed(context: NodeContext[ConvTranspose]) -> Iterator[Offer]:
    yield from _offer(context, "transposed conv")


def _convolve(context: NodeContext[Convolution], is_packed: bool, code: KernelWriter) -> None:
    op, (_, w), dtype = context.op, context.types, context.result.dtype
    filters, depth = w.shape[0] // op.groups, w.shape[1]
    channelwise = filters == depth == 1
    where = code.each_vector((1,) if channelwise or op.groups == 1 else ())
    lanes, channel = where.lanes, where.at[1]
    strides = w.with_order((*range(2, w.rank), 1, 0)).strides
    weights = (
        DeviceTensor(code.weights(0, w.dtype), w.dtype, w.shape, strides) if is_packed else None
    )
    total, windows = code.let(c_type(dtype, lanes), 0), op.windows(w.shape[2:])
    compensated = CompensatedSums(code, [total], dtype, lanes, prod(w.shape[1:]))
    with (
        _taps(code, where, windows, isinstance(op, ConvTranspose)) as (taps, read),
        code.loop(depth) as c,
    ):
        if not channelwise:
            read = read.moved(1, f"{channel} / {filters} * {depth} + {c}")._replace(axis=None)
        pixel = centred(code.load(code.input(0), read), op.input_zero, dtype, lanes)
        weight = code.load(weights or code.input(1), Vector((channel, c, *taps), 0, lanes))
        add_product(code, total, pixel, centred(weight, op.weight_zero, dtype, lanes))
        compensated.count_term()
    compensated.finish()
    code.finish(total, where)
