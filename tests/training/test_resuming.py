"""A `fit` that is cut anywhere ends as one that ran through. That one is the oracle."""

import contextlib
import gc
import inspect
import random
import signal
import threading
import time
import weakref
from unittest import mock

import numpy as np
import pytest

from ckptstructs import (
    CheckpointManager,
    CheckpointWarning,
    MismatchError,
    TrainingCheckpoint,
    load_weights,
)
from ckptstructs.adapters.keras import fit_loop
from tests.optional import tf
from tests.support import BACKEND, KERAS_3, Net, dense, keras, needs_keras_3

pytestmark = pytest.mark.stack
X, Y = np.random.default_rng(1).normal(size=(2, 10, 3)).astype("float32")


class Batches(keras.utils.Sequence):
    def __init__(self, **options):
        super().__init__(**options)
        self.order, self.rng = np.arange(10), np.random.default_rng(0)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        rows = self.order[2 * index : 2 * index + 2]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        self.rng.shuffle(self.order)


class InOrder(Batches):
    def on_epoch_end(self):
        pass


def rows(passes=1):
    # Repeated after the shuffle, so few rows differ between two stock runs: reading ahead
    # in the iterator that `fit` throws away moves the shuffle on, or not.
    return tf.data.Dataset.from_tensor_slices((X, Y)).repeat(passes).shuffle(10, seed=3)


def endless():
    rng = np.random.default_rng(0)
    while True:
        chosen = rng.choice(10, 2)
        yield X[chosen], Y[chosen]


def loader():
    from torch import tensor
    from torch.utils import data

    return data.DataLoader(data.TensorDataset(tensor(X), tensor(Y)), 2, shuffle=True)


# Older versions shuffle with generators that nothing can wind forward.
SHUFFLES = KERAS_3 and tuple(map(int, keras.version().split(".")[:2])) >= (3, 16)
DATA = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 2, "shuffle": SHUFFLES},
    "PyDataset": lambda: {"x": Batches(), "shuffle": SHUFFLES},
    "tf.data": lambda: {"x": rows().batch(2)},
    "repeat": lambda: {"x": rows(passes=None).batch(3), "steps_per_epoch": 5},
    "unknown length": lambda: {"x": rows().filter(lambda *_: True).batch(2)},
    "generator": lambda: {"x": endless(), "steps_per_epoch": 5},
    **(
        {"workers": lambda: {"x": InOrder(workers=2), "shuffle": False}}
        if SHUFFLES
        else {}
    ),
    **({"DataLoader": lambda: {"x": loader()}} if BACKEND == "torch" else {}),
}


class Watch(keras.callbacks.Callback):
    """Notes what a callback sees, and acts when the count of its events reaches `at`."""

    def __init__(self, at=None, action=None):
        super().__init__()
        self.at, self.action, self.batches, self.logs = at, action, [], {}

    def happen(self, *event):
        if event == self.at:
            self.action(self.model)

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch, self.batch = epoch, None

    def on_train_batch_begin(self, batch, logs=None):
        self.batch = batch

    def on_train_batch_end(self, batch, logs=None):
        self.batches.append((self.epoch, self.batch))
        self.happen(self.epoch, self.batch)

    def on_test_batch_end(self, batch, logs=None):
        self.happen(self.epoch, "validation")

    def on_epoch_end(self, epoch, logs=None):
        self.logs[epoch] = {name: float(value) for name, value in logs.items()}


def crash(model):
    raise InterruptedError


def stop(model):
    model.stop_training = True


def control_c(model):
    signal.raise_signal(signal.SIGINT)


def new_model(**options):
    """Subclassed and unbuilt, with dropout that draws from the backend's own generator."""
    keras.utils.set_random_seed(0)
    dropout = (
        [keras.layers.Dropout(0.3), keras.layers.Dropout(0.1, seed=1)]
        if KERAS_3
        else []
    )
    model = Net([dense(), *dropout, dense()])
    optimizer = keras.optimizers.Adam(0.05)
    model.compile(optimizer, "mse", metrics=["mae"], jit_compile=False, **options)
    return model


def fit(callbacks, data="arrays", model=None, stride=1, epochs=3, **options):
    model = model or new_model(steps_per_execution=stride)
    model.fit(**DATA[data](), epochs=epochs, verbose=0, callbacks=callbacks, **options)
    return model


