"""The dependencies between segments: which waits for which, and the regions that move."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from fissile.ir.graph import Node, Value
from fissile.ir.size import always_equal
from fissile.ops.elementwise import Map
from fissile.plan.emit.operands import BufferAssignment
from fissile.plan.program import Dependency, Group, Operand, Space, Stage
from fissile.plan.timeline.placement import HOST, writing_kernels
from fissile.plan.timeline.schedule import Schedule
from fissile.targets.cpu.target import CPU
from fissile.targets.work import Call, Place, Work

_Segments: TypeAlias = Sequence[tuple[str, Sequence[Group]]]
"""Each segment's target and groups, as `Program.segments` gives them."""


class _MemoryAccess(NamedTuple):
    """A span of bytes that a segment reads or writes, in one `Place.memory`."""

    memory: int
    start: int
    stop: int
    writes: bool


_EVERYTHING = _MemoryAccess(0, 0, 1, True)


@dataclass(frozen=True)
class _Footprint:
    """A segment's queue, wave and memory accesses, which decide what it must wait for."""

    queue: str
    wave: int
    accesses: set[_MemoryAccess]


def find_dependencies(
    schedule: Schedule, segments: _Segments, assignment: BufferAssignment
) -> tuple[Dependency, ...]:
    """The dependency of each segment."""
    if all(target == CPU for target, _ in segments):
        return (Dependency(HOST, (), None),) * len(segments)
    writer = _WorkWriter(schedule, segments, assignment)
    dependencies: list[Dependency] = []
    earlier: list[_Footprint] = []
    for number, (target, groups) in enumerate(segments):
        stages = _kernels(groups)
        work = None if target == CPU else writer.work(number, stages)
        # Symbolic spans are not compared: such a segment conflicts with every other.
        accesses = (
            {_EVERYTHING}
            if schedule.graph.scope
            else set(_accesses(groups, work.uploads if work else ()))
        )
        footprint = _Footprint(writer.queues[stages[0].node], groups[0].wave, accesses)
        dependencies.append(Dependency(footprint.queue, _awaited(footprint, earlier), work))
        earlier.append(footprint)
    return tuple(dependencies if schedule.graph.scope else _with_device_memories(dependencies))


def _with_device_memories(dependencies: Sequence[Dependency]) -> Iterator[Dependency]:
    """Tells each segment's work which memories its device needs over the whole program."""
    copied, computed = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
    sources, arena_bytes = defaultdict[str, list[Place]](list), 0
    for dependency in dependencies:
        work = dependency.work
        for call in work.calls if work else ():
            uses = copied if _is_transfer(call) else computed
            uses[_kind(dependency)].update(x.memory for x in call.variables if x.memory)
            sources[_kind(dependency)] += call.variables[:-1]
        places = (*work.uploads, *(x for c in work.calls for x in c.variables)) if work else ()
        arena_bytes = max([arena_bytes, *(x.bounds[1] for x in places if not x.memory)])
    for dependency in dependencies:
        staged = frozenset(copied[_kind(dependency)] - computed[_kind(dependency)])
        uploads = [x.nbytes for x in sources[_kind(dependency)] if x.memory in staged]
        prefetch_bytes = max(uploads) if len(uploads) > 1 else 0
        work = dependency.work and replace(
            dependency.work, staged=staged, arena_bytes=arena_bytes, prefetch_bytes=prefetch_bytes
        )
        yield replace(dependency, work=work)


def _kind(dependency: Dependency) -> str:
    """The queue's name without a device's number. Two queues of one kind may share buffers."""
    return dependency.queue.partition(":")[0]


def _is_transfer(call: Call) -> bool:
    """Whether a call only copies runs of bytes between the arena and a tensor of the caller's."""
    op, places = call.node.op, call.variables
    if not (isinstance(op, Map) and op.is_copy and len(call.inputs) == 1 and len(places) == 2):
        return False
    source, result = places
    axes = zip(source.strides, result.strides, result.shape, strict=True)
    strides = [(first, second) for first, second, size in axes if size > 1]
    is_forward = all(min(pair) > 0 for pair in strides)
    return (source.memory == 0) != (result.memory == 0) and is_forward and (1, 1) in strides


def _awaited(segment: _Footprint, earlier: Sequence[_Footprint]) -> tuple[int, ...]:
    """In each other queue, the latest segment that conflicts with this one."""
    latest: dict[str, int] = {}
    for number, other in reversed(list(enumerate(earlier))):
        if other.queue == segment.queue or other.queue in latest:
            continue
        # The hulls of a wave's pieces may interleave, but their bytes never meet.
        if other.wave < segment.wave and _conflict(other.accesses, segment.accesses):
            latest[other.queue] = number
    return tuple(latest.values())


def _kernels(groups: Iterable[Group]) -> list[Stage]:
    return [stage for group in groups for stage in group.stages if stage.offer]


def _place(operand: Operand) -> Place:
    layout = operand.layout
    assert layout is not None
    shape, strides = (
        tuple(0 if n is None else n for n in ns) for ns in (layout.shape, layout.strides)
    )
    memory = operand.index + (operand.space is Space.CALLER)
    return Place(
        memory, operand.offset, layout.dtype, shape, strides, operand.space is Space.WEIGHTS
    )


