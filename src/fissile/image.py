"""A compiled model as plain data: all that running it takes, apart from its packed weights.

The compiler makes an `Image`, the cache stores it, and the runtime links it. Nothing here refers
to a graph or a plan, so a process that finds an image in the cache imports no compiler.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from fissile.ir.types import TensorType

INSTRUCTION_WORDS = 5
CANCELLED = -1


class CallField(IntEnum):
    """The words that describe one run to the driver."""

    TABLE = 0
    KERNELS = 1
    WEIGHTS = 2
    TASK = 3
    START = 4
    """The position of the first instruction to run."""
    STATUS = 5
    """Anything but 0 ends the run: CANCELLED, or the position of a stage or an instruction."""
    CALLER = 6
    """KERNELS, WEIGHTS and CALLER each point to a list of addresses."""
    ARENA = 7
    PARALLEL_FOR = 8
    """0, or `(pool, task, call, tasks, workers)`, which returns once all tasks have run."""
    POOL = 9
    GROUP = 10
    """The position of the group that is running."""
    PROFILE = 11
    """For profiling: a word for each word of the table, in which tasks add progress and time."""
    MADVISE = 12
    """The C function with which the tasks of a program that spills release the file's pages."""
    SIZE = 13


class ObjectCode(NamedTuple):
    """An object file with one function, which is named by a hash of its source."""

    name: str
    contents: bytes


@dataclass(frozen=True)
class Slot:
    """The word of the table that holds a symbol's value."""

    name: str
    position: int
    example: int
    is_data: bool
    """Whether the run finds the value, rather than the caller giving it."""
    is_pinned: bool
    """Whether the program was built from the example, and serves no other value."""
    is_counter: bool
    capacity: int | None
    """The position of the most that the value may be in one run, if memory is laid out for it."""
    first_capacity: int


@dataclass(frozen=True)
class Growth:
    """An output that continues an input along an axis, as a decoder's cache does."""

    input: int
    output: str
    axis: int
    input_room: int
    output_room: int
    """The positions where the caller writes how many rows the memory of each has room for.

    With 0 there, a tensor is dense."""


@dataclass(frozen=True)
class Image:
    """A program's table and kernels. Positions are indices of the table's 64-bit words."""

    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    """A symbolic size stands at its example in these types."""
    varying: frozenset[str]
    """The outputs with a symbolic size."""
    open_ended: frozenset[str]
    """Those of them whose sizes are known only after a run."""
    words: bytes
    kernels: tuple[ObjectCode, ...]
    starts: tuple[int, ...]
    """Where the code of each segment starts."""
    arena_bytes: int
    spill_bytes: int
    cycles: float
    """An estimate for one core. With symbols, the table computes this and the arena's size."""
    faults: dict[int, str]
    """By the position of its stage, what it means when a kernel refuses its input."""
    yields: frozenset[int]
    """The instructions at which a long loop lets the caller take a signal."""
    overflows: frozenset[int]
    """The guards that keep a symbol within its capacity."""
    is_symbolic: bool
    slots: tuple[Slot, ...]
    growths: tuple[Growth, ...]
    entry: int
    """Where the code starts that binds the symbols which are known before a run."""
    input_sizes: int
    """Where the caller writes the sizes of all inputs."""
    totals: int
    """Where the entry leaves the arena's bytes, an estimate of the cycles, and each output's most
    elements. The sizes of all outputs follow, but one that depends on data is known only later."""
