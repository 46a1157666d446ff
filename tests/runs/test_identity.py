"""Whether a folder holds the same run, and what `resume=` does if it does not."""

import argparse
import inspect
import json
import pathlib

import numpy as np
import pytest

from ckptstructs import (
    CheckpointError,
    CheckpointManager,
    CheckpointWarning,
    MismatchError,
    TrainingCheckpoint,
    load_weights,
    save_weights,
)
from ckptstructs.adapters import data_digests
from ckptstructs.adapters.keras import settings
from ckptstructs.adapters.settings import of_object
from ckptstructs.live.walk import Walk
from ckptstructs.runs.differences import between, of_layers
from tests.optional import tf
from tests.runs import specimens
from tests.support import X, Y, assert_same, keras, needs_tensorflow, run_python

L = keras.layers
on_every_stack = pytest.mark.stack


def new(activation="relu", optimizer=None, loss="mse", extra=(), frozen=False):
    keras.utils.set_random_seed(0)
    layers = [L.Dense(3, activation, trainable=not frozen), *extra, L.Dense(3)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    optimizer = optimizer or keras.optimizers.Adam(0.01)
    model.compile(optimizer, loss, jit_compile=False)
    return model


def fit(model, folder, epochs, x=X, batch_size=4, others=(), **options):
    callbacks = [*others, *([TrainingCheckpoint(folder, **options)] if folder else [])]
    return model.fit(x, Y, batch_size, epochs, 0, callbacks, shuffle=False).epoch


def contents(folder):
    return {f.name: f.read_bytes() for f in folder.iterdir() if f.is_file()}


@on_every_stack
def test_an_unchanged_script_has_the_same_settings_in_a_fresh_process(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    theirs = json.loads(run_python("-m", "tests.runs.specimens").splitlines()[-1])
    ours = json.loads(json.dumps(specimens.all_settings()))

    assert len(ours) > 200
    assert list(between(theirs, ours, is_whole=True)) == []
    for name in [name for name in ours if name.startswith("unbuilt ")]:
        built = ours[name.removeprefix("unbuilt ")]
        assert list(of_layers(ours[name], built, is_same_keras=True)) == []


@on_every_stack
def test_a_change_of_any_plain_argument_of_a_built_in_class_is_seen():
    def of(made):
        if isinstance(made, keras.optimizers.Optimizer):
            return settings.of_optimizer(made)
        if isinstance(made, keras.losses.Loss):
            return of_object(made)
        return settings.of_layers(Walk(made))

    tried, unseen = 0, []
    for module in (L, keras.losses, keras.optimizers):
        for cls in specimens.classes(module):
            for name, one in inspect.signature(cls.__init__).parameters.items():
                if type(one.default) not in (bool, int, float):
                    continue
                value = (
                    not one.default if type(one.default) is bool else one.default + 1
                )
                value = one.default / 2 + 0.01 if type(one.default) is float else value
                try:
                    usual, changed = (
                        specimens.made(cls),
                        specimens.made(cls, **{name: value}),
                    )
                    is_kept = usual.get_config().get(name) != changed.get_config().get(
                        name
                    )
                except Exception:
                    continue
                tried += is_kept
                if is_kept and not any(between(of(usual), of(changed))):
                    unseen.append(f"{cls.__name__}.{name}")

    assert tried > 200
    assert unseen == []


def test_a_change_in_a_users_own_code_is_seen():
    def of_loss(loss):
        return settings.of_loss(new(loss=loss))

    def of_wiring(combine):
        x = keras.Input((3,))
        return settings.of_layers(Walk(keras.Model(x, combine(x, L.Dense(3)(x)))))

    def of_layer(*given):
        return settings.of_layers(Walk(specimens.own_layer(*given)))

    for one, other in [
        (of_loss(specimens.focal(2)), of_loss(specimens.focal(3))),
        (of_loss(specimens.OwnLoss(1)), of_loss(specimens.OwnLoss(2))),
        (of_loss(lambda a, b: a - b), of_loss(lambda a, b: b - a)),
        (of_layer(2.0), of_layer(3.0)),
        (of_layer(2.0, lambda x: x * 2), of_layer(2.0, lambda x: x * 3)),
        (of_wiring(lambda x, y: y * 2), of_wiring(lambda x, y: y * 3)),
        (of_wiring(lambda x, y: x - y), of_wiring(lambda x, y: y - x)),
    ]:
        assert any(between(one, other))


@pytest.mark.parametrize("seed", range(6))
def test_the_digest_of_data_sees_one_value_and_not_its_rounding(seed):
    rng = np.random.default_rng(seed)
    x = (
        rng.normal(size=(rng.integers(2, 9000), 7)) * 10.0 ** rng.integers(-3, 4)
    ).astype("f4")
    changed, place = x.copy(), (rng.integers(len(x)), rng.integers(7))
    changed[place] += np.abs(x).mean()

    def differs(one, other):
        return any(between(*(data_digests.of_arrays({"x": a}) for a in (one, other))))

    assert not differs(
        x, np.nextafter(x, rng.choice([-9e9, 9e9], x.shape).astype("f4"))
    )
    assert not differs(x, tf.constant(x))
    assert not differs(x.astype(str).astype(object), x.astype(str))
    assert differs(x, changed)
    assert differs(x, x[::-1])
    assert differs(x > 0, np.roll(x > 0, 1))
    assert differs(x.astype(str), changed.astype(str))


CHANGES = {
    "layers/Dense 1/activation": lambda: {"model": new("tanh")},
    "layers/Dense 1/trainable": lambda: {"model": new(frozen=True)},
    "layers/layers": lambda: {"model": new(extra=[L.Dropout(0.1)])},
    "optimizer/learning_rate": lambda: {
        "model": new(optimizer=keras.optimizers.Adam(0.1))
    },
    "optimizer/class": lambda: {"model": new(optimizer=keras.optimizers.AdamW(0.01))},
    "loss": lambda: {"model": new(loss="mae")},
    "batches": lambda: {"batch_size": 2},
    "data/batch_size": lambda: {"batch_size": 5},
    "data/x/values": lambda: {"x": X[::-1]},
    "config/fold": lambda: {"config": {"fold": 2}},
    "config/more": lambda: {"config": {"fold": 1, "more": None}},
}


@on_every_stack
def test_another_run_raises_before_any_training_and_changes_nothing(tmp_path):
    def log():
        return [keras.callbacks.CSVLogger(str(tmp_path / "log.csv"))]

    fit(new(), tmp_path, 1, others=log(), config={"fold": 1})
    before = contents(tmp_path)
    for named, change in CHANGES.items():
        options = {"model": new(), **change()}
        weights = options["model"].get_weights()
        with pytest.raises(MismatchError, match=f'(?s)  {named} .*"always".*"never"'):
            fit(folder=tmp_path, epochs=2, others=log(), **options)
        np.testing.assert_equal(options["model"].get_weights(), weights)

    assert contents(tmp_path) == before
    assert fit(new(), tmp_path, 2) == [1]
    with pytest.raises(MismatchError, match="config/fold was 1, and is 2"):
        CheckpointManager(new(), tmp_path, config={"fold": 2}).save(99)


@on_every_stack
def test_a_rate_that_training_lowered_is_no_change(tmp_path):
    def lower():
        return [keras.callbacks.LearningRateScheduler(lambda _, rate: float(rate) / 2)]

    fit(whole := new(), None, 4, others=lower())
    fit(new(), tmp_path, 1, others=lower())
    load_weights(loaded := new(), tmp_path)
    fit(loaded, tmp_path, 2, others=lower())
    fit(new(), tmp_path, 3, others=lower(), resume="always")
    fit(resumed := new(), tmp_path, 4, others=lower())

    assert_same(whole, resumed)


@on_every_stack
@pytest.mark.parametrize("as_schedule", [False, True])
def test_always_goes_on_with_the_slots_and_the_new_rate(as_schedule, tmp_path):
    def changed():
        rate = keras.optimizers.schedules.PiecewiseConstantDecay([1], [9.0, 0.25])
        return new(optimizer=keras.optimizers.Adam(rate if as_schedule else 0.25))

    fit(whole := new(), None, 1)
    whole.optimizer.learning_rate.assign(0.25)
    fit(whole, None, 2)
    fit(new(), tmp_path, 1)

    assert fit(changed(), tmp_path, 2, resume="always") == [1]
    fit(resumed := changed(), tmp_path, 3)
    assert_same(whole, resumed)
    with pytest.raises(MismatchError, match="learning_rate"):
        fit(new(), tmp_path, 4)


def test_always_with_another_algorithm_starts_its_slots_afresh(tmp_path):
    fit(whole := new(), tmp_path, 1)
    whole.compile(keras.optimizers.RMSprop(0.1), "mse", jit_compile=False)
    fit(whole, None, 1)
    model = new(optimizer=keras.optimizers.RMSprop(0.1))

    with pytest.warns(
        CheckpointWarning, match="optimizer does not fit its new settings"
    ):
        assert fit(model, tmp_path, 2, resume="always") == [1]
    assert_same(whole, model)


def test_always_after_a_layer_is_thawed(tmp_path):
    fit(new(frozen=True), tmp_path, 1)

    with pytest.warns(CheckpointWarning, match="starts afresh"):
        assert fit(new(), tmp_path, 2, resume="always") == [1]


@needs_tensorflow
@pytest.mark.stack
def test_a_pipeline_of_other_arrays_is_another_run(tmp_path):
    def run(labels, files, epochs):
        rows = tf.data.Dataset.from_tensor_slices((X, labels, [files] * len(X)))
        data = rows.map(lambda x, y, _: (x, y)).batch(2)
        callbacks = [TrainingCheckpoint(tmp_path)]
        return new().fit(data, epochs=epochs, verbose=0, callbacks=callbacks).epoch

    run(Y, "/here", 1)
    assert run(Y, "/there", 2) == [1]
    with pytest.raises(MismatchError, match="data/source of x 1/values"):
        run(Y + 1, "/here", 3)


def test_other_validation_data_is_another_run(tmp_path):
    def run(labels):
        new().fit(
            X,
            Y,
            verbose=0,
            validation_data=(X, labels),
            callbacks=[TrainingCheckpoint(tmp_path)],
        )

    run(Y)
    with pytest.raises(MismatchError, match="data/validation_data 1/values"):
        run(Y + 1)


def test_always_gives_a_run_that_had_stopped_early_a_new_chance(tmp_path):
    def stopping():
        return [keras.callbacks.EarlyStopping("loss", 9, patience=2)]

    assert fit(new(), tmp_path, 9, others=stopping()) == [0, 1, 2]
    faster = new(optimizer=keras.optimizers.Adam(0.1))
    assert fit(faster, tmp_path, 9, others=stopping(), resume="always") == [3, 4]


def test_never_sets_each_run_aside_whole(tmp_path):
    callback = TrainingCheckpoint(tmp_path, resume="never", monitor="loss", mode="min")
    (tmp_path / "notes.txt").write_text("mine")
    models = [new(), new("tanh"), new()]
    for model in models:
        for _ in range(2):
            assert fit(model, None, 1, others=[callback]) == [0]

    assert (tmp_path / "notes.txt").exists()
    for model, folder in zip(
        models, ["set-aside/run-1", "set-aside/run-2", ""], strict=True
    ):
        load_weights(loaded := new(), tmp_path / folder)
        assert_same(model, loaded)
        assert CheckpointManager({}, tmp_path / folder).steps == [2, 4]


@pytest.mark.parametrize("first", ["restore", "save"])
@pytest.mark.parametrize("remote", [False, True])
def test_a_manager_starts_afresh_once(first, remote, tmp_path):
    folder, root = (
        f"memory://{tmp_path}" if remote else str(tmp_path),
        {"w": np.ones(2)},
    )
    CheckpointManager(root, folder).save(7)
    save_weights(root, f"{folder}/base")
    manager = CheckpointManager(root := {"w": np.zeros(2)}, folder, resume="never")

    assert manager.steps == []
    assert first == "save" or manager.restore() is None
    manager.save(1)
    assert (manager.restore(), manager.steps) == (1, [1])
    for name in ("run-1", "run-1/base"):
        load_weights(root, f"{folder}/set-aside/{name}")
        assert root["w"].all()


@pytest.mark.parametrize(
    "name",
    [
        "ckpt-5.index",
        "last.ckpt",
        "a.weights.h5",
        "7/_CHECKPOINT_METADATA",
        "checkpoint-9/model.safetensors",
    ],
)
def test_a_folder_of_another_tool_raises(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("theirs")

    with pytest.raises(CheckpointError, match="To start from one, call load_weights"):
        CheckpointManager({"w": np.ones(2)}, tmp_path).restore()
    assert (
        CheckpointManager({"w": np.ones(2)}, tmp_path, resume="never").restore() is None
    )
    assert (tmp_path / "set-aside/run-1" / name).read_text() == "theirs"


def test_a_save_does_not_replace_another_managers_list(tmp_path):
    tf.train.CheckpointManager(
        tf.train.Checkpoint(w=tf.Variable(1.0)), tmp_path, 3
    ).save()
    before = contents(tmp_path)

    with pytest.raises(CheckpointError, match="something else wrote"):
        CheckpointManager({"w": np.ones(2)}, tmp_path).save(1)
    assert contents(tmp_path) == before


def test_what_a_fit_wrote_before_its_first_step_is_its_own(tmp_path):
    def crash(*_):
        raise InterruptedError

    theirs = keras.callbacks.ModelCheckpoint(str(tmp_path / "best.keras"))
    with pytest.raises(InterruptedError):
        fit(
            new(),
            tmp_path,
            2,
            others=[theirs, keras.callbacks.LambdaCallback(on_epoch_end=crash)],
        )

    assert fit(new(), tmp_path, 2, others=[theirs]) == [0, 1]
    assert not list(tmp_path.glob(".*"))


def test_a_config_as_people_have_it(tmp_path):
    def config(**more):
        options = argparse.Namespace(
            data=pathlib.Path("d"), sizes=(1, 2), rate=np.float64("nan")
        )
        return {"options": options, 3: {"b", "a"}, **more}

    root = {"w": np.ones(2)}
    CheckpointManager(root, tmp_path, config=config()).save(1)

    assert CheckpointManager(root, tmp_path, config=config()).restore() == 1
    with pytest.raises(ValueError, match=r"config must be .* it has a function"):
        CheckpointManager(root, tmp_path, config=config(act=config))
    with pytest.raises(ValueError, match='resume must be "same"'):
        CheckpointManager(root, tmp_path, resume=True)


@pytest.mark.parametrize("keep", [None, 2, 8])
def test_a_folder_remembers_how_many_steps_to_keep(keep, tmp_path):
    root = {"w": np.ones(2)}
    CheckpointManager(root, tmp_path / "a", keep=keep).save(1)
    told = CheckpointManager(root, tmp_path / "b", keep=keep)
    for step in range(1, 12):
        told.save(step)
        if step > 1:
            CheckpointManager(root, tmp_path / "a").save(step)

    assert CheckpointManager(root, tmp_path / "a").steps == told.steps
    for step, options in ((12, {"keep": 1}), (13, {})):
        (manager := CheckpointManager(root, tmp_path / "a", **options)).save(step)
        assert manager.steps == [step]
