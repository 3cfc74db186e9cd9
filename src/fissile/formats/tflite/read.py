"""Reads a TFLite file into a graph."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fissile.errors import InputError, ModelError, UnsupportedError
from fissile.formats.source import UNNAMED, NeedsData, Resolve, Source, TensorInfo
from fissile.formats.tflite import rules as _rules  # noqa: F401 (fills RULES)
from fissile.formats.tflite.dilation import fold_dilations
from fissile.formats.tflite.model import File, Tensor
from fissile.formats.tflite.registry import RULES
from fissile.formats.tflite.tracer import Tracer
from fissile.ir.graph import Graph
from fissile.ir.op import require
from fissile.ir.types import Shape

_CALLERS = frozenset({"IF", "WHILE", "CALL_ONCE"})


class TFLiteSource(Source):
    """The first subgraph of a file, and those that it calls."""

    def __init__(self, data: bytes) -> None:
        self._data, file = data, File(data)
        used = range(file.subgraph_count if _CALLERS.intersection(file.kinds(0)) else 1)
        if missing := sorted({kind for i in used for kind in file.kinds(i)} - set(RULES)):
            raise UnsupportedError(f"these TFLite ops are not supported: {', '.join(missing)}")
        self._graphs = [fold_dilations(file.subgraph(i)) for i in used]
        main = self._graphs[0]
        require(main.outputs, "the model has no outputs")
        inputs = [main.tensors[i] for i in main.inputs if not main.tensors[i].is_variable]
        self.inputs = {x.name: _declared(x) for x in inputs}
        outputs = {main.tensors[i].name: _declared(main.tensors[i]) for i in main.outputs}
        self._stored = {x.name: x.type.shape for x in inputs}
        self._fixed: Graph | None = None
        if all(-1 not in x.signature for x in inputs):
            # The shapes that a file stores for its outputs can be wrong.
            with suppress(NeedsData):
                self._fixed = self.trace(self._stored)
                for name, info in outputs.items():
                    outputs[name] = replace(info, shape=self._fixed.outputs[name].shape)
        self.outputs = outputs

    def __reduce__(self) -> tuple[object, ...]:
        return TFLiteSource, (self._data,)

    def trace(self, shapes: Mapping[str, Shape], resolve: Resolve | None = None) -> Graph:
        chosen = {name: tuple(shapes[name]) for name in self.inputs}
        if self._fixed is not None and chosen == self._stored:
            return self._fixed
        tracer = Tracer(self._graphs, resolve)
        try:
            with np.errstate(all="ignore"):
                return replace(tracer.model(chosen), io_layout="nhwc")
        except ModelError as error:
            if chosen == self._stored and not tracer.resolved:
                raise
            given = ", ".join(f"{name}={list(shape)}" for name, shape in chosen.items())
            raise InputError(f"the model cannot take {given}\n  {error}") from None


def _declared(x: Tensor) -> TensorInfo:
    shape = tuple(UNNAMED if n < 0 else n for n in x.signature)
    return TensorInfo(shape, x.type.dtype, x.type.quantization)
