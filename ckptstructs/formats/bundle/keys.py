"""The names in a checkpoint's object graph, and the keys that are made from them."""

from collections.abc import Mapping

FORMAT_VERSION = 3
GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
# JSON with what TensorFlow's graph has no field for. Stock readers pass it over.
NOTES_KEY = "_CKPTSTRUCTS_NOTES"
# JSON, if state differs among the processes that saved: their `count`, and the chief's
# `keys` for that state. The others have theirs under `of_process`.
PROCESSES_KEY = "_CKPTSTRUCTS_PROCESSES"
# The attribute that holds a variable's value.
VALUE = "VARIABLE_VALUE"
# What ends the key of a variable. The arrays of nested state have paths after it.
VALUE_END = f"/.ATTRIBUTES/{VALUE}"
# Slots hang from this child of an optimizer. On the optimizer itself, they would make
# Keras 2's `load_weights` take it for a legacy one, and raise.
SLOTS_EDGE = "slots"


def of_process(rank: int, key: str) -> str:
    return f"_CKPTSTRUCTS_PROCESS/{rank}/{key}"


def attribute_of(by_suffix: Mapping[str, str]) -> str:
    """TensorFlow's name for the values under these keys, such as `table`."""
    stems = {key.removesuffix(suffix) for suffix, key in by_suffix.items()}
    _, found, attribute = min(stems).rpartition("/.ATTRIBUTES/")
    return attribute if found and len(stems) == 1 else VALUE


def edge_name(key: str) -> str:
    """`key`, unless TensorFlow would mistake its end for the end of a whole path."""
    return key + "_" if key.rstrip("_").endswith(".ATTRIBUTES") else key


def key_of_edge(name: str) -> str:
    return name.removesuffix("_") if name.rstrip("_").endswith(".ATTRIBUTES") else name


def escape(edge: str) -> str:
    """Escapes an edge's name for a key, as TensorFlow does."""
    return edge.replace(".", "..").replace("/", ".S")
