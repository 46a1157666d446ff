"""What a run's folder means to all that reads it, and what `skip_frozen` leaves out of it."""

import itertools
import random

import numpy as np
import pytest

from ckptstructs import (
    CheckpointError,
    CheckpointManager,
    CheckpointWarning,
    TrainingCheckpoint,
    average_weights,
    load_weights,
    read_weights,
    save_weights,
)
from ckptstructs.cli.main import main
from ckptstructs.formats.run_folder import Folder
from tests.support import X, Y, assert_same, keras, needs_keras_3

on_every_stack = pytest.mark.stack


@pytest.fixture
def folder(tmp_path):
    """Step 2 is the best, 4 is not finite, and 5 is damaged."""
    root = {"w": np.zeros(3)}
    manager = CheckpointManager(
        root, tmp_path / "run", keep=None, monitor="loss", mode="min"
    )
    for step, loss in {1: 3, 2: 1, 3: 2, 4: 4, 5: 5}.items():
        root["w"][:] = step
        manager.save(step, {"loss": loss})
    other = CheckpointManager(root, tmp_path / "other")
    other.save(3)
    root["w"][:] = np.nan
    with pytest.warns(CheckpointWarning, match="NaN"):
        other.save(4)
    for file in (tmp_path / "other").glob("*-4.*"):
        file.replace(tmp_path / "run" / file.name)
    [data] = (tmp_path / "run").glob("*-5.data*")
    data.write_bytes(data.read_bytes().replace(np.full(3, 5.0).tobytes(), bytes(24)))
    return tmp_path / "run"


def loaded(path, **options):
    load_weights(root := {"w": np.zeros(3)}, path, **options)
    return root["w"][0]


def restored(path, step):
    CheckpointManager(root := {"w": np.zeros(3)}, path).restore(step)
    return root["w"][0]


def converted(path, step):
    options = ["--step", str(step)] if step else []
    assert main(["convert", str(path), str(path.parent / "copy"), *options]) == 0
    return loaded(path.parent / "copy")


READERS = {
    "load": lambda path, step: loaded(path, step=step),
    "state file": lambda path, step: loaded(path / "checkpoint", step=step),
    "read": lambda path, step: read_weights(path, step=step)["w"][0],
    "restore": restored,
    "convert": converted,
    "average": lambda path, step: loaded(
        average_weights([path], path.parent / "mean", step=step)
    ),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_folder_means_the_step_that_a_restore_takes(read, folder, capsys, recwarn):
    assert [read(folder, step) for step in (1, "best")] == [1, 2]
    assert not recwarn
    assert read(folder, None) == 3
    told = capsys.readouterr().err + "".join(str(w.message) for w in recwarn)
    assert "Restoring step 3 instead" in told


def test_a_step_that_cannot_be_given_raises(folder, tmp_path):
    root = {"w": np.zeros(3)}
    CheckpointManager(root, tmp_path / "unranked").save(1)

    for path, step, error, message in [
        (
            tmp_path / "unranked",
            "best",
            CheckpointError,
            "no best step: .* without monitor=",
        ),
        (folder, 9, FileNotFoundError, r"No step 9 among those kept \(1, 2"),
        (folder, "last", ValueError, 'or "best"'),
        (folder, 5, CheckpointError, "damaged"),
        (folder / "ckptstructs-1", 2, ValueError, "not the folder of a run"),
        (
            save_weights(root, tmp_path / "one"),
            "best",
            ValueError,
            "not the folder of a run",
        ),
        (tmp_path / "absent", "best", FileNotFoundError, "No such checkpoint"),
        (root, 1, ValueError, "not for a dict"),
    ]:
        with pytest.raises(error, match=message):
            loaded(path, step=step)
    with pytest.raises(CheckpointError, match="holds no steps"):
        restored(tmp_path / "absent", "best")


def new(**options):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(3, name=name) for name in "abc"]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(keras.optimizers.SGD(0.1, **options), "mse", jit_compile=False)
    return model


@on_every_stack
@needs_keras_3
@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_the_best_step_has_the_weights_that_earned_its_score(swap_on_epoch, tmp_path):
    def run(folder, epochs):
        model, swap = (
            new(use_ema=True, ema_momentum=0.7),
            keras.callbacks.SwapEMAWeights(swap_on_epoch),
        )
        ours = TrainingCheckpoint(tmp_path / folder, monitor="val_loss", mode="max")
        model.fit(
            X, Y, 2, epochs, 0, [swap, ours], validation_data=(X, Y), shuffle=False
        )
        return model, max(ours.history["val_loss"])

    run("run", 2)
    (resumed, score), (whole, _) = run("run", 4), run("whole", 4)
    np.testing.assert_allclose(resumed.get_weights()[0], whole.get_weights()[0], 1e-4)
    main(
        [
            "convert",
            str(tmp_path / "run"),
            str(tmp_path / "a.safetensors"),
            "--step",
            "best",
        ]
    )
    best = CheckpointManager({}, tmp_path / "run").best_step

    for load in (
        lambda model: load_weights(model, tmp_path / "run", step="best"),
        lambda model: load_weights(model, tmp_path / "a.safetensors"),
        lambda model: CheckpointManager(model, tmp_path / "run").restore(best),
    ):
        load(model := new(use_ema=True))
        assert model.evaluate(X, Y, verbose=0) == pytest.approx(score, 1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_skip_frozen_leaves_out_only_what_the_run_never_changed(seed, tmp_path):
    rng, model, changed = random.Random(seed), new(), set()
    model.layers[0].trainable = False
    manager = CheckpointManager(model, tmp_path, skip_frozen=True, keep=1)
    for step in range(1, 7):
        for layer in model.layers[1:]:
            layer.trainable = rng.random() < 0.4
            if rng.random() < 0.2:
                layer.kernel.assign(layer.kernel + 1)
                changed.add(layer.name)
        if step > 1 and rng.random() < 0.3:
            manager = CheckpointManager(model, tmp_path, skip_frozen=True)
        manager.save(step)
        load_weights(fresh := new(), tmp_path)

        assert_same(model, fresh)
        assert "a/kernel" not in read_weights(tmp_path)


@on_every_stack
def test_skip_frozen_leaves_the_base_out_of_early_stoppings_copy(tmp_path):
    def run(folder, epochs):
        keras.utils.set_random_seed(0)
        base = [keras.layers.Dense(n, trainable=False) for n in (2000, 3)]
        model = keras.Sequential([keras.Input((3,)), *base, keras.layers.Dense(3)])
        model.compile("sgd", "mse")
        stopping = keras.callbacks.EarlyStopping(
            "loss", mode="max", patience=9, restore_best_weights=True
        )
        ours = TrainingCheckpoint(tmp_path / folder, skip_frozen=True, keep=1)
        model.fit(
            X, Y, epochs=epochs, verbose=0, callbacks=[ours, stopping], shuffle=False
        )
        return model

    run("run", 2)

    assert_same(run("whole", 3), run("run", 3))
    assert sum(f.stat().st_size for f in (tmp_path / "run").iterdir()) < 40_000


@pytest.mark.parametrize("keep", [None, 500])
def test_a_save_reads_only_the_newest_few_of_many_steps(
    keep, memory_folder, monkeypatch
):
    root, opened = {"w": np.ones(2)}, itertools.count()
    manager = CheckpointManager(root, memory_folder, keep=keep)
    for step in range(60):
        manager.save(step)
    real = Folder.opened
    monkeypatch.setattr(
        Folder, "opened", lambda *given: (next(opened), real(*given))[1]
    )
    CheckpointManager(root, memory_folder).save(60)

    assert next(opened) < 10
