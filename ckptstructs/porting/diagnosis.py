"""Says where two twins first differ, by how much, and what the likely cause is."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ckptstructs.adapters.keras.twin import Call, Unit, on_host
from ckptstructs.errors import shortened
from ckptstructs.layouts import traces
from ckptstructs.layouts.traces import Fingerprint, Use
from ckptstructs.porting.candidates import Candidate, Candidates
from ckptstructs.porting.search import JUMP, Attempt

# These only move values around.
_VIEWS = {
    "view",
    "reshape",
    "transpose",
    "permute",
    "contiguous",
    "to",
    "__getitem__",
    "__get__",
}


class Finding(NamedTuple):
    path: str
    lines: list[str]


@dataclasses.dataclass(frozen=True, eq=False)
class _Seen:
    """One call of a Keras layer that has no layers with weights inside it."""

    unit: Unit
    given: list[Fingerprint]
    result: Fingerprint


def _fingerprints(nested: Any) -> list[Fingerprint]:
    return [traces.fingerprint(a) for _, a in on_host(nested) if a.dtype.kind == "f"]


def _first_jump(attempt: Attempt, floor: float) -> tuple[Unit, Candidate] | None:
    if (at := attempt.first_jump(floor)) >= len(attempt.choices):
        return None
    return attempt.choices[int(at)].unit, attempt.choices[int(at)].taken


def has_another_setting(attempt: Attempt, floor: float) -> bool:
    """Whether a layer is off by more than `floor`, and its settings say why."""
    unit, pair = _first_jump(attempt, floor) or (None, None)
    return bool(unit and pair and pair.use and any(_causes(unit, pair.use)))


class Diagnosis:
    """Runs the model once more with an attempt's weights, and watches every layer."""

    def __init__(self, attempt: Attempt, candidates: Candidates, noise: float) -> None:
        self._attempt, self._candidates, self._noise = attempt, candidates, noise
        self._trace = candidates.trace
        self._seen: list[_Seen] = []
        self._inputs: dict[Unit, Fingerprint] = {}
        self._ends: dict[Unit, int] = {}
        self._pairs = {c.unit: c.taken for c in attempt.choices if c.taken.use}
        # With the parts and the fusions of torch's layers that were paired.
        uses = [pair.use for pair in self._pairs.values() if pair.use]
        paired = [traces.fingerprint(one) for use in uses for one in use.outputs]
        self._known = np.array([*candidates.results, *paired])
        self._outputs = candidates.model.run(self._before, self._after)

    def _before(self, call: Call) -> None:
        self._inputs.setdefault(call.unit, traces.fingerprint(call.first_input()))
        self._ends.setdefault(call.unit, len(self._seen))

    def _after(self, call: Call, result: Any) -> None:
        if call.unit.is_leaf and (results := _fingerprints(result)):
            self._seen.append(
                _Seen(call.unit, _fingerprints(call.arguments), results[0])
            )

    def finding(self, output_key: str, floor: float) -> Finding:
        """Says what differs first. `output_key` names the output that is furthest from torch's.

        A layer that is off by no more than `floor` is not blamed.
        """
        attempt = self._attempt
        guessed = [
            c.unit
            for c in attempt.choices
            if c.unit.is_leaf and c.taken.error == np.inf
        ]
        last_match = max(
            (n for n, c in enumerate(attempt.choices) if c.taken.error < np.inf),
            default=-1,
        )
        guessed = [
            c.unit
            for c in attempt.choices[last_match + 1 :]
            if c.unit in guessed and c.unit.weights
        ]
        if jump := _first_jump(attempt, floor):
            return self._at_layer(*jump)
        first = guessed[0] if guessed else None
        if first and not self._upstream(
            self._inputs[first], self._noise, self._ends[first]
        ):
            return self._at_layer(first, attempt.misses.get(first, Candidate({})))
        if attempt.stuck_at:
            return self._at_layer(
                attempt.stuck_at, attempt.misses.get(attempt.stuck_at, Candidate({}))
            )
        values = traces.fingerprint(dict(self._outputs).get(output_key, np.zeros(0)))
        if culprit := self._upstream(values, self._noise):
            return self._of_culprit(culprit)
        if changed := next(self._with_other_settings(), None):
            return changed
        last = self._producer(values) or (self._seen[-1] if self._seen else None)
        name = last.unit.shown if last else "the input"
        lines = [
            f"Every layer agrees with torch up to {name}, but the output does not."
        ]
        return Finding(name, lines + self._what_torch_does_next(values, None))

    def _with_other_settings(self) -> Iterator[Finding]:
        for unit, pair in self._pairs.items():
            if pair.use and (causes := list(_causes(unit, pair.use))):
                yield Finding(
                    unit.shown,
                    [
                        f"{_titled(unit)} is not quite torch's {_named(pair.use)}.",
                        *causes,
                    ],
                )

    def _distance(self, values: Fingerprint) -> float:
        return float(traces.distances(values, self._known).min(initial=np.inf))

    def _producer(self, values: Fingerprint, before: int | None = None) -> _Seen | None:
        """The last layer that gave these values, and was not merely given them."""
        for seen in reversed(self._seen[:before]):
            if _are_same(seen.result, values) and not any(
                _are_same(g, values) for g in seen.given
            ):
                return seen
        return None

    def _upstream(
        self, values: Fingerprint, noise: float, end: int | None = None
    ) -> _Seen | None:
        """On the way to these values, the first layer that gives what torch never computes.

        `end` is how many layers had run when the values were used.
        """
        limit = max(noise, self._distance(values) / JUMP)
        culprit, pending, is_traced = None, [values], True
        end = len(self._seen) if end is None else end
        while unknown := [one for one in pending if self._distance(one) > limit]:
            if not (earlier := self._producer(unknown[0], end)):
                # Plain operations made them, most likely of what the last layer gave.
                earlier, is_traced = self._seen[end - 1] if end else None, False
                if not earlier or self._distance(earlier.result) <= limit:
                    return culprit
            pending, end = earlier.given, self._seen.index(earlier)
            culprit = earlier if is_traced else culprit
        return None if pending[:1] and pending[0] is values else self._seen[end]

    def _at_layer(self, unit: Unit, pair: Candidate) -> Finding:
        given = self._inputs[unit]
        has_its_input = pair.use and pair.input_error < max(
            self._noise, min(pair.error, 1) / JUMP
        )
        culprit = self._upstream(given, self._noise, self._ends[unit])
        if culprit and not has_its_input:
            return self._of_culprit(culprit, unit)
        use = pair.use if has_its_input else self._with_input(given) or pair.use
        lines = [f"{_titled(unit)} is the first layer that differs."]
        if use is None:
            shapes = ", ".join(f"{w.name} {w.shape}" for w in unit.weights)
            return Finding(
                unit.shown,
                [*lines, f"No layer of the module has weights that fit its {shapes}."],
            )
        causes = list(_causes(unit, use))
        if use is pair.use and pair.error < np.inf:
            lines.append(
                f"Its output is {pair.error:.2g} off that of {_named(use)}, "
                "relative to the largest value."
            )
        else:
            ours = ", ".join(f"{w.name} {w.shape}" for w in unit.weights)
            theirs = ", ".join(
                f"{r} {self._candidates.shape_of(s)}" for r, s in use.tensors.items()
            )
            shape = f", and gives {use.outputs[0].shape}" if use.outputs else ""
            lines.append(f"It has {ours}. In torch, {_named(use)} has {theirs}{shape}.")
        if not has_its_input and use is pair.use:
            before, lacking = (
                self._producer(given),
                self._what_torch_does_next(given, use),
            )
            if before and lacking:
                lines = [
                    f"{_titled(before.unit)} agrees with torch, but what follows it differs.",
                    *_of_activation(before.unit),
                    *lacking,
                    f"Keras goes on with {unit.shown}, which fits {_named(use)}.",
                ]
                return Finding(before.unit.shown, lines)
            source = f", from {before.unit.shown}," if before else ""
            lines.append(f"Its input{source} already differs from that layer's.")
            if not self._ends[unit]:
                lines.append(
                    "No layer comes before it. Were both given the same values?"
                )
            causes += [*lacking, *_of_attention(unit, use)]
        elif not causes and use is pair.use:
            causes = [
                "Their inputs have the same values, so look at their order, and at its code."
            ]
        return Finding(unit.shown, lines + causes)

    def _with_input(self, given: Fingerprint) -> Use | None:
        """A layer of torch that gets these values, and that has no partner yet."""
        claimed = {
            claim
            for pair in self._pairs.values()
            if pair.use
            for claim in pair.use.claims
        }
        free = (use for use in self._trace.uses if use.claims.isdisjoint(claimed))
        return next(
            (u for u in free if traces.distances(given, u.given)[0] < self._noise),
            None,
        )

    def _of_culprit(self, culprit: _Seen, later: Unit | None = None) -> Finding:
        unit, apart = culprit.unit, self._distance(culprit.result)
        pair = self._pairs.get(unit)
        lines = [f"{_titled(unit)} is the first layer that differs."]
        if pair and pair.use and pair.error < apart / 10:
            lines.append(
                f"Before its activation, it equals {_named(pair.use)}. "
                f"After it, it is {apart:.2g} off."
            )
            lines += _of_activation(unit)
            start = traces.fingerprint(pair.use.outputs[0])
        else:
            lines.append(
                f"Its output is at least {apart:.2g} off all that the module computes."
            )
            lines += (
                _causes(unit, pair.use)
                if pair and pair.use
                else []
                if unit.weights
                else _of_plain_layer(unit)
            )
            start = (culprit.given or [culprit.result])[0]
        lines += self._what_torch_does_next(start, None)
        return Finding(
            unit.shown, lines + ([f"It shows in {later.shown}."] if later else [])
        )

    def _what_torch_does_next(
        self, values: Fingerprint, until: Use | None
    ) -> list[str]:
        apart = traces.distances(values, self._candidates.results)
        if not (same := np.flatnonzero(apart < 10 * self._noise)).size:
            return []
        start = int(same[0])
        ends = [use.position for use in self._trace.uses if use.position > start + 1]
        end = until.position - 1 if until else min(ends, default=len(apart))
        after = [
            self._trace.operations[n].label
            for n in range(start + 1, end)
            if n not in same
        ]
        labels = [label for label in dict.fromkeys(after) if label not in _VIEWS]
        return (
            [f"At that point, torch goes on with {shortened(labels, 4)}."]
            if labels
            else []
        )


