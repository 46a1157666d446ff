"""Reads the files of `torch.save`. Only `torch.load(weights_only=True)` ever unpickles them."""

import importlib
import io
import json
import pickle
import re
import zipfile
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from ckptstructs.adapters.torch import kinds
from ckptstructs.adapters.torch.handlers import TENSORS
from ckptstructs.errors import CheckpointError
from ckptstructs.formats.foreign import trees
from ckptstructs.formats.foreign.base import ForeignFile
from ckptstructs.formats.weights_file import FileGraph
from ckptstructs.graph import dtypes, lookup, paths, torch_names
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.nodes import DESCRIPTION, LayerNode, StoredNode, check_depth
from ckptstructs.graph.roles import Role
from ckptstructs.graph.schemes import Scheme
from ckptstructs.live import descriptions
from ckptstructs.live.handlers import UnsavableError
from ckptstructs.live.leaves import dtype_name
from ckptstructs.storage.stream import Stream

# Before it, a file could run code in spite of `weights_only`.
_OLDEST_SAFE = (2, 6)


class TorchFile(ForeignFile):
    """A file of `torch.save`. Its dicts are opened up into paths, and the rest is plain state."""

    format_name = "torch.save"

    def _list_tensors(self) -> None:
        # By key, the suffixes of each value's tensors, and its role.
        self._values: dict[str, tuple[list[str], Role]] = {}
        self._metadata: dict[str, Any] = {}
        self._add_files()
        self._check_version()

    def _add_files(self) -> None:
        self._add_file(self.location.name)

    def _add_file(self, name: str) -> None:
        content = self._unpickled(name)
        if not isinstance(content, Mapping | list | tuple):
            content = {"tensor" if TENSORS.claims(content) else "value": content}
        self._add_members(content, "")

    def _unpickled(self, name: str) -> Any:
        torch, stream = self._torch(), self.open(name)
        self.store.fetch([(stream.file, (0, stream.size))])
        with self.parsing("its content", pickle.UnpicklingError, AssertionError):
            is_zip = self._is_zip(stream)
            # Mapped, a tensor is read only when it is asked for.
            path = self.store.local_path(name) if is_zip else None
            source = path or io.BufferedReader(self.watched(Stream(stream.file)))
            try:
                return torch.load(source, "cpu", weights_only=True, mmap=bool(path))
            except pickle.UnpicklingError as error:
                if found := re.search(r"GLOBAL (\S+)", str(error)):
                    raise CheckpointError(
                        f"{self.name} has a pickled {found[1]}, and making that could run "
                        "code. If you trust the file, allow it with "
                        "torch.serialization.add_safe_globals, or save just the state_dict."
                    ) from None
                raise

    def _torch(self) -> Any:
        try:
            torch = importlib.import_module("torch")
        except ImportError:
            torch = None
        version = re.findall(r"\d+", getattr(torch, "__version__", ""))
        if tuple(map(int, version[:2])) < _OLDEST_SAFE:
            raise CheckpointError(
                f"{self.name} is a file of torch.save. To read it safely takes torch 2.6 "
                "or later. Run: pip install 'torch>=2.6'"
            )
        return torch

    def _is_zip(self, stream: Stream) -> bool:
        if stream.read(2) != b"PK":
            return False
        with self.parsing("its zip", zipfile.BadZipFile):
            names = zipfile.ZipFile(stream).namelist()
        if any(name.endswith("/constants.pkl") for name in names):
            raise CheckpointError(
                f"{self.name} is a TorchScript program, which we do not run. If you trust "
                "it, pass torch.jit.load(path).state_dict() in place of the path."
            )
        return True

    def _add_members(self, container: Any, above: str) -> None:
        check_depth(above.count("."), above)
        for prefix, metadata in (kinds.metadata_of(container) or {}).items():
            self._metadata[f"{above}{prefix}".rstrip(".")] = kinds.as_json(metadata)
        members = (
            container.items()
            if isinstance(container, Mapping)
            else enumerate(container)
        )
        for name, value in members:
            key = f"{above}{name}"
            if TENSORS.claims(value) and TENSORS.is_dense(value):
                spec = Spec(dtypes.named(dtype_name(value)), tuple(value.shape))
                self.add(key, spec, partial(self._read_tensor, value))
                self._values[key] = [""], Role.WEIGHT
            elif _holds_weights(value) and not str(name).endswith("_extra_state"):
                self._add_members(value, f"{key}.")
            else:
                self._add_plain(
                    key, value, is_of_a_module=kinds.metadata_of(container) is not None
                )

    def _read_tensor(self, tensor: Any) -> Array:
        self._check_version()  # To read a mapped file that has shrunk would end the process.
        return TENSORS.to_numpy(tensor)[1]

    def _add_plain(self, key: str, value: Any, *, is_of_a_module: bool) -> None:
        try:
            arrays = descriptions.encode(value)
        except UnsavableError as error:
            if is_of_a_module:
                raise CheckpointError(
                    f"Cannot read {key} in {self.name}: {error}."
                ) from None
            return  # No root could hold the like of it.
        for suffix, array in arrays.items():
            spec = Spec(dtypes.of_array(array), array.shape)
            self.add(key + suffix, spec, partial(self._read_array, array))
        role = Role.OBJECT if _is_of_an_optimizer(value) else Role.VALUE
        self._values[key] = list(arrays), Role.WEIGHT if is_of_a_module else role

    def _read_array(self, array: Array) -> Array:
        self._check_version()
        return array

    def make_graph(self, layer_classes: Collection[str]) -> FileGraph:
        root = LayerNode()
        for key, (suffixes, role) in self._values.items():
            leaf = StoredNode(
                {s: key + s for s in suffixes}, self.tensors.get(key), key
            )
            leaf.role = role
            if DESCRIPTION in suffixes:
                leaf.describe = partial(json.loads, self.read_text(key + DESCRIPTION))
                leaf.specs = self.tensors
            trees.insert(root, key.split("."), leaf, ())
        for prefix, metadata in self._metadata.items():
            names = [n for n in prefix.split(".") if n != torch_names.CHECKPOINTED]
            if module := lookup.find(root, "/".join(map(paths.escape, names))):
                module.facts = {"metadata": metadata}
        return FileGraph(root, scheme=Scheme.PATHS)


class ShardedTorchFile(TorchFile):
    def _add_files(self) -> None:
        for name, keys in self.shards().items():
            self._add_file(name)
            for key in set(keys) - self._values.keys():
                raise self.damaged(f"{name} has lost {paths.printable(key)}")


def _is_of_an_optimizer(value: Any) -> bool:
    return isinstance(value, Mapping) and {"state", "param_groups"} <= value.keys()


def _holds_weights(value: Any) -> bool:
    """Whether it is a `state_dict` or another dict of tensors, or holds one."""
    if isinstance(value, list | tuple):
        return any(isinstance(item, Mapping) and _holds_weights(item) for item in value)
    if not isinstance(value, Mapping) or _is_of_an_optimizer(value):
        return False
    return any(TENSORS.claims(item) or _holds_weights(item) for item in value.values())
