"""Which target runs each node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fissile.ir.graph import Node
from fissile.targets.offer import Offer
from fissile.targets.registry import Target


@dataclass(frozen=True)
class Placement:
    target: str
    offers: tuple[Offer, ...]
    reason: str


def place(node: Node, preferred: Sequence[Target], available: Sequence[Target]) -> Placement:
    """The node's own device, then the `preferred`, then any. The last must run all ops."""
    asked = [target for target in available if target.name == node.device]
    refused: list[str] = []
    for target in dict.fromkeys([*asked, *preferred, *available]):
        if offers := target.offers(node):
            reasons = [node.reason] if node.reason else []
            if refused:
                types = ", ".join(dict.fromkeys(x.dtype.name for x in node.inputs))
                reasons.append(
                    f"{' and '.join(refused)} has no kernel for this {node.op.name} of {types}"
                )
            elif asked:
                reasons.append(f"placed on {target.name} as asked")
            return Placement(target.name, tuple(offers), "; ".join(reasons))
        refused.append(target.name)
    raise AssertionError(f"no target runs {node.op.name}")
