"""From a path as people give it to an open file."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from ckptstructs.errors import ReplacedError
from ckptstructs.formats.bundle import location
from ckptstructs.formats.bundle.reader import Reader
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.storage.places import PathLike

_Result = TypeVar("_Result")
_MOST_TRIES = 50


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[WeightsFile]:
    with contextlib.closing(Reader(location.prefix_to_read(path))) as file:
        yield file


def retried(read: Callable[[], _Result]) -> _Result:
    """A bucket cannot hold a file open, so a reader starts again if a writer overtakes it."""
    for _ in range(_MOST_TRIES - 1):
        with contextlib.suppress(ReplacedError):
            return read()
    return read()
