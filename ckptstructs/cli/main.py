"""The command's arguments, error messages and exit codes."""

import argparse
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from functools import partial

from ckptstructs import __version__
from ckptstructs.errors import CheckpointError, CorruptCheckpointError
from ckptstructs.graph import paths
from ckptstructs.storage.store import retried

_PATH = "a file of weights, a checkpoint's prefix, or their folder, also as a URL"
_DESTINATION = "a name that ends in .safetensors, or else a checkpoint's prefix"


def _depth(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _step(text: str) -> int | str:
    if not (text.isdecimal() or text == "best"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor 'best'")
    return int(text) if text.isdecimal() else text


def tolerance(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not zero or more")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ckptstructs",
        description="Works on TensorFlow checkpoints, Keras's .h5 and .keras files, "
        "safetensors, .npz and the files of torch.save, without the model's code.",
        epilog="Exits with 0 for fine or the same, 1 for different or damaged, and 2 "
        "for a wrong call or no such file.",
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {__version__}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, about: str, *inputs: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=about, description=about)
        added.set_defaults(command=name)
        for argument in inputs:
            added.add_argument(argument, metavar=argument.upper(), help=_PATH)
        if name != "graph":
            added.add_argument("--json", action="store_true", help="print JSON")
        if name != "history":
            added.add_argument(
                "--step",
                type=_step,
                action="append" if name == "diff" else "store",
                metavar="N|best",
                help="the step to take from a run's folder"
                + ("; give it twice for one each" if name == "diff" else ""),
            )
        return added

    command("info", "show what made a checkpoint, and when", "path")
    add = command(
        "inspect", "show the paths, shapes, types and sizes", "path"
    ).add_argument
    add("--depth", type=_depth, metavar="N", help="show only N levels of the tree")
    add(
        "--filter",
        metavar="PATTERN",
        help="show only paths that contain it; * matches anything",
    )
    add("--stats", action="store_true", help="read the values: min, max, mean and NaNs")
    add = command(
        "diff", "show what differs between two checkpoints", "a", "b"
    ).add_argument
    add(
        "--atol",
        type=tolerance,
        default=0.0,
        help="values within ATOL + RTOL * |A| are the same",
    )
    add("--rtol", type=tolerance, default=0.0, help="both are 0 by default")
    add = command("verify", "check every tensor's checksum", "path").add_argument
    add("--finite", action="store_true", help="also fail on NaN or infinity")
    add("--all", action="store_true", help="check every step in a run's folder")
    add = command("history", "show the steps in a run's folder").add_argument
    add("run", metavar="RUN", help="the folder of a manager or a TrainingCheckpoint")
    add = command(
        "graph", "print the object graph as DOT, or draw it", "path"
    ).add_argument
    add("-o", "--output", metavar="FILE", help="write a .svg, .png, .pdf or .dot file")
    add = command("convert", "copy to another format or store", "source").add_argument
    add("destination", metavar="DESTINATION", help=_DESTINATION)
    add("--subtree", metavar="PATH", help="copy only this part, as the new root")
    add(
        "--skip",
        metavar="PATH",
        action="append",
        default=[],
        help="leave this part out; may be repeated",
    )
    add = command("average", "write the mean of several files").add_argument
    add("paths", metavar="PATH", nargs="+", help=_PATH)
    add("-o", "--output", metavar="OUT", required=True, help=_DESTINATION)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: _tell(str(message))
        return _run(options)


def _tell(message: str) -> None:
    lines = map(paths.printable, f"ckptstructs: {message}".split("\n"))
    print(*lines, sep="\n", file=sys.stderr)


def _run(options: argparse.Namespace) -> int:
    try:
        # Just this one, since importing is most of a command's time.
        command = importlib.import_module(f"ckptstructs.cli.{options.command}")
        code: int = retried(partial(command.run, options))
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # As with `| head`. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + getattr(signal, "SIGPIPE", 13)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (CheckpointError, OSError, MemoryError) as error:
        message = str(error) or "There is not enough memory."
        if isinstance(error, OSError) and error.filename:
            message = f"{error.strerror}: {error.filename}"
        _tell(message)
        return 1 if isinstance(error, CorruptCheckpointError) else 2
