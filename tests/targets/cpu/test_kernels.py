"""Every offer for every op keeps the contract of `targets.offer`, on every kind of machine."""

import re
from dataclasses import replace

import numpy as np
import pytest

from fissile.errors import ModelError
from fissile.ops.elementwise import Map
from fissile.ops.expression import Fn, argument, call
from fissile.ops.matmul import MatMul
from fissile.ops.move import Gather
from fissile.ops.reduce import Reduce, Reduction
from fissile.ops.scatter import Scatter
from fissile.ops.softmax import Softmax
from fissile.targets.cpu.assemble import assembly
from fissile.targets.cpu.frame import generate
from fissile.targets.cpu.functions.lowering import can_lower
from fissile.targets.cpu.machine import MACHINES, host
from tests.support.kernel_examples import CORNERS, all_examples, long_sums, with_epilogue
from tests.support.kernels import (
    Call,
    any_orders,
    check_offers,
    compute,
    dense_signature,
    node_of,
    offers_of,
    runnable_machines,
)
from tests.support.ops import FAMILIES, example, flip, tensor

COUNT = 14
STACK_BYTES = 4096
HELPERS = re.compile(r"_?(mem(cpy|set|move)|bzero)|__aeabi_\w+|__[a-z]+[sd][fi]\d?|__chkstk")


def has_offers(name):
    return any(offers_of(node_of(found), host()) for found, _ in all_examples(name, 6))


# The regions of a running sum are not its output's, so the tests of plans run its kernel.
NAMES = [name for name in FAMILIES | CORNERS if has_offers(name) and name != "running_sum"]


@pytest.mark.parametrize("name", NAMES)
def test_every_offer_computes_its_region_and_nothing_else(name):
    machines, checked = list(runnable_machines().values()), []
    for i, (found, rng) in enumerate(all_examples(name, COUNT)):
        case = with_epilogue(rng, found) if flip(rng, 0.4) else found
        checked += check_offers(case, rng, machines[i % len(machines)], fixed=flip(rng))
    assert checked


@pytest.mark.parametrize(
    "name", ["conv", "depthwise_conv", "max_pool", "average_pool", "resize", "matmul"]
)
def test_float_images_and_matrices_always_have_an_offer(name):
    for found, _ in all_examples(name, 20):
        if found.arrays[0].dtype == "float32" and found.arrays[0].ndim <= 5:
            assert offers_of(node_of(found), host()), found


@pytest.mark.parametrize(
    "name", ["reduce", "softmax", "map_integers", "pad", "gather", "depth_to_space"]
)
def test_general_kernels_take_every_example(name):
    for found, _ in all_examples(name, 20):
        assert offers_of(node_of(found), host()), found


def library_calls(text):
    targets = re.findall(r"^\s+(?:bl|blx|b|b\.w|callq?|jmpq?)\s+\*?([A-Za-z_]\w*)", text, re.M)
    return {name for name in targets if not re.fullmatch(r"r\w{1,2}|lr|LBB\w+", name)}


def frame_bytes(text):
    """What the function takes off the stack pointer."""
    arm = re.findall(r"^\s+subw?(?:\.w)?\s+sp, (?:sp, )?#(\d+)(, lsl #12)?", text, re.M)
    aligned = re.findall(r"^\s+sub\s+x9, sp, #(\d+)(, lsl #12)?", text, re.M)
    x86 = re.findall(r"^\s+subq\s+\$(\d+), %rsp()", text, re.M)
    return sum(int(n) << (12 if shift else 0) for n, shift in arm + aligned + x86)


def assert_stands_alone(node, machine, fixed):
    for offer in offers_of(node, machine, fixed):
        code = generate(offer.code, dense_signature(node, offer, fixed), machine)
        text = assembly(code.module("kernel"), machine)
        what = f"{offer.name}: {node.op} for {machine.cpu}"
        assert not {name for name in library_calls(text) if not HELPERS.fullmatch(name)}, what
        assert frame_bytes(text) < STACK_BYTES, what


@pytest.mark.parametrize("name", NAMES)
def test_kernels_assemble_for_other_machines(name):
    # Ops take turns with the machines.
    others = list(MACHINES.values())[NAMES.index(name) % 2 :: 2]
    for machine, (found, rng) in zip(others, all_examples(name, len(others)), strict=True):
        fixed = machine.pointer_bits == 32 or flip(rng)
        assert_stands_alone(node_of(found, any_orders(rng, found)), machine, fixed)


@pytest.mark.parametrize(
    "name", ["x86-64-v2", "aarch64", "armv7", "riscv32", "cortex-m4", "cortex-m55"]
)
def test_no_function_needs_a_maths_library(name):
    machine = MACHINES[name]
    binary = (Fn.ADD, Fn.SUB, Fn.MUL, Fn.DIV, Fn.REMAINDER, Fn.POW, Fn.MIN, Fn.MAX)
    unary = [*(Fn(n) for n in range(Fn.NEG.value, Fn.ROUND.value + 1)), Fn.ROUND_AWAY]
    for dtype in ("float32", "float64", "int64"):
        x = total = argument(0, dtype)
        for body in (*(call(fn, x) for fn in unary), *(call(fn, x, x * x) for fn in binary)):
            total = total + body if can_lower(body, machine) else total
        case = example(Map(total + x.cast("uint64").cast(dtype)), np.ones(8, dtype))
        assert offers_of(node_of(case), machine)
        assert_stands_alone(node_of(case), machine, fixed=True)


