"""A signal, or the clock, calls for a save. In a team, all must hear that at one step."""

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from ckptstructs.distributed.teams import Team


class DeferredSignals:
    """Holds signals back. On any thread but the main one, it does nothing.

    Attributes:
        received: The signal that is waiting, if any.
    """

    def __init__(self, is_in_fit: Callable[[FrameType | None], bool]) -> None:
        self.received: int | None = None
        self._is_in_fit, self._process = is_in_fit, os.getpid()
        is_main = threading.current_thread() is threading.main_thread()
        self._previous = {
            number: handler
            for number in ((signal.SIGTERM, signal.SIGINT) if is_main else ())
            if (handler := signal.getsignal(number) or signal.SIG_DFL) != signal.SIG_IGN
        }
        self._hold()

    def _hold(self) -> None:
        for number in self._previous:
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Keras tells no callback when `fit` raises, so this handler can outlive it.
        is_ours = os.getpid() == self._process and self._is_in_fit(frame)
        if is_ours and not (number == signal.SIGINT and self.received):
            self.received = number
            return
        # A later handler may have put this one back, or may be calling it.
        signal.signal(number, self._previous[signal.Signals(number)])
        self.release()
        signal.raise_signal(number)

    def release(self) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, handler)

    def deliver(self) -> None:
        """Passes on the signal that is waiting, if any. That usually ends `fit`."""
        if not (number := self.received):
            return
        self.received = None
        self.release()
        signal.raise_signal(number)
        # Still here: the user's own handler returned, or this is a container's process 1.
        if number == signal.SIGTERM:
            raise SystemExit(128 + number)
        self._hold()


# A vote after every batch would slow a large job down.
_SECONDS_BETWEEN_VOTES = 0.5


class Triggers:
    def __init__(
        self, signals: DeferredSignals, team: Team | None, seconds: float | None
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
        """Whether a signal or the clock calls for a save. All processes ask at the same points."""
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
