"""Appends to a cache of keys or values. Each entry's length is checked before it is used."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fissile.ir.types import INT64
from fissile.ops.cache import MISFIT, Append
from fissile.ops.expression import literal
from fissile.targets.cpu.dsl import Bool, Int, minimum, select
from fissile.targets.cpu.epilogue import Epilogue
from fissile.targets.cpu.frame import Frame, Kernel
from fissile.targets.cpu.nests.moves import BoxWriter, can_move, move_cycles, positions
from fissile.targets.cpu.target import CPU, Context
from fissile.targets.offer import Axes, Offer
from fissile.targets.registry import kernel

_PAST, _NEW, _KEPT = range(3)


@kernel(CPU, Append)
def append(context: Context[Append]) -> Iterator[Offer]:
    op, is_ragged = context.op, len(context.types) > _KEPT
    if can_move(context) and context.epilogue.body is None:
        outer = range(min(op.axis, 2))
        yield Offer(
            "append",
            AppendKernel(op.axis, is_ragged, op.rooms is not None, context.epilogue),
            move_cycles(context),
            granule=tuple(int(axis in outer) for axis in range(context.result.rank)),
            axes=Axes(batch=0 if 0 in outer else None, channels=1 if 1 in outer else None),
            fault=MISFIT if is_ragged else "",
            epilogue=False,
        )


@dataclass(frozen=True)
class AppendKernel(Kernel):
    """Writes the old rows unless they are there already, the new rows, and zeros."""

    axis: int
    is_ragged: bool
    may_be_in_place: bool
    epilogue: Epilogue

    def emit(self, frame: Frame) -> None:
        code, past, new = frame.code, frame.input(_PAST), frame.input(_NEW)
        old, added, length = (x.shape[self.axis] for x in (past, new, frame.output))
        is_apart: Bool = True
        if self.may_be_in_place:
            is_apart = past.base.address().differs(frame.output.base.address())
        for at in positions(frame, range(self.is_ragged)):
            kept = self._kept(frame, at[0], is_apart) if self.is_ragged else old
            with code.when(is_apart):
                self._write(frame, at, _PAST, 0, kept)
            self._write(frame, at, _NEW, kept, added)
            if self.is_ragged:
                self._write(frame, at, None, kept + added, length - kept - added)

    def _kept(self, frame: Frame, entry: Int, is_apart: Bool) -> Int:
        """An entry's count of old rows. In place it must keep all, or the input would change."""
        code, count = frame.code, frame.input(_KEPT).at(entry).load().to(INT64)
        old, added = (frame.input(i).shape[self.axis] for i in (_PAST, _NEW))
        most = minimum(old, frame.output.shape[self.axis] - added)
        least = select(is_apart, 0, old)
        with code.when(
            (count < code.index(least).to(INT64)) | (count > code.index(most).to(INT64))
        ):
            code.leave(1)
        return count.to(code.word)

    def _write(self, frame: Frame, at: list[Int], input: int | None, start: Int, rows: Int) -> None:
        """Fills rows from `start` on with the first ones of an input, or with zeros."""
        boxes = BoxWriter(frame, self.epilogue, frame.output.dtype)
        source = frame.output if input is None else frame.input(input)
        sides = [
            boxes.axis(axis, rows if axis == self.axis else span.size, source.strides[axis])
            for axis, span in enumerate(frame.region)
            if axis >= self.is_ragged
        ]
        corner = [*at[: self.axis], start, *at[self.axis + 1 :]]
        with frame.code.when(rows > 0):
            if input is None:
                boxes.fill(corner, literal(0, source.dtype), sides)
            else:
                boxes.copy(corner, source.at(*at), sides)
