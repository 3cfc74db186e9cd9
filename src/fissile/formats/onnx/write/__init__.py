"""Writes a graph as standard ONNX, in the forms that every runtime takes.

Where a runtime is known to lack a type or to bound an argument, a rule spells the op with others.
"""

from fissile.formats.onnx.write.model import expressible, to_onnx

__all__ = ["expressible", "to_onnx"]