def assert_alike(whole, resumed):
    np.testing.assert_equal(resumed.get_weights(), whole.get_weights())
    for one, other in zip(
        whole.optimizer.variables, resumed.optimizer.variables, strict=True
    ):
        np.testing.assert_array_equal(other.numpy(), one.numpy())


def steps_in(folder):
    return CheckpointManager({}, folder).steps


@pytest.mark.parametrize("data", DATA)
def test_killed_again_and_again(data, tmp_path):
    oracle, watches = Watch(), [Watch((0, 4), crash), Watch((2, 1), crash), Watch()]
    whole = fit([oracle], data, epochs=4)
    for watch in watches[:-1]:
        with pytest.raises(InterruptedError):
            fit([TrainingCheckpoint(tmp_path, every_steps=1), watch], data, epochs=4)
    resumed = fit([TrainingCheckpoint(tmp_path), watches[-1]], data, epochs=4)

    assert_alike(whole, resumed)
    assert watches[-1].batches == oracle.batches[11:]
    assert watches[1].logs | watches[2].logs == oracle.logs
    assert steps_in(tmp_path)[-1] == 20


@pytest.mark.parametrize("data", ["arrays", "repeat"])
def test_several_batches_in_each_execution(data, tmp_path):
    whole = fit([], data, stride=2)
    with pytest.raises(InterruptedError):
        fit(
            [TrainingCheckpoint(tmp_path, every_steps=1), Watch((1, 2), crash)],
            data,
            stride=2,
        )
    resumed = fit([TrainingCheckpoint(tmp_path)], data, stride=2)

    assert_alike(whole, resumed)
    assert steps_in(tmp_path)[-1] == whole.optimizer.iterations.numpy()


def keras_callbacks(folder):
    class Score(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["score"] = [3.0, 1.0, 2.0, 2.5, 2.0, 0.0][epoch]

    score = {"monitor": "score", "mode": "min"}
    best = str(folder / "best.weights.h5")
    return [
        Score(),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) * 0.9),
        keras.callbacks.ReduceLROnPlateau(patience=2, **score),
        keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True, **score),
        keras.callbacks.ModelCheckpoint(
            best, save_best_only=True, save_weights_only=True, **score
        ),
    ]


@pytest.mark.parametrize(
    ("at", "action"),
    [((3, 1), control_c), ((2, "validation"), control_c), ((3, 2), stop)],
)
def test_keras_callbacks_resume_and_a_stopped_run_stays_stopped(at, action, tmp_path):
    def run(name, watch, model=None):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        ours = TrainingCheckpoint(
            folder / "run", monitor="val_loss", mode="min", keep=9
        )
        callbacks = [*keras_callbacks(folder), ours, watch]
        return fit(callbacks, model=model, epochs=6, validation_data=(X, Y))

    whole = run("whole", oracle := Watch())
    with (
        pytest.raises(KeyboardInterrupt)
        if action is control_c
        else contextlib.nullcontext()
    ):
        run("cut", Watch(at, action))
    written = (tmp_path / "cut" / "best.weights.h5").stat().st_mtime_ns
    resumed = run("cut", watch := Watch())

    assert_alike(whole, resumed)
    assert watch.logs == {epoch: oracle.logs[epoch] for epoch in range(at[0], 5)}
    assert (tmp_path / "cut" / "best.weights.h5").stat().st_mtime_ns == written
    histories = [
        CheckpointManager({}, tmp_path / n / "run").history for n in ("whole", "cut")
    ]
    assert histories[0].items() <= histories[1].items()
    with pytest.warns(CheckpointWarning, match="ended by EarlyStopping after 5 epochs"):
        again = run("cut", watch := Watch())
    assert_alike(whole, again)
    assert not watch.batches


def test_a_stop_at_the_last_batch_finishes_the_epoch(tmp_path):
    fit([TrainingCheckpoint(tmp_path), Watch((0, 4), stop)])

    assert_alike(fit([]), fit([TrainingCheckpoint(tmp_path), watch := Watch()]))
    assert list(watch.logs) == [1, 2]


