"""`save_weights`, in two halves: capturing the values, and writing them."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from ckptstructs import threads
from ckptstructs.adapters import workers
from ckptstructs.adapters.keras import active
from ckptstructs.adapters.keras.classes import is_layer
from ckptstructs.adapters.keras.layer_nodes import LAYERS
from ckptstructs.adapters.keras.variables import transfer_for
from ckptstructs.checkpoint import division, frozen_weights, memory, watching
from ckptstructs.distributed.teams import ALONE, Rendezvous
from ckptstructs.errors import ArgumentError, CheckpointError
from ckptstructs.formats.bundle import commit, prefixes
from ckptstructs.formats.bundle.encode import Encoding
from ckptstructs.formats.bundle.keys import PROCESSES_KEY, of_process
from ckptstructs.formats.bundle.writer import Tensor
from ckptstructs.formats.run_records import SETTINGS_KEY, Settings
from ckptstructs.graph import dtypes, lookup, regions, traversal
from ckptstructs.graph.dtypes import Array, DType, Shape
from ckptstructs.graph.lookup import Selector
from ckptstructs.graph.nodes import DataNode, FoldedNode, LeafNode, Node, VariableNode
from ckptstructs.graph.regions import Region
from ckptstructs.live import plain
from ckptstructs.live.leaves import ArrayLeaf, Arrays
from ckptstructs.live.sharded import ShardedBackend
from ckptstructs.live.transfer import Transfer
from ckptstructs.live.walk import Walk
from ckptstructs.matching.explain import HOW_TO_BUILD
from ckptstructs.storage import locations

if TYPE_CHECKING:
    from ckptstructs.checkpoint.with_layout import Layout

# A key, its variable, and the regions that make up one slice of that.
_Slice = tuple[str, VariableNode, list[Region]]


@memory.collector_paused()
def save_weights(
    root: Any,
    path: locations.PathLike,
    *,
    layout: "Layout | None" = None,
    skip: Selector | Iterable[Selector] = (),
    skip_frozen: bool = False,
    fsync: bool = True,
    session: Any = None,
    collective: bool = False,
) -> str:
    """Saves all state that is reachable from `root`, as a TensorFlow checkpoint or safetensors.

    At every instant, `path` holds the whole old checkpoint or the whole new one.

    Args:
        root: A model, layer, container or module, or a dict that holds those and any
            other state of a run. A compiled model's optimizer is saved with it.
        path: The prefix of the files to write, or an fsspec URL. Missing folders are made.
            A name that ends in `.safetensors` is one file of that format.
        layout: Has a Keras model saved as the `state_dict` of its torch twin, in
            safetensors: a `WeightLayout`, or `"torch"` if it has the module's paths.
        skip: What to leave out: a path such as `"optimizer"`, a compiled pattern that
            matches whole paths, or several of those.
        skip_frozen: Whether to leave out the weights that training cannot change. The
            file then loads only where the root has those same weights.
        fsync: Whether to wait until the files would survive a power cut.
        session: In graph mode, the session to read from. By default, the default one.
        collective: Whether every process of the job makes this call, and they save one
            checkpoint together. That is always so if the root is sharded among them.

    Returns:
        The prefix, to pass to `load_weights`.

    Raises:
        CheckpointError: The root is not built, holds state that cannot be saved, or is
            changed by another thread meanwhile. The old checkpoint is kept.
        OSError: The files cannot be written. The old checkpoint is kept.
    """
    with workers.rendezvous_of(
        workers.together(root, collective=collective)
    ) as rendezvous:
        prefix = prefixes.prefix_to_write(path)
        if rendezvous.size > 1 and workers.are_apart(
            rendezvous, root, str(prefix.absolute())
        ):
            rendezvous = ALONE
        if layout is not None or prefix.suffix.lower() == ".safetensors":
            if rendezvous.size > 1 and workers.together(root, collective=False):
                raise ArgumentError(
                    "Several processes cannot write one safetensors file. Save a "
                    f"checkpoint, and then run: ckptstructs convert THAT {prefix}"
                )
            if rendezvous.is_chief and layout is not None:
                from ckptstructs.checkpoint import with_layout

                if skip_frozen:
                    raise ArgumentError(
                        "torch's files have no way to leave out a frozen base."
                    )
                with_layout.save(
                    root, prefix, layout, lookup.as_selectors(skip), durable=fsync
                )
            elif rendezvous.is_chief:
                _save_as_safetensors(
                    capture(root, skip, session, skip_frozen=skip_frozen), prefix, fsync
                )
            rendezvous.meet()
            return str(prefix)
        captured = capture(
            root, skip, session, skip_frozen=skip_frozen, rendezvous=rendezvous
        )
        batches, sizes, texts = captured.batches, captured.sizes, captured.texts
        commit.write(
            prefix, batches, sizes, texts, durable=fsync, rendezvous=rendezvous
        )
        rendezvous.meet()
    return str(prefix)


def _save_as_safetensors(
    captured: "Capture", location: locations.Location, fsync: bool
) -> None:
    # Here, since that format's library is slow to import.
    from ckptstructs.checkpoint import as_safetensors

    tensors = [tensor for batch in captured.batches for tensor in batch]
    file = as_safetensors.CapturedFile(tensors, captured.texts)
    as_safetensors.write(location, file, captured.confirm, durable=fsync)


@dataclasses.dataclass
class Capture:
    """This process's part of a checkpoint, to be written before its variables next change.

    Attributes:
        batches: The tensors. Each batch is read from the variables when it is reached.
        sizes: About how large each tensor is.
        floats: For a run's step, the tensors that its NaN guard may look at.
        confirm: Raises if the root has changed since. The end of `batches` calls it.
    """

    batches: Iterable[Sequence[Tensor]]
    sizes: list[int]
    texts: dict[str, bytes]
    floats: watching.Floats
    confirm: Callable[[], object]


class RunHooks(NamedTuple):
    """What a run adds to a save: the weights that it began with, and what made the step."""

    base: frozen_weights.Base
    settings: Callable[[Walk], Settings]


@memory.collector_paused()
def capture(
    root: Any,
    skip: Selector | Iterable[Selector] = (),
    session: Any = None,
    *,
    skip_frozen: bool = False,
    run: RunHooks | None = None,
    rendezvous: Rendezvous = ALONE,
) -> Capture:
    is_of_a_run = run is not None
    live = Walk(root, is_joint=rendezvous.size > 1, is_of_a_run=is_of_a_run).finish()
    skipped = lookup.skipped(live.root, lookup.as_selectors(skip), "the root")
    unfolded = traversal.folded_around(skipped)
    nodes = traversal.reachable(live.root, skipped, unfolded=unfolded)
    variables = [node for node in nodes if isinstance(node, VariableNode)]
    transfer = transfer_for(map(live.objects.__getitem__, variables), session)
    for node, reason in live.separated(set(nodes)) if live.inseparable else ():
        live.refuse(node, f"after a load it {reason}")
    live.raise_refusals(nodes, "save")
    _refuse_if_unbuilt(live, nodes)
    writes = watching.Writes(live, nodes, transfer)
    live.locate_variables(lambda node: None if node in skipped else node.path)
    at_hand = _read_states(
        live, [n for n in nodes if n not in unfolded], transfer.session
    )
    left_out = (
        frozen_weights.left_out(nodes, live, transfer, rendezvous)
        if skip_frozen
        else {}
    )
    if run and skip_frozen:
        left_out = run.base.unchanged(left_out, live, transfer, rendezvous)
    encoding = Encoding(nodes, active.generation_in_use(), left_out, unfolded)
    keys, texts = (
        encoding.keys | _take_out_sharded(at_hand, encoding.keys, live),
        encoding.texts(),
    )
    variables = [node for node in keys if isinstance(node, VariableNode)]
    jointly = [n for n in variables if transfer.is_read_jointly(live.objects[n])]
    arrays = transfer.read([live.objects[node] for node in jointly])
    at_hand |= {node: {"": array} for node, array in zip(jointly, arrays, strict=True)}

    slices: list[_Slice] = []
    if rendezvous.size > 1:
        own = division.divide(keys, at_hand, live, transfer, rendezvous)
        texts |= _of_processes(own.differing, keys, at_hand, rendezvous.size)
        slices = [(keys[node], node, shards) for node, shards in own.slices]
        keys = {
            node: of_process(rendezvous.rank, key)
            if rendezvous.rank and node in own.differing
            else key
            for node, key in keys.items()
            if node in own.whole
        }
    at_once = [
        Tensor(keys[node] + suffix, _type_of(node, array), array)
        for node, named in at_hand.items()
        if node in keys
        for suffix, array in named.items()
    ]
    later = [node for node in variables if node in keys and node not in at_hand]
    sizes = [node.size for node in later]
    slice_sizes = [
        sum(map(regions.count, shards)) * n.dtype.width for _, n, shards in slices
    ]

    def read(some: list[VariableNode]) -> list[Tensor]:
        arrays = transfer.read([live.objects[node] for node in some])
        pairs = zip(some, arrays, strict=True)
        return [Tensor(keys[node], node.dtype, array) for node, array in pairs]

    def batches() -> Iterator[list[Tensor]]:
        with writes.refused():
            yield at_once
            yield from (read(later[part]) for part in threads.batches(sizes))
            for part in threads.batches(slice_sizes):
                yield [_read_slice(one, live, transfer) for one in slices[part]]

    floats = watching.Floats({}, {}, {})
    if run:
        texts[SETTINGS_KEY] = json.dumps(run.settings(live)).encode()
        floats = watching.floats_in(
            live, [*encoding.keys.items(), *keys.items()], at_hand
        )
    all_sizes = sizes + slice_sizes + [tensor.array.nbytes for tensor in at_once]
    return Capture(batches(), all_sizes, texts, floats, writes.raise_if_changed)


def _take_out_sharded(
    at_hand: dict[Node, Arrays], keys: Mapping[LeafNode, str], live: Walk
) -> dict[LeafNode, str]:
    """Makes a variable of each array in an object's state that lies across processes."""
    found: dict[LeafNode, str] = {}
    for node in filter(keys.__contains__, live.states):
        arrays: Mapping[str, Any] = at_hand[node]
        sharded = {suffix: a for suffix, a in arrays.items() if type(a) is ArrayLeaf}
        for suffix, leaf in sharded.items():
            variable = leaf.node(live)
            variable.path = node.path + suffix
            found[variable] = keys[cast(LeafNode, node)] + suffix
        at_hand[node] = {s: array for s, array in arrays.items() if s not in sharded}
    return found


