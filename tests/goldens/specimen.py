"""The model in the golden files, whose values follow from their paths.

Released files are never rewritten. To add files for a new version of a format, name
them in `FILES` and run `python -m tests.goldens.specimen` on the oldest Keras 3 and on
Keras 2.15. `keras3/v2-sharded` is the file `w` of the job `sharded` in `tests/distributed`, on JAX.
"""

import argparse
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import pickle
import random
import tempfile
import types
import uuid
import zlib
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np

import ckptstructs
from ckptstructs import (
    List,
    Mapping,
    TrainingCheckpoint,
    UniqueNameTracker,
    save_weights,
)
from ckptstructs.exchange.copying import convert
from tests.checkpoint.hooked import Glossary
from tests.optional import tf
from tests.support import (
    BACKEND,
    KERAS_3,
    Gain,
    Net,
    Variable,
    X,
    Y,
    dense,
    keras,
    ones,
    randomised,
    variables,
)

FOLDER = pathlib.Path(__file__).parent
OWN_FOLDER = FOLDER / ("keras3" if KERAS_3 else "keras2")
MASK = np.array([0, -np.inf])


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


def new_run():
    """Adds what only our own format holds. It has no TensorFlow-only part."""
    stack = keras.Sequential(
        [keras.Input((3,)), dense(), keras.layers.Dropout(0.5), dense(name="top")]
    )
    model = randomised(Net(Mapping({"A/é": stack, "plain": List([Variable(ones())])})))
    model.compile("adam", "mse")
    return {"model": model, "words": keras.layers.StringLookup()}


def new_towers(keys):
    """Unnamed twins, which only their places in the graph tell apart."""
    inputs = [keras.Input((3,), name=key) for key in keys]
    held = {key: dense() for key in keys}
    outputs = [held[key](x) for key, x in zip(keys, inputs, strict=True)]
    return keras.Model(inputs, outputs), held


def write_towers(path):
    model, held = new_towers("ab")
    numbered(held)
    save_weights(model, path)


def write_converted(path):
    model, held = new_towers("ab")
    numbered(held)
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.keras")
        convert(folder, path, None, [])


def slots(run):
    """The optimizer's slots, under the paths of their variables."""
    optimizer, held = run["model"].optimizer, variables(run["model"])
    position = {id(v): n for n, v in enumerate(run["model"].trainable_variables)}
    return {
        name: {
            str(path): getattr(optimizer, name)[position[id(v)]]
            for path, v in held.items()
        }
        for name in ("_momentums", "_velocities")
    }


def numbered(model):
    for path, value in expected(model).items():
        variables(model)[path].assign(value)
    return model


def write_run(path):
    run = new_run()
    run["words"].set_vocabulary(["é", "b"])
    run["model"].optimizer.build(run["model"].trainable_variables)
    run["model"].optimizer.iterations.assign(7)
    numbered([run["model"], slots(run)])
    save_weights(run, path)


