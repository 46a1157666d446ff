"""Random branched Functional models, and a brute-force judge of how a load paired them.

A design is a dict of steps, each after those that feed it. One design can be written down
in many orders, and every such model computes the same function.
"""

import itertools
from typing import NamedTuple

import numpy as np

from tests.support import WIDTH, dense, keras, random_like

LAYERS = {
    "dense": dense,
    "relu": lambda **options: dense(activation="relu", **options),
    "norm": keras.layers.LayerNormalization,
    "nested": lambda **options: keras.Sequential([dense(), dense()], **options),
    "dropout": lambda **options: keras.layers.Dropout(0.1, **options),
    "add": keras.layers.Add,
    "subtract": keras.layers.Subtract,
}
WITH_WEIGHTS = ("dense", "relu", "norm", "nested")


class Step(NamedTuple):
    kind: str
    sources: tuple = ()
    name: str | None = None
    # The step whose layer it calls again, if any.
    shares: int | None = None


def random_design(rng):
    design = {n: Step("input") for n in range(rng.choice([1, 1, 2]))}
    for source in list(design):
        design[len(design)] = Step("dense", (source,))
    for _ in range(rng.randint(2, 7)):
        kind = rng.choice([*LAYERS, "dense", "dense", "dense"])
        sources = tuple(
            rng.sample(list(design), 2 if kind in ("add", "subtract") else 1)
        )
        like = [n for n in owners(design) if design[n].kind == kind]
        shares = rng.choice(like) if like and rng.random() < 0.15 else None
        name = f"part{len(design)}x" if shares is None and rng.random() < 0.15 else None
        design[len(design)] = Step(kind, sources, name, shares)
    return design


def owners(design):
    """The steps that make a layer with weights."""
    return [n for n, s in design.items() if s.kind in WITH_WEIGHTS and s.shares is None]


def ends(design):
    used = {source for step in design.values() for source in step.sources}
    return [number for number in design if number not in used]


def write_down(design, rng=None):
    """The model with random weights, and its layers by step. `rng` shuffles every order."""

    def shuffled(items):
        return rng.sample(list(items), len(items)) if rng else list(items)

    layers = {
        number: LAYERS[step.kind](name=step.name)
        for number, step in shuffled(design.items())
        if step.kind != "input" and step.shares is None
    }
    tensors = {}
    while ready := [
        n for n, s in design.items() if n not in tensors and {*s.sources} <= {*tensors}
    ]:
        step = design[number := shuffled(ready)[0]]
        fed = [tensors[source] for source in step.sources]
        if step.kind == "input":
            tensors[number] = keras.Input((WIDTH,))
            continue
        fed = shuffled(fed) if step.kind == "add" else fed
        layer = layers[number if step.shares is None else step.shares]
        tensors[number] = layer(fed if fed[1:] else fed[0])
    inputs = [n for n, step in design.items() if step.kind == "input"]
    model = keras.Model(
        *([tensors[n] for n in shuffled(s)] for s in (inputs, ends(design)))
    )
    held = {number: layers[number] for number in owners(design)}
    for layer in held.values():
        for weight in layer.weights:
            weight.assign(random_like(weight))
    return model, held


def origins(source, target):
    """For each layer of the target that holds a source layer's weights, that one's step."""

    def content(layer):
        return b"".join(
            np.asarray(weight.numpy()).tobytes() for weight in layer.weights
        )

    known = {content(layer): number for number, layer in source.items()}
    return {n: known[content(v)] for n, v in target.items() if content(v) in known}


def function_of(design, identities):
    """What a model computes, as text, given which weights each of its layers has."""
    inputs = [n for n, step in design.items() if step.kind == "input"]
    return min(
        _function_of(design, identities, order)
        for order in itertools.permutations(inputs)
    )


def _function_of(design, identities, inputs):
    texts = {number: f"x{place}" for place, number in enumerate(inputs)}
    for number, step in design.items():
        fed = [texts[source] for source in step.sources]
        owner = number if step.shares is None else step.shares
        if step.kind in ("dropout", *WITH_WEIGHTS) and owner not in identities:
            texts[number] = fed[0]  # As if it were not there.
        elif step.kind != "input":
            fed = sorted(fed) if step.kind == "add" else fed
            texts[number] = f"{step.kind}{identities.get(owner, '')}{fed}"
    return sorted({text for text in texts.values() if "[" in text})


def is_as_good(source, target, found):
    """Whether no names or wiring could tell `found` from the right pairing."""
    names = [(target[ours].name, source[theirs].name) for ours, theirs in found.items()]
    dropouts = {n: "" for n in source if n in target and source[n].kind == "dropout"}
    return all(a == b or not (a and b) for a, b in names) and (
        function_of(target, found | dropouts)
        == function_of(source, {n: n for n in found.values()} | dropouts)
    )


def has_twins(design):
    """Whether its layers could change places, and leave names and wiring as they are."""
    alike = {}
    for number in owners(design):
        alike.setdefault((design[number].kind, design[number].name), []).append(number)
    right = [number for group in alike.values() for number in group]
    for orders in itertools.product(*map(itertools.permutations, alike.values())):
        found = list(itertools.chain(*orders))
        if found != right and is_as_good(
            design, design, dict(zip(right, found, strict=True))
        ):
            return True
    return False


def grown(design, rng, kinds=WITH_WEIGHTS):
    """The design with one more layer: a new head, or one put in after a step."""
    after, new = rng.choice(list(design)), len(design)
    step = Step(rng.choice(kinds), (after,), rng.choice([None, None, f"new{new}x"]))
    if rng.random() < 0.5:
        return {**design, new: step}
    edited = {}
    for number, old in design.items():
        edited[number] = old._replace(
            sources=tuple(new if source == after else source for source in old.sources)
        )
        if number == after:
            edited[new] = step
    return edited
