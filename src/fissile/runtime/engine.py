"""What one model's plans share: code, weights, and the arenas and threads that run them."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import llvmlite.binding as llvm

from fissile import system
from fissile.image import CallField
from fissile.ir.types import INT64, Array
from fissile.runtime.allocation import new_arena
from fissile.runtime.cache import Cache, key_of
from fissile.runtime.loader import Loader
from fissile.runtime.pool import ThreadPool
from fissile.targets.cpu.machine import Machine

if TYPE_CHECKING:
    from fissile.runtime.queues import Queues
    from fissile.runtime.weights import WeightStore

_LISTED = 16
"""The word at which the addresses of the caller's tensors follow the `CallField`s."""


class Workspace:
    """The arena, call record and threads of one run. Runs that overlap each have their own."""

    def __init__(self, pool: ThreadPool | None) -> None:
        self.process = os.getpid()
        self.pool = pool
        self.arena: Array = system.allocate(0)
        self.kept: dict[Hashable, Any] = {}
        """The buffers that devices keep for this arena."""
        self.tables: WeakKeyDictionary[object, tuple[Array, object]] = WeakKeyDictionary()
        """For each program with symbols: its table, and the sizes that it is bound to."""
        self.is_cancelled = False
        """Whether another thread has asked for its run to end."""
        self.prepared: object = None
        """The mark of the `DirectCall` that its call record is still filled in for, if any."""
        self._renew_call(0)

    @cached_property
    def queues(self) -> Queues:
        from fissile.runtime.queues import Queues

        return Queues()

    def _renew_call(self, tensors: int) -> None:
        memory = system.allocate(8 * (_LISTED + tensors)).view(INT64)
        self.address, self.call = system.address(memory), memory.data
        self.callers = self.call[_LISTED:]
        self.call[CallField.CALLER] = self.address + 8 * _LISTED
        self.call[CallField.ARENA] = system.address(self.arena)
        self.call[CallField.MADVISE] = system.madvise_function()
        if self.pool is not None:
            self.call[CallField.PARALLEL_FOR] = self.pool.parallel_for
            self.call[CallField.POOL] = self.pool.address

    def reserve(self, arena_bytes: int, tensors: int) -> None:
        if len(self.arena) < arena_bytes or len(self.callers) < tensors:
            # Sizes that grow call by call should not map new memory each time.
            roomy = min(len(self.arena) * 3 // 2, len(self.arena) + 2**28)
            self.arena = (
                self.arena if len(self.arena) >= arena_bytes else new_arena(max(arena_bytes, roomy))
            )
            self.kept = {}
            self._renew_call(max(tensors, len(self.callers)))


def checked(machine: Machine, cache: Cache) -> Machine:
    """The same machine, with its integer intrinsics turned off if they give wrong results."""
    key = key_of("trial", llvm.llvm_version_info, machine)
    if (verdict := cache.get(key)) is None:
        from fissile.runtime.self_test import intrinsics_agree

        cache.put(key, verdict := b"passed" if intrinsics_agree(machine) else b"failed")
    return machine if verdict == b"passed" else replace(machine, integer_intrinsics=False)


class Engine:
    """A model's code loader, packed weights, and idle workspaces."""

    def __init__(self, machine: Machine, threads: int, spill: Path | None = None) -> None:
        self.cache, self.spill = Cache.default(), spill
        machine = checked(machine, self.cache)
        self.machine, self.threads = machine, threads
        self.loader = Loader(machine, self.cache)
        self.idle: list[Workspace] = [self._new_workspace()]

    @cached_property
    def weights(self) -> WeightStore:
        from fissile.runtime.weights import WeightStore

        return WeightStore(self.threads)

    def _new_workspace(self) -> Workspace:
        return Workspace(ThreadPool(self.threads, self.loader) if self.threads > 1 else None)

    def borrow(self) -> Workspace:
        """An idle workspace, or a new one. The caller returns it with `release`."""
        while True:
            try:
                workspace = self.idle.pop()
            except IndexError:
                return self._new_workspace()
            if workspace.process == os.getpid():  # a forked child has none of its parent's threads
                workspace.prepared = None
                return workspace

    @contextmanager
    def borrowed(self, *harmless: type[Exception]) -> Iterator[Workspace]:
        """After any other exception the workspace is dropped, in case anything still runs in it."""
        workspace = self.borrow()
        try:
            yield workspace
        except harmless:
            self.release(workspace)
            raise
        self.release(workspace)

    def release(self, workspace: Workspace) -> None:
        self.idle.append(workspace)
