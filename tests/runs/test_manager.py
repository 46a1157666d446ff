import math
import os
import pathlib
import shutil

import numpy as np
import pytest

from ckptstructs import (
    CheckpointError,
    CheckpointManager,
    CheckpointWarning,
    CorruptCheckpointError,
    MismatchError,
    load_weights,
    save_weights,
)
from ckptstructs.checkpoint.save import capture
from ckptstructs.formats.bundle import commit
from ckptstructs.formats.run_records import RECORD_KEY
from tests.optional import tf
from tests.support import Net, Variable, built, dense, run_python

pytestmark = pytest.mark.stack


class Counter:
    """A root whose one weight is the step that it was saved at."""

    def __init__(self, folder, size=3, **options):
        self.weight = Variable(np.full(size, -1, "float32"))
        self.manager = CheckpointManager({"w": self.weight}, folder, **options)

    def set(self, number):
        self.weight.assign(np.full(self.weight.shape, number, "float32"))

    def save(self, *steps, **options):
        for step in steps:
            self.set(step)
            self.manager.save(step, **options)
        return self

    def restore(self, *step):
        restored = self.manager.restore(*step)
        assert set(self.weight.numpy()) == {-1 if restored is None else restored}
        return restored


def flip(folder, step):
    [file] = folder.glob(f"*-{step}.data-*")
    data = file.read_bytes()
    file.write_bytes(data.replace(np.float32(step).tobytes() * 3, bytes(12)))


def truncate_index(folder, step):
    os.truncate(next(folder.glob(f"*-{step}.index")), 20)


def lose_index(folder, step):
    next(folder.glob(f"*-{step}.index")).unlink()


def lose_data(folder, step):
    next(folder.glob(f"*-{step}.data-*")).unlink()


every_damage = pytest.mark.parametrize(
    "damage", [flip, truncate_index, lose_index, lose_data]
)


def test_the_newest_are_kept_and_a_new_manager_carries_on(tmp_path):
    folder = tmp_path / "run"
    assert Counter(folder).restore() is None
    assert not folder.exists()
    Counter(folder, keep=2).save(0, 9, 10)
    moved = pathlib.Path(shutil.move(folder, tmp_path / "moved"))

    later = Counter(moved, keep=2)
    assert (later.restore(), later.restore(9)) == (10, 9)
    assert later.save(11).manager.steps == [10, 11]
    assert len(os.listdir(moved)) == 5
    assert tf.train.latest_checkpoint(moved) == str(moved / "ckptstructs-11")
    load_weights({"w": later.weight}, moved)
    with pytest.raises(
        FileNotFoundError, match=r"No step 9 among those kept \(10, 11\)"
    ):
        later.restore(9)


@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 4)])
def test_the_best_is_kept_too(mode, best, tmp_path):
    scores = [math.nan, 5, 1, 1, 9, math.nan, None, 4]
    for step, score in enumerate(scores):
        counter = Counter(tmp_path, keep=1, monitor="score", mode=mode)
        metrics = {"score": tf.constant(score or 0.0)}
        counter.save(step, metrics=score and metrics)
        assert (counter.manager.best_step is None) == (step == 0)

    assert counter.manager.steps == [best, 7]
    assert counter.restore(counter.manager.best_step) == best
    with pytest.raises(ValueError, match=r"'score' is not among.*'loss'"):
        counter.save(8, metrics={"loss": 1})


@pytest.mark.parametrize(
    "options",
    [
        {"keep": 0},
        {"keep": 1.5},
        {"keep_best": 2},
        {"keep_every": 0},
        {"monitor": "x"},
        {"mode": "min"},
        {"monitor": "x", "mode": "auto"},
    ],
)
def test_wrong_options(options, tmp_path):
    with pytest.raises(ValueError, match=next(iter(options))):
        Counter(tmp_path, **options)


@pytest.mark.parametrize("wait", [True, False])
def test_steps_only_go_up(wait, tmp_path):
    counter = Counter(tmp_path).save(5)

    for step in (5, 4):
        with pytest.raises(ValueError, match="already holds step 5"):
            counter.save(step, wait=wait)
    for step in (-1, 6.5, "7", True):
        with pytest.raises(ValueError, match="whole number"):
            counter.manager.save(step, wait=wait)
    counter.manager.save(tf.Variable(6))
    assert counter.manager.steps == [5, 6]
    assert counter.restore(5) == 5


@every_damage
def test_a_damaged_step_gives_way_to_the_one_before(damage, tmp_path):
    Counter(tmp_path).save(1, 4, 5)
    for step in (4, 5):
        damage(tmp_path, step)
    counter = Counter(tmp_path, keep=2)

    with pytest.raises(CorruptCheckpointError):
        counter.restore(5)
    with pytest.warns(CheckpointWarning, match=r"Restoring step 1 instead.*-5.*-4"):
        assert counter.restore() == 1
    damaged = {file.name: file.read_bytes() for file in tmp_path.glob("*-[45].*")}
    assert counter.save(2).manager.steps == [1, 2]
    assert {f.name: f.read_bytes() for f in tmp_path.glob("set-aside/*/*")} == damaged


