"""The memory orders that the CPU kernels ask of the layout pass. They are correct in any order."""

from __future__ import annotations

from dataclasses import replace

from fissile.ir.graph import Node, Value
from fissile.ir.op import Control
from fissile.ir.size import typical
from fissile.ir.types import channels_last
from fissile.ops.attention import Attention
from fissile.ops.blocks import BlockReduce
from fissile.ops.control import Result
from fissile.ops.conv import Conv, Convolution
from fissile.ops.elementwise import Fused, core_of
from fissile.ops.integer.resize import IntegerBilinear
from fissile.ops.integer.sums import RunningSum
from fissile.ops.matmul import MatMul
from fissile.ops.move import DepthToSpace, Gather, SpaceToDepth
from fissile.ops.narrow import NarrowGather, NarrowMatMul
from fissile.ops.pool import Pool
from fissile.ops.recurrent import FEATURES, Recurrent
from fissile.ops.resize import Resize
from fissile.passes.layout.demand import ANY, Demand, Want

ALONG_CHANNELS = (Convolution, Pool, Resize, IntegerBilinear, DepthToSpace, SpaceToDepth)
FEW_CHANNELS = 4
"""Up to this many channels are read or written one by one, so their order does not matter."""
_BY_ELEMENTS = 4
"""What it costs, in copies, to gather a table's rows element by element and not by vectors."""


def demands(node: Node) -> Demand | None:
    """What a node's kernel wants. The kernels that are not named here run in any order."""
    op = core_of(node.op)
    arity = node.op.arity if isinstance(node.op, Fused) else len(node.inputs)
    extras = len(node.inputs) - arity
    if isinstance(op, Control):
        return Demand((Want(),) * arity, Want())
    if isinstance(op, Result):
        return Demand((ANY,), Want())
    if isinstance(op, Attention):
        last = node.output.rank - 1
        rows, keys = Want(innermost=(last,)), Want(innermost=(last, last - 1))
        return Demand((ANY, keys, keys, *[rows] * (arity - 3), *[None] * extras), rows)
    if isinstance(op, MatMul):
        last = node.output.rank - 1
        right = ANY if node.inputs[1].constant else Want(innermost=(last, last - 1))
        return Demand((ANY, right, *[None] * extras), Want(innermost=(last,)))
    if isinstance(op, NarrowMatMul | NarrowGather):
        return Demand((*[ANY] * arity, *[None] * extras), Want(innermost=(node.output.rank - 1,)))
    if isinstance(op, Recurrent):
        inputs = [ANY if x.constant else Want(innermost=(x.rank - 1,)) for x in node.inputs]
        return Demand(tuple(inputs), Want(innermost=(FEATURES,)))
    if op == Gather(0) and node.inputs[0].rank == 2:
        table, indices = node.inputs[:2]
        reads = typical(indices.type.size) / max(typical(table.shape[0]), 1)
        rows = Want(innermost=(1,), penalty=_BY_ELEMENTS * reads)
        result = Want(innermost=(indices.rank,), penalty=_BY_ELEMENTS)
        return Demand((rows, ANY, *[None] * extras), result)
    is_by_pixels = isinstance(op, RunningSum) or (isinstance(op, BlockReduce) and op.is_by_pixels)
    if not (isinstance(op, ALONG_CHANNELS) or is_by_pixels) or node.output.rank < 3:
        return None
    order = channels_last(node.output.rank)
    channels = Want(order, innermost=(1,))
    dense = isinstance(op, Conv) and op.groups == 1 and node.inputs[0].dtype.kind == "f"
    source: Want | None = ANY if dense and node.inputs[0].shape[1] <= FEW_CHANNELS else channels
    if isinstance(op, Resize) and node.inputs[0].dtype.kind == "f":
        # Vectors may run along a row too, which is slower, but quicker than a transpose.
        source, channels = None, replace(channels, penalty=0.5)
    weights = [_weights(x) for x in node.inputs[1:arity]]
    few_outputs = isinstance(op, Conv | Resize) and node.output.shape[1] <= FEW_CHANNELS
    if few_outputs or isinstance(op, DepthToSpace):
        operands = [ANY if x.constant is None else None for x in node.inputs[arity:]]
        return Demand((source, *weights, *operands), Want(order, penalty=0))
    return Demand((source, *weights, *[None] * extras), channels)


def _weights(w: Value) -> Want:
    """Constant weights are packed beforehand. Others are read a vector of filters at a time."""
    if w.constant is not None or w.dtype.kind != "f":
        return ANY
    return Want((*range(2, w.rank), 1, 0), innermost=(0,))
