"""A torch loop under a manager ends after a kill as it would have unbroken."""

import dataclasses
import inspect
import random
import types

import pytest

from ckptstructs import (
    CheckpointError,
    CheckpointManager,
    MismatchError,
    load_weights,
    read_weights,
    save_weights,
)
from ckptstructs.adapters import generators
from tests.support import needs_torch

pytestmark = needs_torch
torch = pytest.importorskip("torch")
nn, schedulers = torch.nn, torch.optim.lr_scheduler

from tests.adapters.torch.specimens import plain  # noqa: E402

BATCHES = 12


def subclasses_in(module, base):
    classes = inspect.getmembers(module, inspect.isclass)
    return [
        n
        for n, cls in classes
        if issubclass(cls, base) and cls is not base and n[0] != "_"
    ]


OPTIMIZERS = subclasses_in(torch.optim, torch.optim.Optimizer)
SCHEDULERS = {
    "ChainedScheduler": lambda o: [[schedulers.ConstantLR(o), schedulers.StepLR(o, 2)]],
    "ConstantLR": lambda o: [o],
    "CosineAnnealingLR": lambda o: [o, 9],
    "CosineAnnealingWarmRestarts": lambda o: [o, 2, 2],
    "CyclicLR": lambda o: [o, 0.001, 0.1, 2, 2, "triangular2", 1, None, "cycle", False],
    "ExponentialLR": lambda o: [o, 0.9],
    "LambdaLR": lambda o: [o, lambda step: 1 / (1 + step)],
    "LinearLR": lambda o: [o],
    "MultiStepLR": lambda o: [o, [2, 5]],
    "MultiplicativeLR": lambda o: [o, lambda _: 0.9],
    "OneCycleLR": lambda o: [o, 0.1, 20, None, None, 0.3, "cos", False],
    "PolynomialLR": lambda o: [o, 20],
    "ReduceLROnPlateau": lambda o: [o, "max", 0.5, 1],
    "SequentialLR": lambda o: [
        o,
        [schedulers.LinearLR(o), schedulers.StepLR(o, 2)],
        [3],
    ],
    "StepLR": lambda o: [o, 2, 0.5],
}


def test_no_scheduler_is_left_out():
    assert sorted(SCHEDULERS) == subclasses_in(schedulers, schedulers.LRScheduler)


@dataclasses.dataclass
class Loop:
    optimizer: str = "Adam"
    scheduler: str | None = None
    batches_per_step: int = 1
    thaws_at: int | None = None
    adds_group_at: int | None = None
    zeroes_first: bool = False
    sets_to_none: bool = True
    scales: bool = False
    is_named: bool = False
    uses_late_early: bool = False

    def start(self, seed):
        torch.manual_seed(seed)
        is_sparse = self.optimizer == "SparseAdam"
        parts = {
            name: nn.Embedding(4, 4, sparse=True)
            if is_sparse
            else nn.Linear(4, 4, bias=self.optimizer != "Muon")
            for name in ("trunk", "rare", "late")
        }
        model = nn.ModuleDict(parts)
        model.trunk.requires_grad_(self.thaws_at is None)
        trained = self.parameters(model, "trunk", "rare")
        optimizer = getattr(torch.optim, self.optimizer)(trained, lr=0.05)
        run = {"model": model, "optimizer": optimizer, "batch": 0}
        run |= {
            "rng": torch.default_generator,
            "scaler": torch.amp.GradScaler(
                "cpu", 4, growth_interval=2, enabled=self.scales
            ),
        }
        if self.scheduler:
            run["scheduler"] = getattr(schedulers, self.scheduler)(
                *SCHEDULERS[self.scheduler](optimizer)
            )
        return run

    def parameters(self, model, *parts):
        named = [both for both in model.named_parameters() if both[0].startswith(parts)]
        return named if self.is_named else [tensor for _, tensor in named]

    def train_on_a_batch(self, run):
        model, optimizer, batch = run["model"], run["optimizer"], run["batch"]
        if batch == self.thaws_at:
            model.trunk.requires_grad_(True)
        if batch == self.adds_group_at:
            optimizer.add_param_group(
                {"params": self.parameters(model, "late"), "lr": 0.01}
            )
        if self.zeroes_first and batch % self.batches_per_step == 0:
            optimizer.zero_grad(self.sets_to_none)
        x = (
            torch.randint(4, (3,))
            if self.optimizer == "SparseAdam"
            else torch.rand(3, 4)
        )
        parts = [
            "trunk",
            *["rare"] * (batch % 3 == 0),
            *["late"] * (self.uses_late_early or len(optimizer.param_groups) > 1),
        ]

        def backward():
            loss = sum(model[name](x).square().mean() for name in parts)
            scaled = run["scaler"].scale(loss)
            if loss.requires_grad:
                scaled.backward()
            return loss

        loss = backward()
        run["batch"] += 1
        if run["batch"] % self.batches_per_step == 0:
            self.step(run, loss.item(), backward)

    def step(self, run, loss, backward):
        optimizer = run["optimizer"]
        if self.optimizer == "LBFGS":
            optimizer.step(lambda: optimizer.zero_grad() or backward())
        elif any(
            p.grad is not None
            for group in optimizer.param_groups
            for p in group["params"]
        ):
            run["scaler"].step(optimizer)
            run["scaler"].update()
        if self.scheduler:
            run["scheduler"].step(*[loss] * (self.scheduler == "ReduceLROnPlateau"))
        if not self.zeroes_first:
            optimizer.zero_grad(self.sets_to_none)

    def run(self, folder, until, seed):
        run = self.start(seed)
        manager = CheckpointManager(run, folder)
        manager.restore()
        while run["batch"] < until:
            self.train_on_a_batch(run)
        manager.save(until)
        return run, manager


