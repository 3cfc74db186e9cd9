"""A planned network as data: groups of kernel calls, with offsets and never addresses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import groupby
from math import prod

from fissile.ir.access import Bounds
from fissile.ir.graph import Node, Value
from fissile.ir.types import TensorType
from fissile.plan.groups.stream import Pace
from fissile.targets.cpu.signature import Layout
from fissile.targets.offer import Axes, Weights
from fissile.targets.work import Work


class Space(Enum):
    ARENA = auto()
    WORKER = auto()
    """The running thread's own part of the arena."""
    CALLER = auto()
    """The program's inputs, then its outputs."""
    WEIGHTS = auto()


@dataclass(frozen=True)
class Rolling:
    """How a tensor lies in a buffer that holds only what one task needs at a time."""

    owner: int
    """The stage that keeps the buffer's newest row, and the batch and column at which it starts."""
    strides: tuple[int, ...]
    """In bytes, along batch, rows and columns."""
    rows: int
    shift: int
    """The buffer's row that is this tensor's first."""


@dataclass(frozen=True)
class Operand:
    space: Space
    index: int
    """Which of the caller's tensors, or of the weights."""
    offset: int
    """In bytes."""
    layout: Layout | None = None
    """Every number is known. None for packed weights and scratch."""
    compiled: Layout | None = None
    """`layout` without the numbers that the code takes at run time."""
    rolling: Rolling | None = None


@dataclass(frozen=True)
class Stage:
    """One node in a group. An alias has no offer and no operands, and only passes on demand."""

    node: Node
    pace: Pace
    reason: str
    extents: tuple[int, ...]
    """Along the four `Axes`."""
    edges: tuple[tuple[int, tuple[Bounds, ...]], ...]
    """Each earlier stage that it reads, and how, along batch, rows and columns."""
    cut: Axes = field(default_factory=Axes)
    """The axes along which the kernel must take any region."""
    inputs: tuple[Operand | None, ...] = ()
    """None for those that `weights` stand in for."""
    output: Operand | None = None
    weights: tuple[Operand, ...] = ()
    macs: int = 0


@dataclass(frozen=True)
class Group:
    target: str
    stages: tuple[Stage, ...]
    steps: tuple[int, ...]
    """The size of a task, along the last stage's four `Axes`."""
    workers: int
    worker_offset: int
    worker_bytes: int
    """Each worker's scratch comes first, then its rings."""
    live_bytes: int
    wave: int = 0

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(
            -(-n // step) for n, step in zip(self.stages[-1].extents, self.steps, strict=True)
        )

    @property
    def tasks(self) -> int:
        return prod(self.counts)


@dataclass(frozen=True)
class Handoff:
    """How a segment stands to the others."""

    lane: str
    """A lane's segments run in order. Those of different lanes may overlap."""
    after: tuple[int, ...]
    """The segments of other lanes that it waits for."""
    work: Work | None
    """For any target but the CPU."""


@dataclass(frozen=True)
class Tenant:
    """A buffer that is neither the caller's nor a weight."""

    name: str
    size: int
    first: int
    last: int
    """In `Program.nodes`: the first that touches it, and the last."""
    offset: int | None
    """In the arena. None if it passes through a ring, and is never whole."""


@dataclass(frozen=True)
class Program:
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    """All row-major."""
    groups: tuple[Group, ...]
    weights: tuple[Weights, ...]
    """In the order of their first use."""
    arena_bytes: int
    handoffs: tuple[Handoff, ...] = ()
    """One for each segment."""
    nodes: tuple[Node, ...] = ()
    """In order, with the views that no group has. This and what follows only describe the plan."""
    results: tuple[Value, ...] = ()
    """One for each output."""
    tenants: tuple[Tenant, ...] = ()

    def segments(self) -> Iterator[tuple[str, list[Group]]]:
        """Runs of groups on one target. A run on the CPU is one native call."""
        runs = groupby(self.groups, lambda group: (group.target, group.wave))
        return ((target, list(run)) for (target, _), run in runs)

    @property
    def stages(self) -> list[Stage]:
        """Those that run a kernel."""
        return [stage for group in self.groups for stage in group.stages if stage.pace.offer]
