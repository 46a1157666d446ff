"""Programs of plain torch that run as several processes: `torch_jobs.py JOB FOLDER SIZE`.

One process imports torch and forks the others. `torch.distributed.checkpoint` is the oracle.
"""

import os
import random
import sys
import time
import warnings

import pytest
import torch
import torch.distributed.checkpoint as oracle
from torch import distributed, nn
from torch.distributed.checkpoint import state_dict as whole
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Shard,
    distribute_tensor,
    init_device_mesh,
    parallel,
)

from ckptstructs import (
    CheckpointError,
    CheckpointManager,
    CheckpointWarning,
    MismatchError,
    load_into_new,
    load_weights,
    named_weights,
    read_weights,
    save_weights,
)
from ckptstructs.cli.main import main
from ckptstructs.distributed import teams
from tests.adapters.torch.specimens import plain

RANK, SIZE = 0, 1


class Net(nn.Module):
    """Its sizes divide evenly by no number of processes, but where tensor parallelism must."""

    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 5))
        self.head = nn.Linear(5, 1)
        self.position = nn.Parameter(torch.rand(7, 5))
        self.dummy = nn.Parameter(torch.empty(0))

    def forward(self, x):
        return self.head(self.block(x + self.position))


class Average:
    """A user's own object, with sharded tensors in its state."""

    def __init__(self, model):
        self.shadow = [parameter.detach().clone() for parameter in model.parameters()]

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        for own, new in zip(self.shadow, state["shadow"], strict=True):
            own.copy_(new)


