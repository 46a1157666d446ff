"""No failure and no interrupt, at any point, costs a run a step that it should keep."""

import contextlib
import errno
import itertools
import random
import shutil
import sys
import threading
import warnings

import numpy as np
import pytest

import ckptstructs
from ckptstructs import CheckpointManager, load_weights
from ckptstructs.storage import disk, locations
from ckptstructs.storage.local import LocalStore
from tests.support import built, dense

OPTIONS = {"keep": 2, "monitor": "loss", "mode": "min"}
FAILURES = {
    "I/O error": lambda: OSError(errno.EIO, "injected"),
    "no memory": MemoryError,
    "interrupt": KeyboardInterrupt,
}


@pytest.fixture(autouse=True)
def _quick_and_quiet(monkeypatch):
    monkeypatch.setattr(disk, "flush", lambda *_: None)
    warnings.simplefilter("ignore", ckptstructs.CheckpointWarning)


class Faults:
    """Wraps real stores and all that they hand out, and fails their `left`-th operation."""

    def __init__(self, monkeypatch):
        self.left, self.failure, self.operations = -1, None, []
        monkeypatch.setattr(
            locations, "store_of", lambda p: self.wrap(LocalStore(p.parent))
        )

    def wrap(self, thing):
        faults = self

        class Wrapped:
            def __getattr__(self, name):
                found = getattr(thing, name)
                is_operation = callable(found) and name != "close"
                return (
                    (lambda *a, **k: faults.call(found, *a, **k))
                    if is_operation
                    else found
                )

            def __enter__(self):
                return faults.wrap(thing.__enter__())

            def __exit__(self, *raised):
                return thing.__exit__(*raised)

        if isinstance(thing, dict):
            return {name: self.wrap(file) for name, file in thing.items()}
        return thing if isinstance(thing, list | int | None) else Wrapped()

    def call(self, operation, *arguments, **options):
        self.operations.append(operation.__name__)
        self.left -= 1
        if self.left == -1:
            raise self.failure()
        return self.wrap(operation(*arguments, **options))


class Trainer:
    """Runs commands, beside a plain model of the steps that must be there."""

    def __init__(self, folder, layer):
        self.folder, self.layer = folder, layer
        self.good = {}  # The loss of each finite step that was acknowledged.
        self.aside, self.unsure, self.step = set(), {}, 0
        self.reopen()

    def reopen(self):
        self.manager = CheckpointManager(self.layer, self.folder, **OPTIONS)

    def save(self, loss, wait):
        self.step += 1
        self.layer.bias.assign(np.full(3, self.step if loss else np.nan, "float32"))
        self.unsure |= {self.step: loss} if loss else {}
        self.manager.save(self.step, {"loss": loss}, wait=wait)
        self.manager.wait()
        if loss:
            self.good[self.step] = self.unsure.pop(self.step)

    def restore(self):
        step = self.manager.restore()
        assert not self.good or self.layer.bias.numpy()[0] == step >= max(self.good)

    def rewind(self):
        if len(kept := self.kept()) > 1:
            later = {step for step in kept if step > min(kept)}
            self.aside |= later
            self.unsure |= {step: self.good[step] for step in later}
            self.good = {min(kept): self.good[min(kept)]}
            self.manager.rewind(min(kept))

    def kept(self):
        """A step counts if it is there, though its save or a rewind has failed."""
        losses = self.good | {s: n for s, n in self.unsure.items() if self.find(s, "")}
        best = sorted(losses, key=lambda step: (losses[step], step))[:1]
        return {*sorted(losses)[-2:], *best} & self.good.keys()

    def find(self, step, below="**/"):
        return next(self.folder.glob(f"{below}ckptstructs-{step}.index"), None)

    def check(self):
        for step in self.kept():
            self.manager.restore(step)
            assert self.layer.bias.numpy().tolist() == [step] * 3
        for step in self.aside:
            if self.manager.steps.count(step) or self.find(step, "set-aside/*/"):
                load_weights(self.layer, self.find(step))
                assert self.layer.bias.numpy().tolist() == [step] * 3
            else:  # The rewind failed before it, and later steps have replaced it.
                assert len([s for s in self.manager.steps if s > step]) >= 2