@every_damage
def test_it_never_starts_over_by_itself(damage, tmp_path):
    Counter(tmp_path).save(1, 2)
    with pytest.raises(MismatchError):
        Counter(tmp_path, size=4).restore()
    for step in (1, 2):
        damage(tmp_path, step)

    with pytest.raises(CorruptCheckpointError, match="Every checkpoint"):
        Counter(tmp_path).restore()


def test_it_deletes_only_what_it_wrote(tmp_path):
    counter = Counter(tmp_path, keep=1)
    for name in ("ckpt-1", "ckptstructs-1", "ckptstructs-2-copy"):
        save_weights({"w": counter.weight}, tmp_path / name)
    (tmp_path / "ckptstructs-3.txt").write_text("notes")
    others = set(os.listdir(tmp_path))

    with pytest.raises(CheckpointError, match=r"something else wrote: ckpt-1\.index"):
        counter.restore()
    counter.save(2, 3, 4)

    assert others < set(os.listdir(tmp_path))
    assert counter.manager.steps == [4]


@pytest.mark.parametrize("size", [3, 5_000_000])
def test_later_updates_do_not_leak_into_a_background_save(size, tmp_path):
    counter = Counter(tmp_path, size)
    for step in (1, 2, 3):
        counter.save(step, wait=False)
        counter.weight.assign_add(np.full(size, 100, "float32"))

    assert [counter.restore(step) for step in (1, 2, 3)] == [1, 2, 3]


@pytest.mark.parametrize("ask", [lambda c: c.manager.wait(), lambda c: c.save(3)])
def test_a_background_failure_is_raised_once_and_loses_nothing(ask, tmp_path):
    counter = Counter(tmp_path, keep=1).save(1)
    (tmp_path / ".ckptstructs-2.ckptstructs-staging").write_text("in the way")
    counter.save(2, wait=False)

    with pytest.raises(FileExistsError):
        ask(counter)
    counter.manager.wait()
    assert counter.restore() == 1


def test_a_pending_save_finishes_at_exit(tmp_path):
    save = f"Counter({str(tmp_path)!r}, 10**7).save(1, wait=False)"
    run_python("-c", f"from {__name__} import Counter; {save}")

    assert Counter(tmp_path, 10**7).restore() == 1


def save_scores(folder, scores, start=1, **options):
    counter = Counter(folder, **options)
    for step, score in enumerate(scores, start):
        counter.save(step, metrics={"score": score})
    return counter.manager


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"keep": None}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep": 1, "keep_every": 3}, [3, 6, 7]),
        ({"keep": 1, "keep_best": 2, "monitor": "score", "mode": "min"}, [2, 4, 7]),
        ({"keep": 2, "keep_best": 0, "monitor": "score", "mode": "min"}, [6, 7]),
    ],
)
def test_what_is_kept(options, kept, tmp_path):
    scores = [5, 1, 6, 2, 7, 8, 9]
    manager = save_scores(tmp_path, scores, **options)

    assert manager.history == {step: {"score": scores[step - 1]} for step in kept}


@pytest.mark.parametrize("options", [{}, {"monitor": "score", "mode": "max"}])
def test_reopening_with_other_options_deletes_no_best_step_or_milestone(
    options, tmp_path
):
    save_scores(
        tmp_path, [5, 1, 6, 7], keep=1, keep_every=3, monitor="score", mode="min"
    )
    manager = save_scores(tmp_path, [8, 9, 10], start=5, keep=1, **options)

    assert manager.steps == [2, 3, 7]
    assert manager.best_step == (7 if options else 2)


def test_a_metric_that_cannot_be_recorded_warns_once(tmp_path):
    counter = Counter(tmp_path)
    metrics = {"loss": np.ones(1), "curve": [1, 2], "note": "fine"}
    with pytest.warns(CheckpointWarning, match="'curve', 'note'"):
        counter.save(1, metrics=metrics)

    assert counter.save(2, metrics=metrics).manager.history[2] == {"loss": 1}


def test_an_infinite_metric_pushes_out_no_best_step(tmp_path):
    counter = Counter(tmp_path, keep=1, monitor="loss", mode="min")
    for step, loss in enumerate([3, 1, -math.inf, 2, 4]):
        counter.save(step, metrics={"loss": loss})

    assert (counter.manager.steps, counter.manager.best_step) == ([1, 2, 4], 2)


class Diverging(Counter):
    """Its weight belongs to a layer, beside a variable that is infinite on purpose."""

    def __init__(self, folder, **options):
        layer = built(dense())
        self.weight = layer.bias
        self.set(-1)
        root = {"layer": layer, "best": Variable(math.inf)}
        self.manager = CheckpointManager(root, folder, **options)

    def diverge(self, *steps, **options):
        self.set(math.nan)
        for step in steps:
            with (
                pytest.warns(CheckpointWarning, match="layer/bias hold NaN"),
                self.manager,
            ):
                self.manager.save(step, {"loss": 0}, **options)
        return self