def test_a_later_fit_trains_what_it_would_without_the_callback(tmp_path):
    def script(*ours):
        model = fit([Watch((1, 1), stop), *ours])
        model.optimizer.learning_rate.assign(0.01)
        fit([*ours], model=model, epochs=2)
        return fit([*ours], model=model, epochs=3, initial_epoch=2)

    callback = TrainingCheckpoint(tmp_path, keep=None)

    assert_alike(script(), script(callback))
    assert steps_in(tmp_path) == [5, 7, 12, 17, 22]
    assert len(callback.history["loss"]) == 5


def test_the_same_model_resumes_after_its_fit_has_raised(tmp_path):
    def lower():
        return keras.callbacks.LearningRateScheduler(lambda _, rate: float(rate) / 2)

    whole, model = fit([lower()]), new_model()
    with pytest.raises(InterruptedError):
        fit([lower(), TrainingCheckpoint(tmp_path), Watch((1, 2), crash)], model=model)
    fit([lower(), TrainingCheckpoint(tmp_path)], model=model)

    assert_alike(whole, model)


def test_going_on_in_mid_epoch_with_another_batch_size_warns(tmp_path):
    fit([TrainingCheckpoint(tmp_path), Watch((0, 1), stop)])
    callback = TrainingCheckpoint(tmp_path, resume="always")

    with pytest.warns(CheckpointWarning, match="batch 2 of 5, but an epoch now has 4"):
        new_model().fit(X, Y, 3, verbose=0, callbacks=[callback])


@pytest.mark.skipif(not SHUFFLES, reason="older versions read each batch")
@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 15}, {"workers": 2}])
def test_a_resume_does_not_read_the_batches_that_it_skips(options, tmp_path):
    class Counted(InOrder):
        def __len__(self):
            return 60

        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index % 5)

    def run(*callbacks):
        data, model = (
            Counted(workers=options.get("workers", 1), max_queue_size=2),
            new_model(),
        )
        steps = options.get("steps_per_epoch")
        model.fit(data, epochs=3, steps_per_epoch=steps, verbose=0, callbacks=callbacks)
        return model

    read, last = [], options.get("steps_per_epoch", 60) - 1
    whole = run()
    run(TrainingCheckpoint(tmp_path), Watch((2, last - 2), stop))
    read.clear()
    resumed = run(TrainingCheckpoint(tmp_path))

    # Two are left to train on. Keras reads ahead, and looks at the first few to build.
    assert len(read) < 30
    if "workers" not in options:  # Their shuffled order hangs on timing.
        assert_alike(whole, resumed)


@pytest.mark.skipif(
    not SHUFFLES or BACKEND == "tensorflow", reason="it slices in a graph"
)
def test_a_resume_does_not_read_the_rows_that_it_skips(tmp_path):
    class Counted(np.ndarray):
        def __getitem__(self, rows):
            read.extend([rows] * (not isinstance(rows, slice)))
            return np.asarray(self)[rows]

    def run(*callbacks):
        x = np.tile(X, (5, 1))
        new_model().fit(x.view(Counted), x, 1, 2, verbose=0, callbacks=callbacks)

    read = []
    run(TrainingCheckpoint(tmp_path), Watch((1, 46), stop))
    assert len(read) >= 97
    read.clear()
    run(TrainingCheckpoint(tmp_path))

    assert 3 <= len(read) <= 5


@needs_keras_3
def test_between_saves_nothing_is_read_from_the_device(tmp_path):
    class Unreadable:
        def __float__(self):
            readers.add(threading.current_thread())
            return 0.0

    def run(callbacks):
        model = new_model()
        model.make_train_function()
        train = model.train_function

        def marked(*given):
            found = train(*given)
            (found[0] if BACKEND == "jax" else found)["mark"] = Unreadable()
            return found

        model.train_function = marked
        readers.clear()
        fit([*callbacks, keras.callbacks.History()], model=model, epochs=1)
        return set(readers) & {threading.current_thread()}

    readers = set()
    if (
        "async" not in inspect.getsource(keras.callbacks.CallbackList)
        or BACKEND != "jax"
    ):
        pytest.skip("this Keras reads the logs of every batch itself")
    # The end of the epoch reads the last logs, unless it finds them among the metrics.
    with mock.patch.object(keras.Model, "_get_metrics_result_or_logs", return_value={}):
        assert not run([TrainingCheckpoint(tmp_path)])
        assert run([Watch()])


