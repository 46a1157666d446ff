"""What a failure or an interrupt leaves, at each point of a small load and a large one."""

import contextlib
import errno
import gc
import itertools
import mmap
import os
import signal
import sys

import numpy as np
import pytest

from ckptstructs import CorruptCheckpointError, load_weights, save_weights, threads
from ckptstructs.checkpoint import apply, memory
from ckptstructs.checkpoint.receiving import Batch
from ckptstructs.graph.nodes import VariableNode
from tests.support import (
    BACKEND,
    Variable,
    assert_same,
    dense,
    keras,
    moved,
    randomised,
    values,
)

pytestmark = pytest.mark.stack


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(threads, "BATCH_BYTES", 1)


@pytest.fixture
def large(monkeypatch):
    """Makes every load count as over the limit for an undo."""
    monkeypatch.setattr(apply, "UNDONE_UP_TO_BYTES", 0)


def root():
    return randomised({key: dense() for key in "abc"})


def outcomes(path, monkeypatch, action):
    """Loads once for each read, with `action` before that read.

    Yields what was raised, and whether the root is then "old", "new" or "mixed".
    """
    source, target, preadv = root(), root(), os.preadv
    save_weights(source, path)
    for position in itertools.count():
        before, calls = values(randomised(target)), itertools.count()

        def read(*arguments, calls=calls, position=position):
            if next(calls) == position:
                action()
            return preadv(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, "preadv", read)
            try:
                load_weights(target, path)
            except BaseException as error:
                is_old, is_new = (
                    not moved(before, target),
                    not moved(values(source), target),
                )
                yield error, "old" if is_old else "new" if is_new else "mixed"
                continue
        assert next(calls) == position, "a failure was swallowed"
        return


def raising(kind, *arguments):
    def action():
        raise kind(*arguments)

    return action


def control_c():
    signal.raise_signal(signal.SIGINT)


FAILURES = {
    OSError: raising(OSError, errno.EIO, "injected"),
    MemoryError: raising(MemoryError),
    KeyboardInterrupt: control_c,
}


@pytest.mark.parametrize("kind", FAILURES)
def test_a_small_load_is_undone(kind, path, monkeypatch):
    found = outcomes(path, monkeypatch, FAILURES[kind])

    assert {(type(error), state) for error, state in found} == {(kind, "old")}


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("action", [control_c, raising(KeyboardInterrupt)])
def test_an_interrupt_lets_a_large_load_finish(action, path, monkeypatch):
    found = {
        (type(error), state) for error, state in outcomes(path, monkeypatch, action)
    }

    assert found == {(KeyboardInterrupt, "old"), (KeyboardInterrupt, "new")}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("kind", [OSError, MemoryError])
def test_a_large_load_says_if_it_is_partly_done(kind, path, monkeypatch):
    found = list(outcomes(path, monkeypatch, FAILURES[kind]))

    assert {type(error) for error, _ in found} == {kind}
    assert {state for _, state in found} == {"old", "mixed"}
    assert all("partly done" in str(error) for error, state in found if state != "old")


@pytest.mark.usefixtures("large")
def test_a_large_load_checks_everything_first(path):
    save_weights(root(), path)
    [data], target = path.parent.glob("*.data*"), root()
    intact, before = data.read_bytes(), values(target)
    for at in range(0, 3 * 48, 6):
        data.write_bytes(intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :])

        with pytest.raises(CorruptCheckpointError):
            load_weights(target, path)
        assert_same(before, target)


@pytest.fixture
def overwritten_between_the_passes(path, monkeypatch):
    real = apply.Loading.apply

    def overwrite_and_apply(*arguments):
        [data] = path.parent.glob("*.data*")
        with data.open("r+b") as file:
            file.write(bytes(3 * 48))
        real(*arguments)

    monkeypatch.setattr(apply.Loading, "apply", overwrite_and_apply)


@pytest.mark.usefixtures("large", "overwritten_between_the_passes")
def test_bytes_that_change_between_the_passes_are_not_called_damage(path):
    save_weights(root(), path)

    with pytest.raises(OSError, match=r"partly done.*other bytes than the first"):
        load_weights(root(), path)


@pytest.mark.usefixtures("overwritten_between_the_passes")
def test_a_small_load_reads_once_unless_it_fills_variables_in_place(path):
    source, target = root(), root()
    save_weights(source, path)
    expected, outcome = values(source), contextlib.nullcontext()
    if BACKEND == "torch" and target["a"].kernel.value.is_cpu:
        expected, outcome = values(target), pytest.raises(OSError, match="other bytes")

    with outcome:
        load_weights(target, path)

    assert_same(expected, target)


