"""Programs that run as several processes, on loopback: `jobs.py JOB FOLDER RANK SIZE PORT`.

Each asserts what it can see. Values follow from their paths, so any process can check any.
"""

import os
import pathlib
import random
import signal
import sys
import warnings
import zlib

import numpy as np
import pytest

import ckptstructs
from ckptstructs import (
    CheckpointError,
    CheckpointManager,
    CheckpointWarning,
    TrainingCheckpoint,
    load_weights,
    save_weights,
)

BACKEND = os.environ.get("KERAS_BACKEND")
RANK, SIZE = 0, 1


def join(port):
    if BACKEND == "torch":
        import torch.distributed

        address = f"tcp://127.0.0.1:{port}"
        torch.distributed.init_process_group(
            "gloo", address, rank=RANK, world_size=SIZE
        )
        return
    import jax

    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        SIZE,
        RANK,
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{port}",
    )


def new_model(axis=None, seed=0, classes=8):
    """With an `axis`, the kernels are sharded along it."""
    import keras

    keras.utils.set_random_seed(seed)
    if axis is not None:
        devices = keras.distribution.list_devices()
        mesh = keras.distribution.DeviceMesh(
            (1, len(devices)), ["batch", "model"], devices
        )
        layouts = keras.distribution.LayoutMap(mesh)
        layouts[".*kernel"] = ("model", None) if axis == 0 else (None, "model")
        parallel = keras.distribution.ModelParallel(
            layout_map=layouts, batch_dim_name="batch", auto_shard_dataset=False
        )
        keras.distribution.set_distribution(parallel)
    layers = [keras.layers.Dense(n, name=f"to_{n}") for n in (64, 32)]
    layers.append(keras.layers.Dense(classes, name="to_8"))
    model = keras.Sequential([keras.Input((8,)), *layers])
    model.compile(keras.optimizers.Adam(0.01), "mse", jit_compile=BACKEND == "jax")
    return model


def value_of(path, shape, version):
    rng = np.random.default_rng([zlib.crc32(path.encode()), version])
    return rng.normal(size=shape).astype("float32")


def whole(value):
    if hasattr(value, "addressable_shards"):
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(value, tiled=True)
    value = value.full_tensor() if hasattr(value, "full_tensor") else value
    return np.asarray(value.detach() if hasattr(value, "detach") else value)


def filled(model, version):
    for path, weight in ckptstructs.named_weights(model).items():
        weight.assign(value_of(path, weight.shape, version))
    return model


def assert_is(model, version):
    for path, weight in ckptstructs.named_weights(model).items():
        np.testing.assert_array_equal(
            whole(weight.value), value_of(path, weight.shape, version)
        )


def sharded(folder):
    """Saves under one layout, and loads under another."""
    model = filled(new_model(axis=1), 1)
    root = {"model": model, "rng": random.Random(RANK), "step": 5}
    if BACKEND == "jax":
        root["list"] = [weight.value * 2 for weight in model.weights]
    save_weights(root, f"{folder}/w")
    model.layers[0].trainable = False
    save_weights(model, f"{folder}/adapters", skip_frozen=True)

    other = new_model(axis=0)
    with pytest.raises(ckptstructs.MismatchError, match="that base first"):
        load_weights(other, f"{folder}/adapters")
    loaded = {"model": other, "rng": random.Random(), "step": 0}
    if BACKEND == "jax":
        loaded["list"] = [weight.value for weight in other.weights]
    load_weights(loaded, f"{folder}/w")
    load_weights(other, f"{folder}/adapters")
    assert_is(other, 1)
    assert (loaded["rng"].random(), loaded["step"]) == (root["rng"].random(), 5)
    for one, weight in zip(loaded.get("list", []), other.weights, strict=False):
        assert one.sharding == weight.value.sharding
        np.testing.assert_array_equal(whole(one), 2 * whole(weight.value))

    if BACKEND == "jax":
        _in_an_object_and_into_shapes(folder, model, other)
    _only_own_slices_are_read(folder, model)
    _into_a_model_that_has_grown(folder, model)
    _a_failure_in_one_reaches_all(folder, model)


def _in_an_object_and_into_shapes(folder, model, other):
    import jax

    from tests.live.trees import Holder

    saved, like = (m.layers[1].kernel.value for m in (model, other))
    shape = jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=like.sharding)
    save_weights({"held": Holder(saved + 1), "bare": saved + 1}, f"{folder}/held")
    for start in (like, shape):
        load_weights(root := {"held": Holder(start), "bare": start}, f"{folder}/held")
        for found in (root["held"].get_state(), root["bare"]):
            assert found.sharding == like.sharding
            np.testing.assert_array_equal(whole(found), whole(saved) + 1)


def _only_own_slices_are_read(folder, model):
    from ckptstructs.storage import local

    kernels = {"kernels": {str(n): w for n, w in enumerate(model.weights[::2])}}
    save_weights(kernels, f"{folder}/kernels")
    read, original = set(), local.OpenFile.read_into
    with pytest.MonkeyPatch.context() as patch:

        def read_into(self, buffers, offset):
            read.add(self._path.name)
            return original(self, buffers, offset)

        patch.setattr(local.OpenFile, "read_into", read_into)
        load_weights(kernels, f"{folder}/kernels")
        made = ckptstructs.load_into_new(
            lambda: {
                "kernels": dict(zip("012", new_model(1).weights[::2], strict=True))
            },
            f"{folder}/kernels",
        )
    for name, weight in made["kernels"].items():
        np.testing.assert_array_equal(
            whole(weight.value), whole(kernels["kernels"][name].value)
        )
    shards = {int(name.split("-")[1]) for name in read if ".data" in name}
    assert shards == {0, 8 * RANK}  # The first also has the object graph.


