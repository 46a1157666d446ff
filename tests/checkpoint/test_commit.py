"""Whatever happens to a save, its path holds one whole checkpoint."""

import concurrent.futures
import errno
import itertools
import os
import random
import resource
import signal
import stat
import time

import numpy as np
import pytest

from ckptstructs import CheckpointWarning, load_weights, save_weights
from tests.optional import tf

SMALL, SHARDED = 10, 3_000_000


def numbered(number, size):
    return {key: tf.Variable(tf.fill([size], number)) for key in "abc"}


def number_in(path, size):
    root = numbered(-1, size)
    load_weights(root, path)
    [number] = np.unique([(v.numpy().min(), v.numpy().max()) for v in root.values()])
    return number


def assert_no_litter(path):
    names = sorted(os.listdir(path.parent))
    count = len(names) - 1
    shards = [f"weights.data-{n:05}-of-{count:05}" for n in range(count)]
    assert names == [*shards, "weights.index"]


def write_forever(path, first):
    root = numbered(0, SHARDED)
    for number in itertools.count(first):
        for variable in root.values():
            variable.assign(tf.fill([SHARDED], number))
        save_weights(root, path)
        print(number, flush=True)


def test_two_writers_a_reader_and_sigkill(path, start_python):
    program = f"from {__name__} import *; write_forever({str(path)!r}, %d)"
    writers = [start_python("-c", program % first) for first in (1_000_000, 2_000_000)]
    for writer in writers:
        writer.stdout.readline()
    seen, deadline = set(), time.monotonic() + 120
    while len(seen) < 10 or len({number // 1_000_000 for number in seen}) < 2:
        assert time.monotonic() < deadline
        seen.add(number_in(path, SHARDED))

    writers[0].kill()
    # A stopped process leaves on disk just what a killed one would, and is quicker to
    # bring back. It may hold the lock, so a reader without locks looks.
    chance = random.Random(0)
    for _ in range(40):
        time.sleep(chance.uniform(0, 0.05))
        writers[1].send_signal(signal.SIGSTOP)
        os.waitpid(writers[1].pid, os.WUNTRACED)
        stock = tf.train.load_checkpoint(str(path))
        saved = [stock.get_tensor(f"{k}/.ATTRIBUTES/VARIABLE_VALUE") for k in "abc"]
        assert np.ptp(saved) == 0
        writers[1].send_signal(signal.SIGCONT)
    writers[1].kill()
    writers[1].wait()

    assert number_in(path, SHARDED) >= 1_000_000
    save_weights(numbered(7, SMALL), path)
    assert_no_litter(path)


STEPS = ("fsync", "replace", "unlink", "mkdir", "rmdir")


def before_step(patch, position, action):
    """Runs `action` in place of the file system call at `position`, counting from 0."""
    counter = itertools.count()
    for name in STEPS:

        def step(*args, real=getattr(os, name), **kwargs):  # noqa: B008
            if next(counter) == position:
                action()
            return real(*args, **kwargs)

        patch.setattr(os, name, step)
    return counter


@pytest.mark.stack
@pytest.mark.parametrize("size", [SMALL, SHARDED])
def test_each_step_failing_in_turn(size, path, monkeypatch):
    def fail():
        raise OSError(errno.EIO, "injected")

    outcomes = []
    for position in itertools.count():
        save_weights(numbered(1, size), path, fsync=False)
        assert_no_litter(path)
        with monkeypatch.context() as patch:
            counter = before_step(patch, position, fail)
            try:
                save_weights(numbered(2, size), path)
                raised = False
            except OSError:
                raised = True
            except CheckpointWarning as warning:
                raised = "is saved, but its old data" not in str(warning)
        outcomes.append(number_in(path, size))
        assert raised or outcomes[-1] == 2
        if outcomes[-1] == 1:
            assert_no_litter(path)
        if next(counter) <= position:
            break

    assert set(outcomes) == {1, 2}


def test_a_crash_at_each_step_in_turn(path, monkeypatch, tmp_path_factory):
    """Copies the folder as it is before each step, which is what a crash would leave."""
    save_weights(numbered(1, SMALL), path)
    outcomes = []
    for position in itertools.count():
        save_weights(numbered(1, SMALL), path)
        left = tmp_path_factory.mktemp("crash") / path.name

        def copy(left=left):
            assert (
                os.spawnlp(os.P_WAIT, "cp", "cp", "-a", f"{path.parent}/.", left.parent)
                == 0
            )

        with monkeypatch.context() as patch:
            counter = before_step(patch, position, copy)
            save_weights(numbered(2, SMALL), path)
        if next(counter) <= position:
            break
        outcomes.append(number_in(left, SMALL))
        assert number_in(save_weights(numbered(3, SMALL), left), SMALL) == 3
        assert_no_litter(left)

    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {1, 2}


@pytest.mark.stack
@pytest.mark.parametrize("size", [100_000, SHARDED])
def test_a_full_disk(size, path):
    save_weights(numbered(1, SMALL), path)
    root = numbered(2, size)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(OSError, match="What was there before is unchanged"):
            save_weights(root, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert number_in(path, SMALL) == 1
    assert_no_litter(path)


def test_everything_is_on_disk_before_the_commit_and_the_commit_after(
    path, monkeypatch
):
    events = []
    fsync, replace = os.fsync, os.replace

    def note_fsync(descriptor):
        status = os.fstat(descriptor)
        events.append("folder" if stat.S_ISDIR(status.st_mode) else status.st_ino)
        fsync(descriptor)

    def note_replace(source, target):
        events.append("commit" if str(target).endswith(".index") else "move")
        replace(source, target)

    monkeypatch.setattr(os, "fsync", note_fsync)
    monkeypatch.setattr(os, "replace", note_replace)
    save_weights(numbered(1, SMALL), path, fsync=False)
    assert events == ["move", "commit"]
    events.clear()
    save_weights(numbered(2, SHARDED), path)

    assert events[-4:] == ["move", "folder", "commit", "folder"]
    assert {file.stat().st_ino for file in path.parent.iterdir()} <= set(events[:-4])


def test_threads_that_write_one_path(path):
    def write_and_read(number):
        return [
            number_in(save_weights(numbered(number, SMALL), path), SMALL)
            for _ in range(10)
        ]

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        seen = set(itertools.chain(*pool.map(write_and_read, (1, 2, 3))))

    assert seen <= {1, 2, 3}
    assert_no_litter(path)


def test_neighbours_are_left_alone(path):
    names = ["weights.txt", "weights2.index", "weights.v2.data-00000-of-00002"]
    for name in names:
        (path.parent / name).write_text("mine")
    for number in (1, 2):
        save_weights(numbered(number, SMALL), path)

    assert [(path.parent / name).read_text() for name in names] == ["mine"] * 3


def test_a_first_save_is_absent_until_its_commit(path, monkeypatch):
    replace = os.replace

    def look_and_replace(source, target):
        with pytest.raises(FileNotFoundError):
            number_in(path, SMALL)
        replace(source, target)

    monkeypatch.setattr(os, "replace", look_and_replace)

    assert number_in(save_weights(numbered(1, SMALL), path), SMALL) == 1
