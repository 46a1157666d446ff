"""Whether two tensors hold the same values, in whatever order."""

import numpy as np

from ckptstructs.graph.dtypes import Array

# A few numbers that no transpose, reshape or padding with zeros changes.
Fingerprint = Array


def fingerprint(values: Array) -> Fingerprint:
    flat = np.nan_to_num(np.asarray(values, "float32").ravel(), posinf=0, neginf=0)
    sizes = np.abs(flat)
    found = [
        sizes.sum(dtype="f8"),
        flat.sum(dtype="f8"),
        np.square(flat).sum(dtype="f8"),
    ]
    return np.array([*found, sizes.max(initial=0)], "f8")


def distances(one: Fingerprint, others: Array) -> Array:
    """From a fingerprint to each row of `others`, relative to its size."""
    scale = np.maximum(one[[0, 0, 2, 3]], 1e-30)
    found: Array = (np.abs(others.reshape(-1, 4) - one) / scale).max(axis=1, initial=0)
    return found


def difference(ours: Array, theirs: Array) -> float:
    """The largest between the sorted values, relative to the largest value.

    Ours may have each value several times, as a table of positions has for each example.
    """
    repeats, rest = divmod(ours.size, theirs.size or 1)
    if rest or not repeats or not theirs.size:
        return np.inf
    one, other = (np.sort(np.asarray(a, "float32"), axis=None) for a in (ours, theirs))
    scale = max(abs(other[0]), abs(other[-1]))
    largest = np.abs(one.reshape(-1, repeats) - other[:, None]).max()
    # All zeros would be equal whatever the weights.
    return float(largest / scale) if scale and np.isfinite(largest) else np.inf
