"""An open file of weights, as loading and the command see it, whatever its format."""

from __future__ import annotations

import abc
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from ckptstructs.errors import CorruptCheckpointError
from ckptstructs.formats.bundle.keys import FORMAT_VERSION
from ckptstructs.graph import lookup, regions
from ckptstructs.graph.dtypes import Array, Spec
from ckptstructs.graph.nodes import Node
from ckptstructs.graph.regions import Region
from ckptstructs.graph.roles import Role
from ckptstructs.graph.schemes import Scheme
from ckptstructs.graph.traversal import freeze, settle_paths

_NO_TENSORS = (Role.VALUE, Role.OBJECT, Role.LEARNED, Role.GIVEN)


class FileGraph(NamedTuple):
    """What a file holds.

    Attributes:
        generation: The Keras that ckptstructs wrote it on. None for other writers.
        version: The version of our format, or 0 for other writers.
        has_loose_slots: Whether it has optimizer state that it ties to no variable.
        holds_text: Whether its format could hold a vocabulary or nested state.
    """

    root: Node
    generation: int | None = None
    version: int = 0
    scheme: Scheme = Scheme.OBJECTS
    has_loose_slots: bool = False
    holds_text: bool = True

    @property
    def is_from_an_older_release(self) -> bool:
        return 0 < self.version < FORMAT_VERSION

    @property
    def has_all_wiring(self) -> bool:
        return self.scheme is Scheme.OBJECTS and self.version >= 2

    @property
    def recast(self) -> dict[Role, Role]:
        """The roles of live state that such a file cannot hold, and what each becomes."""
        found = {}
        if self.scheme is not Scheme.OBJECTS or not self.holds_text:
            # Loose slots have a warning of their own.
            slots = Role.BOOKKEEPING if self.has_loose_slots else Role.BEYOND_FORMAT
            found = dict.fromkeys(_NO_TENSORS, Role.BEYOND_FORMAT)
            found[Role.OPTIMIZER] = slots
        if self.generation is None:
            found |= dict.fromkeys((Role.VALUE, Role.OBJECT), Role.BEYOND_FORMAT)
            found |= dict.fromkeys((Role.METRIC, Role.GIVEN), Role.BOOKKEEPING)
        return found


class Described(Protocol):
    """The part of a file's interface that reading its object graph takes."""

    @property
    def name(self) -> str: ...

    @property
    def tensors(self) -> Mapping[str, Spec]: ...

    def read_text(self, key: str, /) -> bytes: ...

    def damaged(self, what: str) -> CorruptCheckpointError: ...


class WeightsFile(abc.ABC):
    """One version of a file, which stays readable if the file is replaced.

    Every read is checked, as far as the format allows. Only bytes that are wrong or
    missing raise `CorruptCheckpointError`: any other failure stays what it is.

    Attributes:
        name: The file's path, for messages.
        fingerprint: Differs from one version of the file to the next, where that is known.
        tensors: Each tensor's type and shape, by its key in the file.
        descriptions: Further keys that hold no state, besides those named like ours.
    """

    name: str
    format_name = "TensorFlow checkpoint"
    has_checksums = True
    fingerprint = 0
    descriptions: Collection[str] = ()
    tensors: Mapping[str, Spec]

    def graph(
        self, layer_classes: Collection[str] = (), subtree: str | None = None
    ) -> FileGraph:
        """Describes what the file holds, or the part at `subtree`, as frozen nodes.

        `layer_classes` names further classes that made-up names may come from.
        """
        graph = self.make_graph(layer_classes)
        nodes = settle_paths(graph.root)
        if subtree is not None:
            lookup.check_paths([subtree], "subtree")
            part = lookup.find(graph.root, subtree, disk_names=True)
            if part is None:
                raise lookup.no_such_path("subtree", subtree, "the file", graph.root)
            graph = graph._replace(root=part)
            settle_paths(part)
        freeze(nodes)
        return graph

    @abc.abstractmethod
    def make_graph(self, layer_classes: Collection[str]) -> FileGraph:
        """Makes new nodes, which have no paths yet."""

    @abc.abstractmethod
    def check_sizes(self, keys: Sequence[str]) -> None:
        """Raises unless the file is large enough for these tensors. Reads nothing."""

    @abc.abstractmethod
    def check(self, keys: Sequence[str]) -> None:
        """Reads tensors against their checksums, and keeps none of them."""

    @abc.abstractmethod
    def read_into(self, keys: Sequence[str], arrays: Sequence[Array]) -> None:
        """Fills contiguous arrays, each of its tensor's own type and shape."""

    def size_of(self, key: str) -> int:
        """The bytes that a tensor takes, which for text its shape does not tell."""
        return self.tensors[key].size

    def files(self) -> list[str]:
        """The names of all the files in its folder that it is read from."""
        return []

    def check_whole(self) -> None:  # noqa: B027
        """Checks the one checksum that some formats have for all tensors.

        `check` does so too, but a read does not, since it would read the whole file.
        """

    def check_regions(
        self, wanted: Mapping[str, Sequence[Region] | None], into: Mapping[str, Array]
    ) -> None:
        """Checks at least these regions of each tensor, where None stands for all of it.

        In the same pass, it reads further tensors `into` these arrays.
        """
        self.check([*wanted, *into])
        self.read_into(list(into), list(into.values()))

    def read_regions(self, wanted: Sequence[tuple[str, Region, Array]]) -> None:
        """Fills each array with a region of a tensor."""
        for key, region, array in wanted:
            whole = regions.whole(self.tensors[key].shape)
            array[...] = self.read(key)[regions.index(region, whole)]

    def in_turn(self, keys: Sequence[str]) -> Iterator[str]:
        """Yields the keys, each when its tensor is near at hand, to be read once."""
        yield from keys

    def as_process(self, rank: int, size: int) -> tuple[int, Collection[str]]:
        """From now on shows that process's own state, if the file is of so many.

        Returns how many processes saved it, and the keys that differ among them.
        """
        return 1, ()

    @abc.abstractmethod
    def read_text(self, key: str) -> bytes:
        """Reads a tensor of one string."""

    def read(self, key: str) -> Array:
        self.check_sizes([key])
        array = self.tensors[key].empty()
        self.read_into([key], [array])
        return array

    def close(self) -> None:  # noqa: B027
        """Lets go of the file."""

    def damaged(self, what: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"{self.name} is damaged: {what}.")
