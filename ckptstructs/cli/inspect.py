"""`ckptstructs inspect`: a checkpoint's tensors as a tree."""

import argparse
import contextlib
import fnmatch
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from ckptstructs.cli import output
from ckptstructs.errors import ArgumentError
from ckptstructs.formats import catalog
from ckptstructs.formats.catalog import Tensor
from ckptstructs.formats.opening import open_newest
from ckptstructs.formats.run_folder import step_of
from ckptstructs.formats.weights_file import WeightsFile
from ckptstructs.graph import paths

_STATISTICS = ("min", "max", "mean", "nans")
Statistics = dict[str, dict[str, Any]]


class _Branch:
    def __init__(self) -> None:
        self.children: dict[str, _Branch] = {}
        self.tensor: Tensor | None = None
        self.values = self.size = 0

    def add(self, names: list[str], tensor: Tensor) -> None:
        self.values += math.prod(tensor.shape)
        self.size += tensor.size
        if names:
            self.children.setdefault(names[0], _Branch()).add(names[1:], tensor)
        else:
            self.tensor = tensor

    def layout(self) -> Any:
        own = self.tensor and (self.tensor.shape, self.tensor.dtype)
        return own, [
            (_stem(name), child.layout()) for name, child in self.children.items()
        ]


def _stem(name: str) -> str:
    return re.sub(r"[_-]?\d+$", "", name)


def run(options: argparse.Namespace) -> int:
    with contextlib.closing(open_newest(options.path, options.step)) as file:
        tensors = _filtered(catalog.tensors_in(file), options.filter)
        statistics: Statistics = {}
        if options.stats:
            by_key, sizes = {t.key: t for t in tensors}, [t.size for t in tensors]
            for key in output.with_progress(
                file.in_turn(list(by_key)), sizes, "Reading"
            ):
                statistics[key] = _statistics(file, by_key[key])
    root = _Branch()
    for tensor in tensors:
        root.add(paths.split(tensor.path), tensor)
    if options.json:
        listed = [
            _as_json(tensor) | statistics.get(tensor.key, {}) for tensor in tensors
        ]
        totals = {"tensors": len(tensors), "values": root.values, "bytes": root.size}
        about = {"checkpoint": file.name, "step": step_of(file.name)}
        output.print_json({**about, "totals": totals, "tensors": listed})
        return 0
    output.show_step(step_of(file.name), options.path)
    headings = [
        "path",
        "shape",
        "dtype",
        "values",
        "size",
        *(_STATISTICS if options.stats else ()),
    ]
    rows = _rows(root, "", options.depth or math.inf, statistics)
    output.show(
        output.table(headings, rows, left=3),
        f"{output.counted(len(tensors), 'tensor')}, {output.counted(root.values, 'value')}, "
        f"{output.in_bytes(root.size)}",
    )
    return 0


def _filtered(tensors: list[Tensor], pattern: str | None) -> list[Tensor]:
    if pattern is None:
        return tensors
    glob = "*" + pattern.replace("[", "[[]") + "*"
    matching = [tensor for tensor in tensors if fnmatch.fnmatchcase(tensor.path, glob)]
    if not matching:
        raise ArgumentError(f"No path contains {pattern!r}.")
    return matching


def _statistics(file: WeightsFile, tensor: Tensor) -> dict[str, Any]:
    from ckptstructs.cli import numbers  # Here, since it imports NumPy.

    array = numbers.read(file, tensor)
    return numbers.statistics(array) if numbers.is_numeric(array) else {}


def _as_json(tensor: Tensor) -> dict[str, Any]:
    return {
        "path": tensor.path,
        "key": tensor.key,
        "shape": list(tensor.shape),
        "dtype": tensor.dtype.name,
        "bytes": tensor.size,
    }


def _rows(
    branch: _Branch,
    indent: str,
    depth: float,
    statistics: Statistics,
    *,
    top: bool = True,
) -> Iterator[list[Any]]:
    # Numbered siblings of one layout fold into one, unless each has its own statistics.
    def likeness(named: tuple[str, _Branch]) -> Any:
        return named[0] if statistics else (_stem(named[0]), named[1].layout())

    runs = [
        list(run) for _, run in itertools.groupby(branch.children.items(), likeness)
    ]
    is_ascii = output.console().options.ascii_only
    tee, corner, bar = ("|- ", "`- ", "|  ") if is_ascii else ("├─ ", "└─ ", "│  ")
    for run in runs:
        (name, child), is_last = run[0], run is runs[-1]
        label = Text(indent + ("" if top else corner if is_last else tee), "dim")
        label = Text.assemble(
            label, (paths.escape(name) or '""', "bold" if child.children else "")
        )
        if len(run) > 1:
            label.append(f" .. {paths.escape(run[-1][0])}", "bold").append(
                f" ({len(run)} x)", "cyan"
            )
        tensor = child.tensor
        found = statistics.get(tensor.key, {}) if tensor else {}
        # A name-based variable's slots lie under it, and have rows of their own.
        values = math.prod(tensor.shape) if tensor else child.values
        size = tensor.size if tensor else child.size
        yield [
            label,
            str(tensor.shape) if tensor else "",
            tensor.dtype.name if tensor else "",
            f"{values * len(run):,}",
            output.in_bytes(size * len(run)),
            *(_cell(column, found.get(column)) for column in _STATISTICS if statistics),
        ]
        if depth > 1:
            deeper = "" if top else indent + ("   " if is_last else bar)
            yield from _rows(child, deeper, depth - 1, statistics, top=False)


def _cell(column: str, value: Any) -> Text:
    if value is None:
        return Text()
    return (
        Text(f"{value:,}", "red" if value else "")
        if column == "nans"
        else Text(f"{value:.4g}")
    )
