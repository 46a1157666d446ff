"""A cast may round, and no more. Python's exact numbers are the oracle."""

import cmath
import itertools
import warnings

import ml_dtypes
import numpy as np
import pytest

from ckptstructs import MismatchError, load_weights, save_weights
from ckptstructs.graph import casts, dtypes

INTEGERS = ["int8", "uint8", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float8_e4m3fn", "bfloat16", "float16", "float32", "float64", "complex64"]
NAMES = ["bool", *INTEGERS, *FLOATS]
NUMBERS = [0, 1, -1, 2, 0.75, 1e-30, 255, 256, 1e3, 65504, 1e5, 2**31, 2**53 + 1, 2**63]
NUMBERS += [2**63 - 1, 2**64 - 1, -(2**63), 1e39, 1j, float("inf"), float("nan")]


def exact(array):
    return array.item() if array.dtype.kind in "biuc" else float(array)


def can_hold(name, number):
    if name != "complex64" and complex(number).imag:
        return False
    if name not in FLOATS:
        least, most = (
            (0, 1) if name == "bool" else (np.iinfo(name).min, np.iinfo(name).max)
        )
        number = number.real
        return (
            cmath.isfinite(number)
            and number == int(number)
            and least <= int(number) <= most
        )
    if not cmath.isfinite(number):
        return cmath.isnan(number) or name != "float8_e4m3fn"
    limits = ml_dtypes.finfo(dtypes.named(name).numpy)
    return abs(number) / (1 + float(limits.eps) / 4) <= float(limits.max)


def test_every_pair_of_types():
    for source, target, number in itertools.product(NAMES, NAMES, NUMBERS):
        if source != target and can_hold(source, number):
            array = np.array(number if source in FLOATS else int(number))
            array = casts.cast(array, dtypes.named(source).numpy)
            objection = casts.objection(array, dtypes.named(target))

            assert (objection is None) == can_hold(target, exact(array)), (
                source,
                target,
                number,
            )


@pytest.mark.parametrize(
    "hold", [lambda a: a, lambda a: [a.copy() for _ in range(6000)]]
)
def test_a_load_refuses_a_cast_that_destroys_a_value(hold, path):
    target = {"a": hold(np.zeros(2, "float16")), "b": np.zeros(2)}
    save_weights({"a": hold(np.array([0.1, 1e6])), "b": np.ones(2)}, path)
    with pytest.raises(
        MismatchError, match=r"1000000\.0 \(float64\).*float16 cannot hold"
    ):
        load_weights(target, path)
    assert not target["b"].any()

    save_weights({"a": hold(np.array([0.1, 1e3])), "b": np.ones(2)}, path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        load_weights(target, path)
    np.testing.assert_equal(target["a"], hold(np.array([0.1, 1e3], "float16")))