def new_run(layout, seed):
    torch.manual_seed(seed)
    model = Net()
    if layout != "plain":
        shape = (SIZE,) if layout == "fsdp" else (SIZE // 2, 2)
        mesh = init_device_mesh(
            "cpu", shape, mesh_dim_names=("data", "model")[: len(shape)]
        )
        if layout == "tensor parallel":
            styles = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(model.block, mesh["model"], styles)
            mesh = mesh["data"]
        fully_shard(model.block, mesh=mesh)
        fully_shard(model, mesh=mesh)
    model.optimizer = torch.optim.AdamW(model.parameters(), 0.1, foreach=False)
    return {"model": model, "average": Average(model), "batch": 0}


def train(run, until):
    """Two batches make a step."""
    model = run["model"]
    while run["batch"] < until:
        x = torch.rand(7, 5, generator=torch.Generator().manual_seed(run["batch"]))
        model(x).square().mean().backward()
        run["batch"] += 1
        if run["batch"] % 2 == 0:
            model.optimizer.step()
            model.optimizer.zero_grad()
            for shadow, parameter in zip(
                run["average"].shadow, model.parameters(), strict=True
            ):
                shadow.lerp_(parameter.detach(), 0.5)
    with torch.no_grad():
        model(torch.ones(7, 5))  # It leaves the root's parameters gathered.
    return run


def gathered(run):
    def full(tensor):
        is_sharded = isinstance(tensor, DTensor) and tensor.numel()
        return (
            tensor.full_tensor()
            if is_sharded
            else torch.empty(0)
            if isinstance(tensor, DTensor)
            else tensor
        )

    model = run["model"]
    tensors = model.state_dict(keep_vars=True)
    slots = {n: model.optimizer.state.get(t) for n, t in tensors.items() if t.numel()}
    found = torch.utils._pytree.tree_map(
        full, [dict(tensors), slots, run["average"].shadow]
    )
    return plain(found)


def by_the_oracle(folder, layout):
    run = new_run(layout, 9)
    model = run["model"]
    state = dict(zip("mo", whole.get_state_dict(model, model.optimizer), strict=True))
    state["a"] = run["average"].state_dict()
    oracle.load(
        state,
        checkpoint_id=folder,
        planner=oracle.DefaultLoadPlanner(allow_partial_load=True),
    )
    whole.set_state_dict(
        model, model.optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
    )
    return run


def layouts():
    return {
        1: ["plain"],
        2: ["fsdp", "tensor parallel"],
        4: ["fsdp", "hybrid", "tensor parallel"],
    }[SIZE]


def save(folder):
    for layout in layouts():
        name, run = f"{folder}/{SIZE} {layout}", new_run(layout, 0)
        manager = CheckpointManager(run, f"{name}/run")
        manager.save(train(run, 3)["batch"], wait=layout == "fsdp")
        manager.wait()
        resumed = new_run(layout, 1)
        assert CheckpointManager(resumed, f"{name}/run").restore() == 3
        assert gathered(train(resumed, 6)) == gathered(train(run, 6))

        save_weights(train(run, 6), f"{name}/ours", collective=True)
        model = run["model"]
        state = dict(
            zip("mo", whole.get_state_dict(model, model.optimizer), strict=True)
        )
        oracle.save(
            {**state, "a": run["average"].state_dict()}, checkpoint_id=f"{name}/oracle"
        )


def load(folder):
    """Loads what every layout has saved so far, into every layout."""
    for saved in sorted(os.listdir(folder)):
        for layout in layouts():
            load_weights(run := new_run(layout, 1), f"{folder}/{saved}/ours")
            assert gathered(run) == gathered(
                by_the_oracle(f"{folder}/{saved}/oracle", layout)
            )
            if SIZE == 1:  # That it was sharded is no difference.
                again = save_weights(run, f"{folder}/../again")
                assert main(["diff", f"{folder}/{saved}/ours", again]) == 0
            train(run, 8)


def save_and_load(folder):
    save(folder)
    distributed.barrier()
    load(folder)


class Refusing:
    def __init__(self, at):
        self.at = at

    def get_state(self):
        return self.at

    def set_state(self, at):
        if at and RANK == 1:
            raise ValueError("not here")
        self.at = at


def data_parallel(folder):
    def new(seed):
        torch.manual_seed(seed)
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        return {"model": model, "rng": random.Random(seed + RANK)}

    run, fresh = new(0), new(5)
    assert list(named_weights(run)) == ["model/weight", "model/bias"]
    manager = CheckpointManager(run, f"{folder}/run", monitor="loss", mode="min")
    wrong_in_one = [
        lambda: manager.save(-1 if RANK else 1),
        lambda: manager.save(1, {"loss": 1} if RANK else {}),
        lambda: manager.restore(skip=[3] * RANK),
        lambda: manager.rewind(1 if RANK else "one"),
        lambda: save_weights(run, f"{folder}/w", skip=[3] * RANK, collective=True),
        lambda: load_weights(run, f"{folder}/run", skip=[3] * RANK, collective=True),
        lambda: load_into_new(lambda: [run][RANK], f"{folder}/run", collective=True),
    ]
    for step, call in enumerate(wrong_in_one, 1):
        with pytest.raises((CheckpointError, IndexError, TypeError, ValueError)):
            call()
        manager.save(step, {"loss": step + RANK})
    assert manager.history[step] == {"loss": step + 0.5}
    assert CheckpointManager(fresh, f"{folder}/run").restore() == len(wrong_in_one)
    assert fresh["rng"].random() == run["rng"].random()

    save_weights(
        {"w": torch.ones(1), "data": Refusing(5)}, f"{folder}/w", collective=True
    )
    root = {"w": torch.zeros(1), "data": Refusing(0)}
    with pytest.raises((CheckpointError, ValueError), match="not here"):
        load_weights(root, f"{folder}/w", collective=True)
    assert (root["w"].item(), root["data"].at) == (0, 0)

    _in_folders_of_their_own(folder)
    _a_late_process_is_named(folder)
    _sharded_state_of_an_object_alone(folder)


def _in_folders_of_their_own(folder):
    manager = CheckpointManager(own := {"rank": RANK}, f"{folder}/own-{RANK}")
    for step in range(1, 2 + RANK):  # After the first call, none waits for another.
        manager.save(step)
    own["rank"] = None
    assert (manager.restore(), own) == (1 + RANK, {"rank": RANK})
    if RANK == 0:
        CheckpointManager(own, f"{folder}/first", collective=False).save(1)


def _a_late_process_is_named(folder):
    teams._PATIENCE_SECONDS = 0.5
    manager = CheckpointManager({"step": 1}, f"{folder}/late")
    distributed.barrier()
    if RANK:
        time.sleep(2)
        manager.save(1)
    else:
        with pytest.warns(
            CheckpointWarning, match=r"for process 1 .* collective=False"
        ):
            manager.save(1)
    teams._PATIENCE_SECONDS = 600


def _sharded_state_of_an_object_alone(folder):
    def holding(values):
        held = Average(nn.Module())
        held.shadow = [
            distribute_tensor(values, init_device_mesh("cpu", (SIZE,)), [Shard(0)])
        ]
        return {"held": held}

    save_weights(holding(torch.arange(8192.0)), f"{folder}/held")
    load_weights(root := holding(torch.zeros(8192)), f"{folder}/held")
    assert torch.equal(root["held"].shadow[0].full_tensor(), torch.arange(8192.0))
    sizes = [
        e.stat().st_size for e in os.scandir(folder) if e.name.startswith("held.data")
    ]
    assert min(sizes) == 8192 * 4 // SIZE
    with read_weights(f"{folder}/held") as file:
        assert file["held/shadow/0"].tolist() == list(range(8192))
    alone = init_device_mesh("cpu", (SIZE, 1), mesh_dim_names=("stage", "data"))["data"]
    stage = {"w": DTensor.from_local(torch.full((2,), RANK), alone, [Shard(0)])}
    with pytest.raises(CheckpointError, match="w on meshes of their own"):
        save_weights(stage, f"{folder}/held", collective=True)
    with pytest.raises(CheckpointError, match="how to shard it"):
        load_weights({"held": Average(nn.Module())}, f"{folder}/held", collective=True)


def by_others(folder):
    root = {"model": nn.Linear(2, 2), "rng": random.Random()}
    manager = CheckpointManager(root, f"{folder}/run")
    with pytest.raises(CheckpointError, match="rng differed by process") as raised:
        manager.restore()
    assert raised.type is MismatchError
    assert manager.restore(skip="rng") == 7


def work(rank, job, folder, size, meeting):
    global RANK, SIZE
    RANK, SIZE = rank, size
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{meeting}", rank=rank, world_size=size
    )
    globals()[job](folder)
    distributed.barrier()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", CheckpointWarning)
    teams._PATIENCE_SECONDS = 600  # A busy machine may keep a process for longer.
    job, folder, size = *sys.argv[1:3], int(sys.argv[3])
    arguments = job, folder, size, f"{folder}-{job}-{size}"
    torch.multiprocessing.start_processes(work, arguments, size, start_method="fork")
    print("done", flush=True)
