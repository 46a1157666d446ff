"""The workers of a `tf.distribute` strategy, and how they agree on a number."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from ckptstructs.frameworks.variables import storage
from ckptstructs.frameworks.workers import Workers


def of_strategy(shared: Iterable[Any]) -> Workers:
    owners = (getattr(storage(v), "_distribute_strategy", None) for v in shared)
    strategy = next(filter(None, owners), tf.distribute.get_strategy())
    extended = strategy.extended
    if extended._in_multi_worker_mode() and getattr(extended, "_num_workers", 1) > 1:
        return _OfStrategy(strategy)
    return Workers()


class _OfStrategy(Workers):
    are_several = True

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self.is_chief = bool(strategy.extended.should_checkpoint)

    def agree(self, number: int, *, failed: bool) -> tuple[int, bool]:
        own = [number * self.is_chief, int(self.is_chief), int(failed)]
        votes = self._strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant(own, tf.int64)
        )
        total, voters, failures = self._strategy.reduce("SUM", votes, axis=None).numpy()
        return int(total // voters), bool(failures)
