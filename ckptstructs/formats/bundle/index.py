"""A bundle's index: a header under the empty key, and where each tensor's bytes are."""

import sys
from collections.abc import Iterable
from typing import Literal, NamedTuple

from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle import protos, specs, table
from ckptstructs.formats.bundle.wire import Malformed
from ckptstructs.graph.dtypes import DType, Shape, Spec

_VERSION = 1
ByteOrder = Literal["little", "big"]
# For each axis, a start and a length. A length of -1 is the whole axis.
Extents = tuple[tuple[int, int], ...]


class Header(NamedTuple):
    shards: int
    byte_order: ByteOrder


class Entry(NamedTuple):
    """One with `slices` has no bytes of its own. Each slice has another entry."""

    spec: Spec
    shard: int
    offset: int
    size: int
    checksum: int
    slices: tuple[Extents, ...] = ()


# What the writer notes of a tensor: its key, type, shape, shard, offset, size and checksum.
Written = tuple[str, DType, Shape, int, int, int, int]


def encode(shards: int, tensors: Iterable[Written]) -> bytes:
    header = protos.Header(
        num_shards=shards,
        endianness=int(sys.byteorder == "big"),
        version={"producer": _VERSION},
    )
    rows = [(b"", header.SerializeToString())]
    entry = protos.Entry()
    for key, dtype, shape, *place in tensors:
        entry.dtype, entry.shape = specs.encode(dtype, shape)
        entry.shard_id, entry.offset, entry.size, entry.crc32c = place
        rows.append((key.encode(), entry.SerializeToString()))
    return table.encode(sorted(rows))


def header(file: bytes) -> Header:
    key, value = next(table.decode(file), (None, b""))
    message = protos.parse(protos.Header, value)
    if key != b"" or message.num_shards < 1:
        raise Malformed("it has no header")
    if message.version.min_consumer > _VERSION:
        raise CheckpointError(
            "The checkpoint has a newer version of TensorFlow's format than this "
            "ckptstructs reads. Upgrade ckptstructs."
        )
    return Header(message.num_shards, "big" if message.endianness else "little")


def entries(file: bytes) -> dict[str, Entry]:
    """The keys of slices are not text, and keep their other bytes as surrogates."""
    found = {}
    for key, value in table.decode(file):
        if key:
            message = protos.parse(protos.Entry, value)
            found[key.decode(errors="surrogateescape")] = Entry(
                specs.decode(message.dtype, message.shape),
                message.shard_id,
                message.offset,
                message.size,
                message.crc32c,
                tuple(map(_extents, message.slices)) if message.slices else (),
            )
    return found


def _extents(message: protos.Message) -> Extents:
    return tuple(
        (extent.start, extent.length if extent.HasField("length") else -1)
        for extent in message.extent
    )
