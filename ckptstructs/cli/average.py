"""`ckptstructs average`: the mean of several files of one model."""

import argparse

from ckptstructs.cli import convert, output
from ckptstructs.exchange.average import average


def run(options: argparse.Namespace) -> int:
    copied, averaged = average(options.paths, options.output, options.step)
    if options.json:
        output.print_json({**copied._asdict(), "averaged": averaged})
    else:
        rest = ", and the rest from the last file" if copied.tensors > averaged else ""
        convert.show(copied, f": {averaged:,} averaged{rest}")
    return 0
