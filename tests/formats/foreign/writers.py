"""Each way in which Keras writes a file, with the real writer."""

import inspect

import numpy as np
import pytest

from tests.support import KERAS_3, keras, random_like


def _whole(name):
    def write(model, folder):
        model.save(str(folder / name))
        return folder / name

    return write


def _weights(name, **options):
    def write(model, folder):
        model.save_weights(str(folder / name), **options)
        return folder / name

    return write


WRITERS = {
    "h5": _whole("model.h5"),
    "keras": _whole("model.keras"),
    "weights.h5": _weights("model.weights.h5"),
}
if not KERAS_3:
    WRITERS["h5 of weights"] = _weights("weights.h5")
if "max_shard_size" in inspect.signature(keras.Model.save_weights).parameters:
    WRITERS["shards"] = _weights("model.weights.h5", max_shard_size=1e-6)
WITH_WIRING = ("h5", "keras")
# A subclassed model has no config that a whole-model .h5 could hold.
FOR_SUBCLASSES = [name for name in WRITERS if name != "h5"]


def each(names=WRITERS):
    return pytest.mark.parametrize(
        "write", [WRITERS[n] for n in names], ids=list(names)
    )


def scrambled(model):
    for variable in model.weights:
        variable.assign(random_like(variable))
    return model


def numbers(variables):
    return [np.array(variable.numpy()).tobytes() for variable in variables]
