"""ONNX's protobuf classes, without the rest of the `onnx` package.

Importing `onnx` imports ml_dtypes, which takes longer than loading ResNet-50 does. So the package
is left until a model needs a function body or a rare element type. Protobuf keeps one class for
each message, so these are the same classes that `onnx` has if it is imported too.
"""

from __future__ import annotations

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "OperatorSetIdProto",
    "SparseTensorProto",
    "TensorProto",
    "ValueInfoProto",
]


def _generated_module() -> ModuleType:
    package = None if "onnx" in sys.modules else find_spec("onnx")
    folders = package.submodule_search_locations if package else None
    spec = PathFinder.find_spec("onnx.onnx_ml_pb2", folders) if folders else None
    if spec is None or spec.loader is None:
        import onnx

        return onnx
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        OperatorSetIdProto,
        SparseTensorProto,
        TensorProto,
        ValueInfoProto,
    )
else:
    _module = _generated_module()
    globals().update({name: getattr(_module, name) for name in __all__})