@pytest.mark.parametrize("name", ["x86-64-v3", "x86-64-v4", "aarch64"])
def test_many_transposed_operands_keep_the_frame_small(name):
    body = argument(0, "f")
    for i in range(1, 8):
        body = body * argument(i, "f")
    case = example(Map(call(Fn.ERF, body)), *[np.ones((40, 40), "f")] * 8)
    for fixed in (True, False):
        assert_stands_alone(node_of(case, [(1, 0)] * 8 + [(0, 1)]), MACHINES[name], fixed)


@pytest.mark.parametrize("bad", [5, -6, 2**40, -(2**63)])
def test_an_index_outside_its_axis_is_a_fault(bad):
    x, indices = np.zeros((5, 5), "f"), np.array([0, 1, bad, -5] + [4] * 17)
    for case in (
        example(Gather(0), x, indices),
        example(Gather(1), x, indices),
        example(Scatter(), x, indices, np.zeros((len(indices), 5), "f")),
    ):
        node = node_of(case)
        (offer,) = offers_of(node, host())
        kernel = Call(node, offer, host())
        kernel.write(case.arrays)
        assert kernel.run() == 1
        assert "size 5" in offer.fault


@pytest.mark.parametrize("shape", [(1 << 22, 1), (1 << 18, 17), (1 << 20, 3)])
def test_long_sums_stay_accurate(shape):
    case = example(Reduce(Reduction.MEAN, (0,)), np.full(shape, 0.1, "f"))
    np.testing.assert_allclose(compute(case, host()), case.evaluate(), rtol=5e-6)


@pytest.mark.parametrize("fixed", [True, False])
def test_long_sums_of_products_stay_accurate(fixed):
    for case, exact in long_sums():
        node = node_of(case)
        for offer in offers_of(node, host(), fixed):
            kernel = Call(node, offer, host(), fixed)
            kernel.write(case.arrays)
            assert kernel.run() == 0
            np.testing.assert_allclose(kernel.output.read(), exact, rtol=3e-5, err_msg=offer.name)
        assert_stands_alone(node, MACHINES["x86-64-v4"], fixed)


def test_a_long_sum_keeps_an_infinity():
    x = np.ones((2, 9000), "f")
    x[0, 5] = -np.inf
    found = compute(example(MatMul(), x, np.ones((9000, 1), "f")), host())
    assert found.ravel().tolist() == [-np.inf, 9000]


def test_softmax_keeps_every_normal_probability():
    case = example(Softmax((0,)), np.array([0, -60, -70, -80, -87], "f"))
    np.testing.assert_allclose(compute(case, host()), case.evaluate(), rtol=2e-5)


def test_masked_scores_get_no_probability():
    x = tensor(np.random.default_rng(0), (3, 50))
    x[:, ::2] = [[-np.inf], [-3e38], [-1e4]]
    assert not compute(example(Softmax((1,)), x), host())[:, ::2].any()


@pytest.mark.parametrize("name", NAMES)
def test_code_for_unknown_sizes_ignores_the_batch(name):
    """So that a new size of input finds its code already made."""
    for found, _ in all_examples(name, 6):
        if not found.arrays:
            continue
        node, x = node_of(found), found.arrays[0]
        grows = len(found.arrays) == 1 or all(found.constant[1:])
        if x.ndim > 1 and len(x) > 1 and grows and getattr(node.access[0][0], "axis", None) == 0:
            arrays = (np.concatenate([x] * 3), *found.arrays[1:])
            try:
                larger = node_of(type(found)(found.op, arrays, found.constant))
            except ModelError:
                continue
            before, after = ({o.code for o in offers_of(n, host(), False)} for n in (node, larger))
            assert before == after, found


@pytest.mark.parametrize(("name", "feature"), [("v3", "avxvnni"), ("v4", "avx512vnni")])
def test_narrow_weights_take_vnni(name, feature):
    machine = MACHINES[f"x86-64-{name}"]
    machine = replace(machine, features=f"{machine.features},+{feature}")
    found, _ = next(all_examples("narrow_matmul_that_may_round", 1))
    offer = offers_of(node := node_of(found), machine)[0]
    code = generate(offer.code, dense_signature(node, offer, True), machine)
    assert "vpdpbusd" in assembly(code.module("kernel"), machine)


def test_equal_terms_do_not_bias_a_sum_down_the_rows():
    x = np.tile(np.random.default_rng(0).uniform(1, 2, 64).astype("f"), (512, 1))
    found = compute(example(Reduce(Reduction.SUM, (0,)), x), host())
    np.testing.assert_allclose(found, 512 * x[:1], rtol=4e-7)
