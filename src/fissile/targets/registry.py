"""Targets by name, and their kernels by op type."""

from __future__ import annotations

import importlib
import pkgutil
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from fissile import targets
from fissile.errors import DeviceError, InputError
from fissile.ir.graph import Node
from fissile.ir.op import Op
from fissile.ir.size import depends_on_data
from fissile.ir.substitute import sizes_in, specialised
from fissile.ir.types import Array
from fissile.ops.elementwise import Fused, core_of
from fissile.plugins import load_plugins
from fissile.targets.offer import Offer
from fissile.targets.work import Run, Runner, Store, Work

if TYPE_CHECKING:
    from fissile.targets.cpu.machine import Machine

Factory: TypeAlias = Callable[[Any], Iterable[Offer]]
"""A function from a target's context for one node to its offers, of which there may be none."""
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
    """The factories that are registered for an op on a target, highest priority first."""
    found = [f for kind in type(core_of(op)).__mro__ for f in _FACTORIES.get((target, kind), [])]
    return [factory for _, factory in sorted(found, key=lambda entry: -entry[0])]


@dataclass(frozen=True)
class Setting:
    """The machine and the options of the compilation that opens a target."""

    machine: Machine
    threads: int = 1
    precision: str = "f32"
    """With "bf16", the weights of products and convolutions may be rounded to it."""
    has_open_sizes: bool = False
    """Whether the model will be planned for other sizes too, which should find their code ready."""


@dataclass(frozen=True)
class DeviceMemory:
    """The limits of a device that holds the arena and each of the caller's tensors as a buffer."""

    largest_buffer: int
    own_bytes: int | None
    """The size of the memory that keeps their twins. None if the device works in the host's."""


class Target:
    """A device or library that runs nodes.

    By default its kernel factories are given the node, and the `code` that they offer is a function
    from NumPy arrays (the inputs that are not packed, then the bytes of each weight) to the result.
    """

    name: str
    """The name that kernels are registered under. An instance's may have a suffix: "opencl:1"."""
    description = ""
    concurrent: ClassVar[bool] = True
    """Whether the target works beside the CPU. If not, both use the caller's thread in turn."""
    fuses: ClassVar[bool] = False
    """Whether elementwise nodes should become the epilogues of its kernels."""
    takes_symbols: ClassVar[bool] = False
    """Whether fissile's own kernels for it understand symbolic sizes."""
    automatic: ClassVar[bool] = False
    """Whether `split="auto"` may use it without its being named."""

    @classmethod
    def open(cls, argument: str, setting: Setting) -> Target:
        """Opens the device that the text after a name's colon picks, or raises `DeviceError`."""
        if argument:
            raise DeviceError(f"{cls.name} takes nothing after a colon")
        return cls()

    @classmethod
    def present(cls) -> dict[str, str]:
        """The target's devices on this machine: each one's name, with a description."""
        return {cls.name: cls.description}

    def context(self, node: Node) -> object:
        """What this target's factories are given."""
        return node

    def offers(self, node: Node) -> list[Offer]:
        """Every way to run `node` here, the usual choice first."""
        found = (
            x for factory in factories(type(self).name, node.op) for x in self._ask(factory, node)
        )
        return [offer for offer in found if offer.epilogue or not isinstance(node.op, Fused)]

    def _ask(self, factory: Factory, node: Node) -> Iterable[Offer]:
        """A factory that knows only integers gets the examples, and guards that say so."""
        knows_symbols = self.takes_symbols and factory.__module__.startswith("fissile.")
        if knows_symbols or not (sizes := sizes_in((node.op, node.types, node.output.type))):
            return factory(self.context(node))
        if depends_on_data(*sizes) and not self.takes_symbols:
            return ()
        inputs = tuple(replace(x, type=specialised(x.type)) for x in node.inputs)
        output = replace(node.output, type=specialised(node.output.type))
        return factory(
            self.context(Node(specialised(node.op), inputs, output, node.names, node.device))
        )

    def cycles(self, offer: Offer) -> float:
        """How long an offer takes on the whole device, in cycles of the host."""
        return offer.cycles

    def transfer_cycles(self, nbytes: int) -> float:
        """The time to move a tensor to or from this target, including the wait for it."""
        return 1e5 if self.concurrent else 0

    def memory(self) -> DeviceMemory | None:
        """The limits that plans must keep to, if the target has any."""
        return None

    def link(self, works: Sequence[Work], weights: Sequence[Array], store: Store) -> list[Runner]:
        """Makes each of a program's segments on this target ready to run."""
        return [partial(_call_functions, work, weights) for work in works]


def _call_functions(work: Work, weights: Sequence[Array], run: Run) -> None:
    for position, call in enumerate(work.calls):
        began, function = time.perf_counter(), call.offer.code
        assert callable(function), "the offer's code is not a function"
        inputs = [x.view(run.memories, weights) for x in call.inputs if x is not None]
        try:
            with np.errstate(all="ignore"):
                result = function(*inputs, *(weights[i] for i in call.weights))
                call.output.view(run.memories)[...] = result
        except InputError as error:
            raise InputError(f"node {call.node.name!r}: {error}") from None
        if run.finished is not None:
            run.finished(position, time.perf_counter() - began)


T = TypeVar("T", bound=type[Target])
_TARGETS: dict[str, type[Target]] = {}


def target(kind: T) -> T:
    """Registers a subclass of `Target` under its `name`."""
    name = getattr(kind, "name", "")
    if not name.replace("-", "_").isidentifier():
        raise InputError(f"a target's name must be one word, not {name!r}")
    if _TARGETS.setdefault(name, kind) is not kind:
        raise InputError(f"there is a target called {name!r} already")
    return kind


def all_targets() -> list[type[Target]]:
    """Every target. Each package beside this module registers its own in its `target` module."""
    for module in pkgutil.iter_modules(targets.__path__):
        importlib.import_module(f"{targets.__name__}.{module.name}" + ".target" * module.ispkg)
    load_plugins()
    return sorted(_TARGETS.values(), key=lambda kind: (kind.concurrent, kind.name))


def present_devices() -> dict[str, str]:
    return {name: text for kind in all_targets() for name, text in kind.present().items()}


def automatic_devices() -> list[str]:
    return [name for kind in all_targets() if kind.automatic for name in kind.present()]


def open_target(name: str, setting: Setting) -> Target:
    load_plugins()
    prefix, _, argument = name.partition(":")
    if prefix not in _TARGETS:
        all_targets()
    why = ""
    if prefix in _TARGETS:
        try:
            opened = _TARGETS[prefix].open(argument, setting)
        except DeviceError as error:
            why = f"\n  {error}"
        else:
            opened.name = name
            return opened
    raise DeviceError(f"there is no device {name!r}; there are {', '.join(present_devices())}{why}")
