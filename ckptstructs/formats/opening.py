"""From a path as people give it to an open file, whatever its format."""

import contextlib
import importlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from ckptstructs.errors import ArgumentError, CheckpointError, shortened
from ckptstructs.formats.bundle import location
from ckptstructs.formats.bundle.reader import Reader
from ckptstructs.formats.run_choice import Choice, Step
from ckptstructs.formats.run_folder import Folder
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.storage import places
from ckptstructs.storage.places import PathLike, Place

_Result = TypeVar("_Result")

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


def as_step(given: Any) -> Step:
    """Takes a variable or a tensor too, such as `optimizer.iterations`."""
    if given is None or (isinstance(given, str) and given == "best"):
        return cast(Step, given)
    number = given.numpy() if hasattr(given, "numpy") else given
    number = number.item() if getattr(number, "shape", None) == () else number
    if not isinstance(number, numbers.Integral) or int(number) < 0:
        raise ArgumentError(
            f'step must be a whole number from 0 up, or "best", not {given!r}.'
        )
    return int(number)


def run_at(path: PathLike) -> Folder | None:
    """The run whose folder or state file `path` names, if any."""
    given = places.resolve(path)
    if given.name and places.is_file(location.index_of(given)):
        return None
    is_state_file = given.name == location.STATE_FILE and places.is_file(given)
    folder = Folder(given.parent if is_state_file else given)
    return folder if folder.listing() else None


def using(path: PathLike, step: Step, use: Callable[[WeightsFile], _Result]) -> _Result:
    """Calls `use` with the open file. In a run's folder, that is what a restore would take.

    `use` is called again with an older step if it finds the newest damaged.
    """
    given = places.resolve(path)
    if step is None and (file := _bundle_at(given)):
        with contextlib.closing(file):
            return use(file)
    results: list[_Result] = []
    if folder := run_at(given):
        Choice(folder, step).use(lambda file, *_: results.append(use(file)))
    if results:
        return results[0]
    with contextlib.closing(_not_of_a_run(given, step)) as other:
        return use(other)


def open_file(path: PathLike, step: Step = None) -> WeightsFile:
    """Opens what `using` would use, having checked a run's step. The caller closes it."""
    given = places.resolve(path)
    if step is None and (file := _bundle_at(given)):
        return file
    chosen: list[Reader] = []

    def take(file: Reader, *_: object) -> None:
        for key in file.in_turn(list(file.tensors)) if step is None else ():
            file.check([key])
        chosen.append(file.detached())

    if folder := run_at(given):
        Choice(folder, step).use(take)
    return chosen[0] if chosen else _not_of_a_run(given, step)


def open_newest(path: PathLike, step: Step = None) -> WeightsFile:
    """As `open_file`, but a run's folder means its newest step, whatever that is like."""
    if step is not None:
        return open_file(path, step)
    given = places.resolve(path)
    return _bundle_at(given) or _not_of_a_run(given, None)


@contextlib.contextmanager
def opened(path: PathLike, step: Step = None) -> Iterator[WeightsFile]:
    with contextlib.closing(open_file(path, step)) as file:
        yield file


def _bundle_at(prefix: Place) -> Reader | None:
    """The usual case, which is tried first since that spares it a request."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return Reader(prefix) if prefix.name else None
    return None


def _not_of_a_run(given: Place, step: Step) -> WeightsFile:
    prefix = location.prefix_at(given)
    file = prefix or _other_file(given)
    if step is not None:
        raise ArgumentError(
            f"{given} is one checkpoint, and not the folder of a run, so it has no step "
            f"{step!r} to choose."
        )
    if prefix:
        return Reader(prefix)
    module, _, name = _reader_of(file).partition(".")
    reader = getattr(
        importlib.import_module(f"ckptstructs.formats.foreign.{module}"), name
    )
    found: WeightsFile = reader(file)
    return found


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
