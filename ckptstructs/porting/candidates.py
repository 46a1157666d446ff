"""What one Keras layer may be in torch: the weights with which it gives a recorded output."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckptstructs.adapters.keras.twin import Call, KerasTwin, Unit, Weight
from ckptstructs.graph.dtypes import Array, Shape
from ckptstructs.layouts import traces
from ckptstructs.layouts.steps import Source
from ckptstructs.layouts.traces import Trace, Use
from ckptstructs.porting import arrangements, parts

# What torch calls the weights of Keras's own layers. It spares trying each in each place.
_ROLES = {
    **dict.fromkeys(("kernel", "gamma", "embeddings"), "weight"),
    **dict.fromkeys(("bias", "beta"), "bias"),
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
    "recurrent_kernel": "recurrent_kernel",
}
_TORCH_ROLES = {*_ROLES.values(), "kernel"}
_MOST_TRIES, _MOST_GUESSES, _NEAREST = 200, 24, 4
_MOST_WITH_OTHER_INPUTS = 12


class Candidate(NamedTuple):
    """Sources for some weights.

    Attributes:
        use: What gave the same output, or else the nearest that was tried.
        error: How far that was from it. Infinite for a guess, which only later layers judge.
        input_error: How far their inputs were apart.
    """

    sources: Mapping[Weight, Source]
    use: Use | None = None
    error: float = np.inf
    input_error: float = np.inf


class Candidates:
    """Tries the module's random weights in the Keras model.

    Attributes:
        limit: The error up to which two outputs count as the same.
        nearest_miss: What came closest to the last layer that was tried, and did not match.
    """

    def __init__(
        self,
        model: KerasTwin,
        trace: Trace,
        shapes: Mapping[str, Shape],
        value: Callable[[str], Array],
        limit: float,
    ) -> None:
        self.model, self.trace, self.limit, self._shapes = model, trace, limit, shapes
        self._value = functools.lru_cache(maxsize=4)(value)
        self._assigned: dict[Weight, Source] = {}
        self._inputs = np.array([use.given for use in trace.uses])
        self.results = np.array([operation.result for operation in trace.operations])
        self.nearest_miss = Candidate({})
        self.shape_of = functools.cache(self._shape_of)

    def _shape_of(self, source: Source) -> Shape:
        return source.shapes([self._shapes[key] for key in source.keys])[-1]

    def assign(self, sources: Mapping[Weight, Source]) -> None:
        for weight, source in sources.items():
            if self._assigned.get(weight) != source:
                self.model.assign(
                    weight, source.made_of(list(map(self._value, source.keys)))
                )
                self._assigned[weight] = source

    def disturb(self, weight: Weight) -> None:
        """Gives it other values, by no pattern that a normalization could undo."""
        self._assigned.pop(weight, None)
        self.model.assign(
            weight, np.random.default_rng(0).uniform(1, 2, weight.shape).astype("f4")
        )

    def forget(self) -> None:
        """Call it once something else has assigned the weights."""
        self._assigned.clear()

    def is_known(self, values: Array) -> bool:
        """Whether torch has computed these values, in any order."""
        apart = traces.distances(traces.fingerprint(values), self.results)
        return bool(apart.min(initial=np.inf) < self.limit / 5)

    def for_leaf(
        self, call: Call, claimed: Collection[Any], taken: Collection[str]
    ) -> list[Candidate]:
        """The candidates that give a recorded output or, if none is of that build, guesses."""
        given = call.first_input()
        apart = traces.distances(traces.fingerprint(given), self._inputs)
        uses = self.trace.uses
        errors = dict(zip(uses, apart.tolist(), strict=True))
        near = [uses[number] for number in np.flatnonzero(apart < self.limit)]
        self.nearest_miss = Candidate({})
        found = self._among(
            call, given, self._variants(near, call.unit), claimed, errors
        )
        has_missed = self.nearest_miss.use is not None
        if not found:
            # Its input may be another: KerasHub gives its positions the tokens' vectors.
            others = (
                use
                for use in uses
                if use not in near and use.claims.isdisjoint(claimed)
            )
            variants = self._variants(others, call.unit, may_fuse=False)
            miss = self.nearest_miss
            found = self._among(
                call, given, variants, claimed, errors, _MOST_WITH_OTHER_INPUTS
            )
            self.nearest_miss = miss if has_missed else self.nearest_miss
        if found:
            is_whole = len(found[0].sources) == len(call.unit.weights)
            return found if is_whole else self._by_any_result(call, taken) or found
        miss, is_built_in = self.nearest_miss, call.unit.is_built_in
        kernels = [weight for weight in call.unit.weights if weight.shape[1:]]
        if has_missed and is_built_in and miss.error < np.inf:
            return self._by_any_result(call, taken) if kernels[1:] else []
        if found := self._by_any_result(call, taken):
            return found
        if has_missed and is_built_in:
            return [
                miss
            ]  # Its output has another size, which a crop may yet put right.
        is_checked = (
            is_built_in and given.dtype.kind == "f" and "RNN" not in call.unit.kinds
        )
        if is_checked and given.size and not self.is_known(given):
            return []  # What comes before it is wrong.
        return self.guesses(call.unit.weights, taken)

    def _variants(
        self, uses: Iterable[Use], unit: Unit, *, may_fuse: bool = True
    ) -> Iterator[tuple[Use, Use]]:
        """Each use, and what can be made of it, beside the use itself."""
        listed = []
        for use in uses:
            listed.append(use)
            yield use, use
            for made in (
                *parts.slices(use, unit, self.shape_of),
                *parts.stacks(self.trace.uses, use, unit),
            ):
                yield made, use
        for made in parts.fusions(listed, unit, self.shape_of) if may_fuse else ():
            yield made, listed[0]

    def _among(
        self,
        call: Call,
        given: Array,
        variants: Iterable[tuple[Use, Use]],
        claimed: Collection[Any],
        input_errors: Mapping[Use, float],
        most: int | None = None,
    ) -> list[Candidate]:
        free = (
            (use, whole) for use, whole in variants if use.claims.isdisjoint(claimed)
        )
        ways = ((use, whole, self._ways(call.unit, use, given)) for use, whole in free)
        found = []
        for use, whole, options in itertools.islice((w for w in ways if w[2]), most):
            for sources in options:
                self.assign(sources)
                output = call.output()
                error = min(
                    (traces.difference(output, one) for one in use.outputs),
                    default=np.inf,
                )
                tried = Candidate(sources, use, error, input_errors[whole])
                if error < self.limit:
                    found.append(tried)
                    # A table that is read whole gives the same values when it is turned.
                    if given.dtype.kind == "f" and tried.input_error < self.limit:
                        break
                elif (
                    self.nearest_miss.use is None
                    or error < self.nearest_miss.error / (3 if most else 1)
                ):
                    self.nearest_miss = tried
            if found and most and len(found) > 1:
                break
        # One that leaves a weight out matches only if that is zero, or not used in this call.
        fullest = max((len(one.sources) for one in found), default=0)
        return [one for one in found if len(one.sources) == fullest]

    def _arranged(
        self, source: Source, weight: Weight, unit: Unit, use: Use
    ) -> list[Source]:
        have = self.shape_of(source)
        is_a_table = "Embedding" in use.kind and len(have) == 2 and not source.steps
        if is_a_table and weight.shape[1:] == have[1:] and weight.shape < have:
            return arrangements.of_a_longer_table(source, have[0], weight.shape[0])
        found = arrangements.of_shape(source, have, weight.shape)
        # Any other would put right an image that was given on its side.
        is_a_window = len(have) > 2 and any("Conv" in kind for kind in unit.kinds)
        return found[:1] if is_a_window else found

    def _ways(self, unit: Unit, use: Use, given: Array) -> list[dict[Weight, Source]]:
        """Each way to give a use's tensors to a unit's weights."""
        choices = []
        for weight in unit.weights:
            fitting = [
                (role, arranged)
                for role, source in use.tensors.items()
                if _may_play(weight, role)
                for arranged in self._arranged(source, weight, unit, use)
            ]
            choices.append([*fitting, ("", Source(()))])
        found, channels = [], arrangements.channels_of(given, use.rows)
        for picks in itertools.islice(itertools.product(*choices), 50 * _MOST_TRIES):
            roles = [role for role, _ in picks if role]
            if roles and len(set(roles)) == len(roles):
                found.append(
                    {
                        w: s
                        for w, (role, s) in zip(unit.weights, picks, strict=True)
                        if role
                    }
                )
        fullest = max(map(len, found), default=0)
        largest = max(unit.weights, key=lambda weight: np.prod(weight.shape))
        found = [
            way
            for way in found
            if len(way) == fullest
            and any(
                w.shape == largest.shape or np.prod(w.shape) == np.prod(largest.shape)
                for w in way
            )
        ]
        if channels:
            found = [
                _for_flattened(way, given.shape[-1], channels) for way in found
            ] + found
        return found[:_MOST_TRIES]

    def _pool(self, weight: Weight, taken: Collection[str]) -> list[Source]:
        """The ways to make a weight of the next few tensors that nothing has been paired with."""
        sources = [Source((key,)) for key in self.trace.used if key not in taken]
        sources += dict.fromkeys(
            source
            for use in self.trace.uses
            for role, source in use.tensors.items()
            if "recurrent_kernel" in use.tensors
            and role == weight.name
            and source.keys[0] not in taken
        )
        sources.sort(key=lambda source: not source.steps)
        ways = (
            arrangements.of_shape(s, self.shape_of(s), weight.shape) for s in sources
        )
        return [
            source
            for some in itertools.islice(filter(None, ways), _NEAREST)
            for source in some
        ]

    def _combinations(
        self, weights: Sequence[Weight], taken: Collection[str], most: int
    ) -> list[dict[Weight, Source]]:
        """Ways to fill these weights with free tensors, those closest to the order of use first."""
        partial: list[tuple[int, dict[Weight, Source]]] = [(0, {})]
        for weight in weights:
            longer = []
            for cost, sources in partial:
                used = {
                    *taken,
                    *(key for source in sources.values() for key in source.keys),
                }
                pool = enumerate(self._pool(weight, used))
                longer += [
                    (cost + rank, {**sources, weight: source}) for rank, source in pool
                ]
            partial = sorted(longer, key=lambda both: both[0])[:most]
        return [sources for _, sources in partial]

    def _by_any_result(self, call: Call, taken: Collection[str]) -> list[Candidate]:
        """Weights with which a layer gives any value of torch's, as when it does two jobs."""
        for sources in self._combinations(call.unit.weights, taken, _MOST_TRIES):
            self.assign(sources)
            for is_activated in (False, True):
                values = traces.fingerprint(call.output(is_activated=is_activated))
                error = traces.distances(values, self.results).min(initial=np.inf)
                if error < self.limit / 20 and values[0]:
                    return [Candidate(sources, None, float(error), 0.0)]
        return []

    def guesses(
        self, weights: Sequence[Weight], taken: Collection[str]
    ) -> list[Candidate]:
        return list(map(Candidate, self._combinations(weights, taken, _MOST_GUESSES)))


def _may_play(weight: Weight, role: str) -> bool:
    number, _, role = role.rpartition(".")
    if (
        number.isdecimal()
        and f"/{number}/" not in weight.path[-len(f"/{number}/_{weight.name}") :]
    ):
        return False  # It is that of another cell of a stack.
    if weight.name not in _ROLES or role not in _TORCH_ROLES:
        return True
    return role in (weight.name, _ROLES[weight.name])


def _for_flattened(
    way: dict[Weight, Source], width: int, channels: int
) -> dict[Weight, Source]:
    """A matrix has a row for each input. A normalization has a value for each."""
    matrices = [weight for weight in way if len(weight.shape) > 1]
    return {
        weight: arrangements.by_pixel(source, weight.shape, 0, channels)
        if weight.shape[:1] == (width,) and (weight in matrices or not matrices)
        else source
        for weight, source in way.items()
    }
