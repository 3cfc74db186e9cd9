"""What a model's plans for other sizes chose, so that the next has less to choose."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from fissile.ir.graph import Graph, Node
from fissile.ir.types import Shape
from fissile.plan.groups.cost import Resources
from fissile.plan.groups.stream import Schedule
from fissile.plan.timeline.flow import Flow
from fissile.plan.timeline.placement import Placement


@dataclass
class Precedents:
    """Nodes are known by the names of their results."""

    _shapes: dict[str, Shape] = field(default_factory=dict)
    _changing: dict[str, frozenset[int]] = field(default_factory=dict)
    _kernels: dict[str, str] = field(default_factory=dict)
    _groups: dict[object, Mapping[str, int]] = field(default_factory=dict)

    def changing(self, graph: Graph) -> dict[str, frozenset[int]]:
        """The axes that have had another size, in this graph or in an earlier one."""
        for x in (*graph.inputs, *(node.output for node in graph.nodes)):
            first = self._shapes.setdefault(x.name, x.shape)
            if first != x.shape and len(first) == x.rank:
                axes = {axis for axis in range(x.rank) if first[axis] != x.shape[axis]}
                self._changing[x.name] = self._changing.get(x.name, frozenset()) | axes
        return dict(self._changing)

    def narrowed(
        self, node: Node, placement: Placement, changing: frozenset[int], resources: Resources
    ) -> Placement:
        """With only the kernel that the node had before, whose code and weights exist."""
        offers = placement.offers
        if len(offers) == 1 or not changing:
            return placement
        known = self._kernels.get(node.output.name)
        offer = next((offer for offer in offers if offer.name == known), None)
        if offer is None:
            # The choice will stand for larger images too, where only arithmetic counts.
            fewest = min(offers, key=lambda offer: offer.cycles)
            offer = resources.quickest(offers) if changing == {0} else fewest
            self._kernels[node.output.name] = offer.name
        return replace(placement, offers=(offer,))

    def groups(self, flow: Flow) -> Mapping[str, int] | None:
        """If a plan of about this size was made: how many units each group had, by its last."""
        return self._groups.get(_likeness(flow))

    def record(self, flow: Flow, schedules: Iterable[Schedule]) -> None:
        lengths = {flow.units[s.last].node.output.name: len(s.paces) for s in schedules}
        self._groups.setdefault(_likeness(flow), lengths)


def _likeness(flow: Flow) -> object:
    """Equal for the same nodes, at sizes that are within a factor of two."""
    outputs = [unit.node.output for unit in flow.units]
    return tuple(x.name for x in outputs), sum(x.type.size for x in outputs).bit_length()
