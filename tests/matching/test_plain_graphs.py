"""The matcher by itself, with no model and no file."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptstructs import ArgumentError
from ckptstructs.matching.explain import mismatch_error
from tests.matching.graphs import FILE, LIVE, loads, plan

trees = st.dictionaries(
    st.sampled_from("abc"),
    st.recursive(
        st.tuples(st.integers(1, 2)),
        lambda inner: st.dictionaries(st.sampled_from("abc"), inner, min_size=1),
        max_leaves=6,
    ),
    min_size=1,
)


def shapes(tree, above=""):
    if isinstance(tree, tuple):
        return {above[1:]: tree}
    return {p: s for k in tree for p, s in shapes(tree[k], f"{above}/{k}").items()}


@given(trees, trees)
def test_trees_match_as_their_sets_of_paths_do(live, saved):
    ours, theirs = shapes(live), shapes(saved)
    both = ours.keys() & theirs.keys()
    planned = plan(live, saved)
    report = planned.report(failed=False)

    assert loads(planned) == {path: path for path in both}
    assert set(report.missing) == ours.keys() - both
    assert set(report.unused) == theirs.keys() - both
    assert set(report.mismatched) == {p for p in both if ours[p] != theirs[p]}
    assert planned.fits(allow_missing=False, allow_unused=False) == (ours == theirs)


def test_rename_and_skip():
    live, saved = {"new": {"w": (2,)}, "mine": (1,)}, {"old": {"w": (2,)}, "its": (1,)}
    planned = plan(live, saved, {"old": "new"}, ["mine", "its"])

    assert loads(planned) == {"new/w": "old/w"}
    assert planned.report(failed=False).ignored == ["mine", "its"]
    error = mismatch_error(
        "file", plan(live, saved, skip=["mine", "its"]), False, False
    )
    assert 'rename={"old": "new"}' in str(error)
    with pytest.raises(ArgumentError, match="the wrong way round"):
        plan(live, saved, {"new": "old"})


def test_a_shared_variable_is_loaded_from_each_of_its_paths():
    shared = LIVE.tensor((2,))

    assert loads(plan({"a": shared, "b": shared}, {"a": (2,), "b": (2,)})) == {
        "a": "a b"
    }


@pytest.mark.parametrize(
    ("shape", "dtype", "fits"),
    [
        ((2, 3), "bfloat16", True),
        ((None, 3), "float32", True),
        (None, "float32", True),
        ((None,), "float32", False),
        ((2, 3), "string", False),
        ((2, 3), "qint8", False),
    ],
)
def test_shapes_and_types(shape, dtype, fits):
    planned = plan({"v": LIVE.tensor(shape, dtype)}, {"v": (2, 3)})

    assert planned.fits(allow_missing=False, allow_unused=False) == fits


def test_chosen_names_bind_and_made_up_ones_go_by_position():
    live = LIVE.sequential(dense_8=2, top=2, dense_9=2)
    saved = FILE.sequential(top=2, dense_9=2, dense_10=2)

    assert loads(plan(live, saved)) == {
        "top/kernel": "top/kernel",
        "dense_8/kernel": "dense_9/kernel",
        "dense_9/kernel": "dense_10/kernel",
    }


def trained(side, algorithm, keys):
    weights = {key: side.tensor((2,)) for key in keys}
    return {"w": weights, "optimizer": side.optimizer(algorithm, weights.values())}


def test_slots_follow_their_variables():
    found = loads(plan(trained(LIVE, "Adam", "ab"), trained(FILE, "AdamW", "ba")))

    assert len(found) == 5
    assert all(ours == theirs for ours, theirs in found.items())


def test_another_algorithm_does_not_fit():
    planned = plan(trained(LIVE, "Adam", "a"), trained(FILE, "SGD", "a"))

    assert list(planned.mismatched.values()) == ["is SGD in the file, Adam here"]


def test_an_optimizer_that_the_root_lacks_is_ignored():
    report = plan({"w": {"a": (2,)}}, trained(FILE, "SGD", "a")).report(failed=False)

    assert report.unused == []
    assert report.ignored == ["optimizer/iterations", "optimizer/momentums/w/a"]