@pytest.mark.parametrize("wait", [True, False])
def test_steps_that_are_not_finite_push_out_no_finite_one(wait, tmp_path):
    options = {"keep": 2, "monitor": "loss", "mode": "min", "keep_every": 3}
    run = Diverging(tmp_path, **options).save(1, 2, metrics={"loss": 1})
    run.diverge(3, 4, 5, 6, wait=wait)
    assert (run.manager.steps, run.manager.best_step) == ([1, 2, 5, 6], 1)

    run = Diverging(tmp_path, **options)
    with pytest.warns(
        CheckpointWarning, match="step 2 instead.*not finite in step 6, 5"
    ):
        assert run.restore() == 2
    assert run.manager.restore(6) == 6
    assert np.isnan(run.weight.numpy()).all()
    assert run.save(6, wait=wait).restore() == 6
    assert run.manager.steps == [1, 2, 6]
    assert sorted(os.listdir(tmp_path / "set-aside")) == ["5", "6"]


def test_with_no_finite_step_the_newest_is_restored(tmp_path):
    run = Diverging(tmp_path).diverge(1, 2)

    with pytest.warns(CheckpointWarning, match="not finite"):
        assert run.manager.restore() == 2


@every_damage
def test_a_step_that_is_damaged_under_a_running_manager_is_not_deleted(
    damage, tmp_path
):
    counter = Counter(tmp_path, keep=2).save(1, 2)
    damage(tmp_path, 2)
    counter.save(3)

    # Only reading all of a step would show a flipped bit.
    assert (1 in counter.manager.steps) == (damage is not flip)
    assert list(tmp_path.rglob("ckptstructs-2.*"))


def test_rewinding_sets_the_later_steps_aside(tmp_path):
    counter = Counter(tmp_path, keep=None).save(1, 2, 3)
    for _ in range(2):
        assert counter.manager.rewind(1) == 1
        assert (counter.weight.numpy()[0], counter.manager.steps) == (1, [1])
        load_weights({"w": counter.weight}, tmp_path)
        counter.save(2)

    with pytest.raises(FileNotFoundError):
        counter.manager.rewind(0)
    assert counter.manager.steps == [1, 2]
    for name, step in (("2", 2), ("2-2", 2), ("3", 3)):
        load_weights({"w": counter.weight}, tmp_path / "set-aside" / name)
        assert counter.weight.numpy()[0] == step


def test_options_of_saving_and_loading_and_only_advice_that_can_be_followed(tmp_path):
    source, target = (built(Net({name: dense(), "cache": dense()})) for name in "ab")
    CheckpointManager(source, tmp_path, skip="parts/cache").save(1)
    manager = CheckpointManager(target, tmp_path, skip="parts/cache")

    assert manager.restore(rename={"parts/a": "parts/b"}) == 1
    np.testing.assert_equal(
        target.parts["b"].get_weights(), source.parts["a"].get_weights()
    )
    with pytest.raises(MismatchError, match="seems to sit further down") as raised:
        CheckpointManager(source.parts["a"], tmp_path).restore()
    assert "subtree=" not in str(raised.value)


def test_leaving_the_block_raises_a_failed_background_save(tmp_path):
    counter = Counter(tmp_path)
    (tmp_path / ".ckptstructs-1.ckptstructs-staging").write_text("in the way")

    with pytest.raises(FileExistsError), counter.manager:
        counter.save(1, wait=False)


def test_a_best_step_that_proved_damaged_displaces_no_other(tmp_path):
    root = {"weight": np.ones(64)}
    manager = CheckpointManager(root, tmp_path, keep=1, monitor="loss", mode="min")
    manager.save(1, {"loss": 1}), manager.save(2, {"loss": 2})
    [data] = tmp_path.glob("ckptstructs-1.data*")
    data.write_bytes(b"\xff" + data.read_bytes()[1:])
    with pytest.raises(CorruptCheckpointError):
        manager.restore(1)
    manager.save(3, {"loss": 5})

    assert (manager.steps, manager.best_step) == ([2, 3], 2)
    assert (tmp_path / "set-aside" / "1" / data.name).exists()


def test_a_step_with_nan_from_version_1_is_not_finite(tmp_path):
    layer = built(dense())
    for step, value in enumerate([1.0, np.nan, np.nan], 1):
        layer.bias.assign(np.full(3, value, "float32"))
        found = capture(layer)
        texts = {**found.texts, RECORD_KEY: b'{"metrics": {}}'}
        prefix = tmp_path / f"ckptstructs-{step}"
        commit.write(prefix, found.batches, found.sizes, texts, durable=False)
    manager = CheckpointManager(layer, tmp_path, keep=2)
    with pytest.warns(CheckpointWarning, match="Step 4 is saved"):
        manager.save(4)

    with pytest.warns(CheckpointWarning, match="Restoring step 1 instead"):
        assert manager.restore() == 1
