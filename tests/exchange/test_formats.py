"""A file's name says its format, and nothing but a checkpoint is ever replaced."""

import json
import os
import random

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ckptstructs import (
    ArgumentError,
    CheckpointError,
    CorruptCheckpointError,
    MismatchError,
    TrainingCheckpoint,
    average_weights,
    load_weights,
    read_weights,
    save_weights,
)
from ckptstructs.cli.main import main
from ckptstructs.exchange.copying import convert
from tests.support import X, Y, keras, needs_torch


def mixed(seed):
    rng = np.random.default_rng(seed)
    arrays = {
        dtype: rng.uniform(1, 9, 3).astype(dtype) for dtype in ("i1", "f8", "f2", "f4")
    }
    return {
        **arrays,
        "a.b/c": "é\ud800" * seed,
        "rng": random.Random(seed),
        "log": [0.5, np.ones(2) * seed],
    }


def test_safetensors_hold_all_of_a_root_and_are_aligned(tmp_path):
    source, target = mixed(1), mixed(2)
    file = save_weights(source, tmp_path / "m.safetensors")
    load_weights(target, file)

    assert os.listdir(tmp_path) == ["m.safetensors"]
    assert target.pop("rng").random() == source.pop("rng").random()
    np.testing.assert_equal(target, source)
    np.testing.assert_equal(load_file(file)["f8"], source["f8"])
    data = (tmp_path / "m.safetensors").read_bytes()
    header = json.loads(data[8 : 8 + (size := int.from_bytes(data[:8], "little"))])
    for name, array in load_file(file).items():
        assert (8 + size + header[name]["data_offsets"][0]) % array.itemsize == 0


def test_what_safetensors_cannot_hold_fails_the_whole(tmp_path):
    with pytest.raises(CheckpointError, match=r"Cannot write z .*no type complex128"):
        save_weights(
            {"w": np.ones(2), "z": np.ones(2, complex)}, tmp_path / "m.safetensors"
        )
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "name", ["m.pt", "m.PTH", "m.bin", "m.npz", "m.weights.h5", "m.keras"]
)
def test_a_name_of_a_format_that_we_do_not_write_is_refused(name, tmp_path):
    source = save_weights({"w": np.ones(2)}, tmp_path / "source.ckpt")

    with pytest.raises(ArgumentError, match="which we do not write"):
        save_weights({"w": np.ones(2)}, tmp_path / name)
    assert main(["convert", source, str(tmp_path / name)]) == 2
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("name", ["copy", "copy.safetensors"])
def test_convert_carries_a_vocabulary_and_leaves_the_callbacks_notes(name, tmp_path):
    def net(words):
        lookup = keras.layers.StringLookup(name="ids")
        lookup.adapt(words)
        model = keras.Sequential(
            [keras.Input((), dtype="string"), lookup, keras.layers.Embedding(3, 3)]
        )
        model.compile("sgd", "mse")
        return model

    source, target = net(["a", "a", "b"]), net(["b", "b", "c"])
    callback = TrainingCheckpoint(tmp_path / "run", state={"mine": 7})
    source.fit(np.array(["a"] * len(X), object), Y, verbose=0, callbacks=[callback])
    for skip, kept in (([], ["_fit/state/mine"]), (["_fit"], [])):
        load_weights(
            target, file := convert(tmp_path / "run", tmp_path / name, None, skip)[0]
        )

        assert target.layers[0].get_vocabulary() == source.layers[0].get_vocabulary()
        assert [path for path in read_weights(file) if "_fit" in path] == kept


