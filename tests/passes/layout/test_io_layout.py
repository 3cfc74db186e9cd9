import pytest

import fissile
from fissile.ir.interpret import interpret
from fissile.ops.builder import Builder
from tests.support.answers import assert_same, assert_same_outputs
from tests.support.tangles import noise, op_names
from tests.support.tflite_files import FileBuilder
from tests.support.tflite_written import run_as_tflite
from tests.support.written import run_written

NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def shapes(graph):
    return [x.shape for x in (*graph.inputs, *graph.outputs.values())]


@pytest.mark.parametrize("run", [run_written, run_as_tflite])
def test_all_4d_inputs_and_outputs_turn_even_if_their_sizes_are_equal(run):
    b = Builder()
    y = b.add(
        b.conv(b.input("x", (1, 6, 6, 6)), noise(6, 6, 1, 3), padding="same"), b.input("z", (6,))
    )
    graph = b.build({"image": y, "rows": b.reduce("sum", y, 3, keep_dims=False)})
    feeds = {"x": noise(1, 6, 6, 6), "z": noise(6)}
    expected = interpret(graph, feeds)
    found = run(
        fissile.rewrite(graph, io_layout="nhwc"), feeds | {"x": feeds["x"].transpose(NHWC).copy()}
    )
    assert_same_outputs(found, expected | {"image": expected["image"].transpose(NHWC)})


def test_a_model_is_known_to_be_channels_last_by_its_convolutions():
    b = Builder()
    y = b.conv(b.transpose(b.input("x", (1, 8, 9, 3)), NCHW), noise(4, 3, 1, 1))
    graph = b.build(b.transpose(y, NHWC))
    assert shapes(fissile.rewrite(graph, io_layout="nhwc")) == shapes(graph)
    turned = fissile.rewrite(graph, io_layout="nchw")
    assert (shapes(turned), op_names(turned)) == ([(1, 3, 8, 9), (1, 4, 8, 9)], ["Conv"])


def test_a_model_with_no_convolution_has_the_layout_of_its_format():
    file = FileBuilder()
    y = file.op("RELU", [file.input((1, 4, 5, 3))], file.tensor((1, 4, 5, 3), "float32"))
    graph = fissile.read(file.finish(y))
    assert shapes(fissile.rewrite(graph, io_layout="nhwc")) == shapes(graph)
    turned = fissile.rewrite(graph, io_layout="nchw")
    assert shapes(fissile.rewrite(turned, io_layout="nchw")) == shapes(turned)
    x = noise(1, 3, 4, 5)
    assert_same(interpret(turned, {"t0": x})["t1"], x.clip(0))


def test_another_layout_is_refused():
    b = Builder()
    with pytest.raises(fissile.InputError, match="choose nchw or nhwc"):
        fissile.rewrite(b.build(b.relu(b.input("x", (2,)))), io_layout="chw")
