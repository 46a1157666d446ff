"""A load that leaves some weights at their start keeps the rate that was just compiled."""

import numpy as np
import pytest

from ckptstructs import CheckpointManager, load_weights, named_weights, save_weights
from tests.support import X, Y, dense, keras, to_numpy

pytestmark = pytest.mark.stack


def compiled(rate, names=("trunk", "head")):
    model = keras.Sequential([keras.Input((3,)), *(dense(name=name) for name in names)])
    model.compile(keras.optimizers.Adam(rate), "mse")
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = compiled(0.5), tmp_path_factory.mktemp("warm")
    model.fit(X, Y, batch_size=2, verbose=0)
    CheckpointManager(model, folder).save(4)
    return model, folder


def state_of(model):
    """The rate, the count of steps, and whether any slot is set."""
    optimizer = model.optimizer
    slots = [v.numpy().any() for v in optimizer.variables if len(v.shape)]
    rate = round(float(to_numpy(optimizer.learning_rate)), 6)
    return rate, int(optimizer.iterations.numpy()), any(slots)


WARM = {
    "skip": (("trunk", "head"), {"skip": "head"}),
    "allow_missing": (("trunk", "head", "more"), {"allow_missing": True}),
}


@pytest.mark.parametrize(("names", "options"), WARM.values(), ids=WARM)
@pytest.mark.parametrize("has_schedule", [False, True])
def test_a_warm_start(names, options, has_schedule, saved):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.001, 1, 0.5)
    model = compiled(schedule if has_schedule else 0.001, names)
    load_weights(model, saved[1], **options)

    assert state_of(model) == ((0.001, 0, False) if has_schedule else (0.001, 4, True))
    trunks = (named_weights(m)["trunk/kernel"].numpy() for m in (model, saved[0]))
    np.testing.assert_array_equal(*trunks)


def test_a_whole_load_and_any_restore_take_all_of_the_files(saved):
    whole, lenient, restored = (compiled(0.001) for _ in range(3))
    load_weights(whole, saved[1])
    load_weights(lenient, saved[1], allow_missing=True)
    CheckpointManager(restored, saved[1]).restore(skip="head")

    assert {state_of(m) for m in (whole, lenient, restored)} == {(0.5, 4, True)}


def test_slots_do_not_load_without_their_count_of_steps(saved):
    model = compiled(0.001)
    report = load_weights(model, saved[1], skip="optimizer/iterations")

    assert state_of(model) == (0.5, 0, False)
    assert "optimizer/momentums/head/bias" in report.ignored


def test_frozen_weights_that_the_file_left_out_make_no_warm_start(path):
    source, target = compiled(0.5), compiled(0.001)
    target.set_weights(source.get_weights())
    source.get_layer("trunk").trainable = False
    load_weights(target, save_weights(source, path, skip_frozen=True))

    assert state_of(target)[0] == 0.5