def _are_same(one: Fingerprint, other: Fingerprint) -> bool:
    return bool(traces.distances(one, other)[0] < 1e-9)


def _titled(unit: Unit) -> str:
    return f"{unit.shown} ({type(unit.layer).__name__})"


def _named(use: Use) -> str:
    return f"{use.name} ({use.kind})"


def _of_activation(unit: Unit) -> Iterator[str]:
    if activation := getattr(unit.layer, "activation", None):
        yield f"The activation of {unit.shown} is {getattr(activation, '__name__', activation)}."


def _of_attention(unit: Unit, use: Use) -> Iterator[str]:
    """Advice on the heads, if this is the layer that joins them."""
    if "EinsumDense" in unit.kinds and len(shape := unit.layer.kernel.shape) == 3:
        if (theirs := use.settings.get("num_heads", shape[0])) != shape[0]:
            yield f"The number of heads is {shape[0]}, and torch's is {theirs}."
        else:
            yield f"Check the number of heads, here {shape[0]}, the mask and the scale."


def _of_plain_layer(unit: Unit) -> list[str]:
    """What to say of a layer with no weights that differs."""
    names = ("padding", "pool_size", "strides", "negative_slope", "max_value", "axis")
    settings = [f"{n}={v!r}" for n in names if (v := getattr(unit.layer, n, None))]
    shown = (
        [f"It has {', '.join(settings)}."] if settings else list(_of_activation(unit))
    )
    return [
        *shown,
        "It may be an extra layer, or differ from torch's, or follow an operation that does.",
    ]