def _type_of(node: Node, array: Array) -> DType:
    return node.dtype if isinstance(node, VariableNode) else dtypes.of_array(array)


def _read_slice(wanted: _Slice, live: Walk, transfer: Transfer) -> Tensor:
    key, node, shards = wanted
    variable = live.objects[node]
    box = regions.around(shards)
    shape = cast(Shape, node.shape)
    array = cast(ShardedBackend, transfer.sharded(variable)).joined(
        variable, shards, box
    )
    return Tensor(
        key, node.dtype, array, None if array.shape == shape else (box, shape)
    )


def _of_processes(
    differing: set[Node],
    keys: Mapping[LeafNode, str],
    at_hand: Mapping[Node, Arrays],
    count: int,
) -> dict[str, bytes]:
    listed = [
        key + suffix
        for node, key in keys.items()
        if node in differing
        for suffix in at_hand.get(node, [""])
    ]
    noted = json.dumps({"count": count, "keys": listed}).encode()
    return {PROCESSES_KEY: noted} if differing else {}


def _read_states(live: Walk, nodes: list[Node], session: Any) -> dict[Node, Arrays]:
    """The arrays of all that is no variable. Raises for all that cannot be read."""
    found: dict[Node, Arrays] = {}
    cause = None
    for node in nodes:
        try:
            if type(node) is FoldedNode:
                found[node] = plain.read(live.objects[node], node)
            elif node in live.states:
                found[node] = live.states[node].read(session)
        except (MemoryError, OSError):
            raise
        except Exception as error:  # A user's own method can raise anything.
            is_ours = isinstance(error, CheckpointError)
            live.refuse(
                node, str(error).rstrip(".") if is_ours else f"it raised {error!r}"
            )
            cause = cause or (None if is_ours else error)
    live.raise_refusals(nodes, "save", cause)
    return found


def _refuse_if_unbuilt(live: Walk, nodes: list[Node]) -> None:
    """Raises if the root holds a model that is not built, or no state at all.

    A checkpoint of an unbuilt model would look like a backup, and hold no weight.
    """
    is_plain = isinstance(live.root, DataNode)
    for top in live.root.children.values() if is_plain else [live.root]:
        if is_layer(live.objects[top]) and not live.objects[top].built and top in nodes:
            # Neither a model that is only called through its parts nor one with a
            # spare layer ever counts as built, so look for a layer that has weights.
            inner = [
                n for n in traversal.reachable(top)[1:] if live.handler(n) is LAYERS
            ]
            if not any(map(traversal.holds_weights, inner or [top])):
                raise CheckpointError(
                    f"Cannot save {top.shown}: it is not built. {HOW_TO_BUILD}"
                )
    if not traversal.leaves_among(nodes):
        raise CheckpointError("There is nothing to save: the root holds no state.")
