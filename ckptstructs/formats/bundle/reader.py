"""Reads tensors from a checkpoint's files, and names any damage."""

import contextlib
import functools
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tensorflow as tf

from ckptstructs.errors import CorruptCheckpointError
from ckptstructs.formats.bundle import location, threads
from ckptstructs.frameworks import variables
from ckptstructs.frameworks.tensorflow import ops
from ckptstructs.graph import paths
from ckptstructs.storage import locks

# TensorFlow quotes damaged bytes in its messages, which then fail to decode.
_FAILURES = (tf.errors.OpError, RuntimeError, IndexError, UnicodeDecodeError)
_BUFFERED_TYPES = (tf.float32, tf.float16, tf.float64)
_SIZES_IN_A_HEAP = range(1 << 20, 32 << 20)
_SMALL_BYTES = 64 << 10
_MOST_BYTES_AHEAD = 32 << 20
_BYTES_PER_TENSOR = 512
# Of strings and variants, the index does not tell the size.
_TYPES_AHEAD = {t.as_datatype_enum for t in (*_BUFFERED_TYPES, tf.bfloat16, tf.int8)}


class Reader:
    """One version of a checkpoint. Opening it reads the index alone."""

    def __init__(self, prefix: Path, alias: Path) -> None:
        """`alias` is a prefix for the same files that TensorFlow can open."""
        self.prefix = prefix
        self._alias = str(alias)
        try:
            self._index = tf.train.load_checkpoint(self._alias)
            self.shapes: dict[str, list[int]] = self._index.get_variable_to_shape_map()
            self.dtypes = variables.saved_dtypes(self._index)
            if not self.shapes:
                raise RuntimeError("it lists no tensors")
        except _FAILURES as error:
            location.refuse_other_format(location.index_of(prefix))
            raise self.damaged(f"{prefix.name}.index cannot be read", error) from None

    def size(self, key: str) -> int:
        """The tensor's size in bytes. A string counts for one."""
        return math.prod(self.shapes[key]) * _width(self.dtypes[key].as_datatype_enum)

    def read(self, keys: Sequence[str]) -> dict[str, Any]:
        """Reads tensors, each against its checksum."""
        if not keys:
            return {}
        sizes = [self.size(key) for key in keys]
        self._refuse_impossible_sizes(keys, sizes)
        groups = [[keys[index] for index in group] for group in threads.balanced(sizes)]
        try:
            buffers = self._buffers([key for group in groups[1:] for key in group])
            parts = threads.run(
                lambda group: self._restore_into(buffers, group), groups
            )
        except _FAILURES as error:
            for files in location.data_files(self.prefix).values():
                for file in files:
                    location.refuse_other_format(file)
            if len(keys) == 1:
                raise self.damaged(
                    f"{paths.of_key(keys[0])} cannot be read", error
                ) from None
            # The op's message names a file at best, so find the tensor.
            for key in keys:
                self.read([key])
            raise self.damaged("its tensors cannot be read", error) from None
        return {key: tensor for part in parts for key, tensor in part}

    @contextlib.contextmanager
    def reading_ahead(self) -> Iterator[Callable[[Sequence[str]], dict[str, Any]]]:
        """Gives a `read` for one use, whose small tensors a thread has fetched meanwhile.

        Their cost is per tensor, as is that of matching, so the one hides the other.
        """
        with ThreadPoolExecutor(1) as pool:
            fetched = threads.start(pool, self._restore_small, _MOST_BYTES_AHEAD)

            def read(keys: Sequence[str]) -> dict[str, Any]:
                ready = fetched()
                values = {key: ready[key] for key in keys if key in ready}
                ready.clear()
                return values | self.read([key for key in keys if key not in values])

            yield read

    def _restore_small(self, budget: int) -> dict[str, Any]:
        keys = []
        for key, dtype in self.dtypes.items():
            size = self.size(key)
            if size <= _SMALL_BYTES and dtype.as_datatype_enum in _TYPES_AHEAD:
                budget -= size + _BYTES_PER_TENSOR
                if budget < 0:
                    break
                keys.append(key)
        try:
            return dict(self._restore(keys)) if keys else {}
        except _FAILURES:
            return {}  # `read` names the damage, if it is in a tensor that is wanted.

    def read_text(self, key: str) -> bytes:
        """A scalar string, without the cost of opening the index again."""
        try:
            return bytes(self._index.get_tensor(key))
        except _FAILURES:
            return bytes(self.read([key])[key].numpy())

    def _buffers(self, keys: list[str]) -> dict[str, Any]:
        """Memory from the calling thread, for what other threads are about to read.

        `malloc` gives each thread its own heap, and hands an emptied one back to the
        system. Faulting those pages in again costs more than a copy does.
        """
        with variables.eagerly(), tf.device("CPU:0"):
            return {
                key: tf.raw_ops.Empty(shape=self.shapes[key], dtype=self.dtypes[key])
                for key in keys
                if self.size(key) in _SIZES_IN_A_HEAP
                and self.dtypes[key] in _BUFFERED_TYPES
            }

    def _restore_into(
        self, buffers: dict[str, Any], keys: list[str]
    ) -> list[tuple[str, Any]]:
        direct = [key for key in keys if key not in buffers]
        restored = self._restore(direct) if direct else []
        for key in filter(buffers.__contains__, keys):
            variables.as_array(buffers[key])[...] = variables.as_array(
                self._restore([key])[0][1]
            )
            restored.append((key, buffers[key]))
        return restored

    def _restore(self, keys: list[str]) -> list[tuple[str, Any]]:
        tensors = ops.restore(self._alias, keys, [self.dtypes[key] for key in keys])
        return list(zip(keys, tensors, strict=True))

    def _refuse_impossible_sizes(self, keys: Sequence[str], sizes: list[int]) -> None:
        """TensorFlow allocates what the index declares before it looks at the data."""
        largest = max(sizes)
        if largest > 1 << 26:
            shard_sets = location.data_files(self.prefix).values()
            if largest > sum(file.stat().st_size for s in shard_sets for file in s):
                key = paths.of_key(keys[sizes.index(largest)])
                raise self.damaged(f"{key} is larger than all its data files together")

    def damaged(self, what: str, error: Exception | None = None) -> Exception:
        detail = ""
        if error is not None and not isinstance(error, UnicodeDecodeError):
            message = getattr(error, "message", str(error))
            message = re.sub(
                r"\{\{.*?\}\}|\[Op:.*|\[\[.*", "", message, flags=re.DOTALL
            )
            message = message.replace(self._alias, str(self.prefix)).strip()
            detail = f" ({paths.printable(message)})"
        return CorruptCheckpointError(f"{self.prefix} is damaged: {what}{detail}.")


@functools.cache
def _width(dtype: int) -> int:
    return int(tf.as_dtype(dtype).size or 1)


@contextlib.contextmanager
def linked(prefix: Path, files: Sequence[Path]) -> Iterator[Path]:
    """Offers just `files`, under a plain prefix in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        alias = Path(folder, "checkpoint")
        for file in files:
            os.symlink(file.absolute(), f"{alias}{file.name.removeprefix(prefix.name)}")
        yield alias


@contextlib.contextmanager
def opened(path: location.PathLike) -> Iterator[Reader]:
    """Opens a checkpoint, and holds off any writer that would replace it meanwhile."""
    prefix = location.prefix_to_read(path)
    index, alias = location.index_of(prefix), prefix.absolute()
    with contextlib.ExitStack() as stack:
        stack.enter_context(locks.locked(index, os.O_RDONLY))
        # TensorFlow takes the prefix for a glob, and a folder for its newest checkpoint.
        if re.search(r"[*?\[\\\udc80-\udcff]", str(alias)) or alias.is_dir():
            data = [f for files in location.data_files(prefix).values() for f in files]
            alias = stack.enter_context(linked(prefix, [index, *data]))
        yield Reader(prefix, alias)
