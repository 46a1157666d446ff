"""Splits tensors among threads. TensorFlow's I/O ops each work on one core."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import tensorflow as tf

from ckptstructs.frameworks import variables

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Below this, a thread costs more than it saves.
_BYTES_PER_THREAD = 8 << 20
_MOST_THREADS = 8


def balanced(sizes: Sequence[int]) -> list[list[int]]:
    """Groups the indices of `sizes`, one group per thread that is worth starting."""
    count = min(
        sum(sizes) // _BYTES_PER_THREAD, os.cpu_count() or 1, _MOST_THREADS, len(sizes)
    )
    if count < 2:
        return [list(range(len(sizes)))]
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        lightest = loads.index(min(loads))
        groups[lightest].append(index)
        loads[lightest] += sizes[index] + 1
    return [sorted(group) for group in groups]


def run(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Calls `work` on every item at once, eagerly and on the CPU."""
    first, *others = items
    if not others:
        return [_on_cpu(work, first)]
    with ThreadPoolExecutor(len(others)) as pool:
        results = [start(pool, work, item) for item in others]
        return [_on_cpu(work, first), *(result() for result in results)]


def _on_cpu(work: Callable[[_Item], _Result], item: _Item) -> _Result:
    with variables.eagerly(), tf.device("CPU:0"):
        return work(item)


def start(
    pool: ThreadPoolExecutor, work: Callable[[_Item], _Result], item: _Item
) -> Callable[[], _Result]:
    """Starts `work` on another thread. Call the result to wait for what it gives."""
    try:
        return pool.submit(_on_cpu, work, item).result
    except RuntimeError:
        # No thread can start once Python is exiting, and a save must still finish.
        return lambda: _on_cpu(work, item)
