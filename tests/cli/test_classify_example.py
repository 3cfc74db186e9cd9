import sys

import pytest
from PIL import Image

from examples import classify
from fissile.cli.main import main


def test_with_no_network_it_says_so_and_runs_seeded_weights(tmp_path, monkeypatch, capsys):
    def offline(*arguments):
        raise ConnectionError

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", offline)
    for name, small in (("DEPTHS", (2, 1)), ("WIDTHS", (32, 64)), ("SIDE", 32)):
        monkeypatch.setattr(classify, name, small)
    Image.new("RGB", (50, 40), "orange").save(tmp_path / "photo.png")
    monkeypatch.setattr(sys, "argv", ["classify", "photo.png", "--memory", "1", "--save", "demo"])
    monkeypatch.chdir(tmp_path)
    classify.main()
    said = capsys.readouterr().out
    assert said.startswith("cannot download")
    assert "is too little" in said
    assert said.count("the weights are random") == 2
    assert float(said.split()[-1]) < 1e-5
    assert main(["run", "demo/resnet50.onnx", "demo/photo.png", "--labels", "demo/labels.txt"]) == 0
