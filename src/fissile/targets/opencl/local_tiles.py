"""A matrix product in which a work-group shares tiles of both operands in local memory.

The group takes `DEPTH` terms at a time. Neighbouring work items load neighbouring elements, and
each then adds to `ROWS` vectors of sums. Operands are functions, so this serves convolutions too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from fissile.arithmetic import ceil_div
from fissile.ir.types import DType
from fissile.targets.opencl.lowering import c_type
from fissile.targets.opencl.sums import CompensatedSums, add_product
from fissile.targets.opencl.writer import Index, KernelWriter

DEPTH, ROWS, LANES = 16, 4, 4

Terms: TypeAlias = Callable[[str], str]
"""Writes the load of one term of a row or column, and gives it in the type of the sums."""


class Operand(NamedTuple):
    line: Callable[[str], Terms]
    """Writes what all the terms of one row of the left operand, or column of the right, share."""
    has_adjacent_terms: bool
    """Whether memory runs along the terms, and not across the lines."""


def is_worthwhile(height: int, width: int) -> bool:
    """Whether a product is large enough for most of a work-group to have results."""
    return height >= 16 and width >= 2 * LANES


class LocalTile:
    """One work-group's part of a `height` by `width` product.

    Its width and its terms are open sizes, unless the right operand `has_weights`.
    """

    def __init__(
        self, code: KernelWriter, height: int, width: int, dtype: DType, has_weights: bool
    ) -> None:
        self._code, self._dtype, self._is_open = code, dtype, not has_weights
        self._width = code.size(width, self._is_open)
        self._across = 4 if width <= 16 else 8 if width <= 32 or code.group < 256 else 16
        self._down = code.group // self._across
        self._rows, self._columns = self._down * ROWS, self._across * LANES
        self._height = code.given(height)
        self.counts = ceil_div(height, self._rows), ceil_div(width, self._columns)
        """How many work-groups go down and across."""

    def multiply(
        self,
        at: tuple[Index, Index],
        terms: int,
        left: Operand,
        right: Operand,
        store: Callable[[str, str, str], None],
    ) -> None:
        """Computes the tile `at`. `store` takes a vector of sums, its row and its first column."""
        code, dtype, kind = self._code, self._dtype, c_type(self._dtype, LANES)
        item = code.index("get_local_id(0)")
        top, side = code.index(f"{at[0]} * {self._rows}"), code.index(f"{at[1]} * {self._columns}")
        down, across = (
            code.index(f"{item} / {self._across}"),
            code.index(f"{item} % {self._across}"),
        )

        # Lines beyond the edge repeat those inside, so that every work item loads alike.
        def row(i: str) -> str:
            return code.index(f"min({top} + {i}, {self._height} - 1)")

        def column(j: str) -> str:
            last = f"(position)({self._width} - {LANES})"
            return code.index(f"min({side} + {j} / {LANES} * {LANES}, {last}) + {j} % {LANES}")

        rows = _Stage(code, dtype, item, self._rows, left, row)
        columns = _Stage(code, dtype, item, self._columns, right, column)
        sums = [code.let(kind, 0) for _ in range(ROWS)]
        own_rows = [code.index(f"{down} + {i * self._down}") for i in range(ROWS)]
        own_column = code.index(f"{across} * {LANES}")
        compensated = CompensatedSums(code, sums, dtype, LANES, terms)
        count, steps = (code.size(n, self._is_open) for n in (terms, ceil_div(terms, DEPTH)))
        with code.loop(steps, unrolled=False) as step:
            for stage in (rows, columns):
                stage.fill(f"{step} * {DEPTH}", count)
            code.barrier()
            with code.loop(DEPTH) as k:
                vector = code.let(kind, f"vload{LANES}(0, &{columns.element(own_column, k)})")
                for total, i in zip(sums, own_rows, strict=True):
                    add_product(code, total, code.let(kind, rows.element(i, k)), vector)
                compensated.count_term()
            code.barrier()
        compensated.finish()
        first = column(own_column)
        for total, i in zip(sums, own_rows, strict=True):
            inside = f"{top} + {i} < {self._height} && {side} + {own_column} < {self._width}"
            with code.block(f"if ({inside})"):
                store(total, row(i), first)


class _Stage:
    """`DEPTH` terms of some `lines` of one operand, in local memory."""

    def __init__(
        self,
        code: KernelWriter,
        dtype: DType,
        item: str,
        lines: int,
        operand: Operand,
        locate: Callable[[str], str],
    ) -> None:
        # With an odd pitch, the terms of one line lie in different banks.
        self._code, self._kind, self._pitch = code, c_type(dtype), lines + 1
        self._array = code.shared(dtype, 1, DEPTH * self._pitch)
        self._loads: list[tuple[str, str, Terms]] = []
        inner = DEPTH if operand.has_adjacent_terms else lines
        for first in range(0, lines * DEPTH, code.group):
            fast, slow = (code.index(f"({item} + {first}) {by} {inner}") for by in "%/")
            line, k = (slow, fast) if operand.has_adjacent_terms else (fast, slow)
            self._loads.append((line, k, operand.line(locate(line))))

    def element(self, line: str, k: str) -> str:
        return f"{self._array}[{k} * {self._pitch} + {line}]"

    def fill(self, first: str, terms: Index) -> None:
        """Loads this work item's share, from the term `first` on. Those past the end are zero."""
        code = self._code
        for line, k, load in self._loads:
            term, value = code.index(f"{first} + {k}"), code.let(self._kind, 0)
            with code.block(f"if ({term} < {terms})"):
                code.line(f"{value} = {load(term)};")
            code.line(f"{self.element(line, k)} = {value};")
