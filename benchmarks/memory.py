"""Extra memory for 2 GiB in tensors of 16 MiB: `python benchmarks/memory.py`.

Each call gets a fresh process. It reads the peak resident size from /proc, on Linux.
"""

import pathlib
import subprocess
import sys
import tempfile

import keras
from models import stack

import ckptstructs


def status(field):
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) << 10


def measure(name, path):
    model = stack(128, 2048)
    for (
        weight
    ) in model.weights:  # Waits for a backend that initializes in the background.
        keras.ops.convert_to_numpy(weight.value[:1])
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    getattr(ckptstructs, name)(model, path)
    extra = (status("VmHWM") - before) / (4 * model.count_params())
    print(f"{name}: the peak grows by {extra:.1%} of the weights")


if sys.argv[1:]:
    measure(*sys.argv[1:])
else:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for call in ("save_weights", "load_weights"):
            subprocess.run([sys.executable, __file__, call, f"{folder}/w"], check=True)
