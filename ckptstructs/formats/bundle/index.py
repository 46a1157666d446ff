"""A bundle's index: a header under the empty key, and where each tensor's bytes are."""

import math
import sys
from collections.abc import Iterable
from typing import Literal, NamedTuple

from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle import protos, slices, table
from ckptstructs.formats.bundle.wire import Malformed
from ckptstructs.graph import paths
from ckptstructs.graph.dtypes import DType, Shape, Spec
from ckptstructs.graph.regions import Region

_VERSION = 1
ByteOrder = Literal["little", "big"]


class Header(NamedTuple):
    shards: int
    byte_order: ByteOrder


class Entry(NamedTuple):
    """Where a tensor lies. One with `slices` has no bytes, as each slice has its own entry."""

    spec: Spec
    shard: int
    offset: int
    size: int
    checksum: int
    slices: tuple[bytes, ...] = ()


# What the writer notes of a tensor: its key, type, shape, shard, offset, size and checksum,
# and of a slice also its region and the shape of the whole.
Written = tuple[str, DType, Shape, int, int, int, int, tuple[Region, Shape] | None]


class Rows(NamedTuple):
    """One process's part of an index. Each encodes its own, and the chief only joins them.

    Attributes:
        plain: Keys and values.
        sliced: For a tensor's key: its entry without slices, the encoded list of these
            slices, and how many values they have, and the whole.
    """

    plain: list[table.Row]
    sliced: dict[str, tuple[bytes, bytes, int, int]]


def rows(tensors: Iterable[Written]) -> Rows:
    found, entry = Rows([], {}), protos.Entry()
    for key, dtype, shape, *place, part in tensors:
        entry.dtype, entry.shape = protos.encode(dtype, shape)
        entry.shard_id, entry.offset, entry.size, entry.crc32c = place
        if part is None:
            found.plain.append((key.encode(), entry.SerializeToString()))
            continue
        extents = slices.extents_of(part[0])
        (number, whole) = protos.encode(dtype, part[1])
        found.plain.append((slices.key_of(key, extents), entry.SerializeToString()))
        _, listed, count, _ = found.sliced.get(key, (b"", b"", 0, 0))
        found.sliced[key] = (
            protos.Entry(dtype=number, shape=whole).SerializeToString(),
            listed + protos.Entry(slices=[slices.encode(extents)]).SerializeToString(),
            count + math.prod(shape),
            math.prod(part[1]),
        )
    return found


def encode(shards: int, parts: Iterable[Rows]) -> bytes:
    header = protos.Header(
        num_shards=shards,
        endianness=int(sys.byteorder == "big"),
        version={"producer": _VERSION},
    )
    joined = [(b"", header.SerializeToString())]
    by_key: dict[str, list[tuple[bytes, bytes, int, int]]] = {}
    for plain, sliced in parts:
        joined += ((key, value) for key, value in plain)
        for key, facts in sliced.items():
            by_key.setdefault(key, []).append(facts)
    for key, shares in by_key.items():
        heads, lists, counts, totals = zip(*shares, strict=True)
        if len(set(heads)) > 1 or sum(counts) != totals[0]:
            raise CheckpointError(f"The processes disagree on {paths.of_key(key)}.")
        # Joining encoded messages joins their repeated fields.
        joined.append((key.encode(), b"".join([heads[0], *lists])))
    if len(dict(joined)) < len(joined):
        raise CheckpointError("The processes disagree on which of them writes what.")
    encoded = table.encode(sorted(joined))
    table.check_size(len(encoded), len(joined))
    return encoded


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


def entries(file: bytes) -> tuple[dict[str, Entry], dict[bytes, bytes]]:
    """The entries of tensors, and those of slices, which stay encoded until they are needed."""
    tensors, of_slices = {}, {}
    for key, value in table.decode(file):
        if key >= slices.AFTER_ALL_KEYS:
            tensors[key.decode("utf-8", "surrogateescape")] = entry(value)
        elif key:
            of_slices[key] = value
    return tensors, of_slices


def entry(encoded: bytes) -> Entry:
    message = protos.parse(protos.Entry, encoded)
    spec, size = protos.decode(message.dtype, message.shape), message.size
    parts = () if size else tuple(message.slices)
    return Entry._make(
        (spec, message.shard_id, message.offset, size, message.crc32c, parts)
    )
