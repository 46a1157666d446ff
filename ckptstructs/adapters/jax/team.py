"""The processes of `jax.distributed`, and its coordination service."""

import contextlib
import functools
from typing import Any

import jax
from jax._src import distributed

from ckptstructs.distributed.teams import Team


def current() -> Team | None:
    state = distributed.global_state
    return _of(state.client) if state.client and state.num_processes > 1 else None


@functools.lru_cache(maxsize=1)
def _of(client: Any) -> Team:
    return Team(_KeyValueStore(client), jax.process_index(), jax.process_count())


class _KeyValueStore:
    def __init__(self, client: Any) -> None:
        self.put, self.delete = client.key_value_set, client.key_value_delete
        self._get = client.blocking_key_value_get

    def get(self, key: str, seconds: float) -> str | None:
        try:
            return str(self._get(key, int(seconds * 1000)))
        except RuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
            return None

    def claim(self, key: str, text: str) -> str:
        with contextlib.suppress(RuntimeError):  # Another was first.
            self.put(key, text)
        return str(self._get(key, 60_000))
