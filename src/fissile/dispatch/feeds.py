"""The caller's arrays, checked against a model and brought into the form that kernels read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fissile.dispatch.aliasing import Footprint
from fissile.errors import InputError
from fissile.formats.load import fits
from fissile.formats.source import TensorInfo
from fissile.ir.types import Array, DType, TensorType, standard_type
from fissile.runtime.caches import prefix_of

_NAMES_SHOWN = 8
"""The most that an error lists. A decoder has two inputs and two outputs for each layer."""


def take_inputs(feeds: object, declared: Mapping[str, TensorInfo]) -> list[Array]:
    """In the model's order. An array that is already right is not copied."""
    if type(feeds) is not dict and not isinstance(feeds, Mapping):
        if len(declared) != 1:
            raise InputError(
                f"give a dict of the inputs {_names(declared)}, not a {type(feeds).__name__}"
            )
        feeds = dict.fromkeys(declared, feeds)
    if feeds.keys() != declared.keys():
        missing = [name for name in declared if name not in feeds]
        unknown = [name for name in feeds if name not in declared]
        faults = [f"there is no input {_names(unknown)}"] * bool(unknown)
        faults += [f"the input {x!r} ({_text(declared[x])}) is missing" for x in missing[:1]]
        faults += [f"missing too: {_names(missing[1:])}"] * (len(missing) > 1)
        raise InputError(f"{'; '.join(faults)}. The model takes {_names(declared) or 'no inputs'}")
    return [_conform(name, feeds[name], info) for name, info in declared.items()]


def _conform(name: str, given: object, info: TensorInfo) -> Array:
    array = given if type(given) is np.ndarray else _as_array(name, given)
    if array.dtype != info.dtype:
        array = _convert(name, array, info, is_typed=hasattr(given, "dtype"))
    if array.ndim < len(info.shape) and fits((1, *array.shape), info):
        array = array[None]
    flags = array.flags
    is_in_place = (flags.c_contiguous and flags.aligned) or prefix_of(array)
    return array if is_in_place else np.array(array, order="C")


def _as_array(name: str, given: object) -> Array:
    try:
        return np.asarray(_from_torch(given) if hasattr(given, "detach") else given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {name!r} is no array: {error}") from None


def _from_torch(tensor: Any) -> object:
    """NumPy sees no tensor that a graph holds, and PyTorch hands it no float that it lacks."""
    plain = tensor.detach().cpu()
    is_narrow = str(getattr(plain, "dtype", "")).startswith(("torch.bfloat16", "torch.float8"))
    return plain.float() if is_narrow else plain


def _kind(dtype: DType) -> str:
    """NumPy does not know that bfloat16 is a float, or int4 an integer."""
    return standard_type(dtype).kind


def _convert(name: str, array: Array, info: TensorInfo, is_typed: bool) -> Array:
    """Floats to floats, and integers to integers that hold them. Anything else would be a guess."""
    have, want = _kind(array.dtype), _kind(info.dtype)
    if want == "f" and (have == "f" or (have in "iu" and not is_typed)):
        with np.errstate(over="ignore"):
            return array.astype(info.dtype)
    # Quantised integers have a scale, so those of another type are not the same numbers.
    same_meaning = (
        info.quantization is None or not is_typed or array.dtype.newbyteorder() == info.dtype
    )
    if have in "iub" and want in "iub" and same_meaning:
        converted = array.astype(info.dtype)
        if np.array_equal(converted, array):
            return converted
    came = {"U": "text", "O": "a Python object"}.get(have, TensorType(array.shape, array.dtype))
    advice = f"\n  {_advice(have, info)}" if have in "iuf" else ""
    raise InputError(f"input {name!r} must be {_text(info)}, but {came} came{advice}")


def _advice(have: str, info: TensorInfo) -> str:
    """Why numbers of the kind `have` were not converted, and how to do it."""
    if _kind(info.dtype) == "f":
        return "scale it as the model expects, and convert it"
    convert = f".astype({info.dtype.name!r})"
    if (grid := info.quantization) is not None:
        scale, zero = "scale", "zero_point"
        if len(grid.scale) == 1:
            scale, zero = f"{grid.scale[0]:.9g}", str(grid.zero_point[0])
        limits = np.iinfo(info.dtype)
        return (
            "it is quantised, and other types could be real values or stored ones\n"
            f"  for real values, give np.clip(np.rint(x / {scale}) + {zero}, "
            f"{limits.min}, {limits.max}){convert}\n  for stored ones, give x{convert}"
        )
    if have == "f":
        return f"floats are not rounded for you: give np.rint(x){convert}"
    return f"some of its values do not fit in {info.dtype.name}"


def take_outputs(
    out: object,
    types: Mapping[str, TensorType],
    inputs: Sequence[Array],
    model_files: Sequence[Path],
) -> dict[str, Array]:
    """The arrays that the caller wants filled, once they are known to be safe to write."""
    if not isinstance(out, Mapping):
        raise InputError(f"out must be a dict of arrays for some of {_names(types)}")
    taken: dict[str, Array] = {}
    for name, array in out.items():
        if name not in types:
            raise InputError(f"there is no output {name!r}. The model gives {_names(types)}")
        wanted = types[name]
        is_array = isinstance(array, np.ndarray)
        if not is_array or array.shape != wanted.shape or array.dtype != wanted.dtype:
            came = TensorType(array.shape, array.dtype) if is_array else type(array).__name__
            raise InputError(f"out[{name!r}] must be an array of {wanted}, but {came} came")
        if not (array.flags.c_contiguous and array.flags.aligned and array.flags.writeable):
            raise InputError(f"out[{name!r}] must be writeable and C-contiguous")
        footprint = Footprint.of(array)
        if any(map(footprint.overwrites, (*inputs, *taken.values()))):
            raise InputError(f"out[{name!r}] shares memory with an input or another output")
        if file := footprint.overwritten_file(model_files):
            raise InputError(f"out[{name!r}] maps {str(file)!r}, which is a file of the model")
        taken[name] = array
    return taken


def _names(names: Mapping[str, object] | Sequence[object]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, list(names)[:_NAMES_SHOWN])) + f" and {more} more" * (more > 0)


def _text(info: TensorInfo) -> str:
    between = ", " if any(isinstance(size, str) for size in info.shape) else "x"
    return f"{info.dtype.name}[{between.join(map(str, info.shape))}]"
