"""Generated trees come back as they were saved, or the load does what its table says."""

import collections
import os
import random

import numpy as np
import pytest

from ckptstructs import MismatchError, load_weights, save_weights
from tests.live import trees
from tests.live.trees import arrays_in, described, is_array, places
from tests.support import BACKEND

pytestmark = pytest.mark.backend
ROUNDS = int(os.environ.get("TREE_ROUNDS", "400"))


def convert(array):
    if BACKEND == "jax":
        import jax.numpy as jnp

        return jnp.array(array)
    if BACKEND == "torch":
        import torch

        return torch.tensor(array)
    return array


def two_roots(seed, **options):
    plan = random.Random(seed)
    parts = {key: trees.recipe(plan, convert, **options) for key in "abc"}
    return [
        {"w": np.full(2, rng.random())}
        | {key: part(rng) for key, part in parts.items()}
        for rng in (random.Random(plan.random()), random.Random(plan.random()))
    ]


def stays_the_same_object(way, value):
    if any(isinstance(holder, collections.deque) for holder, _ in way):
        return False  # Its items come and go.
    is_filled = is_array(value) and not type(value).__module__.startswith("jax")
    return is_filled or isinstance(
        value, list | dict | set | collections.deque | trees.Holder
    )


@pytest.fixture
def path(memory_folder):
    return memory_folder / "tree"


def test_a_tree_comes_back_equal_and_in_the_roots_own_objects(path):
    for seed in range(ROUNDS):
        source, target = two_roots(seed)
        own = [(way, v) for way, v in places(target) if stays_the_same_object(way, v)]
        before = described(source)

        load_weights(target, save_weights(source, path, fsync=False))

        assert described(target) == described(source) == before, seed
        now = {id(value) for _, value in places(target)}
        assert [way[-1][1] for way, value in own if id(value) not in now] == [], seed


@pytest.mark.parametrize("placeholder", [lambda: None, trees.Holder])
def test_a_placeholder_or_an_object_takes_any_plain_tree(placeholder, path):
    for seed in range(ROUNDS):
        tree, _ = two_roots(seed, with_objects=False)
        target = {"it": placeholder()}
        source = {"it": tree if target["it"] is None else trees.Holder(tree)}

        load_weights(target, save_weights(source, path, fsync=False))

        assert described(target) == described(source), seed


def edit(root, rng):
    """Makes one change to a dict or a list, as a run or a new version of a script would."""
    holder = rng.choice([v for _, v in places(root) if isinstance(v, dict | list)])
    keys = list(holder if isinstance(holder, dict) else range(len(holder)))
    keys = [key for key in keys if not (holder is root and key == "w")]
    action = rng.choice(
        ["add", "drop", "None", "empty", "reshape"] if keys else ["add"]
    )
    key = rng.choice(keys) if keys else None
    if action == "add" and isinstance(holder, dict):
        holder["new"] = rng.choice(
            [3, np.ones(2), None, [], {"deep": convert(np.ones(2, "f"))}]
        )
    elif action == "add":
        holder.append(rng.choice([3, np.ones(2), np.ones((2, 3))]))
    elif action == "drop":
        del holder[key if isinstance(holder, dict) else -1]
    elif action == "reshape" and is_array(holder[key]):
        holder[key] = np.ones(5, np.asarray(holder[key]).dtype)
    elif action == "empty" and type(holder[key]) in (dict, list, set):
        holder[key].clear()
    else:
        holder[key] = None


def agrees(loaded, saved, is_root=True):
    """Whether it is the file's, but for keys on one side beside arrays or in the root."""
    if described(loaded) == described(saved):
        return True
    ours, theirs = trees.members(loaded), trees.members(saved)
    if not (ours and type(loaded) is type(saved) and (is_root or arrays_in(loaded))):
        return False
    is_whole = not isinstance(loaded, list) or len(loaded) == len(saved)
    return is_whole and all(
        agrees(ours[k], theirs[k], False) for k in ours if k in theirs
    )


def test_a_load_into_an_edited_tree_does_what_the_table_says(path):
    seen = collections.Counter()
    for seed in range(3 * ROUNDS):
        source, target = two_roots(seed, with_objects=False)
        save_weights(source, path, fsync=False)
        edit(target, random.Random(seed))
        expected, before = trees.faults(target, source), described(target)
        seen.update(expected or ["fits"])

        if expected:
            with pytest.raises(MismatchError) as raised:
                load_weights(target, path)
            assert described(target) == before, seed
            lists = vars(raised.value.report)
            found = {n for n in ("missing", "unused", "mismatched") if lists[n]}
            assert found == expected, seed
        if "mismatched" not in expected:
            allowed = {f"allow_{fault}": True for fault in expected}
            load_weights(target, path, **allowed)
            assert agrees(target, source), seed

    assert (
        min(seen[n] for n in ("fits", "missing", "unused", "mismatched")) > ROUNDS / 20
    )
