"""Ops that read or write at indices."""

from __future__ import annotations

from fissile.formats.onnx.registry import rule
from fissile.formats.onnx.tracer import Tracer
from fissile.ir.graph import Value


@rule("Gather")
def gather(b: Tracer, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.gather(x, indices, axis)
