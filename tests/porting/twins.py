"""Seeded pairs of a torch module and a Keras model. Every axis has four values, so any
transpose fits, and a block often has several layers that look alike."""

import random
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from tests.support import keras

L, ops, W = keras.layers, keras.ops, 4


class Module(nn.Module):
    """Its parts are made in one order, and `function` uses them in another."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name in sorted(parts, reverse=True):
            setattr(self, name, parts[name])

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Layer(L.Layer):
    """A user's own. A part that is a tuple is the shape of a plain weight."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.built = function, True
        for number, (name, part) in enumerate(sorted(parts.items())):
            if isinstance(part, tuple):
                part = self.add_weight(shape=part, name=f"w{number}")
            setattr(self, name, part)

    def call(self, x):
        return self.function(self, x)


def bare(*shape):
    return nn.Parameter(torch.zeros(shape))


# Each block gives its two sides, and what makes the Keras side with one setting changed.


def convolution(pick):
    size, groups, rate, bias = pick(1, 3), pick(1, 2), pick(1, 1, 2), pick(True, False)
    options = {"groups": groups, "dilation_rate": rate, "use_bias": bias}
    return (
        nn.Sequential(nn.Conv2d(W, W, size, 1, "same", rate, groups, bias), nn.Tanh()),
        L.Conv2D(W, size, padding="same", activation="tanh", **options),
        lambda: L.Conv2D(W, size, padding="same", activation="relu", **options),
    )


def strided(pick):
    return (
        nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(W, W, 3, 2, 1)),
        keras.Sequential([L.UpSampling2D(), L.ZeroPadding2D(), L.Conv2D(W, 3, 2)]),
        lambda: keras.Sequential([L.UpSampling2D(), L.Conv2D(W, 3, 2, "same")]),
    )


def depthwise(pick):
    times = pick(1, 2)

    def make(rate=1):
        first = L.DepthwiseConv2D(3, 1, "same", times, dilation_rate=rate)
        return keras.Sequential([first, L.Conv2D(W, 1)])

    first = nn.Conv2d(W, W * times, 3, padding=1, groups=W)
    return nn.Sequential(first, nn.Conv2d(W * times, W, 1)), make(), lambda: make(2)


def separable(pick):
    first = nn.Conv2d(W, W, 3, padding=1, groups=W, bias=False)
    return (
        nn.Sequential(first, nn.Conv2d(W, W, 1)),
        L.SeparableConv2D(W, 3, padding="same"),
        None,
    )


