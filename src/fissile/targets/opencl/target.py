"""The OpenCL target. "opencl" names the first GPU, or else the first device; "opencl:N" any."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fissile.errors import DeviceError, missing_extra
from fissile.ir.graph import Node
from fissile.ir.op import Op
from fissile.ir.types import Array
from fissile.ops.elementwise import Fused, core_of
from fissile.targets.offer import Offer
from fissile.targets.opencl import kernels
from fissile.targets.opencl.context import OPENCL, NodeContext
from fissile.targets.opencl.lowering import can_lower, has_type
from fissile.targets.opencl.writer import MOST_FACTORS
from fissile.targets.registry import DeviceMemory, Setting, Target, target
from fissile.targets.work import Runner, Store, Work

if TYPE_CHECKING:
    from fissile.targets.opencl.driver import Device

WAIT_CYCLES, CYCLES_PER_BYTE = 1.5e5, 0.4
_SIZE_ARGUMENTS = 16
"""No kernel takes more extents and paddings than this."""


def _devices() -> Sequence[Device]:
    try:
        from fissile.targets.opencl.driver import devices
    except ImportError as error:
        raise DeviceError(str(missing_extra("opencl", f"it needs pyopencl ({error})"))) from None
    return devices()


@target
class OpenCL(Target):
    name = OPENCL
    fuses = automatic = True

    def __init__(self, device: Device, is_general: bool) -> None:
        self.device, self.description, self._is_general = device, device.description, is_general
        for module in pkgutil.iter_modules(kernels.__path__):
            importlib.import_module(f"{kernels.__name__}.{module.name}")

    @classmethod
    def open(cls, argument: str, setting: Setting) -> OpenCL:
        found = _devices()
        if not found:
            raise DeviceError("no OpenCL driver offers a device; Debian has pocl-opencl-icd")
        numbers = {str(i): device for i, device in enumerate(found)}
        if (device := numbers.get(argument or "0")) is None:
            raise DeviceError(f"OpenCL's devices are numbered from 0, and it has {len(found)}")
        return cls(device, setting.has_open_sizes)

    @classmethod
    def present(cls) -> dict[str, str]:
        try:
            found = _devices()
        except DeviceError:
            return {}
        return {f"{OPENCL}:{i}" if i else OPENCL: d.description for i, d in enumerate(found)}

    def context(self, node: Node) -> NodeContext[Op]:
        return NodeContext(node, core_of(node.op), self.device.profile, self._is_general)

    def offers(self, node: Node) -> list[Offer]:
        profile = self.device.profile
        if not all(has_type(x.dtype, profile) and x.type.size for x in (*node.inputs, node.output)):
            return []
        if isinstance(node.op, Fused) and not can_lower(node.op.epilogue.body, profile):
            return []
        return [offer for offer in super().offers(node) if self._is_within_limits(node, offer)]

    def _is_within_limits(self, node: Node, offer: Offer) -> bool:
        profile = self.device.profile
        constants = (x.type.nbytes for x in node.inputs if x.constant is not None)
        sizes = (*constants, *(weights.nbytes for weights in offer.weights))
        # An operand has a buffer and an offset, and may have a stride for each axis.
        words = sum(2 + x.rank for x in (*node.inputs, node.output)) + 2 * len(offer.weights)
        words += 3 * node.output.rank  # for each count of work items, with its reciprocal
        words += _SIZE_ARGUMENTS + MOST_FACTORS * self._is_general
        return (
            max(sizes, default=0) <= profile.largest_buffer and 8 * words <= profile.argument_bytes
        )

    def memory(self) -> DeviceMemory:
        device = self.device
        own_bytes = None if device.shares_memory() else device.memory_bytes
        return DeviceMemory(device.profile.largest_buffer, own_bytes)

    def transfer_cycles(self, nbytes: int) -> float:
        return WAIT_CYCLES + (0 if self.device.shares_memory() else CYCLES_PER_BYTE * nbytes)

    def link(self, works: Sequence[Work], weights: Sequence[Array], store: Store) -> list[Runner]:
        from fissile.targets.opencl.segment import link

        return link(self.device, works, weights, store)
