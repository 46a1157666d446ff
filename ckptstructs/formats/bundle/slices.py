"""Tensors that are stored in slices, as a partitioned or a sharded variable is."""

import functools
import math
from collections.abc import Sequence

from ckptstructs.formats.bundle import protos
from ckptstructs.formats.bundle.wire import Malformed
from ckptstructs.graph import regions
from ckptstructs.graph.dtypes import Shape
from ckptstructs.graph.regions import Region

# For each axis, a start and a length. A length of -1 is the whole axis.
Extents = tuple[tuple[int, int], ...]
# The key of a slice starts with a zero byte, and that of a tensor does not.
AFTER_ALL_KEYS = b"\1"


# Cached, since the thousands of tensors in a model have few layouts among them.
@functools.lru_cache(maxsize=64)
def overlapping(
    shape: Shape, encoded: tuple[bytes, ...], wanted: tuple[Region, ...] | None
) -> list[tuple[Region, Extents]]:
    """The slices that overlap a wanted region, or all. Raises unless all cover it once."""
    listed = [_extents(protos.parse(protos.Slice, one)) for one in encoded]
    found = [_region(extents, shape) for extents in listed]
    if sum(map(regions.count, found)) != math.prod(shape) or _overlap(found):
        raise Malformed("its slices do not cover it")
    return [
        (region, extents)
        for region, extents in zip(found, listed, strict=True)
        if wanted is None or any(regions.overlap(region, r) is not None for r in wanted)
    ]


def _extents(message: protos.Message) -> Extents:
    return tuple(
        (extent.start, extent.length if extent.HasField("length") else -1)
        for extent in message.extent
    )


def _region(extents: Extents, shape: Shape) -> Region:
    region = tuple(
        (0, size) if length == -1 else (start, start + length)
        for (start, length), size in zip(extents, shape, strict=False)
    )
    if len(extents) != len(shape) or not all(
        0 <= start <= end <= size
        for (start, end), size in zip(region, shape, strict=True)
    ):
        raise Malformed("one of its slices lies outside it")
    return region


def _overlap(found: Sequence[Region]) -> bool:
    """Sweeps along the axis that is cut most often."""
    if len(found) < 2 or not found[0]:
        return False
    axis = max(range(len(found[0])), key=lambda n: len({r[n] for r in found}))
    still_open: list[Region] = []
    for region in sorted(found, key=lambda region: region[axis]):
        still_open = [other for other in still_open if other[axis][1] > region[axis][0]]
        if any(regions.overlap(region, other) for other in still_open):
            return True
        still_open.append(region)
    return False


def extents_of(region: Region) -> Extents:
    return tuple((start, end - start) for start, end in region)


@functools.lru_cache(maxsize=4096)
def encode(extents: Extents) -> bytes:
    listed = [{"start": start, "length": length} for start, length in extents]
    return bytes(protos.Slice(extent=listed).SerializeToString())


def key_of(key: str, extents: Extents) -> bytes:
    """The key of a slice's entry in the index.

    Zero, the name, the rank and the extents, in a code that sorts as they do.
    """
    parts = key.encode(errors="surrogateescape").split(b"\xff")
    escaped = b"\xff\x00".join(part.replace(b"\x00", b"\x00\xff") for part in parts)
    rank = b"\x01" + bytes([len(extents)]) if extents else b"\x00"
    numbers = b"".join(_signed(number) for extent in extents for number in extent)
    return b"\x00" + escaped + b"\x00\x01" + rank + numbers


def _signed(number: int) -> bytes:
    """Encodes a number for a slice's key.

    Two's complement in n bytes, whose first n bits are inverted to tell n.
    """
    length = (~number if number < 0 else number).bit_length() // 7 + 1
    marker = ((1 << length) - 1) << (7 * length)
    return ((number % (1 << 8 * length)) ^ marker).to_bytes(length, "big")
