"""What `audit` tells the user: each problem, and its remedy in their own names."""

import dataclasses
from typing import Any, NamedTuple

from ckptstructs.adapters.keras.classes import (
    generation_of,
    is_config,
    is_raw_variable,
)
from ckptstructs.adapters.tensorflow.handlers import TRACKABLES
from ckptstructs.adapters.torch.modules import MODULES
from ckptstructs.live.handlers import Handler
from ckptstructs.live.leaves import ArrayLeaf
from ckptstructs.live.structures import Structure

UNTRAINED = "it would not be trained"
UNLISTED = "trainable_variables leaves it out"
UNSAVED = "the model's own save_weights would drop it"


class Part(NamedTuple):
    """A live object, and where it was found."""

    path: str
    value: Any
    handler: Handler


@dataclasses.dataclass(frozen=True)
class Finding:
    """One place where Keras would lose something.

    Attributes:
        path: Where it is, such as `blocks/0/heads`.
        problem: What would happen to it.
        remedy: What to change.
    """

    path: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.path}: {self.problem} {self.remedy}"


def other_keras(attribute: str, owner: Part, node: Part) -> Finding:
    return Finding(
        node.path,
        f"This {type(node.value).__name__} is of Keras {generation_of(node.value)} and its "
        f"owner of Keras {generation_of(owner.value)}, so it is neither trained nor saved.",
        f"Make {_source(attribute)} with the same Keras as its owner. Containers "
        "follow tf.keras, which TF_USE_LEGACY_KERAS=1 turns to Keras 2.",
    )


def lost(attribute: str, chain: list[Part], faults: list[str]) -> Finding:
    """Words the finding for state that Keras loses.

    `chain` leads from the attribute to the layer or tensor that has the `faults`.
    """
    top, end, source = chain[0], chain[-1], _source(attribute)
    is_raw = is_raw_variable(end.value)
    trackable = next((node for node in chain if node.handler is TRACKABLES), None)
    remedy = _use_containers(attribute, chain)
    if UNLISTED in faults:
        culprit, cause = top, "A tf.Module does not look inside Keras 3's layers"
    elif trackable:
        culprit = trackable
        cause = f"Keras does not see this {type(trackable.value).__name__}"
    elif config := next((node for node in chain if is_config(node.value)), None):
        culprit = end
        cause = f"Keras does not look for variables in a {type(config.value).__name__}"
        remedy = "Make it with the model's add_weight(...), and pass that in."
    elif end.handler is MODULES:
        culprit, cause = end, "Keras does not see a torch module in a list or dict"
    elif type(end.value) is ArrayLeaf:
        culprit, cause = end, "Keras does not see a torch parameter or buffer"
        remedy = f"Make {source} with self.add_weight(...)."
    elif is_raw:
        culprit, cause = end, "Keras does not see a raw tf.Variable"
        if end is top:
            remedy = f"Make {source} with self.add_weight(...), or hold it in a ckptstructs.List."
    elif faults == [UNSAVED] and attribute.startswith("_"):
        culprit, cause = top, f"Keras 3 takes the name {attribute} for its own"
        remedy = f"Rename {source}, or save with ckptstructs.save_weights."
    elif end is top:
        culprit, cause = top, "Keras has lost track of this"
    else:
        culprit = chain[-2]
        plain = [cls for cls in (list, dict) if isinstance(culprit.value, cls)]
        name = (*plain, type(culprit.value))[0].__name__
        cause = f"Keras does not follow what was put in this {name}"
    return Finding(culprit.path, f"{cause}, so {' and '.join(faults)}.", remedy)


def unsaved_schedule(schedule: Part) -> Finding:
    return Finding(
        schedule.path,
        f"Keras does not look for variables in a {type(schedule.value).__name__}, so {UNSAVED}.",
        "Save with ckptstructs.save_weights.",
    )


def swappable_dict(attribute: str, chain: list[Part]) -> Finding:
    return Finding(
        chain[-1].path,
        "The model's own save_weights stores this dict by position, so another key "
        "order would load weights into the wrong entries.",
        _use_containers(attribute, chain),
    )


def swappable_container(node: Part, siblings: list[str]) -> Finding:
    return Finding(
        node.path,
        "The model's own save_weights stores this container by the order of the "
        "assignments, so reordering those would swap it with its like.",
        f"Keep {' and '.join(map(_source, siblings))} in one ckptstructs.Mapping, or "
        "save with ckptstructs.save_weights.",
    )


def _use_containers(attribute: str, chain: list[Part]) -> str:
    top, source = chain[0], _source(attribute)
    if not isinstance(top.handler, Structure):
        return f"Hold it in a container: {source} = ckptstructs.List([...])."
    container = (
        "Mapping"
        if top.handler.is_keyed and not isinstance(top.value, tuple)
        else "List"
    )
    is_nested = any(isinstance(node.handler, Structure) for node in chain[1:])
    inside = (
        ", and each list or dict inside it a List or Mapping too" if is_nested else ""
    )
    return f"Make {source} a ckptstructs.{container}{inside}."


def _source(attribute: str) -> str:
    return (
        f"self.{attribute}"
        if attribute.isidentifier()
        else f"the attribute {attribute!r}"
    )
