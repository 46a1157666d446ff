"""What is particular to a store with no locks, no rename and slow requests."""

import errno
import io
import itertools
import os
import sys
import tempfile

import numpy as np
import pytest

from ckptstructs import (
    ArgumentError,
    CheckpointManager,
    CorruptCheckpointError,
    WriteError,
    load_weights,
    save_weights,
)
from ckptstructs.cli.main import main
from ckptstructs.storage import progress, remote, spool
from tests.optional import tf
from tests.storage import servers
from tests.storage.test_stores import files, place, seed_in, state
from tests.support import needs_tensorflow, run_python

REFUSED = "403 Forbidden"  # Clients do not retry this one, so the tests stay quick.


def cost(server, work):
    server.reset()
    work()
    return len(server.requests)


def test_a_load_downloads_each_byte_once_and_inspect_hardly_any(s3):
    path = save_weights(state(1, 3_000_000), f"{s3.folder}/w")
    size = sum(file.stat().st_size for file in files(s3.folder, ".data"))

    cost(s3, lambda: seed_in(path, 3_000_000))
    assert s3.sent == size
    cost(s3, lambda: main(["inspect", path]))
    assert 0 < s3.sent < 2000


def test_requests_do_not_grow_with_small_tensors(s3):
    def costs(count):
        root = {str(n): np.ones(9) for n in range(count)}
        path = f"{s3.folder}/{count}/w"
        return [
            cost(s3, lambda: save_weights(root, path)),
            cost(s3, lambda: load_weights(root, path, skip=list(root)[1::2])),
            cost(s3, lambda: main(["verify", path])),
            cost(s3, lambda: main(["diff", path, path])),
        ]

    assert costs(500) == costs(5)


def test_requests_do_not_grow_with_kept_steps(s3):
    def manager():
        return CheckpointManager(state(0), s3.folder, keep=None)

    costs = [
        [
            cost(s3, lambda step=step: manager().save(step)),
            cost(s3, manager().restore),
            cost(s3, lambda: manager().history),
            cost(s3, lambda: main(["history", s3.folder])),
        ]
        for step in range(8)
    ]

    assert costs[-1] == costs[1]


def failing(server, number):
    numbers = itertools.count()
    server.reset()
    server.before = lambda *_: REFUSED if next(numbers) == number else None


@pytest.mark.filterwarnings("ignore:.* is saved, but its old data")
def test_a_save_that_fails_at_each_request_leaves_a_whole_version(s3):
    path, last = save_weights(state(0), f"{s3.folder}/w"), 0
    for turn in itertools.count():
        failing(s3, turn)
        try:
            last = save_weights(state(turn + 1), path) and turn + 1
        except OSError as error:
            is_refused = isinstance(error, WriteError)
        else:
            is_refused = False
        count = len(s3.requests)
        s3.reset()
        found = seed_in(path)
        assert found in ((last,) if is_refused else (last, turn + 1))
        last = found
        if turn >= count:
            break
    assert turn > 4


def test_a_failing_request_is_never_taken_for_damage(s3):
    manager = CheckpointManager(root := state(0), s3.folder)
    manager.save(1), manager.save(2)
    for turn in range(cost(s3, manager.restore)):
        failing(s3, turn)
        root["seed"] = 7
        try:
            assert (manager.restore(), root["seed"]) == (2, 0)
        except OSError:
            assert root["seed"] == 7


def test_a_reader_that_a_writer_overtakes_starts_again(s3):
    root = state(0)
    trainer, evaluator = (
        CheckpointManager(r, s3.folder, keep=1) for r in (root, state(0))
    )
    trainer.save(0)

    def overtake(*_):
        if len(s3.requests) == turn:
            root.update(state(root["seed"] + 1))
            trainer.save(root["seed"])

    for turn in range(1, cost(s3, evaluator.restore) + 1):  # noqa: B007
        s3.reset()
        s3.before = overtake
        assert evaluator.restore() >= root["seed"] - 1


