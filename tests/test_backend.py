"""ONNX's node tests through the compiled backend: each is right, or is refused and listed.

All run on `reference`, and a seeded sample on `cpu`. FISSILE_EXHAUSTIVE=1 runs all there too.
"""

import os
import random
import unittest
import warnings

import numpy as np
import onnx
import onnx.backend.test
import pytest

import fissile
from fissile import backend
from tests.support.node_tests import AT_LEAST, judge, plain_cases
from tests.support.onnx_files import one_node

SAMPLE = 200


def runner(device):
    return lambda model, inputs: backend.run_model(model, inputs, threads=1, devices=[device])


@pytest.fixture(scope="module")
def cases():
    return list(plain_cases())


def test_every_node_test_on_reference(cases):
    assert judge(cases, runner("reference")) >= AT_LEAST


def test_node_tests_on_cpu(cases):
    if os.environ.get("FISSILE_EXHAUSTIVE"):
        assert judge(cases, runner("cpu")) >= AT_LEAST
    else:
        assert judge(random.Random(0).sample(cases, SAMPLE), runner("cpu")) > 0.9 * SAMPLE


def test_a_node_runs_alone_by_the_opset_asked_for():
    x = np.arange(8, dtype="f").reshape(2, 2, 2)
    node = onnx.helper.make_node("Softmax", ["x"], ["y"])
    np.testing.assert_allclose(backend.run_node(node, [x])["y"].sum(2), 1, 1e-6)
    (flat,) = backend.run_node(node, {"x": x}, opset_version=11)
    np.testing.assert_allclose(flat.sum((1, 2)), 1, 1e-6)


def test_what_cannot_run_is_said_so():
    model, feeds = one_node("Relu", np.ones(3, "f"))
    assert backend.is_compatible(model)
    assert not backend.is_compatible(model, "CUDA")
    assert not backend.is_compatible(one_node("Unheard", np.ones(3, "f"))[0])
    with pytest.raises(fissile.DeviceError, match="CUDA"):
        backend.prepare(model, "CUDA")
    with pytest.raises(fissile.InputError, match="2 inputs came for 'x0'"):
        backend.run_model(model, [feeds["x0"]] * 2)


def test_onnx_s_own_runner_takes_the_backend():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = onnx.backend.test.BackendTest(backend).test_cases["OnnxBackendNodeModelTest"]
    names = ("test_gemm_all_attributes_cpu", "test_if_cpu", "test_top_k_cpu", "test_clip_cpu")
    result = unittest.TestSuite(map(tests, names)).run(unittest.TestResult())
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (4, [], [], [])
