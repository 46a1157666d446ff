"""Tables, progress and JSON, in which a checkpoint's keys are never markup."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from rich import filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ckptstructs.formats.run_folder import step_of

_Item = TypeVar("_Item")
_BYTES_WORTH_A_BAR = 64 << 20
_ITEMS_WORTH_A_BAR = 1000


def console() -> Console:
    """Makes the console that the command prints to.

    A pipe gets whole lines, however long.
    """
    width = None if sys.stdout.isatty() else 100_000
    return Console(markup=False, emoji=False, highlight=False, width=width)


def show(*parts: Any) -> None:
    screen = console()
    with screen.capture() as captured:
        for part in parts:
            screen.print(part)
    for line in captured.get().splitlines():
        encoding = sys.stdout.encoding or "utf-8"
        print(line.rstrip().encode(encoding, "backslashreplace").decode(encoding))


def show_step(step: int | None, path: str) -> None:
    """Says which step of a run was chosen, if the user named only its folder."""
    if step is not None and step_of(path.removesuffix(".index")) is None:
        show(f"Step {step}")


def table(
    headings: Sequence[str], rows: Iterable[Sequence[Text | str]], *, left: int
) -> Table:
    """The first `left` columns are aligned left. Nothing is cut off, only wrapped."""
    made = Table(box=None, pad_edge=False, show_header=any(headings))
    for index, heading in enumerate(headings):
        made.add_column(
            heading, justify="left" if index < left else "right", overflow="fold"
        )
    for row in rows:
        made.add_row(*row)
    return made


def show_rows(rows: Sequence[Sequence[Text | str]], *summary: str) -> None:
    """Shows rows of a verdict, a path and a detail, if there are any, and a summary."""
    if rows:
        show(table([""] * 3, rows, left=3))
    show(*summary)


def print_json(value: Any) -> None:
    print(json.dumps(_finite(value), indent=2, allow_nan=False))


def _finite(value: Any) -> Any:
    """Makes a value fit for JSON.

    JSON has no NaN or infinity, so those become "nan", "inf" and "-inf".
    """
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_finite(inner) for inner in value]
    return (
        str(value) if isinstance(value, float) and not math.isfinite(value) else value
    )


def with_progress(
    items: Iterable[_Item], sizes: Sequence[int], verb: str
) -> Iterator[_Item]:
    is_long = sum(sizes) >= _BYTES_WORTH_A_BAR or len(sizes) >= _ITEMS_WORTH_A_BAR
    if not (is_long and sys.stderr.isatty()):
        yield from items
        return
    from rich.progress import Progress  # Here, since it is slow to import.

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(verb, total=sum(sizes))
        for item, size in zip(items, sizes, strict=True):
            yield item
            progress.advance(task, size)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def in_bytes(size: int) -> str:
    return filesize.decimal(size).replace("bytes", "B").replace("byte", "B")
