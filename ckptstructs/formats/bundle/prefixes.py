"""From a path as people give it to the prefix of a checkpoint's files."""

import errno
import os
import re

from ckptstructs.errors import (
    ArgumentError,
    CheckpointError,
    CorruptCheckpointError,
    shortened,
)
from ckptstructs.formats.bundle import files, protos
from ckptstructs.storage import locations
from ckptstructs.storage.locations import Location, PathLike, is_file
from ckptstructs.storage.store import first_bytes, is_on_the_web, read_whole

STATE_FILE = "checkpoint"
_FILE_SUFFIX = re.compile(rf"(?<=.)(\.index|{files.DATA_SUFFIX})$")
_MARKERS = (STATE_FILE, "saved_model.pb")
_NOT_WRITTEN = {
    **dict.fromkeys((".h5", ".hdf5", ".keras"), "one of Keras's own files"),
    **dict.fromkeys((".pt", ".pth", ".bin"), "a file of torch.save"),
    **dict.fromkeys((".npz", ".npy"), "a file of NumPy"),
    **dict.fromkeys(
        (
            ".pkl",
            ".pickle",
            ".msgpack",
            ".onnx",
            ".gguf",
            ".tflite",
            ".pb",
            ".json",
            ".zip",
            ".tar",
        ),
        "a file of another format",
    ),
}
_POINTER = b"version https://git-lfs"


def index_of(prefix: Location) -> Location:
    return prefix.parent / files.index_name(prefix.name)


def has_lost_its_index(prefix: Location) -> bool:
    """Whether data files lie there with no index, and no save or deletion explains it."""
    store, name = locations.store_of(prefix), prefix.name
    if store.is_changing(name) or not files.data_names(store.names(), name):
        return False
    # One of those may have begun or ended just now, so look again.
    has_data = not store.is_changing(name) and files.data_names(store.names(), name)
    return bool(has_data) and not is_file(index_of(prefix))


def lost_index_error(prefix: Location) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{index_of(prefix)} is missing, and the data files beside it cannot be read "
        "without it."
    )


def prefix_to_write(path: PathLike) -> Location:
    given = locations.resolve(path)
    is_folder = locations.store_of(given).has_folder(given.name)
    if (
        locations.text_of(path).endswith(("/", os.sep))
        or not given.name
        or (is_folder and not is_file(index_of(given)))
    ):
        raise ArgumentError(
            f"{given} names a folder, but a checkpoint is a few files that share a "
            f"prefix. Pass one, such as {str(given / 'weights')!r}."
        )
    if (suffix := given.suffix.lower()) in _NOT_WRITTEN:
        raise ArgumentError(
            f"{given} is named like {_NOT_WRITTEN[suffix]}, which we do not write. For a "
            "TensorFlow checkpoint, drop the extension. For safetensors, end it in that."
        )
    return _without_suffix(given)


def prefix_at(given: Location) -> Location | None:
    """The prefix of the checkpoint which `given` names, is a file of, or holds."""
    for candidate in dict.fromkeys((given, _without_suffix(given))):
        if candidate.name and is_file(index_of(candidate)):
            return candidate
    found = _prefix_in(given)
    if not found and given.name in _MARKERS and is_file(given):
        return _prefix_in(given.parent)
    return found


def is_part_of_one(file: Location) -> bool:
    """Whether it is named like one of a checkpoint's files."""
    return file.name in _MARKERS or _without_suffix(file) != file


def absence_error(given: Location) -> Exception:
    prefix = _without_suffix(given)
    if is_on_the_web(given):
        try:
            start_of(given)
        except PermissionError as error:
            return error
    return lost_index_error(prefix) if has_lost_its_index(prefix) else _not_found(given)


def start_of(file: Location) -> bytes:
    return first_bytes(locations.store_of(file), file.name)


def refuse_pointer(file: Location, start: bytes | None = None) -> None:
    if (start_of(file) if start is None else start).startswith(_POINTER):
        raise CheckpointError(
            f"{file} is not a checkpoint, but a Git LFS pointer. Run `git lfs pull` to "
            "get the file."
        )


def _without_suffix(path: Location) -> Location:
    name = _FILE_SUFFIX.sub("", path.name)
    return path if name == path.name else path.parent / name


def _not_found(path: Location) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such checkpoint", str(path))


def _prefix_in(folder: Location) -> Location | None:
    if is_file(index_of(saved_model := folder / "variables" / "variables")):
        return saved_model
    named = None
    # A trainer deletes a step only after it has named a newer one.
    while is_file(folder / STATE_FILE):
        before, named = named, _newest_in(folder / STATE_FILE)
        # The folder may have been moved or copied since, so look inside it first.
        inside = folder / re.split(r"[/\\]", named)[-1]
        if is_file(index_of(inside)):
            return inside
        # A file never sends us to another store.
        if "://" not in named and is_file(index_of(folder / named)):
            return folder / named
        if named == before:
            raise _not_found(inside)
    found = [
        name
        for name in locations.names_in(folder)
        if name.endswith(".index") and name[0] != "."
    ]
    if len(found) > 1:
        raise ArgumentError(
            f"{folder} holds several checkpoints, and no `{STATE_FILE}` file to say "
            f"which is the newest. Name one: {shortened(found)}."
        )
    return _without_suffix(folder / found[0]) if found else None


def _newest_in(state_file: Location) -> str:
    from google.protobuf import text_format  # Here, since it is slow to import.

    content = read_whole(locations.store_of(state_file), state_file.name)
    try:
        text = content.decode("utf-8-sig")
        state = text_format.Parse(text, protos.State(), allow_unknown_field=True)
        if not state.model_checkpoint_path:
            raise ValueError("it has no model_checkpoint_path")
    except (text_format.ParseError, ValueError) as error:
        raise CorruptCheckpointError(
            f"{state_file} does not name the newest checkpoint ({error}). Pass the "
            "checkpoint's own path instead of its folder."
        ) from None
    return str(state.model_checkpoint_path)
