from dataclasses import dataclass

import numpy as np
import pytest

import fissile
from fissile.cli.main import main


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs the program in this process, in the test's own folder."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        result = Result(main([str(argument) for argument in arguments]), *capfd.readouterr())
        assert result.status == status, result
        return result

    return call


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    """The path of a small residual network, from `image` [1,3,16,12] to `features` [1,8,16,12]."""
    random = np.random.default_rng(0)
    b = fissile.Builder()
    x = b.input("image", (1, 3, 16, 12))
    with b.named("stem"):
        x = b.relu(b.conv(x, random.normal(size=(8, 3, 3, 3)), padding=1))
    with b.named("body"):
        y = b.conv(x, random.normal(size=(8, 8, 3, 3)), padding=1)
    with b.named("join"):
        y = b.add(x, y)
    path = tmp_path_factory.mktemp("models") / "network.onnx"
    fissile.write(b.build({"features": y}), path)
    return path
