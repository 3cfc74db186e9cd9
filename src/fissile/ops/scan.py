"""A recurrence that is too long to unroll."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from fissile.ir.graph import Graph, Value
from fissile.ir.interpret import interpret
from fissile.ir.op import require
from fissile.ir.types import Array, Shape, TensorType
from fissile.ops.composite import Composite

if TYPE_CHECKING:
    from fissile.ops.builder import Builder

T = TypeVar("T", bound=Array | Value)


@dataclass(frozen=True)
class Scan(Composite):
    """Runs `body` for each index of the sequences' first axis.

    The inputs are the first states, the sequences, and then tensors that every step shares. The
    body takes the same, with one item of each sequence, and gives the next states and then its
    items. The result is the outputs at `kept`, flattened and joined: of a state its last value,
    and of an item all of them.
    """

    body: Graph
    states: int
    sequences: int
    kept: tuple[int, ...]

    def shapes(self, steps: int) -> list[Shape]:
        """Of the parts of the result."""
        outputs = list(self.body.outputs.values())
        return [(steps,) * (at >= self.states) + outputs[at].shape for at in self.kept]

    def infer(self, *inputs: TensorType) -> TensorType:
        require(len(inputs) == len(self.body.inputs), "the inputs do not suit the body")
        dtype = list(self.body.outputs.values())[self.kept[0]].dtype
        return TensorType((sum(map(prod, self.shapes(inputs[self.states].shape[0]))),), dtype)

    def evaluate(self, *inputs: Array) -> Array:
        names = [x.name for x in self.body.inputs]

        def step(given: Sequence[Array]) -> list[Array]:
            return list(interpret(self.body, dict(zip(names, given, strict=True))).values())

        parts = self._unrolled(inputs, lambda x, at: x[at, ...], step)
        return np.concatenate([part.ravel() for part in parts])

    def macs(self, *inputs: TensorType) -> int:
        return self.body.macs * inputs[self.states].shape[0]

    def decompose(self, b: Builder, *inputs: Value) -> Value:
        parts = self._unrolled(inputs, b.gather, partial(self._step, b))
        return b.concat([b.reshape(part, (-1,)) for part in parts], 0)

    def _unrolled(
        self,
        inputs: Sequence[T],
        item: Callable[[T, int], T],
        step: Callable[[Sequence[T]], list[T]],
    ) -> list[T]:
        """The parts of the result, before they are flattened."""
        shared = self.states + self.sequences
        states, history = list(inputs[: self.states]), []
        for at in range(inputs[self.states].shape[0]):
            items = [item(x, at) for x in inputs[self.states : shared]]
            results = step((*states, *items, *inputs[shared:]))
            states = results[: self.states]
            history.append(results[self.states :])
        outputs = [*([state] for state in states), *zip(*history, strict=True)]
        return [part for at in self.kept for part in outputs[at]]

    def _step(self, b: Builder, inputs: Sequence[Value]) -> list[Value]:
        new = dict(zip(self.body.inputs, inputs, strict=True))

        def fetch(x: Value) -> Value:
            return new[x] if x.constant is None else b.add_constant(x.constant, x.type, x.name)

        for node in self.body.nodes:
            new[node.output] = b.apply(node.op, *map(fetch, node.inputs))
        return [fetch(x) for x in self.body.outputs.values()]
