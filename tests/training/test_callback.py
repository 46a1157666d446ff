import signal

import numpy as np
import pytest

from ckptstructs import (
    CheckpointError,
    CheckpointManager,
    CheckpointWarning,
    MismatchError,
    TrainingCheckpoint,
    load_weights,
)
from tests.optional import tf
from tests.support import (
    Net,
    X,
    Y,
    assert_same,
    built,
    dense,
    keras,
    needs_tensorflow,
    values,
)
from tests.training.scripts import At, new_model, terminate, train

on_every_stack = pytest.mark.stack


@pytest.fixture(autouse=True)
def own_handler():
    """Stands where the default handler would end the tests' own process."""
    calls = []
    previous = signal.signal(signal.SIGTERM, lambda *_: calls.append("handled"))
    yield calls
    signal.signal(signal.SIGTERM, previous)


def crash():
    raise InterruptedError


def steps_in(folder):
    return CheckpointManager({}, folder).steps


@on_every_stack
def test_a_resumed_run_is_bit_identical(tmp_path):
    whole = new_model()
    train(whole, [TrainingCheckpoint(tmp_path / "whole")])
    with pytest.raises(InterruptedError):
        train(new_model(), [TrainingCheckpoint(tmp_path / "run"), At(6, crash)])

    resumed = new_model(seed=1)
    assert train(resumed, [TrainingCheckpoint(tmp_path / "run")]) == [1, 2]

    assert_same(whole, resumed)
    assert_same(*(list(model.optimizer.variables) for model in (whole, resumed)))
    assert steps_in(tmp_path / "run") == [4, 8, 12]
    assert train(resumed, [], epochs=1) == [0]


@on_every_stack
def test_a_resume_in_mid_epoch_trains_the_batches_that_remain(tmp_path):
    def callback():
        return TrainingCheckpoint(tmp_path, every_steps=3, keep=9)

    first, model = new_model(), new_model(seed=1)
    with pytest.raises(InterruptedError):
        train(first, [callback(), At(7, crash)])
    assert steps_in(tmp_path) == [3, 4, 6]

    assert train(model, [callback()]) == [1, 2]
    assert steps_in(tmp_path) == [3, 4, 6, 8, 9, 12]
    assert model.optimizer.iterations.numpy() == 12


def test_a_dataset_of_unknown_length(tmp_path):
    batches = (
        tf.data.Dataset.from_tensor_slices((X, Y)).batch(2).filter(lambda *_: True)
    )
    callback = TrainingCheckpoint(tmp_path, every_steps=4, monitor="loss", mode="min")
    new_model().fit(batches, epochs=1, verbose=0, callbacks=[callback])

    assert CheckpointManager({}, tmp_path, monitor="loss", mode="min").best_step == 4


@on_every_stack
def test_resuming_a_finished_run_warns_and_leaves_fit_usable(tmp_path):
    first, model = new_model(), new_model(seed=1)
    train(first, [TrainingCheckpoint(tmp_path)], epochs=1)

    with pytest.warns(CheckpointWarning, match="has finished its 1 epochs"):
        assert train(model, [TrainingCheckpoint(tmp_path)], epochs=1) == []
    assert_same(first, model)
    assert train(model, [], epochs=1) == [0]


def test_a_fit_that_fails_after_resuming_leaves_no_hook(tmp_path, own_handler):
    train(new_model(), [TrainingCheckpoint(tmp_path)], epochs=1)
    model = new_model()
    with pytest.raises(InterruptedError):
        train(model, [TrainingCheckpoint(tmp_path), At(1, crash)])

    assert train(model, [At(1, terminate)], epochs=1) == [0]
    assert own_handler == ["handled"]


@on_every_stack
@pytest.mark.parametrize(("step", "epochs_left"), [(6, [1, 2]), (8, [2])])
def test_sigterm_saves_and_then_reaches_the_users_handler(
    step, epochs_left, tmp_path, own_handler
):
    with pytest.raises(SystemExit, match="143"):
        train(new_model(), [At(step, terminate), TrainingCheckpoint(tmp_path)])

    assert own_handler == ["handled"]
    assert steps_in(tmp_path) == [4, step]
    assert train(new_model(), [TrainingCheckpoint(tmp_path)]) == epochs_left


