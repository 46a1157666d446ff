"""One suite for every store: a local folder, fsspec's memory, and S3 on loopback."""

import concurrent.futures
import contextlib
import gc
import json
import sys
import uuid

import fsspec
import numpy as np
import pytest
from upath import UPath

from ckptstructs import (
    CheckpointManager,
    CheckpointWarning,
    CorruptCheckpointError,
    TrainingCheckpoint,
    load_weights,
    save_weights,
)
from ckptstructs.cli.main import main
from ckptstructs.formats.bundle import writer
from ckptstructs.storage import remote
from tests.support import assert_same
from tests.training import scripts


@pytest.fixture(params=["local", "memory", "s3"])
def folder(request, tmp_path, monkeypatch):
    for name in ("BLOCK_BYTES", "PART_BYTES"):
        monkeypatch.setattr(remote, name, 5 << 20)  # The least that S3 takes.
    if request.param == "s3":
        return request.getfixturevalue("s3").folder
    return (
        f"memory://{uuid.uuid4().hex}" if request.param == "memory" else f"{tmp_path}/a"
    )


def place(url):
    return UPath(url, use_listings_cache=False) if "://" in url else UPath(url)


def files(folder, part=""):
    return sorted((f for f in place(folder).iterdir() if part in f.name), key=str)


def state(seed, size=100):
    rng = np.random.default_rng(seed)
    return {"seed": seed, "a": rng.random(size), "b/*?": {"c": rng.random(size // 3)}}


def seed_in(path, size=100):
    load_weights(loaded := state(999, size), path)
    np.testing.assert_equal(loaded, state(loaded["seed"], size))
    return loaded["seed"]


@pytest.mark.parametrize("kind", [str, place])
@pytest.mark.parametrize("size", [100, 1_500_000])
def test_a_save_replaces_the_last_and_leaves_nothing_else(folder, kind, size):
    name = "w [1]" if sys.platform == "win32" else "w [1]*"
    path = kind(f"{folder}/{name}")
    save_weights(state(1, size), path)
    old = set(files(folder, ".data"))

    assert save_weights(state(2, size), path) == str(place(f"{folder}/{name}"))
    assert seed_in(path, size) == seed_in(folder, size) == 2
    assert old.isdisjoint(files(folder))


def test_a_missing_checkpoint(folder):
    with pytest.raises(FileNotFoundError, match=r"No such checkpoint.*/?w"):
        seed_in(f"{folder}/w")


@pytest.mark.parametrize("part", [".data", ".index"])
@pytest.mark.parametrize(
    "change", [lambda b: b"\xff\xfe" + b[2:], lambda b: b[:9], lambda b: b""]
)
def test_damage(folder, part, change):
    save_weights(state(1), f"{folder}/w")
    [file] = files(folder, part)
    file.write_bytes(change(file.read_bytes()))

    with pytest.raises(CorruptCheckpointError):
        seed_in(f"{folder}/w")
    assert seed_in(save_weights(state(2), f"{folder}/w")) == 2


def test_a_missing_data_file_is_damage(folder):
    save_weights(state(1), f"{folder}/w")
    files(folder, ".data")[0].unlink()

    with pytest.raises(CorruptCheckpointError, match="is missing"):
        seed_in(f"{folder}/w")


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failed_save_publishes_nothing(folder, failure, monkeypatch):
    def fail(self):
        raise failure

    save_weights(state(1), f"{folder}/w")
    before = files(folder)
    monkeypatch.setattr(writer.ShardWriter, "finish", fail)
    with contextlib.suppress(failure):
        save_weights(state(2, 1_500_000), f"{folder}/w")
    gc.collect()

    assert files(folder) == before
    assert seed_in(f"{folder}/w") == 1


def test_racing_writers_and_a_reader_see_only_whole_versions(folder):
    path = save_weights(state(0), f"{folder}/w")
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        saves = [pool.submit(save_weights, state(n), path) for n in range(1, 13)]
        while not all(save.done() for save in saves):
            seed_in(path)

    assert [save.result() for save in saves] == [path] * 12
    assert seed_in(path) > 0


def test_a_manager(folder):
    root = state(0)
    with CheckpointManager(root, folder, keep=2, monitor="loss", mode="min") as manager:
        for step, loss in enumerate([3, 1, 4, 5, 6], 1):
            root.update(state(step))
            manager.save(step, {"loss": loss}, wait=step % 2)
    fresh = CheckpointManager(root, place(folder))
    assert fresh.history == {2: {"loss": 1}, 4: {"loss": 5}, 5: {"loss": 6}}
    assert seed_in(folder) == 5

    [data] = files(folder, "-5.data")
    data.write_bytes(b"\xff" * 9 + data.read_bytes()[9:])
    with pytest.warns(CheckpointWarning, match="step 4 instead"):
        assert fresh.restore() == root["seed"] == 4
    assert fresh.rewind(2) == root["seed"] == 2
    fresh.save(3)
    assert fresh.steps == [2, 3]
    assert seed_in(f"{folder}/set-aside/4") == 4


def test_a_fit_resumes(folder):
    scripts.train(whole := scripts.new_model(), [])
    scripts.train(scripts.new_model(), [TrainingCheckpoint(folder)], epochs=2)
    scripts.train(resumed := scripts.new_model(1), [TrainingCheckpoint(folder)])

    assert_same(whole, resumed)


def test_the_commands(folder, capsys):
    def run(*arguments, code=0):
        assert main([*arguments, "--json"]) == code
        return json.loads(capsys.readouterr().out)

    manager = CheckpointManager(root := state(1), folder)
    manager.save(1), root.update(state(2)), manager.save(2)

    assert run("inspect", folder, "--stats")["step"] == 2
    assert run("verify", folder, "--all")["ok"]
    assert len(run("diff", folder, f"{folder}/ckptstructs-1", code=1)["changed"]) == 3
    assert [step["bytes"] > 1000 for step in run("history", folder)["steps"]] == [
        True
    ] * 2


def test_a_copied_folder_works_in_both_places(folder, tmp_path):
    def copy(source, target):
        for file in files(source):
            with fsspec.open(f"{target}/{file.name}", "wb") as copied:
                copied.write(file.read_bytes())

    root = state(0)
    for step, (here, there) in enumerate(
        [(f"{tmp_path}/b", folder), (folder, f"{tmp_path}/c")], 1
    ):
        root.update(state(step))
        CheckpointManager(root, here).save(step)
        copy(here, there)
        assert seed_in(there) == CheckpointManager(root, there).restore() == step
    assert CheckpointManager(root, there).steps == [1, 2]
