"""Tensors that are stored in slices, as a partitioned variable is."""

import math
from collections.abc import Mapping

from ckptstructs.formats.bundle.index import Entry, Extents
from ckptstructs.formats.bundle.wire import Malformed
from ckptstructs.graph.dtypes import Spec

Region = tuple[slice, ...]


def is_slice_key(key: str) -> bool:
    return key.startswith("\0")


def parts(key: str, entries: Mapping[str, Entry]) -> list[tuple[Region, Entry]]:
    """Each slice's region and entry. Raises unless they cover the tensor exactly once."""
    dtype, shape = entries[key].spec.dtype, entries[key].spec.shape
    found = []
    for extents in entries[key].slices:
        region = _region(extents, shape)
        entry = entries.get(_key_of_slice(key, extents))
        spec = Spec(dtype, tuple(axis.stop - axis.start for axis in region))
        if entry is None or entry.slices or entry.spec != spec:
            raise Malformed("one of its slices is missing")
        found.append((region, entry))
    covered = sum(math.prod(entry.spec.shape) for _, entry in found)
    if covered != math.prod(shape) or _overlap([region for region, _ in found]):
        raise Malformed("its slices do not cover it")
    return found


def _region(extents: Extents, shape: tuple[int, ...]) -> Region:
    region = tuple(
        slice(0, size) if length == -1 else slice(start, start + length)
        for (start, length), size in zip(extents, shape, strict=False)
    )
    if len(extents) != len(shape) or not all(
        0 <= axis.start <= axis.stop <= size
        for axis, size in zip(region, shape, strict=True)
    ):
        raise Malformed("one of its slices lies outside it")
    return region


def _overlap(regions: list[Region]) -> bool:
    """Sweeps along the first axis, on which tensors are nearly always cut."""
    still_open: list[Region] = []
    for region in sorted(filter(None, regions), key=lambda region: region[0].start):
        still_open = [other for other in still_open if other[0].stop > region[0].start]
        for other in still_open:
            axes = zip(region, other, strict=True)
            if all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in axes):
                return True
        still_open.append(region)
    return False


def _key_of_slice(key: str, extents: Extents) -> str:
    """Zero, the name, the rank and the extents, in a code that sorts as they do."""
    escapes = {0x00: b"\x00\xff", 0xFF: b"\xff\x00"}
    name = key.encode(errors="surrogateescape")
    escaped = b"".join(escapes.get(byte, bytes([byte])) for byte in name)
    rank = b"\x01" + bytes([len(extents)]) if extents else b"\x00"
    numbers = b"".join(_signed(number) for extent in extents for number in extent)
    encoded = b"\x00" + escaped + b"\x00\x01" + rank + numbers
    return encoded.decode(errors="surrogateescape")


def _signed(number: int) -> bytes:
    """Two's complement in n bytes, whose first n bits are inverted to tell n."""
    length = (~number if number < 0 else number).bit_length() // 7 + 1
    marker = ((1 << length) - 1) << (7 * length)
    return ((number % (1 << 8 * length)) ^ marker).to_bytes(length, "big")
