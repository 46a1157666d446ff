"""Only wrong bytes are damage, and limits are checked before memory is spent."""

import contextlib
import errno
import itertools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from ckptstructs import (
    CheckpointError,
    CheckpointManager,
    CheckpointWarning,
    CorruptCheckpointError,
    load_weights,
    save_weights,
)
from ckptstructs.formats.bundle import commit, protos, table
from ckptstructs.formats.bundle.reader import Reader
from ckptstructs.formats.opening import opened
from ckptstructs.graph import dtypes
from ckptstructs.storage.local import LocalStore
from tests.formats.bundles import index_of, read, rows_of, write, write_rows
from tests.support import (
    Variable,
    assert_same,
    needs_posix,
    randomised,
    run_python,
    values,
)

GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


def root():
    return randomised({key: Variable(np.ones(3, "float32")) for key in "ab"})


@pytest.mark.stack
@needs_posix
@pytest.mark.parametrize(
    "failure", [OSError(errno.EIO, "passing"), MemoryError(), KeyboardInterrupt()]
)
def test_each_read_failing_in_turn(failure, tmp_path, monkeypatch):
    source, preadv = root(), os.preadv
    for step in (1, 2):
        CheckpointManager(source, tmp_path).save(step)
    for position in itertools.count():
        target, calls = root(), itertools.count()
        manager, before = CheckpointManager(target, tmp_path), values(target)

        def failing(*arguments, calls=calls, position=position):
            if next(calls) == position:
                raise failure
            return preadv(*arguments)

        with monkeypatch.context() as patch, contextlib.suppress(type(failure)):
            patch.setattr(os, "preadv", failing)
            assert manager.restore() == 2
            break
        assert_same(before, target)
        assert manager.steps == [1, 2]

    assert next(calls) == position > 3
    assert_same(source, target)


@needs_posix
def test_short_reads_and_writes_are_no_damage(path, monkeypatch):
    preadv, write_some = os.preadv, os.write
    monkeypatch.setattr(os, "write", lambda file, data: write_some(file, data[:5]))
    monkeypatch.setattr(os, "preadv", lambda f, into, at: preadv(f, [into[0][:5]], at))
    source, target = root(), root()
    load_weights(target, save_weights(source, path))

    assert_same(source, target)


def test_a_damaged_block_is_never_a_shorter_list(path):
    write(path, {f"{'long' * 20}/{n}": np.array(n) for n in range(9000)})
    intact = index_of(path).read_bytes()
    for at in range(0, len(intact) - 100, 40_000):
        index_of(path).write_bytes(
            intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :]
        )

        with (
            pytest.raises(CorruptCheckpointError, match="index cannot be read"),
            opened(path),
        ):
            pass


def test_an_open_file_outlasts_its_replacement_and_removal(path):
    write(path, {"a": np.array(1)})
    with opened(path) as file:
        for number in (2, 3):
            write(path, {"a": np.array(number)})
        commit.remove(path, os.listdir(path.parent))

        assert file.read("a") == 1


def test_a_reader_sees_one_version_or_none_while_others_write_and_remove(path):
    stop, seen = threading.Event(), set()

    def churn():
        for number in itertools.takewhile(
            lambda _: not stop.is_set(), itertools.count()
        ):
            write(path, {"a": np.array(number), "b": np.array(number)})
            if number % 3 == 0:
                commit.remove(path, os.listdir(path.parent))

    writer = threading.Thread(target=churn)
    writer.start()
    try:
        while len(seen) < 200 and writer.is_alive():
            with contextlib.suppress(FileNotFoundError):
                found = read(path)
                assert found["a"] == found["b"]
                seen.add(int(found["a"]))
    finally:
        stop.set()
        writer.join()

    assert len(seen) == 200


def test_the_data_of_a_later_version_is_not_taken_for_damage(path, monkeypatch):
    write(path, {"a": np.array(1)})
    with (
        monkeypatch.context() as patch
    ):  # As if it were removed once its index is open.
        patch.setattr(LocalStore, "pin", lambda *_: {})
        file = Reader(path)
    commit.remove(path, os.listdir(path.parent))
    write(path, {"a": np.array(2)})

    with contextlib.closing(file), pytest.raises(FileNotFoundError, match="replaced"):
        file.read("a")


@pytest.mark.parametrize("dtype", ["float32", "string", "variant"])
def test_a_tensor_larger_than_its_file_is_not_allocated(dtype, path):
    write(path, {"a": np.ones(3)})
    number, shape = protos.encode(dtypes.named(dtype), (1 << 40,))
    entry = protos.Entry(dtype=number, shape=shape, size=4 << 40)
    write_rows(path, rows_of(path) | {b"a": entry.SerializeToString()})

    with (
        pytest.raises(CorruptCheckpointError, match="past the end"),
        opened(path) as file,
    ):
        file.read("a")


def test_an_index_over_the_limit_is_not_read(path):
    write(path, {"a": np.ones(3)})
    os.truncate(index_of(path), table.MAX_BYTES + 1)

    with pytest.raises(CheckpointError, match="which are the limits"):
        read(path)


IN_LITTLE_MEMORY = """
import resource, sys
from ckptstructs.formats.opening import opened
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (int(sys.argv[2]) << 20),) * 2)
try:
    with opened(sys.argv[1]) as file:
        file.graph()
except Exception as error:
    print(repr(error))
"""


@pytest.mark.stack
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("graph", "megabytes", "said"),
    [
        (b"\n\0" * 20_000_000, 200, "over 1,000,000 objects"),
        (b"\n\x80\x80\x80\x08" + b"\n\0" * (1 << 23), 200, "over 5,000,000 edges"),
        (b"\n\0" * 900_000, 20, "MemoryError"),
    ],
    ids=["objects", "edges", "within the limits"],
)
def test_a_graph_that_would_not_fit_in_memory(graph, megabytes, said, path):
    write(path, {GRAPH: np.array(graph, object)})

    assert said in run_python("-c", IN_LITTLE_MEMORY, path, megabytes)


@needs_posix
def test_a_folder_that_is_deleted_during_a_save(tmp_path, monkeypatch):
    folder, fsync = tmp_path / "run", os.fsync
    manager, failures = CheckpointManager(root(), folder), 0
    for position in range(12):
        calls = itertools.count()

        def delete_and_sync(descriptor, calls=calls, position=position):
            if next(calls) == position:
                subprocess.run(["rm", "-r", folder], check=True)
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", delete_and_sync)
        try:
            manager.save(position)
        except OSError:
            failures += 1

    assert 3 < failures < 12


def test_a_damaged_step_in_a_large_index_is_passed_over_with_a_warning(tmp_path):
    many = [Variable(0.0) for _ in range(4000)]
    for step in (1, 2):
        CheckpointManager(many, tmp_path).save(step)
    index = tmp_path / "ckptstructs-2.index"
    damaged = bytearray(index.read_bytes())
    damaged[-3000] ^= 1
    index.write_bytes(damaged)

    with pytest.warns(CheckpointWarning, match="Restoring step 1 instead"):
        assert CheckpointManager(many, tmp_path).restore() == 1
