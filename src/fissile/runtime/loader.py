"""Generated functions, compiled or found in the cache, and linked into this process."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable

import llvmlite.binding as llvm

from fissile.runtime.cache import Cache
from fissile.targets.cpu import assemble
from fissile.targets.cpu.dsl import Code
from fissile.targets.cpu.machine import Machine


class Loader:
    """Owns code: an address that it gives is valid for as long as the loader lives."""

    def __init__(self, machine: Machine, cache: Cache) -> None:
        self.machine = machine
        self.compiled = 0
        """How many functions LLVM had to compile."""
        self._cache = cache
        self._by_key: dict[Hashable, int] = {}
        self._by_name: dict[str, llvm.ResourceTracker] = {}
        self._jit = llvm.create_lljit_compiler(assemble.target_machine(machine))

    def __len__(self) -> int:
        return len(self._by_name)

    def load(self, key: Hashable, generate: Callable[[], Code]) -> int:
        """The address of the function that `key` stands for."""
        if key not in self._by_key:
            self._by_key[key] = self._link(generate())
        return self._by_key[key]

    def _link(self, code: Code) -> int:
        # Code is named by its own text, so no cache entry is ever stale.
        machine = self.machine
        identity = (
            llvm.llvm_version_info,
            assemble.RECIPE,
            machine.triple,
            machine.cpu,
            machine.features,
        )
        name = "f" + hashlib.sha256(f"{identity}{code.module('f')}".encode()).hexdigest()[:40]
        if name not in self._by_name:
            image = self._cache.get(name)
            if image is None:
                image = assemble.object_file(code.module(name), machine)
                self.compiled += 1
                self._cache.put(name, image)
            library = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
            self._by_name[name] = library.export_symbol(name).link(self._jit, name)
        return int(self._by_name[name][name])
