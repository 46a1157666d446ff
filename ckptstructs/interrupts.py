"""Holds signals back during work that must not be left half done."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Delays each signal that has a Python handler, Ctrl-C included, until the end.

    Any handler could raise, or look at a model that is half loaded.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # Handlers run on the main thread alone.
        return
    received: dict[int, None] = {}
    with contextlib.ExitStack() as at_the_end:
        at_the_end.callback(_deliver, received)
        for number in signal.valid_signals():
            if callable(handler := signal.getsignal(number)):
                at_the_end.callback(signal.signal, number, handler)
                signal.signal(number, lambda held, _: received.setdefault(held))
        yield


def _deliver(received: dict[int, None]) -> None:
    # Each gets its turn, even if the handler of an earlier one raises.
    with contextlib.ExitStack() as turns:
        for number in reversed(received):
            turns.callback(signal.raise_signal, number)
