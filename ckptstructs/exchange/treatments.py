"""Tells a file's weights from its counters, its plain state and what gives them meaning."""

import enum

from ckptstructs.formats.bundle import old_files
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import keras_names
from ckptstructs.graph.dtypes import Sort, Spec
from ckptstructs.graph.nodes import PACKED, Node, OptimizerNode, StoredNode
from ckptstructs.graph.roles import PLAIN, Role
from ckptstructs.graph.schemes import ASSETS
from ckptstructs.graph.traversal import is_firm, reach

_PLAIN = PLAIN | {Role.OBJECT}


class Treatment(enum.Enum):
    WEIGHT = enum.auto()
    # Weights can be compared only among files that agree on this.
    MEANING = enum.auto()
    # Anything else: a counter, a seed, or plain state.
    PROGRESS = enum.auto()


def treatments_in(file: WeightsFile, root: Node) -> dict[str, Treatment]:
    """Gives each tensor its treatment, by key.

    Arrays in plain state are the weights of a file that has no others.
    """
    nodes = reach(root)
    counters = [node for node in nodes if old_files.is_metric(node)]
    optimizers = [node for node in nodes if isinstance(node, OptimizerNode)]
    required = set(reach(root, counters + optimizers, is_firm))
    not_plain = set(reach(root, counters, lambda node: node.role not in _PLAIN))
    slots = {slot for optimizer in optimizers for slot in optimizer.slots.values()}
    stored = [node for node in reach(root, counters) if isinstance(node, StoredNode)]
    found = dict.fromkeys(file.tensors, Treatment.PROGRESS)
    for node in filter(not_plain.__contains__, stored):
        for suffix, key in node.keys.items():
            spec = file.tensors[key]
            if _gives_meaning(node, suffix) or (node in required and _are_codes(spec)):
                found[key] = Treatment.MEANING
            elif _is_float(spec) and (spec.shape or node in required or node in slots):
                found[key] = Treatment.WEIGHT
    if Treatment.WEIGHT not in found.values():
        for node in stored:
            found |= dict.fromkeys(_float_arrays(file, node), Treatment.WEIGHT)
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

    An object's own state does not count, and nor does a log of scalars.
    """
    floats = [key for key in node.keys.values() if _is_float(file.tensors[key])]
    if node.role is not Role.ARRAY or not floats:
        return []
    return [node.keys[PACKED]] if PACKED in node.keys else floats
