"""Tells the attributes that hold a Keras 3 object's state from Keras's bookkeeping."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ckptstructs.frameworks.kinds import STATELESS_TYPES, Kind, kind_of
from ckptstructs.frameworks.torch import registry

# Indexes into the state, or no state at all. Walking them would give every weight a
# second, positional path.
_BOOKKEEPING = frozenset(
    """
    _build_shapes_dict _call_context_args _call_has_context_arg _inbound_nodes
    _loss_ids _losses _losses_override _outbound_nodes _tracked
    call_signature_parameters

    _compile_loss _compile_metrics _compiled_trainable_state _jax_state _loss_tracker
    _eval_epoch_iterator train_function test_function predict_function

    _self_name_based_restores _self_saveable_object_factories
    _self_unconditional_checkpoint_dependencies
    _self_unconditional_deferred_dependencies _self_unconditional_dependency_names

    _buffers _modules _parameters _torch_params
    _backward_hooks _backward_pre_hooks _forward_hooks _forward_hooks_always_called
    _forward_hooks_with_kwargs _forward_pre_hooks _forward_pre_hooks_with_kwargs
    _load_state_dict_post_hooks _load_state_dict_pre_hooks _non_persistent_buffers_set
    _state_dict_hooks _state_dict_pre_hooks
    """.split()  # noqa: SIM905
)
# Keras's own are exactly `list`. A user's attribute of the same name is a wrapper.
_OWN_LISTS = frozenset(
    """
    _layers _metrics _non_trainable_variables _seed_generators _trainable_variables
    _variables
    """.split()  # noqa: SIM905
)


def of(owner: Any, without: frozenset[str]) -> list[tuple[str, Any]]:
    """The attributes of a layer, metric, optimizer or seed generator, by edge name."""
    attributes = vars(owner)
    if registry.is_module(attributes):
        attributes = registry.registered(owner) | attributes
    names, values_of = _candidates(tuple(attributes), without)
    values = values_of(attributes)
    named = []
    # Without a loop in Python, since nearly all of them are plain.
    is_plain = map(STATELESS_TYPES.__contains__, map(type, values))
    for index in itertools.compress(itertools.count(), map(operator.not_, is_plain)):
        name, value = names[index], values[index]
        if name[:1] != "_":
            named.append((name, value))
        elif type(value) is not list or name not in _OWN_LISTS:
            named.append((_public_name(owner, name, value), value))
    return named


def tracked_parts(owner: Any) -> list[Any]:
    """The layers and seed generators that a layer has taken for its own."""
    attributes = vars(owner)
    if "_functional" in attributes:  # A Sequential lists its own scaffolding too.
        return []
    return [*attributes.get("_layers", ()), *attributes.get("_seed_generators", ())]


def passed_over(owner: Any) -> list[tuple[str, Any]]:
    """The attributes that `of` takes for bookkeeping, though the user may have set them."""
    return [
        (name, value)
        for name, value in vars(owner).items()
        if name in _BOOKKEEPING and not name.startswith("_self_")
    ]


@functools.lru_cache
def _candidates(
    names: tuple[str, ...], without: frozenset[str]
) -> tuple[list[str], Callable[[dict[str, Any]], Sequence[Any]]]:
    """The attributes that may hold state, and a function that gets their values.

    Layers of one class have the same sixty names, and each value costs a cache miss.
    """
    kept = [name for name in names if name not in _BOOKKEEPING and name not in without]
    if len(kept) < 2:
        return kept, lambda attributes: [attributes[name] for name in kept]
    return kept, operator.itemgetter(*kept)


def _public_name(owner: Any, name: str, value: Any) -> str:
    """`kernel` for the `_kernel` that stands behind a `kernel` property."""
    behind_property = kind_of(value) is Kind.VARIABLE and isinstance(
        getattr(type(owner), name[1:], None), property
    )
    return name[1:] if behind_property else name
