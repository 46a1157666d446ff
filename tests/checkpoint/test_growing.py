"""`grow=`. The oracle is a loop over the old values, one by one."""

import random
import re

import numpy as np
import pytest

from ckptstructs import MismatchError, load_weights, save_weights
from tests.formats.foreign.writers import scrambled
from tests.support import (
    RNG,
    X,
    keras,
    needs_jax,
    needs_keras_3,
    needs_tensorflow,
    needs_torch,
    to_numpy,
)

pytestmark = pytest.mark.stack
L = keras.layers


def led_by(old, start):
    expected = np.array(start)
    for index in np.ndindex(*old.shape):
        expected[index] = old[index]
    return expected


def stack(width, classes, optimizer=None):
    layers = [L.Dense(width, name="body"), L.Dense(classes, name="head")]
    model = scrambled(keras.Sequential([keras.Input((3,)), *layers]))
    if optimizer:
        model.compile(optimizer, "mse", jit_compile=False)
    return model


@pytest.mark.parametrize("name", ["w", "m.safetensors", "m.h5"])
@pytest.mark.parametrize("grow", [["body", "head"], re.compile(".*/(kernel|bias)"), ""])
def test_old_values_lead_and_new_ones_keep_their_start(grow, name, tmp_path):
    old, new, file = stack(2, 3), stack(4, 3), str(tmp_path / name)
    old.save(file) if name == "m.h5" else save_weights(old, file)
    expected = list(map(led_by, old.get_weights(), new.get_weights()))
    report = load_weights(new, file, grow=grow)

    np.testing.assert_equal(new.get_weights(), expected)
    assert sorted(report.grown) == ["body/bias", "body/kernel", "head/kernel"]
    assert set(report.grown) < set(report.loaded)


@pytest.mark.parametrize(
    ("sizes", "grow", "said"),
    [
        ((2, 5), (), r"pass grow=\['head'\]"),
        ((4, 5), "head", r"body/kernel is \(3, 2\)"),
        ((4, 2), ["body", "head"], "cannot make it smaller"),
    ],
)
def test_what_does_not_fit_changes_nothing(sizes, grow, said, path):
    before = (new := stack(*sizes)).get_weights()
    with pytest.raises(MismatchError, match=said.replace("'", ".")):
        load_weights(new, save_weights(stack(2, 3), path), grow=grow)
    np.testing.assert_equal(new.get_weights(), before)


def test_bad_arguments(path):
    save_weights(stack(2, 3), path)
    with pytest.raises(ValueError, match=r"grow names .hed."):
        load_weights(stack(2, 4), path, grow="hed")
    with pytest.raises(ValueError, match="no StringLookup"):
        load_weights(stack(2, 4), path, grow={"head": "body"})


@pytest.mark.parametrize(
    ("make", "blocks"),
    [
        (L.LSTM, "gates"),
        (lambda n: L.Bidirectional(L.GRU(n)), "gates"),
        (lambda n: L.Conv1D(n, 1, groups=2), "groups"),
        (lambda n: L.DepthwiseConv1D(1, depth_multiplier=n), "filters of each channel"),
    ],
)
def test_an_axis_of_blocks_does_not_grow(make, blocks, path):
    old, new = make(2), make(4)
    for layer in (old, new):
        layer.build((None, 5, 4))
    with pytest.raises(MismatchError, match=blocks):
        load_weights(new, save_weights(old, path), grow="")


@needs_keras_3
@pytest.mark.parametrize("name", ["Adam", "Adagrad", "Adafactor"])
def test_it_is_a_warm_start_whose_slots_follow_their_rows(name, path):
    make = getattr(keras.optimizers, name)
    old, new, fresh = (
        stack(2, n, make(rate)) for n, rate in [(4, 0.5), (5, 0.25), (5, 1.0)]
    )
    old.train_on_batch(X, np.ones((len(X), 4), "float32"))
    fresh.optimizer.build(fresh.trainable_variables)
    load_weights(new, save_weights(old, path), grow="head")

    assert new.optimizer.learning_rate.numpy() == 0.25
    slots = [[v.numpy() for v in m.optimizer.variables[2:]] for m in (old, fresh, new)]
    np.testing.assert_equal(slots[2], list(map(led_by, *slots[:2])))