# Keras's name for a setting, and those that torch's modules have.
_SETTINGS = {
    "epsilon": ("eps", "variance_epsilon"),
    "strides": ("stride",),
    "dilation_rate": ("dilation",),
    "kernel_size": ("kernel_size",),
    "groups": ("groups", "num_groups"),
}


def _causes(unit: Unit, use: Use) -> Iterator[str]:
    """The settings in which a Keras layer differs from its partner."""
    layer, theirs = getattr(unit.layer, "cell", unit.layer), use.settings
    for name, others in _SETTINGS.items():
        ours, other = (
            getattr(layer, name, None),
            next((theirs[n] for n in others if n in theirs), None),
        )
        if (
            ours is not None
            and other is not None
            and not np.allclose(ours, other, atol=0)
            and ours != -1
        ):
            yield f"Its {name} is {ours}, and torch's is {other}."
    if isinstance(padding := getattr(layer, "padding", None), str) and isinstance(
        theirs.get("padding"), tuple
    ):
        yield from _of_padding(layer, padding, theirs)
    has_bias = any(weight.name in ("bias", "beta") for weight in unit.weights)
    if (
        unit.is_built_in
        and has_bias != any(role.endswith("bias") for role in use.tensors)
        and use.settings
    ):
        yield f"Only {'it' if has_bias else 'that of torch'} has a bias."
    if "recurrent_kernel" in use.tensors:
        wanted = {
            "activation": theirs.get("nonlinearity", "tanh"),
            "recurrent_activation": "sigmoid",
        }
        for name, usual in wanted.items():
            if (
                ours := getattr(getattr(layer, name, None), "__name__", usual)
            ) != usual:
                yield f"Its {name} is {ours}, and torch's is {usual}."
        if getattr(layer, "reset_after", True) is False:
            yield "It has reset_after=False, and torch's GRU always resets after."
        if getattr(unit.layer, "go_backwards", False) != ("reverse" in use.name):
            yield "Just one of the two has go_backwards."


def _of_padding(layer: Any, padding: str, theirs: Any) -> Iterator[str]:
    sizes = zip(layer.kernel_size, layer.dilation_rate, strict=True)
    halves = tuple((size - 1) * rate / 2 for size, rate in sizes)
    if theirs.get("padding_mode", "zeros") != "zeros":
        yield f"Its padding is with zeros, and torch's is {theirs['padding_mode']}."
    elif theirs.get("transposed") and any(theirs["padding"]):
        pairs = zip(theirs["padding"], theirs["output_padding"], strict=True)
        crop = tuple((start, start - more) for start, more in pairs)
        yield f'For the padding of torch, use padding="valid", and then crop by {crop}.'
    elif theirs["padding"] != (halves if padding == "same" else (0,) * len(halves)):
        yield f"Its padding is {padding!r}, and torch's is {theirs['padding']}."
    elif padding == "same" and math.prod(layer.strides) > 1 and any(halves):
        yield (
            'With a stride, padding="same" puts more zeros at the end than at the start, and '
            'torch as many at each. Use a ZeroPadding layer and padding="valid".'
        )
