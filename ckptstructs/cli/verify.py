"""`ckptstructs verify`: reads every tensor against its checksum."""

import argparse
import contextlib
from typing import Any

from rich.text import Text

from ckptstructs.cli import history, numbers, output
from ckptstructs.errors import ArgumentError, CorruptCheckpointError
from ckptstructs.formats import catalog
from ckptstructs.formats.bundle import prefixes
from ckptstructs.formats.opening import open_newest
from ckptstructs.formats.run_choice import Step
from ckptstructs.formats.run_folder import step_of
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import paths
from ckptstructs.graph.dtypes import Sort
from ckptstructs.storage import locations


def run(options: argparse.Namespace) -> int:
    if options.all and options.step is not None:
        raise ArgumentError("--all checks every step, so leave out --step.")
    if options.all:
        folder, records = history.steps_in(options.path)
        reports = [
            _report(str(folder.prefix(step)), options.finite) for step in records
        ]
    else:
        reports = [_report(options.path, options.finite, options.step)]
    is_fine = all(report["ok"] for report in reports)
    if options.json:
        output.print_json(
            {"ok": is_fine, "steps": reports} if options.all else reports[0]
        )
    for report in () if options.json else reports:
        output.show_step(report["step"], options.path)
        _show(report, options)
    return int(not is_fine)


def _report(path: str, finite: bool, step: Step = None) -> dict[str, Any]:
    found: dict[str, Any] = {
        "step": step if isinstance(step, int) else step_of(path),
        "tensors": 0,
        "damaged": [],
        "not_finite": [],
    }
    try:
        if prefix := step is None and prefixes.prefix_at(locations.resolve(path)):
            found["step"] = step_of(str(prefix))
        with contextlib.closing(open_newest(prefix or path, step)) as file:
            found["step"] = step_of(file.name)
            found |= {"format": file.format_name, "checksums": file.has_checksums}
            _check(file, found, finite=finite)
    except CorruptCheckpointError as error:
        found["damaged"].append({"path": None, "reason": str(error)})
    return {"ok": not (found["damaged"] or found["not_finite"]), **found}


def _show(found: dict[str, Any], options: argparse.Namespace) -> None:
    damaged, not_finite, is_fine = found["damaged"], found["not_finite"], found["ok"]
    rows = [
        (Text("damaged", "red"), e["path"] or paths.printable(e["reason"]), "")
        for e in damaged
    ]
    rows += [
        (
            Text("not finite", "yellow"),
            e["path"],
            f"{e['nans']:,} NaN, {e['infinities']:,} infinite",
        )
        for e in not_finite
    ]
    fine = "all intact" if found.get("checksums") else "all readable"
    counts = f"{len(damaged):,} damaged"
    if options.finite:
        fine += " and finite"
        counts += f", {len(not_finite):,} not finite"
    summary = []
    if found["tensors"]:
        tensors = output.counted(found["tensors"], "tensor")
        summary.append(f"{tensors}: {fine if is_fine else counts}")
    if found.get("checksums") is False:
        summary.append(
            f"{found['format']} has no checksums, so a changed value would go unnoticed."
        )
    output.show_rows(rows, *summary)


def _check(file: WeightsFile, found: dict[str, Any], *, finite: bool) -> None:
    file.check_whole()
    names = {key: paths.of_key(key) for key in sorted(file.tensors)}
    try:
        names |= {tensor.key: tensor.path for tensor in catalog.tensors_in(file)}
    except CorruptCheckpointError as error:  # The tensors can still be checked, by key.
        found["damaged"].append({"path": None, "reason": str(error)})
    found["tensors"] = sum(
        not (catalog.is_description(key) or key in file.descriptions) for key in names
    )
    keys, sizes = list(names), [file.tensors[key].size for key in names]
    for key in output.with_progress(file.in_turn(keys), sizes, "Verifying"):
        try:
            counts = _not_finite(file, key, finite=finite)
        except CorruptCheckpointError as error:
            if str(error) not in (entry["reason"] for entry in found["damaged"][:1]):
                found["damaged"].append({"path": names[key], "reason": str(error)})
            continue
        if any(counts.values()):
            found["not_finite"].append({"path": names[key], **counts})


def _not_finite(file: WeightsFile, key: str, *, finite: bool) -> dict[str, int]:
    if not (finite and file.tensors[key].dtype.sort in (Sort.FLOAT, Sort.COMPLEX)):
        file.check([key])
        return {}
    statistics = numbers.statistics(file.read(key))
    return {name: statistics[name] for name in ("nans", "infinities")}
