"""What a save costs `fit`, blocking and in the background: `python benchmarks/background.py`.

`KERAS_BACKEND` chooses the backend. One `fit` saves every so many batches. A save's cost
is what the batch that ends in it and the next one take, beyond two batches with no save near.
"""

import statistics
import tempfile
import time

import keras
import numpy as np

import ckptstructs

# Enough batches between saves to outlast a write in the background.
EVERY, SAVES, WIDTH = 20, 7, 2048


class Clock(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.times = []

    def on_train_batch_end(self, batch, logs=None):
        float(logs["loss"])  # Waits for the device.
        self.times.append(time.perf_counter())


def costs(background):
    """The time lost through the next step, and until the next save."""
    layers = [keras.layers.Dense(WIDTH, use_bias=False) for _ in range(32)]
    model = keras.Sequential([keras.Input((WIDTH,)), *layers])
    model.compile(keras.optimizers.SGD(1e-6), "mse")
    x = np.ones((EVERY * (SAVES + 2), WIDTH), "float32")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        ours = ckptstructs.TrainingCheckpoint(
            folder, every_steps=EVERY, keep=1, background=background
        )
        model.fit(x, x, batch_size=1, verbose=0, callbacks=[ours, clock := Clock()])
    taken = np.diff(clock.times, prepend=0)
    usual = statistics.median(taken[2 : EVERY - 1])
    # The first save also allocates the buffers.
    starts = range(2 * EVERY - 1, EVERY * (SAVES + 1), EVERY)
    return [
        statistics.median(sum(taken[n : n + span]) - span * usual for n in starts)
        for span in (2, EVERY)
    ]


print(f"512 MiB, on {keras.backend.backend()}")
for title, blocking, behind in zip(
    ("Through the next step", f"Over {EVERY} steps"),
    costs(False),
    costs(True),
    strict=True,
):
    print(
        f"{title}: a blocking save costs {blocking:.2f} s, "
        f"a background one {behind:.2f} s, which is {behind / blocking:.0%}"
    )
