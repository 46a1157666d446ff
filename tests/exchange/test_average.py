"""The mean of several files is NumPy's, and files that have none are refused."""

import random

import numpy as np
import pytest

from ckptstructs import (
    ArgumentError,
    CheckpointManager,
    Mapping,
    MismatchError,
    average_weights,
    load_weights,
    read_weights,
    save_weights,
)
from ckptstructs.cli.main import main
from tests.checkpoint import branches
from tests.formats.foreign.writers import WRITERS, numbers, scrambled
from tests.support import (
    RNG,
    WIDTH,
    Net,
    X,
    Y,
    built,
    dense,
    keras,
    needs_keras_3,
    needs_tensorflow,
    randomised,
)


def chain(*more):
    layers = [dense(), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    return keras.Sequential([keras.Input((WIDTH,)), *layers, dense(), *more])


def mean(arrays):
    return np.mean(np.array(arrays, "float64"), 0).astype(arrays[0].dtype)


def assert_is_mean(model, sources):
    each = zip(*(source.get_weights() for source in sources), strict=True)
    assert numbers(model.weights) == [mean(arrays).tobytes() for arrays in each]


def saved(roots, folder, **options):
    return [save_weights(r, folder / f"run{n}", **options) for n, r in enumerate(roots)]


@pytest.mark.stack
@pytest.mark.parametrize("name", ["mean", "mean.safetensors"])
@pytest.mark.parametrize("kind", ["ours", "h5", "keras", "weights.h5"])
def test_the_mean_of_runs_whose_made_up_names_differ(kind, name, tmp_path):
    sources, target, files = [scrambled(chain()) for _ in range(3)], chain(), []
    for number, source in enumerate(sources):
        (folder := tmp_path / str(number)).mkdir()
        write = WRITERS.get(
            kind, lambda model, folder: save_weights(model, folder / "w")
        )
        files.append(write(source, folder))

    load_weights(target, average_weights(files, tmp_path / name))

    assert_is_mean(target, sources)


@pytest.mark.stack
def test_counters_seeds_and_plain_state_come_from_the_last(tmp_path):
    roots = []
    for n in (1, 2):
        model, metric = scrambled(chain()), keras.metrics.Mean()
        model.compile(keras.optimizers.Adam(0.1 / n), "mse")
        model.fit(X, Y, epochs=n, verbose=0)
        metric.update_state([1.0] * n)
        plain = {"loss": 0.5 * n, "log": [0.5] * n, "buffer": RNG.normal(size=n)}
        roots.append(
            {"model": model, "metric": metric, "rng": random.Random(n), **plain}
        )
    files = saved(roots, tmp_path)

    first, last = (list(read_weights(file).items()) for file in files)
    found = read_weights(average_weights(files, tmp_path / "mean"))

    assert list(found) == [path for path, _ in last]
    for (_, one), (path, other) in zip(first, last, strict=True):
        is_weight = path.startswith("model/") and other.ndim and other.dtype.kind == "f"
        np.testing.assert_array_equal(
            found[path], mean([one, other]) if is_weight else other, path
        )


def test_arrays_are_the_weights_of_a_file_that_has_no_others(tmp_path):
    def state(step):
        arrays = RNG.normal(size=(3, 4)).astype("float32")
        return {"tree": {"w": arrays[0]}, "list": list(arrays[1:]), "loss": 0.5 * step}

    roots, target = [state(1), state(2)], state(0)

    load_weights(target, average_weights(saved(roots, tmp_path), tmp_path / "mean"))

    np.testing.assert_array_equal(
        target["tree"]["w"], mean([r["tree"]["w"] for r in roots])
    )
    np.testing.assert_array_equal(
        target["list"], mean([np.array(r["list"]) for r in roots])
    )
    assert target["loss"] == 1.0


def test_narrow_floats_are_summed_at_higher_precision(tmp_path):
    roots = [{"w": np.full(2, 60000, "float16")} for _ in range(3)]

    found = read_weights(average_weights(saved(roots, tmp_path), tmp_path / "mean"))

    np.testing.assert_array_equal(found["w"], roots[0]["w"], strict=True)


def assert_refused(files, message, folder):
    with pytest.raises(MismatchError, match=message):
        average_weights(files, folder / "out" / "mean")
    assert not (folder / "out").exists()


def test_another_structure_is_refused(tmp_path):
    wider, deeper = (chain(keras.layers.Dense(n, name="head")) for n in (2, 4))

    assert_refused(
        saved([chain(), deeper], tmp_path), "head/kernel is only in", tmp_path
    )
    assert_refused(
        saved([wider, deeper], tmp_path), r"float32 \(3, 2\) in one", tmp_path
    )


def test_unnamed_branches_never_change_places(tmp_path):
    averaged = 0
    for seed in range(25):
        rng = random.Random(seed)
        design = branches.random_design(rng)
        (one, held), (other, filled) = (branches.write_down(design, rng) for _ in "ab")
        for step, layer in filled.items():
            layer.set_weights(held[step].get_weights())
        files = saved([one, other], tmp_path, fsync=False)
        try:
            average_weights(files, tmp_path / "mean")
        except MismatchError:
            continue
        averaged += 1
        is_same = main(["diff", files[1], str(tmp_path / "mean")]) == 0
        assert is_same or branches.has_twins(design), seed

    assert averaged


@needs_keras_3
def test_other_quantized_weights_are_refused(tmp_path):
    models = [scrambled(chain()), scrambled(chain())]
    for model in models:
        model.quantize("int8")

    assert_refused(saved(models, tmp_path), "kernel differs", tmp_path)


@needs_tensorflow
def test_other_vocabularies_are_refused(tmp_path):
    roots = [
        {"lookup": keras.layers.StringLookup(vocabulary=list(words)), "model": chain()}
        for words in ("ab", "ba")
    ]

    assert_refused(saved(roots, tmp_path), "vocabulary differs", tmp_path)


def test_adapters_are_averaged_only_over_one_base(tmp_path):
    def over(base):
        return built(Net(Mapping({"base": base, "adapter": scrambled(built(dense()))})))

    base, other = (randomised(Net([dense()])) for _ in "ab")
    base.trainable = other.trainable = False
    models, target = [over(base), over(base)], over(base)

    files = saved(models, tmp_path, skip_frozen=True)
    load_weights(target, average_weights(files, tmp_path / "mean"))

    assert_is_mean(target, models)
    files = saved([over(base), over(other)], tmp_path, skip_frozen=True)
    assert_refused(files, "is frozen", tmp_path)


def test_the_command_takes_the_steps_of_a_run(tmp_path, capsys):
    model, target, copies = chain(), chain(), []
    manager = CheckpointManager(model, tmp_path / "run")
    for step in (1, 2):
        copies.append(scrambled(chain()))
        model.set_weights(copies[-1].get_weights())
        manager.save(step)
    steps = map(str, sorted((tmp_path / "run").glob("*.index")))

    assert main(["average", *steps, "-o", str(tmp_path / "mean")]) == 0

    assert "8 averaged" in capsys.readouterr().out
    load_weights(target, tmp_path / "mean")
    assert_is_mean(target, copies)


def test_wrong_calls(path):
    save_weights({"step": 1}, path)

    with pytest.raises(TypeError, match="list of paths"):
        average_weights(str(path), path.parent / "mean")
    with pytest.raises(ArgumentError, match="no files"):
        average_weights([], path.parent / "mean")
    with pytest.raises(ArgumentError, match="no weights"):
        average_weights([path, path], path.parent / "mean")
