"""What `port_weights` refuses, and what it leaves as it was."""

import re

import numpy as np
import pytest
import torch
from torch import nn

from ckptstructs import CheckpointError, MismatchError, load_weights, port_weights
from tests.porting.twins import L, Layer, Module, W, bare, ops, randomised
from tests.support import keras, needs_keras_3, to_numpy

pytestmark = [pytest.mark.stack, needs_keras_3]
X = np.random.default_rng(0).normal(size=(3, W)).astype("float32")


def stack(*layers):
    return keras.Sequential([keras.Input((W,)), *layers])


def state_of(module):
    return {key: tensor.numpy().copy() for key, tensor in module.state_dict().items()}


def assert_agree(module, model):
    expected = module.eval()(torch.tensor(X)).detach().numpy()
    np.testing.assert_allclose(to_numpy(model(X)), expected, atol=1e-5)


@pytest.mark.parametrize("epsilon", [1e-5, 0.5])
@pytest.mark.parametrize("is_from_torch", [True, False])
def test_the_source_is_left_as_it_was_and_after_an_error_the_target(
    is_from_torch, epsilon
):
    module = randomised(nn.Sequential(nn.Linear(W, W), nn.BatchNorm1d(W), nn.Dropout()))
    module[2].eval()
    model = stack(L.Dense(W), L.BatchNormalization(epsilon=epsilon), L.Dropout(0.5))
    before = state_of(module), model.get_weights(), torch.get_rng_state()
    sides = (module, model) if is_from_torch else (model, module)
    if epsilon == 0.5:
        with pytest.raises(
            MismatchError, match=r"epsilon is 0.5, and torch's is 1e-05"
        ):
            port_weights(*sides, X, X)
    else:
        port_weights(*sides, X, X)

    if is_from_torch or epsilon == 0.5:
        np.testing.assert_equal(state_of(module), before[0])
    if not is_from_torch or epsilon == 0.5:
        np.testing.assert_equal(model.get_weights(), before[1])
    assert torch.equal(torch.get_rng_state(), before[2])
    assert [part.training for part in module] == [True, True, False]
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in module)
    assert not any("call" in vars(layer) for layer in model.layers)


def test_weights_that_are_zero_or_alike_do_not_hide_a_wrong_layout():
    def make():
        parts = {name: nn.Linear(W, W) for name in "ab"}
        return Module(
            lambda s, x: s.b(x).tanh() + s.gate * s.a(x), gate=bare(W), **parts
        )

    module, parts = make(), {name: L.Dense(W) for name in "ab"}
    model = stack(Layer(lambda s, x: s.g * s.b(x) + ops.tanh(s.a(x)), g=(W,), **parts))
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    layout = port_weights(module, model, X, X)

    assert layout.weights == port_weights(randomised(make()), model, X, X).weights
    assert layout.weights["Layer 1/a/kernel"] == (
        ("b.weight",),
        (("transpose", (1, 0)),),
    )


def test_a_weight_that_is_not_exercised_raises_unless_it_is_skipped():
    module, spare = randomised(nn.Linear(W, W)), L.Dense(W)
    spare.build((None, W))
    layer = Layer(lambda s, x: s.used(x), used=L.Dense(W), spare=spare)
    layer(X)
    before = spare.get_weights()
    with pytest.raises(MismatchError, match="do not exercise") as caught:
        port_weights(module, layer, X, X)
    assert sorted(caught.value.report.missing) == ["spare/bias", "spare/kernel"]

    layout = port_weights(module, layer, X, X, skip=re.compile("spare/.*"))
    assert_agree(module, layer)
    np.testing.assert_equal(spare.get_weights(), before)
    assert "only in Keras: spare/" in repr(layout)


def test_the_same_holds_for_a_module_and_what_only_a_source_has_is_listed():
    parts = {name: nn.Linear(W, W) for name in ("used", "spare")}
    module, model = Module(lambda s, x: s.used(x), **parts), stack(L.Dense(W))
    with pytest.raises(MismatchError, match=r"spare\.weight"):
        port_weights(model, module, X, X)
    port_weights(model, module, X, X, skip="spare")
    assert_agree(module, model)

    layout = port_weights(randomised(module), model, X, X)
    assert list(layout.torch_only) == ["spare.weight", "spare.bias"]


