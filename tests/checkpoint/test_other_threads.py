"""A save raises, and commits nothing, if the weights change while it copies them."""

import threading

import numpy as np
import pytest

from ckptstructs import CheckpointError, CheckpointManager, read_weights, save_weights
from tests.support import Net, X, Y, built, dense, needs_jax, needs_torch

pytestmark = pytest.mark.stack


class Meanwhile:
    """Has another thread do something, at a point in the middle of a save."""

    def __init__(self):
        self.action = None

    def get_state(self):
        if self.action:
            thread = threading.Thread(target=self.action)
            thread.start()
            thread.join()

    def set_state(self, state):
        pass


def keras_model():
    model = built(Net(dense()))
    model.compile("sgd", "mse")
    model.train_on_batch(X, Y)
    return {"model": model}, lambda root: model.train_on_batch(X, Y)


def torch_module(**options):
    import torch

    module = torch.nn.Linear(2, 2)
    module(torch.ones(2)).sum().backward()
    optimizer = torch.optim.SGD(module.parameters(), 0.1, **options)
    return {"model": module}, lambda root: optimizer.step()


def jax_pytree():
    import jax

    def step(root):
        root["params"] = jax.tree.map(lambda w: w + 1, root["params"])

    return {"params": ({"w": jax.numpy.ones(2)},)}, step


def numpy_arrays():
    return {"w": np.ones(2)}, lambda root: root.update(w=root["w"] + 1)


@pytest.mark.parametrize(
    "make",
    [
        keras_model,
        numpy_arrays,
        pytest.param(torch_module, marks=needs_torch),
        pytest.param(lambda: torch_module(fused=True), marks=needs_torch, id="fused"),
        pytest.param(jax_pytree, marks=needs_jax),
    ],
)
def test_a_step_in_the_middle_of_a_save(make, path, tmp_path):
    root, step = make()
    # The thread that trains is there from the start.
    threading.Thread(target=threading.Event().wait, args=[3], daemon=True).start()
    root.update(step=1, other=Meanwhile())
    manager = CheckpointManager(root, tmp_path / "run")
    save_weights(root, path)
    root["step"], root["other"].action = 2, lambda: step(root)

    for save in (
        lambda: save_weights(root, path),
        lambda: manager.save(1),
        lambda: manager.save(1, wait=False),
    ):
        with pytest.raises(CheckpointError, match="changed during the save"):
            save()

    assert (read_weights(path)["step"], manager.steps) == (1, [])


def test_a_log_may_grow_meanwhile(path):
    root = {"w": np.ones(2), "other": Meanwhile(), "log": [], "seen": 0}
    root["other"].action = lambda: (root["log"].append(1.0), root.update(seen=1))
    save_weights(root, path)

    assert read_weights(path)["w"].all()
