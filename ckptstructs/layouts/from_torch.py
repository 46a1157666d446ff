"""A torch file as a layout shows it: a file of Keras weights, each made when it is read."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from ckptstructs.errors import LoadReport, MismatchError, shortened
from ckptstructs.formats import catalog
from ckptstructs.formats.foreign import trees
from ckptstructs.formats.weights_file import FileGraph, WeightsFile
from ckptstructs.graph import paths, torch_names
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.lookup import Selector
from ckptstructs.graph.nodes import LayerNode, Node, StoredNode
from ckptstructs.graph.schemes import Scheme
from ckptstructs.graph.traversal import firm_leaves
from ckptstructs.layouts.layout import WeightLayout
from ckptstructs.layouts.steps import Source


def torch_keys(file: WeightsFile, subtree: str | None) -> dict[str, str]:
    """The key of each of a file's weights, by its name in a `state_dict`."""
    root = file.graph(subtree=subtree).root
    firm = {
        key
        for n in firm_leaves(root)
        if isinstance(n, StoredNode)
        for key in n.keys.values()
    }
    found = {}
    for tensor in catalog.tensors_in(file, root):
        names = ".".join(paths.split(tensor.path)).split(".")
        if tensor.key in firm:
            found[".".join(n for n in names if n not in torch_names.WRAPPERS[1:])] = (
                tensor.key
            )
    if all(name.startswith(f"{torch_names.PARALLEL}.") for name in found):
        return found | {name.partition(".")[2]: key for name, key in found.items()}
    return found


def names_key(selector: Selector, key: str) -> bool:
    """Whether it names a torch key or a module above it, with dots or with slashes."""
    if isinstance(selector, str):
        return f"{key}.".startswith(f"{selector.strip('/').replace('/', '.')}.")
    return bool(selector.fullmatch(key) or selector.fullmatch(key.replace(".", "/")))


