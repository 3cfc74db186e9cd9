"""Runs a convolutional ONNX model on PyTorch's own operators, in float32, as a peer for a GPU."""

import onnx
import torch
from torch.nn import functional

PARAMETERISED = {"Clip", "Pad", "ReduceMean", "Reshape", "Resize", "Slice", "Split", "Unsqueeze"}
"""The ops whose inputs after the first are Python numbers to PyTorch."""


def _padding(pads):
    if pads[:2] != pads[2:]:
        raise NotImplementedError("uneven padding")
    return pads[:2]


def conv(x, w, bias=None, *, strides=1, pads=(0,) * 4, dilations=1, group=1, **_):
    return functional.conv2d(x, w, bias, strides, _padding(pads), dilations, group)


def max_pool(x, *, kernel_shape, strides=1, pads=(0,) * 4, dilations=1, ceil_mode=0, **_):
    return functional.max_pool2d(x, kernel_shape, strides, _padding(pads), dilations, ceil_mode > 0)


def average_pool(x, *, kernel_shape, strides=1, pads=(0,) * 4, ceil_mode=0, count_include_pad=0):
    flags = ceil_mode > 0, count_include_pad > 0
    return functional.avg_pool2d(x, kernel_shape, strides, _padding(pads), *flags)


def gemm(x, w, bias=None, **attributes):
    return functional.linear(x, w if attributes.get("transB") else w.T, bias)


def resize(x, roi, scales, sizes=None, *, mode=b"nearest", **_):
    mode = {b"nearest": "nearest", b"linear": "bilinear"}[mode]
    return functional.interpolate(x, sizes and sizes[2:], None if sizes else scales[2:], mode)


def pad(x, pads, value=None, **_):
    widths = [pads[axis + side] for axis in reversed(range(x.ndim)) for side in (0, x.ndim)]
    return functional.pad(x, widths, value=value)


def sliced(x, starts, ends, axes, steps=None):
    ranges = dict(zip(axes, map(slice, starts, ends, steps or [1] * len(axes)), strict=True))
    return x[tuple(ranges.get(a, ranges.get(a - x.ndim, slice(None))) for a in range(x.ndim))]


def gather(x, indices, *, axis=0):
    return x[(slice(None),) * (axis % x.ndim) + (indices,)]


def batch_norm(x, scale, shift, mean, variance, *, epsilon=1e-5, **_):
    return functional.batch_norm(x, mean, variance, scale, shift, eps=epsilon)


OPS = {
    "Add": torch.add,
    "AveragePool": average_pool,
    "BatchNormalization": batch_norm,
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Constant": lambda *, value: torch.tensor(onnx.numpy_helper.to_array(value)),
    "Conv": conv,
    "DepthToSpace": lambda x, *, blocksize, **_: functional.pixel_shuffle(x, blocksize),
    "Div": lambda a, b: a / b if a.is_floating_point() else a // b,
    "Exp": torch.exp,
    "Flatten": lambda x, *, axis=1: x.flatten(axis),
    "Gather": gather,
    "Gemm": gemm,
    "GlobalAveragePool": lambda x: functional.adaptive_avg_pool2d(x, 1),
    "HardSigmoid": lambda x, **_: functional.hardsigmoid(x),
    "HardSwish": functional.hardswish,
    "MatMul": torch.matmul,
    "MaxPool": max_pool,
    "Mul": torch.mul,
    "Pad": pad,
    "ReduceMean": lambda x, axes, *, keepdims=1: x.mean(axes, keepdims > 0),
    "Relu": torch.relu,
    "Reshape": lambda x, shape, **_: x.reshape([n or x.shape[a] for a, n in enumerate(shape)]),
    "Resize": resize,
    "Shape": lambda x: torch.tensor(x.shape),
    "Sigmoid": torch.sigmoid,
    "Slice": sliced,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Split": lambda x, split, *, axis=0: x.split(split, axis),
    "Sub": torch.sub,
    "Transpose": lambda x, *, perm: x.permute(perm),
    "Unsqueeze": lambda x, axes: x.unsqueeze(*axes),
}
"""Only the usual attributes are heeded, so a caller must check the answers."""


class Model:
    """Whatever does not depend on the values of `feeds` is computed once."""

    def __init__(self, path, feeds, device):
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        graph, self._device, self._steps = onnx.load(path).graph, device, []
        self._outputs = [x.name for x in graph.output]
        arrays = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer} | dict(feeds)
        values = {name: torch.tensor(x, device=device) for name, x in arrays.items()} | {"": None}
        varying = set(feeds)
        for node in graph.node:
            step = self._bind(node, values)
            values |= {name: x.to(device) for name, x in step(values).items()}
            if node.op_type != "Shape" and not varying.isdisjoint(node.input):
                varying.update(node.output)
                self._steps.append(step)
        self._constants = {name: x for name, x in values.items() if name not in varying}

    @staticmethod
    def _bind(node, values):
        if node.op_type not in OPS:
            raise NotImplementedError(node.op_type)
        op, inputs, outputs = OPS[node.op_type], list(node.input), list(node.output)
        attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
        count = 1 if node.op_type in PARAMETERISED else len(inputs)
        tensors, numbers = (
            inputs[:count],
            [values[x].tolist() if x else None for x in inputs[count:]],
        )

        def step(values):
            result = op(*[values[x] for x in tensors], *numbers, **attributes)
            return dict(zip(outputs, result if len(outputs) > 1 else [result], strict=True))

        return step

    @torch.inference_mode()
    def run(self, feeds):
        """From NumPy to NumPy, as fissile's `run` is."""
        values = self._constants | {
            x: torch.from_numpy(y).to(self._device) for x, y in feeds.items()
        }
        for step in self._steps:
            values |= step(values)
        return {name: values[name].cpu().numpy() for name in self._outputs}
