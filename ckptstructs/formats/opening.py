"""From a path as people give it to an open file, whatever its format."""

import contextlib
import errno
import importlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from ckptstructs.errors import ArgumentError, CheckpointError, ReplacedError, shortened
from ckptstructs.formats.bundle import location
from ckptstructs.formats.bundle.reader import Reader
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.storage import places
from ckptstructs.storage.places import PathLike, Place

_Result = TypeVar("_Result")
_MOST_TRIES = 50

# Each reader is imported when it is needed, since h5py is slow to import.
_HDF5, _ARCHIVE = "keras_files.Hdf5File", "keras_files.Archive"
_SAFETENSORS = "safetensors.SafetensorsFile"
_INDEXES = {
    ".weights.json": "keras_files.ShardedHdf5File",
    ".safetensors.index.json": "safetensors.ShardedSafetensorsFile",
}
_BY_NAME = {
    **_INDEXES,
    ".h5": _HDF5,
    ".hdf5": _HDF5,
    ".keras": _ARCHIVE,
    ".safetensors": _SAFETENSORS,
}


def open_file(path: PathLike) -> WeightsFile:
    """The caller closes it."""
    given = places.resolve(path)
    if given.name:  # Spares the usual case a request.
        with contextlib.suppress(
            FileNotFoundError, NotADirectoryError, IsADirectoryError
        ):
            return Reader(given)
    if prefix := location.prefix_at(given):
        return Reader(prefix)
    file = _other_file(given)
    module, _, name = _reader_of(file).partition(".")
    reader = getattr(
        importlib.import_module(f"ckptstructs.formats.foreign.{module}"), name
    )
    opened: WeightsFile = reader(file)
    return opened


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[WeightsFile]:
    with contextlib.closing(open_file(path)) as file:
        yield file


def retried(read: Callable[[], _Result]) -> _Result:
    """Calls `read`, and again while the file is replaced under it.

    A bucket cannot hold a file open, so a reader starts again if a writer overtakes it.
    """
    for _ in range(_MOST_TRIES):
        try:
            return read()
        except ReplacedError as error:
            reason, name = error.strerror or error, error.filename
    # Not a FileNotFoundError, which a caller would take for a reason to start over.
    raise OSError(errno.EBUSY, f"{reason}, in each of {_MOST_TRIES} tries", name)


def _other_file(given: Place) -> Place:
    if places.is_file(given) and not location.is_part_of_one(given):
        return given
    # With `max_shard_size`, Keras writes this in place of the name that it was given.
    if given.name.endswith(".weights.h5") and places.is_file(
        given.with_suffix(".json")
    ):
        return given.with_suffix(".json")
    names = [
        n for n in places.names_in(given) if n.endswith(tuple(_BY_NAME)) and n[0] != "."
    ]
    indexes = [name for name in names if name.endswith(tuple(_INDEXES))]
    stems = tuple(name.removesuffix(end) for name in indexes for end in _INDEXES)
    found = indexes + [
        name for name in names if not _is_shard(name, stems) and name not in indexes
    ]
    if len(found) > 1:
        raise ArgumentError(
            f"{given} holds several files of weights. Name one: {shortened(found)}."
        )
    if not found:
        raise location.absence_error(given)
    return given / found[0]


def _is_shard(name: str, stems: tuple[str, ...]) -> bool:
    return any(
        name.startswith(stem) and name[len(stem) + 1 :][:1].isdecimal()
        for stem in stems
    )


def _reader_of(file: Place) -> str:
    """Names the class that reads this file.

    By its content, since Keras 2 wrote HDF5 under any name. A name tells what is damaged.
    """
    location.refuse_pointer(file)
    start = location.start_of(file)
    if start.startswith(b"\x89HDF"):
        return _HDF5
    if start.startswith(b"PK\x03\x04"):
        return _ARCHIVE
    for end, reader in _BY_NAME.items():
        if file.name.endswith(end):
            return reader
    if start[8:9] == b"{":
        return _SAFETENSORS
    raise CheckpointError(
        f"{file} is not a TensorFlow checkpoint, which is an .index file with .data "
        "files beside it, nor a .h5, .keras or safetensors file."
    )
