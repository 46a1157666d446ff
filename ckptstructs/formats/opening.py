"""From a path as people give it to an open file."""

import contextlib
from collections.abc import Iterator

from ckptstructs.formats.bundle import location
from ckptstructs.formats.bundle.reader import Reader
from ckptstructs.formats.weights_file import WeightsFile


@contextlib.contextmanager
def opened(path: location.PathLike) -> Iterator[WeightsFile]:
    with contextlib.closing(Reader(location.prefix_to_read(path))) as file:
        yield file
