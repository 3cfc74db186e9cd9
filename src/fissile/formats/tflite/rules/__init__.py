"""The rules, by family. Importing this package registers them all."""

from fissile.formats.tflite.rules import (
    activations,
    arithmetic,
    control,
    images,
    indexing,
    products,
    recurrent,
    reductions,
    shapes,
)

__all__ = [
    "activations",
    "arithmetic",
    "control",
    "images",
    "indexing",
    "products",
    "recurrent",
    "reductions",
    "shapes",
]
