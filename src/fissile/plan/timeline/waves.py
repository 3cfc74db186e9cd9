"""An order in which devices can work at the same time.

Kernels fall into waves. Within a wave, no queue reads what another writes, so the queues can
overlap, provided that they share no bytes of the arena.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby

from fissile.ir.graph import Node
from fissile.ir.op import Control
from fissile.plan.arena import Block
from fissile.plan.timeline.placement import HOST, Placement, writing_kernels


def arrange(
    nodes: Sequence[Node], placements: Mapping[Node, Placement], keeps_order: bool = False
) -> dict[Node, int]:
    """Each node's wave, in execution order. Within a wave, a queue keeps the order of `nodes`.

    A node goes to the first wave that it can, and so may pass others of its queue, unless it
    `keeps_order`.
    """
    queues = {node: placement.queue for node, placement in placements.items()}
    if len(set(queues.values())) <= 1:
        return dict.fromkeys(nodes, 0)
    if any(isinstance(node.op, Control) for node in nodes):
        # Any node may use the symbols that an earlier one binds, so the queues take turns.
        runs = groupby(nodes, queues.get)
        return {node: wave for wave, (_, run) in enumerate(runs) for node in run}
    sources = writing_kernels(nodes)
    reads = {node: [s for x in node.inputs for s in sources.get(x, ())] for node in queues}
    handed_over = {s for node, found in reads.items() for s in found if queues[s] != queues[node]}
    waves: dict[Node, int] = {}
    latest = dict.fromkeys(queues.values(), 0)
    for node, queue in queues.items():
        # Even its own queue goes on in the next wave, so that the other need not wait for that.
        waves[node] = max((waves[s] + (s in handed_over) for s in reads[node]), default=0)
        if keeps_order:
            waves[node] = latest[queue] = max(waves[node], latest[queue])
    kernels = sorted(queues, key=lambda node: (waves[node], queues[node] == HOST, queues[node]))
    last = waves[kernels[-1]] + 1
    producers = {node.output: node for node in nodes}
    order: dict[Node, int] = {}
    for wanted in (*kernels, *nodes):  # an alias comes just before the first kernel that needs it
        pending = [wanted]
        while pending:
            inputs = (producers[x] for x in pending[-1].inputs if x in producers)
            if missing := [source for source in inputs if source not in order]:
                pending += missing
            else:
                order.setdefault(pending.pop(), waves.get(wanted, last))
    return order


def allow_overlap(
    blocks: Sequence[Block], queues: Sequence[set[str]], groups: Sequence[tuple[int, set[str]]]
) -> list[Block]:
    """The blocks, with lifetimes widened to cover all that another queue may run meanwhile.

    `queues` has the queues that use each block. `groups` has each group's wave, and its queue if it
    runs anything.
    """
    spans: list[tuple[int, int]] = []
    for _, run in groupby(groups, lambda group: group[0]):
        own, first = [queue for _, queue in run], len(spans)
        if len(set().union(*own)) > 1:
            spans += [(first, first + len(own) - 1)] * len(own)
        else:
            spans += [(i, i) for i in range(first, first + len(own))]
    return [
        block._replace(
            concurrent=(spans[block.first][0], spans[block.last][1]),
            queue=min(touching) if len(touching) == 1 else None,
        )
        for block, touching in zip(blocks, queues, strict=True)
    ]
