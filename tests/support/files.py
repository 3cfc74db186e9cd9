"""Models and cases from outside the project. A test that needs a missing one is skipped."""

import os
from pathlib import Path

import numpy as np
import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"
LARGE = Path(os.environ.get("FISSILE_MODELS", Path.home() / ".cache" / "fissile-models"))

VISION = (
    "resnet18",
    "resnet50",
    "mobilenetv2",
    "mobilenetv3",
    "efficientnet_b0",
    "fastestdet",
    "ultraface_rfb_320",
    "yunet_n_320",
    "espcn",
)
SYMBOLIC_BATCH = ("resnet18", "mobilenetv2", "espcn")
IS_EXHAUSTIVE = bool(os.environ.get("FISSILE_EXHAUSTIVE"))
"""Whether to try every model in every way, which takes far longer than the usual sample."""


def model_path(file_name):
    for folder in (SHARED / "models", LARGE):
        if (folder / file_name).exists():
            return folder / file_name
    pytest.skip(f"{file_name} is in neither ../shared/models nor the folder of large models")


def case_names(suffix, prefix=""):
    """For `parametrize`: the cases whose model has this suffix."""
    found = sorted(path.parent.name for path in SHARED.glob(f"cases/{prefix}*/model{suffix}"))
    return found or [pytest.param("", marks=pytest.mark.skip(reason="../shared/cases is absent"))]


def load_case(name):
    """The model's path, its inputs and its expected outputs."""
    folder = SHARED / "cases" / name
    (model,) = folder.glob("model.*")
    return model, dict(np.load(folder / "inputs.npz")), dict(np.load(folder / "expected.npz"))
