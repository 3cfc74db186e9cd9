"""Runs a segment: its kernels are queued together, and waited for once.

Where memory is unified they work in the host's own arrays. Otherwise the device keeps a twin of the
arena and of the caller's tensors, and only the regions that cross between devices are copied.
A staged tensor has no buffer either way: its parts go straight to and from the arena.

OpenCL leaves it undefined what happens when one queue writes a buffer that another is using. So an
upload that overlaps the previous tile's kernels fills its own buffer, which a kernel empties.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from math import prod
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from fissile.ir.types import UINT8, Array
from fissile.targets.opencl.driver import Device, Resource
from fissile.targets.opencl.launch import Launch, prepare
from fissile.targets.opencl.regions import Transfer, transfers
from fissile.targets.opencl.tuning import group_sizes
from fissile.targets.opencl.writer import spec_of
from fissile.targets.work import PREFETCHED, Call, Place, Run, Runner, Store, Work


def link(
    device: Device, works: Sequence[Work], weights: Sequence[Array], store: Store
) -> list[Runner]:
    device.check_process()
    shared = device.shares_memory()
    steps = [list(_steps(work, shared)) for work in works]
    calls = [step for step in chain(*steps) if isinstance(step, Call)]
    with device.lock:
        families = dict.fromkeys(spec_of(call).family for call in calls)
        groups = {family: group_sizes(device, family, store) for family in families}
        launches = iter(prepare(device, calls, groups))
        return [
            _SegmentRunner(
                device, work, [next(launches) if isinstance(x, Call) else x for x in own], weights
            )
            for work, own in zip(works, steps, strict=True)
        ]


class _Move(NamedTuple):
    """Copies a tensor between the device's buffer for one memory and the host's array of one."""

    buffer: int
    host: int
    parts: Sequence[Transfer]
    upload: bool

    @staticmethod
    def between(device: Place, host: Place, *, upload: bool) -> _Move:
        return _Move(device.memory, host.memory, transfers(device, host), upload)


class _Prefetch(NamedTuple):
    """Uploads a part of a staged memory into the prefetch buffer, beside the steps before it."""

    host: int
    parts: Sequence[Transfer]
    after: int | None
    """The call that must finish first: it empties the buffer, or brings these bytes to the host.
    With None, another segment may still be using the buffer."""


def _steps(work: Work, shared: bool) -> Iterator[Call | _Move | _Prefetch]:
    """A kernel or a transfer for each call. A prefetch precedes the kernel that copies it on."""
    emptied, downloads = list[int](), dict[int, Place]()
    for position, call in enumerate(work.calls):
        if not any(place.memory in work.staged for place in call.variables):
            yield call
            continue
        source, result = call.variables
        if result.memory:
            downloads[position] = result
            yield _Move.between(source, result, upload=False)
        elif shared or not work.prefetch_bytes:
            yield _Move.between(result, source, upload=True)
        else:
            writers = [at for at, place in downloads.items() if _may_overlap(place, source)]
            after, ahead = max(emptied + writers, default=None), _prefetched(result)
            yield _Prefetch(source.memory, transfers(ahead, source), after)
            yield replace(call, inputs=(ahead,))
            emptied = [position]


def _may_overlap(first: Place, second: Place) -> bool:
    (start, stop), (other_start, other_stop) = first.bounds, second.bounds
    return first.memory == second.memory and start < other_stop and other_start < stop


def _prefetched(place: Place) -> Place:
    """A tensor's place in the prefetch buffer, where it has the same order and no gaps."""
    axes = list(zip(place.shape, place.strides, strict=True))
    strides = (stride and prod(n for n, other in axes if other < stride) for _, stride in axes)
    return place._replace(memory=PREFETCHED, offset=0, strides=tuple(strides))


_Step: TypeAlias = Launch | _Move | _Prefetch


