"""A graph as bytes, so that workers need neither the model's file nor its reader."""

from __future__ import annotations

import io
import pickle
from functools import cached_property
from typing import Any

from fissile.ir.graph import Graph
from fissile.ir.op import Op
from fissile.ops.resize import Sampling


def unpack(parcel: bytes) -> Graph:
    graph: Graph = pickle.loads(parcel)
    return graph


def pack(graph: Graph) -> bytes:
    """Without what ops have cached, so that a model has the same bytes each time it is packed."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, thing: object) -> Any:
            if not isinstance(thing, Op | Sampling):
                return super().reducer_override(thing)
            kind = type(thing)
            state = {
                name: value
                for name, value in vars(thing).items()
                if not isinstance(getattr(kind, name, None), cached_property)
            }
            return object.__new__, (kind,), state

    stream = io.BytesIO()
    Pickler(stream).dump(graph)
    return stream.getvalue()
