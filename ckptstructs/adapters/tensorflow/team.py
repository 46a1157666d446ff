"""The workers of a `tf.distribute` strategy, and their coordination service."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from ckptstructs.adapters.keras.variables import storage
from ckptstructs.distributed.teams import Team


def current() -> Team | None:
    own = context.context_safe()
    return _of(own) if own and own.coordination_service else None


@functools.lru_cache(maxsize=1)
def _of(own: Any) -> Team | None:
    server = own._collective_ops_server_def
    jobs = {job.name: job.tasks for job in server.cluster.job} if server else {}
    tasks = [
        (name, n) for name in ("chief", "worker") for n in sorted(jobs.get(name, ()))
    ]
    if len(tasks) < 2 or (server.job_name, server.task_index) not in tasks:
        return None
    return Team(
        _KeyValueStore(own),
        tasks.index((server.job_name, server.task_index)),
        len(tasks),
    )


def is_under_strategy(shared: Iterable[Any]) -> bool:
    owners = (getattr(storage(v), "_distribute_strategy", None) for v in shared)
    strategy = next(filter(None, owners), tf.distribute.get_strategy())
    return bool(strategy.extended._in_multi_worker_mode())


class _KeyValueStore:
    def __init__(self, own: Any) -> None:
        self.put, self.delete = own.set_config_key_value, own.delete_config_key_value
        self._get = own.get_config_key_value

    def get(self, key: str, seconds: float) -> str | None:
        try:
            return str(self._get(key, int(seconds * 1000)))
        except tf.errors.DeadlineExceededError:
            return None

    def claim(self, key: str, text: str) -> str:
        with contextlib.suppress(tf.errors.AlreadyExistsError):
            self.put(key, text)
        return str(self._get(key, 60_000))
