"""The golden files of plain torch and JAX: `python -m tests.goldens.loops VERSION`.

A new root has other values for each `seed`, and those of seed 0 are in the files.
"""

import pathlib
import sys

import ckptstructs

FOLDER = pathlib.Path(__file__).parent / "loops"


def torch_run(seed):
    import torch
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
        checkpoint_wrapper,
    )

    from tests.adapters.torch.specimens import Counting

    parts = torch.nn.Sequential(Counting(), torch.nn.BatchNorm1d(6), Counting())
    compiled = torch.compile(parts[0], backend="eager")
    model = torch.nn.DataParallel(
        torch.nn.Sequential(compiled, parts[1], checkpoint_wrapper(parts[2]))
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    for number, tensor in enumerate(parts.parameters()):
        tensor.detach().fill_(seed + number)
        tensor.grad = torch.full_like(tensor, seed + 1)
    optimizer.step()
    parts[0].seen, parts[2].seen = [seed + 1.0], [seed + 2.0]
    return {"model": model, "optimizer": optimizer}


def torch_tensors(seed):
    import torch

    values = torch.eye(2) + seed
    return {
        "sparse": values.to_sparse(),
        "quantized": torch.quantize_per_tensor(values, 0.5, 1, torch.qint8),
    }


def jax_run(seed):
    import jax
    import optax
    from flax import nnx

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    model.kernel[...] = jax.numpy.full((2, 2), seed + 1.0, "float32")
    slots = optax.adam(0.1).init({"w": jax.numpy.zeros(2)})
    return {"model": model, "slots": jax.tree.map(lambda a: a + seed + 2, slots)}


if __name__ == "__main__":
    version = sys.argv[1]
    ckptstructs.CheckpointManager(torch_run(0), FOLDER / f"{version}-torch").save(1)
    ckptstructs.save_weights(jax_run(0), FOLDER / f"{version}-jax")
    if version != "v2":
        ckptstructs.save_weights(torch_tensors(0), FOLDER / f"{version}-tensors")
