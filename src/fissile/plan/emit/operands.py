"""Where each operand of a kernel lies, and which of its sizes and strides the code may assume."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from fissile.ir.access import Broadcast, Follows
from fissile.ir.graph import Value
from fissile.ir.types import dense_strides
from fissile.plan.arena import aligned
from fissile.plan.groups.stream import Measure
from fissile.plan.program import Operand, Rolling, Space
from fissile.plan.timeline.axes import Variable
from fissile.plan.timeline.flow import STREAMED, Buffer, Flow, Unit
from fissile.targets.cpu.signature import Layout
from fissile.targets.offer import ROWS, Weights


class Homes:
    """The memory that all groups share."""

    def __init__(self, offsets: Mapping[Buffer, int], callers: Mapping[Value, int]) -> None:
        self.offsets = offsets
        """Of the whole buffers in the arena."""
        self.callers = callers
        """The index of each of the caller's tensors."""
        self.weights: list[Weights] = []
        self._indices: dict[Hashable, int] = {}

    def weights_operand(self, weights: Weights) -> Operand:
        """Lists them at their first use."""
        index = self._indices.setdefault(weights.key, len(self.weights))
        if index == len(self.weights):
            self.weights.append(weights)
        return Operand(Space.WEIGHTS, index, 0)


class Operands:
    """Those of the `units` of one group."""

    def __init__(
        self, flow: Flow, units: Sequence[Unit], measure: Measure, homes: Homes, variable: Variable
    ) -> None:
        self._flow, self._units, self._homes, self._variable = flow, units, homes, variable
        self._rings = measure.rings
        starts = accumulate(map(measure.ring_bytes, self._rings), initial=aligned(measure.scratch))
        self._ring_offsets = dict(zip(self._rings, starts, strict=False))

    def output(self, unit: Unit) -> Operand:
        return self._tensor(unit.node.output, unit.axes.rows, broadcast=set())

    def input(self, unit: Unit, position: int) -> Operand:
        value, maps = unit.node.inputs[position], unit.node.access[position]
        broadcast = {axis for axis, rule in enumerate(maps) if isinstance(rule, Broadcast)}
        # For each axis of the output, the axis of this input that runs along it.
        along = {
            rule.axis: axis
            for axis, rule in enumerate(maps)
            if isinstance(rule, Follows) and axis not in broadcast
        }
        if value.constant is None:
            rows_axis = None if unit.axes.rows is None else along.get(unit.axes.rows)
            return self._tensor(value, rows_axis, broadcast)
        followers = (along[axis] for axis in self._changing(unit.node.output) if axis in along)
        return self._constant(value, {axis for axis in followers if value.shape[axis] > 1})

    def _changing(self, value: Value) -> frozenset[int]:
        return self._variable.get(value, frozenset())

    def _constant(self, value: Value, variable: Collection[int]) -> Operand:
        """One that the kernel reads as it is, and does not pack."""
        constant, type = value.constant, value.type
        assert constant is not None
        dense = Weights(
            (constant.key, type.order), type.nbytes, lambda: constant.array.transpose(type.order)
        )
        strides = type.strides
        layout = Layout(type.dtype, type.shape, _zeroed(strides, type.shape))
        compiled = _general(layout, variable, min((strides[a] for a in variable), default=None))
        return replace(self._homes.weights_operand(dense), layout=layout, compiled=compiled)

    def _tensor(self, value: Value, rows_axis: int | None, broadcast: set[int]) -> Operand:
        """`rows_axis` is the axis that the kernel could take in a ring."""
        buffer, itemsize = self._flow.buffers[value], value.dtype.itemsize
        root_strides = self._root_strides(buffer)
        start, strides = self._flow.storage.locate(value, root_strides)
        variable = self._changing(value) - broadcast
        layout = Layout(value.dtype, value.shape, _zeroed(strides, value.shape))
        rolling = self._rolling(value, root_strides) if buffer in self._rings else None
        if rolling and rolling.rows < buffer.extent(ROWS):
            span = rolling.rows * rolling.strides[ROWS] // itemsize
            layout = replace(layout, ring_axis=self._flow.axes[value].rows, ring_span=span)
        # The same code must serve at another size, where this may lie in a ring.
        could_roll = bool(variable) and rows_axis is not None and abs(strides[rows_axis]) > 1
        if layout.ring_axis is None and (rows_axis in variable or could_roll):
            layout = Layout(layout.dtype, layout.shape, layout.strides, rows_axis)
        compiled = _general(layout, variable, self._largest_fixed_stride(buffer, root_strides))
        space, index, offset = self._home(buffer)
        return Operand(space, index, offset + start * itemsize, layout, compiled, rolling)

    def _home(self, buffer: Buffer) -> tuple[Space, int, int]:
        """The space, index and offset of a buffer's first byte."""
        if buffer in self._rings:
            return Space.WORKER, 0, self._ring_offsets[buffer]
        if buffer.in_arena:
            return Space.ARENA, 0, self._homes.offsets[buffer]
        return Space.CALLER, self._homes.callers[buffer.root], 0

    def _root_strides(self, buffer: Buffer) -> tuple[int, ...]:
        """In elements. A ring is dense in its own, smaller shape."""
        shape = list(buffer.type.shape)
        for axis, size in zip(buffer.axes, self._rings.get(buffer, ()), strict=False):
            if axis is not None:
                shape[axis] = size
        return dense_strides(shape, buffer.type.order)

    def _largest_fixed_stride(self, buffer: Buffer, root_strides: Sequence[int]) -> int | None:
        """That of the innermost axis whose size changes. None if no stride can change."""
        changing, rows = self._changing(buffer.root), buffer.axes.rows
        # Another size may be grouped in another way, so even rows of a fixed count may then roll.
        if changing and rows is not None and root_strides[rows] > 1:
            changing |= {rows}
        return min((root_strides[axis] for axis in changing), default=None)

    def _rolling(self, value: Value, root_strides: Sequence[int]) -> Rolling:
        buffer = self._flow.buffers[value]
        owner = next(i for i, unit in enumerate(self._units) if unit.buffer is buffer)
        axes, itemsize = (buffer.axes[role] for role in STREAMED), buffer.type.dtype.itemsize
        strides = tuple(0 if axis is None else root_strides[axis] * itemsize for axis in axes)
        return Rolling(owner, strides, self._rings[buffer][ROWS], self._flow.shifts[value])


def _zeroed(strides: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """An axis of size 1 broadcasts, so its stride is 0."""
    return tuple(stride if n != 1 else 0 for stride, n in zip(strides, shape, strict=True))


def _general(layout: Layout, variable: Collection[int], largest_fixed: int | None) -> Layout:
    """Leaves out the variable sizes, and the strides that grow with them."""
    if largest_fixed is None and not variable:
        return layout
    shape = tuple(None if axis in variable else n for axis, n in enumerate(layout.shape))
    strides = list(layout.strides)
    if largest_fixed is not None:
        for axis, stride in enumerate(layout.strides):
            # A variable axis of size 1 has a stride of 0 only at this size.
            if abs(stride or 0) > largest_fixed or (axis in variable and not stride):
                strides[axis] = None
    ring_span = 0 if layout.ring_axis is None else None
    return Layout(layout.dtype, shape, tuple(strides), layout.ring_axis, ring_span)
