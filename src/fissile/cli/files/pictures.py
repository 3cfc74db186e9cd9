"""From image files to a model's tensors, and back."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fissile.cli.files.quantized import is_scaled, real_values, stored_values
from fissile.cli.terminal import note
from fissile.errors import InputError
from fissile.formats.source import TensorInfo
from fissile.ir.types import Array, TensorType

_CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True)
class Normalization:
    """real = (pixel - mean) / std, for pixels from 0 to 1."""

    name: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def per_channel(self, channels: int) -> tuple[Array, Array]:
        if {len(self.mean), len(self.std)} - {1, channels}:
            raise InputError(f"the normalisation {self.name} does not suit {channels} channel(s)")
        return np.array(self.mean, np.float32), np.array(self.std, np.float32)


NORMALIZATIONS = {
    known.name: known
    for known in (
        Normalization("imagenet", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        Normalization("unit", (0,), (1,)),
        Normalization("signed", (0.5,), (0.5,)),
        Normalization("raw", (0,), (1 / 255,)),
    )
}


@dataclass(frozen=True)
class Style:
    """How a model's tensors stand for images."""

    normalization: Normalization | None = None
    """None spreads the pixels over all of an 8-bit type, or else from 0 to 1."""
    crop: bool = False
    """Whether an image of another aspect loses its margins, instead of being stretched."""
    channels_first: bool | None = None
    """None if the shape tells."""
    bgr: bool = False


def channel_axis(name: str, shape: Sequence[int | str], channels_first: bool | None) -> int | None:
    """-3 or -1, or None if the tensor is rows and columns alone."""
    if len(shape) == 2:
        return None
    axes = (-3, -1) if channels_first is None else (-3,) if channels_first else (-1,)
    fitting = []
    if len(shape) == 3 or (len(shape) == 4 and _is_one(shape[0])):
        fitting = [axis for axis in axes if shape[axis] in _CHANNEL_COUNTS]
        fitting = fitting or [axis for axis in axes if isinstance(shape[axis], str)]
    text = f"{name!r} has the shape [{', '.join(map(str, shape))}]"
    if not fitting:
        raise InputError(f"{text}, which is not one image of 1, 3 or 4 channels\n  use a .npy file")
    if len(fitting) > 1:
        raise InputError(f"{text}, where two axes could be the channels\n  say which with --layout")
    return fitting[0]


def _is_one(size: int | str) -> bool:
    return size == 1 or isinstance(size, str)


def picture_tensor(image: Image.Image, name: str, info: TensorInfo, style: Style) -> Array:
    """The tensor for the input `name`. Its symbolic sizes follow the file."""
    if not info.ranked:
        raise InputError(f"input {name!r} has no declared shape\n  give it with --shape")
    axis = channel_axis(name, info.shape, style.channels_first)
    channels = 1 if axis is None else info.shape[axis]
    if isinstance(channels, str):
        channels = 1 if Image.getmodebase(image.mode) == "L" else 3
    rows, columns = info.shape[-3:-1] if axis == -1 else info.shape[-2:]
    size = (
        image.width if isinstance(columns, str) else columns,
        image.height if isinstance(rows, str) else rows,
    )
    pixels = _pixels(image, channels, size, style.crop)
    values = _values(pixels, info, style.normalization)
    values = values[..., _order(channels, style)]
    values = values[..., 0] if axis is None else np.moveaxis(values, -1, axis)
    return np.ascontiguousarray(values[None] if len(info.shape) == 4 else values)


