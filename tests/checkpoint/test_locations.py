"""Paths as people give them, and files that are not what they should be."""

import json
import os
import pathlib
import shutil

import numpy as np
import pytest

import ckptstructs
from ckptstructs import (
    CheckpointError,
    CorruptCheckpointError,
    load_weights,
    save_weights,
)
from ckptstructs.graph import nodes
from tests.optional import tf
from tests.support import assert_same, values


def numbered(number):
    return {
        "a": tf.Variable(np.full(4, number, "float32")),
        "b": tf.Variable(str(number)),
    }


def number_in(path):
    root = numbered(-1)
    load_weights(root, path)
    assert root["a"].numpy().tolist() == [int(root["b"].numpy())] * 4
    return int(root["a"][0])


def data_file(path):
    return next(path.parent.glob(f"{path.name}.data-*"))


@pytest.mark.stack
@pytest.mark.parametrize(
    "name",
    ["new/deep/w", "a b/w 1", "run[1]/w[2]", "w*?", "模型/é", "v1.0", "a\\b", "\udcff"],
)
def test_names(name, tmp_path):
    for number in (1, 2, 3):
        assert number_in(save_weights(numbered(number), tmp_path / name)) == number


def test_relative_paths_and_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    save_weights(numbered(1), "w")

    assert save_weights(numbered(2), "~/w") == str(tmp_path / "home" / "w")
    assert [number_in(path) for path in ("w", "./w", ".", "~/w")] == [1, 1, 1, 2]


def test_any_of_its_files_names_a_checkpoint(path):
    assert save_weights(numbered(1), f"{path}.index") == str(path)
    assert number_in(f"{path}.index") == number_in(data_file(path)) == 1


@pytest.mark.stack
@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_folder_with_a_checkpoint_file(relocate, tmp_path):
    old, new = tmp_path / "öld", tmp_path / "new"
    for number in (1, 2):
        tf.train.Checkpoint(**numbered(number)).save(str(old / f"é{number}"))
    relocate(old, new)
    save_weights(numbered(9), old / "é2-1")

    assert number_in(new) == number_in(f"{new}/") == number_in(new / "checkpoint") == 2


def test_a_checkpoint_file_that_was_edited(path):
    save_weights(numbered(1), path)
    state = path.parent / "checkpoint"

    state.write_bytes(b'\xef\xbb\xbfmodel_checkpoint_path: "C:\\\\runs\\\\weights"\r\n')
    assert number_in(path.parent) == 1
    for text in ("", "weights", "\udcff"):
        state.write_bytes(os.fsencode(text))
        with pytest.raises(CorruptCheckpointError, match="does not name the newest"):
            number_in(path.parent)


def test_a_saved_model_folder(tmp_path):
    tf.saved_model.save(tf.train.Checkpoint(**numbered(4)), str(tmp_path))

    assert number_in(tmp_path) == number_in(tmp_path / "saved_model.pb") == 4


def test_a_prefix_beside_a_folder_of_the_same_name(path):
    save_weights(numbered(1), path)
    path.mkdir()

    assert number_in(save_weights(numbered(2), path)) == 2


def test_a_folder_of_several_checkpoints(tmp_path):
    for name in "ab":
        save_weights(numbered(1), tmp_path / name)

    with pytest.raises(CheckpointError, match=r"Name one: a\.index, b\.index"):
        number_in(tmp_path)


@pytest.mark.parametrize("name", ["none", "no/where", ""])
def test_no_such_path(name, tmp_path):
    with pytest.raises(FileNotFoundError, match=str(tmp_path)):
        number_in(tmp_path / name)


