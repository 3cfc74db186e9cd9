"""What an OpenCL kernel's factory is told of a node."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from fissile.ir.graph import Node
from fissile.ir.op import Op
from fissile.ir.types import TensorType
from fissile.ops.elementwise import Fused
from fissile.targets.offer import Axes, Offer, Weights
from fissile.targets.opencl.profile import DeviceProfile
from fissile.targets.opencl.writer import Family, KernelSpec, KernelWriter

OPENCL = "opencl"
LAUNCH_CYCLES = 3e4
EFFICIENCY = {Family.TILED: 0.5, Family.ATTENTION: 0.4, Family.REDUCTION: 0.1, Family.SIMPLE: 0.1}
"""The part of a device's peak that a kernel reaches. It ranks devices, and predicts no times."""
MACS_PER_BYTE = 4

Core = TypeVar("Core", bound=Op, covariant=True)


@dataclass(frozen=True)
class NodeContext(Generic[Core]):
    """The node that a kernel factory is asked about, and the device that would run it."""

    node: Node
    op: Core
    """The node's op without its epilogue."""
    profile: DeviceProfile
    is_general: bool = False
    """Whether the kernel should serve other sizes too, and so not be fitted to these."""

    @property
    def types(self) -> tuple[TensorType, ...]:
        """The types of the inputs of `op`, without the epilogue's operands."""
        op = self.node.op
        return self.node.types[: op.arity] if isinstance(op, Fused) else self.node.types

    @property
    def result(self) -> TensorType:
        """The type of the result before the epilogue."""
        return self.op.infer(*self.types)

    def offer(
        self,
        name: str,
        write: Callable[[KernelWriter], None],
        family: Family = Family.SIMPLE,
        weights: tuple[Weights, ...] = (),
        packed: frozenset[int] = frozenset(),
        cooperate: Callable[[KernelWriter], None] | None = None,
    ) -> Offer:
        """An offer whose kernel computes the whole node in one launch."""
        node = self.node
        moved = sum(x.type.nbytes for x in (*node.inputs, node.output))
        work = node.macs / EFFICIENCY[family] + MACS_PER_BYTE * moved
        cycles = LAUNCH_CYCLES + work / self.profile.macs_per_cycle
        granule = (0,) * node.output.rank
        code = KernelSpec(write, family, cooperate, self.is_general)
        return Offer(name, code, cycles, granule, Axes(), weights, packed)
