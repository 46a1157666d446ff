"""The small encodings that a bundle is made of: varints and masked checksums."""

import functools

from fastcrc import crc32

Bytes = bytes | bytearray | memoryview

crc = crc32.iscsi  # CRC32C. A second argument is the checksum of the bytes before.


class Malformed(Exception):
    """Bytes were read, and are wrong. The reader adds which file and which tensor."""


def masked(checksum: int) -> int:
    """The form in which checksums are stored, since they may be checksummed in turn."""
    return (((checksum >> 15) | (checksum << 17)) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(maxsize=1024)
def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def read_varint(data: Bytes, at: int) -> tuple[int, int]:
    """The number at `at`, and the position after it."""
    number = shift = 0
    while at < len(data) and shift < 64:
        byte = data[at]
        number |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if byte < 0x80:
            return number, at
    raise Malformed("a number does not end")
