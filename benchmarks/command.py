"""`ckptstructs inspect` beside importing TensorFlow: `python benchmarks/command.py`."""

import subprocess
import sys
import tempfile

from models import stack
from turns import medians

import ckptstructs


def python(*arguments):
    command = [sys.executable, *arguments]
    return lambda: subprocess.run(command, check=True, capture_output=True)


with tempfile.TemporaryDirectory(dir=".") as folder:
    rivals = {"import tensorflow": python("-c", "import tensorflow")}
    for count in (32, 1_000):
        path = ckptstructs.save_weights(stack(count, 32), f"{folder}/{count}")
        rivals[f"inspect, {2 * count:,} tensors"] = python(
            "-m", "ckptstructs", "inspect", path
        )
    times = medians(rivals, 5)
for name, taken in times.items():
    print(f"{name}: {taken * 1e3:,.0f} ms ({times['import tensorflow'] / taken:.1f})")
