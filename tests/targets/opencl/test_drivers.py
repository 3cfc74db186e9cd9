"""Every variant of the kernels, under a simulator's checks and on a second driver."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.files import IS_EXHAUSTIVE

ROOT = Path(__file__).parents[3]
RUSTICL = Path("/etc/OpenCL/vendors/rusticl.icd")
VARIANTS = ["tiles", "0", "64", "general0", "general64"]
VARIANTS += ["128", "256", "general256"] if IS_EXHAUSTIVE else []


@pytest.fixture(autouse=True)
def pyopencl():
    pytest.importorskip("pyopencl", reason="pyopencl is not installed")


def run_variants(variants, wrapper=(), **variables):
    """Gives the description of the device that ran them."""
    command = [*wrapper, sys.executable, "-m", "tests.targets.opencl.variants", *variants]
    variables |= {"PYOPENCL_NO_CACHE": "1", "FISSILE_OPENCL_COPY": "1"}
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
@pytest.mark.parametrize("variant", VARIANTS)
def test_oclgrind_finds_no_race_stray_access_or_uninitialised_value(variant, tmp_path):
    # Its check of uninitialised values cannot follow optimised code, nor a second model's buffers.
    # It also raises false alarms on a buffer that the host has written in several parts.
    log = tmp_path / "log"
    checks = ["--data-races", "--build-options", "-cl-opt-disable"]
    checks += [] if variant == "tiles" else ["--uninitialized"]
    assert "Oclgrind" in run_variants([variant], ["oclgrind", *checks, "--log", str(log)])
    assert not log.read_text()


@pytest.mark.skipif(not RUSTICL.exists(), reason="rusticl is not installed (mesa-opencl-icd)")
def test_rusticl_gives_the_same_answers():
    enabled = {"RUSTICL_ENABLE": "llvmpipe", "LP_CL": "1", "OCL_ICD_VENDORS": str(RUSTICL)}
    assert "rusticl" in run_variants(VARIANTS, **enabled)
