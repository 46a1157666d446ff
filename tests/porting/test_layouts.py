"""Files through a layout. The oracle is the module's `load_state_dict`, and its output."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from ckptstructs import (
    CheckpointError,
    List,
    Mapping,
    MismatchError,
    WeightLayout,
    load_weights,
    port_weights,
    save_weights,
)
from tests.porting.twins import L, Layer, Module, W, ops, randomised
from tests.support import keras, needs_keras_3, to_numpy

pytestmark = [pytest.mark.stack, needs_keras_3]
RNG = np.random.default_rng(0)
STEPS, IMAGE = (RNG.normal(size=(W,) * rank).astype("float32") for rank in (3, 4))
IDS = RNG.integers(0, W, (W, W)).astype("int32")
ALL = {"return_sequences": True, "unroll": True}


def plainly(s, x):
    return s.part(x)


def by_channel(s, x):
    return s.part(x.movedim(-1, 1)).movedim(1, -1)


def first(s, x):
    return s.part(x)[0]


# The module, its twin, the input, and how each is called.
PARTS = {
    "dense": lambda: (nn.Linear(W, W), L.Dense(W), STEPS, plainly),
    "embedding": lambda: (nn.Embedding(W, W), L.Embedding(W, W), IDS, plainly),
    "conv1d": lambda: (nn.Conv1d(W, W, W), L.Conv1D(W, W), STEPS, by_channel),
    "groups": lambda: (
        nn.Conv2d(W, W, 2, groups=2),
        L.Conv2D(W, 2, groups=2),
        IMAGE,
        by_channel,
    ),
    "depthwise": lambda: (
        nn.Conv2d(W, 8, 2, groups=W),
        L.DepthwiseConv2D(2, depth_multiplier=2),
        IMAGE,
        by_channel,
    ),
    "transposed": lambda: (
        nn.ConvTranspose2d(W, 3, 2),
        L.Conv2DTranspose(3, 2),
        IMAGE,
        by_channel,
    ),
    "batch norm": lambda: (
        nn.BatchNorm2d(W, 1e-3),
        L.BatchNormalization(),
        IMAGE,
        by_channel,
    ),
    "group norm": lambda: (
        nn.GroupNorm(2, W, 1e-3),
        L.GroupNormalization(2),
        IMAGE,
        by_channel,
    ),
    "layer norm": lambda: (
        nn.LayerNorm(W, 1e-3),
        L.LayerNormalization(),
        STEPS,
        plainly,
    ),
    "prelu": lambda: (nn.PReLU(W), L.PReLU(shared_axes=[1, 2]), IMAGE, by_channel),
    "gru": lambda: (nn.GRU(W, W, batch_first=True), L.GRU(W, **ALL), STEPS, first),
    "rnn": lambda: (
        nn.RNN(W, W, batch_first=True),
        L.SimpleRNN(W, **ALL),
        STEPS,
        first,
    ),
    "both ways": lambda: (
        nn.LSTM(W, W, batch_first=True, bidirectional=True),
        L.Bidirectional(L.LSTM(W, **ALL)),
        STEPS,
        first,
    ),
    "stacked": lambda: (
        nn.LSTM(W, W, 2, batch_first=True),
        L.RNN([L.LSTMCell(W), L.LSTMCell(W)], **ALL),
        STEPS,
        first,
    ),
    "attention": lambda: (
        nn.MultiheadAttention(W, 2, batch_first=True),
        L.MultiHeadAttention(2, 2),
        STEPS,
        lambda s, x: s.part(x, x, x)[0],
    ),
}


def pair(name, seed=0):
    module, layer, x, call = PARTS[name]()
    model = Layer(
        (lambda s, x: s.part(x, x)) if name == "attention" else plainly, part=layer
    )
    model(x)
    return randomised(Module(call, part=module), seed).eval(), model, x


def assert_agree(module, model, x):
    expected = module(torch.tensor(x)).detach().numpy()
    np.testing.assert_allclose(to_numpy(model(x)), expected, atol=1e-5)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", PARTS)
def test_each_class_has_torchs_names_and_axes(name, file):
    module, model, x = pair(name)
    save_file(module.state_dict(), file)
    load_weights(model, file, layout="torch")
    assert_agree(module, model, x)

    other = pair(name, seed=1)[0]
    other.load_state_dict(load_file(save_weights(model, file, layout="torch")))
    assert_agree(other, model, x)


def nested():
    def call(s, x):
        return s.heads["a"](s.blocks[1](s.tail(s.blocks[0](x)))) - s.heads["b"](x)

    module = Module(
        call,
        blocks=nn.ModuleList([nn.Linear(W, W), nn.Linear(W, W)]),
        heads=nn.ModuleDict({key: nn.Linear(W, W) for key in "ab"}),
        tail=nn.Sequential(nn.Linear(W, W), nn.ReLU(), nn.Linear(W, W)),
    )
    model = Layer(
        call,
        blocks=List([L.Dense(W), L.Dense(W)]),
        heads=Mapping({key: L.Dense(W) for key in "ba"}),
        tail=keras.Sequential([L.Dense(W), L.ReLU(), L.Dense(W)]),
    )
    model(STEPS)
    return randomised(module), model


@pytest.mark.parametrize("found", [False, True])
@pytest.mark.parametrize("kind", ["pt", "training", "npz", "state_dict"])
def test_any_format_loads_by_the_paths_of_containers(kind, found, tmp_path):
    layout = port_weights(*nested(), STEPS, STEPS) if found else "torch"
    module, model = nested()
    source, subtree = tmp_path / "model.pt", "model" if kind == "training" else None
    state = randomised(module, 1).state_dict()
    torch.save({"model": state, "epoch": 3} if subtree else state, source)
    if kind == "npz":
        np.savez(source := tmp_path / "model.npz", **state)
    source = state if kind == "state_dict" else source
    load_weights(model, source, layout=layout, subtree=subtree)

    assert_agree(module, model, STEPS)


@pytest.mark.parametrize("found", [False, True])
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda state: state.pop("heads.b.bias"), "heads.b.bias"),
        (lambda state: state.update({"more.weight": torch.ones(1)}), "more.weight"),
        (
            lambda state: state.update({"heads.b.bias": torch.ones(9)}),
            r"heads/b/bias is \(9,\)",
        ),
    ],
)
def test_a_load_is_strict_and_all_or_nothing(change, said, found, file):
    module, model = nested()
    layout = port_weights(*nested(), STEPS, STEPS) if found else "torch"
    before, state = model.get_weights(), module.state_dict()
    change(state)
    save_file(state, file)
    with pytest.raises(MismatchError, match=said):
        load_weights(model, file, layout=layout)
    np.testing.assert_equal(model.get_weights(), before)

    skip = ["more"] if "more" in said else ["heads/b"]
    load_weights(model, file, layout=layout, skip=skip)
    np.testing.assert_equal(
        model.blocks[0].get_weights()[0], state["blocks.0.weight"].T
    )


def test_a_torch_file_is_never_transposed_by_guess(file):
    module, model = nested()
    save_file(module.state_dict(), file)
    with pytest.raises(MismatchError, match='layout="torch"'):
        load_weights(model, file)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: Layer(lambda s, x: x * s.w, w=(W,)), "no rule for w"),
        (lambda: L.SeparableConv2D(W, 1), "SeparableConv2D"),
        (lambda: L.LayerNormalization([1, 2, 3]), "by channel"),
        (
            lambda: keras.Sequential([L.Conv2D(W, 1), L.Reshape([-1]), L.Dense(1)]),
            "by channel",
        ),
        (
            lambda: Layer(
                lambda s, x: s.b(ops.reshape(s.a(x), (W, -1))),
                a=L.Conv2D(W, 1),
                b=L.Dense(1),
            ),
            "by channel",
        ),
        (
            lambda: keras.Sequential([L.Conv2D(W, 1), L.Flatten(), L.Dense(1)]),
            "by channel",
        ),
    ],
)
def test_what_no_rule_serves_is_refused(make, said, file):
    (model := make())(IMAGE)
    with pytest.raises(ValueError, match=f"{said}.*port_weights"):
        save_weights(model, file, layout="torch")
    assert not file.exists()


def test_a_tied_duplicate_is_not_asked_for_and_is_written(file):
    def make():
        table, head = nn.Embedding(W, W), nn.Linear(W, W, bias=False)
        head.weight = table.weight
        return Module(lambda s, x: s.head(s.table(x)), table=table, head=head)

    def call(s, x):
        return ops.matmul(s.table(x), ops.transpose(s.table.embeddings))

    module, model = make(), Layer(call, table=L.Embedding(W, W))
    model(IDS)
    layout = port_weights(make(), model, IDS, IDS)
    for key in ("head.weight", "table.weight"):
        save_file({key: randomised(module, len(key)).head.weight}, file)
        load_weights(model, file, layout=layout)
        assert_agree(module, model, IDS)
    written = load_file(save_weights(model, file, layout=layout))
    assert written.keys() == module.state_dict().keys()

    save_file({key: torch.rand(W, W) for key in written}, file)
    with pytest.raises(MismatchError, match="tied"):
        load_weights(model, file, layout=layout)


def test_a_layout_of_another_model_is_refused(file):
    layout = port_weights(*nested(), STEPS, STEPS)
    model = pair("dense")[1]
    with pytest.raises(MismatchError, match="Nothing was saved"):
        save_weights(model, file, layout=layout)
    save_file(nested()[0].state_dict(), file)
    with pytest.raises(MismatchError):
        load_weights(model, file, layout=layout)
    with pytest.raises(ValueError, match=r"WeightLayout\.load"):
        load_weights(model, file, layout="layout.json")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"version": 1', '"version": 2', "Upgrade"),
        ('"transpose"', '"eval"', "not a valid layout"),
        (r"\[1, 0\]", "[1, 1]", "not a valid layout"),
        ('"shapes"', '"shape"', "no such field"),
        ("}\n$", "", "not a valid layout"),
    ],
)
def test_a_layout_is_checked_as_it_is_read(old, new, said, tmp_path):
    layout, path = port_weights(*nested(), STEPS, STEPS), tmp_path / "layout.json"
    assert WeightLayout.load(layout.save(path)) == layout
    assert json.loads(path.read_text())["weights"]["heads/a/bias"]["keys"] == [
        "heads.a.bias"
    ]

    path.write_text(re.sub(old, new, path.read_text()))
    with pytest.raises(CheckpointError, match=said):
        WeightLayout.load(path)
