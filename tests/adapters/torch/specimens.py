"""Kinds of torch module, each as a function that makes one, and one that uses it."""

import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only


def rows():
    return torch.rand(4, 6)


def images():
    return torch.rand(2, 2, 5, 5)


def sequences():
    return torch.rand(3, 2, 6)


def indices():
    return torch.randint(5, (2, 3))


def linear():
    return nn.Linear(6, 6)


def normed():
    return nn.Sequential(linear(), nn.BatchNorm1d(6))


def tied():
    pair = nn.Sequential(linear(), linear())
    pair[1].weight = pair[0].weight
    return pair


def shared():
    return nn.Sequential(layer := normed(), layer)


def with_tensors(**tensors):
    module = linear()
    for name, tensor in tensors.items():
        is_parameter = isinstance(tensor, nn.Parameter)
        (module.register_parameter if is_parameter else module.register_buffer)(
            name, tensor
        )
    return module


def views():
    flat = torch.rand(30)
    return with_tensors(
        transposed=nn.Parameter(torch.rand(3, 4).T),
        first=flat[:10],
        second=flat[10:].view(4, 5),
        every_other=torch.rand(8)[::2],
        positions=torch.arange(4).expand(1, -1),
        channels_last=torch.rand(2, 3, 2, 2).to(memory_format=torch.channels_last),
        empty=nn.Parameter(torch.empty(0, 2)),
    )


