"""Addresses in the place of a model's path. The hub's client is replaced, so nothing is fetched."""

import pytest

import fissile


def test_the_api_reads_from_the_hub(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    b = fissile.Builder()
    fissile.write(b.build({"y": b.relu(b.input("x", (2,)))}), tmp_path / "model.onnx")

    def download(repository, file, revision):
        if file != "model.onnx":
            raise hub.errors.LocalEntryNotFoundError("Please check your connection")
        return str(tmp_path / file)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    for reader in (fissile.read, fissile.compile):
        assert list(reader("hf://owner/repo/model.onnx").outputs) == ["y"]
    with pytest.raises(fissile.ModelError, match=r"no file 'other.onnx', or the hub cannot be"):
        fissile.read("hf://owner/repo/other.onnx")


@pytest.mark.parametrize(
    ("address", "advice"),
    [
        ("https://example.invalid/m.onnx", "download the file"),
        ("https://huggingface.co/a/b/resolve/main/c/m.onnx?download=1", "hf://a/b@main/c/m.onnx$"),
    ],
)
def test_other_addresses_are_refused_as_they_were_typed(address, advice):
    with pytest.raises(fissile.InputError, match=advice) as caught:
        fissile.read(address)
    assert address in str(caught.value)
