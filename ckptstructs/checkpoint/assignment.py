"""The end of a load: checks on the values that were read, and putting them in place."""

import contextlib
import warnings
from typing import Any, cast

import numpy as np
import tensorflow as tf

from ckptstructs import errors
from ckptstructs.formats.bundle.saved import Saved
from ckptstructs.frameworks import variables
from ckptstructs.frameworks.keras import layers
from ckptstructs.frameworks.kinds import Kind
from ckptstructs.frameworks.tensorflow import states
from ckptstructs.frameworks.tensorflow.constants import Constants
from ckptstructs.frameworks.walk import Live
from ckptstructs.matching.verdict import Verdict

Values = dict[str, Any]


def keys_to_read(verdict: Verdict) -> list[str]:
    nodes = [*(n for saved in verdict.loads.values() for n in saved), *verdict.expected]
    return list({key: None for node in nodes for key in node.keys.values()})


def _arrays(node: Saved, values: Values) -> states.Arrays:
    return {
        suffix: variables.as_array(values[key]) for suffix, key in node.keys.items()
    }


def objections(verdict: Verdict, values: Values, session: Any) -> dict[Live, str]:
    found = {}
    for ours, saved in verdict.loads.items():
        if len(saved) == 1 and not ours.state:
            continue
        first, *others = saved
        for other in others:
            if not _same(_arrays(first, values), _arrays(other, values)):
                found[ours] = (
                    f"is shared here, but {first.path} and {other.path} differ in the file"
                )
        if ours.state and (
            reason := ours.state.objection(_arrays(first, values), session)
        ):
            found[ours] = reason
    return found


def _same(one: states.Arrays, other: states.Arrays) -> bool:
    return one.keys() == other.keys() and all(_equal(one[s], other[s]) for s in one)


def _equal(one: Any, other: Any) -> bool:
    both_nan = (one != one) & (other != other) if one.shape == other.shape else False
    return bool(one.shape == other.shape and np.all((one == other) | both_nan))


def _cast(array: Any, dtype: Any) -> Any:
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # We say it ourselves, with the path.
        return array.astype(dtype)


def warn_of_differences(verdict: Verdict, values: Values) -> None:
    """Comes before any assignment, since a warning may be turned into an error."""
    lossy = []
    for ours, dtype in verdict.casts.items():
        array = _arrays(verdict.loads[ours][0], values)[""]
        narrowed = _cast(array, dtype.as_numpy_dtype)
        # An integer that wraps around also wraps back.
        wrapped = (
            array.dtype.kind in "iu"
            and dtype.is_integer
            and not _equal(narrowed, array)
        )
        if wrapped or not _equal(_cast(narrowed, array.dtype), array):
            lossy.append(f"{ours.path} ({array.dtype} to {dtype.name})")
    if lossy:
        errors.warn(f"Loading loses precision in {errors.shortened(lossy)}.")

    differing = []
    for node, expected in verdict.expected.items():
        array = _arrays(node, values)[""]
        if not np.allclose(array, expected, rtol=1e-6, atol=0):
            differing.append(f"{node.path} is {array:g} in the file, {expected:g} here")
    if differing:
        errors.warn(
            f"Hyperparameters are not loaded, and {errors.shortened(differing, 3, '; ')}. "
            "To resume exactly, create the optimizer with the file's values."
        )


def assign(verdict: Verdict, values: Values, session: Any) -> None:
    """Puts every value in place or, if interrupted, puts the old ones back."""
    pending, others = [], []
    for ours, saved in verdict.loads.items():
        if ours.state:
            others.append((ours.state, _arrays(saved[0], values)))
        elif ours in verdict.casts:
            dtype = verdict.casts[ours].as_numpy_dtype
            pending.append((ours.value, _cast(_arrays(saved[0], values)[""], dtype)))
        else:
            pending.append((ours.value, values[saved[0].keys[""]]))
    values.clear()  # So that each is freed as soon as a backend has copied it.
    deriving = [
        node
        for node in verdict.active
        if node.kind is Kind.LAYER
        and layers.derives_state(node.value)
        and any(
            c.kind is Kind.VARIABLE and c in verdict.loads
            for c in node.children.values()
        )
    ]

    owners = [ours.parent for ours in verdict.loads if ours.state and ours.parent]
    constants = {
        node: Constants(node.value)
        for node in cast(list[Live], deriving + owners)
        if node.kind is Kind.LAYER
    }

    with contextlib.ExitStack() as undo:
        for node in deriving:
            undo.callback(_finalize_quietly, node.value)
        for state, arrays in others:
            undo.callback(state.write, state.read(session), session)
            state.write(arrays, session)
        if session is None:
            old: list[tuple[Any, Any]] = []
            undo.callback(variables.replace, old, [])
            variables.replace(pending, old)
        else:
            variables.replace_in_session(pending, session)
        for node in deriving:
            node.value.finalize_state()
        undo.pop_all()

    if session is None and tf.executing_eagerly() and (deriving or others):
        for model in verdict.match.live.models():
            layers.retrace(model)
        if stale := [
            node.shown for node, held in constants.items() if held.are_still_in_use()
        ]:
            errors.warn(
                f"The load is complete, but a tf.data pipeline, a tf.function or an outer "
                f"model traced {errors.shortened(stale)} before it, and goes on using the "
                "old vocabulary or statistics. Make those again, or load first."
            )


def _finalize_quietly(layer: Any) -> None:
    """It may be what failed, and the first error is the one to report."""
    with contextlib.suppress(Exception):
        layer.finalize_state()
