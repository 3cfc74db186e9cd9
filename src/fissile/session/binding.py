"""`IOBinding`: the memory that a run reads its inputs from, and writes its outputs into."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from fissile.ir.types import Array
from fissile.session.errors import InvalidArgument
from fissile.session.refusals import refused_method
from fissile.session.values import OrtValue, numpy_type, require_cpu

if TYPE_CHECKING:
    from fissile.session.inference import InferenceSession


class IOBinding:
    """Nothing is copied, so memory that is bound by its address must outlive the binding."""

    def __init__(self, session: InferenceSession) -> None:
        takes = (*session.get_inputs(), *session.get_overridable_initializers())
        self._names = {"input": [x.name for x in takes]}
        self._names["output"] = [x.name for x in session.get_outputs()]
        self._inputs: dict[str, Array | OrtValue] = {}
        self._outputs: dict[str, Array | None] = {}
        """None for those that each run allocates."""
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array | OrtValue) -> None:
        value = arr_on_cpu if isinstance(arr_on_cpu, OrtValue) else np.asarray(arr_on_cpu)
        self._inputs[self._checked("input", name)] = value

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, shape, element_type))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            return self._bind_output(name, None)
        if element_type is None or shape is None:
            raise InvalidArgument(f"the memory for {name!r} needs an element_type and a shape")
        return self._bind_output(name, _array_at(buffer_ptr, shape, element_type))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_output(name, ortvalue._memory())

    def _bind_output(self, name: str, array: Array | None) -> None:
        self._outputs[self._checked("output", name)] = array
        self._results.pop(name, None)

    def _checked(self, role: str, name: str) -> str:
        if name not in self._names[role]:
            known = ", ".join(map(repr, self._names[role]))
            raise InvalidArgument(f"there is no {role} {name!r}. The model has {known}")
        return name

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        values = []
        for name, bound in self._outputs.items():
            if name in self._results:
                values.append(self._results[name])
            elif bound is not None:
                values.append(OrtValue(bound))
            else:
                raise InvalidArgument(f"the output {name!r} has no value until the model has run")
        return values

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value.numpy().copy() for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """The processor's memory is always up to date."""

    synchronize_outputs = synchronize_inputs
    get_outputs_as_ortvaluevector = refused_method("get_outputs_as_ortvaluevector")

    def _run(
        self, run: Callable[[list[str], Mapping[str, Array], Mapping[str, Array]], dict[str, Array]]
    ) -> None:
        """`run` takes the outputs' names, the inputs, and the arrays to write into."""
        if not self._outputs:
            raise InvalidArgument("no output is bound")
        inputs = {name: np.asarray(x) for name, x in self._inputs.items()}
        bound = {name: x for name, x in self._outputs.items() if x is not None}
        # An output that lies over an input, as a state often does, is written after the run.
        late = {
            name: x
            for name, x in bound.items()
            if any(np.may_share_memory(x, fed) for fed in inputs.values())
        }
        spare = {name: np.empty_like(x) for name, x in late.items()}
        results = run(list(self._outputs), inputs, bound | spare)
        for name, array in late.items():
            array[...] = spare[name]
        self._results = {name: OrtValue(x) for name, x in (results | late).items()}


SessionIOBinding = IOBinding


def _array_at(address: int, shape: Sequence[int], element_type: Any) -> Array:
    dtype, sizes = numpy_type(element_type), tuple(map(int, shape))
    nbytes = prod(sizes) * dtype.itemsize
    if min(sizes, default=0) < 0 or (address <= 0 and nbytes):
        raise InvalidArgument(f"no tensor of the shape {list(sizes)} lies at the address {address}")
    if not nbytes:
        return np.empty(sizes, dtype)
    memory = memoryview((ctypes.c_char * nbytes).from_address(address))
    return np.frombuffer(memory, dtype).reshape(sizes)
