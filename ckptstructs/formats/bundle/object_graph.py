"""Reads TensorFlow's object graph from a file, within the limits on its size."""

from collections.abc import Iterator

from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle import protos
from ckptstructs.formats.bundle.keys import GRAPH_KEY
from ckptstructs.formats.bundle.wire import Malformed, read_varint
from ckptstructs.formats.weights_file import Described
from ckptstructs.graph.nodes import MAX_NODES, check_count

MAX_EDGES = 5 * MAX_NODES
# An empty object or edge takes this much of the file, and far more once it is parsed.
_LEAST_BYTES = 2
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def is_name_based(file: Described) -> bool:
    return GRAPH_KEY not in file.tensors and not any(
        "/.ATTRIBUTES/" in key for key in file.tensors
    )


def read(file: Described, message: protos.Message = protos.Graph) -> protos.Message:
    if is_name_based(file):
        raise CheckpointError(
            f"{file.name} has no object graph: it is name-based, or not a TensorFlow "
            "checkpoint. load_weights and read_weights read it all the same."
        )
    if GRAPH_KEY not in file.tensors:
        raise file.damaged("its index has lost the object graph")
    check_count(len(file.tensors))
    encoded = file.read_text(GRAPH_KEY)
    try:
        _check_counts(memoryview(encoded))
        return protos.parse(message, encoded)
    except Malformed:
        raise file.damaged("its object graph cannot be parsed") from None


def _check_counts(encoded: memoryview) -> None:
    if len(encoded) <= _LEAST_BYTES * MAX_NODES:
        return
    edges = 0
    for count, node in enumerate(_fields(encoded), 1):
        check_count(count)
        for _ in _fields(node) if len(encoded) > _LEAST_BYTES * MAX_EDGES else ():
            edges += 1
            if edges > MAX_EDGES:
                raise CheckpointError(
                    f"There are over {MAX_EDGES:,} edges, which is the limit."
                )


def _fields(message: memoryview) -> Iterator[memoryview]:
    """The content of each field that is a message or text."""
    at = 0
    while at < len(message):
        tag, at = read_varint(message, at)
        if tag & 7 in _FIXED_WIDTHS:
            at += _FIXED_WIDTHS[tag & 7]
        elif tag & 7 == _VARINT:
            _, at = read_varint(message, at)
        elif tag & 7 == _DELIMITED:
            size, at = read_varint(message, at)
            yield message[at : (at := at + size)]
        else:
            raise Malformed("a field has no known type")
