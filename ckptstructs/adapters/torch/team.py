"""The processes of `torch.distributed`, and the store that they met at."""

import functools
import os
import time
from typing import Any

from torch import distributed

from ckptstructs.distributed.teams import Team

_LONGEST_PAUSE = 0.02


def current() -> Team | None:
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    return _of(distributed.group.WORLD) if distributed.get_world_size() > 1 else None


@functools.lru_cache(maxsize=1)
def _of(group: Any) -> Team:
    kv_store = _KeyValueStore(distributed.distributed_c10d._get_default_store())
    # The store of `torchrun` outlives the processes that it restarts.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return Team(kv_store, group.rank(), group.size(), attempt)


class _KeyValueStore:
    def __init__(self, store: Any) -> None:
        self._store, self.put, self.delete = store, store.set, store.delete_key

    def get(self, key: str, seconds: float) -> str | None:
        """Waits for a key's value.

        It polls, since a call that waits would keep other threads from the store.
        """
        start = time.monotonic()
        while not self._store.check([key]):
            if (waited := time.monotonic() - start) > seconds:
                return None
            time.sleep(min(waited / 4, _LONGEST_PAUSE))
        # `get` would wait if the key had just been deleted.
        return (
            self._store.compare_set(key, _ABSENT, _ABSENT).decode().strip(_ABSENT)
            or None
        )

    def claim(self, key: str, text: str) -> str:
        return str(self._store.compare_set(key, "", text).decode())


_ABSENT = "?"
