"""Writes the OpenCL C of one kernel. The text holds no name from the model.

Offsets, and whatever changes with an image's height, are arguments. So layers that are alike share
their code, and so do tiles and the pieces of every split. A *general* kernel, for a model with open
sizes, holds no size but an image's channels and those of its weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from math import inf, prod
from typing import NamedTuple, TypeAlias

import numpy as np

from fissile.arithmetic import ceil_div
from fissile.ir.types import UINT8, DType, Shape
from fissile.ops.elementwise import Fused, core_of
from fissile.ops.expression import Expr, Fn
from fissile.ops.window import Sliding
from fissile.targets.opencl.lowering import ExpressionWriter, c_type
from fissile.targets.opencl.profile import DeviceProfile
from fissile.targets.work import Call, Place

Index: TypeAlias = str | int
NAME = "KERNEL"
"""A placeholder for the kernel's name, which is a hash of its text."""
WIDE = 128
"""The least width that is an argument. A narrower image's tiles are fitted to it."""
MOST_FACTORS = 8
"""How many literals a general kernel takes as arguments."""


def varying_axes(shape: Shape) -> tuple[int, ...]:
    """The axes of its output whose sizes no kernel holds, even if it is not general."""
    return () if len(shape) != 4 else (2, 3) if shape[3] >= WIDE else (2,)


class Family(Enum):
    """Kernels whose variants and work-group sizes are timed together."""

    TILED = "tiled"
    REDUCTION = "reduction"
    ATTENTION = "attention"
    SIMPLE = "simple"


class GroupSizes(NamedTuple):
    """The work-group sizes of a family's kernels on one device."""

    independent: int
    cooperative: int = 0
    """0 where cooperating is slower."""


@dataclass(frozen=True)
class KernelSpec:
    """The `code` of an OpenCL offer: the functions that write the kernel, and its family."""

    write: Callable[[KernelWriter], None]
    """Writes the variant in which each work item is independent."""
    family: Family = Family.SIMPLE
    cooperate: Callable[[KernelWriter], None] | None = None
    """Writes a variant in which a work-group shares local memory. It takes the same weights."""
    is_general: bool = False


def spec_of(call: Call) -> KernelSpec:
    assert isinstance(call.offer.code, KernelSpec)
    return call.offer.code


class DeviceTensor(NamedTuple):
    """An operand inside a kernel: its pointer variable, with its type and strides."""

    pointer: str
    dtype: DType
    shape: Shape
    strides: tuple[Index, ...]

    def offset(self, indices: Sequence[Index]) -> str:
        pairs = zip(indices, self.strides, strict=True)
        return " + ".join(f"({i}) * {s}" for i, s in pairs if i != 0 and s != 0) or "0"


class Vector(NamedTuple):
    """`lanes` elements of a tensor, from `at` along `axis`."""

    at: tuple[Index, ...]
    axis: int | None
    lanes: int

    def moved(self, axis: int, index: Index) -> Vector:
        return self._replace(at=(*self.at[:axis], index, *self.at[axis + 1 :]))


