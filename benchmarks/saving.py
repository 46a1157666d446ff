"""Saving and loading beside peers: `python benchmarks/saving.py [large|huge|small|h5|scaling]`.

Needs `pip install safetensors orbax-checkpoint`. `KERAS_BACKEND` chooses the backend.
Every rival goes from the same live model to files, and back into it. Each is handed the
backend's own arrays, or NumPy views of them, and never a copy. JAX and torch use a GPU if
they find one. A rival that takes only NumPy's arrays then pays for the copy to the host.
"""

import functools
import importlib
import os
import pathlib
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import orbax.checkpoint as orbax
from fastcrc import crc32
from models import BACKEND, ON_GPU, backend, stack, wait_for
from turns import medians, medians_and_bests

import ckptstructs

safetensors = importlib.import_module(
    "safetensors.torch" if BACKEND == "torch" else "safetensors.numpy"
)
THREADS = min(os.cpu_count(), 8)
OURS, DURABLE = "ckptstructs", "ckptstructs, durable"
# These wait for the disk, so they are compared with our durable save.
DISTRIBUTED, PLAIN = "torch.distributed.checkpoint", "Plain write and fsync"
SYNCED = ("Orbax", DISTRIBUTED, PLAIN)


def view(value):
    if BACKEND == "tensorflow":
        return np.asarray(memoryview(value.read_value()))
    return value.detach().cpu().numpy() if BACKEND == "torch" else np.asarray(value)


def read_plainly(file, into, *, is_checked):
    """A plain load that holds no copy of the model, and may check all of it first."""

    def check(start):
        buffer = memoryview(bytearray(1 << 20))
        for at in range(start, min(start + share, len(into)), len(buffer)):
            crc32.iscsi(buffer[: os.preadv(descriptor, [buffer], at)])

    def read(start):
        os.preadv(descriptor, [into[start : start + share]], start)

    share = -(-len(into) // THREADS)
    with open(file, "rb") as opened, ThreadPoolExecutor(THREADS) as pool:
        descriptor = opened.fileno()
        for work in (check, read) if is_checked else (read,):
            list(pool.map(work, range(0, len(into), share)))


def rivals(model, folder):
    """Maps each name to a function that saves, and one that loads. Either may be None."""
    weights = {str(n): weight for n, weight in enumerate(model.weights)}
    memory = np.ones(4 * model.count_params(), "uint8")
    checkpointer = orbax.StandardCheckpointer()

    def at(name):
        return str(folder / name / "w")

    def arrays(native_on):
        convert = (lambda value: value) if native_on == BACKEND else view
        return {name: convert(weight.value) for name, weight in weights.items()}

    def assign(loaded):
        for name, weight in weights.items():
            weight.assign(loaded[name])
        wait_for(weights.values())

    def save_orbax():
        checkpointer.save(at("Orbax"), arrays("jax"), force=True)
        checkpointer.wait_until_finished()

    def load_keras():
        model.load_weights(at("Keras") + ".weights.h5")
        wait_for(weights.values())

    def write_and_fsync():
        with open(at(PLAIN), "wb") as file:
            file.writelines(arrays(None).values())
            file.flush()
            os.fsync(file.fileno())

    device = {"device": "cuda"} if BACKEND == "torch" and ON_GPU else {}
    found = {
        OURS: (
            lambda: ckptstructs.save_weights(model, at(OURS), fsync=False),
            lambda: ckptstructs.load_weights(model, at(OURS)),
        ),
        "Keras": (lambda: model.save_weights(at("Keras") + ".weights.h5"), load_keras),
        "safetensors": (
            lambda: safetensors.save_file(arrays("torch"), at("safetensors")),
            lambda: assign(safetensors.load_file(at("safetensors"), **device)),
        ),
    }
    if BACKEND == "tensorflow":
        name = "tf.train.Checkpoint"
        found[name] = (
            lambda: backend.train.Checkpoint(model).write(at(name)),
            lambda: backend.train.Checkpoint(model).read(at(name)),
        )
    if BACKEND == "torch":
        distributed = importlib.import_module(DISTRIBUTED)

        def save_distributed():
            writer = distributed.FileSystemWriter(at(DISTRIBUTED), thread_count=THREADS)
            distributed.save(arrays("torch"), storage_writer=writer)

        def load_distributed():
            distributed.load(arrays("torch"), checkpoint_id=at(DISTRIBUTED))
            wait_for(weights.values())

        found[DISTRIBUTED] = (save_distributed, load_distributed)
    return found | {
        DURABLE: (lambda: ckptstructs.save_weights(model, at(DURABLE)), None),
        "Orbax": (
            save_orbax,
            lambda: assign(checkpointer.restore(at("Orbax"), arrays("jax"))),
        ),
        PLAIN: (write_and_fsync, None),
        "One plain read": (
            None,
            lambda: read_plainly(at(PLAIN), memory.data, is_checked=False),
        ),
        "Two plain reads": (
            None,
            lambda: read_plainly(at(PLAIN), memory.data, is_checked=True),
        ),
    }


def race(model, rounds, only=None):
    """The times to save to a new path, to save over the last save, and to load."""
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = pathlib.Path(name).absolute()
        both = {k: v for k, v in rivals(model, folder).items() if not only or k in only}

        def settle(_):
            if ON_GPU and BACKEND == "jax":
                # As training does. JAX keeps the host copy of an array that was read.
                for weight in model.weights:
                    weight.assign(weight.value + 0)
                wait_for(model.weights)
            os.sync()  # So that nobody pays for the previous rival's writes.

        def clear(rival):
            shutil.rmtree(folder / rival, ignore_errors=True)
            (folder / rival).mkdir()
            settle(rival)

        saves = {k: save for k, (save, _) in both.items() if save}
        loads = {k: load for k, (_, load) in both.items() if load}
        return [
            medians_and_bests(turns, rounds, before)
            for turns, before in ((saves, clear), (saves, settle), (loads, settle))
        ]


def table(title, model, rounds):
    print(
        f"\n{title}, on {BACKEND}\n\n| | Save | Overwrite | Load |\n|---|--:|--:|--:|"
    )
    results = race(model, rounds)
    for name in results[0] | results[2]:
        cells = []
        for times in results:
            ours = times[DURABLE if name in SYNCED and DURABLE in times else OURS]
            taken = times.get(name)
            cells.append(
                f"{taken[0] * 1e3:,.0f} ms, best {taken[1] * 1e3:,.0f} ({taken[0] / ours[0]:.2f})"
                if taken
                else ""
            )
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
            f"Ten times the tensors take {ten[OURS][0] / one[OURS][0]:.1f}x the time to {verb}"
        )


PARTS = {
    "large": lambda: table("32 Dense(2048) layers", stack(32, 2048), 9),
    "huge": lambda: table("64 Dense(4096) layers", stack(64, 4096), 3),
    "small": lambda: table("1,000 Dense(32) layers", stack(1_000, 32), 5),
    "h5": keras_files,
    "scaling": scaling,
}

if __name__ == "__main__":
    sys.setrecursionlimit(10_000)  # Keras walks a long Sequential by recursion.
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
