"""Holds SIGTERM and Ctrl-C back until `fit` reaches a point where it can save."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType


class HeldSignals:
    """Only the main thread can handle signals. On another, this does nothing.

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
