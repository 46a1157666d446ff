"""File systems that lack something, and macOS."""

import errno
import fcntl
import os
import stat
import warnings

import pytest

from ckptstructs import CheckpointManager, CheckpointWarning, save_weights
from tests.support import assert_same, dense, randomised


def refuse(number):
    raise OSError(number, os.strerror(number))


def without_folder_fsync(patch, number):
    fsync = os.fsync
    patch.setattr(
        os,
        "fsync",
        lambda file: (
            refuse(number) if stat.S_ISDIR(os.fstat(file).st_mode) else fsync(file)
        ),
    )


def without_locks(patch, number):
    patch.setattr(fcntl, "flock", lambda *_: refuse(number))


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOSYS, errno.ENOLCK, 524])
@pytest.mark.parametrize("mount", [without_folder_fsync, without_locks])
def test_a_run_works_with_one_warning(mount, number, tmp_path, monkeypatch):
    source, target, folder = randomised(dense()), randomised(dense()), tmp_path / "a/b"
    mount(monkeypatch, number)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for step in range(3):
            CheckpointManager(source, folder, keep=1).save(step)
        assert CheckpointManager(target, folder).restore() == 2

    [warning] = [w for w in seen if w.category is CheckpointWarning]
    assert str(folder) in str(warning.message)
    assert_same(source, target)


@pytest.mark.parametrize("mount", [without_folder_fsync, without_locks])
def test_a_real_failure_is_raised(mount, path, monkeypatch):
    mount(monkeypatch, errno.EIO)

    with pytest.raises(OSError, match="Input/output error"):
        save_weights(randomised(dense()), path)


@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_flushes_the_drives_cache(is_supported, path, monkeypatch):
    full, plain = [], []

    def control(file, command):
        assert command == fcntl.F_FULLFSYNC
        full.append(os.fstat(file).st_ino) if is_supported else refuse(errno.ENOTSUP)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda file: plain.append(os.fstat(file).st_ino))
    save_weights(randomised(dense()), path)

    everything = {file.stat().st_ino for file in (path.parent, *path.parent.iterdir())}
    assert (set(full), set(plain))[:: 1 if is_supported else -1] == (everything, set())