class FromTorch(WeightsFile):
    """A torch file under a live model's paths. What the layout has no use for keeps its name.

    Attributes:
        absent: For each weight that the file cannot give, the torch key that it lacks.
        skipped: Those of `skip` that name some of the keys which the layout does not know.
    """

    def __init__(
        self,
        file: WeightsFile,
        subtree: str | None,
        layout: WeightLayout,
        live_paths: Mapping[str, str],
        left_out: Collection[str] = (),
        skip: Sequence[Selector] = (),
    ) -> None:
        """`live_paths` are the paths of the weights to load, by those in the layout."""
        self.name, self.fingerprint, self._file, self._layout = (
            file.name,
            file.fingerprint,
            file,
            layout,
        )
        self._in_file = torch_keys(file, subtree)
        self._prefix = self._prefix_in_use()
        self._twins: dict[str, list[str]] = {}
        for duplicate, key in layout.duplicates.items():
            self._twins.setdefault(key, []).append(duplicate)
        self._sources: dict[str, tuple[Source, list[str]]] = {}
        self.absent: dict[str, str] = {}
        tensors: dict[str, Spec] = {}
        for path, source in layout.weights.items():
            keys = [self._keys_for(key) for key in source.keys]
            live = live_paths.get(path, path)
            if not all(keys):
                self.absent[live] = source.keys[keys.index([])]
                continue
            if live in left_out:  # Its shape may well be another.
                continue
            self._sources[live] = source, [found[0] for found in keys]
            shape = self._shape_of(source, self._sources[live][1])
            tensors[live] = Spec(file.tensors[keys[0][0]].dtype, shape)
        self._check_built_in()
        self._unused = self._unused_keys()
        named = {
            one: [name for name in self._unused if names_key(one, name)] for one in skip
        }
        self.skipped = [one for one in skip if named[one]]
        for name in {name for names in named.values() for name in names}:
            del self._unused[name]
        self.tensors = tensors | {
            name: file.tensors[key] for name, key in self._unused.items()
        }

    def _check_built_in(self) -> None:
        for name in self._layout.built_in:
            ours = self._layout.constants[name].astype("f8")
            for theirs in map(self._file.read, self._keys_for(name)):
                # The file may have it in a narrow type.
                if ours.shape != theirs.shape or not np.allclose(
                    theirs.astype("f8"), ours, 1e-2
                ):
                    raise self._misfit(
                        name, "has other values than the Keras model computes with"
                    )

    def subtree_with(self, key: str) -> str | None:
        """Where the file has this key, if it has it further down."""
        above = (
            n.removesuffix(f".{key}") for n in self._in_file if n.endswith(f".{key}")
        )
        return next((name.replace(".", "/") for name in above), None)

    def _prefix_in_use(self) -> str:
        """A file of the module with a head has the module's keys under a prefix."""
        start = f"{self._layout.prefix}."
        is_in_module = any(key.startswith(start) for key in self._layout.shapes)
        is_in_file = any(name.startswith(start) for name in self._in_file)
        return start if is_in_file and not is_in_module else ""

    def _names_for(self, key: str) -> Iterator[str]:
        for one in (key, *self._twins.get(key, ())):
            for name in (one, *self._layout.aliases.get(one, ())):
                yield self._prefix + name
                yield name.removeprefix(f"{self._layout.prefix}.")

    def _keys_for(self, key: str) -> list[str]:
        return list(
            dict.fromkeys(filter(None, map(self._in_file.get, self._names_for(key))))
        )

    def _shape_of(self, source: Source, keys: list[str]) -> tuple[int, ...]:
        expected = self._layout.shapes_of(source)
        stored = self._file.tensors[keys[0]].shape
        # These steps suit any sizes, so the load can judge those, or have them grow.
        is_plain = all(step[0] == "transpose" for step in source.steps)
        if is_plain and len(stored) == len(expected[0]):
            return source.shapes([stored])[-1]
        for name, key, shape in zip(source.keys, keys, expected, strict=True):
            if (found := self._file.tensors[key].shape) != shape:
                raise self._misfit(
                    name, f"is {found} in the file, {shape} in the layout"
                )
        return source.shapes(expected)[-1]

    def _misfit(self, name: str, fault: str) -> MismatchError:
        message = f"{self.name} does not fit this layout. Nothing was loaded.\n  {name} {fault}"
        return MismatchError(message, LoadReport(mismatched=[name]))

    def _unused_keys(self) -> dict[str, str]:
        layout = self._layout
        known = (*layout.shapes, *layout.constants, *layout.torch_only)
        used = {found for key in known for found in self._keys_for(key)}
        return {
            name: key
            for name, key in reversed(self._in_file.items())
            if key not in used
            and name.startswith(self._prefix)
            and not any(re.search(pattern, name) for pattern in layout.ignored)
        }

    def make_graph(self, layer_classes: Collection[str]) -> FileGraph:
        root = LayerNode()
        for path in self._sources:
            trees.insert(root, paths.split(path), trees.stored(path, self.tensors), ())
        for name in reversed(self._unused):
            # Apart, so that nothing of the model can be taken for it.
            holder = root.children.setdefault(torch_names.UNPAIRED, Node())
            holder.add(name, trees.stored(name, self.tensors))
        return FileGraph(root, scheme=Scheme.OWN_PATHS)

    def _inner(self, keys: Sequence[str]) -> list[str]:
        return list(
            dict.fromkeys(inner for key in keys for inner in self._sources[key][1])
        )

    def check_sizes(self, keys: Sequence[str]) -> None:
        self._file.check_sizes(self._inner(keys))

    def check(self, keys: Sequence[str]) -> None:
        self._file.check(self._inner(keys))
        self._check_ties(keys)

    def check_whole(self) -> None:
        self._file.check_whole()
        self._check_ties(list(self._sources))

    def _check_ties(self, keys: Sequence[str]) -> None:
        for name in {name for key in keys for name in self._sources[key][0].keys}:
            first, *others = self._keys_for(name)
            if not all(
                np.array_equal(self._file.read(first), self._file.read(o), True)
                for o in others
            ):
                raise self._misfit(
                    name, f"is tied, but {shortened([first, *others])} differ"
                )

    def read_into(self, keys: Sequence[str], arrays: Sequence[Array]) -> None:
        for key, array in zip(keys, arrays, strict=True):
            source, inner = self._sources[key]
            if source.steps:
                array[...] = source.made_of(list(map(self._file.read, inner)))
            else:
                self._file.read_into(inner, [array])

    def read_text(self, key: str) -> bytes:
        raise KeyError(key)
