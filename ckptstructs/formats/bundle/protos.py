"""TensorFlow's messages, and the types and shapes that they give."""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ckptstructs.errors import CheckpointError
from ckptstructs.formats.bundle.wire import Bytes, Malformed
from ckptstructs.graph import dtypes
from ckptstructs.graph.dtypes import DType, Shape, Spec

Message = Any  # The classes are made at run time.

# Each field's number, name and type. `*` marks one that is repeated, and `?` one whose
# absence differs from zero.
_MESSAGES = {
    "Version": "1 producer int32, 2 min_consumer int32",
    "Header": "1 num_shards int32, 2 endianness int32, 3 version Version",
    "Dimension": "1 size int64",
    "Shape": "2 dim *Dimension, 3 unknown_rank bool",
    "Extent": "1 start int64, 2 length ?int64",
    "Slice": "1 extent *Extent",
    # Shapes and slices stay encoded, so that each is parsed once, however many tensors have it.
    "Entry": "1 dtype int32, 2 shape ?bytes, 3 shard_id int32, 4 offset int64, "
    "5 size int64, 6 crc32c fixed32, 7 slices *bytes",
    "Tensor": "1 dtype int32, 2 shape bytes, 4 content bytes, 8 strings *bytes",
    "Edge": "1 node_id int32, 2 local_name string",
    "Attribute": "1 name string, 2 full_name string, 3 checkpoint_key string",
    "Slot": "1 variable_id int32, 2 name string, 3 slot_id int32",
    "Object": "1 children *Edge, 2 attributes *Attribute, 3 slots *Slot",
    "Graph": "1 nodes *Object",
    "State": "1 model_checkpoint_path string, 2 all_model_checkpoint_paths *string",
}
# The most memory that parsing can take, for each byte of a message.
_EXPANSION = 64


def _declare() -> dict[str, Message]:
    file = descriptor_pb2.FileDescriptorProto(name="bundle.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field_name, kind in map(str.split, fields.split(",")):
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if "*" in kind else field.LABEL_OPTIONAL
            if "?" in kind:
                field.oneof_index = len(message.oneof_decl)
                message.oneof_decl.add(name=f"has_{field_name}")
            if (kind := kind.lstrip("*?")) in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    found = map(pool.FindMessageTypeByName, _MESSAGES)
    return {message.name: message_factory.GetMessageClass(message) for message in found}


# All are kept: older versions of protobuf crash once an inner message's class is freed.
_CLASSES = _declare()
Header, _Shape, Slice, Entry, Tensor, Graph, State = (
    _CLASSES[name]
    for name in ("Header", "Shape", "Slice", "Entry", "Tensor", "Graph", "State")
)


def parse(message: Message, data: Bytes) -> Message:
    try:
        return message.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        # Older versions of protobuf report a lack of memory in the same way. Then
        # this raises MemoryError. It only reserves the pages, and touches none.
        bytes(len(data) * _EXPANSION)
        raise Malformed("a record cannot be parsed") from None


# In the order of TensorFlow's numbers for them, from 1.
_NAMES = """
    float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8
    qint32 bfloat16 qint16 quint16 uint16 complex128 float16 resource variant uint32
    uint64 float8_e5m2 float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz
    int4 uint4 int2 uint2 float4_e2m1fn
    """.split()  # noqa: SIM905
_NUMBERS = {name: number for number, name in enumerate(_NAMES, 1) if name != "resource"}
_MOST_DIMENSIONS = 254


def is_storable(dtype: DType) -> bool:
    return dtype.name in _NUMBERS


@functools.lru_cache(maxsize=4096)
def encode(dtype: DType, shape: Shape) -> tuple[int, bytes]:
    if not is_storable(dtype):
        raise CheckpointError(f"A checkpoint cannot hold values of type {dtype.name}.")
    message = _Shape(dim=[{"size": size} for size in shape])
    return _NUMBERS[dtype.name], message.SerializeToString()


@functools.lru_cache(maxsize=4096)
def decode(number: int, encoded_shape: bytes) -> Spec:
    """Reads an entry's type and shape.

    A number from a later TensorFlow is no damage. It gives an opaque type.
    """
    message = parse(_Shape, encoded_shape)
    if number < 1 or message.unknown_rank or len(message.dim) > _MOST_DIMENSIONS:
        raise Malformed("a tensor has no type, or no shape")
    shape = tuple(dimension.size for dimension in message.dim)
    if min(shape, default=0) < 0:
        raise Malformed("a tensor has a negative size")
    name = _NAMES[number - 1] if number <= len(_NAMES) else f"type {number}"
    return Spec(dtypes.named(name), shape)