@pytest.mark.parametrize(("name", "file"), [("w", "w.index"), ("w.safetensors",) * 2])
def test_a_save_never_replaces_a_file_of_another_program(name, file, tmp_path):
    (tmp_path / file).write_bytes(theirs := b"IxF2" + bytes(range(99)))

    with pytest.raises(ArgumentError, match="A save would replace"):
        save_weights({"w": np.ones(2)}, tmp_path / name)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [theirs]


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("name", ["w", "w.safetensors"])
def test_a_source_is_not_replaced_through_a_link(link, name, tmp_path):
    real = save_weights({"w": np.ones(2)}, tmp_path / "real" / name)
    (tmp_path / "linked").mkdir()
    for file in (tmp_path / "real").iterdir():
        link(file, tmp_path / "linked" / file.name)

    for source, destination in (
        (real, tmp_path / "linked" / name),
        (tmp_path / "linked", real),
    ):
        with pytest.raises(ArgumentError, match="its own source"):
            average_weights([source], destination)


class Holder:
    def __init__(self, **state):
        self.state = state

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def test_average_reaches_into_an_objects_state(tmp_path):
    def root(n, codes=1):
        own = Holder(
            ema=np.full(2, float(n)), steps=np.array(n), codes=np.full(3, codes)
        )
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        return {
            "own": own,
            "rng": np.random.RandomState(n),
            "key": np.full(2, n, "u4"),
            "tree": np.full(2, float(n)),
            "model": model,
        }

    files = [save_weights(root(n), tmp_path / str(n)) for n in (1, 3)]
    load_weights(mean := root(0), average_weights(files, tmp_path / "mean"))

    np.testing.assert_equal(mean["own"].state, {"ema": 2, "steps": 3, "codes": 1})
    assert (mean["tree"][0], mean["key"][0]) == (2, 3)
    assert mean["rng"].rand() == np.random.RandomState(3).rand()
    with pytest.raises(MismatchError, match="own/codes differs"):
        average_weights(
            [*files, save_weights(root(5, 2), tmp_path / "5")], tmp_path / "mean"
        )


def test_inspect_gives_the_size_of_text(tmp_path, capsys):
    main(["inspect", save_weights({"text": "x" * 5000}, tmp_path / "w"), "--json"])

    assert 5000 <= json.loads(capsys.readouterr().out)["totals"]["bytes"] < 5010


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz(write, tmp_path):
    kernel = np.asfortranarray(np.random.normal(size=(40, 3)).astype(">f4"))
    write(file := tmp_path / "w.npz", **{"fc/kernel": kernel, "words": np.array(["é"])})
    load_weights(
        root := {"fc": {"kernel": np.zeros((40, 3), "f4")}}, file, skip="words"
    )

    np.testing.assert_equal(root["fc"]["kernel"], kernel)
    assert read_weights(file)["words"].tolist() == ["é".encode()]
    data = bytearray(file.read_bytes())
    data[300] ^= 1
    file.write_bytes(data)
    with pytest.raises(CorruptCheckpointError):
        read_weights(file)["fc/kernel"]
    write(file, objects=np.array([{}]))
    with pytest.raises(CheckpointError, match="pickled objects"):
        read_weights(file)


@pytest.mark.parametrize(
    "names",
    [
        [
            "model.safetensors",
            "model.fp16.safetensors",
            "pytorch_model.bin",
            "tf_model.h5",
        ],
        ["diffusion_pytorch_model.fp16.safetensors", "training_args.bin"],
        ["model.fp16-00001-of-00001.safetensors", "model.safetensors.index.fp16.json"],
        ["adapter_model.safetensors", "optimizer.pt", "._adapter_model.safetensors"],
    ],
)
def test_the_folders_of_hugging_face(names, tmp_path):
    save_file({"w": np.ones(2)}, tmp_path / names[0])
    for name in ["config.json", *names[1:]]:
        (tmp_path / name).write_text(json.dumps({"weight_map": {"w": names[0]}}))

    assert list(read_weights(tmp_path)) == ["w"]


