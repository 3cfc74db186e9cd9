"""Kernels, by target and op type."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from fissile.ir.graph import Node
from fissile.ir.op import Op
from fissile.ops.elementwise import core_of
from fissile.targets.offer import Offer

Factory: TypeAlias = Callable[[Any], Iterable[Offer]]
"""From a target's own context for one node to what it can offer: nothing, if it does not apply."""
F = TypeVar("F", bound=Factory)

_FACTORIES: dict[tuple[str, type], list[tuple[int, Factory]]] = {}


def kernel(target: str, *ops: type, priority: int = 0) -> Callable[[F], F]:
    """Registers a factory for these ops and their subclasses, with or without an epilogue."""

    def register(factory: F) -> F:
        for op in ops:
            _FACTORIES.setdefault((target, op), []).append((priority, factory))
        return factory

    return register


def factories(target: str, op: Op) -> list[Factory]:
    """Highest priority first."""
    found = [f for kind in type(core_of(op)).__mro__ for f in _FACTORIES.get((target, kind), [])]
    return [factory for _, factory in sorted(found, key=lambda entry: -entry[0])]


class Target(ABC):
    """A place where nodes run."""

    name: str

    @abstractmethod
    def context(self, node: Node) -> object:
        """What this target's factories are given."""

    def offers(self, node: Node) -> list[Offer]:
        """Every way to run `node` here, the usual choice first."""
        context = self.context(node)
        return [offer for factory in factories(self.name, node.op) for offer in factory(context)]