class _SegmentRunner:
    """Apart from its prefetches, `steps` has one for each of the work's calls."""

    def __init__(
        self, device: Device, work: Work, steps: Sequence[_Step], weights: Sequence[Array]
    ) -> None:
        self._device, self._work, self._shared = device, work, device.shares_memory()
        uploads, downloads = (
            [_Move.between(x, x, upload=upload) for x in places if self._has_twin(x.memory)]
            for places, upload in ((work.uploads, True), (work.downloads, False))
        )
        self._steps = [*uploads, *steps, *downloads]
        self._calls = [i for i, x in enumerate(steps, len(uploads)) if not isinstance(x, _Prefetch)]
        """The step of each call."""
        self._memories = {place.memory for call in work.calls for place in call.variables}
        self._weights: list[Resource] = []
        self._arguments = defaultdict[int, list[tuple[Launch, int]]](list)
        """The kernel arguments that take each memory's buffer."""
        self._bound = WeakValueDictionary[int, Resource]()
        """The buffer that they were last given."""
        for launch in (step for step in steps if isinstance(step, Launch)):
            for position, place in enumerate(launch.places):
                if place.constant:
                    self._weights.append(device.constant(weights[place.memory], self._shared))
                    launch.bind(position, self._weights[-1])
                else:
                    self._arguments[place.memory].append((launch, position))

    def _has_twin(self, memory: int) -> bool:
        return not self._shared and memory not in self._work.staged

    def __call__(self, run: Run) -> None:
        device = self._device
        device.check_process()
        hosts = {i: run.memories[i].reshape(-1).view(UINT8) for i in self._memories}
        try:
            with device.lock:  # two queues may name one device, and must find the same buffers
                buffers = self._buffers(run, hosts)
                self._bind(buffers)
                events = self._enqueue(hosts, buffers)
            if run.finished is not None:
                for position, own in enumerate(events[step] for step in self._calls):
                    device.wait(own)
                    run.finished(position, (own[-1].profile.end - own[0].profile.start) * 1e-9)
            device.wait(list(chain(*events)))
        except BaseException:
            with suppress(Exception):  # what is queued must not outlive the caller's arrays
                device.finish()
            raise

    def _buffers(self, run: Run, hosts: Mapping[int, Array]) -> dict[int, Resource]:
        """A buffer is kept from run to run while its size stays the same."""
        device, buffers = self._device, {}
        kept = run.kept.setdefault((device, self._shared), {})
        for memory in self._work.staged:  # the plan for another size may have left a twin
            kept.pop(memory, None)
        sizes = {
            memory: len(hosts[memory][: None if memory else self._work.arena_bytes])
            for memory in hosts.keys() - self._work.staged
        }
        if not self._shared:
            sizes[PREFETCHED] = self._work.prefetch_bytes
        for memory in [x for x in kept if x in sizes and kept[x].handle.size != sizes[x]]:
            del kept[memory]  # so that the old and the new are never both alive
        for memory, size in sizes.items():
            if self._shared and memory:  # the caller's arrays change with each run
                buffers[memory] = Resource(device.wrap(hosts[memory]))
            elif size:
                if memory not in kept:
                    kept[memory] = Resource(
                        device.wrap(hosts[0][:size]) if self._shared else device.allocate(size)
                    )
                buffers[memory] = kept[memory]
        return buffers

    def _bind(self, buffers: Mapping[int, Resource]) -> None:
        for memory, buffer in buffers.items():
            if self._bound.get(memory) is not buffer:
                for launch, position in self._arguments[memory]:
                    launch.bind(position, buffer)
                self._bound[memory] = buffer

    def _enqueue(
        self, hosts: Mapping[int, Array], buffers: Mapping[int, Resource]
    ) -> list[list[Any]]:
        """Gives the events of each step."""
        device, events = self._device, list[list[Any]]()
        for step in self._steps:
            if isinstance(step, Launch):
                events.append([step.enqueue()])
            elif isinstance(step, _Move):
                buffer, host = buffers[step.buffer].handle, hosts[step.host]
                events.append(
                    [device.move(buffer, host, x, upload=step.upload) for x in step.parts]
                )
            else:
                buffer, host = buffers[PREFETCHED].handle, hosts[step.host]
                after = [] if step.after is None else events[self._calls[step.after]][-1:]
                events.append(device.prefetch(buffer, host, step.parts, after))
        return events
