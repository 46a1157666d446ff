"""Keras 2's `.h5` files, of a whole model or of its weights."""

import contextlib
import json
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from ckptstructs.formats.foreign import keras_config, trees
from ckptstructs.formats.foreign.base import ForeignFile
from ckptstructs.formats.foreign.hdf5 import Contents
from ckptstructs.formats.foreign.old_layouts import Named, OldLayouts
from ckptstructs.formats.weights_file import FileGraph
from ckptstructs.graph import dtypes, keras_names, labels, paths
from ckptstructs.graph.dtypes import Spec
from ckptstructs.graph.nodes import (
    LayerNode,
    Node,
    OptimizerNode,
    StackNode,
    StoredNode,
)
from ckptstructs.graph.roles import Role
from ckptstructs.graph.schemes import Scheme

_OPTIMIZER, _OWN = "optimizer_weights", "top_level_model_weights"
_LEARNING_RATE = "training_config/learning_rate"
_COUNTERS = ("iter", "iteration", "iterations")
_SLOTS = {"velocity": "rms", "average_gradient": "mg"}
# A weight's name, cut at its slashes, and its node.
_Weights = list[tuple[list[str], StoredNode]]


def is_one(contents: Contents) -> bool:
    return _weights_group(contents) is not None


def _weights_group(contents: Contents) -> str | None:
    for group in ("", "model_weights"):
        is_there = not group or group in contents.groups
        if is_there and contents.texts(group, "layer_names") is not None:
            return group
    return None


class Keras2Layout:
    def __init__(self, file: ForeignFile, contents: Contents) -> None:
        self._file, self._contents = file, contents
        self._top = _weights_group(contents) or ""
        self._families: Collection[str] = ()
        self._by_name: dict[str, list[StoredNode]] = {}
        training = self._json("training_config")
        self._algorithm = rate = None
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            optimizer = training["optimizer_config"]
            self._algorithm = str(optimizer["class_name"]).rpartition(">")[2]
            rate = optimizer["config"].get(
                "learning_rate", optimizer["config"].get("lr")
            )
        if isinstance(rate, float) and _OPTIMIZER in contents.groups:
            spec = Spec(dtypes.named("float32"), ())
            file.add(_LEARNING_RATE, spec, lambda: np.array(rate, "float32"))
        version = contents.text("", "keras_version") or "1"
        self._old = OldLayouts(
            file,
            is_keras_1=version[0] == "1",
            is_theano=contents.text("", "backend") == "theano",
        )
        self._config = self._json("model_config")
        self._layers = {
            name: self._old.modernised(
                self._listed(self._above + name), self._is_convolution
            )
            for name in contents.texts(self._top, "layer_names") or []
        }

    @property
    def _above(self) -> str:
        return f"{self._top}/" if self._top else ""

    def _is_convolution(self, parts: list[str]) -> bool:
        """Whether a kernel of three axes or more is a convolution's. Only a config is sure."""
        classes = {name: cls for name, cls, _ in keras_config.layers_in(self._config)}
        cls = next(filter(None, map(classes.get, reversed(parts))), None)
        return (
            cls.startswith(("Conv", "Time", "Bidi"))
            if cls
            else "locally" not in parts[0]
        )

    def _json(self, name: str) -> Any:
        text = self._contents.text("", name)
        with self._file.parsing(name):
            return text and json.loads(text)

    def graph(self, layer_classes: Collection[str]) -> FileGraph:
        self._families, self._by_name = trees.families_of(layer_classes), {}
        above = self._above
        groups = {name: self._nodes(named) for name, named in self._layers.items()}
        root = StackNode()
        if above + _OWN in self._contents.groups:
            for parts, node in self._nodes(self._listed(above + _OWN)):
                trees.insert(root, parts[-1:], node, ())
        has_optimizer = _OPTIMIZER in self._contents.groups
        listed = self._nodes(self._listed(_OPTIMIZER)) if has_optimizer else []
        tied = self._tied_optimizer(listed)
        if listed:
            root.children["optimizer"] = tied or self._loose_optimizer(listed)
            root.children["optimizer"].role = Role.COMPILED
        self._fill_stack(root, groups, self._config)

        return FileGraph(
            root, scheme=Scheme.KERAS_2, has_loose_slots=bool(listed and not tied)
        )

    def _listed(self, group: str) -> Named:
        found = []
        for name in self._contents.texts(group, "weight_names") or ():
            key = "/".join(filter(None, f"{group}/{name}".split("/")))
            if key not in self._file.tensors:
                raise self._file.damaged(f"it has lost {paths.printable(key)}")
            found.append((re.sub(r":\d+$", "", name).split("/"), key))
        return found

    def _nodes(self, named: Named) -> _Weights:
        found, tensors = [], self._file.tensors
        for parts, key in named:
            node = trees.stored(key, tensors)
            layouts = self._old.by_class.get(key, {})
            node.by_class = {
                n: trees.stored(other, tensors) for n, other in layouts.items()
            }
            self._by_name.setdefault("/".join(parts), []).append(node)
            found.append((parts, node))
        return found

    def _fill_stack(
        self, model: StackNode, groups: dict[str, _Weights], config: Any
    ) -> None:
        entries = {entry.name: entry for entry in keras_config.entries(config)}
        layers = {
            name: self._layer(name, weights, entries.get(name))
            for name, weights in groups.items()
        }
        trees.stack(model, layers.values())
        if all(name in entries for name, weights in groups.items() if weights):
            model.wiring = keras_config.wiring(config, layers)

    def _layer(
        self, name: str, weights: _Weights, entry: keras_config.Entry | None
    ) -> LayerNode:
        node = LayerNode()
        if entry and (groups := _shared_out(weights, entry.whole)):
            node = StackNode()
            self._fill_stack(node, groups, entry.whole)
        else:
            for position, (parts, stored) in enumerate(weights):
                stored.facts = {"position": position}
                names = _under(name, parts) or parts
                if _is_taken(node, names):  # A second layer of the same name.
                    names = [*names[:-1], f"{names[-1]}:{len(node.children)}", *parts]
                trees.insert(node, names, stored, self._families)
        own = {labels.family_of(entry.cls), "input"} if entry else self._families
        node.label = trees.label(name, own)
        return node

    def _loose_optimizer(self, listed: _Weights) -> Node:
        node = Node()
        for parts, stored in listed:
            trees.insert(node, parts, stored, ())
        if _LEARNING_RATE in self._file.tensors:
            node.children["learning_rate"] = self._learning_rate()
        return node

    def _learning_rate(self) -> StoredNode:
        return trees.stored(_LEARNING_RATE, self._file.tensors)

    def _tied_optimizer(self, listed: _Weights) -> OptimizerNode | None:
        """The file's optimizer, if each slot names one variable and we know what it means."""
        if not listed or self._algorithm not in keras_names.RESUMABLE:
            return None
        node, slots = OptimizerNode(), dict[tuple[str, Node], Node]()
        for parts, stored in listed:
            if parts[-1] in _COUNTERS and stored.shape == ():
                node.children["iterations"] = stored
            elif not (slot := self._slot(parts, stored)) or slot in slots:
                return None
            else:
                slots[slot] = stored
        if _LEARNING_RATE in self._file.tensors:
            node.children["learning_rate"] = self._learning_rate()
        node.algorithm, node.slots = self._algorithm, slots
        return node

    def _slot(self, parts: list[str], stored: StoredNode) -> tuple[str, Node] | None:
        """The name of a slot and its variable, if the weight's name tells them.

        Before Keras 2.11 that was `Adam/<variable>/m`, and then `Adam/m/<variable>`.
        """
        rest = parts[2:] if parts[0].startswith("training") else parts[1:]
        for name, variable in (
            ((rest[-1], rest[:-1]), (rest[0], rest[1:])) if rest else ()
        ):
            found = self._by_name.get("/".join(variable), [])
            if len(found) == 1 and found[0].shape == stored.shape:
                return keras_names.legacy_slot(_SLOTS.get(name, name)), found[0]
        return None


