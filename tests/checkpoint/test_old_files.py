"""Checkpoints that TensorFlow 1.9, 1.15 and Keras 2.15 wrote, loaded into Keras 3."""

import numpy as np
import pytest

from ckptstructs import CheckpointWarning, List, Mapping, MismatchError, load_weights
from tests.support import KERAS_3, keras, random_like, to_numpy

if not KERAS_3:
    pytest.skip("the twins are Keras 3 models", allow_module_level=True)

from tests.checkpoint import twins

pytestmark = pytest.mark.stack
TRAINING_STATES = sorted(twins.SUBTREE)


def twin(case, containers=(list, dict)):
    model = twins.CASES[case](*containers)
    for weight in model.weights:
        weight.assign(random_like(weight))
    return model


def assert_close(actual, expected):
    np.testing.assert_allclose(to_numpy(actual), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "containers", [(list, dict), (List, Mapping)], ids=["plain", "ours"]
)
@pytest.mark.parametrize("case", twins.CASES)
def test_gives_the_old_output(case, containers):
    model = twin(case, containers)
    load_weights(model, twins.prefix(case), subtree=twins.SUBTREE.get(case))

    x, y, _ = twins.expected(case)
    assert_close(model(x), y)


def training_state(case, optimizer):
    model = twin(case)
    model.compile(optimizer, "mse", jit_compile=False)
    return {
        "model": model,
        "optimizer": optimizer,
        "step": keras.Variable(0, trainable=False),
    }


@pytest.mark.parametrize("case", TRAINING_STATES)
def test_the_next_step_is_the_old_runs(case):
    root = training_state(case, keras.optimizers.Adam())
    load_weights(root, twins.prefix(case))

    x, _, arrays = twins.expected(case)
    assert root["step"].numpy() == root["optimizer"].iterations.numpy() == 3
    root["model"].train_on_batch(arrays["next_x"], arrays["next_target"])
    assert_close(root["model"](x), arrays["next_y"])


@pytest.mark.parametrize("case", TRAINING_STATES)
def test_an_optimizer_that_the_root_lacks_is_ignored(case):
    report = load_weights(
        {"model": twin(case), "step": keras.Variable(0, trainable=False)},
        twins.prefix(case),
    )

    assert "optimizer/iterations" in report.ignored
    assert not report.unused


def test_the_subtree_is_suggested():
    with pytest.raises(MismatchError, match='Pass subtree="model"'):
        load_weights(twin("k2_training_state"), twins.prefix("k2_training_state"))


def test_other_hyperparameters_give_a_warning():
    case = "k2_training_state_legacy_adam"
    root = training_state(case, keras.optimizers.Adam(beta_1=0.5))

    with pytest.warns(CheckpointWarning, match="beta_1 is 0.9 in the file, 0.5 here"):
        report = load_weights(root, twins.prefix(case))
    assert "optimizer/beta_1" in report.ignored
