"""A TFLite file as plain data. All reading of the flatbuffer happens here, once."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

import numpy as np
import tflite

from fissile.errors import ModelError, UnsupportedError
from fissile.formats.tflite.sparse import densify
from fissile.ir.constant import Constant
from fissile.ir.limits import MOST_AXES
from fissile.ir.op import require
from fissile.ir.types import FLOAT32, INT8, Array, Quantization, Shape, TensorType

_MOST_ELEMENTS = 2**31 - 1
"""TFLite counts them in 32 bits."""


@dataclass(frozen=True)
class Tensor:
    name: str
    type: TensorType
    """With the stored shape, which is only a hint for a tensor that is computed."""
    signature: Shape
    """The shape, with -1 for each symbolic size."""
    constant: Constant | None
    is_variable: bool


@dataclass(frozen=True)
class Operator:
    """Tensors are named by index, and -1 stands for an optional input that is left out."""

    kind: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    options: Mapping[str, Any]
    """By the schema's names."""


@dataclass(frozen=True)
class Subgraph:
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def names_of(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if not name.startswith("_")}


_OPERATORS = names_of(tflite.BuiltinOperator)
_OPTIONS = names_of(tflite.BuiltinOptions)
_TYPES = names_of(tflite.TensorType)
_REFUSED_TYPES = ("STRING", "COMPLEX64", "COMPLEX128", "VARIANT")


class File:
    """Raises `ModelError` wherever the bytes do not hold what they claim."""

    def __init__(self, data: bytes) -> None:
        require(data[4:8] == b"TFL3", "this is not a TFLite file")
        self._data = data
        with _damage_reported():
            self._model = tflite.Model.GetRootAs(data)
            version = self._model.Version()
            require(version == 3, f"the TFLite schema has version {version}, not 3")
            self.subgraph_count = self._count(self._model.SubgraphsLength())
            count = self._count(self._model.OperatorCodesLength())
            self._kinds = [_kind(self._model.OperatorCodes(i)) for i in range(count)]

    def kinds(self, index: int) -> list[str]:
        """The ops that a subgraph uses. They can be listed even if its tensors cannot be read."""
        with _damage_reported():
            graph = self._graph(index)
            count = self._count(graph.OperatorsLength())
            return [self._kinds[graph.Operators(i).OpcodeIndex()] for i in range(count)]

    def subgraph(self, index: int) -> Subgraph:
        with _damage_reported():
            graph, taken = self._graph(index), set[str]()
            count = self._count(graph.TensorsLength())
            tensors = tuple(self._tensor(graph.Tensors(i), i, taken) for i in range(count))
            operators = tuple(
                self._operator(graph.Operators(i), count)
                for i in range(self._count(graph.OperatorsLength()))
            )
            inputs, outputs = graph.InputsAsNumpy(), graph.OutputsAsNumpy()
            return Subgraph(tensors, operators, _indices(inputs, count), _indices(outputs, count))

    def _graph(self, index: int) -> Any:
        require(0 <= index < self._model.SubgraphsLength(), f"the file has no subgraph {index}")
        return self._model.Subgraphs(index)

    def _count(self, count: int) -> int:
        require(4 * count <= len(self._data), "the TFLite file is corrupt: a list is too long")
        return count

    def _operator(self, operator: Any, count: int) -> Operator:
        options, table = {}, operator.BuiltinOptions()
        reader = getattr(tflite, _OPTIONS.get(operator.BuiltinOptionsType(), "NONE"), None)
        if table is not None and reader is not None:
            fields = reader()
            fields.Init(table.Bytes, table.Pos)
            for name, method in _fields(reader).items():
                value = getattr(fields, method)()
                options[name] = _numbers(value) if method.endswith("AsNumpy") else value
        return Operator(
            self._kinds[operator.OpcodeIndex()],
            _indices(operator.InputsAsNumpy(), count, lowest=-1),
            _indices(operator.OutputsAsNumpy(), count),
            _indices(operator.IntermediatesAsNumpy(), count),
            options,
        )

    def _tensor(self, tensor: Any, index: int, taken: set[str]) -> Tensor:
        name = (tensor.Name() or b"").decode(errors="replace") or f"tensor_{index}"
        while name in taken:
            name = f"{name}_{index}"
        taken.add(name)
        shape = _numbers(tensor.ShapeAsNumpy())
        valid = len(shape) <= MOST_AXES and min(shape, default=0) >= 0
        require(valid and prod(shape) <= _MOST_ELEMENTS, f"tensor {name!r} has an impossible shape")
        signature = _numbers(tensor.ShapeSignatureAsNumpy())
        if len(signature) != len(shape):
            signature = shape
        kind = _TYPES.get(tensor.Type(), f"number {tensor.Type()}")
        if kind in _REFUSED_TYPES or tensor.Type() not in _TYPES:
            raise UnsupportedError(f"tensor {name!r} has the element type {kind}")
        aliases = {"INT4": "int8", "BFLOAT16": "float32", "RESOURCE": "int32"}
        dtype = np.dtype(aliases.get(kind, kind.lower()))
        array = None if tensor.IsVariable() else self._contents(tensor, name, kind, shape)
        dtype = dtype if array is None else array.dtype
        scales = _scales(tensor.Quantization(), name, shape) if dtype.kind in "iu" else None
        return Tensor(
            name,
            TensorType(shape, dtype, quantization=scales),
            tuple(-1 if marked < 0 else n for marked, n in zip(signature, shape, strict=True)),
            None if array is None else Constant.of(array),
            bool(tensor.IsVariable()),
        )

    def _contents(self, tensor: Any, name: str, kind: str, shape: Shape) -> Array | None:
        """Narrow floats become float32, and int4 becomes int8."""
        index, sparsity = tensor.Buffer(), tensor.Sparsity()
        if index == 0 and not self._model.BuffersLength():
            return None
        require(index < self._model.BuffersLength(), f"tensor {name!r} has no buffer")
        buffer = self._model.Buffers(index)
        if buffer.Offset() > 1:
            raw = np.frombuffer(self._data, np.uint8, buffer.Size(), buffer.Offset())
        elif buffer.DataLength():
            raw = buffer.DataAsNumpy()
        elif sparsity is not None:
            raw = np.zeros(0, np.uint8)
        else:
            return None
        if kind == "INT4":
            values = np.stack([raw << 4, raw], axis=1).ravel().view(INT8) >> 4
        elif kind == "BFLOAT16":
            values = (raw.view("<u2").astype(np.uint32) << 16).view(FLOAT32)
        elif kind == "FLOAT16":
            values = raw.view("<f2").astype(FLOAT32)
        else:
            values = raw != 0 if kind == "BOOL" else raw.view(kind.lower())
        if sparsity is not None:
            return densify(values, shape, sparsity)
        size = prod(shape)
        require(len(values) >= size, f"tensor {name!r} has {len(values)} of its {size} elements")
        return np.asarray(np.require(values[:size], requirements="A")).reshape(shape)