def _into_a_model_that_has_grown(folder, model):
    def make():
        return new_model(1, classes=12)

    save_weights(model, f"{folder}/small")
    expected = np.array(whole(make().layers[-1].kernel.value))
    expected[:, :8] = whole(model.layers[-1].kernel.value)
    made = ckptstructs.load_into_new(make, f"{folder}/small", grow="to_8")
    np.testing.assert_array_equal(whole(made.layers[-1].kernel.value), expected)
    np.testing.assert_array_equal(
        *(whole(m.layers[0].kernel.value) for m in (made, model))
    )


def _a_failure_in_one_reaches_all(folder, model):
    manager = CheckpointManager(model, f"{folder}/run")
    for step in (1, 2):
        filled(model, step)
        manager.save(step, wait=False)
    manager.wait()
    with pytest.raises(CheckpointError, match="which is not in the root"):
        save_weights(model, f"{folder}/w", skip=["absent"] * RANK)
    with pytest.raises(CheckpointError, match="has other paths"):
        save_weights({"model": model, str(RANK): 0}, f"{folder}/w")

    if RANK == 1:
        [data] = pathlib.Path(folder).glob("run/ckptstructs-2.data-00008-*")
        data.write_bytes(data.read_bytes()[:-1] + b"?")
    filled(model, 9)
    assert_is(model, 9)  # This waits for the other.
    with pytest.raises(ckptstructs.CorruptCheckpointError):
        load_weights(model, f"{folder}/run", step=2)
    assert_is(model, 9)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Restoring step 1 instead")
        assert manager.restore() == 1
    assert_is(model, 1)
    manager.save(2)
    assert manager.rewind(1) == manager.steps[-1] == 1


def by_others(folder):
    model = new_model(axis=0)
    root = {"model": model, "rng": random.Random()}
    with pytest.raises(ckptstructs.MismatchError, match="rng differed by process"):
        load_weights(root, f"{folder}/w", skip=["list", "step"])
    load_weights(root, f"{folder}/w", skip=["list", "step", "rng"])
    assert_is(model, 1)


def fit(folder, axis, name, at=None, **options):
    import keras

    class Terminate(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            state["drawn"].append(random.random())
            if len(state["drawn"]) == at and RANK == SIZE - 1:
                signal.raise_signal(signal.SIGTERM)

    model, state = new_model(axis), {"drawn": []}
    random.seed(RANK)
    x = value_of("x", (40, 8), 0 if axis is not None else RANK)
    ours = TrainingCheckpoint(f"{folder}/{name}", state=state, **options)
    model.fit(
        x, x, 4, epochs=3, shuffle=False, verbose=0, callbacks=[Terminate(), ours]
    )
    return [whole(weight.value) for weight in model.weights], state


def resumed(folder, axis):
    """SIGTERM reaches one process. All stop at one step, and end as if they had not."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    expected = fit(folder, axis, "whole", every_seconds=1e-9, background=True)
    with pytest.raises(SystemExit):
        fit(folder, axis, "cut", at=12)
    [*_, step] = CheckpointManager({}, f"{folder}/cut").steps
    assert 12 <= step <= 20
    np.testing.assert_equal(fit(folder, axis, "cut"), expected)


def model_parallel_fit(folder):
    resumed(folder, axis=1)


def data_parallel(folder):
    resumed(folder, axis=None)
    model = filled(new_model(), 1)
    save_weights(model, f"{folder}/shared", collective=True)
    assert len(list(pathlib.Path(folder).glob("shared.data-*"))) == SIZE

    # Without `collective`, nobody waits.
    save_weights(model, f"{folder}/rank-{RANK}") if RANK else None
    save_weights(model, f"{folder}/shared", collective=True)


def killed(folder):
    """One process dies at the given stage of a save."""
    from ckptstructs.distributed import teams
    from ckptstructs.formats.bundle import writer

    victim, stage = map(int, os.environ["KILL"].split())
    left = [stage]

    def stages(function):
        def staged(*arguments, **options):
            if victim == RANK and (left.append(left.pop() - 1) or left == [-1]):
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return staged

    root = {str(n): value_of(str(n), 9, stage) for n in range(4)} | {"stage": stage}
    teams._Rendezvous.meet = stages(teams._Rendezvous.meet)
    writer.ShardWriter.finish = stages(writer.ShardWriter.finish)
    os.replace = stages(os.replace)
    try:
        save_weights(root, f"{folder}/w", collective=True)
    except CheckpointError as error:
        print(error, flush=True)
    os._exit(0)


if __name__ == "__main__":
    warnings.simplefilter("error", CheckpointWarning)
    warnings.filterwarnings(
        "ignore", "Process . has waited"
    )  # The machine may be busy.
    job, folder, RANK, SIZE, port = *sys.argv[1:3], *map(int, sys.argv[3:])
    join(port)
    globals()[job](folder)
    print("done", flush=True)
