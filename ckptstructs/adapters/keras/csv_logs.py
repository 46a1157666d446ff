"""Keeps the file of a `CSVLogger` in step with a run that is resumed."""

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

from ckptstructs.adapters.keras import active
from ckptstructs.adapters.keras.layers import keras_classes


class CsvLog:
    """One logger's file.

    Attributes:
        lines: How many it has, with its header.
    """

    def __init__(self, logger: Any) -> None:
        self._logger, self.lines = logger, 0
        self._append, self._append_header = logger.append, logger.append_header

    def start(self, lines: int | None, epoch: int) -> None:
        """Opens it as the logger would have. A `fit` before this one had it at `lines`."""
        self._open(append=self._append, lines=lines, epoch=epoch)

    def resume(self, state: dict[str, Any], epoch: int | None) -> None:
        """Opens it to go on from `epoch`, or with None to leave it as it is."""
        self._open(append=True, lines=state.get("lines"), epoch=epoch, may_guess=True)
        self._logger.keys = state.get("keys") if self.lines else None

    def close(self) -> None:
        self._logger.csv_file.close()

    def note_epoch(self) -> None:
        self.lines = max(self.lines, 1) + 1

    def state(self) -> dict[str, Any]:
        return {"lines": self.lines, "keys": self._logger.keys}

    def _open(
        self,
        *,
        append: bool,
        lines: int | None,
        epoch: int | None,
        may_guess: bool = False,
    ) -> None:
        logger = self._logger
        self.close()
        rows = self._read() if append else []
        if lines is None and may_guess and epoch:  # Before version 3 it was not saved.
            lines = next(
                (n for n in range(len(rows))[::-1] if self._is_of(rows[n], epoch)), None
            )
        if lines is not None and epoch is not None:
            rows = self._without_repeats(rows, lines, epoch)
        self.lines = len(rows)
        logger.append, logger.append_header = append, self._append_header
        try:
            active.module().callbacks.CSVLogger.on_train_begin(logger)
        finally:
            logger.append = self._append

    def _without_repeats(
        self, rows: list[bytes], lines: int, epoch: int
    ) -> list[bytes]:
        """Drops the rows after `lines` whose epochs will be trained again, and no others."""
        start = end = max(lines, 1)
        while end < len(rows) and self._is_of(rows[end], epoch + end - start):
            end += 1
        if end == start:
            return rows
        rows = rows[:start] + rows[end:]
        with _file(self._logger.filename, "wb") as file:
            file.write(b"".join(rows))
        return rows

    def _is_of(self, row: bytes, epoch: int) -> bool:
        return row.partition(self._logger.sep.encode())[0].strip() == b"%d" % epoch

    def _read(self) -> list[bytes]:
        if not _files().exists(self._logger.filename):
            return []
        with _file(self._logger.filename, "rb") as file:
            return list(file.read().splitlines(keepends=True))


def _files() -> Any:
    """What Keras opens files with, which may be in a bucket."""
    if active.generation() == 3:
        return importlib.import_module("keras.src.utils.file_utils")
    return importlib.import_module("tensorflow").io.gfile


def _file(name: str, mode: str) -> Any:
    return (_files().File if active.generation() == 3 else _files().GFile)(name, mode)


@contextlib.contextmanager
def spared(callbacks: Sequence[Any]) -> Iterator[list[CsvLog]]:
    """While the callbacks begin, no logger empties its file. Start or resume each after it."""
    loggers = [c for c in callbacks if "CSVLogger" in keras_classes(type(c))]
    logs = list(map(CsvLog, loggers))
    with contextlib.ExitStack() as undo:
        for logger in loggers:
            undo.callback(setattr, logger, "append", logger.append)
            undo.callback(setattr, logger, "append_header", logger.append_header)
            logger.append = True
        yield logs