@needs_keras_3
def test_a_moving_average_starts_from_the_new_rows(path):
    old, new = (stack(2, n, keras.optimizers.SGD(use_ema=True)) for n in (3, 4))
    old.train_on_batch(X, X)
    load_weights(new, save_weights(old, path), grow="head")
    start = new.get_weights()[-1][3]
    new.optimizer.finalize_variable_values(new.trainable_variables)

    assert new.get_weights()[-1][3] == start


def over_tokens(kind, tokens, *, rows=None, oov=2, is_adapted=False, **more):
    options = {} if kind == "TextVectorization" else {"num_oov_indices": oov}
    options |= {} if is_adapted else {"vocabulary": tokens}
    ids = getattr(L, kind)(name="ids", max_tokens=rows, **options, **more)
    if is_adapted:
        ids.adapt(
            np.array([t for n, t in enumerate(tokens[::-1]) for _ in range(n + 1)])
        )
    rows = rows or ids.vocabulary_size()
    layers = [ids, L.Embedding(rows, 2, name="table"), L.Dense(rows, name="head")]
    start = keras.Input((1,), dtype="int64" if kind == "IntegerLookup" else "string")
    model = keras.Sequential([start, *layers])
    for layer in layers[1:]:
        scrambled(layer)
    return model


def rows_of(model):
    """By token, or by position for the reserved ones."""
    table, kernel, bias = model.get_weights()[-3:]
    listed = model.layers[0].get_vocabulary()
    reserved = len(listed) - len(model.layers[0].get_vocabulary(False))
    return {
        (token,) if row >= reserved else row: [*table[row], *kernel[:, row], bias[row]]
        for row, token in enumerate(listed)
    }


FOLLOW = {"table": "ids", "head": "ids"}


@needs_tensorflow
@pytest.mark.parametrize("seed", range(12))
def test_rows_follow_their_tokens(seed, tmp_path):
    rng, kind = (
        random.Random(seed),
        ["StringLookup", "IntegerLookup", "TextVectorization"][seed % 3],
    )
    tokens = [n if kind == "IntegerLookup" else f"é{n}" for n in range(1, 9)]
    options = {"rows": rng.choice([None, 12]), "is_adapted": rng.random() < 0.3}
    old, new = (
        over_tokens(kind, rng.sample(tokens, rng.randint(4, 6)), **options)
        for _ in "ab"
    )
    file = str(tmp_path / ("m.keras" if seed % 2 and hasattr(keras, "ops") else "w"))
    old.save(file) if file.endswith("keras") else save_weights(old, file)
    expected = {
        token: rows_of(old).get(token, row) for token, row in rows_of(new).items()
    }
    load_weights(new, file, grow=FOLLOW)

    assert list(rows_of(new).items()) == list(expected.items())


@needs_tensorflow
@needs_keras_3
def test_slots_follow_tokens_that_have_only_changed_places(path):
    old, new = (
        over_tokens("IntegerLookup", tokens) for tokens in ([5, 6, 7], [7, 5, 6])
    )
    x = np.array([[5], [6], [6], [7]])
    for model in (old, new):
        model.compile("adam", lambda y, out: keras.ops.mean(out**2), jit_compile=False)
    old.train_on_batch(x, x)
    load_weights(new, save_weights(old, path), grow=FOLLOW)
    for model in (old, new):
        model.train_on_batch(x, x)

    for token, row in rows_of(old).items():
        np.testing.assert_allclose(rows_of(new)[token], row, atol=1e-6)


@needs_tensorflow
@pytest.mark.parametrize(
    ("options", "grow", "said"),
    [
        ({}, (), r'grow=\{"table": "ids", "head": "ids"\}.\nIf that has grown'),
        ({}, ["table", "head"], r"pass grow=\{.*: .ids.\}"),
        ({}, {"table": "ids"}, r"head/kernel is \(2, 4\)"),
        (
            {"oov": 1, "mask_token": 0},
            FOLLOW,
            "1 out-of-vocabulary rows, and 2 in the file",
        ),
        ({"oov": 1}, FOLLOW, "1 mask and out-of-vocabulary rows, and 2 in the file"),
    ],
)
def test_another_vocabulary(options, grow, said, path):
    save_weights(over_tokens("IntegerLookup", [5, 6]), path)
    with pytest.raises(ValueError, match=said):
        load_weights(
            over_tokens("IntegerLookup", [7, 6, 5], **options), path, grow=grow
        )