@pytest.mark.parametrize("limit", [0, 1 << 20])
def test_one_stored_tensor_gives_each_variable_memory_of_its_own(
    limit, path, monkeypatch
):
    monkeypatch.setattr(threads, "BATCH_BYTES", 1 << 20)
    monkeypatch.setattr(apply, "UNDONE_UP_TO_BYTES", limit)
    shared = np.arange(3.0)
    variable = Variable(shared, dtype="float32")
    save_weights(dict.fromkeys("abc", variable), path)
    target = {key: np.zeros(3, kind) for key, kind in zip("abc", "dff", strict=True)}

    load_weights(target, path)

    assert all((array == shared).all() for array in target.values())
    assert not np.shares_memory(target["b"], target["c"])


class Refusing(keras.layers.Dense):
    def finalize_state(self):
        raise ValueError("the user's code")


def refusing_variable():
    variable = Variable(np.ones(3, "float32"))
    raw = variable if BACKEND != "tensorflow" else getattr(variable, "_value", variable)
    fails = raising(ValueError, "the user's code")
    arm = lambda: setattr(  # noqa: E731
        raw, "__class__", type("Own", (type(raw),), {"assign": lambda *_: fails()})
    )
    return variable, arm


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("culprit", ["layer", "variable"])
def test_a_users_code_goes_first_and_is_undone(culprit, path):
    def make():
        variable, arm = refusing_variable()
        last = Refusing(3) if culprit == "layer" else variable
        return randomised(root() | {"z": last}), arm

    save_weights(make()[0], path)
    target, arm = make()
    before = values(target)
    arm()

    with pytest.raises(ValueError, match="the user's code"):
        load_weights(target, path)
    assert_same(before, target)


@pytest.mark.parametrize("limit", [0, 1 << 20])
def test_control_c_at_any_line_leaves_the_old_or_the_new(limit, path, monkeypatch):
    monkeypatch.setattr(apply, "UNDONE_UP_TO_BYTES", limit)
    source, target, states = root(), root(), set()
    save_weights(source, path)
    watched = (
        "apply.py",
        "receiving.py",
        "interrupts.py",
        "eager.py",
        "tensors.py",
        "jax/arrays.py",
    )
    for position in itertools.count(0, 3):
        before, lines = values(randomised(target)), itertools.count()

        def trace(frame, event, _, lines=lines, position=position):
            name = frame.f_code.co_filename
            if "ckptstructs" not in name or not name.endswith(watched):
                return None
            if event == "line" and next(lines) == position:
                control_c()
            return trace

        sys.settrace(trace)
        try:
            load_weights(target, path)
            break
        except KeyboardInterrupt:
            states.add((not moved(before, target), not moved(values(source), target)))
        finally:
            sys.settrace(None)

    assert next(lines) <= position, "an interrupt was swallowed"
    assert states == {(True, False), (False, True)}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_load_in_any_mode_is_undone(mode, path, monkeypatch):
    layers = [dense(), dense()]
    for layer in layers:
        layer.build((None, 3))
        mode.randomise(layer)
    save_weights(layers[0], path)
    before, real, calls = mode.values(layers[1]), Batch.assign, []

    def assign_and_fail(*arguments):
        calls.append(real(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(Batch, "assign", assign_and_fail)

    with pytest.raises(KeyboardInterrupt):
        load_weights(layers[1], path)
    assert calls
    assert_same(before, mode.values(layers[1]))


@pytest.mark.usefixtures("large")
def test_a_write_through_a_mapping_between_the_passes_is_seen(path, monkeypatch):
    """Such a write leaves the file's times alone, and its bytes in the page cache."""
    save_weights({key: np.ones(1 << 17) for key in "abcde"}, path)
    [data], real = path.parent.glob("*.data*"), apply.Loading.apply
    with data.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        middle = len(mapped) // 2
        mapped[middle] = mapped[middle]

        def second_pass(*arguments):
            mapped[middle] ^= 1
            real(*arguments)

        monkeypatch.setattr(apply.Loading, "apply", second_pass)
        with pytest.raises(OSError, match="other bytes than the first"):
            load_weights({key: np.zeros(1 << 17) for key in "abcde"}, path)


def test_a_load_leaves_no_nodes_to_the_cycle_collector(path):
    save_weights(target := root(), path)
    gc.collect()
    with memory.collector_paused():
        load_weights(target, path)

        assert not [o for o in gc.get_objects(0) if type(o) is VariableNode]
