"""Takes apart a product that has fewer groups than a split has pieces, so each group can be cut."""

from __future__ import annotations

from fissile.ir.access import Blocks, Interval, whole, with_interval
from fissile.ir.graph import Graph, Node, Value
from fissile.ops.views import Slice
from fissile.ops.visitor import Rewriter, visit
from fissile.passes.split.axes import IMAGE_AXES, links
from fissile.passes.split.plan import chosen_nodes
from fissile.passes.split.request import Split


def separate_groups(graph: Graph, split: Split) -> Graph:
    if split.axis in IMAGE_AXES:
        return graph
    found = {node: rule for node in chosen_nodes(graph, split) if (rule := _too_few(node, split))}
    if not found:
        return graph
    return visit(graph, lambda b, node: _by_group(b, node, found[node]) if node in found else None)


def _too_few(node: Node, split: Split) -> Blocks | None:
    for link in links(node) if node.macs else ():
        if isinstance(link.rule, Blocks):
            width = link.rule.inputs if split.axis == "cin" else link.rule.outputs
            if link.extent // link.rule.inputs < len(split.shares) <= width:
                return link.rule
    return None


def _by_group(b: Rewriter, node: Node, groups: Blocks) -> Value:
    shape, results = node.output.shape, []
    for start in range(0, shape[groups.axis], groups.outputs):
        region = with_interval(whole(shape), groups.axis, Interval(start, start + groups.outputs))
        reads = zip(node.inputs, node.reads(region), strict=True)
        inputs = [b.apply(Slice.of(read), b[x]) for x, read in reads]
        results.append(b.apply(node.op.restrict(region, node.types), *inputs))
    return b.concat(results, groups.axis)
