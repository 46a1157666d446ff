"""`ckptstructs history`: the steps in a run's folder."""

import argparse
import datetime
import errno
from typing import Any

from rich.text import Text

from ckptstructs.cli import output
from ckptstructs.formats.run_folder import Folder
from ckptstructs.formats.run_records import Record, is_finite, latest_ranking
from ckptstructs.graph import paths
from ckptstructs.storage import locations
from ckptstructs.storage.store import Stat

_MARKS = {"best": "green", "not finite": "yellow", "damaged": "red"}


def steps_in(path: str) -> tuple[Folder, dict[int, Record | None]]:
    folder = Folder(locations.resolve(path))
    if not (records := folder.records()):
        raise FileNotFoundError(errno.ENOENT, "No steps of a run in the folder", path)
    return folder, records


def run(options: argparse.Namespace) -> int:
    folder, records = steps_in(options.run)
    sound = {step: record for step, record in records.items() if record}
    ranking = latest_ranking(sound)
    best = ranking._replace(most=1).best(sound) if ranking else []
    listing, stats = folder.listing(), folder.store.stats()
    steps = [
        _described(stats, step, listing.get(step, []), record) | {"best": step in best}
        for step, record in records.items()
    ]
    if options.json:
        monitor, mode, _ = ranking or (None, None, None)
        output.print_json({"monitor": monitor, "mode": mode, "steps": steps})
    else:
        _show(steps)
    return int(len(sound) < len(records))


def _described(
    found: dict[str, Stat], step: int, names: list[str], record: Record | None
) -> dict[str, Any]:
    stats = [
        found[name] for name in names if name in found and not name.startswith(".")
    ]
    # Version 1 did not record the time.
    seconds = (record or {}).get("time") or max((s.modified for s in stats), default=0)
    saved = datetime.datetime.fromtimestamp(seconds).astimezone()
    return {
        "step": step,
        "time": saved.isoformat(timespec="seconds"),
        "bytes": sum(stat.size for stat in stats),
        "metrics": record["metrics"] if record else {},
        "finite": is_finite(record) if record else None,
        "damaged": not record,
    }


def _show(steps: list[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(name for step in steps for name in step["metrics"]))
    rows = []
    for step in steps:
        marks = {**step, "not finite": step["finite"] is False}
        rows.append(
            [
                str(step["step"]),
                step["time"][:19].replace("T", " "),
                output.in_bytes(step["bytes"]),
                *(
                    f"{step['metrics'][n]:.5g}" if n in step["metrics"] else ""
                    for n in names
                ),
                next(
                    (Text(mark, hue) for mark, hue in _MARKS.items() if marks[mark]), ""
                ),
            ]
        )
    headings = ["step", "time", "size", *map(paths.printable, names), ""]
    output.show(output.table(headings, rows, left=2))
