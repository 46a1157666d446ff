"""What a save of 1 GiB costs a training loop: `python benchmarks/background.py`.

Each turn runs the same number of steps, enough to outlast a background save. What a
turn takes beyond one without a save is the time that training loses.
"""

import itertools
import tempfile
import time

import tensorflow as tf
from turns import medians

import ckptstructs

weights = [tf.Variable(tf.random.normal((2048, 2048))) for _ in range(64)]
gradient = tf.ones((2048, 2048))


@tf.function
def step():
    """Updates every weight in place, and keeps all cores busy."""
    for weight in weights:
        tf.raw_ops.ResourceApplyGradientDescent(
            var=weight.handle, alpha=1e-3, delta=gradient
        )


with tempfile.TemporaryDirectory(dir=".") as folder:
    manager = ckptstructs.CheckpointManager({"weights": weights}, folder, keep=1)
    numbers = itertools.count()

    def turn(wait=None, steps=1):
        if wait is not None:
            manager.save(next(numbers), wait=wait)
        for _ in range(steps):
            step()

    def settle(_):
        manager.wait()

    step()
    start = time.perf_counter()
    turn(wait=False, steps=0)
    print(f"First capture, into fresh memory: {time.perf_counter() - start:.2f} s")
    for title, steps in (("With the next step", 1), ("With the next 60 steps", 60)):
        turns = {
            "none": lambda steps=steps: turn(None, steps),
            "blocking": lambda steps=steps: turn(True, steps),
            "background": lambda steps=steps: turn(False, steps),
        }
        times = medians(turns, 5, settle)
        blocking, background = (
            times[k] - times["none"] for k in ("blocking", "background")
        )
        print(
            f"{title} ({times['none']:.2f} s): a blocking save costs {blocking:.2f} s, "
            f"a background one {background:.2f} s, which is {background / blocking:.0%}"
        )
    manager.wait()