def outcome(run):
    return plain(
        [
            run[k].state_dict()
            for k in ("model", "optimizer", "scaler", "scheduler")
            if k in run
        ]
    )


def random_loop(seed):
    chance = random.Random(seed)
    scheduler = chance.choice([None, chance.choice(list(SCHEDULERS))])
    return Loop(
        optimizer=chance.choice(["SGD", "Adam", "AdamW", "RMSprop", "NAdam"]),
        scheduler=scheduler,
        batches_per_step=chance.choice([1, 2, 3]),
        thaws_at=chance.choice([None, chance.randrange(BATCHES)]),
        # Most schedulers cannot take another group.
        adds_group_at=None if scheduler else chance.randrange(BATCHES),
        **{
            name: chance.random() < 0.5
            for name in (
                "zeroes_first",
                "sets_to_none",
                "scales",
                "is_named",
                "uses_late_early",
            )
        },
    )


LOOPS = {
    **{name: Loop(name, batches_per_step=2) for name in OPTIMIZERS},
    **{name: Loop(scheduler=name) for name in SCHEDULERS},
    **{f"random {seed}": random_loop(seed) for seed in range(60)},
}


@pytest.mark.parametrize("name", LOOPS)
def test_killed_twice(name, memory_folder):
    loop, unbroken = LOOPS[name], LOOPS[name].start(seed=0)
    for _ in range(BATCHES):
        loop.train_on_a_batch(unbroken)

    kills = sorted(random.Random(name).sample(range(1, BATCHES), 2))
    for seed, until in enumerate([*kills, BATCHES]):
        resumed, _ = loop.run(memory_folder, until, seed)

    assert outcome(resumed) == outcome(unbroken)


@pytest.mark.parametrize("seed", range(20))
def test_a_rollback_repeats_the_run(seed, memory_folder):
    loop, ends = random_loop(seed), []
    run, manager = loop.run(memory_folder, 1 + seed % 7, seed)
    for _ in range(2):
        while run["batch"] < BATCHES - 1:
            loop.train_on_a_batch(run)
        ends.append(outcome(run))
        manager.restore()

    assert ends[0] == ends[1]


