"""Generated twins. The oracle is each framework's own output, on inputs that the port never saw."""

import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ckptstructs import (
    MismatchError,
    WeightLayout,
    load_weights,
    port_weights,
    save_weights,
)
from tests.porting.twins import generated, randomised
from tests.support import BACKEND, needs_keras_3, to_numpy

pytestmark = [pytest.mark.stack, needs_keras_3]
# The other backends compile each operation, and the search is the same on all.
_USUAL = 24 if BACKEND == "torch" else 2
SEEDS = range(int(os.environ.get("CKPTSTRUCTS_TEST_TWINS", _USUAL)))


def assert_agree(twins):
    theirs, ours = twins.inputs(1)
    with torch.no_grad():
        expected = twins.module.eval()(*theirs).numpy()
    assert expected.std() > 1e-4
    np.testing.assert_allclose(to_numpy(twins.model(ours)), expected, atol=2e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_weights_cross_in_both_directions_and_through_files(seed, tmp_path):
    twins, other = generated(seed), generated(seed)
    theirs, ours = twins.inputs(0)
    layout = port_weights(twins.module, twins.model, theirs, ours)
    assert_agree(twins)

    randomised(twins.module, seed + 1)
    assert (
        port_weights(twins.model, twins.module, ours, theirs).weights == layout.weights
    )
    assert_agree(twins)

    layout = WeightLayout.load(layout.save(tmp_path / "layout.json"))
    state = randomised(other.module, seed + 2).state_dict()
    save_file({k: t.clone() for k, t in state.items()}, tmp_path / "in.safetensors")
    load_weights(other.model, tmp_path / "in.safetensors", layout=layout)
    assert_agree(other)

    written = save_weights(twins.model, tmp_path / "out.safetensors", layout=layout)
    other.module.load_state_dict(load_file(written), strict=True)
    assert_agree(twins._replace(module=other.module))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_changed_setting_is_found_in_its_layer(seed):
    twins = generated(seed, with_a_change=True)
    before = twins.model.get_weights()
    with pytest.raises(MismatchError) as caught:
        port_weights(twins.module, twins.model, *twins.inputs(0))

    assert caught.value.report.mismatched[0].split("/")[0] == twins.changed
    assert twins.changed in str(caught.value)
    np.testing.assert_equal(twins.model.get_weights(), before)
