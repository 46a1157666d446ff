"""The layout of Keras 3's files: attributes, and under them classes and positions."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from ckptstructs.formats import entry_names
from ckptstructs.formats.foreign import keras_config, trees
from ckptstructs.formats.foreign.base import ForeignFile
from ckptstructs.formats.foreign.hdf5 import Contents
from ckptstructs.formats.weights_file import FileGraph
from ckptstructs.graph import dtypes, keras_names, labels
from ckptstructs.graph.dtypes import Sort, Spec
from ckptstructs.graph.nodes import LayerNode, Node, StackNode, StoredNode, check_depth
from ckptstructs.graph.roles import Role
from ckptstructs.graph.schemes import ASSETS, VOCABULARY_FILE, Scheme

_VARS, _CONTENTS = "vars", "contents"
_RATE = "compile_config/learning_rate"
_LAYERS = ("layers", "_layer_checkpoint_dependencies")
_LOOKUPS = ("StringLookup", "IntegerLookup", "TextVectorization")
# What `compile` adds to a model.
_COMPILED = {"optimizer", "metrics", "_metrics", "compiled_metrics", "compiled_loss"}


class _Group:
    def __init__(self) -> None:
        self.groups: dict[str, _Group] = {}
        self.tensors: dict[str, str] = {}
        self.name: str | None = None

    def at(self, path: str) -> "_Group":
        group, names = self, path.replace("\\", "/").split("/")  # As Windows wrote it.
        check_depth(len(names), path)
        for name in filter(None, names):
            group = group.groups.setdefault(name, _Group())
        return group

    @property
    def variables(self) -> dict[str, str]:
        """The keys of its own tensors, by the names that its layer gave them."""
        found: dict[str, str] = {}
        pending = [("", self.groups.get(_VARS, _Group()))]
        for above, group in pending:
            found |= {above + name: key for name, key in group.tensors.items()}
            pending += [(f"{above}{n}/", inner) for n, inner in group.groups.items()]
        return dict(sorted(found.items(), key=lambda named: (len(named[0]), named[0])))


def is_one(parts: Iterable[Contents]) -> bool:
    return any(name.endswith(_VARS) for part in parts for name in part.groups)


class Keras3Layout:
    def __init__(
        self,
        file: ForeignFile,
        parts: Iterable[Contents],
        config: Any = None,
        assets: Mapping[str, str] = {},
    ) -> None:
        """`assets` has the keys of the files that layers wrote, by their paths."""
        self._file, self._config, self._root = file, config, _Group()
        self._families: Collection[str] = ()
        self._has_optimizer = False
        for part in parts:
            for path in part.groups:
                above, _, name = path.rpartition("/")
                self._root.at(path)
                if name == _VARS:
                    group = self._root.at(above)
                    group.name = group.name or part.text(path, "name")
        for key in file.tensors.keys() - assets.values():
            above, _, name = key.rpartition("/")
            self._root.at(above).tensors[name] = key
        self._assets: dict[_Group, dict[str, str]] = {}
        for path, key in assets.items():
            group, names = self._root, path.split("/")
            while names[1:] and names[0] in group.groups:
                group = group.groups[names.pop(0)]
            self._assets.setdefault(group, {})["/" + "/".join(names)] = key
        found = list(keras_config.stacks_in(config))
        counts = Counter(name for name, _ in found)
        self._configs = {name: inner for name, inner in found if counts[name] == 1}
        self._settings: dict[str, Mapping[str, Any]] = {}
        self._vocabularies: dict[str, bytes | None] = {}
        for name, cls, own in keras_config.layers_in(config):
            if cls in _LOOKUPS and (text := keras_config.vocabulary_in(own)):
                is_one = self._vocabularies.get(name, text) == text
                self._vocabularies[name] = text if is_one else None
            own = {key: value for key, value in own.items() if isinstance(value, bool)}
            # A shared layer is listed twice, and two others may have one name.
            self._settings[name] = own if self._settings.get(name, own) == own else {}
        self._stored: set[str] = set()  # The names of the layers that have been found.
        self._optimizer = keras_config.optimizer_of(config)
        if self._optimizer and isinstance(rate := self._optimizer["rate"], float):
            spec = Spec(dtypes.named("float32"), ())
            file.add(_RATE, spec, lambda: np.array(rate, "float32"))
            file.descriptions.add(_RATE)

    def graph(self, layer_classes: Collection[str]) -> FileGraph:
        self._families = trees.families_of(layer_classes)
        self._stored = set()
        root = self._node(self._root, config=self._config)
        optimizer = root.children.get("optimizer")
        if isinstance(optimizer, LayerNode) and self._optimizer:
            # Keras 2 has the rate only in the config. It starts with the count of steps.
            second = optimizer.stored_as.get("1")
            has_rate = getattr(second, "shape", None) == ()
            optimizer.facts = {**self._optimizer, "has_rate": has_rate}
            if _RATE in self._file.tensors and not has_rate:
                optimizer.children["learning_rate"] = trees.stored(
                    _RATE, self._file.tensors
                )

        return FileGraph(
            root, scheme=Scheme.KERAS_3, has_loose_slots=self._has_optimizer
        )

    def _node(
        self,
        group: _Group,
        entry: str = "",
        name: str | None = None,
        config: Any = None,
    ) -> LayerNode:
        """Makes the node of a group.

        `entry` is its key in a list, such as `dense_1`, which tells its class.
        """
        is_list = _VARS not in group.groups and not self._has_attributes(group)
        listed = (
            group
            if is_list
            else next(filter(None, map(group.groups.get, _LAYERS)), None)
        )
        node = StackNode() if listed else LayerNode()
        is_nameless = not (name or group.name)
        name = name or group.name or entry
        node.family = labels.of_name(entry, None).family or ""
        if name:
            own = {node.family, "input"} if entry else self._families
            node.label = trees.label(name, own)
            node.family = node.family or node.label.family or ""
        if _CONTENTS in group.variables:
            self._add_entries(node, group)
        elif not is_list:
            settings = (config or {}).get("config") or self._settings.get(name, {})
            settings = settings if isinstance(settings, dict) else {}
            node.facts = (
                {"trainable": False} if settings.get("trainable") is False else {}
            )
            self._add_variables(node, group.variables, settings)
            self._add_attributes(node, group)
        # Its number is a position, and not an order of creation.
        if entry and is_nameless:
            node.facts = {**node.facts, "is_nameless": True}
        if files := self._assets.get(group) or self._given_vocabulary(name):
            node.children[ASSETS] = StoredNode(files, None)
        if listed and isinstance(node, StackNode):
            self._stack(node, listed, config or self._configs.get(name))
        return node

    def _given_vocabulary(self, name: str) -> dict[str, str]:
        if not (text := self._vocabularies.get(name)):
            return {}
        if (key := f"config/{name}/{VOCABULARY_FILE}") not in self._file.tensors:
            array = np.frombuffer(text, "uint8")
            self._file.add(key, Spec(dtypes.of_array(array), array.shape), array.copy)
        return {f"/{VOCABULARY_FILE}": key}

    @staticmethod
    def _has_attributes(group: _Group) -> bool:
        """Whether the group is a model's, and not a list's.

        A shard leaves out the `vars` of a model that has no variables of its own.
        """
        return not group.groups.keys().isdisjoint(_LAYERS)

    def _add_variables(
        self, node: LayerNode, variables: dict[str, str], settings: Mapping[str, Any]
    ) -> None:
        tensors = self._file.tensors
        shapes = [tensors[key].shape for key in variables.values()]
        is_quantized = any(tensors[key].dtype.width == 1 for key in variables.values())
        usual = [] if is_quantized else keras_names.usual_weights(node.family, shapes)
        named = keras_names.configured_weights(node.family, settings)
        if named and len(named) == len(variables):
            usual, node.facts = named, {**node.facts, "has_names": True}
        is_numbered = list(variables) == list(map(str, range(len(usual))))
        edges = usual if is_numbered else list(variables)
        node.stored_as = {n: trees.stored(key, tensors) for n, key in variables.items()}
        node.children.update(zip(edges, node.stored_as.values(), strict=True))

    def _add_attributes(self, node: LayerNode, group: _Group) -> None:
        for name, inner in group.groups.items():
            if name == _VARS or name in _LAYERS:
                continue
            child = node.children[name] = self._node(inner)
            is_optimizer = name == "optimizer" or self._counts_steps(child, name)
            self._has_optimizer |= is_optimizer and len(child.children) > 2
            if is_optimizer or name in _COMPILED:
                child.role = Role.COMPILED

    def _counts_steps(self, node: LayerNode, attribute: str) -> bool:
        """Whether it is an optimizer under another attribute, as in a GAN."""
        first = node.children.get("0")
        spec = first.spec if isinstance(first, StoredNode) else None
        is_count = spec and not spec.shape and spec.dtype.sort is Sort.INTEGER
        return bool(is_count) and "opt" in attribute.lower()

    def _add_entries(self, node: LayerNode, group: _Group) -> None:
        """Adds the entries of one of our containers, which stores them by key."""
        variables = group.variables
        with self._file.parsing("the keys of a container"):
            key = variables.pop(_CONTENTS)
            keys = json.loads(self._file.read(key).tobytes())
            self._file.descriptions.add(key)
            entries: dict[str, Node] = {
                name: trees.stored(key, self._file.tensors)
                for name, key in variables.items()
            }
            entries |= {n: self._node(g) for n, g in group.groups.items() if n != _VARS}
            paths = {name: entry_names.path_of(name, keys) for name in entries}
        # In the order of the keys, as far as the file tells it.
        for name in sorted(entries, key=lambda n: [(len(k), k) for k in paths[n]]):
            trees.insert(node, paths[name], entries[name], ())
        node.is_keyed = True

    def _stack(self, model: StackNode, listed: _Group, config: Any) -> None:
        groups = {_class_and_number(entry): entry for entry in listed.groups}
        entries = [entry for entry in keras_config.entries(config) if entry.is_layer]
        layers: dict[str, LayerNode] = {}
        numbers = self._numbers(entries, listed, groups)
        for inner in entries:
            cls = inner.cls.replace("_", "").lower()
            entry = groups.pop((cls, numbers.get(inner.name, -1)), None)
            group = listed.groups[entry] if entry else _Group()
            layers[inner.name] = self._node(
                group, entry or cls, inner.name, inner.whole
            )
            self._stored.add(inner.name)
        others = [self._node(listed.groups[e], e) for _, e in sorted(groups.items())]
        trees.stack(model, [*layers.values(), *others])
        if layers and not any(other.children for other in others):
            model.wiring = keras_config.wiring(config, layers)
            model.facts = {**model.facts, "has_config": True}

    def _numbers(
        self,
        entries: list[keras_config.Entry],
        listed: _Group,
        groups: dict[tuple[str, int], str],
    ) -> dict[str, int]:
        """For each layer's name, the number of its group among those of its class.

        They are in order, but versions count differently: Keras 2.13 counts some layers
        twice, and Keras 2 passes over a shared layer that it has already stored.
        """
        by_class: dict[str, list[str]] = {}
        seen, stored_earlier = set(self._stored), set()
        for entry in entries:
            by_class.setdefault(entry.cls.replace("_", "").lower(), []).append(
                entry.name
            )
            stored_earlier |= {entry.name} & seen
            seen.update(name for name, _, _ in keras_config.layers_in(entry.whole))
        found: dict[str, int] = {}
        for cls, names in by_class.items():
            numbers = sorted(number for kind, number in groups if kind == cls)
            told = {listed.groups[groups[cls, n]].name: n for n in numbers}
            own = [name for name in names if name not in stored_earlier]
            if len(told) == len(numbers) and set(names).issuperset(told):
                found |= {str(name): number for name, number in told.items()}
            elif len(numbers) in (len(names), len(own)):
                some = names if len(numbers) == len(names) else own
                found |= dict(zip(some, numbers, strict=True))
            else:
                found |= {name: number for number, name in enumerate(names)}
        return found


def _class_and_number(entry: str) -> tuple[str, int]:
    stem, _, number = entry.rpartition("_")
    stem, number = (stem, number) if stem and number.isdecimal() else (entry, "0")
    return stem.replace("_", "").lower(), int(number[:9])
