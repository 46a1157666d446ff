"""Statistics of a tensor, in pieces, so that no full-size temporary is made."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, TypeGuard

import numpy as np

from ckptstructs.formats.catalog import Tensor
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph.dtypes import STRING, Array, Sort
from ckptstructs.graph.nodes import DESCRIPTION

_PIECE = 1 << 20
_LAYOUT = re.compile(rb'"sharded":(true|false),(?="key":)')


def read(file: WeightsFile, tensor: Tensor) -> Array | None:
    """The values, or None for the opaque state of something like an iterator."""
    if tensor.key.endswith(DESCRIPTION) and tensor.dtype is STRING:
        # How an array was laid out among processes is no part of its value.
        return np.array(_LAYOUT.sub(b"", file.read_text(tensor.key)), object)
    if tensor.dtype.sort is not Sort.OPAQUE:
        return file.read(tensor.key)
    file.check([tensor.key])
    return None


def is_numeric(array: Array | None) -> TypeGuard[Array]:
    return array is not None and array.dtype != object


def _pieces(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    return (flat[start : start + _PIECE] for start in range(0, flat.size, _PIECE))


def _wide(piece: Array) -> Array:
    return piece.astype("complex128" if piece.dtype.kind == "c" else "float64")


@np.errstate(all="ignore")
def statistics(array: Array) -> dict[str, Any]:
    """Sums up a tensor's values.

    NaNs are counted, and left out of the rest. Complex values count by magnitude.
    """
    low, high, total, nans, infinities = math.inf, -math.inf, 0.0, 0, 0
    for piece in map(_wide, _pieces(array)):
        values = np.abs(piece) if piece.dtype.kind == "c" else piece
        values = values[~np.isnan(piece)]
        nans += piece.size - values.size
        infinities += int(np.isinf(values).sum())
        low, high = values.min(initial=low), values.max(initial=high)
        total += values.sum()
    count = array.size - nans
    extremes = (float(low), float(high), float(total / count)) if count else (None,) * 3
    named = dict(zip(("min", "max", "mean"), extremes, strict=True))
    return {**named, "nans": nans, "infinities": infinities}


@np.errstate(all="ignore")
def difference(
    a: Array | None, b: Array | None, atol: float, rtol: float
) -> tuple[int, float | None]:
    """How many values differ, and by how much at most. A NaN equals a NaN."""
    if not (is_numeric(a) and is_numeric(b)):
        return int(np.sum(a != b)), None
    count, largest = 0, 0.0
    for one, other in zip(_pieces(a), _pieces(b), strict=True):
        x, y = _wide(one), _wide(other)
        gap = np.abs(x - y)
        if one.dtype.kind in "iu" and one.dtype == other.dtype:
            # Past 2**53, a float cannot tell neighbouring integers apart.
            exact = np.maximum(one, other) - np.minimum(one, other)
            gap = exact.view(f"u{exact.itemsize}").astype("float64")
        is_near = np.isfinite(gap) & (gap <= atol + rtol * np.abs(x))
        is_same = (np.isinf(x) & (x == y)) | (np.isnan(x) & np.isnan(y))
        differing = gap[~(is_near | is_same)]
        count += differing.size
        largest = float(differing.max(initial=largest))
    return count, largest