def test_the_proof_is_with_the_real_weights():
    module = nn.Sequential(nn.Linear(W, W), nn.Hardtanh(-50, 50))
    nn.init.constant_(module[0].bias, 51)
    model = stack(L.Dense(W))
    with pytest.raises(MismatchError, match="with the real ones"):
        port_weights(module, model, X, X)

    layout = port_weights(module, model, X, X, tolerance=0.5)
    assert layout.difference > 0.5
    assert f"largest difference {layout.difference:.2g}" in repr(layout)


def test_two_heads_of_one_shape_keep_their_order():
    parts = {name: nn.Linear(W, W) for name in "ab"}
    module = Module(lambda s, x: (s.b(x), s.a(x))[::-1], **parts)
    layer = Layer(lambda s, x: (s.a(x), s.b(x)), a=L.Dense(W), b=L.Dense(W))
    layer(X)

    assert port_weights(module, layer, X, X).weights["a/bias"].keys == ("a.bias",)


@pytest.mark.parametrize(
    ("module", "layers", "said"),
    [
        (nn.ReLU(), lambda: [L.Dense(W, "tanh", name="d")], r"d is tanh.*\n.*ReLU"),
        (
            nn.Identity(),
            lambda: [L.Dense(W), L.ReLU(name="r")],
            r"r \(ReLU\).*\n(.*\n)*.*extra",
        ),
        (nn.Identity(), lambda: [L.Dense(W + 1, name="d")], r"kernel \(4, 5\)"),
    ],
)
def test_an_error_gives_the_likely_cause(module, layers, said):
    with pytest.raises(MismatchError, match=said):
        port_weights(nn.Sequential(nn.Linear(W, W), module), stack(*layers()), X, X)


def test_the_default_tolerance_suits_the_dtype():
    module = randomised(nn.Sequential(nn.Linear(W, W), nn.Tanh(), nn.Linear(W, W)))
    model = stack(*(L.Dense(W, f, dtype="mixed_bfloat16") for f in ("tanh", None)))

    assert 1e-4 < port_weights(module, model, X, X).difference < 5e-2


def test_bad_arguments():
    module, model = nn.Linear(W, W), stack(L.Dense(W))
    with pytest.raises(ValueError, match="one torch module and one Keras model"):
        port_weights(model, model, X, X)
    with pytest.raises(ValueError, match="names no weight"):
        port_weights(module, model, X, X, skip="nothing")
    with pytest.raises(CheckpointError, match="no weights yet"):
        port_weights(module, L.Dense(W), X, X)


def test_a_forgotten_activation_is_named():
    module = nn.Sequential(nn.Linear(W, 8), nn.LeakyReLU(0.25), nn.Linear(8, 2))
    with pytest.raises(MismatchError, match=r"LeakyReLU negative_slope=0.25") as caught:
        port_weights(module, stack(L.Dense(8, name="a"), L.Dense(2)), X, X)
    assert caught.value.report.mismatched == ["a"]


def test_a_dict_of_heads_goes_by_the_order_in_which_it_was_written():
    module = Module(lambda s, x: (s.z(x), s.a(x)), z=nn.Linear(W, W), a=nn.Linear(W, W))
    x = keras.Input((W,))
    model = keras.Model(x, {name: L.Dense(W, name=name)(x) for name in "za"})

    assert port_weights(module, model, X, X).weights["z/bias"].keys == ("z.bias",)


