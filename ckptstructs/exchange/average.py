"""`average_weights`: the mean of several files of one model."""

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from ckptstructs import errors
from ckptstructs.errors import ArgumentError, LoadReport, MismatchError, shortened
from ckptstructs.exchange import copying
from ckptstructs.exchange.treatments import Treatment, treatments_in
from ckptstructs.formats import catalog
from ckptstructs.formats.bundle.keys import of_process
from ckptstructs.formats.opening import as_step, opened
from ckptstructs.formats.run_choice import Step
from ckptstructs.formats.run_records import RECORD_KEY, SETTINGS_KEY
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.nodes import Node, StackNode, StoredNode
from ckptstructs.graph.roles import Role
from ckptstructs.graph.traversal import firm_leaves
from ckptstructs.storage.locations import PathLike
from ckptstructs.storage.store import retried


def average_weights(
    paths: Iterable[PathLike], destination: PathLike, *, step: Step = None
) -> str:
    """Writes the mean of several files of one model, holding one tensor at a time.

    Floats are summed in double precision. Counters, seeds and plain numbers come from the
    last file. The destination is replaced all at once.

    Args:
        paths: The files, in any form that `load_weights` takes.
        destination: A name that ends in `.safetensors`, or else a checkpoint's prefix.
        step: The step to take from each, if they are the folders of runs.

    Returns:
        The destination, to pass to `load_weights`.

    Raises:
        MismatchError: The files differ in structure, quantized weights, vocabularies
            or frozen base. Nothing was written.
    """
    if not isinstance(paths, Iterable) or isinstance(paths, str | bytes):
        raise TypeError(f"average_weights takes a list of paths, not {paths!r}.")
    copied, _ = retried(partial(average, list(paths), destination, as_step(step)))
    if left_out := list(copied.left_out):
        errors.warn(f"{copied.destination} cannot hold {shortened(left_out)}.")
    return copied.destination


def average(
    paths: Sequence[PathLike], destination: PathLike, step: Step = None
) -> tuple[copying.Copied, int]:
    """Writes the mean of the files. Also returns how many tensors were averaged."""
    if not paths:
        raise ArgumentError("There are no files to average.")
    with contextlib.ExitStack() as stack:
        sources = [_Source(stack.enter_context(opened(path, step))) for path in paths]
        location = copying.location_to_write(destination, (s.file for s in sources))
        last = sources[-1]
        _leave_buffers_to_the_last(sources)
        for source in sources[:-1]:
            _refuse_if_different(source, last)
        weights = {t.key: n for n, t in last.treated_as(Treatment.WEIGHT).items()}
        if not weights:
            raise ArgumentError(f"{last.file.name} has no weights to average.")

        def values(keys: Sequence[str]) -> Iterator[Array]:
            turns = [
                s.file.in_turn(
                    [s.tensors[weights[k]].key for k in keys if k in weights]
                )
                for s in sources
            ]
            for key in keys:
                if key in weights:
                    reads = zip(sources, map(next, turns), strict=True)
                    yield _mean([partial(s.file.read, own) for s, own in reads])
                else:
                    yield last.file.read(key)

        copied = copying.copy(
            last.file, location, values, without=[RECORD_KEY, SETTINGS_KEY]
        )
        return copied, len(weights)


@np.errstate(all="ignore")
def _mean(reads: Sequence[partial[Array]]) -> Array:
    total = reads[0]()
    dtype = total.dtype
    total = total.astype("complex128" if dtype.kind == "c" else "float64")
    for read in reads[1:]:
        total += read()
    total /= len(reads)
    return total.astype(dtype, copy=False)


class _Source:
    def __init__(self, file: WeightsFile) -> None:
        file.check_whole()
        self.file, root = file, file.graph().root
        self.nodes = {name: node for node, name in catalog.identities(root).items()}
        self.tensors = {tensor.identity: tensor for tensor in catalog.tensors_in(file)}
        self.treatments = treatments_in(file, root)
        count, differing = file.as_process(0, 1)
        firsts = [tensor for tensor in self.tensors.values() if tensor.key in differing]
        for rank, first in itertools.product(range(1, count), firsts):
            if spec := file.tensors.get(key := of_process(rank, first.key)):
                path, identity = (
                    f"{first.path} of process {rank}",
                    (rank, first.identity),
                )
                self.tensors[identity] = catalog.Tensor(
                    path, key, spec.dtype, spec.shape, spec.size, identity
                )
                self.treatments[key] = self.treatments[first.key]

    def treated_as(self, treatment: Treatment) -> dict[Hashable, catalog.Tensor]:
        return {
            n: t for n, t in self.tensors.items() if self.treatments[t.key] is treatment
        }

    def plain_arrays(self) -> dict[Hashable, catalog.Tensor]:
        nodes = [n for n in self.nodes.values() if isinstance(n, StoredNode)]
        keys = {key for n in nodes if n.role is Role.ARRAY for key in n.keys.values()}
        return {name: t for name, t in self.tensors.items() if t.key in keys}

    def outline(self) -> dict[Hashable, tuple[str, object]]:
        """All that must be the same in each file, as a path and a fact about it."""
        found: dict[Hashable, tuple[str, object]] = {
            name: (node.path, None)
            for name, node in self.nodes.items()
            if isinstance(node, StoredNode)
        }
        for name, tensor in self.treated_as(Treatment.WEIGHT).items():
            found[name] = (tensor.path, f"{tensor.dtype.name} {tensor.shape}")
        return found


