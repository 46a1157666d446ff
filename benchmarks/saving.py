"""Saving and loading beside peers: `python benchmarks/saving.py [large|small|h5|scaling]`.

Needs `pip install safetensors orbax-checkpoint`. `KERAS_BACKEND` chooses the backend.
Every rival goes from the same live model to files, and back into it. Each is handed the
backend's own arrays, or NumPy views of them, and never a copy.
"""

import functools
import importlib
import os
import pathlib
import shutil
import sys
import tempfile

import keras
import numpy as np
import orbax.checkpoint as orbax
from models import stack
from turns import medians

import ckptstructs

BACKEND = keras.backend.backend()
backend = importlib.import_module(BACKEND)
safetensors = importlib.import_module(
    "safetensors.torch" if BACKEND == "torch" else "safetensors.numpy"
)
OURS, DURABLE = "ckptstructs", "ckptstructs, durable"
# These wait for the disk, so they are compared with our durable save.
SYNCED = ("Orbax", "Plain write and fsync")


def view(value):
    if BACKEND == "tensorflow":
        return np.asarray(memoryview(value.read_value()))
    return value.detach().numpy() if BACKEND == "torch" else np.asarray(value)


def rivals(model, folder):
    """Maps each name to a function that saves, and one that loads or None."""
    weights = {str(n): weight for n, weight in enumerate(model.weights)}
    checkpointer = orbax.StandardCheckpointer()

    def at(name):
        return str(folder / name / "w")

    def arrays(native_on):
        convert = (lambda value: value) if native_on == BACKEND else view
        return {name: convert(weight.value) for name, weight in weights.items()}

    def assign(loaded):
        for name, weight in weights.items():
            weight.assign(loaded[name])
        if BACKEND == "jax":
            backend.block_until_ready([weight.value for weight in weights.values()])

    def save_orbax():
        checkpointer.save(at("Orbax"), arrays("jax"), force=True)
        checkpointer.wait_until_finished()

    def load_keras():
        model.load_weights(at("Keras") + ".weights.h5")
        if BACKEND == "jax":
            backend.block_until_ready([weight.value for weight in weights.values()])

    def write_and_fsync():
        with open(at(SYNCED[1]), "wb") as file:
            file.writelines(arrays(None).values())
            file.flush()
            os.fsync(file.fileno())

    found = {
        OURS: (
            lambda: ckptstructs.save_weights(model, at(OURS), fsync=False),
            lambda: ckptstructs.load_weights(model, at(OURS)),
        ),
        "Keras": (lambda: model.save_weights(at("Keras") + ".weights.h5"), load_keras),
        "safetensors": (
            lambda: safetensors.save_file(arrays("torch"), at("safetensors")),
            lambda: assign(safetensors.load_file(at("safetensors"))),
        ),
    }
    if BACKEND == "tensorflow":
        name = "tf.train.Checkpoint"
        found[name] = (
            lambda: backend.train.Checkpoint(model).write(at(name)),
            lambda: backend.train.Checkpoint(model).read(at(name)),
        )
    return found | {
        DURABLE: (lambda: ckptstructs.save_weights(model, at(DURABLE)), None),
        "Orbax": (
            save_orbax,
            lambda: assign(checkpointer.restore(at("Orbax"), arrays("jax"))),
        ),
        SYNCED[1]: (write_and_fsync, None),
    }


def race(model, rounds, only=None):
    """The times to save to a new path, to save over the last save, and to load."""
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = pathlib.Path(name).absolute()
        both = {k: v for k, v in rivals(model, folder).items() if not only or k in only}

        def settle(_):
            os.sync()  # So that nobody pays for the previous rival's writes.

        def clear(rival):
            shutil.rmtree(folder / rival, ignore_errors=True)
            (folder / rival).mkdir()
            settle(rival)

        saves = {k: save for k, (save, _) in both.items()}
        loads = {k: load for k, (_, load) in both.items() if load}
        return [
            medians(turns, rounds, before)
            for turns, before in ((saves, clear), (saves, settle), (loads, settle))
        ]


def table(title, model, rounds):
    print(
        f"\n{title}, on {BACKEND}\n\n| | Save | Overwrite | Load |\n|---|--:|--:|--:|"
    )
    results = race(model, rounds)
    for name in results[0]:
        cells = []
        for times in results:
            ours = times[DURABLE if name in SYNCED and DURABLE in times else OURS]
            taken = times.get(name)
            cells.append(f"{taken * 1e3:,.0f} ms ({taken / ours:.1f})" if taken else "")
        print(f"| {name} | {' | '.join(cells)} |")


def keras_files():
    """Loads of the files that Keras wrote, by its own loader and by ours."""
    print(f"\nKeras's files, on {BACKEND}\n\n| | Keras | ckptstructs |\n|---|--:|--:|")
    for count, width in ((32, 2048), (1_000, 32)):
        layers = [
            keras.layers.Dense(width, kernel_initializer="zeros") for _ in range(count)
        ]
        model = keras.Sequential([keras.Input((width,)), *layers])
        for name, save in (("w.h5", model.save), ("w.weights.h5", model.save_weights)):
            with tempfile.TemporaryDirectory(dir=".") as folder:
                save(file := f"{folder}/{name}")
                os.sync()
                loads = {
                    "Keras": functools.partial(model.load_weights, file),
                    OURS: functools.partial(ckptstructs.load_weights, model, file),
                }
                theirs, ours = map(medians(loads, 5).get, loads)
            cells = (
                f"{theirs * 1e3:,.0f} ms ({theirs / ours:.1f}) | {ours * 1e3:,.0f} ms"
            )
            print(f"| {count:,} Dense({width}), `{name[1:]}` | {cells} |")


def scaling():
    few, many = (race(stack(n, 32), 5, only=[OURS]) for n in (1_000, 10_000))
    for verb, one, ten in zip(("save", "overwrite", "load"), few, many, strict=True):
        print(
            f"Ten times the tensors take {ten[OURS] / one[OURS]:.1f}x the time to {verb}"
        )


PARTS = {
    "large": lambda: table("32 Dense(2048) layers", stack(32, 2048), 7),
    "small": lambda: table("1,000 Dense(32) layers", stack(1_000, 32), 5),
    "h5": keras_files,
    "scaling": scaling,
}

if __name__ == "__main__":
    sys.setrecursionlimit(10_000)  # Keras walks a long Sequential by recursion.
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
