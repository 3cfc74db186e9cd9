"""Activations change their signedness only where that is free, and no answer changes."""

import numpy as np
import pytest

from fissile.ir.interpret import interpret
from fissile.ir.verify import verify
from fissile.ops.builder import Builder
from fissile.ops.elementwise import Map
from fissile.ops.integer.grid import Grid
from fissile.ops.integer.multipliers import scaled
from fissile.ops.matmul import MatMul
from fissile.passes.fuse import fuse
from fissile.passes.integer.signedness import prefer_signedness
from tests.support.answers import assert_same_outputs
from tests.support.ops import tensor


@pytest.mark.parametrize(("stored", "wanted"), [("int8", "uint8"), ("uint8", "int8")])
def test_only_tensors_between_maps_and_products_change(stored, wanted):
    b, rng, limits = Builder(), np.random.default_rng(0), np.iinfo(stored)
    grid = Grid(np.dtype(stored), 0.5, limits.min + 100, limits.min, limits.max)

    def layer(x):
        sums = b.apply(MatMul(grid.zero), x, b.constant(tensor(rng, (8, 8), "int8"), "int8"))
        return b.map(lambda v: grid.store(scaled(v, 0.004)), sums, quantization=grid.quantization)

    first = layer(b.input("x", (8, 8), stored))
    residual = b.map(lambda x, y: grid.store(grid.centre(x) + grid.centre(y)), layer(first), first)
    turned = b.transpose(layer(residual), (1, 0))
    graph = fuse(b.build(layer(turned)), lambda node: not isinstance(node.op, Map))
    changed = prefer_signedness(graph, np.dtype(wanted))
    verify(changed)
    assert [node.output.dtype for node in changed.nodes] == [wanted, wanted, *[stored] * 3]
    zero = changed.nodes[0].output.type.quantization.zero_point
    assert zero == (np.iinfo(wanted).min + 100,) == (changed.nodes[1].op.core.input_zero,)
    feeds = {"x": tensor(rng, (8, 8), stored)}
    assert_same_outputs(interpret(changed, feeds), interpret(graph, feeds))
