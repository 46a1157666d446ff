"""Saving and loading beside peers: `python benchmarks/saving.py [small|large|...]`.

Needs `pip install safetensors orbax-checkpoint`. Every rival goes from the same live
model to files, and back into it.
"""

import os
import pathlib
import shutil
import sys
import tempfile

import keras
import numpy as np
import orbax.checkpoint as orbax
import safetensors.numpy
import tensorflow as tf
from turns import medians

import ckptstructs


def stack(count, width):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            # One attribute each, so that every rival finds every layer.
            for index in range(count):
                layer = keras.layers.Dense(width)
                layer.build((None, width))
                setattr(self, f"dense_{index}", layer)
            self.built = True

    return Net()


def rivals(model, folder):
    """Maps each name to a function that saves, and one that loads or None."""
    weights = {str(n): weight for n, weight in enumerate(model.weights)}
    names, blanks = list(weights), [""] * len(weights)
    tensors = [tf.identity(weight) for weight in weights.values()]
    arrays = [tensor.numpy() for tensor in tensors]
    checkpointer = orbax.StandardCheckpointer()

    def at(name):
        return str(folder / name / "w")

    def values():
        return {name: weight.numpy() for name, weight in weights.items()}

    def assign(loaded):
        for name, weight in weights.items():
            weight.assign(np.asarray(loaded[name]))

    def save_orbax():
        checkpointer.save(at("Orbax"), values())
        checkpointer.wait_until_finished()

    def write_and_fsync():
        with open(at("write + fsync"), "wb") as file:
            for array in arrays:
                file.write(array)
            file.flush()
            os.fsync(file.fileno())

    return {
        "ckptstructs": (
            lambda: ckptstructs.save_weights(model, at("ckptstructs"), fsync=False),
            lambda: ckptstructs.load_weights(model, at("ckptstructs")),
        ),
        "ckptstructs, durable": (
            lambda: ckptstructs.save_weights(model, at("ckptstructs, durable")),
            None,
        ),
        "Keras": (
            lambda: model.save_weights(at("Keras") + ".weights.h5"),
            lambda: model.load_weights(at("Keras") + ".weights.h5"),
        ),
        "tf.train.Checkpoint": (
            lambda: tf.train.Checkpoint(model).write(at("tf.train.Checkpoint")),
            lambda: tf.train.Checkpoint(model).read(at("tf.train.Checkpoint")),
        ),
        "safetensors": (
            lambda: safetensors.numpy.save_file(values(), at("safetensors")),
            lambda: assign(safetensors.numpy.load_file(at("safetensors"))),
        ),
        "Orbax": (save_orbax, lambda: assign(checkpointer.restore(at("Orbax")))),
        "bare op": (
            lambda: tf.raw_ops.SaveV2(
                prefix=at("bare op"),
                tensor_names=names,
                shape_and_slices=blanks,
                tensors=tensors,
            ),
            lambda: tf.raw_ops.RestoreV2(
                prefix=at("bare op"),
                tensor_names=names,
                shape_and_slices=blanks,
                dtypes=[tf.float32] * len(names),
            ),
        ),
        "write + fsync": (write_and_fsync, None),
    }


def race(model, rounds, only=None):
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = pathlib.Path(name).absolute()
        both = {k: v for k, v in rivals(model, folder).items() if not only or k in only}

        def clear(rival):
            shutil.rmtree(folder / rival, ignore_errors=True)
            (folder / rival).mkdir()
            os.sync()  # So that nobody pays for the previous rival's writes.

        saves = medians({k: save for k, (save, _) in both.items()}, rounds, clear)
        os.sync()
        return saves, medians(
            {k: load for k, (_, load) in both.items() if load}, rounds
        )


def table(title, model, rounds):
    print(f"\n{title}\n\n| | Save | Ratio | Load | Ratio |\n|---|--:|--:|--:|--:|")
    results = race(model, rounds)
    for name in results[0]:
        cells = [
            f"{times[name] * 1e3:,.0f} ms | {times[name] / times['ckptstructs']:.2f}"
            if name in times
            else " | "
            for times in results
        ]
        print(f"| {name} | {' | '.join(cells)} |")


def scaling():
    few, many = (race(stack(n, 32), 5, only=["ckptstructs"]) for n in (1_000, 10_000))
    for verb, one, ten in zip(("save", "load"), few, many, strict=True):
        ratio = ten["ckptstructs"] / one["ckptstructs"]
        print(f"Ten times the tensors take {ratio:.1f}x the time to {verb}")


def memory():
    """Reads the peak resident size from /proc, and so needs Linux."""

    def status(field):
        lines = pathlib.Path("/proc/self/status").read_text().splitlines()
        return (
            next(int(line.split()[1]) for line in lines if line.startswith(field)) << 10
        )

    model = stack(32, 2048)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for call in (ckptstructs.save_weights, ckptstructs.load_weights):
            pathlib.Path("/proc/self/clear_refs").write_text("5")
            before = status("VmRSS")
            call(model, f"{folder}/w")
            extra = (status("VmHWM") - before) / (4 * model.count_params())
            print(f"{call.__name__}: extra peak memory is {extra:.0%} of the weights")


PARTS = {
    "memory": memory,  # First, while no freed memory is lying about.
    "small": lambda: table("1,000 Dense(32) layers", stack(1_000, 32), 15),
    "large": lambda: table("32 Dense(2048) layers", stack(32, 2048), 9),
    "scaling": scaling,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
