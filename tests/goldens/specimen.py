"""The model in the golden files, whose values follow from their paths.

Released files are never rewritten. To add files for a new version of a format, name
them in `FILES` and run `python -m tests.goldens.specimen` on each Keras.
"""

import pathlib
import zlib

import numpy as np
import tensorflow as tf

from ckptstructs import List, Mapping, UniqueNameTracker
from tests.support import (
    KERAS_3,
    Gain,
    Net,
    Variable,
    dense,
    keras,
    ones,
    randomised,
    variables,
)

FOLDER = pathlib.Path(__file__).parent
OWN_FOLDER = FOLDER / ("keras3" if KERAS_3 else "keras2")


def new():
    layer, slots = dense(), UniqueNameTracker()
    for _ in range(2):
        slots.track(Variable(ones()), "x")
    parts = Mapping(
        {"A/é": layer, "": dense(), "long" * 40: Variable(ones())},
        tower=List([keras.layers.BatchNormalization(), layer, tf.Variable(ones())]),
        slots=slots,
        module=Gain(),
        mean=keras.metrics.Mean(name="mean"),
    )
    return randomised(Net(parts))


def expected(model):
    """Counts upward from a number that the variable's first path fixes."""
    starts, found = {}, {}
    for path, variable in variables(model).items():
        start = starts.setdefault(id(variable), zlib.crc32(repr(path).encode()) % 1000)
        count = np.arange(np.prod(variable.shape), dtype="float32")
        found[path] = (start + count).reshape(variable.shape)
    return found


FILES = {
    "v1.weights.h5": lambda model, path: model.save_weights(path),
    "v1.keras": lambda model, path: model.save(path),
    "v1-stock": lambda model, path: tf.train.Checkpoint(model=model).write(path),
}

if __name__ == "__main__":
    OWN_FOLDER.mkdir(exist_ok=True)
    golden = new()
    for at, value in expected(golden).items():
        variables(golden)[at].assign(value)
    for name, write in FILES.items():
        if not any(OWN_FOLDER.glob(f"{name}*")):
            write(golden, str(OWN_FOLDER / name))