def fit_in_folder(folder, epochs):
    """Two batches an epoch, which change nothing. The second epoch scores best."""

    class Score(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["score"] = float(epoch == 1)

    model = randomised(Net(List([dense()])))
    if not pathlib.Path(folder).exists():
        numbered(model)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    callbacks = [
        Score(),
        TrainingCheckpoint(folder, keep=1, monitor="score", mode="max"),
    ]
    model.fit(X, Y, batch_size=4, epochs=epochs, verbose=0, callbacks=callbacks)
    return model


def fit_with_state(folder, state, stop_at=None):
    """Four batches an epoch, for at most two epochs. It may stop in the second."""

    class Count(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            state["batches"] += 1
            self.model.stop_training = state["batches"] == stop_at

    model = randomised(Net(List([dense()])))
    if not pathlib.Path(folder).exists():
        numbered(model)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    stopping = keras.callbacks.EarlyStopping("loss", patience=9, min_delta=1e9)
    callbacks = [Count(), stopping, TrainingCheckpoint(folder, keep=1, state=state)]
    model.fit(X, Y, 2, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
    return model, stopping


def new_pickled():
    """Only TensorFlow's variables, since Keras's own pickles do not outlast a version."""
    slots, owner = UniqueNameTracker(), ckptstructs.Checkpointable()
    slots.track(tf.Variable(ones()), "x")
    owner.parts = Mapping(slots=slots, rows=List([tf.Variable(ones())]))
    return owner


def write_pickle(path):
    owner = new_pickled()
    numbered(owner.parts)
    # Pickles name classes and functions by their modules, also those of hidden objects.
    holder = ckptstructs.Checkpointable()
    holder.held = keras.metrics.Mean()
    hidden = [type(holder._trackable_children()["held"]), type(owner.parts.weights[0])]
    public = {name: getattr(ckptstructs, name) for name in ckptstructs.__all__}
    pathlib.Path(path).write_bytes(pickle.dumps((owner, public, hidden * KERAS_3)))


def new_state(is_blank=False):
    """State outside Keras, and what hooks add, beside a frozen layer and wired twins."""
    model, held = new_towers("ab")
    numbered(held)
    held["a"].trainable = False
    if is_blank:
        randomised(held["b"])
    glossary, n = Glossary(), int(not is_blank)
    glossary.words, glossary.built = b"\xff\n" * n, True
    plain = {
        "epoch": 3 * n,
        "name": "é" * n,
        "best": (float("inf") if n else 0.0, b"\0" * n),
        "mean": np.arange(3) * n,
        "log": [{"loss": np.float32(i), 7: np.full(2, i)} for i in range(600 * n)],
    }
    root = {
        "model": model,
        "glossary": glossary,
        "rng": random.Random(n),
        "plain": plain,
    }
    return root, held


class Mode(enum.Flag):
    READ, WRITE = 1, 2


@dataclasses.dataclass
class Stats:
    count: int


class Tagged(list):
    def __repr__(self):
        return f"{list(self)} {vars(self)}"


def new_values():
    """Each type of plain data, once as nodes and once folded into a deque."""

    def values():
        tagged, zone = Tagged([1]), datetime.timezone(datetime.timedelta(hours=2))
        tagged.tag = "é"
        return {
            "numbers": (
                1 << 2000,
                1j,
                decimal.Decimal("0.1"),
                fractions.Fraction(1, 3),
            ),
            "texts": ["\ud800", b"\0", bytearray(2), uuid.UUID(int=7)],
            "paths": [pathlib.Path("a/b"), pathlib.PureWindowsPath("c:/d")],
            "times": [datetime.datetime(2020, 1, 2, tzinfo=zone), datetime.time(3)],
            "keys": {7: 0, "8": 1, (1, "a"): 2, None: 3, datetime.date(2020, 1, 2): 4},
            "dicts": [Counter("aab"), defaultdict(list, a=[1]), OrderedDict(b=1)],
            "sets": [{1}, frozenset({2})],
            "records": [Stats(3), argparse.Namespace(a=1), types.SimpleNamespace(b=2)],
            "arrays": [np.arange(2, dtype=">i4"), np.array(["a"]), np.ones(2, "f4")],
            "others": [Mode.READ | Mode.WRITE, Mode.READ, range(3), np.int8(3), tagged],
        }

    return {"nodes": values(), "folded": deque([values()], maxlen=2)}


def new_torch():
    """Version 1 had the parameters by position, and a save had to skip the buffers."""
    import torch

    model = Net(
        torch.nn.ModuleDict({"b": torch.nn.Linear(3, 3), "a": torch.nn.BatchNorm1d(3)})
    )
    model.built = True
    return model


def write_torch(path):
    model = new_torch()
    for number, parameter in enumerate(model.parts.module.parameters()):
        parameter.data.fill_(number + 2)
    save_weights(model, path, skip="parts/own_variables")


def expected(model):
    """Counts upward from a number that the variable's first path fixes."""
    starts, found = {}, {}
    for path, variable in variables(model).items():
        start = starts.setdefault(id(variable), zlib.crc32(repr(path).encode()) % 1000)
        count = np.arange(np.prod(variable.shape), dtype="float32")
        found[path] = (start + count).reshape(variable.shape)
    return found


FILES = {
    "v1.weights.h5": lambda path: numbered(new()).save_weights(path),
    "v1.keras": lambda path: numbered(new()).save(path),
    "v1-stock": lambda path: tf.train.Checkpoint(model=numbered(new())).write(path),
    "v1-own": write_run,
    "v1-towers": write_towers,
    "v1.pickle": write_pickle,
    "v1-folder": lambda path: fit_in_folder(path, epochs=3),
    "v2-folder": lambda path: fit_with_state(path, {"batches": 0}, stop_at=7),
    "v2.pickle": write_pickle,
    "v2-own": write_run,
    "v2-towers": write_towers,
    "v2-state": lambda path: save_weights(new_state()[0], path, skip_frozen=True),
    "v2-converted": write_converted,
    "v2.safetensors": lambda path: convert(OWN_FOLDER / "v2-own", path, "model", []),
    "v3-folder": lambda path: fit_with_state(
        path, {"batches": 0, "mask": MASK}, stop_at=7
    ),
    "v3-own": write_run,
    "v3-towers": write_towers,
    "v3-state": lambda path: save_weights(new_state()[0], path, skip_frozen=True),
    "v3-values": lambda path: save_weights(new_values(), path),
    "v3-converted": write_converted,
    "v3.safetensors": lambda path: convert(OWN_FOLDER / "v3-own", path, "model", []),
}
if BACKEND == "torch":
    FILES = {"v1-torch": write_torch}

if __name__ == "__main__":
    OWN_FOLDER.mkdir(exist_ok=True)
    for name, write in FILES.items():
        if not any(OWN_FOLDER.glob(f"{name}*")):
            write(str(OWN_FOLDER / name))
