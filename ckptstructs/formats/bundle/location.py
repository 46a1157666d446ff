"""From a path as people give it to the prefix of a checkpoint's files."""

import contextlib
import errno
import os
import re
from pathlib import Path

from ckptstructs.errors import (
    ArgumentError,
    CheckpointError,
    CorruptCheckpointError,
    shortened,
)
from ckptstructs.formats.bundle import files, protos
from ckptstructs.storage.local import LocalStore
from ckptstructs.storage.store import Store

PathLike = str | os.PathLike[str]

STATE_FILE = "checkpoint"
_FILE_SUFFIX = re.compile(rf"(\.index|{files.DATA_SUFFIX})$")
# One slash is enough: pathlib folds the two in a URL.
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/")
_CONVERT = "then save it with ckptstructs.save_weights"
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the file",
    b"\x89HDF": f"an HDF5 file. Load it with model.load_weights, {_CONVERT}",
    b"PK\x03\x04": (
        f"a .keras or other zip file. Load it with keras.models.load_model, {_CONVERT}"
    ),
}


def local(path: PathLike) -> Path:
    text = os.fsdecode(path)
    if _URL.match(text):
        raise ArgumentError(
            f"{text} is a remote URL. Atomic saves and checked loads need a real file "
            "system: use a local path, and copy the files from or to there."
        )
    return Path(text).expanduser()


def index_of(prefix: Path) -> Path:
    return Path(files.index_name(str(prefix)))


def store_of(prefix: Path) -> Store:
    return LocalStore(prefix.parent)


def has_lost_its_index(prefix: Path) -> bool:
    """Whether data files lie there with no index, and no save or deletion explains it."""
    store, name = store_of(prefix), prefix.name
    if not files.data_names(store.names(), name) or store.is_changing(name):
        return False
    # One of those may have ended just now, so look again.
    has_data = bool(files.data_names(store.names(), name))
    return has_data and not index_of(prefix).exists()


def lost_index_error(prefix: Path) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{index_of(prefix)} is missing, and the data files beside it cannot be read "
        "without it."
    )


def prefix_to_write(path: PathLike) -> Path:
    given = local(path)
    is_folder = given.is_dir() and not index_of(given).exists()
    if is_folder or os.fsdecode(path).endswith("/"):
        raise ArgumentError(
            f"{given} names a folder, but a checkpoint is a few files that share a "
            f"prefix. Pass one, such as {str(given / 'weights')!r}."
        )
    if given.suffix in (".h5", ".hdf5", ".keras"):
        raise ArgumentError(
            f"{given} is named like one of Keras's own files, but this would be a "
            "TensorFlow checkpoint. Drop the extension, or use the model's own method."
        )
    return _without_suffix(given)


def prefix_to_read(path: PathLike) -> Path:
    given = local(path)
    for prefix in (given, _without_suffix(given)):
        if index_of(prefix).is_file():
            return prefix
    if given.is_dir():
        return _prefix_in(given)
    if given.name in (STATE_FILE, "saved_model.pb") and given.is_file():
        return _prefix_in(given.parent)
    prefix = _without_suffix(given)
    if has_lost_its_index(prefix):
        raise lost_index_error(prefix)
    if given.is_file():
        refuse_other_format(given)
        raise CheckpointError(
            f"{given} is not a TensorFlow checkpoint, which is an .index file with "
            ".data files beside it."
        )
    raise _not_found(given)


def refuse_other_format(file: Path) -> None:
    start = b""
    with contextlib.suppress(FileNotFoundError), file.open("rb") as opened:
        start = opened.read(32)
    for signature, description in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise CheckpointError(
                f"{file} is not a TensorFlow checkpoint, but {description}."
            )


def _without_suffix(path: Path) -> Path:
    return Path(_FILE_SUFFIX.sub("", str(path)))


def _not_found(path: Path) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such checkpoint", str(path))


def _prefix_in(folder: Path) -> Path:
    if index_of(saved_model := folder / "variables" / "variables").is_file():
        return saved_model
    if (folder / STATE_FILE).is_file():
        named = _newest_in(folder / STATE_FILE)
        # The folder may have been moved or copied since, so look inside it first.
        inside = folder / re.split(r"[/\\]", named)[-1]
        if index_of(inside).is_file():
            return inside
        if index_of(elsewhere := folder / local(named)).is_file():
            return elsewhere
        raise _not_found(inside)
    found = sorted(file.name for file in folder.iterdir() if file.suffix == ".index")
    if len(found) > 1:
        raise ArgumentError(
            f"{folder} holds several checkpoints, and no `{STATE_FILE}` file to say "
            f"which is the newest. Name one: {shortened(found)}."
        )
    if not found:
        raise _not_found(folder)
    return _without_suffix(folder / found[0])


def _newest_in(state_file: Path) -> str:
    from google.protobuf import text_format  # Here, since it is slow to import.

    try:
        text = state_file.read_text(encoding="utf-8-sig")
        state = text_format.Parse(text, protos.State(), allow_unknown_field=True)
        if not state.model_checkpoint_path:
            raise ValueError("it has no model_checkpoint_path")
    except (text_format.ParseError, ValueError) as error:
        raise CorruptCheckpointError(
            f"{state_file} does not name the newest checkpoint ({error}). Pass the "
            "checkpoint's own path instead of its folder."
        ) from None
    return str(state.model_checkpoint_path)
