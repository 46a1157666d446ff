"""`ckptstructs convert`: a file of weights in another format, or in another store."""

import argparse

from rich.text import Text

from ckptstructs.cli import output
from ckptstructs.exchange.copying import Copied, convert
from ckptstructs.graph import paths


def run(options: argparse.Namespace) -> int:
    copied = convert(
        options.source, options.destination, options.subtree, options.skip, options.step
    )
    if options.json:
        output.print_json(copied._asdict())
    else:
        show(copied)
    return 0


def show(copied: Copied, detail: str = "") -> None:
    rows = [(Text("left out", "yellow"), *entry) for entry in copied.left_out.items()]
    output.show_rows(
        rows,
        f"Wrote {output.counted(copied.tensors, 'tensor')} to "
        f"{paths.printable(copied.destination)}{detail}",
    )
