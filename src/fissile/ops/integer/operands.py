"""The constant operands of quantised `Map`s: how constructors add them and matchers read them."""

from __future__ import annotations

from typing import Any

import numpy as np

from fissile.ir.constant import Constant
from fissile.ir.graph import Node, Value
from fissile.ir.types import Array, DType, TensorType
from fissile.ops.builder import Builder
from fissile.ops.expression import Expr, Fn, argument, literal


def computed_constant(b: Builder, array: Array) -> Value:
    """A constant that is known by its bytes whatever its size, so that all traces share it."""
    return b.add_constant(Constant.by_contents(array), TensorType(array.shape, array.dtype))


class Operands:
    """Collects the inputs of a `Map` whose per-channel numbers run along `axis`."""

    def __init__(self, b: Builder, x: Value, axis: int | None) -> None:
        self.values = [x]
        self._b = b
        self._shape = [-1 if a == axis else 1 for a in range(x.rank)]

    def tensor(self, x: Value) -> Expr:
        """A further input, with one element for each channel."""
        self.values.append(self._b.reshape(x, self._shape))
        return argument(len(self.values) - 1, x.dtype)

    def numbers(self, values: Any, dtype: DType) -> Expr:
        """A literal if all channels agree, or else a constant input."""
        array = np.asarray(values, dtype).ravel()
        if (array == array[0]).all():
            return literal(array[0], dtype)
        return self.tensor(computed_constant(self._b, array))


def known(node: Node, part: Expr) -> Array | None:
    """The value of a part of a `Map` that is a literal or a constant input."""
    if part.fn is Fn.LITERAL:
        return np.asarray(part.value, part.dtype)
    if part.fn is Fn.ARGUMENT and node.inputs[part.value].constant is not None:
        return np.asarray(node.inputs[part.value].array)
    return None


def is_twin(node: Node, twin: Value) -> bool:
    """Whether a constructor, called again on stand-in inputs, has made the same node."""
    other = twin.producer
    if other is None or other.op != node.op or len(other.inputs) != len(node.inputs):
        return False
    return all(
        theirs.constant is None
        or (ours.constant is not None and np.array_equal(ours.array, theirs.array))
        for ours, theirs in zip(node.inputs, other.inputs, strict=True)
    )
