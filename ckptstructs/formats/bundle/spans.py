"""Reads runs of bytes from one data file, and checksums them while they are in the cache."""

from collections.abc import Iterator, Sequence

from ckptstructs.formats.bundle.wire import crc, masked
from ckptstructs.storage.store import ReadableFile

# Small enough to stay in the processor's cache between the read and the checksum.
_CHUNK_BYTES = 1 << 20


# An offset, a size, and the memory to read those bytes into, or None only to check them.
Span = tuple[int, int, memoryview | None]


def checksums(file: ReadableFile, spans: Sequence[Span]) -> list[int | None]:
    """Reads the spans. Gives the masked checksum of each, or None if the file ends in it."""
    running = [0] * len(spans)
    cut_short = set()
    for offset, owners, buffers in _reads(spans):
        if not file.read_into(buffers, offset):
            cut_short.update(owners)
        for owner, buffer in zip(owners, buffers, strict=True):
            running[owner] = crc(buffer, running[owner])
    return [None if n in cut_short else masked(sum) for n, sum in enumerate(running)]


def _reads(spans: Sequence[Span]) -> Iterator[tuple[int, list[int], list[memoryview]]]:
    """Cuts large spans into chunks, and joins small ones that follow each other.

    Yields the offset of each read, its buffers, and the span that each is part of.
    """
    unkept = any(target is None for _, _, target in spans)
    scratch = memoryview(bytearray(_CHUNK_BYTES if unkept else 0))
    start = filled = 0
    owners: list[int] = []
    buffers: list[memoryview] = []
    for owner, (offset, size, target) in enumerate(spans):
        if target and offset == start + filled and filled + size <= _CHUNK_BYTES:
            owners.append(owner)  # As below, but quicker for thousands of small ones.
            buffers.append(target)
            filled += size
            continue
        for at in range(0, size, _CHUNK_BYTES):
            length = size if size <= _CHUNK_BYTES else min(size - at, _CHUNK_BYTES)
            if offset + at != start + filled or filled + length > _CHUNK_BYTES:
                yield start, owners, buffers
                start, filled, owners, buffers = offset + at, 0, [], []
            owners.append(owner)
            if target is None:
                buffers.append(scratch[filled : filled + length])
            else:
                buffers.append(target if length == size else target[at : at + length])
            filled += length
    yield start, owners, buffers
