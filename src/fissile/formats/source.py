"""A model as a user gave it: parsed once, and traced into a graph for each set of sizes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from fissile.ir.graph import Graph
from fissile.ir.types import DType, Quantization, Shape


@dataclass(frozen=True)
class TensorInfo:
    """An input or output as the model declares it. A string stands for a symbolic size."""

    shape: tuple[int | str, ...]
    dtype: DType
    quantization: Quantization | None = None


class Source(ABC):
    """Large constants are made once, so that graphs of all sizes share them (`Constant.key`)."""

    inputs: Mapping[str, TensorInfo]
    """In the file's order, without initializers and states."""
    outputs: Mapping[str, TensorInfo]

    @abstractmethod
    def trace(self, shapes: Mapping[str, Shape]) -> Graph:
        """The graph for these shapes: one for each of `inputs`, already checked against it."""


class GraphSource(Source):
    """A graph that already has its sizes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.inputs = {
            x.name: TensorInfo(x.shape, x.dtype, x.type.quantization)
            for x in graph.inputs
            if x.name not in graph.states
        }
        self.outputs = {
            name: TensorInfo(x.shape, x.dtype, x.type.quantization)
            for name, x in graph.outputs.items()
            if name not in graph.states.values()
        }

    def trace(self, shapes: Mapping[str, Shape]) -> Graph:
        return self._graph
