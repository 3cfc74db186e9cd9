"""The shortest way from a dict of arrays to a program's results.

A tiny model runs in a few microseconds, which is what a dozen Python calls take. So a call whose
arrays are already just what the program reads skips the dispatcher. Any other call is declined
before anything has run, and the general path converts it or says what is wrong with it.
"""

from __future__ import annotations

from ctypes import addressof
from os import getpid

from numpy import empty, ndarray

from fissile.ir.types import Array
from fissile.runtime.engine import Engine, Workspace
from fissile.runtime.native import NativeCode
from fissile.system import first_byte


class DirectCall:
    """Runs a short program of one segment with fixed sizes. Several threads may call it at once."""

    def __init__(self, native: NativeCode, engine: Engine) -> None:
        self._native, self._engine, self._idle = native, engine, engine.idle
        inputs, outputs = native.image.inputs.items(), native.image.outputs.items()
        self._inputs = [
            (i, n, x.shape, x.dtype, x.dtype.alignment) for i, (n, x) in enumerate(inputs)
        ]
        self._outputs = [(i, n, y.shape, y.dtype) for i, (n, y) in enumerate(outputs, len(inputs))]
        self._mark = object()

    def run(self, feeds: object) -> dict[str, Array] | None:
        if type(feeds) is not dict or len(feeds) != len(self._inputs):
            return None
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._prepared()
        if workspace.prepared is not self._mark or workspace.process != getpid():
            self._idle.append(workspace)
            workspace = self._prepared()
        # The copy keeps each input alive, even if another thread changes `feeds`.
        feeds, addresses, results = feeds.copy(), workspace.callers, {}
        try:
            for at, name, shape, dtype, alignment in self._inputs:
                x = feeds[name]
                if type(x) is not ndarray or x.shape != shape or x.dtype != dtype:
                    raise TypeError
                addresses[at] = start = addressof(first_byte(x))
                if start % alignment:
                    raise ValueError
            for at, name, shape, dtype in self._outputs:
                results[name] = y = empty(shape, dtype)
                addresses[at] = addressof(first_byte(y))
        except (KeyError, TypeError, ValueError, MemoryError):
            self._idle.append(workspace)
            return None
        if self._native.entry(workspace.address):
            workspace.prepared = None
            self._native.finish(workspace, self._native.words, (), None)
        # After an exception the workspace is dropped, in case anything still runs in it.
        self._idle.append(workspace)
        return results

    def _prepared(self) -> Workspace:
        """A workspace whose call record lacks only the addresses of the tensors."""
        native, workspace = self._native, self._engine.borrow()
        workspace.reserve(native.image.arena_bytes, len(self._inputs) + len(self._outputs))
        native.begin(workspace, native.words, 0)
        workspace.prepared = self._mark
        return workspace
