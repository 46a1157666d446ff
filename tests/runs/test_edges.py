"""Background saves at a program's exit and across a fork, and errors that tell the truth."""

import errno
import os
import subprocess

import numpy as np
import pytest

from ckptstructs import CheckpointManager, CheckpointWarning
from ckptstructs.storage import local
from tests.support import python, run_python

START = """
import atexit, multiprocessing, os, sys, threading, time
import numpy as np, ckptstructs
from ckptstructs.storage import local
folder = sys.argv[1]
"""
FAILING = """
def train(is_asked=False):
    os.makedirs(folder, exist_ok=True)
    open(folder + "/.ckptstructs-1.ckptstructs-staging", "w").close()
    manager = ckptstructs.CheckpointManager({"w": np.ones(2)}, folder)
    manager.save(1, wait=False)
    try:
        is_asked and manager.wait()
    except OSError:
        pass

if __name__ == "__main__" and sys.argv[2] in ("script", "asked"):
    log = open(folder + ".log", "w")
    atexit.register(log.write, "all is flushed")
    train(sys.argv[2] == "asked")
elif __name__ == "__main__":
    child = multiprocessing.get_context(sys.argv[2]).Process(target=train)
    child.start(), child.join(), sys.exit(child.exitcode)
"""


@pytest.mark.stack
@pytest.mark.parametrize("how", ["script", "asked", "fork", "spawn"])
def test_a_program_whose_last_background_save_fails_fails(how, tmp_path):
    (script := tmp_path / "script.py").write_text(START + FAILING)
    process = python(script, tmp_path / "run", how, stderr=subprocess.PIPE)
    _, told = process.communicate(timeout=100)

    assert bool(process.returncode) == (how != "asked")
    assert told.count("FileExistsError") == (how != "asked")
    if how == "script":
        assert (tmp_path / "run.log").read_text() == "all is flushed"


def test_a_slow_save_ends_before_the_thread_pools_do(tmp_path):
    program = """
import concurrent.futures
pool, publish = concurrent.futures.ThreadPoolExecutor(), local._Draft.publish
def slowly(*given):
    time.sleep(0.3)
    pool.submit(publish, *given).result()  # As an upload looks up its host.
local._Draft.publish = slowly
manager = ckptstructs.CheckpointManager({"w": np.ones(2)}, folder)
manager.save(1, wait=False)
atexit.register(ckptstructs.CheckpointManager({"w": np.ones(2)}, folder + "2").save, 2, wait=False)
atexit.register(setattr, local._Draft, "publish", publish)
"""
    run_python("-c", START + program, tmp_path / "run")

    assert [CheckpointManager({}, tmp_path / n).steps for n in ("run", "run2")] == [
        [1],
        [2],
    ]


def test_a_child_that_is_forked_during_a_save_has_no_part_in_it(tmp_path):
    program = """
manager = ckptstructs.CheckpointManager({"w": np.ones(2)}, folder)
manager.save(1)
is_inside, may_end, publish = threading.Event(), threading.Event(), local._Draft.publish
def held_up(*given):
    is_inside.set(), may_end.wait(), publish(*given)
local._Draft.publish = held_up
manager.save(2, wait=False)
is_inside.wait()
reader, writer = os.pipe()
if not (child := os.fork()):
    print(manager.restore(), flush=True)
    os.write(writer, b".")
    local._Draft.publish = publish
    manager.save(3)  # It waits for the lock, which it would itself hold for good.
    sys.exit(0)
os.read(reader, 1)
may_end.set(), manager.wait()
print(os.waitpid(child, 0)[1], manager.steps)
"""

    assert (
        run_python("-W", "ignore", "-c", START + program, tmp_path)
        == "1\n0 [1, 2, 3]\n"
    )


CALLS = {
    "save": lambda manager: manager.save(4),
    "save past a damaged step": lambda manager: manager.save(3),
    "rewind": lambda manager: manager.rewind(1),
    "afresh": lambda manager: manager.save(1),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_error_that_says_that_nothing_changed_is_true(
    name, tmp_path, monkeypatch, recwarn
):
    def contents():
        return {f.name: f.read_bytes() for f in folder.glob("ckptstructs-*")}

    def failing(descriptor, data):
        writes.append(data)
        if len(writes) > count:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data)

    root, write, outcomes = {"w": np.ones(2)}, os.write, []
    for count in range(99):
        manager, writes = CheckpointManager(root, folder := tmp_path / str(count)), []
        for step in (1, 2, 3):
            manager.save(step)
        if "damaged" in name:
            (folder / "ckptstructs-3.index").write_bytes(b"")
        before = contents()
        manager = CheckpointManager(
            root, folder, resume="never" if name == "afresh" else "same"
        )
        with monkeypatch.context() as patch:
            patch.setattr(local.os, "write", failing)
            try:
                CALLS[name](manager)
            except OSError as error:
                outcomes.append(("unchanged" in str(error)) == (contents() == before))
        if len(writes) <= count:
            break

    assert len(outcomes) >= 2
    assert all(outcomes)
    told = [str(w.message) for w in recwarn if w.category is CheckpointWarning]
    assert any("is saved, but" in message for message in told) == (name != "rewind")
    assert not any("unchanged" in message for message in told)
