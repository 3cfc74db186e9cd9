"""Reductions: a work item, or a cooperating work-group, for each vector of results."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from math import isqrt

from fissile.arithmetic import ceil_div
from fissile.ir.types import INT64
from fissile.ops.expression import Expr, argument, call
from fissile.ops.pool import highest, lowest
from fissile.ops.reduce import COMBINE, Reduce, Reduction
from fissile.targets.offer import Offer
from fissile.targets.opencl.context import OPENCL, NodeContext
from fissile.targets.opencl.lowering import c_number, c_type, can_lower, choose
from fissile.targets.opencl.writer import Family, Index, KernelWriter, Vector
from fissile.targets.registry import kernel

ONE_CHUNK = 1024
"""Longer reductions are done in chunks, so that a sum's rounding errors do not pile up."""
LEAST_SHARED = 64
"""The fewest elements that a work-group folds together."""
FEW_RESULTS = 4096


@kernel(OPENCL, Reduce)
def reduce(context: NodeContext[Reduce]) -> Iterator[Offer]:
    op, name = context.op, f"reduce {context.op.kind.name.lower()}"
    if op.kind.gives_index:
        yield context.offer(name, partial(_arg_extreme, context))
    elif can_lower(_combine(context), context.profile):
        write = partial(_fold, context)
        if _is_worth_sharing(context):
            yield context.offer(name, write, Family.REDUCTION, cooperate=write)
        else:
            yield context.offer(name, write)


def _is_worth_sharing(context: NodeContext[Reduce]) -> bool:
    """Whether independent work items would be too few, or would read far from each other."""
    op, (x,) = context.op, context.types
    if op.count(x) < LEAST_SHARED:
        return False
    innermost = next(axis for axis in reversed(x.order) if x.shape[axis] > 1)
    return innermost in op.axes or context.result.size <= FEW_RESULTS


def _combine(context: NodeContext[Reduce]) -> Expr:
    dtype = context.result.dtype
    return call(COMBINE[context.op.kind], argument(0, dtype), argument(1, dtype))


def _results(context: NodeContext[Reduce], code: KernelWriter) -> tuple[Vector, list[int]]:
    """This work item's results, and the input's axis for each of the output's."""
    op, (x,) = context.op, context.types
    axes = [a for a in range(x.rank) if op.keep_dims or a not in op.axes]
    dense = [i for i, a in enumerate(axes) if code.input(0).strides[a] == 1]
    return code.each_vector(dense), axes


def _runs(context: NodeContext[Reduce], code: KernelWriter) -> dict[int, int]:
    """The folded axes and their extents, innermost first. One takes in those that continue it."""
    (x,), place, runs = context.types, code.call.inputs[0], dict[int, int]()
    assert place is not None
    for axis in (a for a in reversed(x.order) if a in context.op.axes and x.shape[a] > 1):
        inner = next(reversed(runs), None)
        if inner is not None and place.strides[axis] == place.strides[inner] * runs[inner]:
            runs[inner] *= x.shape[axis]
        else:
            runs[axis] = x.shape[axis]
    return runs


def _size(context: NodeContext[Reduce], code: KernelWriter, number: int) -> Index:
    """A number that follows from the extents of the folded axes."""
    place = code.call.inputs[0]
    assert place is not None
    return code.size(number, is_open=not set(context.op.axes).isdisjoint(code.open_axes(place)))


def _element(
    context: NodeContext[Reduce], code: KernelWriter, where: Vector, axes: list[int], number: str
) -> str:
    (x,), at = context.types, dict[int, Index](zip(axes, where.at, strict=True))
    at |= dict.fromkeys(context.op.axes, 0)
    runs = _runs(context, code)
    for position, (axis, extent) in enumerate(runs.items(), 1):
        at[axis] = number
        if position < len(runs):
            size = _size(context, code, extent)
            at[axis], number = f"{number} % {size}", f"{number} / {size}"
    along = None if where.axis is None else axes[where.axis]
    return code.load(code.input(0), Vector(tuple(at[a] for a in range(x.rank)), along, where.lanes))


def _fold(context: NodeContext[Reduce], code: KernelWriter) -> None:
    kind, dtype, count = context.op.kind, context.result.dtype, context.op.count(*context.types)
    (where, axes), value = _results(context, code), argument(0, dtype)
    empty = {Reduction.PRODUCT: 1, Reduction.MIN: highest(dtype), Reduction.MAX: lowest(dtype)}
    vector, nothing = c_type(dtype, where.lanes), c_number(empty.get(kind, 0), dtype, where.lanes)

    def apply(body: Expr, *operands: str) -> str:
        return code.compute(body, where.lanes, operands.__getitem__)

    def combine(target: str, other: str) -> None:
        code.line(f"{target} = {apply(_combine(context), target, other)};")

    # Cooperating work items take the elements in turn, so that neighbours read neighbours.
    item, items = code.index("get_local_id(0)" if code.group else 0), code.group or 1
    share = ceil_div(count, items)
    chunk, total = share if share <= ONE_CHUNK else isqrt(share), code.let(vector, nothing)
    chunks, length, stop, end = (
        _size(context, code, n) for n in (ceil_div(share, chunk), chunk, share, count)
    )
    with code.loop(chunks) as outer:
        part, first = code.let(vector, nothing), code.index(f"{outer} * {length}")
        with code.loop(code.index(f"min({stop} - {first}, (position){length})")) as inner:
            number = code.index(f"({first} + {inner}) * {items} + {item}")
            if code.group:
                code.line(f"if ({number} >= {end}) break;")
            element = _element(context, code, where, axes, number)
            if kind is Reduction.SUM_SQUARES:
                element = apply(value * value, element)
            combine(part, element)
        combine(total, part)
    if code.group:
        totals = code.shared(dtype, where.lanes, items)
        code.line(f"{totals}[{item}] = {total};")
        with code.loop(items.bit_length() - 1) as level:
            half = code.index(f"{items // 2} >> {level}")
            code.barrier()
            with code.block(f"if ({item} < {half})"):
                combine(total, code.let(vector, f"{totals}[{item} + {half}]"))
                code.line(f"{totals}[{item}] = {total};")
    with code.block(f"if ({item} == 0)") if code.group else nullcontext():
        code.finish(apply(value / count, total) if kind is Reduction.MEAN else total, where)


def _arg_extreme(context: NodeContext[Reduce], code: KernelWriter) -> None:
    op, (x,), (where, axes) = context.op, context.types, _results(context, code)
    lanes, count = where.lanes, _size(context, code, op.count(x))
    start = code.index(f"{count} - 1" if op.last else 0)
    best, found = _element(context, code, where, axes, start), code.let(c_type(INT64, lanes), start)
    with code.loop(count) as step:
        at = code.index(f"{start} - {step}" if op.last else step)
        element = _element(context, code, where, axes, at)
        beats = f"{element} {'<' if op.kind is Reduction.ARGMIN else '>'} {best}"
        wins = f"({beats}) | (({element} != {element}) & ({best} == {best}))"
        here = code.let(c_type(INT64, lanes), at)
        code.line(f"{found} = {choose(wins, here, found, INT64, lanes)};")
        code.line(f"{best} = {choose(wins, element, best, x.dtype, lanes)};")
    code.finish(found, where)
