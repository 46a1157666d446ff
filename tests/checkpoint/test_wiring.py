"""Each load of a rewritten Functional model is right or refused.

`WIRING_ROUNDS=2000 pytest tests/checkpoint/test_wiring.py` runs it at length.
"""

import os
import random
import warnings

import pytest

from ckptstructs import CheckpointWarning, MismatchError, load_weights, save_weights
from tests.checkpoint.branches import (
    WITH_WEIGHTS,
    grown,
    has_twins,
    is_as_good,
    origins,
    owners,
    random_design,
    write_down,
)

pytestmark = [
    pytest.mark.stack,
    pytest.mark.parametrize("seed", range(int(os.environ.get("WIRING_ROUNDS", 15)))),
]


def loaded(source, target, path, rng, **options):
    """Where each layer's weights came from, or None if the load was refused or warned."""
    model, saved = write_down(source)
    save_weights(model, path, fsync=False)
    model, held = write_down(target, rng)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", CheckpointWarning)
            load_weights(model, path, **options)
    except (MismatchError, CheckpointWarning) as error:
        assert not origins(saved, held)
        assert str(error).count("\n") < 24  # noqa: PT017
        return None
    return origins(saved, held)


def assert_right_if_decidable(source, target, found):
    if found is not None:
        assert found.keys() == {*owners(source)}
        assert is_as_good(source, target, found)
    assert found is not None or has_twins(target) or has_twins(source)


def test_unchanged(seed, path):
    design = random_design(random.Random(seed))

    assert loaded(design, design, path, None) == {n: n for n in owners(design)}


def test_written_in_another_order(seed, path):
    design = random_design(rng := random.Random(seed))

    assert_right_if_decidable(design, design, loaded(design, design, path, rng))


def test_named_on_one_side_only(seed, path):
    design = random_design(rng := random.Random(seed))
    bare = {number: step._replace(name=None) for number, step in design.items()}
    named = {n: s._replace(name=f"part{n}x") for n, s in design.items()}
    source, target = rng.sample([bare, named], 2)

    assert_right_if_decidable(source, target, loaded(source, target, path, rng))


@pytest.mark.parametrize("is_added", [True, False], ids=["added", "removed"])
def test_with_layers_added_or_removed(seed, is_added, path):
    design = random_design(rng := random.Random(seed))
    larger = grown(design, rng)
    if seed % 2:
        larger = grown(larger, rng, ("dropout", *WITH_WEIGHTS))
    source, target = (design, larger) if is_added else (larger, design)
    found = loaded(source, target, path, rng, allow_missing=True, allow_unused=True)

    if found is not None:
        assert len(found) == len(owners(design))
        assert is_as_good(source, target, found)