@pytest.mark.parametrize("call", [save_weights, load_weights])
@pytest.mark.parametrize("kind", [str, pathlib.Path])
def test_a_url_that_leads_nowhere_is_refused(call, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(CheckpointError, match="URL"):
        call(numbered(1), kind("no-such-scheme://bucket/w"))
    assert not os.listdir()


@pytest.mark.parametrize("name", ["", "new/", "w.weights.h5", "w.keras"])
def test_misleading_names_are_not_written(name, tmp_path):
    with pytest.raises(ValueError, match=r"names a folder|Keras's own files"):
        save_weights(numbered(1), f"{tmp_path}/{name}")


@pytest.mark.parametrize(
    "file_of", [lambda path: pathlib.Path(f"{path}.index"), data_file]
)
class TestDamage:
    def test_a_git_lfs_pointer(self, file_of, path):
        save_weights(numbered(1), path)
        file_of(path).write_text("version https://git-lfs.github.com/spec/v1\n")

        with pytest.raises(CheckpointError, match="git lfs pull"):
            number_in(path)

    @pytest.mark.stack
    @pytest.mark.parametrize("keep", [0, 0.5, 0.99, None])
    def test_a_truncated_or_missing_file(self, file_of, keep, path):
        save_weights(numbered(1), path)
        file = file_of(path)
        if keep is None:
            file.unlink()
        else:
            os.truncate(file, int(file.stat().st_size * keep))

        with pytest.raises(CorruptCheckpointError, match=str(path)):
            number_in(path)

    @pytest.mark.stack
    def test_a_flipped_bit_in_any_byte(self, file_of, path):
        source, target = numbered(1), numbered(2)
        save_weights(source, path)
        file = file_of(path)
        intact, before, unnoticed = file.read_bytes(), values(target), []
        for at in range(len(intact)):
            damaged = bytearray(intact)
            damaged[at] ^= 1 << at % 8
            file.write_bytes(damaged)
            try:
                load_weights(target, path)
            except CorruptCheckpointError:
                assert_same(before, target)
            else:
                assert_same(source, target)
                unnoticed.append(at)
                target = numbered(2)

        # The index ends with an empty block and a padded footer, which are never read.
        harmless = (
            range(len(intact) - 100, len(intact)) if file.suffix == ".index" else ()
        )
        assert set(unnoticed) <= set(harmless)


def test_the_damaged_tensor_is_named(path):
    save_weights(
        {"good": tf.Variable(1.0), "bad": tf.Variable(np.uint8([77] * 9))}, path
    )
    data_file(path).write_bytes(
        data_file(path).read_bytes().replace(b"M" * 9, b"N" * 9)
    )

    with pytest.raises(CorruptCheckpointError, match="damaged: bad cannot be read"):
        load_weights(
            {"good": tf.Variable(0.0), "bad": tf.Variable(np.uint8([0] * 9))}, path
        )


def test_damage_in_a_skipped_tensor_is_no_obstacle(path):
    marked = np.frombuffer(b"M" * 8, "float32")
    save_weights({"good": tf.Variable(1.0), "bad": tf.Variable(marked)}, path)
    data_file(path).write_bytes(
        data_file(path).read_bytes().replace(b"M" * 8, b"N" * 8)
    )
    target = {"good": tf.Variable(0.0)}

    assert load_weights(target, path, skip="bad").loaded == ["good"]
    assert target["good"].numpy() == 1


def write_graph(path, edges, **extra):
    proto = ckptstructs.CheckpointableObjectGraph()
    for target in edges:
        node = proto.nodes.add()
        if target is not None:
            node.children.add(node_id=target, local_name="next")
    texts = {"_CHECKPOINTABLE_OBJECT_GRAPH": proto.SerializeToString(), **extra}
    tf.raw_ops.SaveV2(
        prefix=str(path),
        tensor_names=list(texts),
        shape_and_slices=[""] * len(texts),
        tensors=list(texts.values()),
    )


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([], "inconsistent"),
        ([5], "inconsistent"),
        ([*range(1, 5000), None], "nested more than 200 deep"),
        ([None] * (nodes.MAX_NODES + 1), "over 1,000,000 objects"),
    ],
    ids=["empty", "dangling", "deep", "large"],
)
def test_impossible_graphs(edges, message, path):
    write_graph(path, edges)

    with pytest.raises(CheckpointError, match=message):
        number_in(path)


def test_a_root_that_is_too_deep(path):
    root = [tf.Variable(1.0)]
    for _ in range(5000):
        root = [root]

    with pytest.raises(CheckpointError, match="nested more than 200 deep"):
        save_weights(root, path)


def test_a_newer_format_asks_for_an_upgrade(path):
    write_graph(path, [None], _CKPTSTRUCTS_NOTES=json.dumps({"version": 4}))

    with pytest.raises(CheckpointError, match="Upgrade ckptstructs"):
        number_in(path)
