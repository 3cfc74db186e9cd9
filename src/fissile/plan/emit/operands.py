"""Where each operand of a kernel lies, and which of its sizes and strides the code may assume."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from fissile.ir.access import Broadcast, Follows
from fissile.ir.graph import Value
from fissile.ir.size import always_at_least, is_symbolic, maximum
from fissile.plan.emit.memory import WorkerArea
from fissile.plan.program import Operand, Ring, Space
from fissile.plan.timeline.schedule import STREAMED, Buffer, Schedule, ScheduledNode
from fissile.targets.cpu.signature import StridedView
from fissile.targets.offer import ROWS, Weights


class BufferAssignment:
    """The places of the memory that all groups share: whole buffers, I/O and weights."""

    def __init__(
        self,
        offsets: Mapping[Buffer, int],
        callers: Mapping[Value, int],
        spilled: Mapping[Buffer, int],
    ) -> None:
        self._offsets, self._callers, self._spilled = offsets, callers, spilled
        self.spill_index = len(callers)
        """The scratch file's position among the caller's tensors."""
        self.weights: list[Weights] = []
        self._indices: dict[Hashable, int] = {}

    def weights_operand(self, weights: Weights) -> Operand:
        """The operand for some weights, which join the program's list at their first use."""
        index = self._indices.setdefault(weights.key, len(self.weights))
        if index == len(self.weights):
            self.weights.append(weights)
        return Operand(Space.WEIGHTS, index, 0)

    def constant(self, value: Value) -> Operand:
        """The operand for a constant that kernels read as it is, without packing."""
        constant, type = value.constant, value.type
        assert constant is not None
        dense = Weights(
            (constant.key, type.order), type.nbytes, lambda: constant.array.transpose(type.order)
        )
        layout = _view(value, type.strides)
        return replace(self.weights_operand(dense), layout=layout, compiled=layout)

    def base(self, buffer: Buffer) -> Operand:
        """Where a whole buffer's first byte lies."""
        if buffer.root.constant is not None:
            return self.constant(buffer.root)
        if buffer in self._spilled:
            return Operand(Space.CALLER, self.spill_index, self._spilled[buffer])
        if buffer.in_arena:
            return Operand(Space.ARENA, 0, self._offsets.get(buffer, 0))
        return Operand(Space.CALLER, self._callers[buffer.root], 0)


class GroupOperands:
    """Makes the operands of the nodes of one group."""

    def __init__(
        self,
        schedule: Schedule,
        nodes: Sequence[ScheduledNode],
        area: WorkerArea,
        assignment: BufferAssignment,
    ) -> None:
        self._schedule, self._nodes = schedule, nodes
        self._area, self._assignment = area, assignment

    def output(self, scheduled: ScheduledNode) -> Operand:
        return self._tensor(scheduled.node.output, scheduled.axes.rows)

    def input(self, scheduled: ScheduledNode, position: int) -> Operand:
        value = scheduled.node.inputs[position]
        if value.constant is not None:
            return self._assignment.constant(value)
        along_rows = (
            axis
            for axis, rule in enumerate(scheduled.node.access[position])
            if isinstance(rule, Follows) and not isinstance(rule, Broadcast)
            if rule.axis == scheduled.axes.rows
        )
        return self._tensor(value, next(along_rows, None))

    def _tensor(self, value: Value, rows_axis: int | None) -> Operand:
        """The operand for a computed tensor. The kernel could take a ring along `rows_axis`."""
        buffer, storage = self._schedule.buffers[value], self._schedule.storage
        start, strides = storage.locate(value)
        layout = whole = _view(value, strides)
        ring = None
        if (held := self._area.rings.get(buffer)) is None:
            base = self._assignment.base(buffer)
        else:
            base = Operand(Space.WORKER, 0, self._area.offsets[buffer])
            start, strides = storage.locate(value, held.strides)
            layout, ring = _view(value, strides), self._ring(value)
            rows = buffer.axes.rows
            if rows is not None and not always_at_least(held.shape[rows], buffer.type.shape[rows]):
                span = ring.rows * ring.strides[ROWS] // value.dtype.itemsize
                layout = replace(layout, ring_axis=self._schedule.axes[value].rows, ring_span=span)
        # Plans for other sizes then share the code, whether or not they keep this tensor in a ring.
        could_be_ring = is_symbolic(*value.shape) and buffer.can_be_ring and rows_axis is not None
        if (
            could_be_ring
            and layout.ring_axis is None
            and not _is_unit(layout.strides[rows_axis or 0])
        ):
            layout = replace(layout, ring_axis=rows_axis)
        offset = base.offset + start * value.dtype.itemsize
        return Operand(base.space, base.index, offset, layout, _compiled(layout, whole), ring)

    def _ring(self, value: Value) -> Ring:
        buffer = self._schedule.buffers[value]
        held, axes = self._area.rings[buffer], [buffer.axes[role] for role in STREAMED]
        owner = next(i for i, scheduled in enumerate(self._nodes) if scheduled.buffer is buffer)
        strides = tuple(0 if a is None else held.strides[a] * held.dtype.itemsize for a in axes)
        rows = 1 if buffer.axes.rows is None else maximum(held.shape[buffer.axes.rows], 1)
        return Ring(owner, strides, rows, self._schedule.shifts[value])


def _is_unit(stride: int | None) -> bool:
    return not is_symbolic(stride) and stride in (-1, 0, 1)


def _view(value: Value, strides: Sequence[int]) -> StridedView:
    """An axis of size 1 broadcasts, so its stride is 0."""
    pairs = zip(strides, value.shape, strict=True)
    return StridedView(value.dtype, value.shape, tuple(s if n != 1 else 0 for s, n in pairs))


def _compiled(layout: StridedView, whole: StridedView) -> StridedView:
    """The view without the numbers that are symbolic in it, or would be if it were `whole`."""
    if not is_symbolic(*layout.numbers, *whole.numbers):
        return layout
    shape = tuple(None if is_symbolic(n) else n for n in layout.shape)
    pairs = zip(layout.strides, whole.strides, strict=True)
    strides = tuple(None if is_symbolic(*pair) else pair[0] for pair in pairs)
    ring_span = 0 if layout.ring_axis is None else None
    return StridedView(layout.dtype, shape, strides, layout.ring_axis, ring_span)
