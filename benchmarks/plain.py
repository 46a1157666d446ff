"""Plain Python state beside `torch.save` and `torch.load`: `python benchmarks/plain.py`."""

import functools
import random
import tempfile

import numpy as np
import torch
from turns import medians

import ckptstructs

COUNT = 50_000
STATES = {
    "A dict of floats": lambda n: {f"item {i}": random.random() for i in range(n)},
    "A list of floats": lambda n: [random.random() for _ in range(n)],
    "A tuple of floats": lambda n: tuple(random.random() for _ in range(n)),
    "A list of small arrays": lambda n: [np.random.random(4) for _ in range(n)],
}


def race(make, count):
    """The times to save and to load, each by rival. A load goes into a full root."""
    saved, fresh = ({"state": make(count)} for _ in range(2))
    with tempfile.TemporaryDirectory(dir=".") as folder:
        ours, theirs = f"{folder}/ours", f"{folder}/theirs.pt"
        saves = {
            "ours": functools.partial(
                ckptstructs.save_weights, saved, ours, fsync=False
            ),
            "torch": functools.partial(torch.save, saved, theirs),
        }
        loads = {
            "ours": functools.partial(ckptstructs.load_weights, fresh, ours),
            "torch": functools.partial(
                torch.load, theirs, weights_only=make is not STATES[ARRAYS]
            ),
        }
        return medians(saves, 5), medians(loads, 5)


ARRAYS = "A list of small arrays"  # torch's default loader refuses NumPy's arrays.

if __name__ == "__main__":
    print(f"| {COUNT:,} items | Save | Load | Load of four times as many |")
    print("|---|--:|--:|--:|")
    for name, make in STATES.items():
        both, more = race(make, COUNT), race(make, 4 * COUNT)[1]
        cells = [
            f"{t['ours'] * 1e3:.0f} ms ({t['ours'] / t['torch']:.1f})" for t in both
        ]
        growth = more["ours"] / both[1]["ours"]
        print(f"| {name} | {' | '.join(cells)} | {growth:.1f} times |")