def read_picture(path: Path) -> Image.Image:
    """Upright, as its EXIF data says."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path) as image:
                _require_known_white(image, path)
                if getattr(image, "is_animated", False):
                    note(f"{path}: using only the first of its pages or frames")
                return ImageOps.exif_transpose(image)
    except UnidentifiedImageError:
        raise InputError(f"{str(path)!r} is not a .npy or .npz file, nor an image") from None
    except Image.DecompressionBombError as error:
        raise InputError(f"{str(path)!r}: {error}\n  give a large image as a .npy file") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"cannot read the image {str(path)!r}: {error}") from None


def _require_known_white(image: Image.Image, path: Path) -> None:
    """Unsigned pixels fill their type and floats run from 0 to 1. Others have no such custom."""
    # Pillow widens the 16-bit pixels of these formats to its signed mode.
    is_signed = image.mode == "I" and image.format not in ("PNG", "PPM")
    if not is_signed and image.mode != "F":
        return
    values = np.asarray(image)
    low, high = values.min(), values.max()
    if is_signed or not 0 <= low <= high <= 1:
        kind = "signed or 32-bit integers" if is_signed else "floats"
        raise InputError(
            f"{str(path)!r} holds {kind} from {low:g} to {high:g}, so its white is unknown\n"
            "  save it with 8 or 16 unsigned bits or as floats from 0 to 1, or use a .npy file"
        )


def _pixels(image: Image.Image, channels: int, size: tuple[int, int], crop: bool) -> Array:
    """[rows, columns, channels], from 0 to 1."""
    is_deep = image.mode.startswith(("I", "F"))
    if is_deep:  # Pillow would clip these to 8 bits, and not scale them
        white = 1 if image.mode == "F" else 65535
        image = Image.fromarray(np.asarray(image, np.float32))
    else:
        white = 255
        if image.has_transparency_data and channels != 4:
            backdrop = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(backdrop, image.convert("RGBA"))
        image = image.convert("RGBA") if channels == 4 else image.convert("RGB")
        image = image.convert("L") if channels == 1 else image
    if image.size != size:
        how = Image.Resampling.BILINEAR
        image = ImageOps.fit(image, size, how) if crop else image.resize(size, how)
    pixels: Array = np.atleast_3d(np.asarray(image, np.float32) / np.float32(white))
    if is_deep and channels > 1:
        pixels = np.concatenate([pixels] * 3 + [np.ones_like(pixels)] * (channels - 3), -1)
    return pixels


def _order(channels: int, style: Style) -> list[int]:
    return [2, 1, 0, 3][:channels] if style.bgr and channels > 1 else list(range(channels))


def holds_pixels(info: TensorInfo, normalization: Normalization | None) -> bool:
    """Whether the tensor's integers are the pixels themselves, less 128 if it is int8."""
    if info.dtype.kind not in "iu":
        return False
    return not is_scaled(info) or (normalization is None and info.dtype.itemsize == 1)


def _values(pixels: Array, info: TensorInfo, normalization: Normalization | None) -> Array:
    if holds_pixels(info, normalization):
        if normalization not in (None, NORMALIZATIONS["raw"]):
            raise InputError(f"an input of {info.dtype} with no scale cannot be normalised")
        lowest = -128 if info.dtype == np.int8 else 0
        whole: Array = np.rint(pixels.clip(0, 1) * 255) + lowest
        return whole.astype(info.dtype)
    mean, std = (normalization or NORMALIZATIONS["unit"]).per_channel(pixels.shape[-1])
    return stored_values((pixels - mean) / std, info)


def image_format(path: Path) -> str | None:
    """Pillow's name for what the extension says, if it can write that."""
    found = Image.registered_extensions().get(path.suffix.lower())
    return found if found in Image.SAVE else None


def write_picture(path: Path, name: str, array: Array, info: TensorInfo, style: Style) -> None:
    """Undoes `style`, and clips to black and white."""
    axis = channel_axis(name, array.shape, style.channels_first)
    values = array[0] if array.ndim == 4 else array
    values = values[..., None] if axis is None else np.moveaxis(values, axis, -1)
    values = values[..., _order(values.shape[-1], style)]
    if holds_pixels(info, style.normalization):
        pixels = values.astype(np.int64) + (128 if info.dtype == np.int8 else 0)
        if pixels.size and not 0 <= pixels.min() <= pixels.max() <= 255:
            raise InputError(f"output {name!r} has integers that no pixel holds\n  use a .npy file")
    else:
        mean, std = (style.normalization or NORMALIZATIONS["unit"]).per_channel(values.shape[-1])
        pixels = np.rint(np.nan_to_num(real_values(values, info) * std + mean).clip(0, 1) * 255)
    pixels = pixels.astype(np.uint8)
    try:
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        image.save(path, image_format(path))
    except ValueError as error:
        what = TensorType(array.shape, array.dtype)
        raise InputError(f"cannot save {name!r} ({what}) as an image: {error}") from None
