"""`ckptstructs info`: what made a checkpoint, and when."""

import argparse
import datetime
import json
from typing import Any

from ckptstructs.cli import output
from ckptstructs.formats.bundle.reader import Reader
from ckptstructs.formats.opening import opened
from ckptstructs.formats.run_folder import record_in, settings_in, step_of
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import paths
from ckptstructs.graph.nodes import OptimizerNode
from ckptstructs.graph.traversal import reachable
from ckptstructs.storage import locations


def run(options: argparse.Namespace) -> int:
    with opened(options.path, options.step) as file:
        found = _described(file)
    if options.json:
        output.print_json(found)
    else:
        rows = [row for name, value in found.items() for row in _rows(name, value)]
        output.show(output.table(["", ""], rows, left=2))
    return 0


def _described(file: WeightsFile) -> dict[str, Any]:
    """What a file does not record is None, or empty."""
    record = (record_in(file) if isinstance(file, Reader) else None) or {}
    settings, graph = settings_in(file) or {}, file.graph()
    optimizers = settings.get("optimizers") or {
        node.path: {"class": node.algorithm}
        for node in reachable(graph.root)
        if isinstance(node, OptimizerNode) and node.algorithm
    }
    return {
        "checkpoint": file.name,
        "format": file.format_name,
        "format_version": graph.version or None,
        "step": step_of(file.name),
        "epoch": record.get("progress", {}).get("epoch"),
        "time": _time_of(file, record.get("time")),
        "metrics": record.get("metrics", {}),
        "config": settings.get("config"),
        "optimizer": optimizers,
        "loss": settings.get("loss"),
        "versions": settings.get("versions", {}),
    }


def _time_of(file: WeightsFile, seconds: float | None) -> str | None:
    """When it was saved, or else when its file was last written."""
    location = locations.resolve(file.name)
    if seconds is None:
        stats = locations.store_of(location).stats()
        if not (
            stat := stats.get(f"{location.name}.index") or stats.get(location.name)
        ):
            return None
        seconds = stat.modified
    saved = datetime.datetime.fromtimestamp(seconds).astimezone()
    return saved.isoformat(timespec="seconds")


def _rows(name: str, value: Any) -> list[list[str]]:
    if value is None or value == {}:
        return []
    lines = [_text(value)]
    if isinstance(value, dict):
        lines = [f"{key}: {_text(inner)}" for key, inner in value.items()]
    headings = [name.replace("_", " "), *[""] * (len(lines) - 1)]
    return [[h, paths.printable(line)] for h, line in zip(headings, lines, strict=True)]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
