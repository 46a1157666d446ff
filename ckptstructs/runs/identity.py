"""What makes a run the run that it is, and what to do with a folder of another."""

import contextlib
import platform
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from ckptstructs import __version__, errors
from ckptstructs.adapters import workers
from ckptstructs.adapters.jax import settings as optax_settings
from ckptstructs.adapters.keras import settings as keras_settings
from ckptstructs.adapters.keras.classes import is_optimizer as is_of_keras
from ckptstructs.adapters.keras.optimizer_nodes import OPTIMIZERS
from ckptstructs.adapters.torch import settings as torch_settings
from ckptstructs.adapters.torch.trainers import TRAINERS
from ckptstructs.distributed.teams import Rendezvous
from ckptstructs.errors import (
    ArgumentError,
    CheckpointError,
    CorruptCheckpointError,
    LoadReport,
    MismatchError,
)
from ckptstructs.formats.run_folder import Folder, record_in, settings_in
from ckptstructs.formats.run_records import Settings
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import lookup
from ckptstructs.graph.lookup import Selector
from ckptstructs.live.walk import Walk
from ckptstructs.runs.differences import Difference, between, described, of_layers

Resume = Literal["same", "always", "never"]
# Loads a step with these paths left out, and with leave to part a scheduler from its optimizer.
Load = Callable[[Sequence[Selector], bool], object]

_LIBRARIES = (
    "numpy",
    "keras",
    "tf_keras",
    "tensorflow",
    "jax",
    "flax",
    "optax",
    "torch",
)
_WAYS_ON = (
    'To go on from its weights and position with the new settings, pass resume="always". '
    'To start afresh and move it to set-aside/, pass resume="never". Or use another folder.'
)


def checked_resume(resume: Any) -> Resume:
    for choice in ("same", "always", "never"):
        if isinstance(resume, str) and resume == choice:
            return choice
    raise ArgumentError(f'resume must be "same", "always" or "never", not {resume!r}.')


