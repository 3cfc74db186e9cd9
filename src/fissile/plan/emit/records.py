"""The records of a table: the words that describe groups, their stages and their operands.

Records refer to each other by position in the table. Nothing in them is an address, and their size
depends on the number of nodes, not on the size of the image.
"""

from __future__ import annotations

from enum import IntEnum


class GroupField(IntEnum):
    """The words of a group's record."""

    STAGES = 0
    STAGE_COUNT = 1
    TASKS = 2
    WORKERS = 3
    WORKER_OFFSET = 4
    WORKER_BYTES = 5
    STEPS = 6
    COUNTS = 10
    WINDOWS = 14
    WINDOW_COUNT = 15
    """Only a program that spills has these two fields."""


class StageField(IntEnum):
    KERNEL = 0
    """The kernel's position in `Table.kernels`, or -1 for an alias."""
    SIZES = 1
    OPERANDS = 2
    OPERAND_COUNT = 3
    EDGES = 4
    EDGE_COUNT = 5
    BAND = 6
    GRANULE = 7
    IN_STEP = 8
    OWNER = 9
    """The `Ring.owner` of the stage's output, or -1."""
    EXTENTS = 10
    SIZE = 14


class OperandField(IntEnum):
    SPACE = 0
    INDEX = 1
    OFFSET = 2
    RING = 3
    """The position of the operand's `RingField` record, or 0."""
    SIZE = 4


class RingField(IntEnum):
    OWNER = 0
    ROWS = 1
    SHIFT = 2
    STRIDES = 3


class WindowField(IntEnum):
    """A stage's `FileWindow`."""

    STAGE = 0
    FILE = 1
    """The scratch file's position among the caller's tensors."""
    FILE_BYTES = 2
    OFFSET = 3
    STRIDE = 4
    SPAN = 5
    ROWS = 6
    BOUNDS = 7
    SIZE = 13


class EdgeField(IntEnum):
    SOURCE = 0
    BOUNDS = 1
    """The `Bounds` along batch, rows and columns."""
    SIZE = 19
