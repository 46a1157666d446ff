"""`load_into_new` for torch modules. The oracle is making one as usual, with the same seed."""

import copy

import pytest

from ckptstructs import load_into_new, load_weights, save_weights
from tests.support import needs_torch

pytestmark = needs_torch
torch = pytest.importorskip("torch")
nn = torch.nn

from tests.adapters.torch.specimens import SPECIMENS, plain, used  # noqa: E402


class Draws(torch.overrides.TorchFunctionMode):
    """Lies below ours, and so sees just the initializers that really run."""

    count = 0

    def __torch_function__(self, function, types, given=(), named=None):
        self.count += function.__name__.endswith(("uniform_", "normal_"))
        return function(*given, **(named or {}))


def new(*extras):
    torch.manual_seed(3)
    table = nn.Embedding(5, 4, padding_idx=0)
    module = nn.Sequential(table, nn.LSTM(4, 4), nn.LayerNorm(4), nn.Linear(4, 5))
    module[3].weight = table.weight
    module.register_buffer("steps", torch.arange(4.0), persistent=False)
    for number, extra in enumerate(extras):
        module.register_buffer(f"extra{number}", extra(module), persistent=False)
    return module


def trained(module):
    for tensor in module.parameters():
        tensor.detach().normal_()
    return module


def everything(module):
    return dict(module.named_buffers()) | module.state_dict()


def test_no_initializer_runs(path):
    save_weights(source := trained(new()), path)
    with Draws() as draws:
        module = load_into_new(new, path)

    assert draws.count == 0
    assert module[3].weight is module[0].weight
    torch.testing.assert_close(everything(module), everything(source), atol=0, rtol=0)


def forked(module, draw):
    with torch.random.fork_rng():
        torch.manual_seed(4)
        return draw()


EXTRAS = {
    "a draw in a fork": lambda m: forked(m, lambda: torch.randn(3)),
    "a layer in a fork": lambda m: forked(m, lambda: nn.Linear(2, 2).bias.detach()),
    "a draw": lambda m: torch.randn(3),
    "a draw in place": lambda m: torch.empty(3).uniform_().mul_(2),
    "the same seed again": lambda m: (torch.manual_seed(3), torch.rand(3))[1],
    "a seed and then a draw in place": lambda m: (
        torch.manual_seed(3),
        torch.empty(3).normal_(),
    )[1],
    "a sum": lambda m: m[1].weight_hh_l0.detach().sum(),
    "numpy": lambda m: torch.tensor(m[0].weight.detach().numpy()),
    "a list": lambda m: torch.tensor(m[3].bias.tolist()),
    "a copy": lambda m: copy.deepcopy(m[3]).bias.detach(),
    "another type": lambda m: m[3].bias.detach().to(torch.float64),
    "some rows": lambda m: m[0].weight.detach()[[0, 2]],
}


@pytest.mark.parametrize("second", [EXTRAS["a draw in place"], EXTRAS["a draw"]])
@pytest.mark.parametrize("first", EXTRAS.values(), ids=EXTRAS)
def test_buffers_that_are_not_saved_are_those_of_a_usual_make(first, second, path):
    save_weights(source := trained(new(first, second)), path)
    module = load_into_new(lambda: new(first, second), path)

    torch.testing.assert_close(everything(module), everything(source), atol=0, rtol=0)


def test_a_skipped_layer_gets_first_values_of_the_usual_kind(path):
    def make():
        return nn.Sequential(*(nn.Linear(100, 100) for _ in range(3)))

    save_weights(source := trained(make()), path)
    with Draws() as draws:
        module = load_into_new(make, path, skip=["1", "2"])

    assert draws.count == 4
    assert torch.equal(module[0].weight, source[0].weight)
    first, second = (layer.weight.detach().ravel() for layer in module[1:])
    assert first.abs().max() <= 0.1
    assert first.std() == pytest.approx(0.1 / 3**0.5, rel=0.05)
    assert torch.isin(first, second).float().mean() < 0.01


@pytest.mark.parametrize("name", SPECIMENS)
def test_every_kind_of_module_is_as_after_a_usual_load(name, path):
    save_weights(used(name), path)
    make = SPECIMENS[name][0]
    load_weights(usual := make(), path)

    assert plain(load_into_new(make, path)) == plain(usual)
