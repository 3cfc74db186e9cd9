"""The rules, by family. Importing this package registers them all."""

from fissile.formats.tflite.rules import (
    activations,
    arithmetic,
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
    "images",
    "indexing",
    "products",
    "recurrent",
    "reductions",
    "shapes",
]
