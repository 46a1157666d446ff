"""Keras's own files load into the right place, or raise."""

import os
import random

import numpy as np
import pytest

from ckptstructs import (
    CheckpointWarning,
    List,
    Mapping,
    MismatchError,
    load_weights,
    named_weights,
)
from ckptstructs.cli.main import main
from ckptstructs.exchange.copying import convert
from tests.checkpoint import branches, built_ins
from tests.checkpoint.hooked import Counting, Glossary, Table
from tests.formats.foreign.writers import (
    FOR_SUBCLASSES,
    WITH_WIRING,
    WRITERS,
    each,
    numbers,
    scrambled,
)
from tests.support import (
    KERAS_3,
    WIDTH,
    Block,
    Net,
    X,
    Y,
    assert_same,
    built,
    dense,
    forward,
    keras,
    needs_keras_3,
    needs_tensorflow,
    randomised,
    to_numpy,
    values,
)

pytestmark = pytest.mark.stack
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "8"))


@pytest.fixture(params=["as written", "converted", "converted.safetensors"])
def given(request, tmp_path):
    """A file that is converted must be matched as it was before."""
    if request.param == "as written":
        return lambda file: file
    return lambda file: convert(file, tmp_path / request.param, None, []).destination


@pytest.mark.parametrize("name", built_ins.NAMES)
def test_built_in_layer(name, tmp_path):
    source = built_ins.model_of(name)
    for kind in ("h5", "weights.h5") if source and source.weights else ():
        target = built_ins.model_of(name)
        load_weights(target, WRITERS[kind](scrambled(source), tmp_path))

        assert numbers(target.weights) == numbers(source.weights), kind


def two_heads(order):
    x = keras.Input((WIDTH,))
    body = dense(name="body")(x)
    heads = {name: dense(name=name)(body) for name in order}
    return keras.Model(x, list(heads.values()))


def names_are_stored(file):
    return file.name in ("model.h5", "weights.h5", "model.keras") or (
        tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 6)
        if KERAS_3
        else False
    )


@each()
def test_heads_that_are_listed_the_other_way_round(write, given, tmp_path):
    source, target = (
        scrambled(two_heads(["mean", "spread"])),
        two_heads(["spread", "mean"]),
    )
    file = write(source, tmp_path)
    if not names_are_stored(file):
        with pytest.raises(MismatchError, match=r"by_position=True.*rename="):
            load_weights(target, given(file))
        return

    load_weights(target, given(file))

    for name in ("body", "mean", "spread"):
        assert numbers(target.get_layer(name).weights) == numbers(
            source.get_layer(name).weights
        )


@each(WITH_WIRING)
def test_branches_that_are_written_in_another_order(write, given, tmp_path):
    loaded = 0
    for seed in range(12):
        rng = random.Random(seed)
        design = branches.random_design(rng)
        (source, held), (target, filled) = (
            branches.write_down(design, rng) for _ in "ab"
        )
        try:
            load_weights(target, given(write(source, tmp_path)))
        except MismatchError as error:
            assert "rename=" in str(error), seed  # noqa: PT017
            continue
        loaded += 1
        found = branches.origins(held, filled)
        assert len(found) == len(held), seed
        assert branches.is_as_good(design, design, found), seed

    assert loaded >= 6


def test_unnamed_twins_side_by_side_warn_if_the_file_has_no_wiring(tmp_path):
    def make():
        x = keras.Input((WIDTH,))
        return keras.Model(x, [keras.layers.ReLU()(dense()(x)) for _ in "ab"])

    source, target = scrambled(make()), make()
    file = WRITERS["weights.h5" if KERAS_3 else "h5 of weights"](source, tmp_path)
    with pytest.warns(CheckpointWarning, match="go by position"):
        load_weights(target, file)

    assert numbers(target.weights) == numbers(source.weights)


@each()
def test_nested_models_with_made_up_names(write, given, tmp_path):
    def make():
        inner = keras.Sequential([dense(), keras.layers.BatchNormalization(), dense()])
        return keras.Sequential([keras.Input((WIDTH,)), dense(), inner, dense()])

    source, target = scrambled(make()), make()

    load_weights(target, given(write(source, tmp_path)))

    assert numbers(target.weights) == numbers(source.weights)


@each([name for name in FOR_SUBCLASSES if name != "h5 of weights"])
def test_our_containers_go_by_key(write, given, tmp_path):
    def make(keys):
        return Net(Mapping({key: List([dense(), dense()]) for key in keys}))

    source, target = randomised(make(["a", "B/c"])), built(make(["B/c", "a"]))

    load_weights(target, given(write(source, tmp_path)))

    assert_same(source, target)


