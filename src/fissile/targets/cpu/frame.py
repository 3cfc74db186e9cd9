"""The base class of CPU kernels, `Kernel`, and what one sees of its call, a `Frame`.

`generate` writes the function that unpacks a call's arguments (`signature.py`) and runs a kernel.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from fissile.ir.types import UINT8, DType
from fissile.targets.cpu.dsl import Bool, Code, Int, Pointer, known, select
from fissile.targets.cpu.machine import Machine
from fissile.targets.cpu.signature import Signature, StridedView


class Range(NamedTuple):
    """The indices from `start` up to `stop`, either of which may arrive at run time."""

    start: Int
    stop: Int

    @property
    def size(self) -> Int:
        return self.stop - self.start


@dataclass(frozen=True)
class TensorView:
    """An operand, indexed in the coordinates of its whole tensor.

    Addresses are linear along every axis but `ring_axis`: resolve that one outside inner loops.
    """

    base: Pointer
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]
    ring_axis: int | None = None
    ring_span: Int = 0
    wrap: Int = 0

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    def offset(self, axis: int, index: Int) -> Int:
        stride = self.strides[axis]
        if any(known(n, 0) for n in (stride, index)) and axis != self.ring_axis:
            return 0
        linear = index * stride
        if axis != self.ring_axis:
            return linear
        return linear - select(index >= self.wrap, self.ring_span, 0)

    def at(self, *indices: Int) -> Pointer:
        assert len(indices) == len(self.shape)
        offset: Int = 0
        for axis, index in enumerate(indices):
            offset = offset + self.offset(axis, index)
        return self.base + offset

    def is_dense(self, axis: int) -> bool:
        """Whether neighbours along `axis` are known to be neighbours in memory."""
        stride = self.strides[axis]
        return known(stride, 1) and axis != self.ring_axis

    def channel_stride(self, is_padding: Bool) -> Int:
        """The stride of an image's channels, or 1 where a dense line of padding is read instead."""
        return 1 if self.is_dense(1) else select(is_padding, 1, self.strides[1])

    def picked(self, axes: Sequence[int | None]) -> TensorView:
        """The view with these axes, where None is a new one of size 1. Those left out stay at 0."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        strides = tuple(0 if axis is None else self.strides[axis] for axis in axes)
        ring = None if self.ring_axis is None else list(axes).index(self.ring_axis)
        return TensorView(self.base, shape, strides, ring, self.ring_span, self.wrap)


class OuterAxis(NamedTuple):
    """An axis that a frame's views have lost: the output's index, and the first input's layout."""

    at: Int
    extent: Int
    stride: Int


@dataclass(frozen=True)
class Frame:
    """One call of a kernel: the region to compute, its operands, packed weights and scratch."""

    code: Code
    region: tuple[Range, ...]
    """The part of the output to compute, by axis. It is never empty."""
    views: tuple[TensorView | None, ...]
    """The inputs, with None for each that is packed into `weights`."""
    output: TensorView
    weights: tuple[Pointer, ...]
    scratch: Pointer
    parameters: tuple[Int, ...] = ()
    outer: tuple[OuterAxis, ...] = ()
    """In a frame from `as_planes`, the spatial axes before the last three."""

    @property
    def machine(self) -> Machine:
        return self.code.machine

    def input(self, position: int) -> TensorView:
        view = self.views[position]
        assert view is not None, "the input is packed"
        return view

    def picked(self, axes: Sequence[int | None]) -> Frame:
        """The same call, with the axes of its region and views rearranged (`TensorView.picked`)."""
        region = tuple(Range(0, 1) if axis is None else self.region[axis] for axis in axes)
        views = tuple(view and view.picked(axes) for view in self.views)
        return replace(self, region=region, views=views, output=self.output.picked(axes))


@dataclass(frozen=True)
class Kernel(ABC):
    """The `code` of a CPU offer. Kernels that are equal, with equal signatures, compile once."""

    @abstractmethod
    def emit(self, frame: Frame) -> None:
        """Writes the function's body. Sizes come from the frame, where they may be unknown yet."""

    @property
    def is_builtin(self) -> bool:
        """False for the kernel of an extension."""
        return type(self).__module__.startswith("fissile.")


def generate(kernel: Kernel, signature: Signature, machine: Machine) -> Code:
    code = Code(machine)
    bounds, operands, sizes = (code.pointer_parameter(code.word) for _ in range(3))
    slots: Iterator[int] = count(0, 2)
    unknowns = count()

    def view(layout: StridedView) -> TensorView:
        slot, rank = next(slots), len(layout.shape)
        numbers = tuple(sizes[next(unknowns)] if n is None else n for n in layout.numbers)
        base = code.pointer(operands[slot], layout.dtype)
        shape, strides, span = numbers[:rank], numbers[rank:-1], numbers[-1]
        return TensorView(base, shape, strides, layout.ring_axis, span, operands[slot + 1])

    views = tuple(None if layout is None else view(layout) for layout in signature.inputs)
    output = view(signature.output)
    *weights, scratch = (
        code.pointer(operands[next(slots)], UINT8) for _ in range(signature.weights + 1)
    )
    region = [Range(0, extent) for extent in output.shape]
    for role, axis in enumerate(signature.cut):
        if axis is not None:
            region[axis] = Range(bounds[2 * role], bounds[2 * role + 1])
    parameters = tuple(sizes[next(unknowns)] if n is None else n for n in signature.parameters)
    kernel.emit(Frame(code, tuple(region), views, output, tuple(weights), scratch, parameters))
    return code
