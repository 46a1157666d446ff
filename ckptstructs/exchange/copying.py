"""Writes what an open file holds to a new one, in the format that its name asks for."""

import itertools
import json
from collections.abc import (
    Callable,
    Collection,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import NamedTuple

from ckptstructs import threads
from ckptstructs.errors import ArgumentError, CheckpointError
from ckptstructs.exchange import naming
from ckptstructs.formats import catalog
from ckptstructs.formats.bundle import carried, commit, files, keys, origin, prefixes
from ckptstructs.formats.bundle.encode import Encoding
from ckptstructs.formats.bundle.reader import Reader
from ckptstructs.formats.bundle.writer import Tensor
from ckptstructs.formats.foreign import safetensors
from ckptstructs.formats.opening import opened
from ckptstructs.formats.run_choice import Step
from ckptstructs.formats.run_folder import step_of
from ckptstructs.formats.run_records import RECORD_KEY, SETTINGS_KEY
from ckptstructs.formats.weights_file import FileGraph, WeightsFile
from ckptstructs.graph import dtypes, lookup, paths
from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.nodes import LeftOutNode, Node, StoredNode
from ckptstructs.graph.roles import Role
from ckptstructs.graph.schemes import Scheme
from ckptstructs.graph.traversal import folded_around, reachable
from ckptstructs.storage import locations
from ckptstructs.storage.locations import Location, PathLike
from ckptstructs.storage.store import Store

# Small tensors go together, and a large one alone.
_BATCH_BYTES = 8 << 20
# Gives the values for these keys of the file, in turn.
Values = Callable[[Sequence[str]], Iterable[Array]]


class Copied(NamedTuple):
    """The result of a copy. `left_out` says, by path, why the destination lacks something."""

    destination: str
    tensors: int
    left_out: dict[str, str]


def location_to_write(
    destination: PathLike, sources: Iterable[WeightsFile]
) -> Location:
    location = locations.resolve(destination)
    store = locations.store_of(location)
    if is_safetensors(location):
        if locations.is_file(prefixes.index_of(location)):
            raise ArgumentError(
                f"{location} is the prefix of a checkpoint, which would hide a file of that "
                "name. Choose another."
            )
        replaced = [location.name]
    else:
        location = prefixes.prefix_to_write(destination)
        data = files.data_names(store.names(), location.name).values()
        replaced = [files.index_name(location.name), *itertools.chain(*data)]
    doomed = _identities(store, replaced)
    for file in sources:
        own = locations.store_of(locations.resolve(file.name))
        if doomed and not doomed.isdisjoint(_identities(own, file.files())):
            raise ArgumentError(
                f"{location} would replace its own source. Choose another name."
            )
    return location


def _identities(store: Store, names: Iterable[str]) -> set[Hashable]:
    return {store.identity(name) for name in names if store.has(name)}


def is_safetensors(location: Location) -> bool:
    return location.suffix.lower() == safetensors.SUFFIX


def copy(
    file: WeightsFile,
    location: Location,
    values: Values,
    *,
    subtree: str | None = None,
    skip: Sequence[str] = (),
    without: Collection[str] = (),
    durable: bool = True,
) -> Copied:
    """Writes the file's tensors to `location`, with the given values.

    `without` are the keys of texts that would not be true of the copy.
    """
    graph = file.graph(subtree=subtree)
    skipped = lookup.skipped(graph.root, skip, "the file")
    _refuse_parts_of_nested_state(graph.root, skipped)
    if step_of(location.name) is None:  # Nothing could resume from it.
        skipped |= _notes_of_the_callback(graph.root)
    nodes = reachable(graph.root, skipped)
    stored = [node for node in nodes if isinstance(node, StoredNode)]
    if not any(node.keys for node in stored):
        raise CheckpointError(f"There is nothing to write to {location}.")
    is_whole = subtree is None and not skipped and isinstance(file, Reader)
    if is_whole and graph.scheme is Scheme.OBJECTS and not is_safetensors(location):
        same = {key: key for key in file.tensors if key not in without}
        return Copied(
            str(location), _write_bundle(file, location, values, same, {}), {}
        )
    listed = catalog.tensors_in(file, None if subtree is None else graph.root)
    reached = [n for n in reachable(graph.root) if isinstance(n, StoredNode)]
    known = {key for node in reached for key in node.keys.values()}
    left_out = {
        tensor.path: "it belongs to no object that is copied"
        for tensor in listed
        if tensor.key not in known
    }
    old_keys, texts = _encoded(graph, nodes)
    of_others = _of_other_processes(file, old_keys, texts)
    if not is_safetensors(location):
        if subtree is None and step_of(location.name) is None and not skip:
            records = {RECORD_KEY, SETTINGS_KEY}.intersection(file.tensors).difference(
                without
            )
            old_keys |= {key: key for key in records}  # For `info`.
        count = _write_bundle(file, location, values, old_keys | of_others, texts)
        return Copied(str(location), count, left_out)
    if of_others:
        left_out["(other processes)"] = "safetensors has only the first one's own state"
    for node in nodes:
        if isinstance(node, LeftOutNode):
            left_out[node.path] = "the source has only its checksum, as it was frozen"
    names = {tensor.key: [tensor.path] for tensor in listed if tensor.key in known}
    foreign = naming.foreign_names(graph, nodes)
    names = {key: foreign.get(key) or names[key] for key in old_keys.values()}
    _write_safetensors(
        file, location, values, names, old_keys, texts, not foreign, durable
    )
    return Copied(str(location), len(names), left_out)


def _notes_of_the_callback(root: Node) -> set[Node]:
    """What it keeps beside the model, but for the user's own state."""
    holders = [node for node in root.children.values() if node.role is Role.FIT]
    notes = {n for h in holders for n in h.children.values() if n.role is Role.FIT}
    return notes | {
        holder for holder in holders if notes.issuperset(holder.children.values())
    }


def _of_other_processes(
    file: WeightsFile, old_keys: Mapping[str, str], texts: dict[str, bytes]
) -> dict[str, str]:
    """The old key for each new one of theirs. `texts` gains the list of what differs."""
    count, differing = file.as_process(0, 1)
    new_keys = {old: new for new, old in old_keys.items()}
    stems = {
        old.partition(keys.VALUE_END)[0]: new.partition(keys.VALUE_END)[0]
        for old, new in new_keys.items()
    }
    found = {}
    for rank in range(1, count):
        above = keys.of_process(rank, "")
        for key in [key for key in file.tensors if key.startswith(above)]:
            # Its nested state may have arrays that the first one's lacks.
            stem, *rest = key.removeprefix(above).partition(keys.VALUE_END)
            if stem in stems:
                found[above + stems[stem] + "".join(rest)] = key
    if found:
        listed = [new_keys[key] for key in differing if key in new_keys]
        texts[keys.PROCESSES_KEY] = json.dumps(
            {"count": count, "keys": listed}
        ).encode()
    return found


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
    prefix: Location,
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
    location: Location,
    values: Values,
    names: Mapping[str, list[str]],
    old_keys: Mapping[str, str],
    texts: Mapping[str, bytes],
    has_paths: bool,
    durable: bool,
) -> None:
    """Writes each tensor under its `names`, given by old key. Text goes into the metadata."""
    key_of = {name: key for key, own in names.items() for name in own}
    if len(key_of) < sum(map(len, names.values())):
        raise CheckpointError(
            f"Cannot write {location}: two tensors would get one name."
        )
    specs = {name: file.tensors[key] for name, key in key_of.items()}
    text_names = [name for name, spec in specs.items() if spec.dtype is dtypes.STRING]
    strings = dict(
        zip(text_names, values([key_of[n] for n in text_names]), strict=True)
    )
    specs = {name: spec for name, spec in specs.items() if name not in strings}
    for name, spec in specs.items():
        if reason := safetensors.objection(name, spec):
            raise CheckpointError(
                f"Cannot write {paths.printable(name)} to {location}: {reason}. Skip it, or "
                "write a checkpoint under another name."
            )
    noted = carried.as_json(
        texts,
        {new: names[old][0] for new, old in old_keys.items()},
        strings,
        [name for own in names.values() for name in own[1:]],
        has_paths=has_paths,
    )
    safetensors.write(
        location,
        specs,
        lambda some: values([key_of[n] for n in some]),
        noted,
        durable=durable,
    )


def convert(
    source: PathLike,
    destination: PathLike,
    subtree: str | None,
    skip: Sequence[str],
    step: Step = None,
) -> Copied:
    with opened(source, step) as file:
        location = location_to_write(destination, [file])
        file.check_whole()
        return copy(
            file,
            location,
            lambda keys: map(file.read, file.in_turn(keys)),
            subtree=subtree,
            skip=skip,
        )