def _is_taken(node: Node, names: list[str]) -> bool:
    for name in names:
        if not (inner := node.children.get(name)):
            return False
        node = inner
    return True


def _under(layer: str, parts: list[str]) -> list[str] | None:
    """What follows a layer's name in that of a weight, if it is there."""
    own = layer.split("/")
    for start in range(len(parts) - len(own)):
        if parts[start : start + len(own)] == own:
            return parts[start + len(own) :]
    # TensorFlow numbers a scope that an earlier model has used.
    is_renumbered = re.fullmatch(rf"{re.escape(layer)}_\d+", parts[0])
    return parts[1:] if is_renumbered and parts[1:] else None


def _shared_out(weights: _Weights, config: Any) -> dict[str, _Weights] | None:
    """A nested model's flat list by its layers, if each weight names just one of them."""
    entries = keras_config.entries(config)
    groups: dict[str, _Weights] = {entry.name: [] for entry in entries}
    owners: dict[str, set[str]] = {}
    for entry in entries:
        pending = [entry]
        while pending:
            inner = pending.pop()
            owners.setdefault(inner.name, set()).add(entry.name)
            pending += keras_config.entries(inner.whole)
    for parts, stored in weights:
        scopes = (
            "/".join(parts[start:end])
            for start in range(len(parts))
            for end in range(start + 1, len(parts))
        )
        found = next(filter(None, map(owners.get, scopes)), set())
        if len(found) != 1:
            return None
        groups[min(found)].append((parts, stored))
    return groups
