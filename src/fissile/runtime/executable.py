"""A program, linked and ready to run on the caller's arrays."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Protocol

import numpy as np

from fissile.errors import InputError
from fissile.ir.types import INT64, UINT8, Array
from fissile.plan.driver import CANCELLED, CallField, run_function, task_function
from fissile.plan.program import Group, Operand, Program, Space, Stage
from fissile.plan.table import encode
from fissile.runtime.engine import Engine, Workspace
from fissile.runtime.system import address
from fissile.runtime.watch import Watch
from fissile.targets.cpu.frame import generate
from fissile.targets.cpu.target import CPU

LONG_CYCLES = 1e9
"""A longer run leaves the calling thread free, so that Ctrl-C reaches it."""


class Segment(Protocol):
    def run(self, workspace: Workspace, tensors: Sequence[Array], watch: Watch | None) -> None: ...


class Executable:
    def __init__(self, program: Program, engine: Engine) -> None:
        self.program, self._engine = program, engine
        weights = engine.weights.fetch(program.weights)
        self._segments: list[Segment] = [
            NativeSegment(groups, weights, engine)
            if target == CPU
            else NumpySegment(groups, weights)
            for target, groups in program.segments()
        ]

    def run(self, tensors: Sequence[Array], watch: Watch | None = None) -> None:
        """`tensors` are the inputs, then the outputs: row-major, and of the program's types."""
        workspace = self._engine.borrow()
        workspace.reserve(self.program.arena_bytes, len(tensors))
        callers = workspace.callers
        for i, tensor in enumerate(tensors):
            callers[i] = address(tensor)
        for segment in self._segments:
            segment.run(workspace, tensors, watch)
        # After an exception the workspace is dropped, in case anything still runs in it.
        self._engine.release(workspace)


class NativeSegment:
    """A run of CPU groups: one call, with the GIL released."""

    def __init__(self, groups: Sequence[Group], weights: Sequence[Array], engine: Engine) -> None:
        table, machine, self._loader = encode(groups), engine.machine, engine.loader
        load = self._loader.load
        kernels = [load(key, partial(generate, *key, machine)) for key in table.kernels]
        self._stages, self._weights = table.stages, weights
        self._lists = [
            np.array(words, INT64) for words in (table.words, kernels, [*map(address, weights)])
        ]
        fields = (CallField.TABLE, CallField.KERNELS, CallField.WEIGHTS)
        self._settings = [
            (int(f), address(words)) for f, words in zip(fields, self._lists, strict=True)
        ]
        self._settings += [
            (int(CallField.TASK), self._task(watched=False)),
            (int(CallField.STATUS), 0),
        ]
        entry = load(run_function, partial(run_function, machine))
        self._entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(entry)
        offers = (stage.pace.offer for stage in table.stages.values())
        self._is_long = sum(offer.cycles for offer in offers if offer) > LONG_CYCLES

    def _task(self, watched: bool) -> int:
        return self._loader.load(
            (task_function, watched), partial(task_function, self._loader.machine, watched)
        )

    def run(self, workspace: Workspace, tensors: Sequence[Array], watch: Watch | None) -> None:
        call = workspace.call
        for field, value in self._settings:
            call[field] = value
        if watch is not None:
            self._run_watched(workspace, tensors, watch)
        elif self._is_long:
            self._run_aside(workspace, tensors, lambda: None)
        else:
            self._entry(workspace.address)
        if status := call[CallField.STATUS]:
            stage = self._stages[status]
            assert stage.pace.offer is not None
            raise InputError(f"node {stage.node.name!r}: {stage.pace.offer.fault}")

    def _run_watched(self, workspace: Workspace, tensors: Sequence[Array], watch: Watch) -> None:
        counters = np.zeros(len(self._lists[0]), INT64)
        workspace.call[CallField.TASK] = self._task(watched=True)
        workspace.call[CallField.WATCH] = address(counters)

        def readings() -> Iterator[tuple[Stage, int, int]]:
            for at, stage in self._stages.items():
                if stage.pace.offer is not None:
                    yield stage, int(counters[at]), int(counters[at + 1])

        with watch.segment(readings):
            if self._is_long:
                self._run_aside(workspace, (tensors, counters), lambda: watch.advance(readings()))
            else:
                self._entry(workspace.address)

    def _run_aside(self, workspace: Workspace, held: object, poll: Callable[[], None]) -> None:
        """The thread holds on to all that the run touches, whatever interrupts this one."""
        finished = threading.Event()

        def work(held: object) -> None:
            self._entry(workspace.address)
            finished.set()

        threading.Thread(target=work, args=(held,), name="fissile-run").start()
        try:
            while not finished.wait(0.1):
                poll()
        except BaseException:
            workspace.call[CallField.STATUS] = CANCELLED
            finished.wait()
            raise


class NumpySegment:
    """A run of nodes on the `reference` target, which see the arena through NumPy views."""

    def __init__(self, groups: Sequence[Group], weights: Sequence[Array]) -> None:
        self._stages = [stage for group in groups for stage in group.stages]
        self._weights = weights

    def run(self, workspace: Workspace, tensors: Sequence[Array], watch: Watch | None) -> None:
        spaces = {
            Space.ARENA: [workspace.arena],
            Space.CALLER: tensors,
            Space.WEIGHTS: self._weights,
        }

        def view(operand: Operand | None) -> Array:
            assert operand is not None
            assert operand.layout is not None
            dtype, shape = operand.layout.dtype, [n or 0 for n in operand.layout.shape]
            if 0 in shape:
                return np.empty(shape, dtype)
            memory = spaces[operand.space][operand.index].reshape(-1).view(UINT8)
            strides = [(stride or 0) * dtype.itemsize for stride in operand.layout.strides]
            return np.ndarray(shape, dtype, memory.data, operand.offset, strides)

        for stage in self._stages:
            done = [(stage, 1, stage.node.output.type.size)]
            with (
                np.errstate(all="ignore"),
                watch.segment(done.__iter__) if watch else nullcontext(),
            ):
                try:
                    view(stage.output)[...] = stage.node.op.evaluate(*map(view, stage.inputs))
                except InputError as error:
                    raise InputError(f"node {stage.node.name!r}: {error}") from None
