"""From nothing to a loaded model of 512 MiB: `python benchmarks/into_new.py`.

`KERAS_BACKEND` chooses the backend. Each turn is a fresh process, as at the start of a server,
and is timed after its imports and after a tiny model has been made and loaded. The files are
in the page cache.
"""

import json
import os
import pathlib
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
from models import BACKEND, backend, wait_for

import ckptstructs

COUNT, WIDTH, ROUNDS = 32, 2048, 5


def model(width):
    layers = [keras.layers.Dense(width) for _ in range(COUNT)]
    return keras.Sequential([keras.Input((width,)), *layers])


def module(width):
    return backend.nn.Sequential(
        *(backend.nn.Linear(width, width) for _ in range(COUNT))
    )


def by_keras(at, width):
    (made := model(width)).load_weights(f"{at}.weights.h5")
    wait_for(made.weights)
    return made


def by_torch(at, width):
    (made := module(width)).load_state_dict(backend.load(f"{at}.pt", mmap=True))
    return made


def on_meta(at, width):
    with backend.device("meta"):
        made = module(width)
    made.load_state_dict(backend.load(f"{at}.pt"), assign=True)
    return made


def plain_read(at, width):
    """The limit: the same bytes into fresh memory, on every core, with no checksum."""

    def read(number):
        os.preadv(file.fileno(), [array := np.empty(size, "u1")], number * size)
        return array

    size = 4 * width * width
    with (
        open(f"{at}.weights.h5", "rb") as file,
        ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        return list(pool.map(read, range(COUNT)))


RIVALS = {
    "load_into_new": lambda at, width: ckptstructs.load_into_new(
        lambda: model(width), at
    ),
    "Make, and Keras's load_weights": by_keras,
    "A plain read": plain_read,
    "Making the same layers with a width of 4": lambda at, width: model(4),
}
if BACKEND == "torch":
    RIVALS |= {
        "load_into_new, a module": lambda at, width: ckptstructs.load_into_new(
            lambda: module(width), f"{at}-module"
        ),
        "Make, and load_state_dict": by_torch,
        "The meta device, and torch.load": on_meta,
    }


def resident(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024


def turn(name, folder):
    RIVALS[name](f"{folder}/4", 4)
    before = resident("VmRSS")
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    made = RIVALS[name](f"{folder}/{WIDTH}", WIDTH)
    taken = time.perf_counter() - start
    print(json.dumps([taken, (resident("VmHWM") - before) / (4 * COUNT * WIDTH**2)]))
    return made


def race(folder):
    for width in (4, WIDTH):
        ckptstructs.save_weights(made := model(width), f"{folder}/{width}")
        made.save_weights(f"{folder}/{width}.weights.h5")
        if BACKEND == "torch":
            ckptstructs.save_weights(made := module(width), f"{folder}/{width}-module")
            backend.save(made.state_dict(), f"{folder}/{width}.pt")
    os.sync()
    found = {name: [] for name in RIVALS}
    order = [*RIVALS] * ROUNDS
    random.Random(0).shuffle(order)
    for name in order:
        command = [sys.executable, __file__, name, folder]
        found[name].append(
            json.loads(subprocess.check_output(command).splitlines()[-1])
        )
    print(
        f"| {BACKEND} | Median | Best | Peak over the model's size |\n|---|--:|--:|--:|"
    )
    for name, turns in found.items():
        times, peaks = zip(*turns, strict=True)
        cells = f"{1e3 * statistics.median(times):.0f} ms | {1e3 * min(times):.0f} ms"
        print(f"| {name} | {cells} | {max(peaks):.2f} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        turn(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory(dir=".") as made:
            race(made)
