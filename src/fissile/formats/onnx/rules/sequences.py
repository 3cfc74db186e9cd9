"""Sequences and optionals inside a model. While tracing, a sequence is a list of values."""

from __future__ import annotations

from typing import TypeAlias

from fissile.formats.onnx.registry import rule
from fissile.formats.onnx.tracer import Tracer
from fissile.ir.graph import Value
from fissile.ir.limits import check_nodes
from fissile.ir.op import require
from fissile.ir.types import INT64
from fissile.ops.builder import resolve_axis

Items: TypeAlias = list[Value]


def _position(b: Tracer, position: Value | None, count: int, default: int, spare: int = 0) -> int:
    at: int = b.number(position or default)
    require(-count <= at < count + spare, f"a sequence of {count} has no position {at}")
    return at + count * (at < 0)


@rule("SequenceEmpty")
def empty(b: Tracer, *, dtype: int = 1) -> list[Items]:
    return [[]]


@rule("SequenceConstruct")
def construct(b: Tracer, *items: Value) -> list[Items]:
    return [list(items)]


@rule("SequenceLength")
def length(b: Tracer, items: Items) -> Value:
    return b.constant(len(items), INT64)


@rule("SequenceAt")
def item_at(b: Tracer, items: Items, position: Value) -> Value:
    return items[_position(b, position, len(items), 0)]


@rule("SequenceInsert")
def insert(b: Tracer, items: Items, x: Value, position: Value | None = None) -> list[Items]:
    at = _position(b, position, len(items), len(items), spare=1)
    return [[*items[:at], x, *items[at:]]]


@rule("SequenceErase")
def erase(b: Tracer, items: Items, position: Value | None = None) -> list[Items]:
    at = _position(b, position, len(items), -1)
    return [items[:at] + items[at + 1 :]]


@rule("SplitToSequence")
def split(
    b: Tracer, x: Value, lengths: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Items]:
    extent = x.shape[resolve_axis(axis, x.rank)]
    if lengths is None and not keepdims:
        check_nodes(extent)
        return [[b.gather(x, at, axis) for at in range(extent)]]
    if lengths is not None and lengths.rank:
        return [b.split(x, b.integers(lengths), axis)]
    each = b.number(lengths or 1)
    require(each > 0, "the pieces must have a positive length")
    check_nodes(extent // each)
    return [[b.slice(x, axis, at, at + each) for at in range(0, extent, each)]]


@rule("ConcatFromSequence")
def concat(b: Tracer, items: Items, *, axis: int, new_axis: int = 0) -> Value:
    return b.stack(items, axis) if new_axis else b.concat(items, axis)


@rule("OptionalHasElement")
def has_element(b: Tracer, x: Value | None = None) -> Value:
    return b.constant(x is not None)


@rule("OptionalGetElement")
def get_element(b: Tracer, x: Value | Items) -> list[Value | Items]:
    return [x]
