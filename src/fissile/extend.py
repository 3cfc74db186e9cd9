"""For other packages: adds ops with their ONNX rules, kernels and targets.

A package names the module that makes these calls in the entry-point group "fissile.extensions",
and fissile imports it before it reads or compiles a model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from fissile.formats.onnx.registry import rule as onnx_rule
from fissile.ir.access import Access, Reduced, Whole, Window
from fissile.ir.graph import Node, Value
from fissile.ir.op import Op, require
from fissile.ir.types import TensorType
from fissile.ops.composite import Composite
from fissile.ops.conv import Conv, ConvTranspose
from fissile.ops.elementwise import Map
from fissile.ops.expression import Fn
from fissile.ops.matmul import MatMul
from fissile.ops.pool import AveragePool, MaxPool
from fissile.ops.reduce import Reduce
from fissile.targets import registry
from fissile.targets.cpu.frame import Frame, Kernel
from fissile.targets.offer import Axes, Offer, Weights
from fissile.targets.registry import Factory, Target, target

__all__ = [
    "Access",
    "AveragePool",
    "Axes",
    "Composite",
    "Conv",
    "ConvTranspose",
    "Fn",
    "Frame",
    "Kernel",
    "Map",
    "MatMul",
    "MaxPool",
    "Node",
    "Offer",
    "Op",
    "Reduce",
    "Reduced",
    "Target",
    "TensorType",
    "Value",
    "Weights",
    "Whole",
    "Window",
    "kernel",
    "onnx_rule",
    "require",
    "target",
    "whole_offer",
]

F = TypeVar("F", bound=Factory)


def kernel(target: str, *ops: type[Op], epilogue: bool = False) -> Callable[[F], F]:
    """Registers a function that yields the `Offer`s of `target` for nodes of these ops.

    With `epilogue`, its kernels must apply the map that may have been fused onto their node.
    Without it they are never given such a node.
    """

    def register(factory: F) -> F:
        def offers(context: Any) -> Iterator[Offer]:
            return (replace(offer, epilogue=epilogue) for offer in factory(context))

        registry.kernel(target, *ops, priority=1000)(offers)
        return factory

    return register


def whole_offer(node: Node, name: str, function: Callable[..., Any], cycles: float) -> Offer:
    """For a target of your own: `function` takes the node's inputs, and returns all its result."""
    return Offer(name, function, cycles, (0,) * node.output.rank, Axes())
