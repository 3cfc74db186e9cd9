"""An image's table and kernels, linked: each segment on the CPU is one call, without the GIL."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np

from fissile.errors import InputError
from fissile.image import CANCELLED, INSTRUCTION_WORDS, CallField, Image
from fissile.ir.types import INT64, Array
from fissile.runtime.cancellation import Cancelled
from fissile.runtime.engine import Engine, Workspace
from fissile.system import address, madvise_function, release_code_pages

LONG_CYCLES = 1e9
"""A longer run leaves the calling thread free, so that Ctrl-C reaches it."""
_TABLE, _START, _STATUS = int(CallField.TABLE), int(CallField.START), int(CallField.STATUS)
_SETTINGS = slice(_STATUS + 1)
_WORTH_RELEASING = 2**23
"""A run that needs more bytes than this takes the memory that LLVM's code had while linking."""
_UNSET = -(2**63)
"""The value of a symbol that depends on data, until the run finds it."""

HostCall: TypeAlias = Callable[[Workspace, Array, Sequence[Array]], None]
"""Work that the table leaves to Python. It gets the table's words and the caller's tensors."""


class Halted(Exception):
    """The guard at `position` has failed."""

    def __init__(self, position: int) -> None:
        self.position = position


class NativeCode:
    """The kernels are linked at the first run, so that asking whether sizes suit is quick."""

    def __init__(self, image: Image, weights: Sequence[Array], engine: Engine) -> None:
        self.image, self.weights, self._loader = image, weights, engine.loader
        self.words = np.frombuffer(image.words, INT64).copy()
        """The table. A program with symbols runs on a copy, which belongs to the workspace."""
        self.host_calls: dict[int, HostCall] = {}
        """By the position of the instruction that asks for each."""
        entry = self._loader.load_builtin("fissile.plan.emit.driver", "run_function")
        self.entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(entry)
        self._found = [slot for slot in image.slots if slot.is_data]
        self._found_places = np.array([slot.position for slot in self._found], np.intp)
        self.reads_data = bool(self._found)

    @cached_property
    def settings(self) -> memoryview:
        """The fields of a call from TABLE to STATUS, as they are for the first segment."""
        functions = [self._loader.link(code) for code in self.image.kernels]
        kernels = np.array([function.address for function in functions], INT64)
        weights = np.array([address(array) for array in self.weights], INT64)
        # Two threads may both come here, and both must get addresses that stay valid.
        _, *lists = vars(self).setdefault("_linked", (functions, kernels, weights))
        start = self.image.starts[0] if self.image.starts else 0
        fields = [*map(address, (self.words, *lists)), self._task(profiled=False), start, 0]
        if sum(map(len, self.weights)) + self.image.arena_bytes > _WORTH_RELEASING:
            release_code_pages("libllvmlite")
        return np.array(fields, INT64).data

    def _task(self, profiled: bool) -> int:
        spills = bool(self.image.spill_bytes and madvise_function())
        load = self._loader.load_builtin
        return load("fissile.plan.emit.task", "task_function", profiled, spills)

    def bind(self, workspace: Workspace, sizes: list[int], capacities: Mapping[int, int]) -> Array:
        """The workspace's table, filled in for the inputs' sizes. A guard may raise `Halted`."""
        image, key = self.image, (sizes, capacities)
        words, bound = workspace.tables.get(self) or (self.words.copy(), None)
        if self.reads_data:
            words[self._found_places] = _UNSET
        if bound != key:
            workspace.tables[self] = words, None
            words[image.input_sizes : image.input_sizes + len(sizes)] = sizes
            for position, value in capacities.items():
                words[position] = value
            call = workspace.call
            call[_TABLE], call[_START], call[_STATUS] = address(words), image.entry, 0
            if status := self.entry(workspace.address):
                raise Halted(status)
            workspace.tables[self] = words, key
        return words

    def observed(self, words: Array) -> dict[str, int]:
        """The numbers that a run has found in the data so far."""
        found = {slot.name: int(words[slot.position]) for slot in self._found}
        return {name: value for name, value in found.items() if value != _UNSET}

    def begin(self, workspace: Workspace, words: Array, segment: int) -> None:
        call = workspace.call
        call[_SETTINGS] = self.settings
        call[_START] = self.image.starts[segment]
        if words is not self.words:
            call[_TABLE] = address(words)
        if workspace.is_cancelled:
            raise Cancelled

    def run(
        self,
        segment: int,
        workspace: Workspace,
        words: Array,
        tensors: Sequence[Array],
        is_long: bool,
    ) -> None:
        self.begin(workspace, words, segment)
        if is_long or self.entry(workspace.address):
            self.finish(workspace, words, tensors, (self, words, tensors) if is_long else None)

    def run_counting(
        self,
        segment: int,
        workspace: Workspace,
        words: Array,
        tensors: Sequence[Array],
        is_long: bool,
        counters: Array,
        poll: Callable[[], None],
    ) -> None:
        """As `run`, with `CallField.PROFILE` in `counters`. A long run calls `poll` at times."""
        self.begin(workspace, words, segment)
        workspace.call[CallField.TASK] = self._task(profiled=True)
        workspace.call[CallField.PROFILE] = address(counters)
        held = (self, words, tensors, counters) if is_long else None
        self.finish(workspace, words, tensors, held, poll)

    def finish(
        self,
        workspace: Workspace,
        words: Array,
        tensors: Sequence[Array],
        held: object,
        poll: Callable[[], None] = lambda: None,
    ) -> None:
        """Runs on to the segment's end, and does what each YIELD asks. If anything has to be
        `held`, the run is long."""
        call, image = workspace.call, self.image
        while True:
            if status := call[_STATUS]:
                if status == CANCELLED:
                    raise Cancelled
                if status in image.faults:
                    raise InputError(image.faults[status])
                if status in self.host_calls:
                    self.host_calls[status](workspace, words, tensors)
                elif status not in image.yields:
                    raise Halted(status)
                call[_START], call[_STATUS] = status + INSTRUCTION_WORDS, 0
                if workspace.is_cancelled:
                    raise Cancelled
            if held is None:
                self.entry(workspace.address)
            else:
                self._run_aside(workspace, held, poll)
            if not call[_STATUS]:
                return

    def _run_aside(self, workspace: Workspace, held: object, poll: Callable[[], None]) -> None:
        """The thread holds on to all that the run touches, whatever interrupts this one."""
        finished = threading.Event()

        def work(held: object) -> None:
            self.entry(workspace.address)
            finished.set()

        thread = threading.Thread(target=work, args=(held,), name="fissile-run")
        try:
            try:
                thread.start()
            except RuntimeError:  # the system has no thread to give
                self.entry(workspace.address)
                return
            while not finished.wait(0.1):
                poll()
        except BaseException:
            workspace.call[CallField.STATUS] = CANCELLED
            if thread.is_alive():
                finished.wait()
            raise