def test_unreferenced_data_goes_only_once_it_is_a_day_old(s3, monkeypatch):
    manager = CheckpointManager(state(0), s3.folder)
    manager.save(1)
    names = [
        f"{stem}.data-00000-of-123456789"
        for stem in ("w", "ckptstructs-1", "ckptstructs-9")
    ]
    for name in names:
        place(f"{s3.folder}/{name}").write_bytes(b"of a killed upload, or a live one")

    for step, left in [(2, 3), (3, 0)]:
        manager.save(step), save_weights(state(step), f"{s3.folder}/w")
        assert len(files(s3.folder, "123456789")) == left
        monkeypatch.setattr(remote, "ABANDONED_AFTER_SECONDS", -9)
    assert [manager.restore(step) for step in manager.steps] == [1, 2, 3]


def test_no_room_for_the_download_changes_nothing(s3, monkeypatch):
    def pwrite(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = save_weights(state(1), f"{s3.folder}/w")
    monkeypatch.setattr(os, "pwrite", pwrite)

    with pytest.raises(OSError, match=f"{tempfile.gettempdir()}.*TMPDIR"):
        load_weights(root := state(2), path)
    np.testing.assert_equal(root, state(2))


def test_a_spool_knows_what_it_lacks():
    rng, kept, here = np.random.default_rng(0), spool.Spool(), set()
    for _ in range(60):
        start, size = int(rng.integers(200)), int(rng.integers(1, 9))
        wanted = {*range(start, start + size)}
        lacking = [range(a, a + n) for a, n in kept.missing("f", [(start, size)])]
        assert {*itertools.chain(*lacking)} == wanted - here
        kept.put("f", 300, start, bytes(size))
        here |= wanted
    kept.close()


def test_a_long_transfer_shows_on_a_terminal(s3, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(progress, "SECONDS_UNSEEN", 0)
    monkeypatch.setenv("TERM", "xterm")
    for stream, is_shown in [(io.StringIO(), False), (Terminal(), True)]:
        monkeypatch.setattr(sys, "stderr", stream)
        seed_in(save_weights(state(1), f"{s3.folder}/w"))
        assert [v in stream.getvalue() for v in ("Uploading", "Downloading")] == [
            is_shown
        ] * 2


@needs_tensorflow
def test_tensorflow_reads_a_copy(s3, tmp_path):
    save_weights(state(1), f"{s3.folder}/w")
    for file in files(s3.folder):
        (tmp_path / file.name).write_bytes(file.read_bytes())

    found = tf.train.load_variable(str(tmp_path / "w"), "a/.ATTRIBUTES/VARIABLE_VALUE")
    np.testing.assert_array_equal(found, state(1)["a"])


def test_a_missing_extra_is_named(s3):
    program = """
import sys; sys.modules["s3fs"] = None
from ckptstructs.cli.main import main
sys.stderr = sys.stdout
main(["inspect", sys.argv[1]])
"""
    assert "pip install 'ckptstructs[s3]'" in run_python("-c", program, s3.folder)


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_web_server(takes_ranges, tmp_path):
    werkzeug = pytest.importorskip("werkzeug")

    def application(environ, respond):
        file = tmp_path / environ["PATH_INFO"][1:]
        if not file.is_file():
            return werkzeug.Response(status=404)(environ, respond)
        sent = werkzeug.utils.send_file(file, environ, conditional=takes_ranges)
        return sent(environ, respond)

    CheckpointManager(state(1), tmp_path / "a run").save(1)
    with servers.serving(application) as server:
        folder = f"{server.url}/a run"
        assert seed_in(folder) == seed_in(f"{folder}/ckptstructs-1.index") == 1
        with pytest.raises(ArgumentError, match="for reading"):
            save_weights(state(2), f"{folder}/w")
        with pytest.raises(ArgumentError, match="cannot be listed"):
            CheckpointManager(state(2), folder).restore()
        server.before = lambda _, path: "503 Busy" if ".data" in path else None
        with pytest.raises(OSError, match="503"):
            seed_in(folder)
        server.before = lambda _, path: "404 No" if ".data" in path else None
        with pytest.raises(CorruptCheckpointError, match="is missing"):
            seed_in(folder)