@needs_tensorflow
@pytest.mark.parametrize(("tokens", "rows"), [([7, 5, 6], None), ([8, 7, 5, 6], 9)])
def test_a_layer_over_moved_tokens_must_be_named(tokens, rows, path):
    old = over_tokens("IntegerLookup", [5, 6, 7], rows=rows)
    new = over_tokens("IntegerLookup", tokens, rows=rows)
    save_weights(old, path)
    with pytest.raises(MismatchError, match="or else to None") as raised:
        load_weights(new, path, grow={"table": "ids"})
    assert raised.value.report.mismatched == ["head/kernel", "head/bias"]

    load_weights(new, path, grow={"table": "ids", "head": None})
    np.testing.assert_array_equal(new.get_weights()[-1], old.get_weights()[-1])


@needs_tensorflow
@pytest.mark.parametrize("tokens", [[7, 5, 6], [7, 8, 5, 6]])
def test_a_head_that_scores_just_the_real_tokens(tokens, path):
    def make(tokens):
        ids = L.IntegerLookup(vocabulary=tokens, name="ids")
        layers = (
            L.Embedding(len(tokens) + 1, 2, name="table"),
            L.Dense(len(tokens), name="head"),
        )
        model = keras.Sequential([keras.Input((), dtype="int64"), ids, *layers])
        for layer in layers:
            scrambled(layer)
        return model

    save_weights(old := make([5, 6, 7]), path)
    with pytest.raises(MismatchError, match="head/kernel"):
        load_weights(new := make(tokens), path, grow={"table": "ids"})
    load_weights(new, path, grow=FOLLOW)

    x, columns = np.array([5, 6, 7]), [tokens.index(t) for t in (5, 6, 7)]
    np.testing.assert_allclose(to_numpy(new(x))[:, columns], to_numpy(old(x)), 1e-5)


@needs_tensorflow
def test_old_values_do_not_lead_where_tokens_are_known_to_have_moved(path):
    save_weights(over_tokens("IntegerLookup", [5, 6]), path)
    options = {"grow": ["table", "head"], "skip": "ids"}

    assert load_weights(over_tokens("IntegerLookup", [5, 6, 7]), path, **options).grown
    with pytest.raises(MismatchError, match="which have moved"):
        load_weights(over_tokens("IntegerLookup", [7, 5, 6]), path, **options)


@needs_tensorflow
def test_hashed_rows_do_not_lead(path):
    def make(bins):
        layers = [L.Hashing(bins), L.Embedding(bins, 2, name="table")]
        return keras.Sequential([keras.Input((), dtype="int64"), *layers])

    with pytest.raises(MismatchError, match="hashing into 9"):
        load_weights(make(9), save_weights(make(4), path), grow="table")


@needs_tensorflow
def test_an_inverse_lookup_keeps_the_new_tokens_too(path):
    def make(tokens):
        inverse = L.IntegerLookup(vocabulary=tokens, num_oov_indices=2, invert=True)
        return {"m": over_tokens("IntegerLookup", tokens), "inverse": inverse}

    save_weights(make([5, 6]), path)
    load_weights(
        new := make([6, 5]), path, grow={"m/table": "m/ids", "m/head": "m/ids"}
    )

    assert new["inverse"].get_vocabulary(False) == [6, 5]


@needs_tensorflow
def test_tokens_among_other_inputs_are_refused(path):
    def make(tokens):
        x = keras.Input((1,), dtype="int64")
        first = L.IntegerLookup(vocabulary=[1], output_mode="multi_hot", name="first")
        ids = L.IntegerLookup(vocabulary=tokens, output_mode="multi_hot", name="ids")
        return keras.Model(x, L.Dense(2, name="d")(L.Concatenate()([first(x), ids(x)])))

    with pytest.raises(MismatchError, match="but the vocabulary has 3 rows"):
        load_weights(
            make([6, 5, 7]), save_weights(make([5, 6]), path), grow={"d": "ids"}
        )


def test_it_is_a_warm_start_even_if_nothing_has_grown(path):
    old, new = (stack(4, 3, keras.optimizers.Adam(rate)) for rate in (0.5, 0.25))
    old.train_on_batch(X, X)
    load_weights(new, save_weights(old, path), grow="head")

    assert float(to_numpy(new.optimizer.learning_rate)) == 0.25


