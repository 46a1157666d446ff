"""A file that is damaged, or that leads elsewhere, is refused and changes nothing."""

import itertools
import json
import os
import random
import zipfile

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

from ckptstructs import (
    ArgumentError,
    CheckpointError,
    CorruptCheckpointError,
    load_weights,
    named_weights,
    threads,
)
from ckptstructs.checkpoint import apply
from ckptstructs.cli.main import main
from tests.formats.foreign.writers import WRITERS, numbers, scrambled
from tests.support import WIDTH, dense, keras


def make():
    return keras.Sequential([keras.Input((WIDTH,)), dense(name="fc")])


def as_safetensors(model, folder):
    arrays = {path: np.array(v.numpy()) for path, v in named_weights(model).items()}
    save_file(arrays, folder / "model.safetensors")
    return folder / "model.safetensors"


KINDS = {name: WRITERS[name] for name in ("h5", "keras", "weights.h5")}
KINDS["safetensors"] = as_safetensors


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_short_is_damaged(kind, tmp_path):
    file, target = KINDS[kind](scrambled(make()), tmp_path), make()
    content, before = file.read_bytes(), numbers(target.weights)

    for size in (
        0,
        5,
        *random.Random(0).sample(range(len(content)), 20),
        len(content) - 1,
    ):
        file.write_bytes(content[:size])
        with pytest.raises(CorruptCheckpointError):
            load_weights(target, file)

    assert numbers(target.weights) == before


def test_a_changed_value_in_an_archive_is_damage(tmp_path):
    source = scrambled(make())
    file = WRITERS["keras"](source, tmp_path)
    kernel = numbers(source.weights)[0]
    file.write_bytes(file.read_bytes().replace(kernel, kernel[::-1]))

    with pytest.raises(CorruptCheckpointError, match="checksum"):
        load_weights(make(), file)
    assert main(["verify", str(file)]) == 1
    assert main(["convert", str(file), str(tmp_path / "copy")]) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_verify_says_when_a_format_has_no_checksums(kind, tmp_path, capsys):
    assert main(["verify", str(KINDS[kind](make(), tmp_path))]) == 0

    assert ("has no checksums" in capsys.readouterr().out) == (kind != "keras")


def external_link(group, other):
    group["0"] = h5py.ExternalLink(str(other), "kernel")


def external_storage(group, other):
    group.create_dataset("0", (WIDTH, WIDTH), "f", external=[(str(other), 0, 36)])


def virtual_dataset(group, other):
    layout = h5py.VirtualLayout((WIDTH, WIDTH), "f")
    layout[...] = h5py.VirtualSource(str(other), "kernel", (WIDTH, WIDTH))
    group.create_virtual_dataset("0", layout)


def with_kernel_replaced(folder, add):
    file = WRITERS["weights.h5"](make(), folder)
    with h5py.File(file, "r+") as opened:
        names = []
        opened.visit(names.append)
        group = opened[next(n for n in names if n.endswith("vars/0"))].parent
        del group["0"]
        add(group)
    return file


@pytest.mark.parametrize("link", [external_link, external_storage, virtual_dataset])
def test_no_link_out_of_a_file_is_followed(link, tmp_path):
    with h5py.File(tmp_path / "other", "w") as other:
        other["kernel"] = np.ones((WIDTH, WIDTH), "f")
    file = with_kernel_replaced(tmp_path, lambda group: link(group, tmp_path / "other"))

    with pytest.raises(CheckpointError, match="do not follow"):
        load_weights(make(), file)


def test_a_size_that_the_file_cannot_hold_is_refused_unread(tmp_path):
    file = with_kernel_replaced(
        tmp_path,
        lambda group: group.create_dataset("0", (10**7, 10**7), "f", chunks=(1, 1)),
    )

    assert main(["inspect", "--stats", str(file)]) == 1


def test_a_shard_must_lie_beside_its_index(tmp_path):
    as_safetensors(make(), tmp_path)
    index = tmp_path / "inner" / "model.safetensors.index.json"
    index.parent.mkdir()
    index.write_text(json.dumps({"weight_map": {"fc/bias": "../model.safetensors"}}))

    with pytest.raises(CheckpointError, match="do not follow"):
        load_weights(make(), index)


def test_nothing_in_a_config_is_built(tmp_path):
    source, target = scrambled(make()), make()
    with zipfile.ZipFile(WRITERS["keras"](source, tmp_path)) as old:
        members = {name: old.read(name) for name in old.namelist()}
    members["config.json"] = members["config.json"].replace(b"keras", b"not_a_module")
    with zipfile.ZipFile(tmp_path / "edited.keras", "w", zipfile.ZIP_DEFLATED) as new:
        for name, content in members.items():
            new.writestr(name, content)

    load_weights(target, tmp_path / "edited.keras")

    assert numbers(target.weights) == numbers(source.weights)


def test_a_folder_with_two_files_asks_which(tmp_path):
    for kind in ("h5", "safetensors"):
        KINDS[kind](make(), tmp_path)

    with pytest.raises(ArgumentError, match=r"model\.h5"):
        load_weights(make(), tmp_path)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_rewritten_at_any_read_gives_no_silent_mix(
    kind, is_large, tmp_path, monkeypatch
):
    def make():
        return keras.Sequential(
            [keras.Input((WIDTH,)), dense(name="a"), dense(name="b")]
        )

    sources, target, preadv = [scrambled(make()), scrambled(make())], make(), os.preadv
    file = KINDS[kind](sources[1], tmp_path)
    new, old = file.read_bytes(), KINDS[kind](sources[0], tmp_path).read_bytes()
    monkeypatch.setattr(threads, "BATCH_BYTES", 1)
    monkeypatch.setattr(apply, "UNDONE_UP_TO_BYTES", 0 if is_large else 1 << 20)
    outcomes = set()
    for position in itertools.count():
        file.write_bytes(old)
        os.utime(file, (0, 0))
        before, calls = numbers(scrambled(target).weights), itertools.count()

        def read(*arguments, calls=calls, position=position):
            if next(calls) == position:
                file.write_bytes(new)
            return preadv(*arguments)

        monkeypatch.setattr(os, "preadv", read)
        try:
            load_weights(target, file)
        except (CorruptCheckpointError, OSError) as error:
            is_partly_done = "partly done" in str(error)
            assert is_partly_done or numbers(target.weights) == before
            outcomes.add("partly done" if is_partly_done else "refused")
        else:
            found = [numbers(source.weights) for source in sources]
            outcomes.add(["old", "new"][found.index(numbers(target.weights))])
        if next(calls) <= position:
            break

    assert {"old", "new"} <= outcomes
    assert ("partly done" in outcomes) == is_large


def test_a_file_that_never_holds_still_is_not_called_absent(tmp_path, monkeypatch):
    file, preadv, times = as_safetensors(make(), tmp_path), os.preadv, itertools.count()

    def read(*arguments):
        os.utime(file, (0, next(times)))
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", read)

    with pytest.raises(OSError, match="Replaced as it was read") as raised:
        load_weights(make(), file)
    assert not isinstance(raised.value, FileNotFoundError)