def test_the_best_epoch_is_kept_and_loads_into_a_bare_model(tmp_path):
    class Score(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["score"] = [1.0, 7.0, np.nan, 2.0][epoch]
            seen.append(values(self.model))

    seen, options = [], {"keep": 1, "monitor": "score", "mode": "max"}
    train(
        new_model(),
        [Score(), TrainingCheckpoint(tmp_path, every_steps=3, **options)],
        4,
    )
    model = built(Net(new_model(seed=1).parts))
    manager = CheckpointManager(model, tmp_path, **options)

    assert manager.steps == [8, 16]
    manager.restore(manager.best_step)
    assert_same(seen[1], model)
    load_weights(model, tmp_path)
    assert_same(seen[3], model)


def test_a_missing_monitor_raises_but_keeps_the_epoch(tmp_path):
    callback = TrainingCheckpoint(tmp_path, monitor="val_loss", mode="min")

    with pytest.raises(ValueError, match=r"'val_loss' is not among.*'loss'"):
        train(new_model(), [callback])
    assert steps_in(tmp_path) == [4]


@on_every_stack
@needs_tensorflow
def test_a_model_that_could_not_be_rebuilt_is_refused_on_the_first_run(tmp_path):
    class Mixed(Net):
        def call(self, inputs):
            return tf.where(inputs["mask"], self.parts(inputs["x"]), 0.0)

    def fit(model):
        model.compile("sgd", "mse")
        model.fit(inputs, Y, verbose=0, callbacks=[TrainingCheckpoint(tmp_path)])

    inputs, model = {"x": X, "mask": X > 0}, Mixed(dense())
    with pytest.raises(CheckpointError, match=r"could not resume\. Call the model"):
        fit(model)
    assert steps_in(tmp_path) == []

    fit(model)
    assert steps_in(tmp_path) == [1]


@on_every_stack
@needs_tensorflow
def test_from_two_replicas_to_none(two_replicas, tmp_path):
    with two_replicas.scope():
        train(new_model(), [TrainingCheckpoint(tmp_path)], epochs=1)
        mirrored = new_model(seed=1)
        assert train(mirrored, [TrainingCheckpoint(tmp_path)], epochs=2) == [1]
    plain = built(new_model(seed=2))
    load_weights(plain, tmp_path)

    assert_same(mirrored, plain)


def test_a_managers_folder_is_not_resumed(tmp_path):
    model = built(new_model())
    CheckpointManager(model, tmp_path).save(1)

    with pytest.raises(CheckpointError, match="its own folder"):
        train(model, [TrainingCheckpoint(tmp_path)])


@on_every_stack
def test_a_second_fit_keeps_what_was_changed_in_between(tmp_path):
    model = new_model()
    train(model, [TrainingCheckpoint(tmp_path)], epochs=1)
    model.compile(keras.optimizers.SGD(0.25), "mse", jit_compile=False)

    assert train(model, [TrainingCheckpoint(tmp_path)], epochs=2) == [0, 1]
    assert model.optimizer.learning_rate.numpy() == 0.25
    assert steps_in(tmp_path) == [4, 8, 12]
    with pytest.raises(CheckpointError, match="Use a folder for each fit"):
        train(new_model(), [TrainingCheckpoint(tmp_path)])


@on_every_stack
@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"table": np.zeros(3)}, r"_fit/state/table is \(2,\) in the file"),
        ({"best": np.zeros(2)}, r"(?s)missing.*_fit/state/best.*allow_missing"),
    ],
)
def test_state_that_does_not_fit_leaves_the_model_as_it_was(more, message, tmp_path):
    saved = TrainingCheckpoint(tmp_path, state={"table": np.ones(2), "seen": 4})
    train(new_model(), [saved], epochs=1)
    model, state = built(new_model(seed=1)), {"table": np.zeros(2), "seen": 0, **more}

    with pytest.raises(MismatchError, match=message):
        train(model, [TrainingCheckpoint(tmp_path, state=state)])
    assert_same(model, built(new_model(seed=1)))
    assert state["seen"] == 0
    assert not state["table"].any()


def test_allow_missing_resumes_with_state_that_the_step_lacks(tmp_path):
    saved = TrainingCheckpoint(tmp_path, state={"table": np.ones(2)})
    train(new_model(), [saved], epochs=1)
    state = {"table": np.zeros(2), "best": np.full(2, 7.0)}
    callback = TrainingCheckpoint(tmp_path, state=state, allow_missing=True)

    assert train(new_model(seed=1), [callback]) == [1, 2]
    assert (state["table"].tolist(), state["best"].tolist()) == ([1, 1], [7, 7])
