"""Writes a checkpoint on another thread, from a copy that training cannot touch."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ckptstructs import threads
from ckptstructs.formats.bundle.writer import Tensor
from ckptstructs.graph.dtypes import Array


class Buffers:
    """Memory that is reused from save to save, since fresh pages cost more than a copy.

    Keeping the variables' own tensors would look free, but the next training step would
    have to copy each of them before it could update it.
    """

    def __init__(self) -> None:
        self._arrays: dict[str, Array] = {}

    def copy(self, batches: Iterable[Sequence[Tensor]]) -> list[Tensor]:
        earlier, self._arrays, copies = self._arrays, {}, []
        for batch in batches:
            for key, dtype, array in batch:
                buffer = earlier.pop(key, None)
                if buffer is None or (buffer.shape, buffer.dtype) != (
                    array.shape,
                    array.dtype,
                ):
                    buffer = np.empty(array.shape, array.dtype)
                self._arrays[key] = buffer
                copies.append(Tensor(key, dtype, buffer))
            threads.run_in_shares(self._fill, batch, [t.array.nbytes for t in batch])
        return copies

    def _fill(self, tensors: list[Tensor]) -> None:
        for key, _, array in tensors:
            np.copyto(self._arrays[key], array)


class Job:
    """Work in flight. Python waits for it before it exits."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=self._run, args=(work,), name="ckptstructs save", daemon=False
        )
        self._thread.start()
        atexit.register(self.finish)  # So that a failure is not lost at exit.

    def _run(self, work: Callable[[], object]) -> None:
        if sys.platform == "linux":
            # Gives way to training. Elsewhere, this would slow the whole process.
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 10)
        try:
            work()
        except BaseException as error:
            self._error = error

    def finish(self) -> None:
        """Waits, and raises the work's error, once."""
        self._thread.join()
        atexit.unregister(self.finish)
        error, self._error = self._error, None
        if error is not None:
            raise error
