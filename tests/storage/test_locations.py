"""Web servers, file systems and buckets as they really answer."""

import errno
import http.server
import os
import tempfile
import threading
import zipfile

import fsspec
import numpy as np
import pytest
import safetensors.numpy

from ckptstructs import (
    ArgumentError,
    CheckpointManager,
    CorruptCheckpointError,
    load_weights,
    read_weights,
    save_weights,
)
from ckptstructs.storage import disk, remote
from tests.support import needs_posix


class Files(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        file, status = server.folder / path[1:], 200
        body = file.read_bytes() if file.is_file() else b""
        if query != server.query or (server.only_gets and self.command != "GET"):
            status, body = 403, b""
        elif not body:
            status = server.missing
        elif server.takes_ranges and (span := self.headers.get("Range")):
            first, last = map(int, span[6:].split("-"))
            status, body = 206, body[first : last + 1]
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            server.sent += len(body)
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def web(tmp_path):
    pytest.importorskip("aiohttp")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        vars(server).update(folder=tmp_path, query="", missing=404, sent=0)
        vars(server).update(takes_ranges=True, only_gets=False)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["w", "w.safetensors"])
@pytest.mark.parametrize(
    "habit",
    [
        {"missing": 403},
        {"query": "sig=a%2Fb%3D&x=/y"},
        {"only_gets": True},
        {"takes_ranges": False},
    ],
    ids=str,
)
def test_a_url(habit, name, web, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "BLOCK_BYTES", 1000)
    source = {key: np.random.normal(size=900) for key in "ab"}
    save_weights(source, tmp_path / name)
    vars(web).update(habit)
    url = f"{web.url}/{name}?{web.query}"
    load_weights(target := {key: np.zeros(900) for key in "ab"}, url)

    np.testing.assert_equal(target, source)
    if not web.takes_ranges:
        size = sum(file.stat().st_size for file in tmp_path.iterdir())
        assert web.sent == size
        np.testing.assert_equal(dict(read_weights(url)), source)
        assert web.sent == 2 * size


def test_a_refusal_is_neither_absence_nor_damage_and_shows_no_secret(web, tmp_path):
    save_weights({"w": np.ones(2)}, tmp_path / "w.safetensors")

    with pytest.raises(PermissionError, match="answers 403") as raised:
        read_weights(f"{web.url}/w.safetensors?secret")
    assert "secret" not in str(raised.value)


def test_a_runs_folder_on_the_web_has_its_steps(web, tmp_path):
    manager = CheckpointManager(
        root := {"w": np.ones(2)}, tmp_path, monitor="m", mode="min"
    )
    for root["w"][:] in (1, 2):
        manager.save(int(root["w"][0]), {"m": root["w"][0]})

    assert [read_weights(web.url, step=step)["w"][0] for step in (None, "best")] == [
        2,
        1,
    ]


@needs_posix
def test_a_step_that_another_host_has_deleted_is_passed_over(tmp_path, monkeypatch):
    def preadv(descriptor, buffers, offset):
        if saves and len(buffers[0]) > 1 << 16:
            trainer.save(saves.pop())
        if not os.fstat(descriptor).st_nlink:
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(descriptor, buffers, offset)

    trainer, real, saves = (
        CheckpointManager({"w": np.ones(1 << 16)}, tmp_path, keep=1),
        os.preadv,
        [2],
    )
    trainer.save(1)
    monkeypatch.setattr(os, "preadv", preadv)

    assert CheckpointManager({"w": np.zeros(1 << 16)}, tmp_path).restore() == 2


@needs_posix
def test_no_call_moves_more_bytes_than_macos_takes(tmp_path, monkeypatch):
    def limited(call, size):
        return lambda *given: call(*given) if size(given[1]) <= 1000 else 1 / 0

    monkeypatch.setattr(disk, "MOST_BYTES", 1000)
    monkeypatch.setattr(os, "write", limited(os.write, len))
    monkeypatch.setattr(
        os, "preadv", limited(os.preadv, lambda some: sum(map(len, some)))
    )
    source = {"w": np.arange(999.0)}

    for name in ("w", "w.safetensors"):
        np.testing.assert_equal(
            dict(read_weights(save_weights(source, tmp_path / name))), source
        )


def test_what_macos_leaves_in_a_copy_is_no_checkpoint(tmp_path):
    save_weights({"w": np.ones(2)}, tmp_path / "w")
    for file in list(tmp_path.iterdir()):
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\x16\7")

    assert list(read_weights(tmp_path)) == ["w"]


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EMFILE, errno.ENOENT])
def test_a_lack_of_room_is_neither_damage_nor_absence(number, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(number, "No usable temporary directory")

    with zipfile.ZipFile(tmp_path / "m.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.weights.h5", b"never read")
    in_memory = f"memory://{tmp_path.name}/m.safetensors"
    fsspec.filesystem("memory").pipe(
        in_memory, safetensors.numpy.save({"w": np.ones(2)})
    )
    for name in ("TemporaryFile", "TemporaryDirectory"):
        monkeypatch.setattr(tempfile, name, refuse)

    for path in (tmp_path / "m.keras", in_memory):
        with pytest.raises(OSError, match="Set TMPDIR") as raised:
            read_weights(path)
        assert not isinstance(raised.value, FileNotFoundError | CorruptCheckpointError)


@pytest.fixture
def bucket(tmp_path):
    return type(fsspec.filesystem("memory")), f"memory://{tmp_path.name}"


def test_a_commit_that_is_repeated_after_another_leaves_a_whole_version(
    bucket, monkeypatch
):
    def pipe_file(self, path, content, **options):
        real(self, path, content, **options)
        if path.endswith(".index") and others:
            save_weights(others.pop(), f"{folder}/w")  # The answer is lost meanwhile.
            real(self, path, content, **options)

    (kind, folder), others = bucket, [{"w": np.full(2, 3.0)}]
    real = kind.pipe_file
    monkeypatch.setattr(kind, "pipe_file", pipe_file)

    assert (
        read_weights(save_weights({"w": np.full(2, 2.0)}, f"{folder}/w"))["w"][0] == 2
    )
    assert not others


@pytest.mark.parametrize(
    "is_possible", [True, False], ids=["as on Azure", "as in a zonal bucket"]
)
def test_a_step_is_deleted_only_once_its_copy_is_whole(
    is_possible, bucket, monkeypatch
):
    def cp_file(self, source, target):
        if not is_possible:
            raise NotImplementedError
        self.pipe_file(target, b"")
        threading.Timer(0.05, real, [self, source, target]).start()

    kind, folder = bucket
    manager, real = CheckpointManager({"w": np.ones(2)}, folder), kind.cp_file
    for step in (1, 2):
        manager.save(step)
    monkeypatch.setattr(kind, "cp_file", cp_file)
    manager.rewind(1)

    assert read_weights(f"{folder}/set-aside/2")["w"].all()


@pytest.mark.parametrize("name", ["w", "w.safetensors"])
def test_a_zonal_bucket_takes_new_names_only(name, bucket, monkeypatch):
    monkeypatch.setattr(remote, "_is_zonal", lambda place: True)
    path = save_weights({"w": np.ones(2)}, f"{bucket[1]}/{name}")

    with pytest.raises(ArgumentError, match="zonal"):
        save_weights({"w": np.zeros(2)}, path)
    assert read_weights(path)["w"].all()
