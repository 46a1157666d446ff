"""A signal, or the clock, calls for a save. In a team, all must hear that at one step."""

import time
from typing import Any

from ckptstructs.distributed.teams import Team
from ckptstructs.training.signals import HeldSignals

# A vote after every batch would slow a large job down.
_SECONDS_BETWEEN_VOTES = 0.5


class Triggers:
    def __init__(
        self, signals: HeldSignals, team: Team | None, seconds: float | None
    ) -> None:
        self._signals, self._team, self._seconds = signals, team, seconds
        self._agreed: int | None = None
        self._saved_at = self._voted_at = time.monotonic()
        self._batches, self._between_votes = 0, 1

    @property
    def signal(self) -> int | None:
        """The one that is to be passed on after a save, if any."""
        return self._agreed if self._team else self._signals.received

    def must_save(self, *, after_batch: bool = False) -> bool:
        """All processes call this at the same points."""
        if not self._team:
            return bool(self.signal) or self._is_time()
        self._batches += after_batch
        if after_batch and self._batches < self._between_votes:
            return False
        self._agreed, is_time, self._between_votes = self._team.vote(
            self._signals.received, self._decide
        )
        self._batches, self._voted_at = 0, time.monotonic()
        return bool(self._agreed or is_time)

    def _decide(self, received: list[Any]) -> tuple[int | None, bool, int]:
        pace = self._batches / max(time.monotonic() - self._voted_at, 1e-6)
        batches = min(2 * self._batches, int(pace * _SECONDS_BETWEEN_VOTES))
        return next(filter(None, received), None), self._is_time(), max(batches, 1)

    def _is_time(self) -> bool:
        return bool(
            self._seconds and time.monotonic() - self._saved_at >= self._seconds
        )

    def note_save(self) -> None:
        self._saved_at = time.monotonic()

    def deliver(self) -> None:
        """Passes the signal on, also in a process that another told of it."""
        self._signals.received = self._signals.received or self._agreed
        self._agreed = None
        self._signals.deliver()

    def release(self) -> None:
        self._signals.release()
