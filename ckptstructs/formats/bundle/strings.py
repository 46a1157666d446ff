"""Tensors whose values have no fixed size: strings, and TensorFlow's variants.

A string tensor is all the lengths, a checksum of those, and all the bytes. A variant
tensor is a length, the bytes and a running checksum for each value. Either way, the
checksums count each length as a fixed-width number, and not as the varint that is stored.
"""

import struct
import sys
from collections.abc import Sequence

from ckptstructs.formats.bundle.index import ByteOrder
from ckptstructs.formats.bundle.wire import Malformed, crc, masked, read_varint, varint
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import DType

_CHECKSUM_BYTES = 4


def encode(dtype: DType, values: Sequence[bytes]) -> tuple[bytes, int]:
    """The stored bytes, and the checksum for the tensor's entry."""
    if dtype is dtypes.STRING:
        lengths = list(map(len, values))
        running = _checksum_of_lengths(lengths, sys.byteorder)
        rest = b"".join([_stored(running, sys.byteorder), *values])
        return b"".join([*map(varint, lengths), rest]), masked(crc(rest, running))
    parts, running = [], 0
    for value in values:
        running = crc(value, crc(len(value).to_bytes(8, sys.byteorder), running))
        parts += [varint(len(value)), value, _stored(running, sys.byteorder)]
        running = crc(parts[-1], running)
    return b"".join(parts), masked(running)


def decode(
    dtype: DType, count: int, data: memoryview, order: ByteOrder
) -> tuple[list[bytes], int]:
    """The `count` values, and the checksum that the tensor's entry should have."""
    decoder = _strings if dtype is dtypes.STRING else _variants
    values, running, end = decoder(count, data, order)
    if end != len(data):
        raise Malformed("its lengths do not add up to its size")
    return values, masked(running)


def _strings(
    count: int, data: memoryview, order: ByteOrder
) -> tuple[list[bytes], int, int]:
    lengths, at = [], 0
    for _ in range(count):
        length, at = read_varint(data, at)
        lengths.append(length)
    if sum(lengths) > len(data):
        raise Malformed("its lengths do not add up to its size")
    running = crc(data[at:], _checksum_of_lengths(lengths, order))
    at += _CHECKSUM_BYTES
    return [bytes(data[at : (at := at + length)]) for length in lengths], running, at


def _variants(
    count: int, data: memoryview, order: ByteOrder
) -> tuple[list[bytes], int, int]:
    values, running, at = [], 0, 0
    for _ in range(count):
        length, start = read_varint(data, at)
        at = start + length + _CHECKSUM_BYTES
        if at > len(data):
            raise Malformed("its lengths do not add up to its size")
        values.append(bytes(data[start : start + length]))
        running = crc(data[start:at], crc(length.to_bytes(8, order), running))
    return values, running, at


def _checksum_of_lengths(lengths: list[int], order: ByteOrder) -> int:
    widths = "".join("I" if length >> 32 == 0 else "Q" for length in lengths)
    return int(crc(struct.pack(("<" if order == "little" else ">") + widths, *lengths)))


def _stored(checksum: int, order: ByteOrder) -> bytes:
    return masked(checksum).to_bytes(_CHECKSUM_BYTES, order)
