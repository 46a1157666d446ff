"""The first step of a load: the root made ready, its graph, and the match with the file's."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckptstructs.adapters.keras import feature_space, frozen, layers, listed, optimizers
from ckptstructs.adapters.keras.layer_nodes import LAYERS
from ckptstructs.adapters.keras.optimizer_nodes import OPTIMIZERS
from ckptstructs.adapters.keras.variables import transfer_for
from ckptstructs.checkpoint import building
from ckptstructs.formats.weights_file import FileGraph, WeightsFile
from ckptstructs.graph import lookup
from ckptstructs.graph.lookup import Selector
from ckptstructs.graph.nodes import VariableNode
from ckptstructs.graph.schemes import Scheme
from ckptstructs.live.transfer import Transfer
from ckptstructs.live.walk import Walk
from ckptstructs.matching.match import Match, Rename
from ckptstructs.matching.plan import Plan


class Prepared(NamedTuple):
    """`built` has the optimizers that this load has built."""

    live: Walk
    saved: FileGraph
    match: Match
    transfer: Transfer
    built: list[Any]


def prepare(
    file: WeightsFile,
    root: Any,
    subtree: str | None,
    rename: Rename,
    skip: Sequence[Selector],
    session: Any,
    undo: contextlib.ExitStack,
    is_of_a_run: bool,
    by_position: bool,
) -> Prepared:
    """Builds the optimizers that the file has state for. `undo` gets what unbuilds them."""
    live = Walk(root, is_loading=True, is_of_a_run=is_of_a_run)
    classes = {type(layer).__name__ for layer in live.objects_of(LAYERS)}
    saved = file.graph({*classes, *layers.built_in_names()} if classes else (), subtree)
    transfer = transfer_for(live.variables(), session)
    _describe_as_the_file_does(live, saved)
    built = []
    unbuilt = [
        n for n in live.of(OPTIMIZERS) if not optimizers.is_built(live.objects[n])
    ]
    spaces = feature_space.unbuilt_preprocessors(live.objects_of(LAYERS))
    if unbuilt or spaces:
        # Only a match of the weights tells which of them a saved optimizer has trained.
        outside = _outside_optimizers(live, rename, skip)
        survey = _match(live, saved, *outside, by_position, must_match=False)
        if spaces and Plan(survey).unbuilt:
            feature_space.build(spaces)
            return prepare(
                file,
                root,
                subtree,
                rename,
                skip,
                session,
                undo,
                is_of_a_run,
                by_position,
            )
        for optimizer, trained in building.needed(live, survey, unbuilt):
            undo.callback(optimizers.keep(optimizer))
            optimizers.build(optimizer, trained, transfer.session)
            built.append(optimizer)
    for node in frozen.untrained(live) if live.of(OPTIMIZERS) else ():
        if isinstance(node, VariableNode):
            node.is_frozen = True
    match = _match(live.finish(), saved, rename, skip, by_position, must_match=True)
    live.locate_variables(match.path_when_saved)
    return Prepared(live, saved, match, transfer, built)


def _describe_as_the_file_does(live: Walk, saved: FileGraph) -> None:
    if saved.scheme is not Scheme.OBJECTS:
        listed.describe(live, saved.scheme)
    if not saved.has_all_wiring:
        listed.note_positions(live)
    live.recast(saved.recast)


def _match(
    live: Walk,
    saved: FileGraph,
    rename: Rename,
    skip: Sequence[Selector],
    by_position: bool,
    *,
    must_match: bool,
) -> Match:
    skipped = lookup.expand(skip, live.root, saved.root, must_match=must_match)
    return Match(
        live.root, saved.root, rename, skipped, saved.scheme, by_position=by_position
    )


def _outside_optimizers(
    live: Walk, rename: Rename, skip: Sequence[Selector]
) -> tuple[Rename, list[Selector]]:
    """Paths into an optimizer mean nothing until the walk is finished."""
    inside = tuple(f"{node.path}/" for node in live.of(OPTIMIZERS))
    if isinstance(rename, Mapping):
        rename = {old: new for old, new in rename.items() if not new.startswith(inside)}
    return rename, [
        s for s in skip if not (isinstance(s, str) and s.startswith(inside))
    ]
