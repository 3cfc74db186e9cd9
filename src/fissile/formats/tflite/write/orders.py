"""The orders in which TFLite's operators take and give their tensors."""

from __future__ import annotations

from typing import NamedTuple

from fissile.formats.tflite.write.emitter import with_last
from fissile.formats.tflite.write.products import is_fully_connected
from fissile.ir.graph import Node
from fissile.ir.types import Order, channels_last
from fissile.ops.integer.resize import IntegerBilinear
from fissile.ops.integer.softmax import IntegerSoftmax
from fissile.ops.matmul import MatMul
from fissile.ops.move import DepthToSpace, SpaceToDepth
from fissile.ops.resize import Resize
from fissile.ops.softmax import Softmax
from fissile.ops.window import Sliding


class Orders(NamedTuple):
    """What the inputs that are not constant, and the output, must all have."""

    order: Order
    only_innermost: bool = False
    """Whether the other axes may lie in any order, as long as input and output agree."""


def needed_orders(node: Node) -> Orders | None:
    """None for a node that can be written in any order."""
    op, rank = node.op, node.output.rank
    row_major = tuple(range(rank))
    match op:
        case Sliding() | DepthToSpace() | SpaceToDepth() | IntegerBilinear():
            return Orders(channels_last(rank))
        case Resize(axes=(None, None, _, _)):
            return Orders(channels_last(rank))
        case MatMul():
            return Orders(row_major, is_fully_connected(node))
        case Softmax(axes=(axis,)) | IntegerSoftmax(axis=axis):
            return Orders(with_last(row_major, axis), only_innermost=True)
    return None
