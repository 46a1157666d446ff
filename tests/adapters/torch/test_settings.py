"""A torch loop that is run again with other settings is refused, or follows them."""

import inspect
import time

import pytest

from ckptstructs import CheckpointManager, CheckpointWarning, MismatchError
from tests.support import needs_torch

pytestmark = needs_torch
torch = pytest.importorskip("torch")
schedulers = torch.optim.lr_scheduler


class WarmUp(schedulers.LRScheduler):
    def __init__(self, optimizer, length):
        self.steps_to_go, self.started = length, time.time()
        super().__init__(optimizer)

    def get_lr(self):
        return [
            rate * (1 + self.last_epoch) / self.steps_to_go for rate in self.base_lrs
        ]


# Each takes the optimizer and a length.
SCHEDULES = {
    "cosine": schedulers.CosineAnnealingLR,
    "restarts": lambda o, n: schedulers.CosineAnnealingWarmRestarts(o, n // 4),
    "steps": lambda o, n: schedulers.StepLR(o, n // 4),
    "milestones": lambda o, n: schedulers.MultiStepLR(o, [n // 4]),
    "one cycle": lambda o, n: schedulers.OneCycleLR(o, 0.1, 30, pct_start=n / 40),
    "own": WarmUp,
    "averaging": lambda o, n: torch.optim.swa_utils.SWALR(o, 1 / n, 5),
    "chain": lambda o, n: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(o), schedulers.StepLR(o, n // 4)]
    ),
    "cyclic": lambda o, n: schedulers.CyclicLR(o, 0.01, 0.1, n),
    "lambda": lambda o, n: schedulers.LambdaLR(o, lambda step: 1 - step / n),
    "sequence": lambda o, n: schedulers.SequentialLR(
        o,
        [schedulers.LinearLR(o, total_iters=2), schedulers.CosineAnnealingLR(o, n)],
        [2],
    ),
}


def new(schedule=None, length=12, rate=0.1, head_rate=0.01, algorithm=torch.optim.SGD):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": head_rate}]
    more = {"momentum": 0.5} if algorithm is torch.optim.SGD else {}
    root = {"model": model, "optimizer": algorithm(groups, lr=rate, **more)}
    return root | (
        {"schedule": schedule(root["optimizer"], length)} if schedule else {}
    )


def train(root, folder, until, **options):
    """Returns the rates of each step that it trains."""
    manager, rates = CheckpointManager(root, folder, **options), []
    for step in range((manager.restore() or 0) + 1, until + 1):
        rates.append([group["lr"] for group in root["optimizer"].param_groups])
        root["model"](torch.ones(2)).sum().backward()
        root["optimizer"].step()
        root["optimizer"].zero_grad()
        if "schedule" in root:
            root["schedule"].step()
        else:
            root["optimizer"].param_groups[0]["lr"] /= 2
        manager.save(step)
    return rates


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_a_longer_schedule(schedule, tmp_path):
    longer = train(new(schedule, 20), tmp_path / "whole", 10)
    train(new(schedule), tmp_path, 2)
    train(new(schedule), tmp_path, 4)

    with pytest.raises(MismatchError, match="holds another run"):
        train(new(schedule, 20), tmp_path, 10)
    rates = train(new(schedule, 20), tmp_path, 7, resume="always")
    assert rates + train(new(schedule, 20), tmp_path, 10) == longer[4:]


def test_a_new_rate_holds_and_one_that_training_lowered_stays(tmp_path):
    train(new(), tmp_path, 2)
    for changed in (new(rate=0.2), new(head_rate=0.2)):
        with pytest.raises(MismatchError, match=r"lr was 0.0?1, and is 0.2"):
            train(changed, tmp_path, 3)

    assert train(new(head_rate=0.2), tmp_path, 3, resume="always") == [[0.025, 0.2]]
    assert train(new(head_rate=0.2), tmp_path, 4) == [[0.0125, 0.2]]
    root = new(rate=1.0, head_rate=0.2)
    CheckpointManager(root, tmp_path, resume="always").restore()
    assert root["optimizer"].param_groups[0]["lr"] == 1.0
    assert all(
        slots["momentum_buffer"].any() for slots in root["optimizer"].state.values()
    )
    assert len(root["optimizer"].state) == 2


def test_what_is_skipped_or_absent_is_not_compared(tmp_path):
    train(new(), tmp_path, 2, config={"fold": 1})

    assert CheckpointManager(new(rate=0.5), tmp_path).restore(skip="optimizer") == 2
    assert CheckpointManager({"model": new()["model"]}, tmp_path).restore() == 2


@pytest.mark.parametrize(
    "change", [{"algorithm": torch.optim.Adam}, {"schedule": SCHEDULES["steps"]}]
)
def test_always_with_another_class(change, tmp_path):
    options = {"schedule": SCHEDULES["cosine"]}
    whole = train(new(**options | change), tmp_path / "whole", 6)
    train(new(**options), tmp_path, 4)

    with pytest.warns(CheckpointWarning, match="starts afresh"):
        assert train(new(**options | change), tmp_path, 6, resume="always") == whole[4:]


def test_every_optimizer_has_the_same_settings_however_late_it_is_seen(tmp_path):
    for name, algorithm in inspect.getmembers(torch.optim, inspect.isclass):
        if name in ("Optimizer", "LBFGS", "SparseAdam", "Muon"):
            continue
        root = new(SCHEDULES["cosine"], algorithm=algorithm)
        root["model"](torch.ones(2)).sum().backward()
        root["optimizer"].step()
        root["schedule"].step()
        CheckpointManager(root, tmp_path / name).save(1)

        assert (
            len(
                train(new(SCHEDULES["cosine"], algorithm=algorithm), tmp_path / name, 2)
            )
            == 1
        )


def test_always_without_the_scheduler_goes_back_to_the_plain_rate(tmp_path):
    train(new(SCHEDULES["steps"]), tmp_path, 4)

    assert train(new(), tmp_path, 5, resume="always") == [[0.1, 0.01]]
