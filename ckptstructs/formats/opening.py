"""From a path as people give it to an open file, whatever its format."""

import contextlib
import importlib
import numbers
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from ckptstructs.errors import ArgumentError, CheckpointError, shortened
from ckptstructs.formats.bundle import prefixes
from ckptstructs.formats.bundle.reader import Reader
from ckptstructs.formats.foreign import folders
from ckptstructs.formats.run_choice import Choice, Step
from ckptstructs.formats.run_folder import Folder
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.storage import locations
from ckptstructs.storage.locations import Location, PathLike
from ckptstructs.storage.store import is_on_the_web, probing
from ckptstructs.storage.stream import Stream

_Result = TypeVar("_Result")

# Each reader is imported when it is needed: h5py is slow to import, and torch may be absent.
_HDF5 = "formats.foreign.keras_files.Hdf5File"
_ARCHIVE = "formats.foreign.keras_files.Archive"
_UNZIPPED = "formats.foreign.keras_files.UnzippedArchive"
_SAFETENSORS = "formats.foreign.safetensors.SafetensorsFile"
_NPZ = "formats.foreign.npz.NpzFile"
_TORCH = "adapters.torch.files.TorchFile"
_BY_NAME = {
    r"\.weights\.json": "formats.foreign.keras_files.ShardedHdf5File",
    r"\.safetensors\.index(\.\w+)?\.json": "formats.foreign.safetensors.ShardedSafetensorsFile",
    r"\.(bin|pth?)\.index(\.\w+)?\.json": "adapters.torch.files.ShardedTorchFile",
    r"\.(h5|hdf5)": _HDF5,
    r"\.keras": _ARCHIVE,
    r"\.safetensors": _SAFETENSORS,
    r"\.npz": _NPZ,
    r"\.(bin|pth?)": _TORCH,
}
# The number that `torch.save` began its files with, before they were zip files.
_OF_OLD_TORCH = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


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
    given = locations.resolve(path)
    if _is_a_file_on_the_web(given):
        return None
    if given.name and locations.is_file(prefixes.index_of(given)):
        return None
    is_state_file = given.name == prefixes.STATE_FILE and locations.is_file(given)
    folder = Folder(given.parent if is_state_file else given)
    return folder if folder.listing() else None


def using(path: PathLike, step: Step, use: Callable[[WeightsFile], _Result]) -> _Result:
    """Calls `use` with the open file. In a run's folder, that is what a restore would take.

    `use` is called again with an older step if it finds the newest damaged.
    """
    given = locations.resolve(path)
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
    given = locations.resolve(path)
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
    """Opens a file. A run's folder means its newest step, whatever that is like."""
    if step is not None:
        return open_file(path, step)
    given = locations.resolve(path)
    return _bundle_at(given) or _not_of_a_run(given, None)


@contextlib.contextmanager
def opened(path: PathLike, step: Step = None) -> Iterator[WeightsFile]:
    with contextlib.closing(open_file(path, step)) as file:
        yield file


def _bundle_at(prefix: Location) -> Reader | None:
    """The usual case, which is tried first since that spares it a request."""
    if prefix.name and not _is_a_file_on_the_web(prefix):
        with probing(prefix):
            return Reader(prefix)
    return None


def _is_a_file_on_the_web(given: Location) -> bool:
    """A signed URL is good for that file alone, so nothing beside it is asked for."""
    return (
        is_on_the_web(given) and bool(_by_name(given.name)) and locations.is_file(given)
    )


def _by_name(name: str) -> str | None:
    found = (
        r for end, r in _BY_NAME.items() if re.search(f"{end}$", name, re.IGNORECASE)
    )
    return next(found, None)


def _not_of_a_run(given: Location, step: Step) -> WeightsFile:
    prefix = None if _is_a_file_on_the_web(given) else prefixes.prefix_at(given)
    file = prefix or _other_file(given)
    if step is not None:
        raise ArgumentError(
            f"{given} is one checkpoint, and not the folder of a run, so it has no step "
            f"{step!r} to choose."
        )
    if prefix:
        return Reader(prefix)
    module, _, name = _reader_of(file).rpartition(".")
    reader = getattr(importlib.import_module(f"ckptstructs.{module}"), name)
    found: WeightsFile = reader(file)
    return found


def _other_file(given: Location) -> Location:
    if locations.is_file(given) and not prefixes.is_part_of_one(given):
        return given
    # With `max_shard_size`, Keras writes this in place of the name that it was given.
    if given.name.endswith(".weights.h5") and locations.is_file(
        given.with_suffix(".json")
    ):
        return given.with_suffix(".json")
    names = [name for name in locations.names_in(given) if name[0] != "."]
    found = folders.files_of_weights(names, [name for name in names if _by_name(name)])
    if len(found) > 1:
        raise ArgumentError(
            f"{given} holds several files of weights. Name one: {shortened(found)}."
        )
    if not found:
        raise prefixes.absence_error(given)
    return given / found[0]


def _reader_of(file: Location) -> str:
    """Names the class that reads this file.

    By its content, since Keras 2 wrote HDF5 under any name. A name tells what is damaged.
    """
    start, named = prefixes.start_of(file), _by_name(file.name)
    prefixes.refuse_pointer(file, start)
    if start.startswith(b"\x89HDF"):
        return _UNZIPPED if folders.is_an_unzipped_archive(file) else _HDF5
    if start.startswith(b"PK\x03\x04"):
        return named if named in (_ARCHIVE, _NPZ, _TORCH) else _of_zip(file)
    if start[8:9] == b"{" and named in (None, _TORCH):
        return _SAFETENSORS
    if named or _OF_OLD_TORCH in start:
        return named or _TORCH
    raise CheckpointError(
        f"{file} is not a TensorFlow checkpoint, which is an .index file with .data "
        "files beside it, nor a .h5, .keras, safetensors, .npz or torch file."
    )


def _of_zip(file: Location) -> str:
    with (
        contextlib.closing(locations.store_of(file).open(file.name)) as opened,
        contextlib.suppress(zipfile.BadZipFile),
    ):
        names = zipfile.ZipFile(Stream(opened)).namelist()
        if any(name.endswith("/data.pkl") for name in names):
            return _TORCH
        if all(name.endswith(".npy") for name in names):
            return _NPZ
    return _ARCHIVE
