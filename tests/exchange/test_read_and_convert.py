"""Weights come out of a file, and go into another format, with no model."""

import json
import random
import tracemalloc

import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

from ckptstructs import (
    ArgumentError,
    List,
    Mapping,
    load_weights,
    named_weights,
    read_weights,
    save_weights,
)
from ckptstructs.cli.main import main
from ckptstructs.exchange.copying import convert
from ckptstructs.formats.bundle.reader import Reader
from tests.formats.foreign.writers import WRITERS, each, numbers, scrambled
from tests.support import (
    OLD_CHECKPOINTS,
    REPOSITORY,
    WIDTH,
    Net,
    X,
    Y,
    assert_same,
    built,
    dense,
    keras,
    randomised,
    run_python,
)

ALL_KEPT = [
    *OLD_CHECKPOINTS.rglob("*.index"),
    *REPOSITORY.glob("tests/goldens/*/*.index"),
]


def keyed():
    return Net(Mapping({"a.b": List([dense(), dense()]), "c/d": dense()}))


def chain():
    layers = [dense(), keras.layers.Dropout(0.5), dense(name="head")]
    return keras.Sequential([keras.Input((WIDTH,)), *layers])


def trained(model):
    model.compile("adam", "mse")
    model.fit(X, Y, verbose=0)
    return model


def contents(path, **options):
    with read_weights(path, **options) as weights:
        return {
            key: (array.dtype, array.shape, str(array.tolist()))
            for key, array in weights.items()
        }


def test_reading_gives_each_weight_by_its_path(path):
    model = randomised(keyed())
    save_weights({"model": model, "epoch": 3}, path)

    with read_weights(path, subtree="model") as weights:
        found = {key: array.tobytes() for key, array in weights.items()}

    named = named_weights(model)
    assert found == dict(zip(named, numbers(named.values()), strict=True))
    assert read_weights(path)["epoch"] == 3
    assert "parts/a.b/0/bias" in weights
    with pytest.raises(ValueError, match="closed"):
        weights["parts/a.b/0/bias"]
    with pytest.raises(KeyError, match=r"Did you mean 'parts/a\.b/0/bias'"):
        weights["parts/a.b/0/bais"]


@each()
def test_any_format_is_read_by_the_paths_of_inspect_with_no_framework(
    write, tmp_path, capsys
):
    model = scrambled(chain())
    file = write(model, tmp_path)
    program = """
import json, sys, ckptstructs
print(json.dumps({k: a.tobytes().hex() for k, a in ckptstructs.read_weights(sys.argv[1]).items()}))
assert not {"keras", "tensorflow", "jax", "torch"} & sys.modules.keys()
"""

    found = json.loads(run_python("-c", program, file))

    main(["inspect", "--json", str(file)])
    assert list(found) == [
        t["path"] for t in json.loads(capsys.readouterr().out)["tensors"]
    ]
    assert {value.hex() for value in numbers(model.weights)} <= set(found.values())


@pytest.mark.parametrize("name", ["copy", "copy.safetensors"])
def test_memory_does_not_grow_with_the_file(name, path, tmp_path):
    size = 20 << 20
    save_weights({f"w{n}": np.full(size, n, "u1") for n in range(8)}, path, fsync=False)

    tracemalloc.start()
    convert(path, tmp_path / name, None, ["w0"])
    assert read_weights(tmp_path / name)["w5"][-1] == 5
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 2.5 * size


@pytest.mark.stack
@pytest.mark.parametrize("make", [keyed, chain])
def test_safetensors_come_back_and_its_library_reads_them(make, path, tmp_path):
    source, target = trained(scrambled(built(make()))), built(make())
    copied = convert(save_weights(source, path), tmp_path / "a.safetensors", None, [])

    load_weights(target, copied.destination)

    assert numbers(target.weights) == numbers(source.weights)
    theirs = load_file(copied.destination)
    for key, array in read_weights(path).items():
        np.testing.assert_array_equal(theirs[key], array, strict=True)


def test_what_safetensors_cannot_hold_is_listed(path, tmp_path, capsys):
    model = randomised(keyed())
    model.parts["c/d"].trainable = False
    root = {"model": model, "note": "text", "rng": random.Random()}
    save_weights(root, path, skip_frozen=True)

    assert main(["convert", str(path), str(tmp_path / "a.safetensors"), "--json"]) == 0

    left_out = json.loads(capsys.readouterr().out)["left_out"]
    frozen = {rf"model/parts/c\/d/{name}" for name in ("kernel", "bias")}
    assert left_out.keys() == frozen