@needs_torch
@pytest.mark.parametrize("has_schedule", [False, True])
@pytest.mark.parametrize("count", [2, 3])
def test_torchs_warm_start_keeps_its_rate(count, has_schedule, path):
    import torch

    def make(count, rate, has_schedule):
        run = {"m": (module := torch.nn.Linear(3, count))}
        run["o"] = torch.optim.Adam(module.parameters(), rate)
        if has_schedule:
            run["s"] = torch.optim.lr_scheduler.CosineAnnealingLR(run["o"], 1)
        return run

    old, new = make(2, 0.5, True), make(count, 0.25, has_schedule)
    old["m"](torch.tensor(X)).sum().backward()
    old["o"].step()
    old["s"].step()
    load_weights(new, save_weights(old, path), grow="m")

    assert new["o"].param_groups[0]["lr"] == 0.25
    assert len(new["o"].state) == (0 if has_schedule else 2)
    assert not has_schedule or new["s"].last_epoch == 0


@needs_jax
def test_a_placeholder_has_nothing_to_grow_from(path):
    import jax

    root = {"w": jax.ShapeDtypeStruct((3,), "float32")}
    with pytest.raises(MismatchError, match="no values for the new part"):
        load_weights(root, save_weights({"w": np.ones(2, "f4")}, path), grow="w")


@needs_tensorflow
def test_an_axis_that_could_be_either_is_refused(path):
    def make(tokens):
        ids = L.IntegerLookup(vocabulary=tokens, output_mode="multi_hot", name="ids")
        return keras.Sequential(
            [keras.Input((1,), dtype="int64"), ids, L.Dense(3, name="d")]
        )

    with pytest.raises(MismatchError, match="either axis"):
        load_weights(make([6, 5]), save_weights(make([5, 6]), path), grow={"d": "ids"})


@pytest.mark.parametrize("on", ["numpy", pytest.param("jax.numpy", marks=needs_jax)])
def test_a_pytree(on, path):
    def make(count):
        array = pytest.importorskip(on).array
        return {
            "head": {"w": array(RNG.normal(size=(2, count)), "float32")},
            "step": count,
        }

    old, new = make(2), make(3)
    expected = led_by(np.array(old["head"]["w"]), new["head"]["w"])
    load_weights(new, save_weights(old, path), grow="head")

    np.testing.assert_array_equal(new["head"]["w"], expected)
    assert new["step"] == 2


@needs_torch
@pytest.mark.parametrize("name", ["Adam", "Adagrad", "Rprop", "Adafactor"])
def test_a_torch_module_and_its_optimizer(name, path):
    import torch

    def make(count):
        module = torch.nn.Sequential(
            torch.nn.Linear(3, count), torch.nn.BatchNorm1d(count)
        )
        options = {"initial_accumulator_value": 0.5} if name == "Adagrad" else {}
        return {
            "m": module,
            "o": getattr(torch.optim, name)(module.parameters(), **options),
        }

    def step(run, scale):
        (scale * run["m"](torch.tensor(X)) ** 3).sum().backward()
        run["o"].step()
        return {
            (number, key): to_numpy(slot)
            for number, slots in run["o"].state_dict()["state"].items()
            for key, slot in slots.items()
        }

    old, new = make(2), make(4)
    slots, fresh = step(old, 1), step(make(4), 0)
    states = [run["m"].state_dict() for run in (old, new)]
    expected = {key: led_by(*(to_numpy(s[key]) for s in states)) for key in states[0]}
    load_weights(new, save_weights(old, path), grow="m")

    np.testing.assert_equal(
        {key: to_numpy(t) for key, t in states[1].items()}, expected
    )
    for (number, key), slot in slots.items():
        found = to_numpy(new["o"].state_dict()["state"][number][key])
        np.testing.assert_allclose(found, led_by(slot, fresh[number, key]), atol=1e-12)


@needs_torch
@pytest.mark.parametrize(
    ("name", "blocks"), [("GRU", "gates"), ("MultiheadAttention", "heads")]
)
def test_torchs_axes_of_blocks(name, blocks, path):
    import torch

    old, new = (getattr(torch.nn, name)(4 * n, 2 * n) for n in (1, 2))
    with pytest.raises(MismatchError, match=blocks):
        load_weights(new, save_weights(old, path), grow="")
