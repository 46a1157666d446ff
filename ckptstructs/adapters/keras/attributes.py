"""Tells the attributes that hold a Keras object's state from Keras's bookkeeping."""

import functools
from collections.abc import Callable
from typing import Any

from ckptstructs.adapters.keras.classes import (
    generation_of,
    is_optimizer,
    is_variable,
)
from ckptstructs.adapters.tensorflow.handlers import tracked
from ckptstructs.adapters.torch import kinds as torch_kinds
from ckptstructs.adapters.torch import modules as torch_modules
from ckptstructs.live.handlers import (
    Parts,
    is_never_tracked,
    only_tracked,
)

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

    _buffers _modules _parameters _torch_params torch_params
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


def of(owner: Any, without: frozenset[str] = frozenset()) -> Parts:
    """The tracked parts of a layer, metric, optimizer or seed generator, by edge name."""
    if generation_of(owner) != 3:
        found = tracked(owner, is_optimizer=is_optimizer(owner))
        return only_tracked([part for part in found if part[0] not in without])
    attributes = vars(owner)
    if torch_kinds.is_module(attributes):
        registered = torch_modules.registered(owner)
        if not _BOOKKEEPING.issuperset(registered):
            attributes = registered | attributes
    return only_tracked(_picker(type(owner), tuple(attributes), without)(attributes))


def tracked_parts(owner: Any) -> list[Any]:
    """The layers and seed generators that a layer has taken for its own."""
    attributes = vars(owner)
    # It lists its own scaffolding too.
    if any(cls.__name__ == "Sequential" for cls in type(owner).__mro__):
        return []
    return [*attributes.get("_layers", ()), *attributes.get("_seed_generators", ())]


def passed_over(owner: Any) -> list[tuple[str, Any]]:
    """The attributes that `of` takes for bookkeeping, though the user may have set them."""
    return [
        (name, value)
        for name, value in vars(owner).items()
        if name in _BOOKKEEPING and not name.startswith("_self_")
    ]


class _Picker:
    """Picks the attributes that may hold state, of objects that have the same names.

    Layers of one class have the same sixty attributes, mostly of the same types. So the
    choice is made once for each list of types, and a layer costs no loop over them.
    """

    def __init__(
        self, cls: type, names: tuple[str, ...], without: frozenset[str]
    ) -> None:
        self._cls = cls
        self._names = [n for n in names if n not in _BOOKKEEPING and n not in without]
        self._chosen: dict[tuple[type, ...], list[tuple[str, str]]] = {}

    def __call__(self, attributes: dict[str, Any]) -> list[tuple[str, Any]]:
        types = tuple(map(type, map(attributes.__getitem__, self._names)))
        if (chosen := self._chosen.get(types)) is None:
            chosen = self._chosen[types] = [
                (self._edge_name(name, attributes[name]), name)
                for name in self._names
                if not is_never_tracked(attributes[name])
                and not (type(attributes[name]) is list and name in _OWN_LISTS)
            ]
        return [(edge, attributes[name]) for edge, name in chosen]

    def _edge_name(self, name: str, value: Any) -> str:
        """`kernel` for the `_kernel` that stands behind a `kernel` property."""
        is_behind_property = (
            name.startswith("_")
            and is_variable(value)
            and isinstance(getattr(self._cls, name[1:], None), property)
        )
        return name[1:] if is_behind_property else name


_picker: Callable[..., _Picker] = functools.lru_cache(_Picker)
