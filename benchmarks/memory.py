"""Extra memory for 2 GiB in tensors of 16 MiB: `python benchmarks/memory.py`.

Each call gets a fresh process. It reads the peak resident size from /proc, on Linux.
"""

import pathlib
import subprocess
import sys
import tempfile

from models import BACKEND, ON_GPU, backend, stack, wait_for

import ckptstructs


def status(field):
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) << 10


def peak_on_gpu():
    if BACKEND == "jax":
        return backend.devices()[0].memory_stats()["peak_bytes_in_use"]
    return backend.cuda.max_memory_allocated()


def measure(name, path):
    model = stack(128, 2048)
    wait_for(model.weights)
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before, on_gpu = status("VmRSS"), ON_GPU and peak_on_gpu()
    getattr(ckptstructs, name)(model, path)
    size = 4 * model.count_params()
    extra = (status("VmHWM") - before) / size
    print(f"{name}: the peak grows by {extra:.1%} of the weights")
    if ON_GPU:
        print(f"  On the GPU, by {(peak_on_gpu() - on_gpu) / size:.1%}")


if sys.argv[1:]:
    measure(*sys.argv[1:])
else:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for call in ("save_weights", "load_weights"):
            subprocess.run([sys.executable, __file__, call, f"{folder}/w"], check=True)
