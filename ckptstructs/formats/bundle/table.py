"""The sorted table of keys and values that an index file is: LevelDB's table format.

Data blocks come first, then an empty block, a block that lists the data blocks, and a
footer that points to those two. Each block ends in a compression byte and a checksum.
"""

import struct
from collections.abc import Iterable, Iterator

from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle.wire import Malformed, crc, masked, read_varint, varint

# For the file, and for what it grows to once its keys and blocks are expanded.
MAX_BYTES = 1 << 30
MAX_ROWS = 4_000_000

MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_BYTES = 48
_TRAILER = struct.Struct("<BI")
_PLAIN, _SNAPPY = 0, 1
_BLOCK_BYTES = 256 << 10
_AFTER_ALL_KEYS = b"\xff"  # No text has this byte.

Row = tuple[bytes, bytes]


def check_size(size: int, rows: int = 0) -> None:
    if size > MAX_BYTES or rows > MAX_ROWS:
        raise CheckpointError(
            f"The checkpoint's index has over {MAX_ROWS:,} entries or {MAX_BYTES:,} "
            "bytes, which are the limits."
        )


def encode(rows: Iterable[Row]) -> bytes:
    """Makes an index file. `rows` must be in the order of their keys."""
    file, listing = bytearray(), []
    block: list[Row] = []
    size = 0
    for row in rows:
        if size > _BLOCK_BYTES:
            listing.append((block[-1][0], _append_block(file, block)))
            block, size = [], 0
        block.append(row)
        size += len(row[0]) + len(row[1])
    listing.append((_AFTER_ALL_KEYS, _append_block(file, block)))
    footer = _append_block(file, []) + _append_block(file, listing)
    return bytes(file + footer.ljust(_FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC)


def _append_block(file: bytearray, rows: list[Row]) -> bytes:
    """Returns the block's handle. No key shares a prefix, so any row can start a search."""
    block, starts = bytearray(), []
    for key, value in rows:
        starts.append(len(block))
        block += b"\0%b%b%b%b" % (varint(len(key)), varint(len(value)), key, value)
    starts = starts or [0]
    block += struct.pack(f"<{len(starts) + 1}I", *starts, len(starts))
    handle = varint(len(file)) + varint(len(block))
    file += block + _TRAILER.pack(_PLAIN, masked(crc(bytes([_PLAIN]), crc(block))))
    return handle


def decode(file: bytes) -> Iterator[Row]:
    """Yields every row, or raises: a damaged block never just shortens the table."""
    if len(file) < _FOOTER_BYTES or not file.endswith(MAGIC):
        raise Malformed("it does not end as an index does")
    footer = file[-_FOOTER_BYTES:]
    end_of_data, _, at = _handle(footer, 0)
    offset, size, _ = _handle(footer, at)
    position = expanded = count = 0
    previous = None
    for _, handle in _rows(_block(file, offset, size, 0), 0):
        offset, size, _ = _handle(handle, 0)
        if offset != position:
            raise Malformed("its blocks do not follow each other")
        position += size + _TRAILER.size
        block = _block(file, offset, size, expanded)
        for key, value in _rows(block, expanded):
            if previous is not None and key <= previous:
                raise Malformed("its keys are out of order")
            previous = key
            expanded += len(key) + len(value)
            count += 1
            if count > MAX_ROWS:
                check_size(expanded, count)
            yield key, value
    if position != end_of_data:
        raise Malformed("some of its blocks are not listed")


def _handle(data: bytes, at: int) -> tuple[int, int, int]:
    offset, at = read_varint(data, at)
    size, at = read_varint(data, at)
    return offset, size, at


def _block(file: bytes, offset: int, size: int, expanded: int) -> bytes:
    end = offset + size
    if end + _TRAILER.size > len(file) - _FOOTER_BYTES:
        raise Malformed("a block lies outside the file")
    compression, checksum = _TRAILER.unpack_from(file, end)
    if masked(crc(memoryview(file)[offset : end + 1])) != checksum:
        raise Malformed("a block's checksum is wrong")
    block = file[offset:end]
    if compression == _PLAIN:
        return block
    if compression != _SNAPPY:
        raise Malformed("a block's compression is unknown")
    import cramjam  # Here, since only early versions of TensorFlow compressed.

    check_size(expanded + read_varint(block, 0)[0])
    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError:
        raise Malformed("a block cannot be decompressed") from None


def _rows(block: bytes, expanded: int) -> Iterator[Row]:
    """The rows of a block. Each key is some bytes of the one before, and then its own."""
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    if end < 0:
        raise Malformed("a block is too short")
    at, key = 0, b""
    while at < end:
        shared, own, size = block[at : at + 3]
        if (shared | own | size) < 0x80:  # Nearly always, and far quicker.
            at += 3
        else:
            shared, at = read_varint(block, at)
            own, size, at = _handle(block, at)
        middle, after = at + own, at + own + size
        if shared > len(key) or after > end:
            raise Malformed("a row runs past its block")
        expanded += shared + own + size
        if expanded > MAX_BYTES:
            check_size(expanded)
        key, at = key[:shared] + block[at:middle], after
        yield key, block[middle:after]
