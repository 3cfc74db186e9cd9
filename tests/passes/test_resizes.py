import numpy as np
import pytest

import fissile
from fissile.ir.interpret import interpret
from fissile.ops.builder import Builder
from fissile.ops.resize import Coordinates, Interpolation, Resize, Sampling
from tests.support.graphs import feeds_for
from tests.support.running import run_poisoned


@pytest.mark.parametrize("channels", [3, 20])
@pytest.mark.parametrize(
    ("how", "antialias", "size", "steps"),
    [
        (Interpolation.CUBIC, False, (40, 51), 2),
        (Interpolation.LINEAR, True, (5, 9), 2),
        (Interpolation.LINEAR, False, (40, 51), 1),
    ],
)
def test_a_planar_image_is_resized_as_it_lies_and_by_axes_if_taps_are_many(
    how, antialias, size, steps, channels
):
    b = Builder()
    x = b.input("x", (2, channels, 17, 23))
    axes = [
        Sampling.to_size(n, m, how, Coordinates.HALF_PIXEL, antialias=antialias)
        for n, m in zip(x.shape[2:], size, strict=True)
    ]
    graph = b.build({"y": b.apply(Resize((None, None, *axes)), x)})
    model, feeds = fissile.compile(graph, threads=2), feeds_for(graph)
    assert [step.kernel for step in model.report.steps] == ["resize blended"] * steps
    found = run_poisoned(model, feeds)
    np.testing.assert_allclose(found["y"], interpret(graph, feeds)["y"], atol=1e-5)
