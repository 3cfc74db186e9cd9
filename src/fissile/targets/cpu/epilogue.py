"""The epilogue: the `Map` fused onto a node, which a kernel applies to results as it stores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fissile.ops.expression import Expr, Fn
from fissile.targets.cpu.dsl import Int, Pointer, Val, known
from fissile.targets.cpu.frame import Frame, TensorView
from fissile.targets.cpu.functions.lowering import is_long_chain, lower
from fissile.targets.cpu.nests.shuffles import side_by_side


@dataclass(frozen=True)
class Epilogue:
    """A fused expression, or none.

    Its arguments are the core op's result, and then the node's inputs from position `arity` on.
    """

    body: Expr | None
    arity: int

    def views(self, frame: Frame) -> list[TensorView]:
        """The views of the output, and then of the epilogue's operands."""
        return [frame.output, *(frame.input(i) for i in range(self.arity, len(frame.views)))]

    def at(self, frame: Frame, *indices: Int) -> Cursor:
        views = self.views(frame)
        return Cursor(self.body, views, [view.at(*indices) for view in views])

    def vectors(
        self, sums: Sequence[Val], parts: Sequence[tuple[Int, Int]]
    ) -> list[tuple[Val, tuple[Int, Int]]]:
        """Pairs consecutive vectors with their offsets and counts, joined where that is quicker."""
        is_full = all(known(count, sums[0].lanes) for _, count in parts)
        if self.body is not None and is_full and is_long_chain(self.body):
            wide = side_by_side(sums)
            size = wide[0].lanes // sums[0].lanes
            return [(x, (parts[i * size][0], x.lanes)) for i, x in enumerate(wide)]
        return list(zip(sums, parts, strict=True))

    def without_bias(self, frame: Frame, axis: int) -> tuple[Epilogue, TensorView | None]:
        """Splits off a first step that adds a vector along `axis`, for the sums to start from."""
        if self.body is None:
            return self, None
        uses = [n for n in self.body.walk() if any(_position(x) == 0 for x in n.operands)]
        if len(uses) != 1 or uses[0].fn is not Fn.ADD:
            return self, None
        core, other = sorted(uses[0].operands, key=lambda x: _position(x) != 0)
        position = _position(other)
        if not position:
            return self, None
        bias = frame.input(self.arity + position - 1)
        across = (stride for a, stride in enumerate(bias.strides) if a != axis)
        if not all(known(stride, 0) for stride in across):
            return self, None
        body = self.body.rewritten(lambda node: core if node == uses[0] else node)
        return Epilogue(body, self.arity), bias


def _position(expression: Expr) -> int | None:
    return expression.value if expression.fn is Fn.ARGUMENT else None


@dataclass(frozen=True)
class Cursor:
    """A position in the output and in each operand of the epilogue, at which to store results."""

    body: Expr | None
    views: Sequence[TensorView]
    pointers: Sequence[Pointer]

    def store(
        self,
        result: Val,
        axis: int | None,
        count: Int | None = None,
        step: Mapping[int, Int] | None = None,
    ) -> None:
        """Finishes and stores the first `count` lanes, which run along `axis`.

        `step` moves the position first, by axis. Neither may go along a ring.
        """

        def place(operand: int) -> tuple[Pointer, Int]:
            view, pointer = self.views[operand], self.pointers[operand]
            offset: Int = 0
            for along, distance in (step or {}).items():
                assert along != view.ring_axis
                offset = offset + view.offset(along, distance)
            return pointer + offset, 0 if axis is None else view.strides[axis]

        def argument(position: int) -> Val:
            if position == 0:
                return result
            pointer, stride = place(position)
            return pointer.load(result.lanes, count, stride)

        if self.body is not None:
            result = lower(self.body, argument, result.code, result.lanes)
        pointer, stride = place(0)
        pointer.store(result, count, stride)
