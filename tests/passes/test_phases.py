import numpy as np
import pytest

import fissile
from fissile.api import dispatcher_of
from tests.support.answers import assert_same_outputs
from tests.support.onnx_files import parsed, run_peer


@pytest.mark.parametrize(
    ("filters", "size", "stride", "pads", "is_plain"),
    [
        (1, 32, 8, "0,0", True),
        (2, 10, 5, "3,7", True),
        (3, 6, 6, "0,1", True),
        (1, 9, 6, "1,1", False),
    ],
)
def test_few_filters_with_a_long_stride_become_many(filters, size, stride, pads, is_plain):
    rng = np.random.default_rng(0)
    text = f"""(float[2,18,n] x) => (y) {{
        y = ConvTranspose<strides=[{stride}], pads=[{pads}]>(x, w, bias)
    }}"""
    weights = rng.standard_normal((18, filters, size), "f")
    file = parsed(text, w=weights, bias=np.arange(filters, dtype="f"))
    model = fissile.compile(file, threads=2)
    for length in (20, 2, 33):
        feeds = {"x": rng.standard_normal((2, 18, length), "f")}
        assert_same_outputs(model.run(feeds), run_peer(file, feeds))
    assert dispatcher_of(model).variants().compiled == 1
    assert any("transposed" in step.kernel for step in model.report.steps) != is_plain
