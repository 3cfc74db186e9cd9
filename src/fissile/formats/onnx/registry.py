"""The rules that turn ONNX's ops into core ops.

A rule takes the tracer, then the node's inputs (None for one that is left out), then its attributes
as keyword-only arguments, and returns its output or a sequence of them. Lists arrive as tuples,
strings as `str`, tensors as `Stored` and graphs as `Body`. A node with an attribute that its rule
does not name is refused.
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TypeAlias, TypeVar

from fissile.ir.graph import Value
from fissile.plugins import load_plugins

NEWEST_OPSET = 29
MICROSOFT = "com.microsoft"

Function: TypeAlias = Callable[..., Value | Sequence[object]]
F = TypeVar("F", bound=Function)


@dataclass(frozen=True)
class Rule:
    """What an op means from opset `since` until its next rule."""

    function: Function
    since: int

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())[1:]

    @cached_property
    def attributes(self) -> Mapping[str, bool]:
        """The attributes that it understands, and whether each is required."""
        return {p.name: p.default is p.empty for p in self._parameters if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def single_values(self) -> Mapping[str, tuple[type, ...]]:
        """The attributes that are one number or string, with the types that each may have."""
        kinds = {"int": (int,), "float": (int, float), "str": (str,)}
        named = {p.name: str(p.annotation).removesuffix(" | None") for p in self._parameters}
        return {name: kinds[named[name]] for name in self.attributes if named[name] in kinds}

    @cached_property
    def required_inputs(self) -> list[int]:
        """The positions of the inputs that may not be left out."""
        return [
            position
            for position, p in enumerate(self._parameters)
            if p.kind is p.POSITIONAL_OR_KEYWORD
            and p.default is p.empty
            and "None" not in str(p.annotation)
        ]

    @cached_property
    def most_inputs(self) -> float:
        kinds = [p.kind for p in self._parameters]
        if inspect.Parameter.VAR_POSITIONAL in kinds:
            return float("inf")
        return kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)


_RULES: dict[tuple[str, str], list[Rule]] = {}


def rule(op_type: str, *, since: int = 1, domain: str = "") -> Callable[[F], F]:
    """Registers the meaning of `op_type` from opset `since` of its domain on."""

    def register(function: F) -> F:
        versions = _RULES.setdefault((domain, op_type), [])
        versions.append(Rule(function, since))
        versions.sort(key=lambda version: version.since)
        return function

    return register


def find_rule(domain: str, op_type: str, opset: int) -> Rule | None:
    versions = all_rules().get((domain, op_type), ())
    return next((version for version in reversed(versions) if version.since <= opset), None)


@cache
def all_rules() -> Mapping[tuple[str, str], Sequence[Rule]]:
    """Every rule, by domain and op. Each module of the `rules` package registers its own."""
    package = importlib.import_module("fissile.formats.onnx.rules")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    load_plugins()
    return _RULES
