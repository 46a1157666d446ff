"""Tells a file's weights from its counters, its plain state and what gives them meaning."""

import enum

from ckptstructs.formats.bundle import old_files
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import keras_names
from ckptstructs.graph.dtypes import Sort, Spec
from ckptstructs.graph.nodes import DESCRIPTION, PACKED, Node, OptimizerNode, StoredNode
from ckptstructs.graph.schemes import ASSETS
from ckptstructs.graph.traversal import reach


class Role(enum.Enum):
    WEIGHT = enum.auto()
    # Weights can be compared only among files that agree on this.
    MEANING = enum.auto()
    # Anything else: a counter, a seed, or plain state.
    PROGRESS = enum.auto()


def roles_in(file: WeightsFile, root: Node) -> dict[str, Role]:
    """Gives each tensor its role, by key.

    Arrays in plain state are the weights of a file that has no others.
    """
    nodes = reach(root)
    counters = [node for node in nodes if old_files.is_metric(node)]
    optimizers = [node for node in nodes if isinstance(node, OptimizerNode)]
    required = set(reach(root, counters + optimizers, lambda *_: False))
    not_plain = set(reach(root, counters, lambda node, edge: edge not in node.lenient))
    slots = {slot for optimizer in optimizers for slot in optimizer.slots.values()}
    stored = [node for node in reach(root, counters) if isinstance(node, StoredNode)]
    found = dict.fromkeys(file.tensors, Role.PROGRESS)
    for node in filter(not_plain.__contains__, stored):
        for suffix, key in node.keys.items():
            spec = file.tensors[key]
            if _gives_meaning(node, suffix) or (node in required and _are_codes(spec)):
                found[key] = Role.MEANING
            elif _is_float(spec) and (spec.shape or node in required or node in slots):
                found[key] = Role.WEIGHT
    if Role.WEIGHT not in found.values():
        for node in stored:
            found |= dict.fromkeys(_float_arrays(file, node), Role.WEIGHT)
    return found


def _is_float(spec: Spec) -> bool:
    return spec.dtype.sort in (Sort.FLOAT, Sort.COMPLEX)


def _are_codes(spec: Spec) -> bool:
    """Whether these are quantized weights."""
    is_narrow = spec.dtype.width == 1 and spec.dtype.sort in (Sort.INTEGER, Sort.FLOAT)
    return bool(spec.shape) and (is_narrow or spec.dtype.sort is Sort.QUANTIZED)


def _gives_meaning(node: StoredNode, suffix: str) -> bool:
    """Whether it says which row of a table stands for which word or range."""
    is_learned = not {*keras_names.LEARNED, ASSETS}.isdisjoint(node.path.split("/"))
    return is_learned or suffix == "-keys"


def _float_arrays(file: WeightsFile, node: StoredNode) -> list[str]:
    """The keys of the float arrays in a plain state.

    Of nested state, only a list counts: the rest is an object's, or a queue.
    """
    description = node.keys.get(DESCRIPTION)
    if description and not file.read_text(description).startswith(b"["):
        return []
    specs = {key: file.tensors[key] for key in node.keys.values()}
    if PACKED in node.keys:
        return [node.keys[PACKED]] if any(map(_is_float, specs.values())) else []
    # A Python float is stored as one float64.
    return [
        key
        for key, spec in specs.items()
        if _is_float(spec) and (spec.shape or spec.dtype.name != "float64")
    ]