def _accesses(groups: Sequence[Group], uploads: Sequence[Place]) -> Iterator[_MemoryAccess]:
    yield from (_MemoryAccess(place.memory, *place.bounds, False) for place in uploads)
    for group in groups:
        if size := group.workers * group.worker_bytes:
            yield _MemoryAccess(0, group.worker_offset, group.worker_offset + size, True)
    for stage in _kernels(groups):
        for operand in (*stage.inputs, stage.output):
            if operand is not None and operand.space in (Space.ARENA, Space.CALLER):
                place = _place(operand)
                yield _MemoryAccess(place.memory, *place.bounds, operand is stage.output)


def _conflict(first: Iterable[_MemoryAccess], second: Iterable[_MemoryAccess]) -> bool:
    return any(
        a.memory == b.memory and a.start < b.stop and b.start < a.stop and (a.writes or b.writes)
        for a in first
        for b in second
    )


class _WorkWriter:
    """Describes segments for targets other than the CPU, with what they fetch and hand back."""

    def __init__(
        self, schedule: Schedule, segments: _Segments, assignment: BufferAssignment
    ) -> None:
        self._schedule, self._assignment = schedule, assignment
        self.queues = {u.node: u.placement.queue for u in schedule.nodes if u.placement}
        self._nodes = {
            scheduled.node.output: (i, scheduled.node) for i, scheduled in enumerate(schedule.nodes)
        }
        self._sources = writing_kernels([scheduled.node for scheduled in schedule.nodes])
        self._segment_of = {s.node: i for i, (_, run) in enumerate(segments) for s in _kernels(run)}
        self._uploads: dict[Node, list[Value]] = {node: [] for node in self.queues}
        self._downloads: dict[Node, list[Value]] = {node: [] for node in self.queues}
        self._uploaded: set[tuple[str, Value]] = set()
        """The regions that each queue has already received."""
        self._read_later: set[Node] = set()
        """The kernels whose results outlive their segment."""
        for node in self.queues:
            for value in node.inputs:
                if (
                    value.constant is None
                    and schedule.buffers[value].root.constant is None
                    and value.type.size
                ):
                    self._add_transfers(value, node)
            if not schedule.buffers[node.output].in_arena:
                self._read_later.add(node)
                self._downloads[node].append(node.output)

    def _add_transfers(self, value: Value, reader: Node) -> None:
        """Notes the transfers that an input needs: from the caller, or from other queues."""
        sources = self._sources.get(value, [])
        if not sources:
            self._upload(
                value if self._has_runs(value) else self._schedule.buffers[value].root, reader
            )
        for source in sources:
            if self._segment_of[source] != self._segment_of[reader]:
                self._read_later.add(source)
            if self.queues[source] != self.queues[reader]:
                region = value if len(sources) == 1 and self._has_runs(value) else source.output
                self._downloads[source].append(region)
                self._upload(region, reader)

    def _upload(self, region: Value, reader: Node) -> None:
        if (self.queues[reader], region) not in self._uploaded:
            self._uploaded.add((self.queues[reader], region))
            self._uploads[reader].append(region)

    def _has_runs(self, value: Value) -> bool:
        """Whether a tensor can be copied in runs of bytes, and not only element by element."""
        return any(always_equal(stride, 1) for stride in self._locate(value).strides)

    def _locate(self, value: Value) -> Place:
        buffer, (offset, strides) = (
            self._schedule.buffers[value],
            self._schedule.storage.locate(value),
        )
        base = self._assignment.base(buffer)
        memory, start = (
            base.index + (base.space is Space.CALLER),
            base.offset + offset * value.dtype.itemsize,
        )
        strides = tuple(s if n != 1 else 0 for s, n in zip(strides, value.shape, strict=True))
        return Place(memory, start, value.dtype, value.shape, strides, base.space is Space.WEIGHTS)

    def work(self, number: int, stages: Sequence[Stage]) -> Work:
        kernels = [stage.node for stage in stages]
        nodes = self._subgraph(number, kernels)
        made = {node.output for node in nodes}
        taken = (x for node in nodes for x in node.inputs if x.constant is None and x not in made)
        uploads, downloads = (
            tuple(dict.fromkeys(self._locate(x) for node in kernels for x in regions[node]))
            for regions in (self._uploads, self._downloads)
        )
        return Work(
            tuple(map(_call, stages)),
            uploads,
            downloads,
            tuple(nodes),
            {x: self._locate(x) for x in taken},
            {n.output: self._locate(n.output) for n in kernels if n in self._read_later},
        )

    def _subgraph(self, number: int, kernels: Sequence[Node]) -> list[Node]:
        """A segment's kernels and the aliases between them, in order."""
        found = dict(self._nodes[node.output] for node in kernels)
        pending = list(kernels)
        while pending:
            for value in pending.pop().inputs:
                if any(self._segment_of[s] == number for s in self._sources.get(value, ())):
                    position, node = self._nodes[value]
                    if position not in found:
                        found[position] = node
                        pending.append(node)
        return [found[position] for position in sorted(found)]


def _call(stage: Stage) -> Call:
    assert stage.offer is not None
    assert stage.output is not None
    inputs = tuple(None if x is None else _place(x) for x in stage.inputs)
    weights = tuple(operand.index for operand in stage.weights)
    return Call(stage.node, stage.offer, inputs, _place(stage.output), weights)