@needs_keras_3
def test_alike_entries_of_a_plain_dict_are_ambiguous_until_renamed(given, tmp_path):
    source = randomised(Net({"a": dense(), "b": dense()}))
    target = built(Net({"b": dense(), "a": dense()}))
    file, before = given(WRITERS["weights.h5"](source, tmp_path)), values(target)

    with pytest.raises(MismatchError, match="rename=") as raised:
        load_weights(target, file)
    assert_same(before, target)

    offered = str(raised.value).partition("rename=")[2]
    load_weights(target, file, rename=eval(offered[: offered.index("}") + 1]))
    assert sorted(numbers(target.weights)) == sorted(numbers(source.weights))


@needs_keras_3
def test_a_plain_list_goes_by_position(given, tmp_path):
    source, target = randomised(Net([dense(), dense()])), built(Net([dense(), dense()]))

    load_weights(target, given(WRITERS["weights.h5"](source, tmp_path)))

    assert_same(source, target)


class Holder(keras.Model):
    def __init__(self, attributes):
        super().__init__()
        self.order = " ".join(attributes)
        for name, part in attributes.items():
            setattr(self, name, part)

    def call(self, x):
        return forward([getattr(self, name) for name in self.order.split()], x)


def random_part(rng, depth, sequence=list):
    def parts(plain=list):
        return [random_part(rng, depth - 1, plain) for _ in range(rng.randint(1, 3))]

    def keyed(names, plain=list):
        return dict(zip(rng.sample(names, 3), parts(plain), strict=False))

    def layers():
        return [
            dense(name=f"n{rng.getrandbits(30)}") if named else dense() for _ in "ab"
        ]

    named = rng.random() < 0.3
    makers = [
        lambda: layers()[0],
        keras.layers.BatchNormalization,
        lambda: keras.Sequential(layers()),
        lambda: sequence(parts(sequence)),
        lambda: List(parts(List)),
        lambda: Mapping(keyed(["a", "b", "c"], List)),
        lambda: Block(parts()),
        # Keras visits attributes in alphabetical order, with `layers` among them.
        lambda: Holder(keyed(["body", "head", "tail", "_hidden"])),
    ]
    return rng.choice(makers if depth else makers[:3])()


@each([name for name in FOR_SUBCLASSES if name != "keras"])
def test_a_twin_of_any_structure_is_loaded_rightly_or_refused(write, given, tmp_path):
    loaded = 0
    for seed in range(ROUNDS):
        source, target = (
            built(Net([random_part(random.Random(seed), 3), dense()])) for _ in "ab"
        )
        try:
            load_weights(target, given(write(scrambled(source), tmp_path)))
        except MismatchError as error:
            assert "rename=" in str(error), seed  # noqa: PT017
            continue
        loaded += 1
        assert numbers(target.weights) == numbers(source.weights), seed

    assert loaded >= ROUNDS // 2


@each()
def test_another_shape_changes_nothing(write, tmp_path):
    def make(units):
        layers = [dense(name="body"), keras.layers.Dense(units, name="head")]
        return keras.Sequential([keras.Input((WIDTH,)), *layers])

    source, target = scrambled(make(2)), make(4)
    file, before = write(source, tmp_path), numbers(target.weights)

    with pytest.raises(MismatchError, match=r"head/kernel is \(3, 2\) in the file"):
        load_weights(target, file)
    assert numbers(target.weights) == before

    load_weights(target, file, skip="head")
    assert numbers(target.weights) == numbers(source.weights)[:2] + before[2:]


def with_dropout():
    layers = [dense(), keras.layers.Dropout(0.5), keras.layers.Dense(WIDTH)]
    return keras.Sequential([keras.Input((WIDTH,)), *layers])


def compiled():
    model = with_dropout()
    model.compile(keras.optimizers.Adam(), "mse", metrics=["mae"])
    return model


def test_slots_that_are_tied_to_no_variable_are_ignored_with_a_warning(given, tmp_path):
    source, target = scrambled(compiled()), compiled()
    source.fit(X, Y, verbose=0)
    file = given(WRITERS["weights.h5"](source, tmp_path))

    with pytest.warns(CheckpointWarning, match="optimizer"):
        report = load_weights(target, file)

    assert numbers(target.weights) == numbers(source.weights)
    assert int(to_numpy(target.optimizer.iterations)) == 0
    assert any(path.startswith("optimizer/") for path in report.ignored)
    assert not report.missing


