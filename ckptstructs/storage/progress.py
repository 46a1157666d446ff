"""Shows a long transfer on a terminal."""

import sys
import threading
import time
from typing import Any

SECONDS_UNSEEN = 2.0


class Meter:
    """A context manager that any thread may advance."""

    def __init__(self, verb: str, total: int) -> None:
        self._verb, self._total, self._done = verb, total, 0
        self._start, self._lock = time.monotonic(), threading.Lock()
        self._bar: Any = None
        # A save in the background would write across the training's own bar.
        self._may_show = (
            threading.current_thread() is threading.main_thread()
            and bool(sys.stderr)
            and sys.stderr.isatty()
        )

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, size: int) -> None:
        with self._lock:
            self._done += size
            if self._may_show and time.monotonic() - self._start >= SECONDS_UNSEEN:
                self._bar = self._bar or self._started()
                self._bar.update(self._bar.task_ids[0], completed=self._done)

    def _started(self) -> Any:
        from rich import console, progress  # Here, since it is slow to import.

        bar = progress.Progress(
            *progress.Progress.get_default_columns(),
            progress.DownloadColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        bar.add_task(self._verb, total=self._total)
        bar.start()
        return bar
