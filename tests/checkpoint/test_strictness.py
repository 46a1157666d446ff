"""A load that does not fit changes nothing, and says what would help."""

import ast
import pickle
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptstructs import (
    CheckpointError,
    CheckpointWarning,
    Mapping,
    MismatchError,
    load_weights,
    save_weights,
)
from ckptstructs.graph import paths
from tests.checkpoint.refusals import refused, suggested
from tests.optional import tf
from tests.support import (
    Net,
    assert_same,
    dense,
    keras,
    randomised,
    values,
)


def heads(**widths):
    root = Mapping({key: keras.layers.Dense(width) for key, width in widths.items()})
    for layer in root.values():
        randomised(layer)
    return {"heads": root}


def test_one_error_lists_everything(path):
    source, target = heads(same=2, label=10, old=4), heads(same=2, label=12, depth=1)
    error = refused(target, save_weights(source, path))

    assert str(error).splitlines() == [
        f"{path} does not fit this model. Nothing was loaded.",
        "  missing from the file:  heads/depth/kernel, heads/depth/bias",
        "  only in the file:       heads/old/kernel, heads/old/bias",
        "  does not fit:           heads/label/kernel is (3, 10) in the file, (3, 12) here",
        "                          heads/label/bias is (10,) in the file, (12,) here",
        'If that has grown, pass grow=["heads/label"]. The old values lead, so old classes and '
        "tokens must keep their numbers.",
        'To load the rest, pass skip=["heads/depth", "heads/label", "heads/old"]. '
        "For a renamed part, pass rename={...}.",
    ]
    assert isinstance(error, ValueError)
    assert pickle.loads(pickle.dumps(error)).report == error.report
    assert error.report.mismatched == ["heads/label/kernel", "heads/label/bias"]
    report = load_weights(target, path, **suggested(error, "skip"))
    assert report.loaded == ["heads/same/kernel", "heads/same/bias"]
    assert_same(source["heads"]["same"], target["heads"]["same"])


def test_a_long_list_is_whole_only_in_the_report(path):
    save_weights(heads(a=1), path)
    error = refused(heads(a=1, **{f"h{n}": 1 for n in range(20)}), path)

    assert "and 34 more" in str(error)
    assert len(error.report.missing) == 40


def test_each_flag_relaxes_its_own_side(path):
    source, target = heads(a=1, b=2), heads(a=1, c=3)
    save_weights(source, path)
    refused(target, path, allow_missing=True)
    refused(target, path, allow_unused=True)
    expected = values(target) | {k: v for k, v in values(source).items() if "a" in k}

    report = load_weights(target, path, allow_missing=True, allow_unused=True)

    assert report.missing == ["heads/c/kernel", "heads/c/bias"]
    assert report.unused == ["heads/b/kernel", "heads/b/bias"]
    assert_same(expected, target)


def test_no_flag_excuses_a_wrong_shape_or_an_empty_match(path):
    save_weights(heads(a=1), path)
    for target in (heads(a=2), heads(z=5)):
        refused(target, path, allow_missing=True, allow_unused=True)


def test_rename_is_suggested_and_works(path):
    source, target = heads(a=1, old=2), heads(a=1, new=2)
    error = refused(target, save_weights(source, path))

    assert suggested(error, "rename") == {"rename": {"heads/old": "heads/new"}}
    load_weights(target, path, **suggested(error, "rename"))
    assert_same(source["heads"]["old"], target["heads"]["new"])


def test_rename_can_swap(path):
    source, target = heads(a=2, b=2), heads(a=2, b=2)
    swap = {"heads/a": "heads/b", "heads/b": "heads/a"}
    load_weights(target, save_weights(source, path), rename=swap)

    assert_same(list(source["heads"].values()), list(target["heads"].values())[::-1])


def test_subtree_is_suggested_and_paths_are_relative_to_it(path):
    source, target = heads(a=1, b=2), heads(a=1, b=2)
    save_weights({"net": source, "step": tf.Variable(3)}, path)
    options = suggested(refused(target, path), "subtree")

    report = load_weights(target, path, **options, skip="heads/b")

    assert options == {"subtree": "net"}
    assert report.ignored == ["heads/b/kernel", "heads/b/bias"]
    assert_same(source["heads"]["a"], target["heads"]["a"])


