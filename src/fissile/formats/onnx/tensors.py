"""ONNX's element types, and the tensors that a model stores."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from fissile.errors import ModelError, UnsupportedError
from fissile.ir.constant import SMALL_BYTES, Constant
from fissile.ir.types import FLOAT32, Array, DType, TensorType

MAX_CONSTANT_BYTES = 8 << 30
MAX_RANK = 32

_REFUSED = (TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128)
_HALVES = frozenset(
    helper.tensor_dtype_to_np_dtype(code) for code in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
)


def element_type(code: int) -> DType:
    """The NumPy type of a `TensorProto.DataType`. Those that NumPy lacks are from ml_dtypes."""
    if code in _REFUSED:
        name = TensorProto.DataType.Name(code).lower()
        raise UnsupportedError(f"tensors of type {name} are not supported")
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not an ONNX element type") from None


def working_type(dtype: DType) -> DType:
    """The type that is computed in: float32 for the 16-bit floats."""
    return FLOAT32 if dtype in _HALVES else dtype


def is_native(dtype: DType) -> bool:
    """Whether NumPy has this type itself, unlike bfloat16 and the 8-bit and narrower formats."""
    return dtype.isbuiltin != 2


def check_constant_size(type: TensorType, what: str) -> None:
    if type.nbytes > MAX_CONSTANT_BYTES or type.rank > MAX_RANK:
        raise UnsupportedError(
            f"{what} would be a constant {type}\n"
            f"  the limits are {MAX_CONSTANT_BYTES >> 30} GiB and {MAX_RANK} axes"
        )


@dataclass(frozen=True)
class Stored:
    """A tensor from the file, in its working type. Graphs of all sizes share its `constant`."""

    constant: Constant
    type: TensorType

    @staticmethod
    def of(array: Array) -> Stored:
        array = array.astype(working_type(array.dtype), copy=False)
        return Stored(Constant.of(array), TensorType(array.shape, array.dtype))


def read_tensor(tensor: TensorProto, folder: Path | None, raw: memoryview | None = None) -> Stored:
    """`raw` is the tensor's data, if that was left in the file's bytes. It is not copied."""
    dtype = element_type(tensor.data_type)
    stored = _checked_type(tuple(tensor.dims), dtype, tensor.name)
    if tensor.data_location == TensorProto.EXTERNAL:
        raw = _external_data(tensor, folder)
    if raw is None or not is_native(dtype) or stored.nbytes <= SMALL_BYTES:
        return Stored.of(_decode(tensor, raw))
    if len(raw) != stored.nbytes:
        raise ModelError(f"the tensor {tensor.name!r} is {stored}, but has {len(raw)} bytes")
    array = np.frombuffer(raw, dtype.newbyteorder("<")).reshape(stored.shape)
    wide = TensorType(stored.shape, working_type(dtype))
    return Stored(Constant(object(), partial(np.asarray, array, wide.dtype)), wide)


def read_sparse(tensor: SparseTensorProto, folder: Path | None) -> Stored:
    values = read_tensor(tensor.values, folder).constant.array
    indices = read_tensor(tensor.indices, folder).constant.array
    type = _checked_type(tuple(tensor.dims), values.dtype, tensor.values.name)
    dense = np.zeros(type.shape, type.dtype)
    try:
        dense.put(
            np.ravel_multi_index(indices.T, type.shape) if indices.ndim > 1 else indices, values
        )
    except (ValueError, IndexError, TypeError):
        raise ModelError(f"the sparse tensor {tensor.values.name!r} has bad indices") from None
    return Stored.of(dense)


def _checked_type(shape: tuple[int, ...], dtype: DType, name: str) -> TensorType:
    if min(shape, default=0) < 0:
        raise ModelError(f"the tensor {name!r} has a negative size")
    type = TensorType(shape, dtype)
    check_constant_size(type, f"the tensor {name!r}")
    return type


def _decode(tensor: TensorProto, raw: memoryview | None) -> Array:
    name = tensor.name
    if raw is not None:
        tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(raw))
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, IndexError) as error:
        raise ModelError(f"the data of the tensor {name!r} does not suit it: {error}") from None


def _external_data(tensor: TensorProto, folder: Path | None) -> memoryview:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = str(entries.get("location", ""))
    subject = f"the tensor {tensor.name!r} keeps its data in {location!r}"
    if folder is None:
        raise ModelError(f"{subject}\n  give the model as a path, so that the file can be found")
    try:
        path = (folder / location).resolve()
        if not path.is_relative_to(folder.resolve()):
            raise ModelError(f"{subject}, which is outside the model's folder")
        if not path.is_file():
            raise ModelError(f"{subject}, which is not a file beside the model")
        size, offset = path.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if min(offset, length) < 0 or offset + length > size:
            raise ModelError(f"{subject}, which is too short")
        with path.open("rb") as file:
            file.seek(offset)
            return memoryview(file.read(length))
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelError(f"{subject}, which cannot be read: {error}") from None
