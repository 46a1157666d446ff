"""Writes a checkpoint so that its path always holds one whole version.

A data file's name includes the number of shards. So the new version is staged with
another number than the old one, its data files move in beside the old ones, and renaming
its index over the old index is the commit.
"""

import contextlib
import errno
import os
import shutil
from pathlib import Path
from typing import Any

import tensorflow as tf

from ckptstructs.errors import CheckpointError, WriteError
from ckptstructs.formats.bundle import location, reader, threads
from ckptstructs.frameworks import variables
from ckptstructs.storage import locks


def write(
    prefix: Path, tensors: dict[str, Any], texts: dict[str, bytes], *, fsync: bool
) -> None:
    """Saves `tensors`, and the small `texts` that describe them, under their keys."""
    make_folder(prefix.parent, fsync=fsync)
    lock_file, staging = location.scratch_of(prefix)
    with locks.sole_writer(lock_file):
        shutil.rmtree(staging, ignore_errors=True)
        old_count = _clear_stale_data(prefix)
        staged = staging / "staged"
        moved: list[Path] = []
        try:
            staging.mkdir()
            _stage(staged.absolute(), tensors, texts, old_count, fsync)
            [(count, files)] = location.data_files(staged).items()
            for file in files:
                moved.append(Path(f"{prefix}{file.name.removeprefix(staged.name)}"))
                os.replace(file, moved[-1])
            if fsync:
                sync(prefix.parent)
            with _no_readers(location.index_of(prefix)):
                os.replace(location.index_of(staged), location.index_of(prefix))
        except BaseException:
            if location.index_of(staged).exists():  # Not yet committed.
                for file in moved:
                    file.unlink(missing_ok=True)
            raise
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        if fsync:
            sync(prefix.parent)
        _remove_data(prefix, keep=count)


def remove(prefix: Path) -> None:
    """Deletes a checkpoint, index first, and anything that a crashed save left."""
    lock_file, staging = location.scratch_of(prefix)
    with locks.sole_writer(lock_file):
        with _no_readers(location.index_of(prefix)):
            location.index_of(prefix).unlink(missing_ok=True)
        _remove_data(prefix, keep=None)
        shutil.rmtree(staging, ignore_errors=True)


def tidy(prefix: Path) -> None:
    """Clears what a crashed save left beside a checkpoint, if it left anything."""
    lock_file, staging = location.scratch_of(prefix)
    if lock_file.exists():
        with locks.sole_writer(lock_file):
            shutil.rmtree(staging, ignore_errors=True)
            _clear_stale_data(prefix)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path, *, fsync: bool) -> None:
    new = [above for above in (folder, *folder.parents) if not above.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for made in new if fsync else ():
        sync(made.parent)


def _no_readers(index: Path) -> contextlib.AbstractContextManager[None]:
    if not os.access(index, os.W_OK):
        return contextlib.nullcontext()
    return locks.locked(index, os.O_RDWR)


def _remove_data(prefix: Path, keep: int | None) -> None:
    for count, files in location.data_files(prefix).items():
        for file in files if count != keep else ():
            file.unlink(missing_ok=True)


def _clear_stale_data(prefix: Path) -> int | None:
    """Deletes data files that no index refers to. Returns the shard count in use."""
    sets = location.data_files(prefix)
    in_use = list(sets) if location.index_of(prefix).exists() else []
    if len(in_use) > 1:
        in_use = [count for count in in_use if _serves_index(prefix, sets[count])]
        if not in_use:
            return None  # Damaged beyond telling. The commit clears them all.
    count = in_use[0] if in_use else None
    _remove_data(prefix, keep=count)
    return count


def _serves_index(prefix: Path, files: list[Path]) -> bool:
    """The index's own shard count is not exposed, so try reading with these files."""
    with reader.linked(prefix, [location.index_of(prefix), *files]) as alias:
        try:
            trial = reader.Reader(prefix, alias)
            trial.read([min(trial.shapes, key=trial.size)])
        except CheckpointError:
            return False
    return True


def _stage(
    staged: Path,
    tensors: dict[str, Any],
    texts: dict[str, bytes],
    old_count: int | None,
    fsync: bool,
) -> None:
    items = list(tensors.items())
    groups = threads.balanced(
        [variables.rough_size(tensor) for tensor in tensors.values()]
    )
    parts = [dict(items[index] for index in group) for group in groups]
    if len(parts) == old_count:
        parts.append({})
    parts[-1].update(texts)
    names = [f"{staged}-{n}" for n in range(len(parts))] if parts[1:] else [str(staged)]

    def save(shard: int) -> None:
        tf.raw_ops.SaveV2(
            prefix=os.fsencode(names[shard]),
            tensor_names=list(parts[shard]),
            shape_and_slices=[""] * len(parts[shard]),
            tensors=list(parts[shard].values()),
        )
        if fsync:
            sync(Path(f"{names[shard]}.data-00000-of-00001"))

    def merge(prefixes: list[str]) -> None:
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=[os.fsencode(name) for name in prefixes],
            destination_prefix=os.fsencode(staged),
            delete_old_dirs=False,
        )

    try:
        threads.run(save, range(len(parts)))
        if parts[1:]:
            threads.run(merge, [names])
    except tf.errors.OpError as error:
        is_full = isinstance(error, tf.errors.ResourceExhaustedError)
        reason = error.message.split(" [Op:")[0].rpartition("; ")[2]
        raise WriteError(
            errno.ENOSPC if is_full else errno.EIO,
            f"Cannot write a checkpoint in {staged.parent.parent}: {reason}. "
            "What was there before is unchanged.",
        ) from None
    if fsync:
        sync(location.index_of(staged))
