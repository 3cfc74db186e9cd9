"""`OrtValue`: a tensor in the processor's memory, which it shares with a NumPy array."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from fissile.ir.types import Array, DType
from fissile.runtime.caches import prefix_of
from fissile.session.environment import OrtMemoryInfo
from fissile.session.errors import InvalidArgument
from fissile.session.refusals import refuse, refused_method
from fissile.system import address

_ELEMENT_NAMES = {"float32": "float", "float64": "double"}


def type_name(dtype: DType) -> str:
    """As ONNX writes it, such as "tensor(float)"."""
    return f"tensor({_ELEMENT_NAMES.get(dtype.name, dtype.name.replace('_', ''))})"


def numpy_type(element_type: Any) -> DType:
    """From a NumPy type, or from ONNX's number for one."""
    try:
        if isinstance(element_type, Integral):
            from onnx import helper

            element_type = helper.tensor_dtype_to_np_dtype(int(element_type))
        dtype: DType = np.dtype(element_type)
    except (KeyError, TypeError):
        raise InvalidArgument(f"{element_type!r} is not an element type") from None
    if dtype.kind in "OSU":
        refuse("tensor of strings or objects")
    return dtype


def require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        refuse(f"device {device_type!r}", "keep the tensors on 'cpu'")


class OrtDevice:
    """The processor, which is the only device that a session has."""

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        require_cpu(ort_device_name)
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    device_type = device_vendor_id = device_mem_type = device_id


class OrtValue:
    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Only an array that is not contiguous is copied."""
        require_cpu(device_type)
        array = np.asarray(numpy_obj, order="C")
        numpy_type(array.dtype)
        return cls(array)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The same bytes as another type of the same size, such as bfloat16."""
        if (dtype := numpy_type(onnx_element_type)).itemsize != data.itemsize:
            raise InvalidArgument(f"an array of {data.dtype} cannot be viewed as {dtype}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        require_cpu(device_type)
        if min(shape, default=0) < 0:
            raise InvalidArgument(f"the shape {list(shape)} has a negative size")
        return cls(np.zeros(shape, numpy_type(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        try:
            return cls.ortvalue_from_numpy(np.from_dlpack(data))
        except (AttributeError, BufferError, RuntimeError) as error:
            raise InvalidArgument(f"from_dlpack needs a tensor on the CPU: {error}") from None

    def numpy(self) -> Array:
        return self._array

    def _memory(self) -> Array:
        """The array, for use by address. A cache that grows in place is copied out first, since it
        is strided and shares its rows with older values."""
        if prefix_of(self._array) and not self._array.flags.writeable:
            self._array = self._array.copy()
        return self._array

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __dlpack__(self, **keywords: Any) -> object:
        return self._memory().__dlpack__(**keywords)

    def __dlpack_device__(self) -> object:
        return self._array.__dlpack_device__()

    def update_inplace(self, data: Array | OrtValue) -> None:
        new, old = np.asarray(data), self._memory()
        if (new.size, new.dtype) != (old.size, old.dtype) or not old.flags.writeable:
            raise InvalidArgument(
                f"update_inplace needs {old.size} elements of {old.dtype}, and a writeable value"
            )
        old[...] = new.reshape(old.shape)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_ptr(self) -> int:
        return address(self._memory())

    def data_type(self) -> str:
        return type_name(self._array.dtype)

    def element_type(self) -> int:
        from onnx import helper

        return int(helper.np_dtype_to_tensor_dtype(self._array.dtype))

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    has_value, is_tensor_sequence = is_tensor, is_sparse_tensor
    as_sparse_tensor = refused_method("as_sparse_tensor")
    ort_value_from_sparse_tensor = refused_method("ort_value_from_sparse_tensor")
