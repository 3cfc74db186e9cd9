"""Models with symbolic sizes, to run in tiles."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def image(shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def onnx_model(nodes, constants, shape=("N", 3, "H", "W"), outputs=("y",)):
    """From `x`. A node is (op, inputs, output, attributes), and is named after its output."""
    graph = helper.make_graph(
        [helper.make_node(op, x.split(" "), [y], y, **given) for op, x, y, given in nodes],
        "tiles",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)]).SerializeToString()


def filters(*shape):
    return (image(shape, sum(shape)) - 0.5) / np.float32(np.sqrt(np.prod(shape[1:]))) * 3


def small_unet(shape=("N", 3, "H", "W"), outputs=("y",)):
    """Its sides must be even."""
    same = {"pads": [1] * 4}
    nodes = [
        ("Conv", "x a", "first", same),
        ("Relu", "first", "skip", {}),
        ("MaxPool", "skip", "low", {"kernel_shape": [2, 2], "strides": [2, 2]}),
        ("Resize", "low  twice", "up", {"mode": "linear"}),
        ("Add", "up skip", "sum", {}),
        ("Conv", "sum b", "y", same),
    ]
    constants = {"a": filters(4, 3, 3, 3), "b": filters(3, 4, 3, 3)}
    return onnx_model(nodes, {**constants, "twice": np.float32([1, 1, 2, 2])}, shape, outputs)