@pytest.mark.parametrize(("batches", "stored"), [(2, 0), (3, 2)])
@pytest.mark.parametrize("sets_to_none", [True, False])
@pytest.mark.parametrize("zeroes_first", [True, False])
def test_only_gradients_that_no_step_has_used_are_stored(
    batches, stored, sets_to_none, zeroes_first, tmp_path
):
    loop = Loop(
        batches_per_step=2, zeroes_first=zeroes_first, sets_to_none=sets_to_none
    )
    loop.run(tmp_path, batches, seed=0)

    with read_weights(tmp_path) as file:
        assert len([path for path in file if "/gradients/" in path]) == stored


def test_load_weights_neither_thaws_nor_takes_gradients(tmp_path):
    loop = Loop(batches_per_step=2, thaws_at=0)
    loop.run(tmp_path, 3, seed=0)
    load_weights(fresh := loop.start(seed=1), tmp_path)

    assert not fresh["model"].trunk.weight.requires_grad
    assert all(tensor.grad is None for tensor in fresh["model"].parameters())


def test_a_restore_that_fails_leaves_groups_gradients_and_frozen_weights(tmp_path):
    loop = Loop(batches_per_step=2, thaws_at=1, adds_group_at=1)
    loop.run(tmp_path, 3, seed=0)
    fresh = loop.start(seed=1)
    before = outcome(fresh)
    fresh["model"].register_load_state_dict_post_hook(lambda *_: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        CheckpointManager(fresh, tmp_path).restore()
    assert outcome(fresh) == before
    assert not fresh["model"].trunk.weight.requires_grad
    assert all(tensor.grad is None for tensor in fresh["model"].parameters())


def test_a_group_that_the_script_has_gained_is_not_dropped(tmp_path):
    Loop().run(tmp_path, 1, seed=0)
    fresh = Loop().start(seed=1)
    fresh["optimizer"].add_param_group({"params": fresh["model"].late.parameters()})

    with pytest.raises(
        MismatchError, match=r"trains \[4\] tensors in the file, \[4, 2\]"
    ):
        CheckpointManager(fresh, tmp_path).restore()


@pytest.mark.parametrize("skipped", ["optimizer", "scheduler"])
def test_a_scheduler_and_its_optimizer_go_together(skipped, path):
    loop = Loop(scheduler="StepLR")
    with pytest.raises(CheckpointError, match=f"would disagree with {skipped}"):
        save_weights(loop.start(0), path, skip=skipped)
    with pytest.raises(MismatchError, match=f"would disagree with {skipped}"):
        load_weights(loop.start(1), save_weights(loop.start(0), path), skip=skipped)

    assert load_weights(loop.start(1), path, skip=["optimizer", "scheduler"]).loaded


def test_a_scheduler_needs_its_optimizer_in_the_root(path):
    run = Loop(scheduler="StepLR").start(0)
    del run["optimizer"]

    with pytest.raises(CheckpointError, match="scheduler: the rate that it sets is in"):
        save_weights(run, path)


@pytest.mark.parametrize(
    "other", [Loop("AdamW", "StepLR"), Loop("Adam", "ExponentialLR")], ids=repr
)
def test_neither_takes_the_state_of_another_class(other, path):
    with pytest.raises(MismatchError, match="is another algorithm"):
        load_weights(
            other.start(0), save_weights(Loop("Adam", "StepLR").start(0), path)
        )


@pytest.mark.parametrize("accelerator", ["cuda", "mps", "xpu"])
def test_the_generators_of_each_accelerator_are_kept(accelerator, monkeypatch):
    """Each device's generator is one of the CPU's here, behind torch's own functions' names."""
    devices = [torch.Generator().manual_seed(n) for n in range(2)]
    functions = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: len(devices),
        "get_rng_state": lambda device: devices[device].get_state(),
        "set_rng_state": lambda state, device: devices[device].set_state(state),
    }
    real = getattr(torch, accelerator)
    kept = {
        name: function for name, function in functions.items() if hasattr(real, name)
    }
    monkeypatch.setattr(torch, accelerator, types.SimpleNamespace(**kept))

    def draw():
        return [torch.rand((), generator=device).item() for device in devices]

    states, drawn = generators.global_states(), draw()
    generators.set_global_states(states)

    assert draw() == drawn
