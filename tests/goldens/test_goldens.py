"""What an earlier version saved must open, whole, in this one."""

import itertools
import pickle
import random
import shutil

import numpy as np
import pytest

import ckptstructs
from ckptstructs import MismatchError
from ckptstructs.containers.base import Container
from tests.distributed.jobs import value_of
from tests.goldens import layout, loops
from tests.goldens.specimen import (
    FOLDER,
    MASK,
    OWN_FOLDER,
    expected,
    fit_in_folder,
    fit_with_state,
    new,
    new_run,
    new_state,
    new_torch,
    new_towers,
    new_values,
    slots,
    write_run,
)
from tests.optional import tf
from tests.support import (
    assert_same,
    keras,
    needs_jax,
    needs_tensorflow,
    needs_torch,
    to_numpy,
)

pytestmark = pytest.mark.stack


@needs_tensorflow
def test_weights_file():
    model = new()
    model.load_weights(str(OWN_FOLDER / "v1.weights.h5"))

    assert_same(expected(model), model)


@needs_tensorflow
def test_keras_file():
    model = keras.models.load_model(OWN_FOLDER / "v1.keras")

    assert_same(expected(new()), model)
    assert model.parts["tower"][1] is model.parts["A/é"]


@needs_tensorflow
def test_stock_checkpoint():
    model = new()
    tf.train.Checkpoint(model=model).read(
        str(OWN_FOLDER / "v1-stock")
    ).assert_consumed()

    assert_same(expected(model), model)


@needs_tensorflow
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_pickle(version):
    owner, public, _ = pickle.loads((OWN_FOLDER / f"{version}.pickle").read_bytes())

    assert_same(expected(owner.parts), owner.parts)
    assert public == {name: getattr(ckptstructs, name) for name in public}


@pytest.mark.parametrize("written_on", ["keras2", "keras3"])
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_converted_file(written_on, version):
    model, held = new_towers("ba")
    ckptstructs.load_weights(model, FOLDER / written_on / f"{version}-converted")

    assert_same(expected(held), held)


@pytest.mark.parametrize("written_on", ["keras2", "keras3"])
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_our_safetensors(written_on, version):
    run = new_run()
    file = FOLDER / written_on / f"{version}.safetensors"
    ckptstructs.load_weights(run["model"], file, skip="optimizer")

    assert_same(expected([run["model"]]), [run["model"]])


def test_slices_and_the_state_of_each_process():
    layers = [keras.layers.Dense(n, name=f"to_{n}") for n in (64, 32, 8)]
    model = keras.Sequential([keras.Input((8,)), *layers])
    root = {"model": model, "rng": random.Random(), "step": 0}
    with pytest.warns(ckptstructs.CheckpointWarning, match="by 2 processes"):
        ckptstructs.load_weights(root, FOLDER / "keras3/v2-sharded", skip="list")

    assert (root["rng"].random(), root["step"]) == (random.Random(0).random(), 5)
    for path, weight in ckptstructs.named_weights(model).items():
        assert (weight.numpy() == value_of(path, weight.shape, 1)).all()


@needs_tensorflow
def test_every_public_container_is_in_the_goldens():
    public = [getattr(ckptstructs, name) for name in ckptstructs.__all__]
    containers = {c for c in public if isinstance(c, type) and issubclass(c, Container)}
    parts = new().parts

    assert containers <= {type(parts), *map(type, parts.values())}


def assert_is_the_golden_run(path):
    run = new_run()
    ckptstructs.load_weights(run, path)

    state = [run["model"], slots(run)]
    assert_same(expected(state), state)
    assert run["model"].optimizer.iterations.numpy() == 7
    assert run["words"].get_vocabulary()[1:] == ["é", "b"]


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
@pytest.mark.parametrize("written_on", ["keras2", "keras3"])
def test_our_own_checkpoint_from_either_keras(written_on, version):
    assert_is_the_golden_run(FOLDER / written_on / f"{version}-own")


@pytest.mark.parametrize("written_on", ["keras2", "keras3"])
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_state_outside_keras_and_a_frozen_base(written_on, version):
    (root, held), (saved, _) = new_state(is_blank=True), new_state()
    report = ckptstructs.load_weights(root, FOLDER / written_on / f"{version}-state")

    assert_same(expected(held), held)
    assert len(report.ignored) == 2
    assert repr(root["plain"]) == repr(saved["plain"])
    assert root["glossary"].words == b"\xff\n"
    assert root["rng"].random() == saved["rng"].random()


@pytest.mark.parametrize("written_on", ["keras2", "keras3"])
def test_every_type_of_plain_data(written_on):
    root = {"nodes": None, "folded": None}
    ckptstructs.load_weights(root, FOLDER / written_on / "v3-values")

    assert repr(root) == repr(new_values())