def _leave_buffers_to_the_last(sources: Sequence[_Source]) -> None:
    """Beside a model, a plain array whose length differs from file to file is no weight."""
    plain = [s.plain_arrays() for s in sources]
    if sources[-1].treated_as(Treatment.WEIGHT).keys() <= plain[-1].keys():
        return
    for name in plain[-1]:
        shapes = [found[name].shape for found in plain if name in found]
        if len({shape[1:] for shape in shapes}) == 1 and len(set(shapes)) > 1:
            for source, found in zip(sources, plain, strict=True):
                source.treatments |= (
                    {found[name].key: Treatment.PROGRESS} if name in found else {}
                )


def _refuse_if_different(one: _Source, last: _Source) -> None:
    problems = _in_structure(one, last) or _in_meaning(one, last)
    if problems:
        lines = [f"{path or 'the root'} {fault}" for path, fault in problems.items()]
        raise MismatchError(
            f"Cannot average {one.file.name} and {last.file.name}. Nothing was written."
            f"\n  {shortened(lines, separator=chr(10) + '  ')}",
            LoadReport(mismatched=list(problems)),
        )


def _in_structure(one: _Source, last: _Source) -> dict[str, str]:
    ours, theirs = one.outline(), last.outline()
    found = {}
    for name, (path, fact) in (theirs | ours).items():
        if name not in ours or name not in theirs:
            found[path] = f"is only in {(one if name in ours else last).file.name}"
        elif fact != theirs[name][1]:
            found[path] = f"is {fact} in one, and {theirs[name][1]} in the other"
    for name, node in one.nodes.items():
        wirings = [_wiring(one, node), _wiring(last, last.nodes.get(name))]
        if all(wirings) and wirings[0] != wirings[1]:
            found[node.path] = "has its layers wired differently, or in another order"
    return found


def _wiring(source: _Source, model: Node | None) -> dict[Hashable, list[int]]:
    """For each layer with weights, a digest of what feeds it and of the outputs it ends in.

    Unnamed layers are paired by position, which is right only if these agree.
    """
    if not isinstance(model, StackNode) or all(
        layer.label.chosen for layer in model.stack.values() if _has_weights(layer)
    ):
        return {}
    names = {node: name for name, node in source.nodes.items()}
    digests: list[int] = []
    found: dict[Hashable, list[int]] = {}
    for call in model.wiring:
        fed = [(digests[number], output) for number, output in call.sources]
        name = (
            names.get(call.layer) if call.layer and _has_weights(call.layer) else None
        )
        fed = sorted(fed) if call.is_symmetric else fed
        digests.append(hash((name, call.detail, call.key, tuple(fed))))
        if name or call.ends:
            found.setdefault(name or call.ends, []).append(
                hash((digests[-1], call.ends))
            )
    return {name: sorted(listed) for name, listed in found.items()}


def _has_weights(layer: Node) -> bool:
    return any(isinstance(n, StoredNode) for n in firm_leaves(layer))


def _in_meaning(one: _Source, last: _Source) -> dict[str, str]:
    bases = catalog.frozen_in(last.file)
    found = {
        node.path: "is frozen, and has another value in each"
        for name, node in catalog.frozen_in(one.file).items()
        if name not in bases or node.checksum != bases[name].checksum
    }
    ours, theirs = one.treated_as(Treatment.MEANING), last.treated_as(Treatment.MEANING)
    for name, tensor in (ours | theirs).items():
        if not (
            name in ours
            and name in theirs
            and np.array_equal(
                one.file.read(ours[name].key), last.file.read(tensor.key)
            )
        ):
            found[tensor.path] = (
                "differs, and quantized weights, integers or a vocabulary have no mean"
            )
    return found
