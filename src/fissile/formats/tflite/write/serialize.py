"""From operators to the flatbuffer."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import flatbuffers
import numpy as np
import tflite

from fissile.errors import UnsupportedError
from fissile.formats.tflite.write.emitter import Lowered, Operator, Tensor
from fissile.formats.tflite.write.versions import version
from fissile.ir.types import FLOAT32, INT32, INT64, DType

SIGNATURE = "serving_default"
ALIGNMENT = 16
LARGEST_FILE = 2**31 - 2**26

_OPTIONS = {
    "ADD": "Add",
    "ARG_MAX": "ArgMax",
    "ARG_MIN": "ArgMin",
    "AVERAGE_POOL_2D": "Pool2D",
    "BATCH_MATMUL": "BatchMatMul",
    "CONCATENATION": "Concatenation",
    "CONV_2D": "Conv2D",
    "CONV_3D": "Conv3D",
    "CUMSUM": "Cumsum",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "DEPTH_TO_SPACE": "DepthToSpace",
    "DIV": "Div",
    "FULLY_CONNECTED": "FullyConnected",
    "GATHER": "Gather",
    "GELU": "Gelu",
    "LEAKY_RELU": "LeakyRelu",
    "MAX_POOL_2D": "Pool2D",
    "MIRROR_PAD": "MirrorPad",
    "MUL": "Mul",
    "RESIZE_BILINEAR": "ResizeBilinear",
    "RESIZE_NEAREST_NEIGHBOR": "ResizeNearestNeighbor",
    "SOFTMAX": "Softmax",
    "SPACE_TO_DEPTH": "SpaceToDepth",
    "STRIDED_SLICE": "StridedSlice",
    "SUB": "Sub",
    "TRANSPOSE_CONV": "TransposeConv",
} | dict.fromkeys(
    ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL"),
    "Reducer",
)


def serialize(lowered: Lowered) -> bytes:
    return _File().finish(lowered)


class _File:
    """A flatbuffer is built from its leaves up, so each method returns what it has just written."""

    def __init__(self) -> None:
        self._builder = flatbuffers.Builder(2**16)
        self._buffers: dict[bytes, int] = {b"": 0}
        self._indices: dict[Hashable, int] = {}
        self._tensors: list[int] = []
        self._codes: dict[tuple[str, int], int] = {}

    def finish(self, lowered: Lowered) -> bytes:
        inputs = [self._index(x) for x in lowered.inputs]
        operators = [self._operator(operator) for operator in lowered.operators]
        outputs = [self._index(x) for x in lowered.outputs]
        if sum(map(len, self._buffers)) > LARGEST_FILE:
            raise UnsupportedError("the weights pass the 2 GiB that one TFLite file can hold")
        graph = self._table(
            "SubGraph",
            tensors=self._tables(self._tensors),
            inputs=self._numbers(inputs),
            outputs=self._numbers(outputs),
            operators=self._tables(operators),
            name=self._builder.CreateString("main"),
        )
        signature = self._table(
            "SignatureDef",
            inputs=self._by_name(lowered.inputs),
            outputs=self._by_name(lowered.outputs),
            signature_key=self._builder.CreateString(SIGNATURE),
        )
        model = self._table(
            "Model",
            version=3,
            operator_codes=self._tables([self._code(*code) for code in self._codes]),
            subgraphs=self._tables([graph]),
            description=self._builder.CreateString("fissile"),
            buffers=self._tables([self._buffer(data) for data in self._buffers]),
            signature_defs=self._tables([signature]),
        )
        self._builder.Finish(model, b"TFL3")
        return bytes(self._builder.Output())

    def _table(self, kind: str, /, **fields: Any) -> int:
        getattr(tflite, f"{kind}Start")(self._builder)
        for name, value in fields.items():
            if value is not None:
                getattr(tflite, f"{kind}Add{name.title().replace('_', '')}")(self._builder, value)
        return int(getattr(tflite, f"{kind}End")(self._builder))

    def _tables(self, offsets: Sequence[int]) -> int:
        self._builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self._builder.PrependUOffsetTRelative(offset)
        return int(self._builder.EndVector())

    def _numbers(self, values: Sequence[float], dtype: DType = INT32) -> int:
        return int(self._builder.CreateNumpyVector(np.array(values, dtype)))

    def _by_name(self, tensors: Sequence[Tensor]) -> int:
        text = self._builder.CreateString
        return self._tables(
            [
                self._table("TensorMap", name=text(x.name), tensor_index=self._index(x))
                for x in tensors
            ]
        )

    def _buffer(self, data: bytes) -> int:
        if not data:
            return self._table("Buffer")
        self._builder.Prep(ALIGNMENT, len(data))
        return self._table("Buffer", data=self._builder.CreateByteVector(data))

    def _code(self, kind: str, version: int) -> int:
        code = getattr(tflite.BuiltinOperator, kind)
        short = min(code, tflite.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        return self._table(
            "OperatorCode", deprecated_builtin_code=short, builtin_code=code, version=version
        )

    def _operator(self, operator: Operator) -> int:
        for name, value in operator.options.items():
            if isinstance(value, int) and abs(value) >= 2**31:
                raise UnsupportedError(f"TFLite cannot hold {operator.kind} with {name} {value}")
        inputs = [-1 if x is None else self._index(x) for x in operator.inputs]
        outputs = [self._index(operator.output)]
        table = f"{_OPTIONS[operator.kind]}Options" if operator.kind in _OPTIONS else None
        code = self._codes.setdefault((operator.kind, version(operator)), len(self._codes))
        return self._table(
            "Operator",
            opcode_index=code,
            inputs=self._numbers(inputs),
            outputs=self._numbers(outputs),
            builtin_options_type=table and getattr(tflite.BuiltinOptions, table),
            builtin_options=table and self._table(table, **operator.options),
        )

    def _index(self, x: Tensor) -> int:
        """Equal constants are one tensor, and equal bytes one buffer."""
        key: Hashable = x
        buffer = 0
        if x.data is not None:
            buffer = self._buffers.setdefault(x.data.tobytes(), len(self._buffers))
            key = (buffer, x.shape, x.dtype, x.quantization)
        if key not in self._indices:
            self._indices[key] = len(self._tensors)
            self._tensors.append(self._tensor(x, buffer))
        return self._indices[key]

    def _tensor(self, x: Tensor, buffer: int) -> int:
        scales = x.quantization and self._table(
            "QuantizationParameters",
            scale=self._numbers(x.quantization.scale, FLOAT32),
            zero_point=self._numbers(x.quantization.zero_point, INT64),
            quantized_dimension=x.quantization.axis,
        )
        return self._table(
            "Tensor",
            shape=self._numbers(x.shape),
            type=getattr(tflite.TensorType, x.dtype.name.upper()),
            buffer=buffer,
            name=self._builder.CreateString(x.name),
            quantization=scales,
            has_rank=True,
        )