def test_inputs_that_hide_a_pairing_are_refused():
    parts = {name: nn.Linear(W, W) for name in "ab"}
    module = Module(lambda s, x, y: s.a(x) * s.b(y), **parts)
    inputs = [keras.Input((W,)) for _ in "ab"]
    model = keras.Model(inputs, L.Dense(W)(inputs[0]) * L.Dense(W)(inputs[1]))
    with pytest.raises(MismatchError, match="different inputs"):
        port_weights(module, model, (X, X), [X, X])
    port_weights(module, model, (X, X + 1), [X, X + 1])

    image, flat = (
        np.ones((1, W, W), "float32"),
        keras.Sequential([L.Flatten(), L.Dense(W)]),
    )
    flat(image)
    with pytest.raises(ValueError, match="random ones"):
        port_weights(
            nn.Sequential(nn.Flatten(), nn.Linear(W * W, W)), flat, image, image
        )


def test_attention_to_one_token_does_not_exercise_its_queries():
    module = Module(
        lambda s, x: s.a(x, x, x)[0], a=nn.MultiheadAttention(W, 2, batch_first=True)
    )
    layer, x = Layer(lambda s, x: s.a(x, x), a=L.MultiHeadAttention(2, 2)), X[:, None]
    layer(x)
    with pytest.raises(MismatchError, match="do not exercise"):
        port_weights(module, layer, x, x)


IMAGE = np.random.default_rng(1).normal(size=(2, W, W, W)).astype("float32")
IDS = np.array([[3, 0, 2]], "int32")
UNLIKE = {
    "a crop in Keras": lambda: (
        Module(
            lambda s, x: s.c(x.movedim(-1, 1)).movedim(1, -1),
            c=nn.ConvTranspose2d(W, W, 3, 2, 1, 1),
        ),
        keras.Sequential([L.Conv2DTranspose(W, 3, 2), L.Cropping2D(((1, 0), (1, 0)))]),
        IMAGE,
    ),
    "a crop in torch": lambda: (
        Module(lambda s, x: s.c(x.mT)[..., :-2].mT, c=nn.Conv1d(W, W, 3, padding=2)),
        L.Conv1D(W, 3, padding="causal"),
        IMAGE[0],
    ),
    "the last step first": lambda: (
        Module(lambda s, x: s.a(x)[:, -1], a=nn.Linear(W, W)),
        Layer(lambda s, x: s.a(x[:, -1]), a=L.Dense(W)),
        IMAGE[0],
    ),
    "reserved rows": lambda: (
        Module(lambda s, x: s.a(x + 2), a=nn.Embedding(7, W)),
        L.Embedding(5, W),
        IDS,
    ),
}


@pytest.mark.parametrize("is_from_torch", [True, False])
@pytest.mark.parametrize("make", UNLIKE.values(), ids=UNLIKE)
def test_twins_whose_layers_give_other_sizes(make, is_from_torch):
    module, model, x = make()
    model(x)
    port_weights(*((module, model) if is_from_torch else (model, module)), x, x)

    other = x[..., ::-1].copy()
    expected = module(torch.tensor(other)).detach().numpy()
    np.testing.assert_allclose(to_numpy(model(other)), expected, atol=1e-5)


def test_an_image_on_its_side_is_refused():
    module = Module(lambda s, x: s.c(x).mean((2, 3)), c=nn.Conv2d(W, W, 3))
    (model := keras.Sequential([L.Conv2D(W, 3), L.GlobalAveragePooling2D()]))(IMAGE)
    with pytest.raises(MismatchError, match="order"):
        port_weights(module, model, IMAGE.transpose(0, 3, 2, 1), IMAGE)


def test_buffers_are_statistics_or_are_built_into_the_twin():
    module = Module(
        lambda s, x: s.a((x - s.mean) / s.var.sqrt()) * s.scale, a=nn.Linear(W, W)
    )
    for name in ("mean", "var"):
        module.register_buffer(name, torch.rand(W) + 0.5)
    module.register_buffer("scale", torch.tensor(2.0))
    model = stack(L.Normalization(), L.Dense(W), L.Rescaling(2.0))
    layout = port_weights(module, model, X, X)
    assert_agree(module, model)

    module.mean += 1
    load_weights(model, module.state_dict(), layout=layout)
    assert_agree(module, model)
    module.scale += 1
    with pytest.raises(MismatchError, match="scale has other values"):
        load_weights(model, module.state_dict(), layout=layout)
