"""torch's own modules, parameters and optimizers. Its `state_dict` is the oracle."""

import copy
import types

import pytest

from ckptstructs import (
    CheckpointError,
    List,
    Mapping,
    MismatchError,
    audit,
    load_weights,
    named_layers,
    named_weights,
    save_weights,
)
from tests.support import X, Y, keras, needs_torch

pytestmark = [pytest.mark.stack, needs_torch]
torch = pytest.importorskip("torch") if keras.backend.backend() == "torch" else None


def block():
    made = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    for tensor in made.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) * 100 + 1)
    return made


def assert_same_state(source, target):
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


class Host(keras.Model):
    def __init__(self, held):
        super().__init__()
        self.held = held
        self.built = True


HOLDERS = {
    "ModuleDict": lambda blocks: torch.nn.ModuleDict(blocks),
    "ModuleList": lambda blocks: torch.nn.ModuleList([blocks["a"], blocks["b"]]),
    "dict": dict,
    "list": lambda blocks: [blocks["a"], blocks["b"]],
    "Mapping": Mapping,
    "List": lambda blocks: List([blocks["a"], blocks["b"]]),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize(
    "host", [Host, lambda held: {"held": held}], ids=["model", "dict"]
)
def test_modules_come_back_by_their_own_names_with_their_buffers(hold, host, path):
    source, target = ({key: block() for key in keys} for keys in ("ab", "ba"))
    report = load_weights(host(hold(target)), save_weights(host(hold(source)), path))

    for key in "ab":
        assert_same_state(source[key], target[key])
    assert {"held/a/1/running_var", "held/0/1/running_var"} & {*report.loaded}
    assert len(report.loaded) == 14


def test_a_bare_parameter_is_saved_and_audited(path):
    source, target = (Host(torch.nn.Parameter(torch.rand(3))) for _ in "ab")
    parameter = target.held
    load_weights(target, save_weights(source, path))

    assert target.held is parameter
    assert torch.equal(parameter, source.held)
    assert [finding.path for finding in audit(source)] == ["held"]


def test_audit_finds_modules_in_a_plain_list():
    assert [finding.path for finding in audit(Host([block()]))] == ["held/0"]
    assert not audit(Host(List([block()])))


def test_a_module_in_a_container_is_trained_and_kept_by_keras(tmp_path):
    class Net(Host):
        def call(self, x):
            return self.held["a"](x) + self.held["b"](x)

    source, target = (Net(Mapping({k: block() for k in keys})) for keys in ("ab", "ba"))
    before = source.held["a"][0].weight.detach().clone()
    source.compile("sgd", "mse")
    source.fit(X, Y, verbose=0)
    source.save_weights(tmp_path / "w.weights.h5")
    target.load_weights(tmp_path / "w.weights.h5")

    assert not torch.equal(source.held["a"][0].weight, before)
    assert_same_state(source.held["a"], target.held["a"])


def test_extra_state_and_tied_weights(path):
    class Tied(torch.nn.Module):
        def __init__(self, note):
            super().__init__()
            self.note = note
            self.first, self.last = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
            self.last.weight = self.first.weight
            self.register_buffer("cache", torch.zeros(len(note)), persistent=False)

        def get_extra_state(self):
            return {"note": self.note}

        def set_extra_state(self, state):
            self.note = state["note"]

    source, target = (torch.nn.Sequential(Tied(note)) for note in ("saved", ""))
    load_weights(target, save_weights(source, path))

    assert target[0].note == "saved"
    assert target[0].last.weight is target[0].first.weight
    assert torch.equal(target[0].last.weight, source[0].first.weight)


def new_run(optimizer="Adam"):
    model = block()
    optimizer = getattr(torch.optim, optimizer)(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    rng = torch.Generator().manual_seed(int(torch.randint(1000, ())))
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": rng}


def train(run, steps):
    for _ in range(steps):
        run["optimizer"].zero_grad()
        run["model"](torch.rand(8, 3, generator=run["rng"])).pow(3).mean().backward()
        run["optimizer"].step()
        run["scheduler"].step()
    return run


@pytest.mark.parametrize("optimizer", ["Adam", "SGD", "RMSprop", "Adafactor", "NAdam"])
def test_a_fresh_run_goes_on_as_the_saved_one_does(optimizer, path):
    source, target = train(new_run(optimizer), 2), new_run(optimizer)
    load_weights(target, save_weights(source, path))

    assert_same_state(train(source, 3)["model"], train(target, 3)["model"])


def test_an_optimizers_state_dict_is_filled(path):
    source, target = train(new_run(), 2), new_run()
    roots = [
        {**run, "optimizer": run["optimizer"].state_dict()} for run in (source, target)
    ]
    load_weights(roots[1], save_weights(roots[0], path))
    target["optimizer"].load_state_dict(roots[1]["optimizer"])

    assert_same_state(train(source, 3)["model"], train(target, 3)["model"])


def test_another_algorithm_is_refused(path):
    target = new_run("SGD")
    before = copy.deepcopy(target["model"])
    with pytest.raises(MismatchError, match="another algorithm"):
        load_weights(target, save_weights(train(new_run(), 1), path))

    assert_same_state(before, target["model"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_a_tensor_comes_back_as_a_tensor(dtype, path):
    source = {"t": (torch.rand(2, 3) * 9).to(getattr(torch, dtype)).T}
    target = {"t": torch.zeros_like(source["t"])}
    load_weights(target, save_weights(source, path))

    torch.testing.assert_close(target, source, rtol=0, atol=0)


def test_modules_are_listed_by_path():
    module = block()
    host = Host(Mapping(a=module))

    assert named_layers(host)["held/a/1"] is module[1]
    assert [p.replace("/", ".") for p in sorted(named_weights(host))] == [
        f"held.a.{name}" for name in sorted(module.state_dict())
    ]


def new_heads(keys, grouped=False):
    heads = torch.nn.ModuleDict({key: torch.nn.Linear(3, 3) for key in keys})
    groups = [{"params": head.parameters()} for head in heads.values()]
    trained = groups if grouped else heads.parameters()
    return {"model": heads, "optimizer": torch.optim.Adam(trained, lr=0.1)}


def train_heads(run):
    run["optimizer"].zero_grad()
    a, b = (run["model"][key](torch.ones(3)) for key in "ab")
    (a.pow(2) + b.pow(3)).sum().backward()
    run["optimizer"].step()
    return run


def test_slots_follow_their_parameters_into_another_order(path):
    source, target = train_heads(new_heads("ab")), new_heads("ba")
    load_weights(target, save_weights(source, path))

    assert_same_state(train_heads(source)["model"], train_heads(target)["model"])


def test_groups_in_another_order_are_refused(path):
    save_weights(train_heads(new_heads("ab", grouped=True)), path)

    with pytest.raises(
        MismatchError, match="group 0 that did not train model/b/weight"
    ):
        load_weights(new_heads("ba", grouped=True), path)


def agent_of(base):
    agent = base()
    agent.net, agent.built = torch.nn.Linear(2, 1), True
    agent.log_alpha = torch.rand(1, requires_grad=True)
    agent.optimizer_of_net = torch.optim.Adam(agent.net.parameters(), 0.1)
    agent.others = {"alpha": torch.optim.Adam([agent.log_alpha], 0.1)}
    agent.schedule = torch.optim.lr_scheduler.StepLR(agent.optimizer_of_net, 2, 0.5)
    return agent


def train_agent(agent):
    for _ in range(3):
        agent.net.zero_grad()
        agent.others["alpha"].zero_grad()
        loss = (agent.net(torch.ones(1, 2)) * agent.log_alpha - 1).square().sum()
        loss.backward()
        for part in (agent.optimizer_of_net, agent.others["alpha"], agent.schedule):
            part.step()
    return loss.item()


@pytest.mark.parametrize("base", ["torch", "keras"])
def test_an_agent_that_holds_its_optimizers_and_a_bare_tensor_trains_on(base, path):
    base = torch.nn.Module if base == "torch" else keras.Model
    source, target = agent_of(base), agent_of(base)
    train_agent(source)

    load_weights({"agent": target}, save_weights({"agent": source}, path))

    assert train_agent(target) == train_agent(source)


def test_a_trained_tensor_that_only_its_optimizer_holds_is_reported(path):
    root = {"adam": torch.optim.Adam([torch.zeros(1, requires_grad=True)])}

    with pytest.raises(CheckpointError, match="adam trains 1 tensors that are not"):
        save_weights(root, path)
    save_weights(root, path, skip="adam_params")


def test_a_private_list_of_parameters_does_not_name_them():
    wrapper = torch.nn.Module()
    wrapper.module = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
    wrapper._module_parameters = list(wrapper.parameters())

    assert list(named_weights(wrapper)) == ["module/0/weight"]


@pytest.mark.parametrize(
    "hold",
    [
        lambda optimizer: {"group": [optimizer]},
        lambda optimizer: [{"optimizer": optimizer, "interval": "step"}],
        lambda optimizer: types.SimpleNamespace(inner=[(optimizer, "name")]),
    ],
)
@pytest.mark.parametrize("host", [lambda: torch.nn.Module(), keras.Model])
def test_an_optimizer_deep_in_an_attribute_is_saved(host, hold, path):
    def make():
        owner = host()
        owner.linear, owner.built = (linear := torch.nn.Linear(3, 3)), True
        owner.training_parts = hold(optimizer := torch.optim.Adam(linear.parameters()))
        return owner, linear, optimizer

    (source, linear, trained), (target, _, fresh) = make(), make()
    linear(torch.rand(2, 3)).sum().backward()
    trained.step()

    load_weights(target, save_weights(source, path))

    assert len(fresh.state) == 2
    torch.testing.assert_close(
        fresh.state_dict()["state"], trained.state_dict()["state"]
    )


@pytest.mark.parametrize("view", [lambda data: data, lambda data: data.t()])
def test_parameters_that_are_tied_by_their_memory_take_no_two_values(view, path):
    def make(is_tied):
        pair = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in "ab"))
        if is_tied:
            pair[1].weight.data = view(pair[0].weight.data)
        return pair

    source, target = make(True), make(True)
    load_weights(target, save_weights(source, path))
    assert_same_state(source, target)

    with pytest.raises(MismatchError, match="1/weight shares its memory with 0/weight"):
        load_weights(target, save_weights(make(False), path))
    assert_same_state(source, target)
