"""The workers of a `tf.distribute` strategy, and how they agree on a number."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from ckptstructs.frameworks import variables


class Workers:
    """The processes that share some variables. Usually there is just this one."""

    def __init__(self, shared: Iterable[Any]) -> None:
        owners = (
            getattr(variables.storage(v), "_distribute_strategy", None) for v in shared
        )
        self._strategy = next(filter(None, owners), tf.distribute.get_strategy())
        extended = self._strategy.extended
        self.are_several = bool(
            extended._in_multi_worker_mode()
            and getattr(extended, "_num_workers", 1) > 1
        )
        self.is_chief = not self.are_several or bool(extended.should_checkpoint)

    def agree(self, number: int, *, failed: bool) -> tuple[int, bool]:
        """Waits for every worker. Returns the chief's number, and whether any failed."""
        if not self.are_several:
            return number, failed
        own = [number * self.is_chief, int(self.is_chief), int(failed)]
        votes = self._strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant(own, tf.int64)
        )
        total, voters, failures = self._strategy.reduce("SUM", votes, axis=None).numpy()
        return int(total // voters), bool(failures)