def dtypes():
    names = ["bfloat16", "float8_e4m3fn", "complex64", "bool", "uint8", "float64"]
    return with_tensors(
        **{f"of_{n}": (rows() * 3 // 1).to(getattr(torch, n)) for n in names}
    )


def sparse():
    def values():
        return rows() * (rows() > 0.5)

    # torch cannot load a compressed tensor with another number of values.
    return with_tensors(
        coo=values().to_sparse(),
        trained=nn.Parameter(values().to_sparse()),
        csr=(rows() + 1).triu().to_sparse_csr(),
        csc=(rows() + 1).triu().to_sparse_csc(),
    )


class Tagged(torch.Tensor):
    pass


class Marked(nn.Parameter):
    pass


class Boxed(torch.Tensor):
    """A subclass with no memory of its own, as those of quantization libraries are."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, shape, strides):
        return Boxed(parts["inner"])

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        bare, named = tree_map_only(Boxed, lambda t: t.inner, (args, kwargs or {}))
        result = tree_map_only(torch.Tensor, Boxed, function(*bare, **named))
        return return_and_correct_aliasing(function, args, kwargs or {}, result)


def subclasses():
    return with_tensors(
        tagged=rows().as_subclass(Tagged), marked=Marked(rows()), boxed=Boxed(rows())
    )


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.seen = []

    def forward(self, x):
        self.seen.append(float(x.detach().sum()))
        return super().forward(x) + len(self.seen)

    def get_extra_state(self):
        return {"seen": list(self.seen), "last": torch.tensor(self.seen[-1:])}

    def set_extra_state(self, state):
        self.seen = list(state["seen"])


class Cached(nn.Linear):
    """Its output comes from what a hook derives from its weight."""

    def __init__(self):
        super().__init__(6, 6)
        self.register_load_state_dict_post_hook(Cached.refresh)
        self.refresh()

    def refresh(self, *_):
        self.register_buffer("doubled", 2 * self.weight.detach(), persistent=False)

    def forward(self, x):
        return x @ self.doubled + self.bias


class Halved(nn.Linear):
    """Its `state_dict` has another key than it does, and other values."""

    def __init__(self):
        super().__init__(6, 6)
        self.register_state_dict_post_hook(Halved.on_save)
        self.register_load_state_dict_pre_hook(Halved.on_load)

    def on_save(self, state, prefix, _):
        state[prefix + "half"] = state.pop(prefix + "weight").detach() / 2

    def on_load(self, state, prefix, *_):
        state[prefix + "weight"] = state.pop(prefix + "half") * 2


class Growing(nn.Linear):
    """Its buffer takes the shape of the one that it is given."""

    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("seen", torch.zeros(0))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x.detach().sum(1)])
        return super().forward(x) + self.seen.sum()

    def _load_from_state_dict(self, state, prefix, *arguments):
        self.seen = torch.empty_like(state[prefix + "seen"])
        super()._load_from_state_dict(state, prefix, *arguments)


def swapping():
    """Its hooks have two weights change places, on the way out and on the way in."""

    def swap(_, state, prefix, *__):
        keys = f"{prefix}0.weight", f"{prefix}1.weight"
        state[keys[0]], state[keys[1]] = state[keys[1]], state[keys[0]]

    pair = nn.Sequential(linear(), linear())
    pair.register_state_dict_post_hook(swap)
    pair.register_load_state_dict_pre_hook(swap)
    return pair


def transposing(*, when_saved):
    def transpose(_, state, prefix, *__):
        state[prefix + "weight"] = state[prefix + "weight"].T

    module = linear()
    module.register_load_state_dict_pre_hook(transpose)
    if when_saved:
        module.register_state_dict_post_hook(transpose)
    return module


class Terse(nn.Linear):
    def state_dict(self, **options):
        return super().state_dict(**options)

    def load_state_dict(self, state):
        super().load_state_dict(state)


def dynamic(module, **options):
    return quantization.quantize_dynamic(nn.Sequential(module), **options)


def observed(prepare, make_config):
    layers = [quantization.QuantStub(), nn.Conv2d(2, 3, 2), quantization.DeQuantStub()]
    model = nn.Sequential(*layers)
    model.qconfig = make_config(torch.backends.quantized.engine)
    return prepare(model)


def converted():
    model = observed(quantization.prepare, quantization.get_default_qconfig)
    model(images())
    return quantization.convert(model)


def quantized_embedding():
    config = {nn.Embedding: quantization.float_qparams_weight_only_qconfig}
    return dynamic(nn.Embedding(5, 4), qconfig_spec=config)


SPECIMENS = {
    "linear": (linear, rows),
    "batch norm": (normed, rows),
    "convolution": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 2, 2),
            nn.InstanceNorm2d(2, track_running_stats=True),
            nn.PReLU(),
        ),
        images,
    ),
    "embedding": (lambda: nn.Embedding(5, 4, padding_idx=0), indices),
    "LSTM": (lambda: nn.LSTM(6, 4, 2, bidirectional=True, proj_size=2), sequences),
    "transformer": (lambda: nn.TransformerEncoderLayer(6, 2, 8), sequences),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), rows),
    "lazy convolution": (lambda: nn.LazyConv2d(3, 2), images),
    "weight norm": (lambda: parametrizations.weight_norm(linear()), rows),
    "spectral norm": (lambda: parametrizations.spectral_norm(linear()), rows),
    "orthogonal": (lambda: parametrizations.orthogonal(linear()), rows),
    "older weight norm": (lambda: nn.utils.weight_norm(linear()), rows),
    "older spectral norm": (lambda: nn.utils.spectral_norm(linear()), rows),
    "pruned": (lambda: prune.random_unstructured(linear(), "weight", 0.5), rows),
    "averaged": (lambda: torch.optim.swa_utils.AveragedModel(normed()), rows),
    "tied": (tied, rows),
    "shared": (shared, rows),
    "views": (views, rows),
    "dtypes": (dtypes, rows),
    "sparse": (sparse, rows),
    "subclasses": (subclasses, rows),
    "extra state": (lambda: nn.Sequential(Counting(), Counting()), rows),
    "hook after a load": (lambda: nn.Sequential(Cached()), rows),
    "hooks both ways": (lambda: nn.Sequential(Halved()), rows),
    "buffer that grows": (lambda: nn.Sequential(Growing()), rows),
    "swapping": (swapping, rows),
    "transposing": (lambda: transposing(when_saved=True), rows),
    "transposing on load": (lambda: transposing(when_saved=False), rows),
    "overrides with no options": (lambda: Terse(6, 6), rows),
    "shared extra state": (lambda: nn.Sequential(*[Counting()] * 2), rows),
    "scripted": (lambda: torch.jit.script(normed()), rows),
    "traced": (lambda: torch.jit.trace(nn.Sequential(linear()), rows()), rows),
    "dynamic int8": (lambda: dynamic(linear()), rows),
    "dynamic float16": (lambda: dynamic(linear(), dtype=torch.float16), rows),
    "dynamic LSTM": (lambda: dynamic(nn.LSTM(6, 4)), sequences),
    "quantized embedding": (quantized_embedding, indices),
    "observers": (
        lambda: observed(quantization.prepare, quantization.get_default_qconfig),
        images,
    ),
    "fake quantization": (
        lambda: observed(
            quantization.prepare_qat, quantization.get_default_qat_qconfig
        ),
        images,
    ),
    "static int8": (converted, images),
}


def used(name):
    """One whose every weight and statistic differs from a fresh one's."""
    make, batch = SPECIMENS[name]
    module = make()
    for _ in range(2):
        module(batch())
    for parameter in module.parameters():
        if not parameter.is_sparse:
            parameter.detach().add_(torch.rand(parameter.shape) / 4)
    return module


def plain(value):
    """A module's state as lists and numbers, to compare and to keep."""
    if isinstance(value, nn.Module):
        return plain(value.state_dict())
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, torch.ScriptObject):
        return plain(value.__getstate__())
    if not isinstance(value, torch.Tensor):
        return value
    if isinstance(value, nn.parameter.UninitializedTensorMixin) or value.is_meta:
        return type(value), value.device
    dense = (value.inner if isinstance(value, Boxed) else value).detach()
    dense = dense.dequantize() if dense.is_quantized else dense.to_dense()
    # A `state_dict` detaches parameters, but for the bias of a quantized layer.
    cls = torch.Tensor if type(value) is nn.Parameter else type(value)
    return cls, value.dtype, value.layout, value.shape, repr(dense.tolist())
