"""What a target other than the CPU is given to run: kernel calls, and where their tensors lie."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from fissile.ir.graph import Node, Value
from fissile.ir.types import UINT8, Array, DType, Shape
from fissile.targets.offer import Offer

PREFETCHED = -1
"""The `Place.memory` of a device's buffer for uploads that run ahead, which the host lacks."""


class Place(NamedTuple):
    """A tensor's location: in one of a run's memories or, if `constant`, in one of the weights."""

    memory: int
    offset: int
    """In bytes."""
    dtype: DType
    shape: Shape
    strides: tuple[int, ...]
    """In elements, and 0 along an axis of size 1."""
    constant: bool = False

    def view(self, memories: Sequence[Array], weights: Sequence[Array] = ()) -> Array:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        memory = (weights if self.constant else memories)[self.memory].reshape(-1).view(UINT8)
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, memory.data, self.offset, strides)

    @property
    def nbytes(self) -> int:
        """The bytes of the tensor's elements, without any gaps between them."""
        return prod(self.shape) * self.dtype.itemsize

    @property
    def bounds(self) -> tuple[int, int]:
        """The offsets of the tensor's first byte, and of the byte after its last."""
        reaches = [(n - 1) * s for n, s in zip(self.shape, self.strides, strict=True)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + 1
        return self.offset + low * self.dtype.itemsize, self.offset + high * self.dtype.itemsize


@dataclass(frozen=True)
class Call:
    """One kernel call: a node, the offer that runs it, and the places of its operands."""

    node: Node
    offer: Offer
    inputs: tuple[Place | None, ...]
    """None where an input is packed."""
    output: Place
    weights: tuple[int, ...]
    """The position of each of the offer's weights among the program's."""

    @property
    def variables(self) -> list[Place]:
        """The places of the operands that lie in a run's memories."""
        return [x for x in (*self.inputs, self.output) if x is not None and not x.constant]


@dataclass(frozen=True)
class Work:
    """The kernel calls of one segment, which run in order, and its transfers."""

    calls: tuple[Call, ...]
    uploads: tuple[Place, ...]
    """The tensors that the segment reads from the caller or from other devices."""
    downloads: tuple[Place, ...]
    """The results that others read. Only a device with its own memory has to copy either."""
    nodes: tuple[Node, ...]
    """The calls' nodes, with the views and concats between them: the segment as a subgraph."""
    inputs: Mapping[Value, Place]
    outputs: Mapping[Value, Place]
    """The places of the subgraph's inputs, and of the results that are read after it."""
    staged: frozenset[int] = frozenset()
    """The caller's memories that this device, in the whole program, only copies to or from the
    arena. A transfer can do each such call, so that the device needs no buffer for them."""
    arena_bytes: int | None = None
    """How much of the arena the program's devices use. None if that depends on symbols."""
    prefetch_bytes: int = 0
    """The size of a buffer that holds any one upload of a staged memory, so that the upload can
    overlap the calls before it. 0 if the program has no two such uploads."""


class Run(NamedTuple):
    """The memories and the device state that a segment is given for one run."""

    memories: Sequence[Array]
    """The arena, then the caller's inputs and outputs."""
    kept: dict[Hashable, Any]
    """A target's own state, such as device buffers. It lasts as long as the arena."""
    finished: Callable[[int, float], None] | None
    """In a profiled run, a callback for each finished call's position and seconds."""


Runner: TypeAlias = Callable[[Run], None]
"""Runs one segment, and returns once its results are in the run's memories."""


class Store(Protocol):
    """A cache on disk, for measurements that a target would be slow to repeat."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, contents: bytes) -> None: ...
