"""Generated scripts that are killed at random end as they do unbroken."""

import contextlib
import dataclasses
import os
import random
import signal
import warnings

import numpy as np
import pytest

from ckptstructs import CheckpointError, CheckpointWarning, TrainingCheckpoint
from tests.support import BACKEND, KERAS_3, ON_TENSORFLOW, Net, dense, keras
from tests.training.test_resuming import DATA, X, Y, assert_alike

pytestmark = pytest.mark.stack
SCRIPTS = int(os.environ.get("CKPTSTRUCTS_TEST_SCRIPTS", "7"))
EPOCHS = 4


class Killer(keras.callbacks.Callback):
    """Ends the script at one of the events that it sees, by a crash or by Ctrl-C."""

    def __init__(self, countdown=None, by_signal=False):
        super().__init__()
        self.countdown, self.by_signal = countdown, by_signal

    def happen(self, *_, **__):
        if self.countdown is not None:
            self.countdown -= 1
        if self.countdown == 0 and self.by_signal:
            signal.raise_signal(signal.SIGINT)
        elif self.countdown == 0:
            raise InterruptedError

    on_train_batch_begin = on_train_batch_end = on_epoch_end = on_test_batch_end = (
        happen
    )


class FromFirstRate(keras.callbacks.Callback):
    """Goes wrong if it begins after the load."""

    def on_train_begin(self, logs=None):
        self.first = float(self.model.optimizer.learning_rate.numpy())

    def on_epoch_end(self, epoch, logs=None):
        logs["first_rate"] = self.first


@dataclasses.dataclass
class Script:
    data: str
    stride: int
    fits: int
    has_one_folder: bool
    validates: bool
    appends: bool
    swaps_on_epoch: bool | None
    schedule: dict
    order: int

    @classmethod
    def drawn(cls, seed):
        rng = random.Random(seed)
        schedules = [
            {},
            {"every_steps": 2},
            {"every_epochs": 3},
            {"every_steps": 3, "background": True},
        ]
        fits = 2 if seed % 3 == 1 else 1
        return cls(
            data=list(DATA)[seed % len(DATA)],
            stride=rng.choice([1, 1, 2]),
            fits=fits,
            has_one_folder=rng.random() < 0.3,
            validates=rng.random() < 0.6,
            appends=fits > 1 or rng.random() < 0.5,
            # On TensorFlow, Keras swaps by adding and subtracting, which rounds.
            swaps_on_epoch=rng.choice([None, False, True])
            if not ON_TENSORFLOW
            else None,
            schedule=rng.choice(schedules),
            order=rng.randrange(1000),
        )

    def callbacks(self, folder, ours, killer):
        stock, order = keras.callbacks, random.Random(self.order)
        found = [
            FromFirstRate(),
            stock.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=0.05),
            stock.EarlyStopping("loss", patience=9, restore_best_weights=True),
            stock.CSVLogger(str(folder / "log.csv"), append=self.appends),
        ]
        if self.swaps_on_epoch is not None:
            found.append(stock.SwapEMAWeights(self.swaps_on_epoch))
        order.shuffle(found)
        for callback in filter(None, (killer, ours)):
            found.insert(order.randrange(len(found) + 1), callback)
        return found

    def run(self, folder, killer=None):
        """With no killer, it is stock Keras alone. Returns the model and the last curves."""
        folder.mkdir(exist_ok=True)
        keras.backend.clear_session()
        keras.utils.set_random_seed(0)
        trunk = dense()
        model = Net([trunk, *[keras.layers.Dropout(0.2)] * KERAS_3, dense()])
        model(X)
        curves = {}
        for number in range(self.fits):
            trunk.trainable = number == self.fits - 1
            optimizer = keras.optimizers.Adam(
                0.05, use_ema=self.swaps_on_epoch is not None
            )
            options = {"jit_compile": False, "steps_per_execution": self.stride}
            model.compile(optimizer, "mse", metrics=["mae"], **options)
            name = "run" if self.has_one_folder else f"run-{number}"
            ours = killer and TrainingCheckpoint(folder / name, keep=1, **self.schedule)
            history = model.fit(
                **DATA[self.data](),
                epochs=EPOCHS,
                validation_data=(X, Y) if self.validates else None,
                # Keras 3.3 fails if its only execution is a short one.
                validation_batch_size=len(X) // 2,
                callbacks=self.callbacks(folder, ours, killer),
                verbose=0,
            ).history
            earlier = curves if self.has_one_folder else {}
            curves = {
                key: earlier.get(key, []) + values for key, values in history.items()
            }
            curves = ours.history if ours else curves
        return model, curves


@pytest.mark.parametrize("seed", range(SCRIPTS))
def test_a_script_that_is_killed_ends_as_it_does_unbroken(seed, tmp_path):
    script, rng = Script.drawn(seed), random.Random(f"{seed} {BACKEND}")
    warnings.filterwarnings("ignore", ".*has finished its", CheckpointWarning)
    whole, curves = script.run(tmp_path / "whole")
    try:
        for _ in range(2):
            killer = Killer(
                rng.randrange(1, 30 * script.fits // script.stride), rng.random() < 0.5
            )
            with contextlib.suppress(InterruptedError, KeyboardInterrupt):
                script.run(tmp_path / "cut", killer)
        resumed, our_curves = script.run(tmp_path / "cut", Killer())
    except CheckpointError as error:
        if (
            script.fits > 1
            and script.has_one_folder
            and "a folder for each" in str(error)
        ):
            return
        raise

    assert_alike(whole, resumed)
    np.testing.assert_equal(our_curves, curves)
    logs = [(tmp_path / name / "log.csv").read_text() for name in ("whole", "cut")]
    assert logs[1] == logs[0]


def test_tensorboards_steps_go_on(tmp_path):
    events = pytest.importorskip(
        "tensorboard.backend.event_processing.event_accumulator"
    )
    pytest.importorskip("tensorflow")

    def steps(name, *killers):
        for killer in (*killers, Killer()):
            model = Net([dense()])
            model.compile("sgd", "mse")
            board = keras.callbacks.TensorBoard(
                str(tmp_path / name), update_freq=1, write_graph=False
            )
            callbacks = [TrainingCheckpoint(tmp_path / name / "run"), board, killer]
            with contextlib.suppress(KeyboardInterrupt):
                model.fit(X, Y, 2, epochs=2, verbose=0, callbacks=callbacks)
            board._close_writers()
        found = events.EventAccumulator(str(tmp_path / name / "train"), {"tensors": 0})
        return sorted(event.step for event in found.Reload().Tensors("batch_loss"))

    assert steps("cut", Killer(14, by_signal=True)) == steps("whole")
