"""What a run costs beside its saves: `KERAS_BACKEND=jax python benchmarks/runs.py`."""

import os
import shutil
import tempfile
import time

import keras
import numpy as np
from turns import medians

import ckptstructs


def small_model():
    model = keras.Sequential(
        [keras.Input((16,)), keras.layers.Dense(32), keras.layers.Dense(1)]
    )
    model.compile("adam", "mse")
    return model


def between_saves(folder):
    """One epoch of 10,000 batches, with its start and its one save."""
    model, x = small_model(), np.ones((80_000, 16), "float32")

    def fit(*callbacks):
        model.fit(x, x[:, 0], batch_size=8, verbose=0, callbacks=list(callbacks))

    times = medians(
        {"plain": fit, "ours": lambda: fit(ckptstructs.TrainingCheckpoint(folder))},
        9,
        lambda _: shutil.rmtree(folder, ignore_errors=True),
    )
    print(
        f"fit: {times['plain']:.2f} s, and {times['ours'] / times['plain']:.3f} times that "
        "with the callback"
    )


class Slow(keras.utils.PyDataset):
    """Each of its 1,000 batches takes 2 ms to read."""

    reads = 0

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        Slow.reads += 1
        time.sleep(0.002)
        return np.ones((8, 16), "float32"), np.ones(8, "float32")


class Clock(keras.callbacks.Callback):
    """Stops at a batch, and notes how long `fit` takes from its start to its first."""

    def __init__(self, stop_at):
        super().__init__()
        self.stop_at, self.wait = stop_at, None

    def on_train_begin(self, logs=None):
        self.start, Slow.reads = time.perf_counter(), 0

    def on_train_batch_begin(self, batch, logs=None):
        self.wait = self.wait or (time.perf_counter() - self.start, Slow.reads)
        self.model.stop_training = batch >= self.stop_at


def resuming(folder):
    start = time.perf_counter()
    list(map(Slow().__getitem__, range(900)))
    reading = time.perf_counter() - start
    for stop_at in (899, 900):
        callbacks = [clock := Clock(stop_at), ckptstructs.TrainingCheckpoint(folder)]
        small_model().fit(Slow(), verbose=0, callbacks=callbacks)
    seconds, reads = clock.wait
    print(
        f"Resuming at batch 900: {reads} reads, in {seconds / reading:.3f} of the time to read 900"
    )


def many_steps(folder):
    root = {"w": np.ones(4)}
    few, many = (
        ckptstructs.CheckpointManager(root, f"{folder}/{n}", keep=None) for n in "ab"
    )
    many.save(0)
    for name in [name for name in os.listdir(f"{folder}/b") if "-0." in name]:
        for step in range(1, 5000):
            shutil.copy(
                f"{folder}/b/{name}", f"{folder}/b/{name.replace('-0.', f'-{step}.')}"
            )
    steps = iter(range(5000, 9999))

    def reopened():
        ckptstructs.CheckpointManager(root, f"{folder}/c").save(next(steps))

    shutil.copytree(f"{folder}/b", f"{folder}/c")
    rivals = {
        "few": lambda: few.save(next(steps)),
        "many": lambda: many.save(next(steps)),
        "reopened": reopened,
        "listing": lambda: sorted(os.listdir(f"{folder}/b")),
    }
    times = medians(rivals, 15)
    more = {
        name: (times[name] - times["few"]) / times["listing"]
        for name in ("many", "reopened")
    }
    print(
        f"A save takes {times['few'] * 1e3:.1f} ms. Beside 5,000 steps it takes "
        f"{more['many']:.1f} listings of {times['listing'] * 1e3:.1f} ms more, and a new "
        f"manager's first {more['reopened']:.1f}"
    )


if __name__ == "__main__":
    for measure in (many_steps, resuming, between_saves):
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            measure(f"{scratch}/run")
