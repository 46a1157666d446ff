"""What `layout=` does in a load and in a save."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from ckptstructs import errors
from ckptstructs.adapters.keras import steady_paths, torch_rules
from ckptstructs.adapters.keras.layer_nodes import LAYERS
from ckptstructs.adapters.keras.variables import transfer_for
from ckptstructs.checkpoint import watching
from ckptstructs.checkpoint.options import LoadOptions
from ckptstructs.errors import (
    ArgumentError,
    CheckpointError,
    LoadReport,
    MismatchError,
    shortened,
)
from ckptstructs.formats.foreign import safetensors
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import lookup
from ckptstructs.graph.dtypes import Array
from ckptstructs.graph.lookup import Selector
from ckptstructs.graph.nodes import Node
from ckptstructs.graph.traversal import reachable
from ckptstructs.layouts.from_torch import FromTorch
from ckptstructs.layouts.layout import WeightLayout
from ckptstructs.layouts.to_torch import ToTorch
from ckptstructs.live.walk import Walk
from ckptstructs.matching.explain import HOW_TO_BUILD
from ckptstructs.storage.locations import Location

Layout = WeightLayout | Literal["torch"]


def _layout_for(live: Walk, layout: Layout, skipped: set[Node]) -> WeightLayout:
    if not (isinstance(layout, WeightLayout) or layout == "torch"):
        raise ArgumentError(
            f'layout must be "torch" or a WeightLayout, not {layout!r}. To read one from a '
            "file, call WeightLayout.load."
        )
    if not live.of(LAYERS):
        raise ArgumentError("layout is for a Keras model. torch's own need none.")
    if not steady_paths.of_weights(live):
        raise CheckpointError(f"This model has no weights yet. {HOW_TO_BUILD}")
    return (
        layout
        if isinstance(layout, WeightLayout)
        else torch_rules.layout_of(live, skipped)
    )


def load(
    file: WeightsFile,
    root: Any,
    layout: Layout,
    options: LoadOptions,
    load_from: Callable[[WeightsFile, Any, LoadOptions], LoadReport],
) -> LoadReport:
    """Loads a torch file. `skip` names parts of the model, or keys that the layout lacks."""
    live, skip = Walk(root).finish(), options.skip
    known = [
        path
        for path in lookup.expand(skip, live.root, must_match=False)
        if lookup.find(live.root, path)
    ]
    skipped = lookup.skipped(live.root, known, "the root")
    found, active = (
        _layout_for(live, layout, skipped),
        set(reachable(live.root, skipped)),
    )
    weights = steady_paths.of_weights(live)
    paths = {path: node.path for path, node in weights.items()}
    left_out = {node.path for node in weights.values() if node not in active}
    view = FromTorch(file, options.subtree, found, paths, left_out, skip)
    unknown = [
        s
        for s in skip
        if isinstance(s, str) and s not in known and s not in view.skipped
    ]
    skip = [*known, *unknown, *filter(None, map(paths.get, found.keras_only))]
    try:
        return load_from(view, root, options._replace(subtree=None, skip=skip))
    except MismatchError as error:
        if not (
            absent := [view.absent[p] for p in error.report.missing if p in view.absent]
        ):
            raise
        message = (
            f"{error}\nThe torch keys that the file lacks are {shortened(absent)}."
        )
        if len(absent) == len(found.weights) and (
            above := view.subtree_with(absent[0])
        ):
            message += f" The module seems to sit further down. Pass subtree={above!r}."
        raise MismatchError(message, error.report) from None


def save(
    root: Any,
    location: Location,
    layout: Layout,
    skip: Sequence[Selector],
    *,
    durable: bool,
) -> None:
    """Writes the `state_dict` of the model's twin, and nothing else."""
    if location.suffix.lower() != safetensors.SUFFIX:
        raise ArgumentError(
            f"With a layout, the name must end in .safetensors, unlike {location}."
        )
    live = Walk(root).finish()
    skipped = lookup.skipped(live.root, skip, "the root")
    found, active = (
        _layout_for(live, layout, skipped),
        set(reachable(live.root, skipped)),
    )
    weights = steady_paths.of_weights(live)
    written = {path: node for path, node in weights.items() if node in active}
    _refuse_if_of_another_model(found, weights, written)
    transfer = transfer_for(live.variables())
    writes = watching.Writes(live, list(active), transfer)
    made = ToTorch(
        found,
        {path: node.dtype for path, node in written.items()},
        lambda path: transfer.read([live.objects[written[path]]])[0],
    )
    if made.incomplete:
        raise CheckpointError(
            f"These weights make just a part of {shortened(made.incomplete)}."
        )
    if found.torch_only:
        errors.warn(
            f"{location} will lack {shortened(found.torch_only)}, which only the module has."
        )

    def values(keys: Sequence[str]) -> Iterator[Array]:
        with writes.refused():
            yield from map(made.tensor, keys)

    safetensors.write(location, made.specs, values, durable=durable)


def _refuse_if_of_another_model(
    layout: WeightLayout, weights: dict[str, Any], written: dict[str, Any]
) -> None:
    faults = {
        path: "is only in the layout" for path in layout.weights if path not in weights
    }
    for path, node in written.items():
        if source := layout.weights.get(path):
            if (shape := source.shapes(layout.shapes_of(source))[-1]) != node.shape:
                faults[node.path] = f"is {shape} in the layout, {node.shape} here"
        elif path not in layout.keras_only:
            faults[node.path] = "is not in the layout"
    if faults:
        lines = shortened(
            [f"{path} {fault}" for path, fault in faults.items()], separator="\n  "
        )
        raise MismatchError(
            f"The layout does not fit this model. Nothing was saved.\n  {lines}",
            LoadReport(mismatched=list(faults)),
        )
