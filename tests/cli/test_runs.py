"""The commands on a run's folder."""

import datetime
import time
import warnings

import numpy as np
import pytest

from ckptstructs import (
    CheckpointManager,
    CheckpointWarning,
    TrainingCheckpoint,
    save_weights,
)
from ckptstructs.cli.main import main
from tests.support import X, Y, built, dense, keras


@pytest.fixture
def folder(tmp_path):
    """Step 2 is the best, and step 4 is not finite."""
    layer = built(dense())
    manager = CheckpointManager(layer, tmp_path, keep=None, monitor="[b]", mode="min")
    for step, loss in enumerate([3.0, 1.5, 2.0], 1):
        manager.save(step, {"[b]": loss})
    layer.bias.assign(np.full(3, np.nan, "float32"))
    with pytest.warns(CheckpointWarning, match="NaN"):
        manager.save(4, {"[b]": 0.0})
    return tmp_path


def test_history(run, folder):
    found = run("history", folder, "--json")
    steps = found.pop("steps")

    assert found == {"monitor": "[b]", "mode": "min"}
    assert [s["metrics"]["[b]"] for s in steps] == [3.0, 1.5, 2.0, 0.0]
    assert [s["step"] for s in steps if s["best"]] == [2]
    assert [s["step"] for s in steps if not s["finite"]] == [4]
    sizes = [file.stat().st_size for file in folder.glob("ckptstructs-1.*")]
    assert steps[0]["bytes"] == sum(sizes)
    saved = datetime.datetime.fromisoformat(steps[0]["time"]).timestamp()
    assert 0 <= time.time() - saved < 600
    heading, *rows = run("history", folder).splitlines()
    assert heading.split() == ["step", "time", "size", "[b]"]
    assert [row.split()[-1] for row in rows] == ["3", "best", "2", "finite"]


def test_history_of_a_folder_with_no_run(run, tmp_path):
    assert "No steps" in run("history", tmp_path, code=2)


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_a_command_says_which_step_it_chose(command, run, folder):
    assert "step 4" in run(command, folder).lower()
    assert run(command, folder, "--json")["step"] == 4


def test_verify_all_finds_damage_in_an_older_step(run, folder):
    [data] = folder.glob("ckptstructs-2.data*")
    data.write_bytes(b"\xff" * 8 + data.read_bytes()[8:])

    assert run("verify", folder, "--json")["ok"]
    steps = run("verify", folder, "--all", "--json", code=1)["steps"]
    assert {s["step"]: s["ok"] for s in steps} == {1: True, 2: False, 3: True, 4: True}


def test_diff_sees_that_adapters_have_other_bases(run, tmp_path):
    for name in "ab":
        root = {"base": built(dense(trainable=False)), "step": 1}
        save_weights(root, tmp_path / name, skip_frozen=True)

    found = run("diff", tmp_path / "a", tmp_path / "b", code=1)
    assert "base/kernel  left out as frozen" in found


def test_info(run, tmp_path):
    model = keras.Sequential([keras.Input((3,)), dense()])
    model.compile(keras.optimizers.Adam(0.25), "mse")
    callback = TrainingCheckpoint(
        tmp_path, config={"[b]": "é"}, monitor="loss", mode="max"
    )
    model.fit(X, Y, epochs=2, verbose=0, callbacks=[callback])
    found = run("info", tmp_path, "--json")

    assert (found["step"], found["config"]) == (2, {"[b]": "é"})
    assert found["metrics"] == {"loss": callback.history["loss"][1]}
    assert {"class": "Adam", "learning_rate": 0.25}.items() <= found["optimizer"][
        "optimizer"
    ].items()
    assert found["versions"]["numpy"] == np.__version__
    assert (
        abs(datetime.datetime.fromisoformat(found["time"]).timestamp() - time.time())
        < 99
    )
    assert "[b]: é" in run("info", tmp_path, "--step", "1")
    plain = run("info", save_weights(model, tmp_path / "plain"), "--json")
    assert (plain["step"], plain["optimizer"]) == (
        None,
        {"optimizer": {"class": "Adam"}},
    )


def test_only_verify_and_inspect_take_the_newest_step(run, folder, capsys):
    for command in ("verify", "inspect"):
        assert run(command, folder, "--json")["step"] == 4
        assert run(command, folder, "--json", "--step", "best")["step"] == 2
    assert "0 changed" not in run(
        "diff", folder, folder, "--step", "3", "--step", "4", code=1
    )
    run("diff", folder, folder / "ckptstructs-2", "--step", "best")
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert main(["diff", str(folder), str(folder / "ckptstructs-3")]) == 0
    assert capsys.readouterr().err.startswith("ckptstructs: Restoring step 3 instead.")
