"""Writes a checkpoint on another thread, from a copy that training cannot touch."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np

from ckptstructs import interrupts, threads
from ckptstructs.checkpoint.save import Capture
from ckptstructs.formats.bundle.writer import Tensor
from ckptstructs.graph.dtypes import Array
from ckptstructs.runs import exiting
from ckptstructs.storage import locks

# About a tenth of a core that something else wants, so a write is slowed but not starved.
_NICENESS = 10


class Buffers:
    """Memory that is reused from save to save, since fresh pages cost more than a copy.

    Keeping the variables' own tensors would look free, but the next training step would
    have to copy each of them before it could update it.
    """

    def __init__(self) -> None:
        self._arrays: dict[Hashable, Array] = {}

    def copy(self, batches: Iterable[Sequence[Tensor]]) -> list[Tensor]:
        earlier, self._arrays, copies = self._arrays, {}, []
        for batch in batches:
            for key, dtype, array, part in batch:
                buffer = earlier.pop((key, part), None)
                if buffer is None or (buffer.shape, buffer.dtype) != (
                    array.shape,
                    array.dtype,
                ):
                    buffer = np.empty(array.shape, array.dtype)
                self._arrays[key, part] = buffer
                copies.append(Tensor(key, dtype, buffer, part))
            threads.run_in_shares(self._fill, batch, [t.array.nbytes for t in batch])
        return copies

    def _fill(self, tensors: Sequence[Tensor]) -> None:
        for key, _, array, part in tensors:
            np.copyto(self._arrays[key, part], array)


class Writer:
    """Has one save in flight at a time, and never refills its buffers under that."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._buffers = folder, Buffers()
        self._job: _Job | None = None

    def copy(self, captured: Capture) -> None:
        self.wait()
        captured.batches = [self._buffers.copy(captured.batches)]

    def start(self, write: Callable[[], object]) -> None:
        if exiting.has_begun():  # Nothing would wait for another thread.
            write()
            return
        locks.drop_abandoned()  # The other thread would wait for them.
        self._job = _IN_FLIGHT[self._folder] = _Job(write)
        self._job.start()

    def wait(self) -> None:
        """Raises the save's failure, once. After an interrupt, it can be called again."""
        if self._job:
            self._job.finish()

    def wait_for_others(self) -> None:
        """Waits for other writers of this folder in this process.

        Such as the writer of a `fit` that has raised. A failure stays that one's.
        """
        if job := _IN_FLIGHT.get(self._folder):
            job.wait()


class _Job:
    """Work in flight. Python waits for it before it exits. A forked child has no part in it.

    Nothing here joins the thread: after an interrupted `join`, Python takes it for ended.
    """

    def __init__(self, work: Callable[[], object]) -> None:
        self._work = [work]
        self._error: BaseException | None = None
        self._is_started = self._is_done = False
        self._outcome: dict[str, str] = {}  # `setdefault` lets just one thread decide.
        self._running = threading.Lock()
        self._running.acquire()
        self._process = os.getpid()

    def start(self) -> None:
        exiting.UNFINISHED.add(self)
        exiting.watch()
        with interrupts.deferred():
            threading.Thread(
                target=self._run, name="ckptstructs save", daemon=False
            ).start()
            self._is_started = True

    def _run(self) -> None:
        if sys.platform == "linux":
            # Gives way to training. Elsewhere, this would slow the whole process.
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)
        try:
            if self._outcome.setdefault("is", "run") == "run":
                self._work.pop()()
        except BaseException as error:
            self._error = error
        else:
            exiting.UNFINISHED.discard(self)
        self._is_done = True
        self._running.release()

    @property
    def failure(self) -> BaseException | None:
        """Until `finish` has raised it."""
        return self._error if self._process == os.getpid() else None

    def wait(self) -> None:
        if self._process != os.getpid():
            return
        if not self._is_started and self._outcome.setdefault("is", "dropped") != "run":
            return  # `start` has raised.
        while not self._is_done:
            self._running.acquire(timeout=_SECONDS_BETWEEN_LOOKS)

    def finish(self) -> None:
        self.wait()
        try:
            if self.failure is not None:
                raise self.failure
        except BaseException as raised:
            if raised is self._error:
                self._error = None
            raise
        finally:
            if self._error is None:
                exiting.UNFINISHED.discard(self)


# Only a second thread that waits at once needs more than one look.
_SECONDS_BETWEEN_LOOKS = 0.5
_IN_FLIGHT: weakref.WeakValueDictionary[Path, _Job] = weakref.WeakValueDictionary()
