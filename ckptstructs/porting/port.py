"""`port_weights`: find the layout with random weights, apply it to the real ones, and prove it."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ckptstructs import interrupts
from ckptstructs.adapters.imported import is_instance
from ckptstructs.adapters.keras.classes import is_layer
from ckptstructs.adapters.keras.twin import KerasTwin, Weight
from ckptstructs.errors import (
    ArgumentError,
    CheckpointError,
    LoadReport,
    MismatchError,
    shortened,
)
from ckptstructs.graph import lookup
from ckptstructs.graph.lookup import Selector
from ckptstructs.graph.traversal import reachable
from ckptstructs.layouts.from_torch import names_key
from ckptstructs.layouts.layout import WeightLayout
from ckptstructs.layouts.steps import Source
from ckptstructs.layouts.to_torch import ToTorch
from ckptstructs.matching.explain import HOW_TO_BUILD
from ckptstructs.porting import outputs
from ckptstructs.porting.candidates import Candidates
from ckptstructs.porting.diagnosis import Diagnosis, Finding, has_another_setting
from ckptstructs.porting.search import Attempt, Search

if TYPE_CHECKING:
    from ckptstructs.adapters.torch.twin import TorchTwin

# By the narrowest float: the default tolerance, and how far rounding takes one layer's output.
_PRECISIONS = {
    "bfloat16": (5e-2, 5e-3),
    "float16": (1e-2, 1e-3),
    "float32": (1e-4, 2e-6),
}
_IDLE_BELOW = 1e-6


def port_weights(
    source: Any,
    target: Any,
    source_inputs: Any,
    target_inputs: Any,
    *,
    skip: Selector | Iterable[Selector] = (),
    tolerance: float | None = None,
) -> WeightLayout:
    """Copies the weights of a torch module into its Keras twin, or the other way round.

    It runs both in inference mode, and pairs the weights by what the layers compute. It
    returns only if every output of the Keras model then equals one of the module's, up to
    the order of axes. The source is left as it was, and after an error the target too.

    Args:
        source: A torch module, or a built Keras model on any backend.
        target: The other of the two.
        source_inputs: What to run the source on. For torch, a tuple is positional
            arguments and a dict is keywords.
        target_inputs: The same values, as the target takes them.
        skip: Weights to leave as they are, on either side: a Keras path, a torch key or
            module, a compiled pattern that matches whole ones, or several of those.
        tolerance: How far an output may be off, times its largest value if that is above 1.
            By default 1e-4, or 1e-2 for float16 and 5e-2 for bfloat16.

    Returns:
        The `WeightLayout`, with which `load_weights` and `save_weights` do the same for files.

    Raises:
        MismatchError: The two compute different things, or a weight of the target has no
            pair. It names the first layer that differs.
    """
    is_from_torch = _is_module(source)
    sides = (source, source_inputs), (target, target_inputs)
    (module, torch_inputs), (model, keras_inputs) = (
        sides if is_from_torch else sides[::-1]
    )
    if not (_is_module(module) and is_layer(model)):
        raise ArgumentError(
            "port_weights takes one torch module and one Keras model, not a "
            f"{type(source).__name__} and a {type(target).__name__}."
        )
    if tolerance is not None and not tolerance >= 0:
        raise ArgumentError(f"tolerance must be zero or more, not {tolerance!r}.")
    from ckptstructs.adapters.torch.twin import TorchTwin

    twins = TorchTwin(module, torch_inputs), KerasTwin(model, keras_inputs)
    if not twins[1].weights:
        raise CheckpointError(f"The Keras model has no weights yet. {HOW_TO_BUILD}")
    given = twins[1].inputs()
    if any(x.ndim > 2 for x in given) and all((x == x.flat[0]).all() for x in given):
        message = "All values of these inputs are equal, which hides their order. Use random ones."
        raise MismatchError(message, LoadReport())
    port = _Port(
        *twins, lookup.as_selectors(skip), tolerance, is_from_torch=is_from_torch
    )
    with np.errstate(all="ignore"):
        return port.run()


def _is_module(value: Any) -> bool:
    """On the torch backend, a Keras layer is a module too."""
    return is_instance(value, "torch", "nn.Module") and not is_layer(value)


class _Port:
    def __init__(
        self,
        module: "TorchTwin",
        model: KerasTwin,
        skip: Sequence[Selector],
        tolerance: float | None,
        *,
        is_from_torch: bool,
    ) -> None:
        self._module, self._model, self._is_from_torch = module, model, is_from_torch
        self._skipped_weights, self._skipped_keys = self._skipped(skip)
        self._skipped_weights |= model.counters
        names = {*model.dtype_names(), *module.dtype_names(), "float32"}
        usual, self._noise = next(
            _PRECISIONS[name] for name in _PRECISIONS if name in names
        )
        self._tolerance = usual if tolerance is None else tolerance
        # Wrong weights are off by a few hundredths at the least, even once they are sorted.
        self._limit = max(5e-3, 10 * self._noise)

    def _skipped(self, skip: Sequence[Selector]) -> tuple[set[Weight], set[str]]:
        root, module = self._model.live.root, self._module
        weights: set[Weight] = set()
        keys: set[str] = set()
        for one in skip:
            nodes = filter(
                None,
                (
                    lookup.find(root, p)
                    for p in lookup.expand([one], root, must_match=False)
                ),
            )
            ours = {
                w
                for node in nodes
                for n in reachable(node)
                if (w := self._model.weights.get(n))
            }
            theirs = {
                module.duplicates.get(k, k)
                for k in (*module.tensors, *module.duplicates)
                if names_key(one, k)
            }
            if not (ours or theirs):
                raise ArgumentError(
                    f"skip has {one!r}, which names no weight of either model."
                )
            # A name that both have means the target's.
            weights |= ours if self._is_from_torch or not theirs else set()
            keys |= theirs if not (self._is_from_torch and ours) else set()
        return weights, keys

    def run(self) -> WeightLayout:
        from ckptstructs.adapters.torch import tracing

        module, model = self._module, self._model
        with module.randomised(
            [key for key in module.learned if key not in self._skipped_keys]
        ):
            trace = tracing.trace(module)
        trace.used = {
            k: None
            for k in trace.used
            if k not in self._skipped_keys and module.is_float(k)
        }
        trace.uses = [_without(use, self._skipped_keys) for use in trace.uses]
        candidates = Candidates(
            model, trace, module.shapes, module.probe_value, self._limit
        )

        def judge(ours: outputs.Outputs) -> tuple[float, bool]:
            gap = outputs.widest_gap(ours, trace.outputs).relative
            return gap, outputs.are_in_order(ours, trace.outputs, self._limit)

        with contextlib.ExitStack() as undo:
            undo.callback(_uninterrupted, put_back := model.snapshot())
            model.find_units(self._skipped_weights)
            search = Search(candidates, judge, 10 * self._noise)
            self._require_agreement(attempt := search.best(), candidates)
            layout = self._layout(
                attempt, _idle(attempt, search, candidates), trace.used
            )
            put_back()
            if self._is_from_torch:
                self._assign_to_keras(layout)
            else:
                undo.pop_all()
                del put_back  # Its copy is not needed beside that of the module.
                undo.callback(_uninterrupted, self._assign_to_torch(layout))
            gap = outputs.widest_gap(model.run(), module.run())
            if gap.relative <= self._tolerance:
                undo.pop_all()
                return dataclasses.replace(layout, difference=gap.absolute)
        raise self._real_weights_error(gap, attempt, candidates)

    def _require_agreement(self, attempt: Attempt, candidates: Candidates) -> None:
        """Raises unless the twins agree with random weights, under which no layer is idle."""
        floor = max(self._tolerance, 10 * self._noise)
        if attempt.is_right and not has_another_setting(attempt, floor):
            return
        gap = outputs.widest_gap(attempt.outputs or [], candidates.trace.outputs)
        finding = Diagnosis(attempt, candidates, self._noise).finding(gap.key, floor)
        lines = list(finding.lines)
        if attempt.outputs is not None and gap.relative == np.inf:
            shapes = shortened(
                [str(values.shape) for _, values in candidates.trace.outputs]
            )
            lines.append(
                f"Its output{gap.key} is {gap.shape}, and the module gives {shapes or 'no tensor'}."
            )
        elif attempt.outputs is not None:
            lines.append(
                f"With random weights, the output{gap.key} is {gap.absolute:.2g} off."
            )
        paired = attempt.sources()
        if attempt.outputs is not None and (
            idle := [w.shown for w in self._wanted() if w not in paired]
        ):
            lines.append(f"Nothing was found for {shortened(idle)}.")
        taken = {key for source in paired.values() for key in source.keys}
        used = [key for key in candidates.trace.used if key in self._module.learned]
        if attempt.outputs is not None and (
            spare := [k for k in used if k not in taken]
        ):
            lines.append(f"In torch, nothing was paired with {shortened(spare, 4)}.")
        raise _error(Finding(finding.path, lines))

    def _real_weights_error(
        self, gap: outputs.Gap, attempt: Attempt, candidates: Candidates
    ) -> MismatchError:
        if gap.relative == np.inf:
            line = "With the real weights, an output is not finite. Does the source hold NaN?"
            return _error(Finding(gap.key, [line]))
        with contextlib.ExitStack() as undo:
            undo.callback(_uninterrupted, self._model.snapshot())
            candidates.forget()
            candidates.assign(attempt.sources())
            finding = Diagnosis(attempt, candidates, self._noise).finding(
                gap.key, 10 * self._noise
            )
        lines = [
            f"All weights were paired, but with the real ones the output{gap.key} is "
            f"{gap.absolute:.2g} off, which is over the tolerance of {self._tolerance:g}.",
            *finding.lines,
            "If that much is rounding, or is meant, pass a larger tolerance.",
        ]
        return _error(Finding(finding.path, lines))

    def _wanted(self) -> list[Weight]:
        return [
            w for w in self._model.weights.values() if w not in self._skipped_weights
        ]

    def _layout(
        self, attempt: Attempt, idle: set[Weight], used: Collection[str]
    ) -> WeightLayout:
        module = self._module
        sources = {w.path: s for w, s in attempt.sources().items() if w not in idle}
        keys = dict.fromkeys(key for source in sources.values() for key in source.keys)
        others = [key for key in module.tensors if key not in keys]
        layout = WeightLayout(
            sources,
            {key: module.shapes[key] for key in keys},
            module.duplicates,
            {
                key: module.value(key).copy()
                for key in others
                if key not in module.learned
            },
            [key for key in others if key in module.learned],
            [w.path for w in self._model.weights.values() if w.path not in sources],
            [key for key in others if key in used and key not in module.learned],
            **module.published(),
        )
        if self._is_from_torch:
            lacking = [w.shown for w in self._wanted() if w.path not in sources]
        else:
            lacking = [
                key for key in layout.torch_only if key not in self._skipped_keys
            ]
            lacking += self._to_torch(layout).incomplete
        if lacking:
            raise MismatchError(
                f"Nothing pairs with {shortened(lacking)}: these inputs do not exercise it, or the "
                "source lacks all or part of it. Nothing was changed. To leave it as it is, pass "
                f"skip={lacking[:8]}.",
                LoadReport(missing=lacking),
            )
        return layout

    def _assign_to_keras(self, layout: WeightLayout) -> None:
        for weight in self._model.weights.values():
            if source := layout.weights.get(weight.path):
                values = source.made_of(list(map(self._module.value, source.keys)))
                self._model.assign(weight, values)

    def _to_torch(self, layout: WeightLayout) -> ToTorch:
        weights = {weight.path: weight for weight in self._model.weights.values()}
        written = {path: node.dtype for path, node in self._model.nodes.items()}
        return ToTorch(layout, written, lambda path: self._model.value(weights[path]))

    def _assign_to_torch(self, layout: WeightLayout) -> Any:
        return self._module.assign(list(layout.shapes), self._to_torch(layout).tensor)


def _without(use: Any, keys: set[str]) -> Any:
    tensors = {role: s for role, s in use.tensors.items() if keys.isdisjoint(s.keys)}
    return (
        use
        if len(tensors) == len(use.tensors)
        else dataclasses.replace(use, tensors=tensors)
    )


def _idle(attempt: Attempt, search: Search, candidates: Candidates) -> set[Weight]:
    """The weights on which no output depends, among those that another tensor might fit.

    Each takes a run. So where blocks repeat, one that is needed speaks for the others.
    """

    def is_idle(weight: Weight, source: Source) -> bool:
        candidates.disturb(weight)
        after = candidates.model.run()
        candidates.assign({weight: source})
        return outputs.widest_gap(after, attempt.outputs or []).relative < _IDLE_BELOW

    idle, needed = set(), set()
    for choice, rival in search.rivals(attempt):
        ours = choice.taken
        if ours.use and rival.use and ours.use.origin != rival.use.origin:
            raise MismatchError(
                f"{choice.unit.shown} could be {ours.use.name} or {rival.use.name}, which get "
                "the same values from different inputs. Nothing was changed. Give each input "
                "random values of its own.",
                LoadReport(mismatched=[choice.unit.shown]),
            )
        largest = max(ours.sources, key=lambda weight: math.prod(weight.shape))
        idle |= set(ours.sources) if is_idle(largest, ours.sources[largest]) else set()
    for choice in attempt.choices:
        if choice.taken.error == np.inf and choice.likeness not in needed:
            found = {
                w for w, source in choice.taken.sources.items() if is_idle(w, source)
            }
            needed.update(
                [choice.likeness] if choice.taken.sources and not found else []
            )
            idle |= found
    return idle


def _uninterrupted(action: Any) -> None:
    with interrupts.deferred():
        action()


def _error(finding: Finding) -> MismatchError:
    lines = [
        "The two models do not compute the same. Nothing was changed.",
        *finding.lines,
    ]
    return MismatchError("\n  ".join(lines), LoadReport(mismatched=[finding.path]))
