"""Real SIGKILLs and damaged files: `python benchmarks/soak.py [kills|damage] [COUNT]`.

It stops at the first thing that is lost, or that loads wrongly. The root has a Keras model
with its optimizer, a torch module, NumPy arrays and plain state. Keras runs on torch with one
thread, since a process that has started TensorFlow or JAX cannot safely fork.
"""

import collections
import itertools
import os
import pathlib
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings

os.environ.update(KERAS_BACKEND="torch", OMP_NUM_THREADS="1")

import keras
import numpy as np
import torch

from ckptstructs import (
    CheckpointManager,
    CheckpointWarning,
    CorruptCheckpointError,
    load_weights,
    save_weights,
)

RNG, KEEP, BLANK = random.Random(0), 2, -1
WAYS = ("save_weights", "manager", "background")


MODEL = keras.Sequential([keras.Input((16,)), keras.layers.Dense(16)])
MODEL.compile("adam", "mse")
MODEL.optimizer.build(MODEL.trainable_weights)
MODULE = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16))
ROOT = {"model": MODEL, "module": MODULE}


def tensors():
    variables = MODEL.variables + MODEL.optimizer.variables
    return [*(each.value.data for each in variables), *MODULE.state_dict().values()]


def plain_state_at(step):
    arrays = {f"w{n}": np.arange(4**n, dtype="float32") + step for n in range(1, 8)}
    return {**arrays, "step": step, "log": [step, f"step {step}"]}


def root_at(step):
    """Every value tells its step and its place, so a mixture or a swap shows."""
    for place, tensor in enumerate(tensors()):
        tensor.fill_(100 * step + place)
    ROOT.update(plain_state_at(step))
    return ROOT


def assert_whole(root, step):
    for place, tensor in enumerate(tensors()):
        assert (tensor == 100 * step + place).all(), f"a tensor is not of step {step}"
    for key, value in plain_state_at(step).items():
        assert np.array_equal(root[key], value), f"{key} is not that of step {step}"


def keep_saving(way, folder, first, pipe):
    """Writes to the pipe when it begins, and then whenever one more step is promised."""
    root = root_at(first)
    manager = way != "save_weights" and CheckpointManager(root, folder, keep=KEEP)
    os.write(pipe, b".")
    for step in itertools.count(first):
        root_at(step)
        if manager:
            manager.save(step, wait=way == "manager")
        else:
            save_weights(root, folder / "w", fsync=step % 2 == 0)
        if way != "background" or step > first:  # This save waited for the one before.
            os.write(pipe, b".")


def kill_one(way, folder, first, span):
    """Returns the last step that was promised."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            keep_saving(way, folder, first, writing)
        finally:
            traceback.print_exc()
            os._exit(1)
    os.close(writing)
    with open(reading, "rb", buffering=0) as pipe:
        pipe.read(1)
        time.sleep(RNG.uniform(0, span))
        os.kill(child, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1]), "a save failed"
        return first - 1 + len(pipe.read())


def newest_step(way, folder):
    """Loads all that is kept."""
    root = root_at(BLANK)
    if way == "save_weights":
        load_weights(root, folder / "w")
        assert_whole(root, root["step"])
        return root["step"]
    manager = CheckpointManager(root, folder, keep=KEEP)
    steps = manager.steps
    assert steps[-KEEP:] == list(range(steps[-1] + 1))[-KEEP:], "a step is lost"
    for step in steps:
        assert_whole(root, manager.restore(step))
    return steps[-1]


def kills(top, count):
    newest, seen = dict.fromkeys(WAYS, 0), collections.Counter()
    spans = dict.fromkeys(WAYS, 0.02)
    save_weights(root_at(0), top / WAYS[0] / "w")
    for way in WAYS[1:]:
        CheckpointManager(root_at(0), top / way).save(0)
    for way in itertools.islice(itertools.cycle(WAYS), count):
        promised = kill_one(way, top / way, newest[way] + 1, spans[way])
        # Keeps the span at about one and a half saves, however fast the machine is.
        spans[way] *= 0.96 if promised > newest[way] else 1.02
        seen["saves that ended"] += promised - newest[way]
        newest[way] = newest_step(way, top / way)
        assert newest[way] >= promised, f"step {promised} is lost"
        seen[
            "kills after a commit" if newest[way] > promised else "kills before one"
        ] += 1
    seen["files left"] = sum(file.is_file() for file in top.rglob("*"))
    return seen


def damaged(content, other):
    """`other` is the same file of another step."""
    at = RNG.randrange(len(content))
    end = min(len(content), at + RNG.choice([1, 8, 512, 4096]))
    middles = [
        bytes([content[at] ^ 1 << RNG.randrange(8)]) + content[at + 1 : end],
        bytes(end - at),
        RNG.randbytes(end - at),
        other[at:end],
        content[at:end] * 2,
        b"",
    ]
    kinds = [content[:at] + middle + content[end:] for middle in middles]
    return RNG.choice([kind for kind in (*kinds, content[:at]) if kind != content])


def damage(top, count):
    root, seen = root_at(0), collections.Counter()
    manager = CheckpointManager(root, top)
    for step in (1, 2):
        root_at(step)
        manager.save(step)
    pairs = list(zip(*(sorted(top.glob(f"*-{n}.*")) for n in (2, 1)), strict=True))
    for _ in range(count):
        file, other = RNG.choice(pairs)
        content = file.read_bytes()
        file.write_bytes(damaged(content, other.read_bytes()))
        root_at(BLANK)
        try:
            load_weights(root, top / "ckptstructs-2")
            left = 2
        except CorruptCheckpointError:
            left = BLANK
        assert_whole(root, left)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            resumed = CheckpointManager(root, top).restore()
        assert_whole(root, resumed)
        assert resumed == 2 or caught, "a damaged step was passed over in silence"
        seen["loaded whole" if left == 2 else "refused"] += 1
        seen[f"resumed at step {resumed}"] += 1
        file.write_bytes(content)
    return seen


if __name__ == "__main__":
    warnings.simplefilter("error", CheckpointWarning)
    count = int(sys.argv[2]) if sys.argv[2:] else 10_000
    for name in sys.argv[1:2] or ("kills", "damage"):
        folder = pathlib.Path(tempfile.mkdtemp(dir=".", prefix="soak-"))
        print(
            name, count, dict({"kills": kills, "damage": damage}[name](folder, count))
        )
        shutil.rmtree(folder)  # It stays if a check fails.
