"""What becomes of values that are given another dtype."""

import warnings
from typing import Any

import numpy as np

from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import Array, DType, Sort


def cast(array: Array, dtype: np.dtype[Any]) -> Array:
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # We say it ourselves, with the path.
        try:
            return array.astype(dtype)
        except TypeError:  # Not every pair of the small types has a cast of its own.
            return array.astype("float64").astype(dtype)


def are_equal(one: Array, other: Array) -> bool:
    """Whether two arrays have the same values. A NaN equals a NaN."""
    return one.shape == other.shape and bool(
        np.all((one == other) | ((one != one) & (other != other)))
    )


def rounds(array: Array, dtype: DType) -> bool:
    return not are_equal(cast(cast(array, dtype.numpy), array.dtype), array)


def objection(array: Array, dtype: DType) -> str | None:
    """Names a value that `dtype` would overflow, wrap or cut short. Rounding is fine."""
    values, source = array.ravel(), dtypes.of_array(array)
    narrowed = cast(values, dtype.numpy)
    with np.errstate(all="ignore"):
        if dtype.sort in (Sort.FLOAT, Sort.COMPLEX):
            lost = _overflows(values, narrowed, dtype)
        else:
            # An integer that wraps around wraps back too, but with the other sign.
            lost = cast(narrowed, array.dtype) != values
            lost |= ~np.isclose(_wide(narrowed), _wide(values), rtol=1e-9, atol=0)
            if source.sort is not Sort.INTEGER and dtype.width == 8:
                lost |= _wide(values).real >= float(np.iinfo(dtype.numpy).max)
    if not lost.any():
        return None
    value = values[lost.argmax()]
    return f"has {value} ({source.name}) in the file, which {dtype.name} cannot hold"


def _wide(values: Array) -> Array:
    return cast(
        values, np.dtype("complex128" if values.dtype.kind == "c" else "float64")
    )


def _overflows(values: Array, narrowed: Array, dtype: DType) -> Array:
    import ml_dtypes  # Here, since it is slow to import.

    before, after, limits = _wide(values), _wide(narrowed), ml_dtypes.finfo(dtype.numpy)
    lost: Array = np.isfinite(before) != np.isfinite(after)
    lost |= np.isnan(before) != np.isnan(after)
    # The smallest types have no infinity, and stop at their largest value.
    most = float(limits.max) * (1 + float(limits.eps))
    lost |= np.isfinite(before) & (np.abs(before.real) > most)
    if dtype.sort is Sort.FLOAT:
        lost |= before.imag != 0
    return lost
