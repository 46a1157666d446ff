"""`read_weights`: any file of weights as a mapping of paths to arrays."""

from __future__ import annotations

import difflib
import json
import weakref
from collections.abc import Iterator, Mapping

from ckptstructs.formats import catalog
from ckptstructs.formats.opening import as_step, open_file
from ckptstructs.formats.run_choice import Step
from ckptstructs.graph import lookup
from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.nodes import Node, StoredNode
from ckptstructs.graph.traversal import reachable
from ckptstructs.storage.locations import PathLike
from ckptstructs.storage.store import retried


def read_weights(
    path: PathLike, *, step: Step = None, subtree: str | None = None
) -> Weights:
    """Opens a file of weights as a read-only mapping of paths to NumPy arrays.

    The paths are those that `ckptstructs inspect` shows. A tensor is read each time that
    it is asked for, and text comes as an array of `bytes`. No framework is imported.

    Args:
        path: A file in any form that `load_weights` takes.
        step: In a run's folder, a step's number or `"best"`, as for `load_weights`.
        subtree: The part of the file to show, such as `"model"`. Paths start from there.

    Returns:
        The mapping. It holds the file open until its `with` block ends, or it is freed.
    """
    return retried(lambda: Weights(path, as_step(step), subtree))


def _values_in(folded: Node) -> Iterator[tuple[str, Array]]:
    """The members of a dict that is stored as one, as they would be if stored apart."""
    import numpy as np

    for member in folded.members.values():
        if lookup.is_folded_dict(member):
            yield from _values_in(member)
        elif isinstance(member, StoredNode) and member.describe:
            value = member.describe()
            if isinstance(value, dict) and value.get("type") == "float":
                value = float(value["text"])
            if not isinstance(value, int | float):
                text = value if isinstance(value, str) else json.dumps(value)
                value = np.array(text.encode(errors="surrogatepass"), object)
            yield member.path, np.asarray(value)


class Weights(Mapping[str, Array]):
    def __init__(self, path: PathLike, step: Step, subtree: str | None) -> None:
        self._file = file = open_file(path, step)
        self._closer = weakref.finalize(self, file.close)
        try:
            root = file.graph(subtree=subtree).root
            listed = catalog.tensors_in(file, None if subtree is None else root)
            self._keys: dict[str, str | Array] = {t.path: t.key for t in listed}
            for node in reachable(root):
                if lookup.is_folded_dict(node):
                    self._keys.pop(node.path, None)
                    self._keys.update(_values_in(node))
        except BaseException:
            self.close()
            raise

    def __getitem__(self, path: str) -> Array:
        if path not in self._keys:
            close = difflib.get_close_matches(str(path), self._keys, n=3)
            advice = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
            raise KeyError(f"{self._file.name} has no tensor {path!r}.{advice}")
        if not self._closer.alive:
            raise ValueError(f"{self._file.name} has been closed.")
        if not isinstance(key := self._keys[path], str):
            return key.copy()
        self._file.check_whole()
        return self._file.read(next(self._file.in_turn([key])))

    def __contains__(self, path: object) -> bool:
        return path in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"<{len(self):,} tensors in {self._file.name}>"

    def close(self) -> None:
        self._closer()

    def __enter__(self) -> Weights:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
