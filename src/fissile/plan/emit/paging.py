"""The windows through which kernels touch the scratch file.

A task hands the file's pages back to the system behind each band, so only the windows are resident.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fissile.ir.access import AxisMap, Bounds, Follows
from fissile.ir.graph import Node
from fissile.ir.size import maximum, minimum, typical
from fissile.plan.groups.spilling import BLOCK_BYTES
from fissile.plan.program import Operand, Space
from fissile.plan.timeline.schedule import region_access


class FileWindow(NamedTuple):
    """Where an operand's rows lie in the scratch file, in bytes, and which of them a band touches.

    An operand that does not follow the stage's rows counts as a single row.
    """

    offset: int
    """The lowest byte of row 0."""
    stride: int
    span: int
    """From a row's lowest byte to its end. It exceeds the stride if rows interleave."""
    rows: int
    bounds: Bounds


def file_windows(
    node: Node, rows_axis: int | None, operands: Iterable[Operand | None], file: int
) -> Iterator[FileWindow]:
    """`operands` are the node's inputs and then its output. `file` is the scratch file's index."""
    *inputs, output = (
        x if x and x.space is Space.CALLER and x.index == file else None for x in operands
    )
    for operand, maps in zip(inputs, region_access(node), strict=True):
        if operand is not None:
            yield _window(operand, *_followed(maps, rows_axis, operand))
    if output is not None:
        extent = 1 if rows_axis is None else node.output.shape[rows_axis]
        yield _window(output, rows_axis, Bounds(1, 1, 0, 0, extent - 1, 0))


def longest_band(windows: Iterable[FileWindow], band: int, granule: int) -> int:
    """`band`, shortened until it moves each window by no more than a block, or is one granule."""
    for window in windows:
        scale, divisor = map(typical, window.bounds[:2])
        if step := abs(typical(window.stride)) * scale:
            band = minimum(band, max(BLOCK_BYTES * divisor // step // granule, 1) * granule)
    return band


def _followed(
    maps: Sequence[AxisMap], rows_axis: int | None, operand: Operand
) -> tuple[int | None, Bounds]:
    assert operand.layout is not None
    for axis, (rule, extent) in enumerate(zip(maps, operand.layout.shape, strict=True)):
        if isinstance(rule, Follows) and rule.axis == rows_axis and extent is not None:
            return axis, rule.bounds(extent)
    return None, Bounds(0, 1, 0, 0, 0, 1)


def _window(operand: Operand, axis: int | None, bounds: Bounds) -> FileWindow:
    layout = operand.layout
    assert layout is not None
    offset, stride, span, rows = operand.offset, 0, layout.dtype.itemsize, 1
    for each, (extent, elements) in enumerate(zip(layout.shape, layout.strides, strict=True)):
        assert extent is not None
        assert elements is not None
        if each == axis:
            stride, rows = elements * layout.dtype.itemsize, extent
        else:
            reach = (extent - 1) * elements * layout.dtype.itemsize
            offset += minimum(reach, 0)
            span += maximum(reach, -reach)
    return FileWindow(offset, stride, span, rows, bounds)
