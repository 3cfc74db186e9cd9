"""What passes between a program's segments: which waits for which, and the regions that move."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fissile.ir.graph import Node, Value
from fissile.plan.program import Group, Handoff, Operand, Space, Stage
from fissile.plan.timeline.flow import Buffer, Flow
from fissile.plan.timeline.placement import HOST, feeders
from fissile.targets.cpu.target import CPU
from fissile.targets.work import Call, Place, Work


class _Touch(NamedTuple):
    memory: int
    start: int
    stop: int
    writes: bool


def hand_off(
    flow: Flow,
    segments: Sequence[tuple[str, Sequence[Group]]],
    offsets: Mapping[Buffer, int],
    callers: Mapping[Value, int],
) -> tuple[Handoff, ...]:
    if all(target == CPU for target, _ in segments):
        return (Handoff(HOST, (), None),) * len(segments)
    writer = _Writer(flow, segments, offsets, callers)
    found: list[Handoff] = []
    touches: list[set[_Touch]] = []
    for number, (target, groups) in enumerate(segments):
        lane = writer.lanes[_kernels(groups)[0].node]
        work = None if target == CPU else writer.work(number, _kernels(groups))
        touches.append(set(_touches(groups, work.uploads if work else ())))
        latest: dict[str, int] = {}
        for other in reversed(range(number)):
            # The hulls of a wave's pieces may interleave, but their bytes never meet.
            rival = found[other].lane
            if (
                rival != lane
                and rival not in latest
                and segments[other][1][0].wave < groups[0].wave
            ):
                latest |= {rival: other} if _conflict(touches[other], touches[number]) else {}
        found.append(Handoff(lane, tuple(latest.values()), work))
    return tuple(found)


def _kernels(groups: Iterable[Group]) -> list[Stage]:
    return [stage for group in groups for stage in group.stages if stage.pace.offer]


def _place(operand: Operand) -> Place:
    layout = operand.layout
    assert layout is not None
    shape, strides = (tuple(n or 0 for n in ns) for ns in (layout.shape, layout.strides))
    memory = operand.index + (operand.space is Space.CALLER)
    return Place(
        memory, operand.offset, layout.dtype, shape, strides, operand.space is Space.WEIGHTS
    )


def _touches(groups: Sequence[Group], uploads: Sequence[Place]) -> Iterator[_Touch]:
    yield from (_Touch(place.memory, *place.bounds, False) for place in uploads)
    for group in groups:
        if size := group.workers * group.worker_bytes:
            yield _Touch(0, group.worker_offset, group.worker_offset + size, True)
    for stage in _kernels(groups):
        for operand in (*stage.inputs, stage.output):
            if operand is not None and operand.space in (Space.ARENA, Space.CALLER):
                place = _place(operand)
                yield _Touch(place.memory, *place.bounds, operand is stage.output)


def _conflict(first: Iterable[_Touch], second: Iterable[_Touch]) -> bool:
    return any(
        a.memory == b.memory and a.start < b.stop and b.start < a.stop and (a.writes or b.writes)
        for a in first
        for b in second
    )


class _Writer:
    def __init__(
        self,
        flow: Flow,
        segments: Sequence[tuple[str, Sequence[Group]]],
        offsets: Mapping[Buffer, int],
        callers: Mapping[Value, int],
    ) -> None:
        self._flow, self._offsets, self._callers = flow, offsets, callers
        self.lanes = {u.node: u.placement.lane for u in flow.units if u.placement}
        self._units = {unit.node.output: (i, unit.node) for i, unit in enumerate(flow.units)}
        self._sources = feeders([unit.node for unit in flow.units])
        self._numbers = {s.node: i for i, (_, run) in enumerate(segments) for s in _kernels(run)}
        self._uploads: dict[Node, list[Value]] = {node: [] for node in self.lanes}
        self._downloads: dict[Node, list[Value]] = {node: [] for node in self.lanes}
        self._read_later: set[Node] = set()
        self._find_crossings()

    def _find_crossings(self) -> None:
        flow, uploaded = self._flow, set()
        for node, lane in self.lanes.items():
            for value in (x for x in node.inputs if x.constant is None and x.type.size):
                sources = self._sources.get(value, [])
                self._read_later |= {s for s in sources if self._numbers[s] != self._numbers[node]}
                writers: Sequence[Node | None] = sources
                for source in writers or [None]:  # None stands for the caller
                    if source is not None and self.lanes[source] == lane:
                        continue
                    whole = flow.buffers[value].root if source is None else source.output
                    region = value if len(sources) <= 1 and self._has_runs(value) else whole
                    if source is not None:
                        self._downloads[source].append(region)
                    if (lane, region) not in uploaded:
                        uploaded.add((lane, region))
                        self._uploads[node].append(region)
            if not flow.buffers[node.output].in_arena:
                self._read_later.add(node)
                self._downloads[node].append(node.output)

    def _has_runs(self, value: Value) -> bool:
        """Whether it moves in runs of bytes, and not element by element."""
        return 1 in self._locate(value).strides

    def _locate(self, value: Value) -> Place:
        buffer, (offset, strides) = self._flow.buffers[value], self._flow.storage.locate(value)
        memory = 0 if buffer.in_arena else 1 + self._callers[buffer.root]
        start = self._offsets.get(buffer, 0) + offset * value.dtype.itemsize
        strides = tuple(s if n != 1 else 0 for s, n in zip(strides, value.shape, strict=True))
        return Place(memory, start, value.dtype, value.shape, strides)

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
        found = dict(self._units[node.output] for node in kernels)
        pending = list(kernels)
        while pending:
            for value in pending.pop().inputs:
                if any(self._numbers[s] == number for s in self._sources.get(value, ())):
                    position, node = self._units[value]
                    pending += [] if position in found else [node]
                    found[position] = node
        return [found[position] for position in sorted(found)]


def _call(stage: Stage) -> Call:
    assert stage.pace.offer is not None
    assert stage.output is not None
    inputs = tuple(None if x is None else _place(x) for x in stage.inputs)
    weights = tuple(operand.index for operand in stage.weights)
    return Call(stage.node, stage.pace.offer, inputs, _place(stage.output), weights)
