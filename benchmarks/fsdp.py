"""FSDP2 beside `torch.distributed.checkpoint`: `python benchmarks/fsdp.py`.

The processes run on loopback. Both savers take a live model and its Adam optimizer to
durable files, and back into a model whose optimizer has no slots yet.
"""

import os
import pathlib
import re
import shutil
import tempfile

import torch
import torch.distributed.checkpoint as theirs
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from turns import medians

import ckptstructs

LAYERS, WIDTH = 11, 2048  # With Adam's two slots, 528 MiB.


def mebibytes(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) >> 10


def extra_memory(call):
    """How far the peak resident size passes the greater of those before and after."""
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = mebibytes("VmRSS")
    call()
    return mebibytes("VmHWM") - max(before, mebibytes("VmRSS"))


def work(rank, size, folder):
    distributed.init_process_group(
        "gloo", f"file://{folder}/meet", rank=rank, world_size=size
    )
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    mesh = init_device_mesh("cpu", (size,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1, WIDTH)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    root = {"model": model, "optimizer": optimizer}

    def state():
        return dict(zip(root, get_state_dict(model, optimizer), strict=True))

    def load_theirs():
        theirs.load(loaded := state(), checkpoint_id=f"{folder}/theirs")
        set_state_dict(
            model,
            optimizer,
            model_state_dict=loaded["model"],
            optim_state_dict=loaded["optimizer"],
        )

    def clear_files(name):
        distributed.barrier()
        if rank == 0:
            shutil.rmtree(f"{folder}/{name}", ignore_errors=True)
            os.sync()
        distributed.barrier()

    def clear_slots(_):
        optimizer.state.clear()
        distributed.barrier()

    saves = {
        "ours": lambda: ckptstructs.save_weights(root, f"{folder}/ours/w"),
        "theirs": lambda: theirs.save(state(), checkpoint_id=f"{folder}/theirs"),
    }
    loads = {
        "ours": lambda: ckptstructs.load_weights(root, f"{folder}/ours/w"),
        "theirs": load_theirs,
    }
    times = medians(saves, 3, clear_files), medians(loads, 3, clear_slots)
    cells = [f"{t['ours'] * 1e3:.0f} ms ({t['theirs'] / t['ours']:.1f})" for t in times]
    cells.append(f"{3 * LAYERS * WIDTH**2 * 4 // size >> 20} MiB")
    cells.append(f"{extra_memory(saves['ours'])} MiB")
    clear_slots(None)
    cells.append(f"{extra_memory(loads['ours'])} MiB")
    if rank == 0:
        print(f"| {size} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print("| Processes | Save | Load | Shard | Extra memory to save | To load |")
    print("|--:|--:|--:|--:|--:|--:|", flush=True)
    for size in (2, 4):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            arguments = size, os.path.abspath(folder)
            torch.multiprocessing.start_processes(
                work, arguments, size, start_method="fork"
            )
