"""fissile: an inference compiler that cuts networks to fit, and generates their kernels."""

from importlib import import_module
from typing import TYPE_CHECKING

from fissile.errors import (
    BudgetError,
    DeviceError,
    Error,
    InputError,
    ModelError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from fissile.api import compile, read
    from fissile.ir.graph import Graph
    from fissile.ops.builder import Builder
    from fissile.passes.split import Split
    from fissile.rewriting import rewrite, write

__all__ = [
    "BudgetError",
    "Builder",
    "DeviceError",
    "Error",
    "Graph",
    "InputError",
    "ModelError",
    "Split",
    "UnsupportedError",
    "compile",
    "read",
    "rewrite",
    "write",
]

# Imported on first use, so that `fissile --help` does not wait for NumPy and LLVM.
_HOMES = {
    "Builder": "ops.builder",
    "Graph": "ir.graph",
    "Split": "passes.split",
    "rewrite": "rewriting",
    "write": "rewriting",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'fissile' has no attribute {name!r}")
        return getattr(import_module(f"fissile.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
