"""Compiles the kernels of a segment's calls, and binds each to its arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fissile.targets.opencl.driver import Device, Resource
from fissile.targets.opencl.writer import Family, GroupSizes, KernelWriter, spec_of
from fissile.targets.work import Call


class Launch:
    """One call's own kernel object, which keeps its arguments from run to run."""

    def __init__(self, device: Device, kernel: Resource, code: KernelWriter, group: int) -> None:
        self._device, self._kernel = device, device.instance(kernel)
        self._items, self._group = code.items, min(group, device.largest_group(kernel))
        self.places = code.places
        """The place that each buffer argument is for."""
        for position, number in enumerate(code.numbers, len(code.places)):
            self._kernel.handle.set_arg(position, np.int64(number))

    def bind(self, position: int, buffer: Resource) -> None:
        self._kernel.handle.set_arg(position, buffer.handle)

    def enqueue(self) -> Any:
        """The caller holds the device's lock from the first `bind` until here."""
        return self._device.launch(self._kernel, self._items, self._group)


def prepare(
    device: Device, calls: Sequence[Call], sizes: Mapping[Family, GroupSizes]
) -> list[Launch]:
    """A launch for each call. Work items cooperate where `sizes` and the device's limits allow."""
    written = [_write(device, call, sizes[spec_of(call).family].cooperative) for call in calls]
    kernels, launches = device.build([code.text() for code in written]), []
    for call, code, kernel in zip(calls, written, kernels, strict=True):
        own = sizes[spec_of(call).family]
        if code.group > device.largest_group(kernel):  # only the compiled kernel tells its limit
            launches += prepare(device, [call], {spec_of(call).family: GroupSizes(own.independent)})
        else:
            launches.append(Launch(device, kernel, code, code.group or own.independent))
    return launches


def _write(device: Device, call: Call, group: int) -> KernelWriter:
    spec = spec_of(call)
    if group and spec.cooperate is not None:
        spec.cooperate(code := KernelWriter(call, device.profile, group))
        if code.local_bytes <= device.profile.local_bytes:
            return code
    spec.write(code := KernelWriter(call, device.profile))
    return code
