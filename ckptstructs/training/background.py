"""Writes a checkpoint on another thread, from a copy that training cannot touch."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ckptstructs.formats.bundle import threads
from ckptstructs.frameworks import variables


class Buffers:
    """Memory that is reused from save to save, since fresh pages cost more than a copy.

    Keeping the variables' own tensors would look free, but the next training step would
    have to copy each of them before it could update it.
    """

    def __init__(self) -> None:
        self._tensors: dict[str, Any] = {}

    def copy(self, tensors: dict[str, Any]) -> dict[str, Any]:
        keys, earlier = list(tensors), self._tensors

        def copy_some(indices: list[int]) -> dict[str, Any]:
            return {
                keys[i]: _copy(tensors[keys[i]], earlier.get(keys[i])) for i in indices
            }

        sizes = [variables.rough_size(tensor) for tensor in tensors.values()]
        parts = threads.run(copy_some, threads.balanced(sizes))
        self._tensors = {key: tensor for part in parts for key, tensor in part.items()}
        return dict(self._tensors)


def _copy(tensor: Any, buffer: Any) -> Any:
    array = variables.as_array(tensor)
    if array.dtype == object or not array.ndim:
        return array.copy()
    if not tf.is_tensor(buffer) or (buffer.shape, buffer.dtype) != (
        array.shape,
        array.dtype,
    ):
        return tf.raw_ops.DeepCopy(x=tensor)
    np.copyto(variables.as_array(buffer), array)
    return buffer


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
