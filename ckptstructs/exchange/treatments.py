"""Tells a file's weights from its counters, its generators and what gives weights meaning."""

import enum
from collections.abc import Iterator
from typing import Any

from ckptstructs.errors import ArgumentError
from ckptstructs.formats.bundle import old_files
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import dtypes, keras_names
from ckptstructs.graph.dtypes import Sort, Spec
from ckptstructs.graph.nodes import PACKED, Node, OptimizerNode, StoredNode
from ckptstructs.graph.roles import Role
from ckptstructs.graph.schemes import ASSETS
from ckptstructs.graph.traversal import is_firm, reachable

_FOLLOW_PROGRESS = (Role.SEED, Role.RNN_STATE, Role.METRIC)
# The bare states of JAX's keys, NumPy's Mersenne Twister, and torch's generator on a CPU.
_GENERATORS = {("uint32", (2,)), ("uint32", (624,)), ("uint8", (5056,))}


class Treatment(enum.Enum):
    WEIGHT = enum.auto()
    # Weights can be compared only among files that agree on this.
    MEANING = enum.auto()
    # Anything else: a counter, a seed, a log, or a plain number.
    PROGRESS = enum.auto()


def treatments_in(file: WeightsFile, root: Node) -> dict[str, Treatment]:
    """Gives each tensor its treatment, by key."""
    nodes = reachable(root)
    passed = [n for n in nodes if old_files.is_metric(n) or n.role in _FOLLOW_PROGRESS]
    passed += [
        node for node in nodes if node.role is Role.FIT and isinstance(node, StoredNode)
    ]
    optimizers = [node for node in nodes if isinstance(node, OptimizerNode)]
    required = set(reachable(root, passed + optimizers, is_firm))
    slots = {slot for optimizer in optimizers for slot in optimizer.slots.values()}
    found = dict.fromkeys(file.tensors, Treatment.PROGRESS)
    for node in reachable(root, passed):
        if not isinstance(node, StoredNode):
            continue
        if node.describe:
            found |= _of_nested_state(node)
        is_weight = node in required or node in slots or node.role is Role.ARRAY
        is_key = "key" in str((node.form or {}).get("of", ""))
        for suffix, key in node.keys.items():
            if _gives_meaning(node, suffix):
                found[key] = Treatment.MEANING
            elif not (node.describe or is_key):
                found[key] = _of_array(file.tensors[key], is_weight=is_weight)
    return found


def _of_array(spec: Spec, *, is_weight: bool) -> Treatment:
    """How an array is averaged. With `is_weight`, even a single float counts as a weight."""
    dtype, is_single = spec.dtype, spec.size == spec.dtype.width
    if dtype.holds_bytes or (dtype.name, spec.shape) in _GENERATORS:
        return Treatment.PROGRESS
    if dtype.sort in (Sort.FLOAT, Sort.COMPLEX) and dtype.width > 1:
        return Treatment.WEIGHT if spec.shape or is_weight else Treatment.PROGRESS
    # What is left are the codes of quantized weights, masks and indexes.
    return Treatment.PROGRESS if is_single else Treatment.MEANING


def _gives_meaning(node: StoredNode, suffix: str) -> bool:
    """Whether it says which row of a table stands for which word, or a slot for which weight."""
    is_learned = not {*keras_names.LEARNED, ASSETS}.isdisjoint(node.path.split("/"))
    return is_learned or suffix in ("-keys", "-parameters", "-class")


def _of_nested_state(node: StoredNode) -> dict[str, Treatment]:
    assert node.describe
    described, found = node.describe(), {}
    # An object whose whole state is one array of bytes is a generator.
    if isinstance(described, dict) and described.get("dtype") == "uint8":
        is_generator = node.role is Role.OBJECT and described.get("shape") in (
            [16],
            [5056],
        )
        described = None if is_generator else described
    # The single floats of a torch optimizer are its counts of steps, and its rates.
    has_counts = "/state/" in str(list(node.keys)) and "param_groups" in node.members
    for array in _arrays_in(described, is_of_an_optimizer=has_counts):
        spec = Spec(dtypes.named(array["dtype"]), tuple(array["shape"]))
        treatment = _of_array(
            spec, is_weight=not has_counts and node.role is not Role.VALUE
        )
        if "key" in array:
            found[node.keys[array["key"]]] = treatment
        elif "span" in array and treatment is Treatment.WEIGHT:
            raise ArgumentError(
                f"Cannot average {node.shown}: state with over 1,000 arrays is stored as "
                "one. Save the arrays in a dict of the root."
            )
        elif "span" in array and treatment is Treatment.MEANING:
            found[node.keys[PACKED]] = treatment
    return found


def _arrays_in(described: Any, *, is_of_an_optimizer: bool) -> Iterator[dict[str, Any]]:
    """The arrays of nested state, less those of generators, buffers, logs and gradients."""
    pending = [described]
    for value in pending:
        if isinstance(value, list):
            if not (is_of_an_optimizer and value[:1] == ["gradients"]):
                pending += value
        elif not isinstance(value, dict) or value.get("type") in ("deque", "scalar"):
            continue
        elif value.get("type") == "array":
            if "dtype" in value and "key" not in str(value.get("of")):
                yield value
        elif not any(
            isinstance(item, list) and item[:1] == ["bit_generator"]
            for item in value.get("items", ())
        ):
            pending += value.values()
