"""Shares out work on tensors: in batches that bound memory, and among threads."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from ckptstructs import interrupts

_Item = TypeVar("_Item")

BATCH_BYTES = 128 << 20
# Below this, a thread costs more than it saves.
_BYTES_PER_THREAD = 8 << 20
_MOST_THREADS = min(os.cpu_count() or 1, 8)


def batches(sizes: Sequence[int], limit: int = 0) -> Iterator[slice]:
    """Cuts a list of tensors into runs that may be held in memory at once.

    By default there is room for two of the largest, which keep two threads busy. A
    tensor that is over the `limit` is a run of its own.
    """
    limit = limit or max(BATCH_BYTES, 2 * max(sizes, default=0))
    start = total = 0
    for index, size in enumerate(sizes):
        if total + size > limit and index > start:
            yield slice(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))


def worth_starting(sizes: Sequence[int]) -> int:
    """How many threads, this one included, should work on tensors of these sizes."""
    most = min(_MOST_THREADS, len(sizes))
    return max(1, min(most, sum(sizes) // _BYTES_PER_THREAD))


def share_out(
    items: Sequence[_Item], sizes: Sequence[int], count: int
) -> list[list[_Item]]:
    """Splits `items` into `count` groups of about the same size, each in order."""
    if count == 1:
        return [list(items)]
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        lightest = loads.index(min(loads))
        groups[lightest].append(index)
        loads[lightest] += sizes[index]
    return [[items[index] for index in sorted(group)] for group in groups]


def run_in_shares(
    work: Callable[[Sequence[_Item]], object],
    items: Sequence[_Item],
    sizes: Sequence[int],
) -> None:
    """Calls `work` with runs of `items`, on as many threads as are worth starting.

    The runs are short, so that no thread idles and an interrupt has little to wait for.
    """
    parts = list(batches(sizes, _BYTES_PER_THREAD))
    parts.sort(key=lambda part: -sum(sizes[part]))
    run_queued([partial(work, items[part]) for part in parts], worth_starting(sizes))


def run(jobs: Iterable[Callable[[], object]]) -> None:
    """Runs the jobs at once. None is still running when this returns or raises."""
    tasks = [_Task(job) for job in jobs]
    try:
        for task in tasks[1:]:
            # No thread can start once Python is exiting, and a save must still finish.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=task.run_once, name="ckptstructs").start()
        for task in tasks:
            task.run_once()
            if task.error is not None:
                raise task.error
    except BaseException:
        with interrupts.deferred():
            for task in tasks:
                task.cancel()
        raise


def run_queued(jobs: Sequence[Callable[[], object]], count: int) -> None:
    """Runs `count` of the jobs at a time. After a failure, no further one starts."""
    pending, failures = iter(jobs), list[BaseException]()

    def work() -> None:
        try:
            while not failures and (job := next(pending, None)):
                job()
        except BaseException as error:
            failures.append(error)
            raise

    run([work] * min(count, len(jobs)))


class _Task:
    """A job that the first thread to reach it runs, while any other waits."""

    def __init__(self, job: Callable[[], object]) -> None:
        self._job: Callable[[], object] | None = job
        self._lock = threading.RLock()
        self.error: BaseException | None = None

    def run_once(self) -> None:
        with self._lock:
            job, self._job = self._job, None
            try:
                if job:
                    job()
            except BaseException as error:
                self.error = error

    def cancel(self) -> None:
        with self._lock:
            self._job = None