def test_a_root_with_no_optimizer_gets_no_warning(tmp_path):
    source = scrambled(compiled())
    source.fit(X, Y, verbose=0)
    target = with_dropout()

    load_weights(target, WRITERS["keras"](source, tmp_path))

    assert numbers(target.weights) == numbers(source.weights)


@needs_tensorflow
@pytest.mark.parametrize("kind", ["Adam", "legacy.Adam", "RMSprop"])
def test_training_goes_on_from_the_slots_of_keras_2(kind, given, tmp_path):
    old = pytest.importorskip("tf_keras") if KERAS_3 else keras

    def make(package, optimizers):
        layers = [package.layers.Dense(WIDTH), package.layers.Dense(WIDTH)]
        model = package.Sequential([package.Input((WIDTH,)), *layers])
        model.compile(getattr(optimizers, kind.split(".")[-1])(0.05), "mse")
        return model

    source = make(old, old.optimizers.legacy if "." in kind else old.optimizers)
    source.fit(X, Y, epochs=3, verbose=0)
    target = make(keras, keras.optimizers)

    load_weights(target, given(WRITERS["h5"](source, tmp_path)))

    for model in (source, target):
        model.fit(X, Y, epochs=2, verbose=0)
    for ours, theirs in zip(target.get_weights(), source.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@needs_keras_3
def test_layers_that_load_themselves_get_what_they_stored(given, tmp_path):
    def make():
        layers = [Counting(WIDTH), Table(), Glossary()]
        return keras.Sequential([keras.Input((WIDTH,)), *layers])

    source, target = scrambled(make()), make()
    counting, table, glossary = source.layers
    counting.count, table.rows, glossary.words = 7, np.arange(5.0), b"a b"

    report = load_weights(target, given(WRITERS["keras"](source, tmp_path)))

    counting, table, glossary = target.layers
    assert numbers(target.weights) == numbers(source.weights)
    assert (counting.count, list(table.rows), glossary.words) == (
        7,
        [*range(5)],
        b"a b",
    )
    assert set(named_weights(target)) <= set(report.loaded)


@needs_keras_3
@needs_tensorflow
def test_a_vocabulary_comes_from_an_archive_and_is_missed_without_one(tmp_path):
    def make():
        layers = [keras.layers.IntegerLookup(), keras.layers.Embedding(4, 2)]
        return keras.Sequential(layers)

    source, target, x = make(), make(), np.array([[30, 10, 20]])
    source.layers[0].adapt(x)
    target.layers[0].adapt(x + 1)
    source(x), target(x)
    scrambled(source)

    with pytest.warns(CheckpointWarning, match="not in the file"):
        load_weights(target, WRITERS["weights.h5"](source, tmp_path))
    load_weights(target, WRITERS["keras"](source, tmp_path))

    np.testing.assert_array_equal(target(x), source(x))


@needs_keras_3
def test_a_quantized_model(given, tmp_path):
    def make():
        model = scrambled(keras.Sequential([keras.Input((WIDTH,)), dense(), dense()]))
        model.quantize("int8")
        return model

    source, target = make(), make()

    load_weights(target, given(WRITERS["weights.h5"](source, tmp_path)))

    assert numbers(target.weights) == numbers(source.weights)


@each()
def test_a_folder_with_one_file_loads_as_that_file(write, tmp_path):
    source, target = scrambled(two_heads("a")), two_heads("a")
    write(source, tmp_path)

    load_weights(target, tmp_path)

    assert numbers(target.weights) == numbers(source.weights)


@needs_keras_3
@needs_tensorflow
@pytest.mark.parametrize("is_converted", [False, True])
def test_a_vocabulary_in_the_config_is_loaded_or_compared(is_converted, tmp_path):
    def make(tokens):
        layers = [
            keras.layers.IntegerLookup(vocabulary=tokens),
            keras.layers.Embedding(4, 2),
        ]
        return scrambled(keras.Sequential([keras.Input((3,), dtype="int64"), *layers]))

    source, x = make([5, 6, 7]), np.array([[5, 6, 7]])
    file = WRITERS["keras"](source, tmp_path)
    if is_converted:
        archive, file = file, tmp_path / "m.safetensors"
        assert main(["convert", str(archive), str(file)]) == 0
    for tokens in (None, [5, 6, 7]):
        load_weights(target := make(tokens), file)
        np.testing.assert_array_equal(target(x), source(x))
    with pytest.raises(MismatchError, match="other tokens"):
        load_weights(make([7, 6, 5]), file)