@pytest.mark.stack
def test_a_part_keeps_its_optimizer_and_its_plain_state(path, tmp_path):
    source, target = trained(scrambled(chain())), chain()
    run = {"model": source, "rng": random.Random(1), "log": [1, np.ones(2)], "junk": 1}
    save_weights({"run": run, "other": scrambled(chain())}, path)
    arguments = ["--subtree", "run", "--skip", "junk"]
    assert main(["convert", str(path), str(tmp_path / "part"), *arguments]) == 0
    target.compile("adam", "mse")
    root = {"model": target, "rng": random.Random(2), "log": []}

    load_weights(root, tmp_path / "part")

    assert numbers(target.weights) == numbers(source.weights)
    assert root["rng"].random() == run["rng"].random()
    assert root["log"][0] == 1
    assert numbers(target.optimizer.variables) == numbers(source.optimizer.variables)


@pytest.mark.parametrize("index", ALL_KEPT, ids=lambda p: f"{p.parent.name}/{p.stem}")
def test_any_checkpoint_is_copied_whole_or_written_anew(index, tmp_path):
    expected = contents(index)

    whole = convert(index, tmp_path / "whole", None, [])
    anew = convert(index, tmp_path / "anew", "", [])

    assert contents(whole.destination) == expected
    assert contents(anew.destination) == contents(index, subtree="")


def test_a_failed_conversion_leaves_the_old_file(path, tmp_path, monkeypatch):
    old, new, target = randomised(keyed()), randomised(keyed()), built(keyed())
    destination = tmp_path / "out" / "a.safetensors"
    convert(save_weights(old, path), destination, None, [])
    save_weights(new, path)
    reads = iter([Reader.read] * 3)
    monkeypatch.setattr(Reader, "read", lambda *given: next(reads, _fail)(*given))

    assert main(["convert", str(path), str(destination)]) == 2

    load_weights(target, destination)
    assert_same(old, target)
    assert [file.name for file in destination.parent.iterdir()] == [destination.name]


def _fail(*_):
    raise OSError("The disk failed.")


@pytest.mark.parametrize("name", ["copy", "copy.safetensors"])
def test_between_stores(name, s3, tmp_path):
    source, target = scrambled(chain()), chain()

    convert(WRITERS["keras"](source, tmp_path), f"{s3.folder}/{name}", None, [])
    convert(f"{s3.folder}/{name}", tmp_path / "back" / name, None, [])

    for where in (s3.folder, tmp_path / "back"):
        load_weights(scrambled(target), where)
        assert numbers(target.weights) == numbers(source.weights)


def test_a_source_is_never_replaced(path):
    save_weights(randomised(keyed()), path)

    with pytest.raises(ArgumentError, match="its own source"):
        convert(
            path.parent, path.parent / ".." / path.parent.name / path.name, "parts", []
        )


@pytest.mark.stack
def test_safetensors_keep_the_wiring_until_their_tensors_are_edited(path, tmp_path):
    def towers(order):
        x, held = keras.Input((WIDTH,)), {key: dense() for key in order}
        return keras.Model(x, {key: held[key](x) for key in order}), held

    (source, saved), (target, loaded) = towers("ab"), towers("ba")
    save_weights(scrambled(source), path)
    file = convert(path, tmp_path / "w.safetensors", None, []).destination
    load_weights(target, file)
    for key in "ab":
        assert numbers(loaded[key].weights) == numbers(saved[key].weights)

    with safetensors.safe_open(file, "numpy") as opened:
        metadata = opened.metadata()
    renamed = {f"{loaded['a'].name}/bias": np.ones(WIDTH, "float32")}
    save_file(renamed, file, metadata)
    assert list(read_weights(file)) == list(renamed)


def test_a_shard_of_the_source_is_not_replaced(tmp_path):
    for name in "ab":
        save_file({name: np.ones(1)}, tmp_path / f"{name}.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {n: f"{n}.safetensors" for n in "ab"}}))

    with pytest.raises(ValueError, match="its own source"):
        convert(index, tmp_path / "a.safetensors", None, ["a"])

    assert list(read_weights(index)) == ["a", "b"]