class Identity:
    """The settings of this process's run.

    Attributes:
        of_fit: Under `fit`, its layers, loss, batches and data, and the number of the `fit`.
        made_with: By path, the settings that each optimizer and scheduler started with.
        changes: How this run differs from the one that saved the step which it has loaded.
        most_fits: How many earlier fits of its model in its folder this process has seen.
    """

    def __init__(self, config: Any, resume: Resume) -> None:
        self.resume, self._config, self._inherited_config = resume, config, None
        self.of_fit: Settings = {}
        self.made_with: dict[str, Any] = {}
        self.changes: list[Difference] = []
        self.most_fits = 0
        self._trainers: dict[str, Any] = {}

    def look_at(self, live: Walk) -> None:
        """Notes the root's optimizers and schedulers, and the settings of those that are new."""
        nodes = [*live.of(OPTIMIZERS), *live.of(TRAINERS), *live.holders]
        self._trainers = {
            node.path: value
            for node in nodes
            if is_of_keras(value := live.objects[node])
            or torch_settings.is_optimizer(value)
            or torch_settings.is_scheduler(value)
            or optax_settings.is_optimizer(value)
        }
        for path, trainer in self._trainers.items():
            made_with = _settings_of(trainer, at_start=True)
            # A loop that replaces one as it goes is run again with the first.
            if self.made_with.get(path, {}).get("class") != made_with["class"]:
                self.made_with[path] = made_with

    def present(self) -> dict[str, Any]:
        """The settings of each optimizer and scheduler, as training has left them."""
        return {
            path: _settings_of(one, at_start=False)
            for path, one in self._trainers.items()
        }

    def to_record(self, live: Walk) -> Settings:
        self.look_at(live)
        return {
            "config": self._inherited_config if self._config is None else self._config,
            "versions": _versions(),
            "process": _process(),
            "optimizers": {path: self.made_with[path] for path in self._trainers},
            "optimizers_now": self.present(),
            **self.of_fit,
        }

    def inherit_config(self, folder: Folder) -> Settings:
        """A run that is given no config keeps the folder's. Returns all of its settings."""
        theirs = _newest_settings(folder) or {}
        self._inherited_config = theirs.get("config")
        return theirs

    def check(self, folder: Folder, skip: Sequence[Selector]) -> None:
        """Raises unless this run may go on in the folder. Its newest step tells whose it is."""
        if not (theirs := self.inherit_config(folder)) or self.resume == "always":
            return
        if self.of_fit and theirs.get("fit", 0) > self.most_fits:
            raise several_fits_error(folder)
        if found := self._differences(theirs, skip):
            raise MismatchError(
                f"{folder.path} holds another run. Nothing was loaded or saved.\n"
                f"{described(found)}\n{_WAYS_ON}",
                LoadReport(mismatched=[one.path for one in found]),
            )

    def _differences(
        self, theirs: Settings, skip: Sequence[Selector]
    ) -> list[Difference]:
        found: list[Difference] = []
        if self._config is not None and theirs.get("config") is not None:
            found += between(theirs["config"], self._config, ["config"], is_whole=True)
        for path, trainer in self._trainers.items():
            # Outside `fit`, a model is often compiled just to be evaluated.
            if self.of_fit or not is_of_keras(trainer):
                found += self._of_trainer(path, theirs)
        found = [one for one in found if not _is_skipped(one.path, skip)]
        names = ["loss", "loss_weights"]
        # Each process has its share of the data.
        if theirs.get("process") == _process():
            names += ["batches", "data"]
        ours = {name: self.of_fit[name] for name in names if name in self.of_fit}
        layers = theirs.get("layers", {}), self.of_fit.get("layers", {})
        is_same_keras = _at(theirs, ["versions", "keras"]) == _versions().get("keras")
        found += of_layers(*layers, is_same_keras=is_same_keras)
        return [*found, *between(theirs, ours)]

    def _of_trainer(self, path: str, theirs: Settings) -> Iterator[Difference]:
        """A script may have loaded the step's rate before we saw it, so that is no change."""
        start = theirs.get("optimizers", {}).get(path, {})
        now = theirs.get("optimizers_now", {}).get(path, {})
        for one in between(start, self.made_with[path], [path]):
            if _at(now, one.keys[1:]) != one.here:
                yield one

    def load(
        self,
        file: WeightsFile,
        rendezvous: Rendezvous,
        skip: Sequence[Selector],
        load: Load,
    ) -> None:
        """Loads a step, but keeps the settings that are not those of its run."""
        theirs = settings_in(file) or {}
        found = rendezvous.tell(
            self._differences(theirs, skip) if rendezvous.is_chief else None
        )
        self.changes = [Difference(*one) for one in found]
        if not (self.changes or self.resume == "always"):
            load(skip, False)
            self._take_over(
                theirs, [p for p in self._trainers if not _is_skipped(p, skip)]
            )
            return
        changed = {
            path: [one.keys[1] for one in self._of_trainer(path, theirs)]
            for path in self._trainers
            if not _is_skipped(path, skip)
        }
        # With no record of a trainer, any of its settings may be new.
        unknown = [p for p in changed if p not in theirs.get("optimizers", {})]
        changed |= {path: ["learning_rate"] for path in unknown}
        kept = [*skip, *self._new_settings_in_variables(file, changed)]
        try:
            load(kept, False)
        except MismatchError as error:
            suspects = [path for path in changed if changed[path] or self.changes]
            if not (unfit := _unfit(suspects, error.report)):
                raise
            errors.warn(
                f"The saved state of {errors.shortened(unfit)} does not fit its new "
                "settings, so it starts afresh."
            )
            load([*skip, *unfit, *(p for p in kept if not _is_under(p, unfit))], True)
        self._new_settings_of_torch(theirs, changed)
        self._take_over(theirs, [path for path in changed if not changed[path]])

    def _take_over(self, theirs: Settings, paths: Iterable[str]) -> None:
        """Notes that these trainers go on as the step's, and so started as those did."""
        recorded = theirs.get("optimizers", {})
        for path in filter(recorded.__contains__, paths):
            self.made_with[path] = {**self.made_with[path], **recorded[path]}

    def _new_settings_in_variables(
        self, file: WeightsFile, changed: dict[str, list[str]]
    ) -> Iterator[str]:
        """The paths of the new settings that are variables, which a load would overwrite."""
        saved = file.graph().root
        for path, names in changed.items():
            if optax_settings.is_optimizer(self._trainers[path]):
                known = filter(self.made_with[path].__contains__, names)
                yield from (
                    f"{path}/{optax_settings.SETTINGS}/{name}" for name in known
                )
            if not is_of_keras(self._trainers[path]) or not lookup.find(saved, path):
                continue
            for name in dict.fromkeys(["learning_rate"] if "class" in names else names):
                is_variable_here = name == "learning_rate" and isinstance(
                    self.made_with[path].get(name), float
                )
                if is_variable_here or lookup.find(saved, f"{path}/{name}"):
                    yield f"{path}/{name}"

    def _new_settings_of_torch(
        self, theirs: Settings, changed: dict[str, list[str]]
    ) -> None:
        trainers, now = self._trainers, theirs.get("optimizers_now", {})
        for path in changed:
            if not torch_settings.is_optimizer(optimizer := trainers[path]):
                continue
            own = [
                other
                for other in changed
                if torch_settings.is_scheduler(trainers[other])
                and trainers[other].optimizer.param_groups is optimizer.param_groups
            ]
            start = _at(theirs, ["optimizers", path, "groups"])
            had_schedule = _at(now, [path, "groups", "0", "initial_lr"]) is not None
            has_one = (
                _at(self.made_with[path], ["groups", "0", "initial_lr"]) is not None
            )
            if had_schedule and not (own or has_one):
                changed[path], start = [*changed[path], "lr"], None
            if not any(changed[one] for one in (path, *own)):
                continue

            def is_unchanged(
                group: int, name: str, path: str = path, start: Any = start
            ) -> bool:
                there = _at(start, [str(group), name])
                if there is None:
                    return name not in changed[path] and start is not None
                return bool(
                    there == _at(self.made_with[path], ["groups", str(group), name])
                )

            positions = {
                trainers[p]: _at(now, [p, torch_settings.POSITION]) for p in own
            }
            torch_settings.put_new_settings_back(optimizer, positions, is_unchanged)