@needs_torch
class TestTorch:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    def new(self, torch):
        nn = torch.nn
        model = nn.ModuleDict(
            {
                "body": nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)),
                "head": nn.Linear(3, 3),
            }
        )
        model["head"].weight = model["body"][0].weight
        model["body"](torch.randn(4, 3)).sum().backward()
        (optimizer := torch.optim.Adam(model.parameters())).step()
        return {"model": model, "optimizer": optimizer, "epoch": random.randrange(999)}

    @pytest.mark.parametrize("is_zip", [True, False])
    def test_a_training_checkpoint(self, torch, is_zip, tmp_path):
        source, whole, part = (self.new(torch) for _ in "abc")
        saved = {k: v if k == "epoch" else v.state_dict() for k, v in source.items()}
        torch.save(
            saved, file := tmp_path / "last.ckpt", _use_new_zipfile_serialization=is_zip
        )
        load_weights(whole, file)
        with pytest.raises(MismatchError, match='subtree="model"'):
            load_weights(part["model"], file)
        load_weights(part["model"], file, subtree="model")

        for root in (whole, part):
            torch.testing.assert_close(root["model"].state_dict(), saved["model"])
        torch.testing.assert_close(
            whole["optimizer"].state_dict()["state"], saved["optimizer"]["state"]
        )
        assert whole["epoch"] == source["epoch"]

    def test_shards(self, torch, tmp_path):
        saved, target = self.new(torch)["model"].state_dict(), self.new(torch)["model"]
        shards = {key: f"pytorch_model-{n}-of-99.bin" for n, key in enumerate(saved)}
        for key, name in shards.items():
            torch.save({key: saved[key]}, tmp_path / name)
        (tmp_path / "pytorch_model.bin.index.json").write_text(
            json.dumps({"weight_map": shards})
        )
        load_weights(target, tmp_path)

        torch.testing.assert_close(target.state_dict(), saved)

    def test_no_code_runs(self, torch, tmp_path):
        torch.save(self.new(torch)["model"], tmp_path / "module.pt")
        torch.jit.script(torch.nn.Linear(1, 1)).save(str(tmp_path / "script.pt"))
        (tmp_path / "cut.pt").write_bytes((tmp_path / "module.pt").read_bytes()[:900])

        for name, message in {
            "module": "pickled torch.nn",
            "script": "TorchScript",
            "cut": "damaged",
        }.items():
            with pytest.raises(CheckpointError, match=message):
                read_weights(tmp_path / f"{name}.pt")

    @pytest.mark.parametrize("first", ["ours", "torch.pt"])
    def test_what_came_from_torch_keeps_its_names(self, torch, first, tmp_path):
        from safetensors.torch import load_file

        roots, files, target = (
            [self.new(torch), self.new(torch)],
            [],
            self.new(torch)["model"],
        )
        for number, root in enumerate(roots):
            path = tmp_path / f"{number}-{first}"
            if first == "ours":
                save_weights(root, path)
            else:
                torch.save({"model": root["model"].state_dict(), "epoch": 1}, path)
            files.append(
                convert(path, tmp_path / f"{number}.safetensors", "model", [])[0]
            )
        direct = save_weights(roots[0]["model"], tmp_path / "direct.safetensors")
        one, other = (root["model"].state_dict() for root in roots)
        mean = {k: (v + other[k]) / 2 if v.ndim else other[k] for k, v in one.items()}

        for file, expected in (
            (direct, one),
            (files[1], other),
            (average_weights(files, tmp_path / "m.safetensors"), mean),
        ):
            target.load_state_dict(load_file(file))
            torch.testing.assert_close(target.state_dict(), expected)
            load_weights(fresh := self.new(torch)["model"], file)
            torch.testing.assert_close(fresh.state_dict(), expected)

    def test_every_dtype_of_safetensors_is_copied(self, torch, tmp_path):
        from safetensors.torch import load_file, save_file

        names = "float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2 uint16 complex64"
        raw = torch.arange(16, dtype=torch.uint8)
        save_file(
            {n: raw.clone().view(getattr(torch, n)) for n in names.split()},
            tmp_path / "a.safetensors",
        )
        copied = load_file(
            convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors", None, [])[0]
        )

        assert [
            n for n, tensor in copied.items() if not tensor.view(torch.uint8).equal(raw)
        ] == []
        assert read_weights(tmp_path / "a.safetensors")["float4_e2m1fn_x2"][
            :6
        ].tolist() == [0, 0, 0.5, 0, 1, 0]
