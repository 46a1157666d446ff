"""DDP and FSDP2 in real processes on loopback, with no Keras."""

import random

import pytest

from ckptstructs import CheckpointManager, CheckpointWarning
from tests.support import needs_torch, run_python

pytestmark = needs_torch


def run(job, folder, size):
    folder.mkdir(exist_ok=True)
    module, loopback = "tests.distributed.torch_jobs", {"GLOO_SOCKET_IFNAME": "lo"}
    assert run_python("-m", module, job, folder, size, env=loopback).endswith("done\n")


def test_fsdp_goes_between_one_two_and_four_processes(tmp_path):
    for job, size in [
        ("save", 1),
        ("save", 2),
        ("save_and_load", 4),
        ("load", 2),
        ("load", 1),
    ]:
        run(job, tmp_path / "files", size)


def test_data_parallel(tmp_path):
    import torch

    run("data_parallel", tmp_path / "files", 2)
    run("by_others", tmp_path / "files", 3)

    root = {"model": torch.nn.Linear(2, 2), "rng": random.Random()}
    with pytest.warns(
        CheckpointWarning, match="own rng, and now gets that of the first"
    ):
        CheckpointManager(root, tmp_path / "files/run").restore()
    assert root["rng"].random() == random.Random(0).random()
