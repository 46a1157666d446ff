"""Whatever its bytes, a file opens or is refused. `FUZZ_ROUNDS=100000` runs it at length.

Checksums would catch nearly every change, so they are made right again after it.
"""

import contextlib
import os
import random
import shutil
import struct
import warnings

import numpy as np
import pytest

from ckptstructs import CheckpointError, dot_graph_from_checkpoint, load_weights
from ckptstructs.formats import catalog
from ckptstructs.formats.bundle import wire
from ckptstructs.formats.opening import opened
from tests.formats.bundles import index_of, read, rows_of, write, write_rows
from tests.goldens.specimen import FOLDER, new_run
from tests.optional import tf
from tests.support import OLD_CHECKPOINTS

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))
OURS = FOLDER / "keras3" / "v1-own"
OLD = OLD_CHECKPOINTS / "k2_training_state" / "ckpt"
GRAPH, NOTES = "_CHECKPOINTABLE_OBJECT_GRAPH", "_CKPTSTRUCTS_NOTES"
ODD = [
    b"\0",
    b"\x7f",
    b"\x80",
    b"\xff" * 9 + b"\x01",
    b"\xff\xff\xff\xff\x0f",
    b"-1",
    b"[]",
]


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 1, 2, 5])):
        at, other = (chance.randrange(len(data) + 1) for _ in range(2))
        new = chance.choice(
            [
                chance.randbytes(1),
                bytes([chance.randrange(60)]),
                data[other : other + 4],
                chance.choice(ODD),
            ]
        )
        data[at : at + chance.choice([len(new)] * 6 + [0, 9])] = new
    return bytes(data)


def opens(path):
    try:
        with opened(path) as file:
            catalog.tensors_in(file)
        read(path)
    except CheckpointError:
        return False
    return True


@pytest.fixture(params=["ours", "old", "sliced"])
def specimen(request, path):
    if request.param == "sliced":
        tf.raw_ops.SaveV2(
            prefix=str(path),
            tensor_names=["a", "a", "b"],
            shape_and_slices=["4 2 0,3:-", "4 2 3,1:-", ""],
            tensors=[np.ones((3, 2)), np.ones((1, 2)), ["x", "yz"]],
        )
        return path
    source = OURS if request.param == "ours" else OLD
    for file in source.parent.glob(f"{source.name}.*"):
        shutil.copy(file, f"{path}{file.name.removeprefix(source.name)}")
    return path


def test_the_rows_of_the_index(specimen):
    rows, chance, outcomes = rows_of(specimen), random.Random(0), set()
    for _ in range(ROUNDS):
        changed, key = dict(rows), chance.choice(list(rows))
        if chance.random() < 0.2:
            changed[mutated(key, chance)] = changed.pop(key)
        else:
            changed[key] = mutated(rows[key], chance)
        write_rows(specimen, changed)
        outcomes.add(opens(specimen))

    assert outcomes == {True, False}


def test_the_blocks_of_the_index(specimen):
    intact, chance, outcomes = index_of(specimen).read_bytes(), random.Random(0), set()
    end_of_block = wire.read_varint(intact[-48:], 0)[0] - 4
    for _ in range(ROUNDS):
        block = mutated(intact[:end_of_block], chance)[:end_of_block].ljust(
            end_of_block
        )
        rest = intact[end_of_block + 4 :]
        rest = mutated(rest, chance) if chance.random() < 0.2 else rest
        checksum = struct.pack("<I", wire.masked(wire.crc(block)))
        index_of(specimen).write_bytes(block + checksum + rest)
        outcomes.add(opens(specimen))

    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("source", "key"), [(OURS, GRAPH), (OURS, NOTES), (OLD, GRAPH)]
)
def test_the_graph_and_the_notes(source, key, path):
    arrays, chance, outcomes = read(source), random.Random(0), set()
    root = new_run() if source == OURS else new_run()["model"]
    for _ in range(ROUNDS):
        text = np.array(mutated(arrays[key].item(), chance), object)
        write(path, arrays | {key: text})
        outcomes.add(is_open := opens(path))
        with contextlib.suppress(CheckpointError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if is_open:
                dot_graph_from_checkpoint(path)
                load_weights(root, path, allow_missing=True, allow_unused=True)

    assert outcomes == {True, False}
