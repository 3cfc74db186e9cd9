"""An image, linked and ready to run on the caller's arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from fissile.errors import InputError
from fissile.image import Image, Slot
from fissile.ir.size import LARGEST_SYMBOL
from fissile.ir.types import Array, Shape, TensorType
from fissile.runtime.allocation import new_output
from fissile.runtime.caches import Caches
from fissile.runtime.cancellation import Cancellation
from fissile.runtime.direct import DirectCall
from fissile.runtime.engine import Engine, Workspace
from fissile.runtime.native import LONG_CYCLES, Halted, NativeCode
from fissile.runtime.recycling import Recycler
from fissile.system import address, usable_bytes

if TYPE_CHECKING:
    from fissile.runtime.profiler import Profiler

Outputs: TypeAlias = Callable[[Mapping[str, TensorType]], Mapping[str, Array]]
"""Given the types of a run's outputs, the arrays that some of them are to be written into."""


class GuardFailure(Exception):
    """The program does not serve these inputs. Nothing that the caller can see has changed."""

    def __init__(self, observed: Mapping[str, int], is_over_budget: bool = False) -> None:
        self.observed = observed
        """The numbers that the run had found in the data, by name."""
        self.is_over_budget = is_over_budget
        """Whether a capacity had just grown, which only a budget can refuse."""