def commands(rng):
    for _ in range(7):
        yield rng.choice(
            [("save", rng.randint(1, 9), rng.random() < 0.7)] * 6
            + [("save", 0, True), ("restore",), ("rewind",), ("reopen",)]
        )


@pytest.mark.parametrize(("seed", "failure"), enumerate([*FAILURES] * 2))
def test_a_store_that_fails_at_each_operation_in_turn(
    seed, failure, memory_folder, monkeypatch
):
    faults, layer = Faults(monkeypatch), built(dense())
    faults.failure, sequence = FAILURES[failure], list(commands(random.Random(seed)))
    for turn in itertools.count():
        trainer, faults.left, raised = (
            Trainer(memory_folder / str(turn), layer),
            turn,
            [],
        )
        for name, *arguments in sequence:
            try:
                getattr(trainer, name)(*arguments)
            except (OSError, MemoryError, KeyboardInterrupt) as error:
                raised.append(error)
        has_failed, faults.left = faults.left < 0, -1
        assert len(raised) <= has_failed
        assert raised or not has_failed or failure == "I/O error"
        trainer.check()
        trainer.save(5, wait=True)
        trainer.restore()
        trainer.check()
        shutil.rmtree(trainer.folder)
        if not has_failed:
            break
    assert turn > 100


@contextlib.contextmanager
def interrupted_at(number, seen):
    """Raises KeyboardInterrupt at the line of ours that is the `number`-th to be new."""
    package = str(ckptstructs.__path__[0])
    parts = tuple(f"{package}/{name}" for name in ("runs", "storage", "formats/run"))
    parts += (f"{package}/formats/bundle/commit",)

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(parts):
            return None
        line = frame.f_code, frame.f_lineno
        if event == "line" and line not in seen:
            seen.add(line)
            if len(seen) == number:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


@pytest.mark.parametrize(
    "command", [("save", 1, True), ("save", 1, False), ("restore",)]
)
def test_an_interrupt_at_each_line(command, memory_folder):
    layer = built(dense())
    for number in itertools.count(1):
        trainer, seen, raised = Trainer(memory_folder / str(number), layer), set(), None
        trainer.save(5, True), trainer.save(6, False)
        try:
            with interrupted_at(number, seen):
                getattr(trainer, command[0])(*command[1:])
        except KeyboardInterrupt as error:
            raised = error  # Its traceback keeps all that was under way alive.
        assert bool(raised) == (len(seen) == number), "an interrupt was swallowed"
        trainer.save(7, False)
        trainer.check()
        for step in trainer.manager.steps:
            trainer.manager.restore(step)
            assert layer.bias.numpy().tolist() == [step] * 3
        if not raised:
            break
    assert number > 50


def test_a_save_lists_the_folder_once_however_many_steps_it_keeps(
    memory_folder, monkeypatch
):
    faults, costs = Faults(monkeypatch), []
    manager = CheckpointManager({"step": 0}, memory_folder, keep=None, keep_every=1)
    for step in range(30):
        faults.operations = []
        manager.save(step)
        costs.append(sorted(faults.operations))

    assert costs[2] == costs[-1]
    assert costs[-1].count("names") == 1


def test_an_evaluator_gets_a_step_whenever_the_trainer_prunes(
    memory_folder, monkeypatch
):
    faults, saved, loaded = Faults(monkeypatch), {"step": 0}, {"step": -1}
    trainer = CheckpointManager(saved, memory_folder, keep=1)
    evaluator = CheckpointManager(loaded, memory_folder)
    trainer.save(0)

    def call(operation, *arguments, **options):
        if threading.current_thread() is threading.main_thread():
            faults.left -= 1
            if faults.left == -1:
                saved["step"] += 1
                thread = threading.Thread(target=trainer.save, args=[saved["step"]])
                thread.start(), thread.join()
        return faults.wrap(operation(*arguments, **options))

    faults.call = call
    for turn in itertools.count():
        faults.left = turn
        assert evaluator.restore() == loaded["step"] >= saved["step"] - 1
        if faults.left >= 0:
            break
    assert saved["step"] == turn > 5
