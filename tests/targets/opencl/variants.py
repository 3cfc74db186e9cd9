"""Runs each kernel in one variant after another on the first OpenCL device, with tiny shapes.

python -m tests.targets.opencl.variants VARIANT...

A variant is the size of a cooperating work-group, or 0 for independent work items. After "general"
the kernels take their sizes as arguments. "tiles" runs a model whose uploads have a second queue.
"""

import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from fissile.ops.conv import Conv
from fissile.ops.matmul import MatMul
from fissile.ops.move import Gather
from fissile.ops.reduce import Reduce, Reduction
from fissile.targets.opencl.driver import devices
from fissile.targets.opencl.lowering import has_type
from fissile.targets.opencl.target import OpenCL
from fissile.targets.opencl.writer import WIDE, Family, GroupSizes
from tests.support.kernel_examples import all_examples, with_epilogue
from tests.support.ops import Example
from tests.targets.opencl import test_memory
from tests.targets.opencl.test_kernels import FAMILIES, attention_cases, check


def cooperative_cases(rng):
    """No size is a multiple of a tile's, and there are several tiles along each axis."""

    def case(op, *shapes, dtype="f4", constant=False):
        arrays = tuple(rng.integers(-8, 9, shape).astype(dtype) for shape in shapes)
        return Example(op, arrays, (False, constant)[: len(arrays)])

    padded, strided = Conv((1, 1), (1, 1), ((1, 1), (1, 1)), 1), Conv((2,), (2,), ((1, 2),), 2)
    return [
        case(padded, (1, 2, 7, 5), (35, 2, 3, 3), constant=True),
        case(replace(strided, input_zero=3), (2, 6, 21), (18, 3, 2), dtype="i1", constant=True),
        case(MatMul(), (2, 67, 3), (1, 3, 18)),
        case(Reduce(Reduction.MEAN, (1,)), (2, 300)),
        case(Reduce(Reduction.MAX, (0,)), (70, 6), dtype="i1"),
        *attention_cases(rng, rows=67, keys=43, depth=2, width=3),
    ]


def other_cases(rng):
    x, w = rng.random((1, 2, 2, WIDE + 1), "f4"), rng.random((3, 2, 1, 3), "f4")
    return [
        *(case for family in FAMILIES for case, _ in all_examples(family, 1)),
        Example(Conv((1, 1), (1, 1), ((0, 0), (1, 1)), 1), (x, w), (False, True)),
        Example(Reduce(Reduction.ARGMAX, (1,)), (w,), (False,)),
        Example(Gather(0), (w, np.array([2, -3])), (False, True)),
    ]


def is_supported(case, profile):
    return has_type(case.op.infer(*case.types).dtype, profile)


def run(device, variant):
    if variant == "tiles":
        device.group_sizes = dict.fromkeys(Family, GroupSizes(8))
        test_memory.check(test_memory.network(side=16), memory=6144)
        return
    size, rng = int(variant.removeprefix("general")), np.random.default_rng(0)
    device.group_sizes = dict.fromkeys(Family, GroupSizes(8, size))
    cases = cooperative_cases(rng) + ([] if size else other_cases(rng))
    pairs = [(with_epilogue(rng, case), case) for case in cases]
    target = OpenCL(device, is_general=variant.startswith("general"))
    with patch.object(OpenCL, "open", return_value=target):
        check([fused if is_supported(fused, device.profile) else plain for fused, plain in pairs])


def main():
    device = devices()[0]
    device.profile = replace(device.profile, is_processor=False, lanes=4, registers=12)
    for variant in sys.argv[1:]:
        run(device, variant)
    print(device.description)


if __name__ == "__main__":
    main()