@pytest.mark.parametrize(
    "options",
    [
        {"skip": "heads/lable"},
        {"subtree": "heads/lable"},
        {"rename": {"heads/lable": "heads/label"}},
        {"rename": {"heads/label": "heads/lable"}},
    ],
)
def test_a_path_that_matches_nothing(options, path):
    save_weights(heads(label=1), path)

    with pytest.raises(CheckpointError, match=r'lable.*Did you mean "heads/label"'):
        load_weights(heads(label=1), path, **options)


def test_saving_with_a_path_that_matches_nothing(path):
    with pytest.raises(ValueError, match='skip names "optimiser"'):
        save_weights(heads(a=1), path, skip="optimiser")


def test_every_printed_path_is_accepted_back(path):
    keys = ["a/b", "a\\b", "", ".", "new\nline", "\x1b[31m", 'say "hi"', "x.ATTRIBUTES"]
    save_weights(heads(kept=1), path)
    target = heads(kept=1, **dict.fromkeys(keys, 2))
    error = refused(target, path)

    assert "\x1b" not in str(error)
    literal = re.search(r"skip=(\[.*\]), or", str(error))[1]
    for skip in (error.report.missing, ast.literal_eval(literal)):
        assert len(load_weights(target, path, skip=skip).ignored) == 2 * len(keys)


@given(st.lists(st.text("ab/\\u0\n\u202e") | st.text(), min_size=1, max_size=4))
def test_paths_split_into_the_keys_they_were_made_of(keys):
    assert paths.split("/".join(map(paths.escape, keys))) == keys


def test_any_path_to_a_shared_entry_names_it(path):
    def make():
        layer = dense()
        return randomised(Net({"a": layer, "b": [layer], "c": dense()}))

    report = load_weights(make(), save_weights(make(), path), skip="parts/b/0/")

    assert report.ignored == ["parts/a/kernel", "parts/a/bias"]


def test_two_values_for_one_shared_variable(path):
    shared = dict.fromkeys("ab", tf.Variable(0.0))

    save_weights({"a": tf.Variable(1.0), "b": tf.Variable(2.0)}, path)
    assert "a and b differ" in str(refused(shared, path))
    save_weights({"a": tf.Variable(np.nan), "b": tf.Variable(np.nan)}, path)
    load_weights(shared, path)
    assert np.isnan(shared["a"])


@pytest.mark.parametrize(
    ("saved", "dtype", "is_lossy"),
    [
        (np.float64(0.5), "float32", False),
        (np.float64(0.1), "float32", True),
        (np.float32(0.1), "float64", False),
        (np.int64(2**40 + 1), "float32", True),
        (np.int64(7), "int32", False),
    ],
)
def test_a_cast_warns_when_it_loses_something(saved, dtype, is_lossy, path):
    save_weights({"w": tf.Variable(saved)}, path)
    target = {"w": tf.Variable(tf.zeros((), dtype))}

    if is_lossy:
        with pytest.raises(CheckpointWarning, match=f"w \\({saved.dtype} to {dtype}"):
            load_weights(target, path)
        assert target["w"].numpy() == 0
    else:
        load_weights(target, path)
        assert target["w"].numpy() == saved


def test_text_is_not_cast(path):
    save_weights({"w": tf.Variable("1")}, path)

    assert "string in the file" in str(refused({"w": tf.Variable(0.0)}, path))


@pytest.mark.stack
@pytest.mark.parametrize("make", [Net, keras.Sequential])
def test_an_unbuilt_model_is_told_how_to_build(make, path, no_build_configs):
    save_weights(randomised(make([dense()])), path)

    with pytest.raises(MismatchError, match="Call the model on a batch"):
        load_weights(make([dense()]), path, allow_unused=True)


def test_one_unbuilt_layer_is_not_merely_unused(path, no_build_configs):
    save_weights(heads(a=1, b=1), path)
    target = heads(a=1)
    target["heads"]["b"] = keras.layers.Dense(1)

    assert "not built yet:          heads/b" in str(
        refused(target, path, allow_unused=True)
    )


@pytest.mark.stack
def test_an_interruption_while_assigning_puts_everything_back(path):
    class Interrupting(keras.layers.Dense):
        def finalize_state(self):
            if interruptions:
                raise interruptions.pop()

    def make(word):
        lookup = keras.layers.StringLookup()
        lookup.adapt([word])
        return [randomised(dense()), randomised(Interrupting(3)), lookup]

    interruptions = [KeyboardInterrupt()]
    save_weights(make("saved"), path)
    target = make("own")
    before = values(target[:2])

    with pytest.raises(KeyboardInterrupt):
        load_weights(target, path)
    assert_same(before, target[:2])
    assert target[2].get_vocabulary()[1:] == ["own"]