class KernelWriter:
    """The statements and arguments of the kernel that is being written for one call."""

    def __init__(self, call: Call, profile: DeviceProfile, group: int = 0) -> None:
        self.node, self.profile, self.call = call.node, profile, call
        self.is_general = spec_of(call).is_general
        self.group = group
        """How many work items cooperate, which is a power of two. 0 if they are independent."""
        self.places: list[Place] = []
        self.numbers: list[int] = []
        """The kernel's integer arguments, which follow a buffer argument for each place."""
        self.items = self.local_bytes = 0
        self._lines: list[str] = []
        self._tables: dict[tuple[bytes, DType], str] = {}
        self._depth, self._names = 1, 0
        places = [x for x in (*call.inputs, call.output) if x is not None]
        self._is_wide = profile.is_processor or max(x.bounds[1] for x in places) >= 2**30
        self._varying = self.open_axes(call.output) or varying_axes(call.output.shape)
        self._factors: dict[Expr, str] = {}
        self._inputs = [None if x is None else self._tensor(x) for x in call.inputs]
        self.output = self._tensor(call.output, "")

    def input(self, position: int) -> DeviceTensor:
        tensor = self._inputs[position]
        assert tensor is not None, "the input is packed"
        return tensor

    def weights(self, position: int, dtype: DType) -> str:
        return self._pointer(Place(self.call.weights[position], 0, dtype, (), (), True), "const ")

    def _pointer(self, place: Place, qualifier: str) -> str:
        kind = f"__global {qualifier}{c_type(place.dtype)}*"
        self.places.append(place)
        return self.let(kind, f"({kind})(b{len(self.places) - 1} + {self._argument(place.offset)})")

    def _tensor(self, place: Place, qualifier: str = "const ") -> DeviceTensor:
        least = self._least_given_stride(place)
        strides = tuple(self.given(s) if abs(s) >= least else s for s in place.strides)
        return DeviceTensor(self._pointer(place, qualifier), place.dtype, place.shape, strides)

    def _least_given_stride(self, place: Place) -> float:
        """Smaller strides are literals, which spares an inner loop some registers."""
        if self.is_general:
            return max(abs(place.strides[-1]) if self._is_channels_last(place) else 1, 1) + 1
        row = abs(place.strides[2]) if len(place.shape) == 4 else 0
        return inf if not row else row if 3 in self._varying and row > 1 else row + 1

    def _is_channels_last(self, place: Place) -> bool:
        least_rank = 3 if isinstance(core_of(self.node.op), Sliding) else 4
        return len(place.shape) >= least_rank and place.strides[1] == 1

    def open_axes(self, place: Place) -> tuple[int, ...]:
        """The axes of an operand that may have other sizes when a general kernel is used again."""
        axes = range(len(place.shape) if self.is_general else 0)
        return tuple(axis for axis in axes if axis != 1 or not self._is_channels_last(place))

    def _argument(self, number: int) -> str:
        self.numbers.append(number)
        return f"n{len(self.numbers) - 1}"

    def given(self, number: int) -> str:
        """Makes a number an argument of the kernel, and returns its variable."""
        return self.index(self._argument(number))

    def size(self, number: int, is_open: bool = True) -> Index:
        """An argument if the kernel is general and the number `is_open`, or else a literal."""
        return self.given(number) if self.is_general and is_open else number

    def along(self, axis: int, number: int) -> Index:
        """A size or padding on an output axis: an argument if that varies, or else a literal."""
        return self.given(number) if axis in self._varying else number

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def _fresh(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def let(self, kind: str, value: Index) -> str:
        name = self._fresh()
        self.line(f"{kind} {name} = {value};")
        return name

    def index(self, value: Index) -> str:
        return self.let("position", value)

    def shared(self, dtype: DType, lanes: int, count: int) -> str:
        """Declares an array in the work-group's local memory. No block may be open."""
        name = self._fresh()
        self.line(f"__local {c_type(dtype, lanes)} {name}[{count}];")
        self.local_bytes += dtype.itemsize * (4 if lanes == 3 else lanes) * count
        return name

    def private(self, kind: str, count: int) -> str:
        """Declares an array of the work item's own."""
        name = self._fresh()
        self.line(f"{kind} {name}[{count}];")
        return name

    def barrier(self) -> None:
        self.line("barrier(CLK_LOCAL_MEM_FENCE);")

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(head + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loop(self, count: Index, unrolled: bool | None = None) -> Iterator[str]:
        name = self._fresh()
        if unrolled is not None:
            self.line("#pragma unroll" + ("" if unrolled else " 1"))
        with self.block(f"for (position {name} = 0; {name} < {count}; {name}++)"):
            yield name

    def grid(self, counts: Sequence[tuple[int, int | None]]) -> list[Index]:
        """Makes a work item, or a cooperating work-group, for each index tuple.

        `counts` has (count, axis), outermost first.
        """
        self.items = prod(count for count, _ in counts) * (self.group or 1)
        rest = self.let("unsigned_position", f"get_{'group' if self.group else 'global'}_id(0)")
        if not self.group:
            self.line(f"if ({rest} >= {self.given(self.items)}) return;")
        found: list[Index] = [0] * len(counts)
        growing = [a for a in self.open_axes(self.call.output) if self.output.shape[a] > 1]
        moving = [i for i, (count, axis) in enumerate(counts) if count > 1 or axis in growing]
        for i in reversed(moving):
            count, axis = counts[i]
            if i == moving[0]:
                found[i] = self.index(rest)
                break
            size = count if axis is None else self.along(axis, count)
            quotient = self.let("unsigned_position", self._quotient(rest, size, count))
            found[i], rest = self.index(f"{rest} - {quotient} * {size}"), quotient
        return found

    def _quotient(self, number: str, size: Index, count: int) -> str:
        """Divides a work item's number by `size`, which holds `count`.

        A compiler multiplies by the reciprocal only of a literal. This one, rounded up, is exact
        for numbers below 2**31.
        """
        if self.items >= 2**31:
            return f"{number} / {size}"
        if isinstance(size, int):
            return f"(uint){number} / {size}u"
        shift = 31 + (count - 1).bit_length()
        reciprocal = self._argument(ceil_div(1 << shift, count))
        return f"((ulong){number} * (uint){reciprocal}) >> {self._argument(shift)}"

    def each_vector(self, axes: Sequence[int] | None = None) -> Vector:
        """Makes a work item for each output vector, along the innermost of `axes`."""
        shape, strides = self.output.shape, self.call.output.strides
        order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
        usable = [a for a in order if shape[a] > 1 and (axes is None or a in axes)]
        axis = usable[-1] if usable else None
        lanes = 1 if axis is None else self.profile.lanes_for(shape[axis])
        counts = [(ceil_div(shape[a], lanes if a == axis else 1), a) for a in order]
        found = dict(zip(order, self.grid(counts), strict=True))
        if axis is not None:
            found[axis] = self.start(found[axis], lanes, axis)
        return Vector(tuple(found[a] for a in range(len(shape))), axis, lanes)

    def start(self, number: Index, size: int, axis: int) -> Index:
        """The start of tile `number`. The last tile moves back to fit, and repeats results."""
        first, extent = f"({number}) * {size}", self.output.shape[axis]
        if extent % size == 0 and axis not in self._varying:
            return self.index(first)
        last = self.along(axis, extent - size)
        return self.index(f"{first} < {last} ? {first} : {last}")

    def read(self, pointer: str, dtype: DType, lanes: int, step: Index = 1) -> str:
        kind = c_type(dtype, lanes)
        if lanes == 1 or step == 0:
            return f"(({kind})(*({pointer})))"
        if step == 1:
            return f"vload3(0, {pointer})" if lanes == 3 else f"LOAD({kind}, {lanes}, {pointer})"
        first = self.let(f"__global const {c_type(dtype)}*", pointer)
        return f"(({kind})({', '.join(f'{first}[{i} * {step}]' for i in range(lanes))}))"

    def load(self, tensor: DeviceTensor, where: Vector) -> str:
        step = 0 if where.axis is None else tensor.strides[where.axis]
        pointer = f"{tensor.pointer} + {tensor.offset(where.at)}"
        value = self.read(pointer, tensor.dtype, where.lanes, step)
        return self.let(c_type(tensor.dtype, where.lanes), value)

    def compute(self, body: Expr, lanes: int, argument: Callable[[int], str]) -> str:
        if self.is_general:
            self._give_factors(body)
        writer = ExpressionWriter(self.profile, lanes, self.let, self._table)
        return writer.lower(body, argument, self._factors)

    def _give_factors(self, body: Expr) -> None:
        """Makes arguments of the floats that multiply or divide, since a norm's count is one."""
        products = (x for x in body.walk() if x.fn in (Fn.MUL, Fn.DIV) and x.dtype.kind == "f")
        for x in (x for product in products for x in product.operands if x.fn is Fn.LITERAL):
            if x not in self._factors and len(self._factors) < MOST_FACTORS:
                bits = np.asarray(x.value, x.dtype).view(f"i{x.dtype.itemsize}")
                argument = f"({c_type(bits.dtype)}){self._argument(int(bits))}"
                self._factors[x] = f"as_{c_type(x.dtype)}({argument})"

    def _table(self, contents: bytes, dtype: DType) -> str:
        return self._tables.setdefault((contents, dtype), f"{NAME}_{len(self._tables)}")

    def finish(self, result: str, where: Vector) -> None:
        """Applies the node's epilogue to its core's result, and stores that."""
        op, out, lanes = self.node.op, self.output, where.lanes
        if isinstance(op, Fused):
            inner = result
            result = self.compute(
                op.epilogue.body,
                lanes,
                lambda i: self.load(self.input(op.arity + i - 1), where) if i else inner,
            )
        kind = c_type(out.dtype, lanes)
        value = self.let(kind, result)
        to = self.let(f"__global {c_type(out.dtype)}*", f"{out.pointer} + {out.offset(where.at)}")
        if lanes == 1 or where.axis is None:
            self.line(f"*{to} = {value};")
        elif (step := out.strides[where.axis]) == 1 and lanes != 3:
            self.line(f"STORE({kind}, {lanes}, {to}, {value});")
        else:
            self.line(" ".join(f"{to}[{i} * {step}] = {value}.s{i:x};" for i in range(lanes)))

    def text(self) -> str:
        buffers = (f"__global {c_type(UINT8)}* b{i}" for i in range(len(self.places)))
        numbers = (f"long n{i}" for i in range(len(self.numbers)))
        position = "long" if self._is_wide else "int"
        tables = []
        for (contents, dtype), name in self._tables.items():
            bits = np.frombuffer(contents, f"u{dtype.itemsize}")
            entries = ", ".join(map(hex, bits.tolist()))
            tables.append(f"__constant {c_type(bits.dtype)} {name}[] = {{{entries}}};")
        head = f"__kernel void {NAME}({', '.join((*buffers, *numbers))}) {{"
        types = f"  typedef {position} position; typedef u{position} unsigned_position;"
        return "\n".join([*tables, head, types, *self._lines, "}\n"])


def preamble(profile: DeviceProfile) -> str:
    """The pragmas and macros of every program. Only a sum of products may fuse its roundings."""
    lines = ["#pragma OPENCL FP_CONTRACT OFF"]
    if profile.doubles:
        lines.append("#pragma OPENCL EXTENSION cl_khr_fp64 : enable")
    # A processor's library may implement `vload` element by element.
    lines += [
        f"#if defined(__clang__) && {int(profile.is_processor)}",
        "#define UNALIGNED(T) struct __attribute__((packed, may_alias)) { T value; }",
        "#define LOAD(T, N, p) (((__global const UNALIGNED(T)*)(p))->value)",
        "#define STORE(T, N, p, v) ((__global UNALIGNED(T)*)(p))->value = (v)",
        "#else",
        "#define LOAD(T, N, p) vload##N(0, p)",
        "#define STORE(T, N, p, v) vstore##N(v, 0, p)",
        "#endif\n",
    ]
    return "\n".join(lines)
