"""Which kernel a matrix product gets. `test_kernels` has their contract."""

import numpy as np
import pytest

from fissile.ops.matmul import MatMul
from fissile.targets.cpu.machine import host
from tests.support.kernels import check_offers
from tests.support.ops import example, tensor


@pytest.mark.parametrize("fixed", [True, False])
def test_a_wide_computed_operand_may_be_packed_or_read_in_place(fixed):
    rng = np.random.default_rng(0)
    case = example(MatMul(), tensor(rng, (2, 29, 37)), tensor(rng, (2, 37, 515)))
    names = check_offers(case, rng, host(), fixed, [(0, 1, 2)] * 3)
    assert [name.endswith("in place") for name in names] == [False, True]
