"""Holds SIGTERM back until `fit` reaches a point where it can save."""

import inspect
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


class HeldSigterm:
    """Must be made inside `fit`. Only the main thread can handle signals."""

    def __init__(self) -> None:
        self.received = False
        frames = _stack(inspect.currentframe())
        self._fit = next((f for f in frames if f.f_code.co_name == "fit"), None)
        self._previous = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        is_main = threading.current_thread() is threading.main_thread()
        self._is_held = is_main and self._previous != signal.SIG_IGN
        if self._is_held:
            signal.signal(signal.SIGTERM, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Keras tells no callback when `fit` raises, so this handler can outlive it.
        if self._fit is None or self._fit in _stack(frame):
            self.received = True
        else:
            self._is_held = True
            self.release()
            signal.raise_signal(number)

    def release(self) -> None:
        if self._is_held and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._previous)
        self._is_held = False

    def deliver(self) -> NoReturn:
        self.release()
        signal.raise_signal(signal.SIGTERM)
        # Still here: the user's own handler returned, or this is a container's process 1.
        raise SystemExit(128 + signal.SIGTERM)
