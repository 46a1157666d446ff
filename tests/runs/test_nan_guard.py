"""Arrays that turn NaN push out no good step, and a healthy run is never held back."""

import collections
from contextlib import nullcontext

import numpy as np
import pytest

from ckptstructs import CheckpointManager, CheckpointWarning
from tests.live.trees import Holder, Transition

NAN = np.full(2, np.nan)


def run(folder, at_step, steps=6):
    """Each step has a manager of its own, as after a restart."""
    for step in range(1, steps + 1):
        manager = CheckpointManager({"step": step, **at_step(step)}, folder, keep=2)
        manager.save(step, wait=step % 2 == 0)
        manager.wait()
    return manager


@pytest.mark.parametrize(
    ("hold", "named"),
    [
        (lambda w: {"dense": {"kernel": w}}, "p/dense/kernel"),
        (lambda w: [Transition(w, np.ones(1))], "p/0/state"),
        (lambda w: np.array(w[0]), "p"),
        (lambda w: [w] + [np.ones(1)] * 6000, "p/0"),
    ],
)
def test_a_pytree_that_turns_nan_keeps_its_good_steps(hold, named, tmp_path):
    def at_step(step):
        return {"p": hold(NAN.copy() if step > 2 else np.ones(2)), "mask": NAN.copy()}

    with pytest.warns(CheckpointWarning, match=f"saved, but {named} hold NaN"):
        manager = run(tmp_path, at_step)

    assert manager.steps == [1, 2, 5, 6]
    with pytest.warns(CheckpointWarning, match="Restoring step 2"):
        assert manager.restore() == 2


def test_a_run_that_turns_nan_before_its_first_save(tmp_path):
    root = {"w": np.ones(2), "log": NAN.copy(), "mask": np.zeros(2)}
    manager = CheckpointManager(root, tmp_path, keep=2)
    root["mask"][0] = -np.inf
    for step, value in enumerate([np.nan, 1, 1, np.nan, np.nan, np.nan], 1):
        root["w"][:] = value
        with (
            nullcontext()
            if value == 1
            else pytest.warns(CheckpointWarning, match="but w hold")
        ):
            manager.save(step)

    with pytest.warns(CheckpointWarning, match="Restoring step 3"):
        assert manager.restore() == 3


def spoiled(step, size):
    """Finite values, but for the first, which turns NaN at step 4."""
    return [np.nan if step > 3 and n == 0 else 1.0 for n in range(size)]


HEALTHY = {
    "a mask": lambda step: np.array([0, -np.inf]),
    "a mask that comes later": lambda step: NAN.copy() if step > 2 else None,
    "a best score": lambda step: np.array([np.inf if step in (1, 5) else 0.5]),
    "a number": lambda step: np.float32(spoiled(step, 1)[0]),
    "a list of losses": lambda step: [np.array(loss) for loss in spoiled(step, 3)],
    "a list of rows": lambda step: [np.full(2, v) for v in spoiled(step, min(step, 3))],
    "a list that was empty": lambda step: [
        np.full(2, v) for v in spoiled(step, 2 * (step > 1))
    ],
    "an array that grows": lambda step: np.array(spoiled(step, step)),
    "a deque": lambda step: collections.deque(np.full(2, v) for v in spoiled(step, 2)),
    "an object's state": lambda step: Holder(np.array(spoiled(step, 2))),
}


@pytest.mark.parametrize("make", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_run_is_not_held_back(make, tmp_path):
    manager = run(tmp_path, lambda step: {"w": np.ones(2), "it": make(step)})

    assert (manager.steps, manager.restore()) == ([5, 6], 6)
