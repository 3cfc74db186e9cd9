"""One OpenCL device: its queue, its buffers and its compiled kernels."""

from __future__ import annotations

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pyopencl as cl

from fissile.arithmetic import round_up
from fissile.errors import DeviceError
from fissile.ir.types import INT32, Array
from fissile.targets.opencl.profile import DeviceProfile
from fissile.targets.opencl.regions import Transfer
from fissile.targets.opencl.writer import NAME, Family, GroupSizes, preamble

COPY_VARIABLE = "FISSILE_OPENCL_COPY"
HOST_MEGAHERTZ = 3000
KERNELS_KEPT = 1024
"""How many recent kernels stay compiled, since another split or height needs the same."""


@dataclass(eq=False)
class Resource:
    """An OpenCL kernel or buffer, with the program or array that must outlive it."""

    handle: Any
    source: object = None


@cache
def devices() -> Sequence[Device]:
    """The OpenCL devices that have a compiler, GPUs first."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return ()
    found = []
    for platform in platforms:
        try:
            found += [
                Device(d)
                for d in platform.get_devices()
                if d.available and d.compiler_available and d.endian_little and _has_longs(d)
            ]
        except cl.Error:  # one broken driver must not hide the others
            continue
    return sorted(found, key=lambda device: device.profile.is_processor)


def _has_longs(handle: Any) -> bool:
    return handle.profile == "FULL_PROFILE" or "cles_khr_int64" in handle.extensions


class Device:
    def __init__(self, handle: Any) -> None:
        self._handle, self._process = handle, os.getpid()
        units, is_processor = handle.max_compute_units, bool(handle.type & cl.device_type.CPU)
        lanes = min(max(handle.native_vector_width_float, 4), 16) if is_processor else 4
        self.profile = DeviceProfile(
            is_processor,
            lanes,
            registers=(30 if lanes == 16 else 15) if is_processor else 12,
            doubles="cl_khr_fp64" in handle.extensions,
            macs_per_cycle=units * (2 * lanes if is_processor else 64) * _relative_clock(handle),
            divides_exactly=bool(
                handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
            ),
            argument_bytes=handle.max_parameter_size,
            local_bytes=handle.local_mem_size,
            largest_buffer=handle.max_mem_alloc_size,
        )
        self.memory_bytes: int = handle.global_mem_size
        self.description = (
            f"{handle.name.strip()}, {units} compute unit{'s' * (units != 1)} "
            f"({handle.platform.name.strip()} {handle.driver_version.strip()})"
        )
        self.lock = threading.RLock()
        """Held while a kernel's arguments are set and the kernel is enqueued."""
        self.group_sizes: dict[Family, GroupSizes] = {}
        self._kernels: OrderedDict[str, Resource] = OrderedDict()
        self._constants: WeakValueDictionary[tuple[int, bool], Resource] = WeakValueDictionary()

    def check_process(self) -> None:
        """Refuses a forked process, where waiting for the driver's threads would never end."""
        if os.getpid() != self._process:
            raise DeviceError(
                "OpenCL cannot be used in a process that was forked after it had started\n"
                '  start workers with multiprocessing\'s "spawn" or "forkserver" method'
            )

    @cached_property
    def queue(self) -> Any:
        timed = cl.command_queue_properties.PROFILING_ENABLE
        return cl.CommandQueue(cl.Context([self._handle]), properties=timed)

    @cached_property
    def _prefetch_queue(self) -> Any:
        return cl.CommandQueue(self.queue.context)

    def shares_memory(self) -> bool:
        """Whether kernels can work in the host's own arrays while the host does."""
        self.check_process()
        with self.lock:
            return os.environ.get(COPY_VARIABLE, "0") in ("", "0") and self._is_coherent

    @cached_property
    def _is_coherent(self) -> bool:
        # OpenCL lets a driver copy host memory behind the scenes, so the only proof is a trial.
        if not (self.profile.is_processor or self._has_fine_grained_memory()):
            return False
        (kernel,) = self.build(
            [f"__kernel void {NAME}(__global int* cell) {{ cell[1] = cell[0]; }}"]
        )
        cells = np.zeros(3, INT32)[1:]
        buffer = self.wrap(cells)
        kernel.handle.set_arg(0, buffer)
        for mark in (1, 2):
            cells[0] = mark
            self.launch(kernel, 1, 1).wait()
            if cells[1] != mark:
                return False
        return True

    def _has_fine_grained_memory(self) -> bool:
        try:
            wanted = cl.device_svm_capabilities.FINE_GRAIN_BUFFER
            return bool(self._handle.host_unified_memory and self._handle.svm_capabilities & wanted)
        except (cl.Error, AttributeError):
            return False

    def wrap(self, array: Array) -> Any:
        access = cl.mem_flags.READ_WRITE if array.flags.writeable else cl.mem_flags.READ_ONLY
        return cl.Buffer(self.queue.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=array)

    def allocate(self, nbytes: int) -> Any:
        return cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, nbytes)

    def constant(self, array: Array, shared: bool) -> Resource:
        """The buffer of an array of packed weights. Plans that share the array share it."""
        held = self._constants.get((id(array), shared))
        if held is None:
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            buffer = (
                self.wrap(array) if shared else cl.Buffer(self.queue.context, flags, hostbuf=array)
            )
            held = self._constants[id(array), shared] = Resource(buffer, array)
        return held

    def build(self, texts: Sequence[str]) -> list[Resource]:
        """A kernel for each text. New ones share one program, as each has a fixed cost."""
        names = ["k" + hashlib.sha256(text.encode()).hexdigest()[:24] for text in texts]
        found = {name: held for name in names if (held := self._kernels.get(name))}
        new = {name: text for name, text in zip(names, texts, strict=True) if name not in found}
        if new:
            options = ["-w"]
            if self.profile.divides_exactly:
                options.append("-cl-fp32-correctly-rounded-divide-sqrt")
            named = (text.replace(NAME, name) for name, text in new.items())
            source = preamble(self.profile) + "\n".join(named)
            program = cl.Program(self.queue.context, source).build(options)
            for name in new:
                found[name] = self._kernels[name] = Resource(cl.Kernel(program, name), program)
        for name in found:
            self._kernels.move_to_end(name)
        while len(self._kernels) > KERNELS_KEPT:
            self._kernels.popitem(last=False)
        return [found[name] for name in names]

    def instance(self, kernel: Resource) -> Resource:
        """A kernel with the same code, and with arguments of its own."""
        return Resource(cl.Kernel(kernel.source, kernel.handle.function_name), kernel.source)

    def largest_group(self, kernel: Resource) -> int:
        most = kernel.handle.get_work_group_info(
            cl.kernel_work_group_info.WORK_GROUP_SIZE, self._handle
        )
        return int(min(most, self._handle.max_work_item_sizes[0]))

    def launch(self, kernel: Resource, items: int, group: int) -> Any:
        padded = round_up(items, group)
        return cl.enqueue_nd_range_kernel(self.queue, kernel.handle, (padded,), (group,))

    def move(self, buffer: Any, host: Array, transfer: Transfer, *, upload: bool) -> Any:
        """Copies a rectangle of bytes between a buffer and a host array."""
        return _copy(self.queue, buffer, host, transfer, upload, ())

    def prefetch(
        self, buffer: Any, host: Array, transfers: Sequence[Transfer], after: Sequence[Any]
    ) -> list[Any]:
        """Uploads in a second queue, after some events, or with none after all that is queued.

        What is enqueued next in the first queue waits for it. An event can only be awaited from
        another queue if its own has been flushed.
        """
        queue, after = self._prefetch_queue, after or [cl.enqueue_marker(self.queue)]
        self.queue.flush()
        events = [_copy(queue, buffer, host, transfer, True, after) for transfer in transfers]
        queue.flush()
        return [*events, cl.enqueue_barrier(self.queue, events[-1:])]

    def finish(self) -> None:
        self.queue.finish()
        self._prefetch_queue.finish()

    def wait(self, events: Sequence[Any]) -> None:
        """Waits for the events, and raises if any of them failed."""
        self.queue.flush()
        events[-1].wait()
        for event in events:
            if (status := event.command_execution_status) < 0:
                raise DeviceError(f"{self.description} failed during a run, with status {status}")


def _copy(
    queue: Any, buffer: Any, host: Array, transfer: Transfer, upload: bool, after: Sequence[Any]
) -> Any:
    (offset, length, count, pitch), (host_offset, _, _, host_pitch) = transfer
    copy = partial(cl.enqueue_copy, queue, is_blocking=False, wait_for=list(after))
    if count == 1:
        part = host[host_offset : host_offset + length]
        if upload:
            return copy(buffer, part, dst_offset=offset)
        return copy(part, buffer, src_offset=offset)
    return copy(
        *((buffer, host) if upload else (host, buffer)),
        buffer_origin=(offset % pitch, offset // pitch),
        host_origin=(host_offset % host_pitch, host_offset // host_pitch),
        region=(length, count),
        buffer_pitches=(pitch,),
        host_pitches=(host_pitch,),
    )


def _relative_clock(handle: Any) -> float:
    """The device's clock rate over the host's. Some drivers wrongly report a few megahertz."""
    return float(max(handle.max_clock_frequency, 500) / HOST_MEGAHERTZ)
