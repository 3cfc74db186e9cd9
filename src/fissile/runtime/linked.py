"""A program that this process has just planned, as an `Executable`.

With the program at hand, it can do what an image alone cannot: run segments on other devices, and
tell a profiler the time of each stage.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from fissile.image import Growth, Image, Slot
from fissile.ir.size import depends_on_data, example, is_symbolic, symbols_of
from fissile.ir.substitute import Binding
from fissile.ir.types import INT64, UINT8, Array
from fissile.ops.cache import Append
from fissile.plan.emit.instructions import Opcode, Overflow
from fissile.plan.emit.table import HostWork, Table, encode
from fissile.plan.program import Operand, Program, Space
from fissile.runtime.blobs import Blobs
from fissile.runtime.devices import DeviceSegment, link_devices
from fissile.runtime.engine import Engine, Workspace
from fissile.runtime.executable import Executable
from fissile.runtime.loader import LinkedFunction
from fissile.runtime.profiler import Profiler, Reading
from fissile.system import address, release_pages
from fissile.targets.cpu import CPU


class LinkedProgram(Executable):
    """Its packed weights go into `blobs`, if there are such."""

    def __init__(
        self, program: Program, engine: Engine, is_frugal: bool = False, blobs: Blobs | None = None
    ) -> None:
        self.program, weights = program, engine.weights.fetch(program.weights, blobs)
        # Writing a kernel's code may record a guard, which the table then has to check too.
        guards, checked = program.scope.guards if program.scope else {}, -1
        while checked < len(guards):
            self.table, checked = encode(program), len(guards)
            self._functions = [engine.loader.load_kernel(*key) for key in self.table.kernels]
        capacities = program.scope.capacities if program.scope else {}
        image = _image(program, self.table, self._functions)
        super().__init__(image, weights, engine, capacities, is_frugal)
        self._devices = link_devices(program, weights, engine)
        # A segment that need not wait for the one before it can run beside that one.
        self._overlaps = any(
            now.queue != before.queue and number not in now.after
            for number, (before, now) in enumerate(pairwise(program.dependencies))
        )
        for at, work in self.table.meanings.items():
            if isinstance(work, HostWork):
                own = [weights[i] for i in work.memories.weights]
                segment = DeviceSegment(work.target, work.groups, work.work, own, engine)
                call = partial(_run_in_body, self.table, work, segment, weights)
                self.native.host_calls[at] = call

    @property
    def is_native(self) -> bool:
        return not any(self._devices) and not self.native.host_calls

    def latest_binding(self) -> Binding:
        """The symbols' values in the last run, or else their examples."""
        return Binding(dict(zip(self.table.symbols, self.latest_values(), strict=True)))

    def _run_segments(
        self,
        workspace: Workspace,
        words: Array,
        tensors: Sequence[Array],
        is_long: bool,
        profiler: Profiler | None,
    ) -> None:
        if profiler is not None:
            profiler.begin(self.program)

        def run_segment(number: int) -> None:
            if (device := self._devices[number]) is not None:
                bind = partial(_binding, self.table, words)
                device.run(workspace, (workspace.arena, *tensors), bind, profiler)
                if self.image.spill_bytes:
                    release_pages(address(tensors[-1]), self.image.spill_bytes)
            elif profiler is None:
                self.native.run(number, workspace, words, tensors, is_long)
            else:
                counters = np.zeros(len(words), INT64)
                read = partial(self._readings, counters)
                with profiler.segment(read, CPU):
                    call = (number, workspace, words, tensors, is_long, counters)
                    self.native.run_counting(*call, poll=lambda: profiler.advance(read()))

        if self._overlaps:
            workspace.queues.run(self.program.dependencies, run_segment)
        else:
            for number in range(len(self._devices)):
                run_segment(number)

    def _readings(self, counters: Array) -> Iterator[Reading]:
        for at, stage in self.table.stages.items():
            if stage.offer is not None and counters[at + 1]:
                yield Reading(stage, int(counters[at]), int(counters[at + 1]))


def _binding(table: Table, words: Array) -> Binding:
    return Binding({symbol: int(words[at]) for symbol, at in table.symbols.items()})


def _run_in_body(
    table: Table,
    work: HostWork,
    segment: DeviceSegment,
    weights: Sequence[Array],
    workspace: Workspace,
    words: Array,
    tensors: Sequence[Array],
) -> None:
    """Runs a segment of a loop or a branch that has no CPU kernels."""
    binding = _binding(table, words)
    spaces = {Space.ARENA: [workspace.arena], Space.CALLER: tensors, Space.WEIGHTS: weights}
    operands = (Operand(Space.ARENA, 0, work.memories.arena), *work.memories.callers)
    memories = [
        spaces[x.space][x.index].reshape(-1).view(UINT8)[binding(x.offset) :] for x in operands
    ]
    segment.run(workspace, memories, lambda: binding, None)


def _growths(program: Program, table: Table) -> Iterator[Growth]:
    names = [*program.inputs, *program.outputs]
    for group in program.groups:
        for stage in group.stages if group.target == CPU else ():
            if isinstance(op := stage.node.op, Append) and op.rooms and stage.output:
                assert stage.inputs[0] is not None
                rooms = [table.symbols[x] for room in op.rooms for x in symbols_of(room)]
                yield Growth(stage.inputs[0].index, names[stage.output.index], op.axis, *rooms)


def _image(program: Program, table: Table, functions: Sequence[LinkedFunction]) -> Image:
    at_examples, outputs, meanings = Binding({}), program.outputs, table.meanings
    slots = (
        Slot(
            x.name,
            position,
            x.typical if x.is_data else x.example,
            x.is_data,
            x.is_pinned,
            x.is_counter,
            table.symbols[x.capacity] if x.capacity else None,
            x.size.scope.capacity_for(x),
        )
        for x, position in table.symbols.items()
    )
    return Image(
        inputs=at_examples(dict(program.inputs)),
        outputs=at_examples(dict(outputs)),
        varying=frozenset(name for name, x in outputs.items() if is_symbolic(*x.shape)),
        open_ended=frozenset(name for name, x in outputs.items() if depends_on_data(*x.shape)),
        words=np.array(table.words, INT64).tobytes(),
        kernels=tuple(function.code for function in functions),
        starts=tuple(table.starts),
        arena_bytes=example(program.arena_bytes),
        spill_bytes=program.spill_bytes,
        cycles=float(program.cycles),
        faults={
            at: f"node {stage.node.name!r}: {stage.offer.fault}"
            for at, stage in table.stages.items()
            if stage.offer and stage.offer.fault
        },
        yields=frozenset(at for at, meaning in meanings.items() if meaning is Opcode.YIELD),
        overflows=frozenset(at for at, x in meanings.items() if isinstance(x, Overflow)),
        is_symbolic=program.scope is not None,
        slots=tuple(slots),
        growths=tuple(_growths(program, table)),
        entry=table.entry,
        input_sizes=table.input_sizes,
        totals=table.totals,
    )