def _settings_of(trainer: Any, *, at_start: bool) -> dict[str, Any]:
    if is_of_keras(trainer):
        return keras_settings.of_optimizer(trainer)
    library = optax_settings if optax_settings.is_optimizer(trainer) else torch_settings
    found: dict[str, Any] = (library.made_with if at_start else library.present)(
        trainer
    )
    return found


def several_fits_error(folder: Folder) -> CheckpointError:
    return CheckpointError(
        f"{folder.path} was saved by several calls of fit, and a script that is run again "
        "cannot tell how far it had come. Use a folder for each fit. To go on from the "
        'newest step with just one fit, pass resume="always". To start afresh, pass '
        'resume="never".'
    )


def refuse_foreign(folder: Folder) -> None:
    """Raises if a folder with no steps has another tool's, beside which a run would start over."""
    # What appears once a `fit` has begun there is that run's own.
    if (found := folder.foreign_checkpoints()) and not folder.start_note():
        name = found[-1].removesuffix(".index")
        raise CheckpointError(
            f"{folder.path} holds no step of this run, but checkpoints that something else "
            f"wrote: {errors.shortened(found)}. To start from one, call load_weights(root, "
            f"{str(folder.path / name)!r}) and give the run a new folder. To start afresh "
            'and move them to set-aside/, pass resume="never".'
        )


def _newest_settings(folder: Folder) -> Settings | None:
    for step in reversed(folder.listing()):
        with (
            contextlib.suppress(FileNotFoundError, CorruptCheckpointError),
            folder.opened(step) as file,
        ):
            if record_in(file):
                return settings_in(file)
    return None


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "ckptstructs": __version__}
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            found[name] = str(version)
    return found


def _process() -> list[int]:
    job = workers.job()
    return [job.rank, job.size] if job else [0, 1]


def _at(value: Any, keys: Iterable[str]) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _is_under(path: Selector, others: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{other.strip('/')}/") for other in others)


def _is_skipped(path: str, skip: Sequence[Selector]) -> bool:
    names = path.split("/")
    above = ["/".join(names[: count + 1]) for count in range(len(names))]
    return any(
        _is_under(path, [one])
        if isinstance(one, str)
        else any(map(one.fullmatch, above))
        for one in skip
    )


def _unfit(trainers: list[str], report: LoadReport) -> list[str]:
    """The trainers that a load failed for, if it failed for nothing else."""
    faults = [*report.missing, *report.unused, *report.mismatched]
    if not all(_is_under(fault, trainers) for fault in faults):
        return []
    return [path for path in trainers if any(_is_under(f, [path]) for f in faults)]
