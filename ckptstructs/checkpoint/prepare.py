"""The first step of a load: the root made ready, its graph, and the match with the file's."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptstructs.adapters.keras import feature_space, frozen, layers, listed, optimizers
from ckptstructs.adapters.keras.layer_nodes import LAYERS
from ckptstructs.adapters.keras.optimizer_nodes import OPTIMIZERS
from ckptstructs.adapters.keras.variables import transfer_for
from ckptstructs.checkpoint import building, token_rows
from ckptstructs.checkpoint.blanks import Blanks
from ckptstructs.checkpoint.options import LoadOptions
from ckptstructs.formats.weights_file import FileGraph, WeightsFile
from ckptstructs.graph import lookup
from ckptstructs.graph.nodes import VariableNode
from ckptstructs.graph.schemes import Scheme
from ckptstructs.live.transfer import Transfer
from ckptstructs.live.walk import Walk
from ckptstructs.matching.match import Match
from ckptstructs.matching.plan import Plan


class Prepared(NamedTuple):
    """Both graphs of a load, their match, and the optimizers that the load has `built`."""

    live: Walk
    saved: FileGraph
    match: Match
    transfer: Transfer
    built: list[Any]


def prepare(
    file: WeightsFile,
    root: Any,
    options: LoadOptions,
    undo: contextlib.ExitStack,
    blanks: Blanks | None,
    *,
    is_of_a_run: bool,
) -> Prepared:
    """Builds the models and optimizers that the file has state for.

    `undo` gets what unbuilds the optimizers. Keras has no way to unbuild a model.
    """
    making = blanks.putting_off if blanks else contextlib.nullcontext
    tried: dict[int, Iterator[None]] = {}
    while True:
        live = Walk(root, is_loading=True, is_of_a_run=is_of_a_run)
        classes = {type(layer).__name__ for layer in live.objects_of(LAYERS)}
        known = {*classes, *layers.built_in_names()} if classes else ()
        saved = file.graph(known, options.subtree)
        transfer = transfer_for(
            live.variables(), options.session, leaves_blanks=bool(blanks)
        )
        _describe_as_the_file_does(live, saved)
        unbuilt = [
            n for n in live.of(OPTIMIZERS) if not optimizers.is_built(live.objects[n])
        ]
        spaces = feature_space.unbuilt_preprocessors(live.objects_of(LAYERS))
        may_build = not (
            transfer.session or all(v.built for v in live.objects_of(LAYERS))
        )
        if not (unbuilt or spaces or may_build):
            break
        # Only a match of the weights tells what the file has state for.
        survey = _match(
            live, saved, _outside_optimizers(live, options), must_match=False
        )
        if spaces and Plan(survey).unbuilt:
            feature_space.build(spaces)
            continue
        with making():
            if not (may_build and building.build_model(live, survey, tried)):
                break
    built = []
    for optimizer, trained in building.needed(live, survey, unbuilt) if unbuilt else ():
        undo.callback(optimizers.snapshot(optimizer))
        with making():
            optimizers.build(optimizer, trained, transfer.session)
        built.append(optimizer)
    for node in frozen.untrained(live) if live.of(OPTIMIZERS) else ():
        if isinstance(node, VariableNode):
            node.is_frozen = True
    match = _match(live.finish(), saved, options, must_match=True)
    live.locate_variables(match.path_when_saved)
    return Prepared(live, saved, match, transfer, built)


def _describe_as_the_file_does(live: Walk, saved: FileGraph) -> None:
    if saved.scheme is not Scheme.OBJECTS:
        listed.describe(live, saved.scheme)
    if not saved.has_all_wiring:
        listed.note_positions(live)
    live.recast(saved.recast)


def _match(
    live: Walk, saved: FileGraph, options: LoadOptions, *, must_match: bool
) -> Match:
    skipped = lookup.expand(options.skip, live.root, saved.root, must_match=must_match)
    skipped += token_rows.kept_lookups(options.grow, live)
    return Match(
        live.root,
        saved.root,
        options.rename,
        skipped,
        saved.scheme,
        by_position=options.by_position,
    )


def _outside_optimizers(live: Walk, options: LoadOptions) -> LoadOptions:
    """Paths into an optimizer mean nothing until the walk is finished."""
    inside = tuple(f"{node.path}/" for node in live.of(OPTIMIZERS))
    rename, skip = options.rename, options.skip
    if isinstance(rename, Mapping):
        rename = {old: new for old, new in rename.items() if not new.startswith(inside)}
    skip = [s for s in skip if not (isinstance(s, str) and s.startswith(inside))]
    return options._replace(rename=rename, skip=skip)
