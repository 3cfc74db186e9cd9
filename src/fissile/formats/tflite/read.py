"""Reads a TFLite file into a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fissile.errors import Error, ModelError, UnsupportedError
from fissile.formats.source import Source, TensorInfo
from fissile.formats.tflite import rules as _rules  # noqa: F401 (fills RULES)
from fissile.formats.tflite.dilation import fold_dilations
from fissile.formats.tflite.model import File, Operator, Subgraph, Tensor
from fissile.formats.tflite.registry import RULES
from fissile.ir.graph import Graph, Value
from fissile.ir.op import Op, require
from fissile.ir.types import FLOAT32, DType, Order, Shape, TensorType
from fissile.ops.builder import Builder
from fissile.ops.quantize import tagged


class TFLiteSource(Source):
    """The first subgraph of a file."""

    def __init__(self, data: bytes) -> None:
        file = File(data)
        if missing := sorted(set(file.kinds(0)) - set(RULES)):
            raise UnsupportedError(f"these TFLite ops are not supported: {', '.join(missing)}")
        self._graph = graph = fold_dilations(file.subgraph(0))
        require(graph.outputs, "the model has no outputs")
        inputs, outputs = ([graph.tensors[i] for i in x] for x in (graph.inputs, graph.outputs))
        self.inputs = {x.name: _declared(x) for x in inputs if not x.is_variable}
        self.outputs = {x.name: _declared(x) for x in outputs}
        self._fixed: Graph | None = None
        if all(-1 not in x.signature for x in inputs):
            # The shapes that a file stores for its outputs can be wrong.
            self._fixed = self.trace({x.name: x.type.shape for x in inputs})
            for name, info in self.outputs.items():
                self.outputs[name] = replace(info, shape=self._fixed.outputs[name].shape)

    def trace(self, shapes: Mapping[str, Shape]) -> Graph:
        fixed = self._fixed
        if fixed is not None and all(shapes.get(x.name, x.shape) == x.shape for x in fixed.inputs):
            return fixed
        with np.errstate(all="ignore"):
            return _Tracer(self._graph).trace(shapes)


def _declared(x: Tensor) -> TensorInfo:
    shape = tuple(f"{x.name}_{axis}" if n < 0 else n for axis, n in enumerate(x.signature))
    return TensorInfo(shape, x.type.dtype, x.type.quantization)


def _computed_as(dtype: DType) -> DType:
    return FLOAT32 if dtype == np.float16 else dtype


class _Tracer(Builder):
    """Applies the rules in the file's order. A node is named after its first output."""

    def __init__(self, graph: Subgraph) -> None:
        super().__init__()
        self._graph = graph
        self._values: dict[int, Value] = {}
        self._bound: set[Value] = set()
        self._variables: list[int] = []

    def trace(self, shapes: Mapping[str, Shape]) -> Graph:
        tensors = self._graph.tensors
        for index in self._graph.inputs:
            x = tensors[index]
            if not x.is_variable:
                type = TensorType(tuple(shapes[x.name]), x.type.dtype, (), x.type.quantization)
                self._values[index] = self.cast(
                    self.add_input(x.name, type), _computed_as(type.dtype)
                )
        for operator in self._graph.operators:
            require(operator.outputs, f"a {operator.kind} has no outputs")
            name = tensors[operator.outputs[0]].name
            try:
                with self.named(name):
                    self._add(operator)
            except Error as error:
                cause = str(error).removeprefix(f"node {name!r}: ")
                kind = UnsupportedError if isinstance(error, UnsupportedError) else ModelError
                raise kind(f"node {name!r} ({operator.kind}): {cause}") from None
            except (ArithmeticError, LookupError, ValueError, MemoryError) as error:
                cause = f"its inputs and options contradict each other ({error})"
                raise ModelError(f"node {name!r} ({operator.kind}): {cause}") from error
        outputs = {
            tensors[i].name: self.cast(self._value(i), tensors[i].type.dtype)
            for i in self._graph.outputs
        }
        states = {tensors[i].name: f"{tensors[i].name}/next" for i in self._variables}
        outputs |= {states[tensors[i].name]: self._values[i] for i in self._variables}
        return self.finish(outputs, states)

    def apply(
        self,
        op: Op,
        *inputs: Value,
        name: str | None = None,
        order: Order | None = None,
        reason: str = "",
    ) -> Value:
        """Leaves the file's name for the last of the nodes that an operator becomes."""
        name = name or "/".join((*self._names, op.name.lower()))
        return super().apply(op, *inputs, name=name, order=order, reason=reason)

    def _value(self, index: int) -> Value:
        if index not in self._values:
            x = self._graph.tensors[index]
            if x.is_variable:
                self._variables.append(index)
                self._values[index] = self.add_input(x.name, x.type)
            elif x.constant is not None:
                self._values[index] = self.add_constant(x.constant, x.type, x.name)
            else:
                require(x.type.size == 0, f"nothing makes tensor {x.name!r} before it is used")
                self._values[index] = self.constant(np.zeros(x.type.shape), x.type.dtype)
        return self._values[index]

    def _add(self, operator: Operator) -> None:
        rule, tensors = RULES[operator.kind], self._graph.tensors
        inputs = [None if i < 0 else self._value(i) for i in operator.inputs]
        declared = [
            replace(tensors[i].type, dtype=_computed_as(tensors[i].type.dtype))
            for i in operator.outputs
        ]
        offered = {
            **operator.options,
            "kind": operator.kind,
            "out": declared[0],
            "outputs": declared,
            "intermediates": [tensors[i].type for i in operator.intermediates],
        }
        keywords = {
            name: offered[name]
            for name, parameter in rule.signature.parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY and name in offered
        }
        try:
            bound = rule.signature.bind(self, *inputs, **keywords)
        except TypeError as error:
            raise ModelError(f"its inputs or options are incomplete ({error})") from None
        for name, given in bound.arguments.items():
            optional = "None" in rule.signature.parameters[name].annotation
            absent = given is None or (isinstance(given, tuple) and None in given)
            require(optional or not absent, f"its input {name!r} is left out")

        made = rule.function(self, *inputs, **keywords)
        results: Sequence[Value] = [made] if isinstance(made, Value) else made
        count = len(results) - len(rule.updates)
        require(count == len(declared), f"it gives {count} outputs, not {len(declared)}")
        for index, value, type in zip(operator.outputs, results, declared, strict=False):
            require(value.dtype == type.dtype, f"it gives {value.dtype}, not {type.dtype}")
            require(index not in self._values, f"{tensors[index].name!r} is made twice")
            if type.quantization is not None and type.dtype.itemsize <= 2:
                value = tagged(self, value, type.quantization)
            if value not in self._bound:
                self.rename(value, tensors[index].name)
            self._values[index] = value
            self._bound.add(value)
        for position, value in zip(rule.updates, results[count:], strict=True):
            index = operator.inputs[position]
            require(tensors[index].is_variable, f"its state {tensors[index].name!r} is no variable")
            self._values[index] = self.reshape(value, tensors[index].type.shape)
