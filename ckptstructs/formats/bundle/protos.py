"""The protocol buffers of the format, with just the fields that are used here.

They are declared in a pool of their own, since TensorFlow's would collide with them.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ckptstructs.formats.bundle.wire import Bytes, Malformed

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
Header, Shape, Slice, Entry, Tensor, Graph, State = (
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
