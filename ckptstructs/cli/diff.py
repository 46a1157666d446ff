"""`ckptstructs diff`: what differs between two checkpoints."""

import argparse
import math
from typing import Any

from rich.text import Text

from ckptstructs.cli import numbers, output
from ckptstructs.errors import ArgumentError
from ckptstructs.formats import catalog
from ckptstructs.formats.catalog import Tensor
from ckptstructs.formats.opening import opened, run_at
from ckptstructs.formats.run_choice import Step
from ckptstructs.graph.dtypes import Sort

_COLOURS = {
    "added": "green",
    "removed": "red",
    "reshaped": "magenta",
    "changed": "yellow",
}


def _steps(options: argparse.Namespace) -> list[Step]:
    """The step for each side. One `--step` is for each side that is a run's folder."""
    steps: list[Step] = options.step or [None]
    if len(steps) > 2:
        raise ArgumentError("--step can be given once, or once for each of A and B.")
    if len(steps) == 2 or steps == [None]:
        return [steps[0], steps[-1]]
    are_runs = [bool(run_at(path)) for path in (options.a, options.b)]
    return [steps[0] if is_run or not any(are_runs) else None for is_run in are_runs]


def run(options: argparse.Namespace) -> int:
    found: dict[str, list[dict[str, Any]]] = {kind: [] for kind in _COLOURS}
    same = 0
    step_a, step_b = _steps(options)
    with opened(options.a, step_a) as file_a, opened(options.b, step_b) as file_b:
        for file in (file_a, file_b):
            file.check_whole()
        old, new = (
            {t.identity: t for t in catalog.tensors_in(f)} for f in (file_a, file_b)
        )
        found["added"] = [_described(t) for key, t in new.items() if key not in old]
        found["removed"] = [_described(t) for key, t in old.items() if key not in new]
        pairs = [(tensor, new[key]) for key, tensor in old.items() if key in new]
        turns = zip(
            pairs,
            file_a.in_turn([a.key for a, _ in pairs]),
            file_b.in_turn([b.key for _, b in pairs]),
            strict=True,
        )
        sizes = [a.size for a, _ in pairs]
        for (a, b), _, _ in output.with_progress(turns, sizes, "Comparing"):
            if a.shape != b.shape:
                found["reshaped"].append(
                    {"path": a.path, "a": list(a.shape), "b": list(b.shape)}
                )
                continue
            count, largest = numbers.difference(
                numbers.read(file_a, a),
                numbers.read(file_b, b),
                options.atol,
                options.rtol,
            )
            if count or a.dtype != b.dtype:
                found["changed"].append(_change(a, b, count, largest))
            elif a.dtype.sort is not Sort.OPAQUE:
                same += 1
        opaque = len(pairs) - same - len(found["reshaped"]) - len(found["changed"])
        bases, others = map(catalog.frozen_in, (file_a, file_b))
        found["changed"] += [
            {"path": node.path, "frozen": True}
            for key, node in bases.items()
            if key in others and node.checksum != others[key].checksum
        ]
    differing = sum(map(len, found.values()))
    if options.json:
        output.print_json({**found, "same": same, "not_compared": opaque})
        return int(differing > 0)
    rows = [
        (Text(kind, _COLOURS[kind]), entry["path"], _detail(kind, entry))
        for kind, entries in found.items()
        for entry in entries
    ]
    counts = [f"{len(entries):,} {kind}" for kind, entries in found.items() if entries]
    counts.append(f"{same:,} the same")
    if opaque:
        counts.append(f"{opaque:,} opaque and not compared")
    output.show_rows(rows, ", ".join(counts))
    return int(differing > 0)


def _described(tensor: Tensor) -> dict[str, Any]:
    return {
        "path": tensor.path,
        "shape": list(tensor.shape),
        "dtype": tensor.dtype.name,
    }


def _change(a: Tensor, b: Tensor, count: int, largest: float | None) -> dict[str, Any]:
    return {
        "path": a.path,
        "dtypes": [a.dtype.name, b.dtype.name],
        "values": math.prod(a.shape),
        "differing": count,
        "max_difference": largest,
    }


def _detail(kind: str, entry: dict[str, Any]) -> str:
    if kind == "reshaped":
        return f"{tuple(entry['a'])} to {tuple(entry['b'])}"
    if kind != "changed":
        return f"{entry['dtype']} {tuple(entry['shape'])}"
    if "frozen" in entry:
        return "left out as frozen, with another checksum"
    parts = [" to ".join(entry["dtypes"])] if len(set(entry["dtypes"])) > 1 else []
    if entry["differing"]:
        parts.append(
            f"{entry['differing']:,} of {output.counted(entry['values'], 'value')}"
        )
        if (largest := entry["max_difference"]) is not None:
            parts.append(
                "to or from NaN" if math.isnan(largest) else f"by up to {largest:.4g}"
            )
    return ", ".join(parts)
