"""A sharded model beside Orbax, in 1, 2 and 4 JAX processes: `python benchmarks/processes.py`.

Needs `pip install jax orbax-checkpoint psutil`. The processes meet on loopback. Both saves
are durable, and a time runs from one barrier to the next.
"""

import os
import pathlib
import shutil
import socket
import subprocess
import sys
import tempfile
import threading

import jax
import numpy as np
import psutil
from jax.experimental.multihost_utils import sync_global_devices
from turns import medians

import ckptstructs

COUNT, SHAPE = 32, (2048, 2048)


def extra_memory(work):
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.002):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    work()
    done.set()
    return (max(seen) - seen[0]) >> 20


def measure(folder, rank, size):
    import orbax.checkpoint as orbax

    mesh = jax.sharding.Mesh(jax.devices(), "all")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("all"))
    rng, rows = np.random.default_rng(rank), (SHAPE[0] // size, SHAPE[1])
    tree = {
        str(n): jax.make_array_from_callback(
            SHAPE, sharding, lambda _: rng.random(rows, "f4")
        )
        for n in range(COUNT)
    }
    checkpointer = orbax.StandardCheckpointer()

    def save_orbax():
        checkpointer.save(folder / "orbax" / "w", tree)
        checkpointer.wait_until_finished()

    def settle(name):
        sync_global_devices("before")
        if rank == 0:
            shutil.rmtree(folder / name, ignore_errors=True)
            os.sync()
        sync_global_devices("settled")

    def timed(turns, before):
        ended = {
            k: lambda f=f: (f(), sync_global_devices("end")) for k, f in turns.items()
        }
        return medians(ended, 5, before)

    saves = {
        "ours": lambda: ckptstructs.save_weights(tree, folder / "ours" / "w"),
        "orbax": save_orbax,
    }
    loads = {
        "ours": lambda: ckptstructs.load_weights(tree, folder / "ours" / "w"),
        "orbax": lambda: tree.update(
            jax.block_until_ready(checkpointer.restore(folder / "orbax" / "w", tree))
        ),
    }
    memory = [extra_memory(turns["ours"]) for turns in (saves, loads)]
    times = timed(saves, settle), timed(loads, lambda _: settle("nothing"))
    if rank == 0:
        own = folder.glob("ours/w.data-0000[0-7]-*")
        written = sum(file.stat().st_size for file in own) >> 20
        cells = [
            f"{t['ours'] * 1e3:.0f} ms ({t['orbax'] / t['ours']:.1f})" for t in times
        ]
        print(
            f"| {size} | {' | '.join(cells)} | {written} MiB | {memory[0]} / {memory[1]} MiB |"
        )


if __name__ == "__main__" and sys.argv[1:]:
    folder, address, rank, size = *sys.argv[1:3], *map(int, sys.argv[3:])
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        size,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    measure(pathlib.Path(folder).absolute(), rank, size)
elif __name__ == "__main__":
    print("| Processes | Save | Load | Written by one | Its extra memory |", flush=True)
    for size in (1, 2, 4):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        with tempfile.TemporaryDirectory(dir=".") as folder:
            command = [sys.executable, __file__, folder, address]
            for process in [
                subprocess.Popen([*command, str(n), str(size)]) for n in range(size)
            ]:
                process.wait()
