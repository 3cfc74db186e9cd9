"""Sparse weights, made dense as they are read."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
import tflite

from fissile.ir.op import require
from fissile.ir.types import INT64, Array, Shape

_VECTORS = {
    tflite.SparseIndexVector.Int32Vector: tflite.Int32Vector,
    tflite.SparseIndexVector.Uint16Vector: tflite.Uint16Vector,
    tflite.SparseIndexVector.Uint8Vector: tflite.Uint8Vector,
}


def densify(values: Array, shape: Shape, sparsity: Any) -> Array:
    """The file walks the blocks' axes and then the axes within a block, each dense or listed."""
    rank = len(shape)
    order = sparsity.TraversalOrderAsNumpy().tolist() if sparsity.TraversalOrderLength() else []
    blocked = sparsity.BlockMapAsNumpy().tolist() if sparsity.BlockMapLength() else []
    valid = sorted(order) == list(range(rank + len(blocked))) and len(set(blocked)) == len(blocked)
    require(valid and sparsity.DimMetadataLength() == len(order), "a sparse tensor is corrupt")
    levels = [sparsity.DimMetadata(i) for i in range(len(order))]

    extents = list(shape)
    strides = [prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner, axis in enumerate(blocked, rank):
        size = levels[order.index(inner)].DenseSize()
        fits = 0 <= axis < rank and size > 0 and shape[axis] % size == 0
        require(fits, "a sparse tensor's blocks do not fit its shape")
        extents.append(size)
        strides.append(strides[axis])
        extents[axis] //= size
        strides[axis] *= size

    offsets = np.zeros(1, INT64)
    for axis, level in zip(order, levels, strict=True):
        if level.Format() == tflite.DimensionType.DENSE:
            offsets = (offsets[:, None] + np.arange(extents[axis]) * strides[axis]).ravel()
            continue
        segments = _vector(level.ArraySegmentsType(), level.ArraySegments())
        indices = _vector(level.ArrayIndicesType(), level.ArrayIndices())
        counts = np.diff(segments)
        valid = len(counts) == len(offsets) and counts.sum() == len(indices)
        inside = ((counts >= 0) & (counts <= extents[axis])).all() and (indices >= 0).all()
        require(valid and inside and (indices < extents[axis]).all(), "a sparse index is corrupt")
        offsets = np.repeat(offsets, counts) + indices * strides[axis]
    require(len(values) >= len(offsets), "a sparse tensor lacks some of its values")
    dense = np.zeros(prod(shape), values.dtype)
    dense[offsets] = values[: len(offsets)]
    return dense.reshape(shape)


def _vector(kind: int, table: Any) -> Array:
    require(kind in _VECTORS and table is not None, "a sparse tensor lacks its indices")
    vector = _VECTORS[kind]()
    vector.Init(table.Bytes, table.Pos)
    return np.asarray(vector.ValuesAsNumpy() if vector.ValuesLength() else [], INT64)