def test_further_state_and_the_global_generators_sit_beside_the_model(tmp_path):
    class Draw(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            state["epochs"] += 1

        def on_train_batch_end(self, batch, logs=None):
            state["drawn"] += [random.random(), np.random.random()]
            if KERAS_3:
                state["drawn"].append(float(keras.random.uniform(())))

    def run(name, *more):
        # As in a new process. Seeding does not renew Keras 3.3's global generator.
        keras.backend.clear_session()
        callback = TrainingCheckpoint(tmp_path / name, every_steps=2, state=state)
        return fit([Draw(), callback, *more])

    state = expected = {"epochs": 0, "drawn": []}
    whole = run("whole")
    state = {"epochs": 0, "drawn": []}
    with pytest.raises(InterruptedError):
        run("cut", Watch((1, 3), crash))
    state = {"epochs": 0, "drawn": []}
    run("cut")

    assert state == expected
    report = load_weights(whole, tmp_path / "cut")
    assert {"_fit/state/drawn", "_fit/random"} <= {*report.ignored}
    assert "parts/0/kernel" in report.loaded


def test_a_fit_that_raised_keeps_nothing_alive_and_holds_no_signal(tmp_path):
    watch = Watch((0, 1), crash)
    with contextlib.suppress(InterruptedError):
        fit([TrainingCheckpoint(tmp_path), watch])
    watch = weakref.ref(watch)
    gc.collect()

    assert watch() is None
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_a_second_control_c_raises_at_once(tmp_path):
    def twice(model):
        control_c(model), control_c(model)

    with pytest.raises(KeyboardInterrupt):
        fit([Watch((0, 1), twice), TrainingCheckpoint(tmp_path)])

    assert steps_in(tmp_path) == []
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"every_epochs": 2}, [10, 15]),
        ({"every_epochs": None, "every_steps": 5}, [5, 10, 15]),
        ({"every_epochs": None, "every_seconds": 600}, [7, 15]),
    ],
)
def test_when_it_saves(options, steps, tmp_path, monkeypatch):
    def an_hour_passes(model):
        now = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: now() + 3600)

    fit(
        [
            Watch((1, 1), an_hour_passes),
            TrainingCheckpoint(tmp_path, keep=None, **options),
        ]
    )

    assert steps_in(tmp_path) == steps


def test_validation_freq_with_monitor(tmp_path):
    callback = TrainingCheckpoint(tmp_path, keep=1, monitor="val_loss", mode="min")
    fit([callback], validation_data=(X, Y), validation_freq=2)

    manager = CheckpointManager({}, tmp_path)
    assert (manager.steps, manager.best_step) == ([10, 15], 10)


def test_background_saves_and_a_callback_in_no_list_save_the_same(tmp_path):
    options = {"every_steps": 2, "keep": None}
    model = fit([TrainingCheckpoint(tmp_path / "a", **options)])
    other = fit(TrainingCheckpoint(tmp_path / "b", background=True, **options))

    assert steps_in(tmp_path / "a") == steps_in(tmp_path / "b")
    for step in steps_in(tmp_path / "a"):
        CheckpointManager(model, tmp_path / "a").restore(step)
        CheckpointManager(other, tmp_path / "b").restore(step)
        assert_alike(model, other)


def test_no_error_advises_an_argument_that_the_callback_lacks(tmp_path):
    fit([TrainingCheckpoint(tmp_path)], epochs=1)
    model = keras.Sequential([keras.Input((3,)), dense()])
    model.compile("adam", "mse")

    with pytest.raises(MismatchError, match="a new folder") as raised:
        fit([TrainingCheckpoint(tmp_path, resume="always")], model=model)
    assert not any(
        f"{n}=" in str(raised.value) for n in ("rename", "subtree", "allow_missing")
    )


@needs_keras_3
def test_a_loop_that_is_out_of_reach_warns_and_repeats_the_epoch(tmp_path, monkeypatch):
    with pytest.raises(InterruptedError):
        fit([TrainingCheckpoint(tmp_path, every_steps=2), Watch((0, 4), crash)])
    monkeypatch.setattr(fit_loop, "_STEPS_OF_KERAS_3", ())

    with pytest.warns(CheckpointWarning, match="first 4 batches count twice"):
        model = fit([TrainingCheckpoint(tmp_path)])
    assert model.optimizer.iterations.numpy() == steps_in(tmp_path)[-1] == 19
