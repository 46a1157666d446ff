"""Writes what an open file holds to a new one, in the format that its name asks for."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ckptstructs import threads
from ckptstructs.errors import ArgumentError, CheckpointError
from ckptstructs.formats import catalog
from ckptstructs.formats.bundle import carried, commit, keys, location, origin
from ckptstructs.formats.bundle.encode import Encoding
from ckptstructs.formats.bundle.writer import Tensor
from ckptstructs.formats.foreign import safetensors
from ckptstructs.formats.weights_file import FileGraph, WeightsFile
from ckptstructs.graph import lookup
from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.nodes import LeftOutNode, Node, StoredNode
from ckptstructs.graph.schemes import Scheme
from ckptstructs.graph.traversal import folded_around, reach
from ckptstructs.storage import places
from ckptstructs.storage.places import PathLike, Place

# Small tensors go together, and a large one alone.
_BATCH_BYTES = 8 << 20
# Gives the values for these keys of the file, in turn.
Values = Callable[[Sequence[str]], Iterable[Array]]


class Copied(NamedTuple):
    """`left_out` says, by path, why the destination does not hold something."""

    destination: str
    tensors: int
    left_out: dict[str, str]


def place_to_write(destination: PathLike, sources: Iterable[WeightsFile]) -> Place:
    place = places.resolve(destination)
    if not _is_safetensors(place):
        place = location.prefix_to_write(destination)
    elif places.is_file(location.index_of(place)):
        raise ArgumentError(
            f"{place} is the prefix of a checkpoint, which would hide a file of that "
            "name. Choose another."
        )
    for file in sources:
        source = places.resolve(file.name)
        read = [source, *(source.parent / name for name in file.parts)]
        if places.identity(place) in map(places.identity, read):
            raise ArgumentError(
                f"{place} would replace its own source. Choose another name."
            )
    return place


def _is_safetensors(place: Place) -> bool:
    return place.suffix == safetensors.SUFFIX


def copy(
    file: WeightsFile,
    place: Place,
    values: Values,
    *,
    subtree: str | None = None,
    skip: Sequence[str] = (),
    without: Collection[str] = (),
) -> Copied:
    """Writes the file's tensors to `place`, with the given values.

    `without` are the keys of texts that would not be true of the copy.
    """
    graph = file.graph(subtree=subtree)
    skipped = lookup.skipped(graph.root, skip, "the file")
    _refuse_parts_of_nested_state(graph.root, skipped)
    nodes = reach(graph.root, skipped)
    stored = [node for node in nodes if isinstance(node, StoredNode)]
    if not any(node.keys for node in stored):
        raise CheckpointError(f"There is nothing to write to {place}.")
    is_whole = subtree is None and not skip and graph.holds_text
    if is_whole and graph.scheme is Scheme.OBJECTS and not _is_safetensors(place):
        same = {key: key for key in file.tensors if key not in without}
        return Copied(str(place), _write_bundle(file, place, values, same, {}), {})
    left_out = {}
    if keys.PROCESSES_KEY in file.tensors:
        left_out["(other processes)"] = "their own state comes only with a whole copy"
    listed = catalog.tensors_in(file, None if subtree is None else graph.root)
    kept = {key for node in stored for key in node.keys.values()}
    reached = [n for n in reach(graph.root) if isinstance(n, StoredNode)]
    known = {key for node in reached for key in node.keys.values()}
    for tensor in listed:
        if tensor.key not in known:
            left_out[tensor.path] = "it belongs to no object that is copied"
    if _is_safetensors(place):
        wanted = [tensor for tensor in listed if tensor.key in kept]
        count = _write_safetensors(file, place, values, wanted, graph, nodes, left_out)
    else:
        count = _write_bundle(file, place, values, *_encoded(graph, nodes))
    return Copied(str(place), count, left_out)


def _refuse_parts_of_nested_state(root: Node, skipped: set[Node]) -> None:
    """A copy carries tensors as they are, and nested state is described by just one."""
    whole = [node.shown for node in folded_around(skipped)]
    if isinstance(root, StoredNode) and root.describe and not root.full_name:
        whole.append("what subtree names")
    if whole:
        raise ArgumentError(
            f"Cannot copy a part of plain state that is stored as one: {min(whole)}."
        )


def _encoded(
    graph: FileGraph, nodes: list[Node]
) -> tuple[dict[str, str], dict[str, bytes]]:
    """The old key for each new one, and the texts that describe these nodes."""
    frozen: dict[Node, LeftOutNode] = {
        n: n for n in nodes if isinstance(n, LeftOutNode)
    }
    encoding = Encoding(nodes, graph.generation, frozen)
    origin.add_notes(encoding, graph)
    old_keys = {
        stem + suffix: key
        for node, stem in encoding.keys.items()
        if isinstance(node, StoredNode)
        for suffix, key in node.keys.items()
    }
    return old_keys, encoding.texts()


def _write_bundle(
    file: WeightsFile,
    prefix: Place,
    values: Values,
    old_keys: Mapping[str, str],
    texts: Mapping[str, bytes],
) -> int:
    specs = {new: file.tensors[old] for new, old in old_keys.items()}
    sizes = [spec.size for spec in specs.values()]

    def batches() -> Iterator[list[Tensor]]:
        arrays, listed = iter(values(list(old_keys.values()))), list(specs.items())
        for part in threads.batches(sizes, _BATCH_BYTES):
            yield [Tensor(key, spec.dtype, next(arrays)) for key, spec in listed[part]]

    commit.write(prefix, batches(), sizes, texts, durable=True)
    return sum(not catalog.is_description(key) for key in old_keys)


def _write_safetensors(
    file: WeightsFile,
    place: Place,
    values: Values,
    wanted: list[catalog.Tensor],
    graph: FileGraph,
    nodes: list[Node],
    left_out: dict[str, str],
) -> int:
    held = {}
    for tensor in wanted:
        if reason := safetensors.objection(tensor.path, tensor.dtype):
            left_out[tensor.path] = reason
        else:
            held[tensor.path] = tensor.key
    for node in nodes:
        if isinstance(node, LeftOutNode):
            left_out[node.path] = "the source has only its checksum, as it was frozen"
    if not held:
        raise CheckpointError(f"There is nothing that {place} could hold.")
    specs = {path: file.tensors[key] for path, key in held.items()}
    noted = _graph_to_carry(graph, nodes, {key: path for path, key in held.items()})
    safetensors.write(place, specs, values(list(held.values())), noted)
    return len(held)


def _graph_to_carry(
    graph: FileGraph, nodes: list[Node], names: dict[str, str]
) -> object:
    """That of the states which are written whole. `names` are their tensors', by old key."""
    blocked = set(reach(graph.root)).difference(nodes) | {
        node
        for node in nodes
        if isinstance(node, StoredNode) and not names.keys() >= {*node.keys.values()}
    }
    whole = [Node()] if graph.root in blocked else reach(graph.root, blocked)
    old_keys, texts = _encoded(graph, whole)
    by_key = {new: names[old] for new, old in old_keys.items()}
    loose = set(names.values()).difference(by_key.values())
    return carried.as_json(texts, by_key | {name: name for name in sorted(loose)})