def transposed(pick):
    size = pick(2, 4)

    def make(activation=None):
        first = L.Conv2DTranspose(W, size, 2, "same", activation=activation)
        return keras.Sequential([first, L.AveragePooling2D(2)])

    first = nn.ConvTranspose2d(W, W, size, 2, size // 2 - 1)
    return nn.Sequential(first, nn.AvgPool2d(2)), make(), lambda: make("elu")


def batch_norm(pick):
    has = pick(True, True, False)
    return (
        nn.BatchNorm2d(W, affine=has),
        L.BatchNormalization(epsilon=1e-5, center=has, scale=has),
        lambda: L.BatchNormalization(epsilon=pick(1e-3, 0.1), center=has, scale=has),
    )


def group_norm(pick):
    return (
        nn.GroupNorm(2, W),
        L.GroupNormalization(2, epsilon=1e-5),
        lambda: L.GroupNormalization(1, epsilon=1e-5),
    )


def prelu(pick):
    return nn.PReLU(W), L.PReLU(shared_axes=[1, 2]), None


def branches(pick):
    def make(function):
        parts = {name: L.Conv2D(W, 1) for name in "abc"}
        return Layer(lambda s, x: s.c(x) * function(s.a(x)) - s.b(x), **parts)

    parts = {name: nn.Conv2d(W, W, 1) for name in "abc"}
    theirs = Module(lambda s, x: -s.c(x) + torch.tanh(s.b(x)) * s.a(x), **parts)
    return theirs, make(ops.tanh), None


def dense(pick):
    name, module = pick(("elu", nn.ELU()), ("gelu", nn.GELU()), ("silu", nn.SiLU()))
    return (
        nn.Sequential(nn.Linear(W, W), module),
        L.Dense(W, name),
        pick(
            lambda: L.Dense(W, "tanh"),
            lambda: L.Dense(W, name, use_bias=False),
            lambda: keras.Sequential([L.Dense(W, name), L.Softmax()]),
            lambda: keras.Sequential([L.Dense(W, name), L.LayerNormalization()]),
        ),
    )


def einsum(pick):
    equation = pick("abc,cde->abde", "abc,dec->abde", "abc,dce->abde")
    ours = [L.EinsumDense(equation, (W, 2, 2), bias_axes="de"), L.Reshape((W, W))]
    return nn.Linear(W, W), keras.Sequential(ours), None


def layer_norm(pick):
    return (
        nn.LayerNorm(W),
        L.LayerNormalization(epsilon=1e-5),
        lambda: L.LayerNormalization(epsilon=pick(1e-3, 0.1)),
    )


def convolution_1d(pick):
    theirs = Module(lambda s, x: s.conv(x.mT).mT, conv=nn.Conv1d(W, W, 3, padding=1))
    return theirs, L.Conv1D(W, 3, 1, "same"), lambda: L.Conv1D(W, 3, 1, "causal")


def attended(q, k, v):
    heads = [t.reshape(-1, W, 2, 2).transpose(1, 2) for t in (q, k, v)]
    mixed = nn.functional.scaled_dot_product_attention(*heads)
    return mixed.transpose(1, 2).reshape(-1, W, W)


def attention(pick):
    def make(heads=2):
        inner = L.MultiHeadAttention(heads, W // heads)
        return Layer(lambda s, x: x + s.inner(x, x), inner=inner)

    def by_head(s, x):
        return x + s.o(attended(*s.qkv(x).reshape(-1, W, 2, 3, 2).unbind(3)))

    theirs = pick(
        Module(
            lambda s, x: x + s.inner(x, x, x)[0],
            inner=nn.MultiheadAttention(W, 2, batch_first=True),
        ),
        Module(
            lambda s, x: x + s.o(attended(v=s.v(x), k=s.k(x), q=s.q(x))),
            **{name: nn.Linear(W, W) for name in "qkvo"},
        ),
        Module(
            lambda s, x: x + s.o(attended(*s.qkv(x).chunk(3, -1))),
            qkv=nn.Linear(W, 3 * W),
            o=nn.Linear(W, W),
        ),
        Module(by_head, qkv=nn.Linear(W, 3 * W), o=nn.Linear(W, W)),
    )
    return theirs, make(), lambda: make(heads=1)


def fused_in_keras(pick):
    def gated(s, x):
        first, second = ops.split(s.both(x), 2, -1)
        return ops.sigmoid(first) * second

    parts = {name: nn.Linear(W, W) for name in "ab"}
    theirs = Module(lambda s, x: s.a(x) * s.b(x).sigmoid(), **parts)
    return theirs, Layer(gated, both=L.Dense(2 * W)), None


def recurrent(pick):
    module, layer = pick((nn.LSTM, L.LSTM), (nn.GRU, L.GRU), (nn.RNN, L.SimpleRNN))
    depth, is_both, bias = pick(1, 2), pick(True, False), pick(True, True, False)
    units = W // 2 if is_both else W

    def make(**changed):
        options = {"return_sequences": True, "use_bias": bias, "unroll": True}
        layers = [layer(units, **options, **changed) for _ in range(depth)]
        return keras.Sequential(
            list(map(L.Bidirectional, layers)) if is_both else layers
        )

    inner = module(W, units, depth, bias=bias, batch_first=True, bidirectional=is_both)
    theirs = Module(lambda s, x: s.inner(x)[0], inner=inner)
    return theirs, make(), lambda: make(activation="sigmoid")


def stacked_cells(pick):
    module, cell = pick((nn.LSTM, L.LSTMCell), (nn.GRU, L.GRUCell))
    theirs = Module(lambda s, x: s.rnn(x)[0], rnn=module(W, W, 2, batch_first=True))
    return theirs, L.RNN([cell(W), cell(W)], return_sequences=True, unroll=True), None


def plain_weights(pick):
    function = pick(lambda s, x: x @ s.w + s.b, lambda s, x: x @ s.w.T + s.b)
    theirs = pick(nn.Linear(W, W), Module(function, w=bare(W, W), b=bare(W)))
    return theirs, Layer(lambda s, x: ops.matmul(x, s.w) + s.b, w=(W, W), b=(W,)), None


def positions(pick):
    def make(name, **shapes):
        return name(lambda s, x: s.inner(x + s.at) * s.scale, **shapes)

    return (
        make(Module, inner=nn.Linear(W, W), at=bare(1, W, W), scale=bare(W)),
        make(Layer, inner=L.Dense(W), at=(W, W), scale=(W,)),
        None,
    )


def shared(pick):
    one = nn.Linear(W, W)
    theirs = Module(lambda s, x: s.b(s.a(x).tanh()), a=one, b=one)
    return theirs, Layer(lambda s, x: s.a(ops.tanh(s.a(x))), a=L.Dense(W)), None


def flattened(pick):
    return (
        nn.Sequential(nn.Flatten(), nn.Linear(W**3, W * W), nn.Unflatten(1, (W, W))),
        keras.Sequential([L.Flatten(), L.Dense(W * W), L.Reshape((W, W))]),
        None,
    )


def pooled(pick):
    theirs = Module(lambda s, x: x.mean(2).mT)
    return theirs, Layer(lambda s, x: ops.mean(x, 1)), None


def tied_embedding(pick):
    table, head = nn.Embedding(W, W), nn.Linear(W, W, bias=False)
    head.weight = table.weight

    def ours(s, x):
        return ops.matmul(ops.tanh(s.table(x)), ops.transpose(s.table.embeddings))

    theirs = Module(lambda s, x: s.head(s.table(x).tanh()), table=table, head=head)
    return theirs, Layer(ours, table=L.Embedding(W, W)), None


def embedding(pick):
    return nn.Embedding(W, W), L.Embedding(W, W), None


OF_IMAGES = [convolution, strided, depthwise, separable, transposed]
OF_IMAGES += [batch_norm, group_norm, prelu, branches]
OF_SEQUENCES = [dense, einsum, layer_norm, convolution_1d, attention, fused_in_keras]
OF_SEQUENCES += [recurrent, stacked_cells, plain_weights, positions, shared]


class Twins(NamedTuple):
    module: nn.Module
    model: keras.Model
    changed: str | None

    def inputs(self, seed):
        """Those of the module, and those of the model."""
        rng, shape = np.random.default_rng(seed), (W, *self.model.input_shape[1:])
        if len(shape) == 2:
            ids = rng.permutation(np.arange(W * W, dtype="int32") % W).reshape(shape)
            return (torch.tensor(ids).long(),), ids
        image = rng.normal(size=shape).astype("float32")
        return (torch.tensor(image).movedim(-1, 1),), image


def generated(seed, *, with_a_change=False):
    """Each seed begins with the next kind of block, so that a few seeds have them all."""
    rng = random.Random(seed)

    def pick(*choices):
        return rng.choice(choices)

    def some(kinds):
        return [kinds[(2 * seed + n) % len(kinds)] for n in (0, 1)] + [pick(*kinds)]

    if seed % 3 == 2:
        kinds, start = (
            [pick(embedding, tied_embedding)],
            keras.Input((W,), dtype="int32"),
        )
    else:
        kinds, start = (
            [*some(OF_IMAGES), pick(flattened, pooled)],
            keras.Input((W,) * 3),
        )
    blocks = [kind(pick) for kind in (*kinds, *some(OF_SEQUENCES), dense)]
    changed = pick(*(n for n, block in enumerate(blocks) if block[2]))
    x = start
    for number, (_, layer, other) in enumerate(blocks):
        layer = other() if with_a_change and number == changed else layer
        layer.name = f"block{number}"
        x = layer(x)
    return Twins(
        randomised(nn.Sequential(*(block[0] for block in blocks)), seed),
        keras.Model(start, x),
        f"block{changed}" if with_a_change else None,
    )


def randomised(module, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            low, high = (0.5, 1.5) if key.endswith("running_var") else (-0.7, 0.7)
            tensor.uniform_(low, high, generator=generator)
    return module