class Executable:
    """`capacities` has, by name, the room that sizes which depend on data have needed so far.

    If it `is_frugal`, they grow no further than they have to.
    """

    def __init__(
        self,
        image: Image,
        weights: Sequence[Array],
        engine: Engine,
        capacities: dict[str, int],
        is_frugal: bool = False,
    ) -> None:
        self.image, self.native = image, NativeCode(image, weights, engine)
        self._engine, self._capacities, self._is_frugal = engine, capacities, is_frugal
        self._is_long = image.cycles > LONG_CYCLES
        self._ranks = [type.rank for type in image.inputs.values()]
        self._open = image.open_ended
        self._recycler = Recycler()
        self._shares_caches = True
        ends = list(accumulate((type.rank for type in image.outputs.values()), initial=0))
        self._output_axes = [slice(*pair) for pair in pairwise(ends)]
        first = image.totals + 2 + len(image.outputs)
        self._output_sizes = slice(first, first + ends[-1])
        self._symbol_places = np.array([slot.position for slot in image.slots], np.intp)
        self._bounded = {x.capacity: x for x in image.slots if x.capacity is not None}
        self._latest = np.array([slot.example for slot in image.slots], np.int64)

    @property
    def is_native(self) -> bool:
        """Whether its image is all of it, so that no other device and no Python takes part."""
        return True

    def direct_call(self) -> DirectCall | None:
        """There is one if a run is a single short native call, with nothing to bind or spill."""
        image = self.image
        if image.is_symbolic or image.spill_bytes or self._is_long or len(image.starts) != 1:
            return None
        fits = all(type.nbytes <= usable_bytes() for type in image.outputs.values())
        return DirectCall(self.native, self._engine) if fits and self.is_native else None

    def latest_values(self) -> list[int]:
        """Those of the image's slots in the last run, or else their examples.

        One that the run never reached counts as 0.
        """
        return list(np.maximum(self._latest, 0).tolist())

    def accepts(self, shapes: Sequence[Shape]) -> bool:
        """Whether a program with symbols passes the guards that come before a run."""
        try:
            with self._engine.borrowed(GuardFailure) as workspace:
                self._bind(workspace, shapes)
        except GuardFailure:
            return False
        return True

    def output_types(self, inputs: Sequence[Array]) -> Mapping[str, TensorType]:
        """It takes a run to tell those that depend on data."""
        if not self.image.is_symbolic:
            return self.image.outputs
        if self.native.reads_data:
            return {name: TensorType(x.shape, x.dtype) for name, x in self.run(inputs).items()}
        with self._engine.borrowed(GuardFailure) as workspace:
            words = self._bind(workspace, [x.shape for x in inputs])
            self._latest = words[self._symbol_places]
            return self._types(words)

    def run(
        self,
        inputs: Sequence[Array],
        out: Outputs | None = None,
        profiler: Profiler | None = None,
        cancellation: Cancellation | None = None,
    ) -> dict[str, Array]:
        """All the outputs. The inputs must be aligned, and of the program's element types."""
        image = self.image
        if image.is_symbolic:
            return self._run_bound(inputs, out, profiler, cancellation, self._shares_caches)
        given, results = out(image.outputs) if out else {}, {}
        for name, type in image.outputs.items():
            results[name] = (
                given[name] if name in given else new_output(name, type.shape, type.dtype)
            )
        workspace = self._engine.borrow()
        tensors = [*map(_dense, inputs), *results.values()]
        self._execute(
            workspace,
            self.native.words,
            image.arena_bytes,
            tensors,
            self._is_long,
            profiler,
            cancellation,
        )
        # After an exception the workspace is dropped, in case anything still runs in it.
        self._engine.release(workspace)
        return results

    def _execute(
        self,
        workspace: Workspace,
        words: Array,
        arena_bytes: int,
        tensors: Sequence[Array],
        is_long: bool,
        profiler: Profiler | None,
        cancellation: Cancellation | None,
    ) -> None:
        if self.image.spill_bytes:
            tensors = [*tensors, self._scratch_file()]
        workspace.reserve(arena_bytes, len(tensors))
        callers = workspace.callers
        for i, tensor in enumerate(tensors):
            callers[i] = address(tensor)
        if cancellation is None:
            return self._run_segments(workspace, words, tensors, is_long, profiler)
        with cancellation.watching(workspace):
            return self._run_segments(workspace, words, tensors, is_long, profiler)

    def _scratch_file(self) -> Array:
        from fissile.runtime.spill import scratch_file

        assert self._engine.spill is not None
        return scratch_file(self._engine.spill, self.image.spill_bytes)

    def _run_segments(
        self,
        workspace: Workspace,
        words: Array,
        tensors: Sequence[Array],
        is_long: bool,
        profiler: Profiler | None,
    ) -> None:
        """An image has no stages that a `profiler` could be told of."""
        for number in range(len(self.image.starts)):
            self.native.run(number, workspace, words, tensors, is_long)

    # With symbols

    def _run_bound(
        self,
        inputs: Sequence[Array],
        out: Outputs | None,
        profiler: Profiler | None,
        cancellation: Cancellation | None,
        shares_caches: bool,
    ) -> dict[str, Array]:
        caches = Caches(self.image.growths, inputs, shares_caches and out is None)
        try:
            return self._run_until_it_fits(inputs, caches, out, profiler, cancellation)
        except InputError:
            if not caches.is_shared:
                raise
        # The shorter entries of a padded batch would have written over rows of their input.
        results = self._run_bound(inputs, out, profiler, cancellation, shares_caches=False)
        self._shares_caches = False
        return results

    def _run_until_it_fits(
        self,
        inputs: Sequence[Array],
        caches: Caches,
        out: Outputs | None,
        profiler: Profiler | None,
        cancellation: Cancellation | None,
    ) -> dict[str, Array]:
        """A run that outgrows a capacity starts again with a larger one."""
        has_grown, totals, buffers = False, self.image.totals, caches.buffers
        sources = [buffers[i] if i in buffers else _dense(x) for i, x in enumerate(inputs)]
        with self._engine.borrowed(GuardFailure) as workspace:
            while True:
                try:
                    words = self._bind(workspace, [x.shape for x in inputs], caches.rooms)
                except GuardFailure:
                    raise GuardFailure({}, has_grown) from None
                arena_bytes, cycles = words[totals : totals + 2].tolist()
                # A run that may yet be given up must not write into the caller's arrays.
                is_final = out is not None and not self.native.reads_data
                given = out(self._types(words)) if out and is_final else {}
                results, targets = self._allocate(words, given, caches)
                try:
                    self._execute(
                        workspace,
                        words,
                        arena_bytes,
                        [*sources, *targets],
                        cycles > LONG_CYCLES,
                        profiler,
                        cancellation,
                    )
                    break
                except Halted as halt:
                    if halt.position not in self.image.overflows:
                        raise GuardFailure(self.native.observed(words)) from None
                    self._grow(words)
                    has_grown = True
            self._latest = words[self._symbol_places]
            if self._open:
                types = self._types(words)
                results |= {name: _trimmed(results[name], types[name]) for name in self._open}
        if out is not None and not is_final:
            given = out({name: TensorType(x.shape, x.dtype) for name, x in results.items()})
            for name, array in given.items():
                array[...] = results[name]
            results |= given
        return results

    def _bind(
        self, workspace: Workspace, shapes: Sequence[Shape], rooms: Mapping[int, int] = {}
    ) -> Array:
        """The workspace's own copy of the table, filled in for these inputs."""
        if list(map(len, shapes)) != self._ranks:
            raise GuardFailure({})
        capacities = {at: self._capacity(slot) for at, slot in self._bounded.items()}
        capacities.update(rooms)
        try:
            return self.native.bind(workspace, [n for x in shapes for n in x], capacities)
        except Halted:
            raise GuardFailure({}) from None

    def _capacity(self, slot: Slot) -> int:
        return self._capacities.get(slot.name, slot.first_capacity)

    def _grow(self, words: Array) -> None:
        for slot in self._bounded.values():
            if (value := int(words[slot.position])) > self._capacity(slot):
                self._capacities[slot.name] = min(self._grown(slot, value), LARGEST_SYMBOL)

    def _grown(self, symbol: Slot, value: int) -> int:
        """A loop's counter overflows before anything is known of how far it will go."""
        if self._is_frugal:
            return value + value // 4 * symbol.is_counter
        return value * (4 if symbol.is_counter else 2)

    def _shapes(self, words: Array) -> list[Shape]:
        sizes = tuple(words[self._output_sizes].tolist())
        return [sizes[axes] for axes in self._output_axes]

    def _types(self, words: Array) -> dict[str, TensorType]:
        return {
            name: TensorType(shape, type.dtype, quantization=type.quantization)
            for (name, type), shape in zip(
                self.image.outputs.items(), self._shapes(words), strict=True
            )
        }

    def _allocate(
        self, words: Array, given: Mapping[str, Array], caches: Caches
    ) -> tuple[dict[str, Array], list[Array]]:
        """The outputs, and the memory that each of them lies in."""
        results, targets, shapes, new = {}, [], self._shapes(words), self._recycler.new_output
        for i, (name, type) in enumerate(self.image.outputs.items()):
            shape = (int(words[self.image.totals + 2 + i]),) if name in self._open else shapes[i]
            if name in given:
                results[name] = target = given[name]
            elif name in caches:
                results[name], target = caches.output(name, shape, type.dtype, new)
            else:
                results[name] = target = new(name, shape, type.dtype)
            targets.append(target)
        return results, targets


def _dense(array: Array) -> Array:
    return np.asarray(array, order="C")


def _trimmed(room: Array, type: TensorType) -> Array:
    """The output that lies at the start of `room`. A small one does not keep all of that alive."""
    used = room[: prod(type.shape)].reshape(type.shape)
    return used.copy() if 2 * used.size < room.size else used