@needs_torch
def test_torch_parameters_by_position():
    model = new_torch()
    report = ckptstructs.load_weights(
        model, OWN_FOLDER / "v1-torch", allow_missing=True
    )

    assert "parts/a/running_mean" in report.missing
    found = [p.unique().tolist() for p in model.parts.module.parameters()]
    assert found == [[2], [3], [4], [5]]


def test_state_that_version_1_could_not_hold_is_missing():
    run = {**new_run(), "meta": {"epoch": 3}}
    with pytest.raises(
        MismatchError, match=r"(?s)meta/epoch.*earlier release.*allow_missing"
    ):
        ckptstructs.load_weights(run, OWN_FOLDER / "v1-own")
    ckptstructs.load_weights(run, OWN_FOLDER / "v1-own", allow_missing=True)

    assert_same(expected([run["model"]]), [run["model"]])


@pytest.mark.parametrize("written_on", ["keras2", "keras3"])
@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
@pytest.mark.parametrize("keys", ["ba", "cba"])
def test_the_places_of_a_functional_model(written_on, version, keys):
    model, held = new_towers(keys)
    path = FOLDER / written_on / f"{version}-towers"
    ckptstructs.load_weights(model, path, allow_missing="c" in keys)

    held.pop("c", None)
    assert_same(expected(held), held)


def test_every_stack_writes_the_same_tensors_as_the_goldens(tmp_path):
    """With the test above, this shows that each stack reads every other's files."""

    def layout(path):
        return dict(tf.train.list_variables(str(path)))

    write_run(tmp_path / "run")

    assert layout(tmp_path / "run") == layout(OWN_FOLDER / "v3-own")
    assert_is_the_golden_run(tmp_path / "run")


@pytest.mark.parametrize("written_on", ["keras2", "keras3"])
def test_a_runs_folder(written_on, tmp_path):
    folder = shutil.copytree(FOLDER / written_on / "v1-folder", tmp_path / "run")
    manager = ckptstructs.CheckpointManager({}, folder, monitor="score", mode="max")
    assert (manager.steps, manager.best_step) == ([4, 6], 4)

    model = fit_in_folder(folder, epochs=4)

    assert_same(expected(model), model)
    assert (model.history.epoch, manager.steps) == ([3], [4, 8])


@pytest.mark.parametrize("written_on", ["keras2", "keras3"])
def test_a_folder_that_does_not_say_how_many_to_keep_keeps_as_many_as_it_holds(
    written_on, tmp_path
):
    for step, file in itertools.product(
        range(1, 6), (FOLDER / written_on / "v2-folder").glob("*-7.*")
    ):
        shutil.copy(file, tmp_path / file.name.replace("-7.", f"-{step}."))
    for step in (6, 7):
        (manager := ckptstructs.CheckpointManager({"w": np.ones(2)}, tmp_path)).save(
            step
        )

    assert manager.steps == [3, 4, 5, 6, 7]


@pytest.mark.parametrize("written_on", ["keras2", "keras3"])
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_runs_folder_in_mid_epoch(written_on, version, tmp_path):
    folder = shutil.copytree(
        FOLDER / written_on / f"{version}-folder", tmp_path / "run"
    )
    whole, _ = fit_with_state(tmp_path / "whole", {"batches": 0})
    model, stopping = fit_with_state(folder, state := {"batches": -1, "mask": None})

    assert_same(expected(model), model)
    assert (state["batches"], stopping.wait) == (8, 1)
    assert np.array_equal(state["mask"], None if version == "v2" else MASK)
    assert model.history.history["loss"] == pytest.approx(
        whole.history.history["loss"][1:]
    )


@needs_torch
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_torch_run_that_was_saved_through_wrappers(version):
    from tests.adapters.torch.specimens import plain

    run, saved = loops.torch_run(1), loops.torch_run(0)
    ckptstructs.CheckpointManager(run, loops.FOLDER / f"{version}-torch").restore()

    for name in saved:
        assert plain(run[name].state_dict()) == plain(saved[name].state_dict())


@needs_torch
def test_tensors_in_parts():
    from tests.adapters.torch.specimens import plain

    ckptstructs.load_weights(
        root := loops.torch_tensors(1), loops.FOLDER / "v3-tensors"
    )

    assert plain(root) == plain(loops.torch_tensors(0))


@needs_jax
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_jax_run(version):
    pytest.importorskip("flax")
    ckptstructs.load_weights(run := loops.jax_run(1), loops.FOLDER / f"{version}-jax")

    assert repr(run) == repr(loops.jax_run(0))


def test_a_layout_serves_with_or_without_torch(tmp_path):
    found = ckptstructs.WeightLayout.load(layout.FOLDER / "v1.json")
    file = layout.FOLDER / "v1.safetensors"
    for again in "ab":
        ckptstructs.load_weights(model := layout.new_model(), file, layout=found)
        expected = np.load(layout.FOLDER / "v1.npy")
        np.testing.assert_allclose(to_numpy(model(layout.STEPS)), expected, atol=1e-5)
        file = tmp_path / f"{again}.safetensors"
        ckptstructs.save_weights(model, file, layout=found)
