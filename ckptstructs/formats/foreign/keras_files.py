"""Opens Keras's own files: `.h5`, `.weights.h5` with or without shards, and `.keras`."""

import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from ckptstructs.errors import CheckpointError
from ckptstructs.formats.foreign import keras2, keras3
from ckptstructs.formats.foreign.base import MOST_COMPRESSION, ForeignFile
from ckptstructs.formats.foreign.folders import CONFIG, KERAS_WEIGHTS
from ckptstructs.formats.foreign.hdf5 import Contents
from ckptstructs.formats.weights_file import FileGraph
from ckptstructs.graph import dtypes, paths
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.schemes import ASSETS
from ckptstructs.storage import disk, locations
from ckptstructs.storage.local import OpenFile
from ckptstructs.storage.locations import Location
from ckptstructs.storage.store import read_whole
from ckptstructs.storage.stream import Stream

_PIECE_BYTES = 1 << 20


class _KerasFile(ForeignFile):
    _layout: keras2.Keras2Layout | keras3.Keras3Layout

    def make_graph(self, layer_classes: Collection[str]) -> FileGraph:
        return self._layout.graph(layer_classes)

    def _not_keras_error(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self.name} is {what}, but not one that Keras wrote.")


class Hdf5File(_KerasFile):
    format_name = "HDF5"

    def _list_tensors(self) -> None:
        contents = Contents(self, self.open(self.location.name))
        if keras2.is_one(contents):
            self._layout = keras2.Keras2Layout(self, contents)
        elif keras3.is_one([contents]):
            self._layout = keras3.Keras3Layout(self, [contents])
        else:
            raise self._not_keras_error("an HDF5 file")


class ShardedHdf5File(_KerasFile):
    format_name = "HDF5"

    def _list_tensors(self) -> None:
        parts = [Contents(self, self.open(name)) for name in self.shards()]
        self._layout = keras3.Keras3Layout(self, parts)


class UnzippedArchive(_KerasFile):
    """What a `.keras` file holds, in a folder."""

    format_name = "unzipped .keras"

    def _list_tensors(self) -> None:
        text, assets = self.open(CONFIG), {}
        with self.parsing(CONFIG):
            config = self.json_in(text, text.size)
        for path, file in _files_under(self.location.parent / ASSETS, ""):
            content = np.frombuffer(
                read_whole(locations.store_of(file), file.name), "uint8"
            )
            assets[path] = f"{ASSETS}/{path}"
            self.add(
                assets[path], Spec(dtypes.named("uint8"), content.shape), content.copy
            )
        contents = Contents(self, self.open(self.location.name))
        self._layout = keras3.Keras3Layout(self, [contents], config, assets)


def _files_under(folder: Location, above: str) -> Iterator[tuple[str, Location]]:
    for name in locations.names_in(folder):
        if not locations.is_file(folder / name):
            yield from _files_under(folder / name, f"{above}{name}/")
        elif not name.startswith(("._", ".DS_Store")):  # macOS leaves these in copies.
            yield above + name, folder / name


class Archive(_KerasFile):
    """A `.keras` file. One checksum covers all of its weights."""

    format_name = ".keras"
    has_checksums = True

    def _list_tensors(self) -> None:
        stream = self.open(self.location.name)
        self.store.fetch([(stream.file, (0, stream.size))])
        with self.parsing("its zip", zipfile.BadZipFile):
            self._zip = self.resources.enter_context(zipfile.ZipFile(stream))
            members = {m.filename: m for m in self._zip.infolist() if not m.is_dir()}
            if KERAS_WEIGHTS not in members:
                raise self._not_keras_error(f"a zip file with no {KERAS_WEIGHTS}")
            for name, member in members.items():
                if member.file_size > stream.size * MOST_COMPRESSION:
                    raise self.damaged(f"it lacks the bytes of {paths.printable(name)}")
            config = None
            if member_of_config := members.get(CONFIG):
                with self._zip.open(member_of_config) as text:
                    config = self.json_in(text, member_of_config.file_size)
            self._unchecked: tuple[Stream, int] | None = None
            weights = self._weights(stream, members[KERAS_WEIGHTS])
        assets = {}
        for name, member in members.items():
            if name.startswith(f"{ASSETS}/"):
                spec = Spec(dtypes.named("uint8"), (member.file_size,))
                self.add(name, spec, partial(self._asset, member))
                assets[name.partition("/")[2]] = name
        self._layout = keras3.Keras3Layout(
            self, [Contents(self, weights)], config, assets
        )

    def _asset(self, member: zipfile.ZipInfo) -> Array:
        with self.parsing(paths.printable(member.filename), zipfile.BadZipFile):
            return np.frombuffer(self._zip.read(member), "uint8")

    def _weights(self, stream: Stream, member: zipfile.ZipInfo) -> Stream:
        with self._zip.open(member) as content:  # This checks the member's header.
            if member.compress_type != zipfile.ZIP_STORED:
                return self._unpacked(content)
        # Keras does not compress, so the tensors can be read where they lie.
        stream.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
        inner = self.watched(Stream(stream.file, start, member.file_size))
        self._unchecked = (Stream(stream.file, start, member.file_size), member.CRC)
        return inner

    def _unpacked(self, content: IO[bytes]) -> Stream:
        try:
            copy = self.resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(content, copy)
            copy.flush()
        except OSError as error:
            if any(stream.failure for stream in self._streams):
                raise
            raise disk.no_room_error(error, "unpacked weights") from error
        return Stream(OpenFile(copy, Path(KERAS_WEIGHTS)))

    def check(self, keys: Sequence[str]) -> None:
        self.check_whole()
        super().check(keys)

    def check_whole(self) -> None:
        if self._unchecked:
            (stream, expected), checksum = self._unchecked, 0
            piece = memoryview(bytearray(_PIECE_BYTES))
            stream.seek(0)
            while size := stream.readinto(piece):
                checksum = zlib.crc32(piece[:size], checksum)
            if checksum != expected:
                raise self.damaged(f"its {KERAS_WEIGHTS} does not match its checksum")
            self._unchecked = None
