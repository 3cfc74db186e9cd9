"""The same op on tensors whose axes are numbered in another way.

`access` says which axes run together, but not which of an op's fields name them, so each op that
can be relabelled has a rule here. Any other op keeps its axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import singledispatch
from typing import NamedTuple, TypeVar

from fissile.ir.op import Op
from fissile.ops.convert import Convert
from fissile.ops.elementwise import Map
from fissile.ops.integer.softmax import IntegerSoftmax
from fissile.ops.lines import Accumulate, ArgSort
from fissile.ops.move import Concat, Pad
from fissile.ops.normalize import Normalize
from fissile.ops.reduce import Reduce
from fissile.ops.resize import Resize
from fissile.ops.softmax import Softmax
from fissile.ops.views import Expand, Perm, Slice, inverted

T = TypeVar("T")


class Relabelled(NamedTuple):
    op: Op
    perm: Perm
    """The transpose that gives the old result from the new one."""


@singledispatch
def relabel(op: Op, perm: Perm) -> Relabelled | None:
    """What does to tensors the work that `op` does to their transposes by `perm`."""
    return None


def _moved(per_axis: Sequence[T], perm: Perm) -> tuple[T, ...]:
    return tuple(per_axis[axis] for axis in inverted(perm))


def _renamed(axes: Sequence[int], perm: Perm) -> tuple[int, ...]:
    return tuple(sorted(perm[axis] for axis in axes))


@relabel.register
def _map(op: Map, perm: Perm) -> Relabelled:
    scales = op.quantization
    if scales is not None and scales.axis is not None:
        op = Map(op.body, replace(scales, axis=perm[scales.axis]))
    return Relabelled(op, perm)


@relabel.register
def _reduce(op: Reduce, perm: Perm) -> Relabelled:
    axes = _renamed(op.axes, perm)
    kept = [axis for axis in perm if op.keep_dims or axis not in axes]
    return Relabelled(replace(op, axes=axes), tuple(sorted(kept).index(axis) for axis in kept))


@relabel.register
def _along_axes(op: Softmax | Normalize, perm: Perm) -> Relabelled:
    return Relabelled(replace(op, axes=_renamed(op.axes, perm)), perm)


@relabel.register
def _along_axis(op: Concat | IntegerSoftmax | Accumulate | ArgSort, perm: Perm) -> Relabelled:
    return Relabelled(replace(op, axis=perm[op.axis]), perm)


@relabel.register
def _convert(op: Convert, perm: Perm) -> Relabelled:
    return Relabelled(op, perm)


@relabel.register
def _pad(op: Pad, perm: Perm) -> Relabelled:
    return Relabelled(replace(op, pads=_moved(op.pads, perm)), perm)


@relabel.register
def _slice(op: Slice, perm: Perm) -> Relabelled:
    return Relabelled(Slice(*(_moved(x, perm) for x in (op.starts, op.sizes, op.steps))), perm)


@relabel.register
def _expand(op: Expand, perm: Perm) -> Relabelled:
    return Relabelled(Expand(_moved(op.shape, perm)), perm)


@relabel.register
def _resize(op: Resize, perm: Perm) -> Relabelled:
    return Relabelled(Resize(_moved(op.axes, perm)), perm)