@contextmanager
def _damage_reported() -> Iterator[None]:
    """Turns what the flatbuffer's accessors raise on a bad offset into a `ModelError`."""
    try:
        yield
    except (struct.error, LookupError, ValueError, TypeError, OverflowError) as error:
        raise ModelError(f"the TFLite file is truncated or corrupt ({error})") from None


def _kind(code: Any) -> str:
    # Old files have only the one-byte code, and some new ones only the wide one, in slot 10.
    table, slot = code._tab, code._tab.Offset(10)
    wide = struct.unpack_from("<i", table.Bytes, table.Pos + slot)[0] if slot else 0
    number = max(wide, code.DeprecatedBuiltinCode())
    if number == tflite.BuiltinOperator.CUSTOM:
        return f"{(code.CustomCode() or b'').decode(errors='replace')} (custom)"
    return _OPERATORS.get(number, f"builtin op number {number}")


@cache
def _fields(reader: type) -> dict[str, str]:
    """Each field of an options table, and the method that reads it."""
    methods = [name for name in vars(reader) if not name.startswith(("_", "GetRootAs"))]
    methods.remove("Init")
    return {
        re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): (
            f"{name}AsNumpy" if f"{name}AsNumpy" in methods else name
        )
        for name in methods
        if not name.endswith(("AsNumpy", "Length", "IsNone", "BufferHasIdentifier"))
    }


def _numbers(vector: Any) -> tuple[Any, ...]:
    """The accessors give 0 for a vector that is absent."""
    return tuple(vector.tolist()) if isinstance(vector, np.ndarray) else ()


def _indices(vector: Any, count: int, lowest: int = 0) -> tuple[int, ...]:
    indices = _numbers(vector)
    require(all(lowest <= i < count for i in indices), "the file names a tensor that it lacks")
    return indices


def _scales(table: Any, name: str, shape: Shape) -> Quantization | None:
    if table is None:
        return None
    if table.DetailsType():
        raise UnsupportedError(f"tensor {name!r} has a custom or blockwise quantisation")
    scales, zeros = _numbers(table.ScaleAsNumpy()), _numbers(table.ZeroPointAsNumpy())
    if scales in ((), (0.0,)):
        return None
    zeros = zeros if len(zeros) > 1 else (zeros or (0,)) * len(scales)
    valid = len(zeros) == len(scales) and np.isfinite(scales).all() and min(scales) >= 0
    require(valid, f"tensor {name!r} has impossible scales")
    if len(scales) == 1:
        return Quantization(scales, zeros)
    # Some converters give a bias the axis of its weights.
    axis = 0 if len(shape) == 1 else table.QuantizedDimension()
    fits = 0 <= axis < len(shape) and shape[axis] == len(scales)
    require(fits, f"the {len(scales)} scales of tensor {name!r} do not fit its axis {axis}")
    return Quantization(scales, zeros, axis)
