"""Checks a walk against what each layer says that it holds, and adds what is left over.

The walk goes by attributes, since those give names. But a layer may list a variable or a
sublayer that no attribute holds, or only one with a name that Keras also uses itself.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ckptstructs.adapters import anatomy, variables
from ckptstructs.adapters.keras import attributes, labelling, layers
from ckptstructs.adapters.kinds import (
    FRAMEWORKS,
    LAYERS,
    STRUCTURES,
    Kind,
    generation_of,
    kind_of,
)
from ckptstructs.graph.nodes import Node

if TYPE_CHECKING:
    from ckptstructs.adapters.walk import Walk

_LISTINGS = ("weights", "trainable_weights", "non_trainable_weights")


def add_what_is_left(walk: Walk) -> None:
    done = 0
    # What is added may be further layers.
    while found := walk.of_kind(Kind.LAYER, done):
        for node in found:
            # Weights that `add_weight` made. Keras 2's `summary` is scratch state.
            if "bin_boundaries" not in node.children:
                _add_variables(walk, node, layers.own_variables(walk.objects[node]))
        for node in found:
            _add_the_rest(walk, node)
        done += len(found)
    for node in walk.of_kind(Kind.METRIC):
        _add_the_rest(walk, node)


def _add_the_rest(walk: Walk, node: Node) -> None:
    owner = walk.objects[node]
    known = len(node.children)
    if generation_of(owner) == 3:
        for part in attributes.tracked_parts(owner):
            if not walk.node_of(part):
                _add_tracked(walk, node, part)
        if kind_of(owner) is Kind.METRIC:
            _add_variables(walk, node, owner._variables)
    for name in _own_descriptors(type(owner)):
        if name in _LISTINGS:
            _add_variables(walk, node, getattr(owner, name))
        elif name not in node.children and generation_of(owner) == 3:
            _add_property(walk, node, name)
    if len(node.children) > known:
        walk.note_as_new(node, *list(node.children)[known:])


def _add_variables(walk: Walk, node: Node, listed: list[Any]) -> None:
    for variable in listed:
        if not walk.node_of(variable) and kind_of(variable) is Kind.VARIABLE:
            walk.attach(node, free_name(node.children, name_stem(variable)), variable)


def name_stem(variable: Any) -> str:
    """The number in a made-up name differs from run to run."""
    return re.sub(r"^[Vv]ariable(_\d+)?$", "variable", variables.short_name(variable))


def free_name(taken: dict[str, Any], stem: str) -> str:
    name, count = stem, 0
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    return name


def _add_tracked(walk: Walk, node: Node, part: Any) -> None:
    for name, value in attributes.passed_over(walk.objects[node]):
        if name not in node.children and any(
            held is part for held in _layers_in(value)
        ):
            walk.attach(node, name, value)
            walk.visit_new_nodes()
            return
    # It may be one that an attribute once held, which the other side never had.
    label = labelling.of_layer(part) if kind_of(part) in LAYERS else None
    stem = (label.family or label.name) if label else None
    name = free_name(node.children, stem or "seed_generator")
    walk.attach(node, name, part)
    node.excuse(name, with_warning=label is not None)
    walk.visit_new_nodes()


def _add_property(walk: Walk, node: Node, name: str) -> None:
    """Adds a property whose weights the walk has not reached.

    Keras's savers look at properties and class attributes too.
    """
    try:
        value = getattr(walk.objects[node], name)
    except Exception:  # As they do.
        return
    weights = (
        weight
        for layer in _layers_in(value)
        for weight in getattr(layer, "weights", ())
    )
    if not all(map(walk.node_of, weights)):
        walk.attach(node, name, value)
        node.excuse(name, with_warning=True)
        walk.visit_new_nodes()


def _layers_in(value: Any) -> Iterator[Any]:
    if kind_of(value) in (*LAYERS, *STRUCTURES, Kind.SEED_GENERATOR):
        found = anatomy.search(value, lambda part: kind_of(part) not in STRUCTURES)
        yield from (
            part for _, part in found if kind_of(part) in (*LAYERS, Kind.SEED_GENERATOR)
        )


def _find_own_descriptors(cls: type) -> list[str]:
    """The properties, slots and class attributes that the user's classes add."""
    own = [c for c in cls.__mro__ if not c.__module__.startswith(FRAMEWORKS)]
    stock = [c for c in cls.__mro__ if c not in own]
    return sorted(
        {
            name
            for base in own
            for name, value in vars(base).items()
            if not name.startswith("__")
            and (hasattr(value, "__set__") or anatomy.may_hold_state(value))
            and (name in _LISTINGS or not any(name in vars(c) for c in stock))
        }
    )


_own_descriptors: Callable[[type], list[str]] = functools.cache(_find_own_descriptors)
