"""Builds a pretrained ResNet-50 with `fissile.Builder`, and names what a photo shows.

It then runs the same network in a small memory budget. `python3 scripts/demo.py [PHOTO]` sets up
the packages that this needs, and runs it.
"""

import argparse
import json
import sys
import time
from importlib.metadata import distribution
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image, ImageOps

import fissile

REPOSITORY = "microsoft/resnet-50"
DEPTHS, WIDTHS = (3, 4, 6, 3), (256, 512, 1024, 2048)
SIDE, MEAN, DEVIATION = 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def resnet50(weights):
    """`weights(name, shape)` gives each array, by the name that the checkpoint has for it."""
    b = fissile.Builder()

    def layer(x, name, channels, kernel, stride=1):
        filters = weights(f"{name}.convolution.weight", (channels, x.shape[1], kernel, kernel))
        parts = ("weight", "bias", "running_mean", "running_var")
        statistics = [weights(f"{name}.normalization.{part}", (channels,)) for part in parts]
        return b.batch_norm(b.conv(x, filters, stride=stride, padding=kernel // 2), *statistics)

    def bottleneck(x, name, width, stride):
        y = b.relu(layer(x, f"{name}.layer.0", width // 4, 1))
        y = b.relu(layer(y, f"{name}.layer.1", width // 4, 3, stride))
        y = layer(y, f"{name}.layer.2", width, 1)
        shortcut = x if x.shape == y.shape else layer(x, f"{name}.shortcut", width, 1, stride)
        return b.relu(b.add(y, shortcut))

    x = b.input("image", (1, 3, SIDE, SIDE))
    x = b.relu(layer(x, "resnet.embedder.embedder", 64, 7, stride=2))
    x = b.max_pool(x, 3, stride=2, padding=1)
    for stage, (depth, width) in enumerate(zip(DEPTHS, WIDTHS, strict=True)):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            x = bottleneck(x, f"resnet.encoder.stages.{stage}.layers.{block}", width, stride)
    x = b.reduce("mean", x, (2, 3), keep_dims=False)
    x = b.matmul(x, weights("classifier.1.weight", (1000, WIDTHS[-1])).T)
    return b.build({"probabilities": b.softmax(b.add(x, weights("classifier.1.bias", (1000,))))})


def pretrained():
    """The weights and the names of the classes, from huggingface.co or from its cache."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
    arrays = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    labels = [config["id2label"][str(i)] for i in range(1000)]
    return lambda name, shape: arrays[name].reshape(shape), labels


def seeded():
    """Weights that predict nothing, but take as long."""
    random = np.random.default_rng(0)

    def weights(name, shape):
        if name.endswith(("normalization.weight", "running_var")):
            return np.ones(shape, np.float32)
        scale = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.01
        return random.standard_normal(shape, np.float32) * np.float32(scale)

    return weights, [f"class {i} (the weights are random)" for i in range(1000)]


def read_photo(path):
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    pixels = np.asarray(ImageOps.fit(upright, (SIDE, SIDE), Image.Resampling.BICUBIC)) / 255
    return np.ascontiguousarray(((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None], np.float32)


def classify(graph, image, labels, memory):
    began = time.perf_counter()
    try:
        model = fissile.compile(graph, memory=memory)
    except fissile.BudgetError as error:
        print(f"memory={memory!r} is too little")
        return classify(graph, image, labels, error.minimum)
    compiling, times = time.perf_counter() - began, []
    for _ in range(11):
        began = time.perf_counter()
        (probabilities,) = model.run({"image": image})["probabilities"]
        times.append(time.perf_counter() - began)
    best = probabilities.argmax()
    print(
        f"memory={memory!r}: {labels[best]} ({probabilities[best]:.1%})\n"
        f"  {median(times) * 1e3:.1f} ms a run, in an arena of "
        f"{model.report.arena_bytes / 2**20:.2f} MiB; compiled in {compiling:.1f} s"
    )
    return probabilities


def save(folder, graph, photo, image, labels):
    """Files to try the `fissile` command on."""
    folder.mkdir(parents=True, exist_ok=True)
    fissile.write(graph, folder / "resnet50.onnx")
    with Image.open(photo) as opened:
        ImageOps.exif_transpose(opened).convert("RGB").save(folder / "photo.png")
    np.save(folder / "photo.npy", image)
    (folder / "labels.txt").write_text("\n".join(labels), encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", help="by default, the cat that scikit-image ships")
    parser.add_argument("--memory", default="2MiB", help="the second run's budget, or min")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep the model and the photo")
    given = parser.parse_args()
    photo = given.photo or distribution("scikit-image").locate_file("skimage/data/chelsea.png")
    image = read_photo(photo)
    try:
        weights, labels = pretrained()
        print(f"{REPOSITORY} on {Path(photo).name}")
    except Exception as error:  # the client lets its transport's own errors through
        print(f"cannot download {REPOSITORY} ({type(error).__name__}), so the weights are seeded")
        weights, labels = seeded()
    graph = resnet50(weights)
    if given.save:
        save(given.save, graph, photo, image, labels)
    free, fitted = (classify(graph, image, labels, memory) for memory in (None, given.memory))
    print(f"the two answers differ by at most {np.abs(free - fitted).max():.1g}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, fissile.Error) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
