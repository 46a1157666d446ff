"""`ckptstructs graph`: the object graph as DOT, or as a picture."""

import argparse
import sys
from pathlib import Path

import graphviz

from ckptstructs.errors import ArgumentError, CheckpointError
from ckptstructs.formats.dot import dot_graph_from_checkpoint

_PICTURES = (".svg", ".png", ".pdf")


def run(options: argparse.Namespace) -> int:
    target = options.output and Path(options.output).expanduser()
    suffix = target.suffix.lower() if target else ".dot"
    if suffix not in (*_PICTURES, ".dot"):
        raise ArgumentError(
            f"Cannot write {target}: end it in {', '.join(_PICTURES)} or .dot."
        )
    content = dot_graph_from_checkpoint(options.path, step=options.step).encode()
    if suffix in _PICTURES:
        try:
            content = graphviz.pipe("dot", suffix[1:], content, quiet=True)
        except graphviz.ExecutableNotFound:
            raise CheckpointError(
                "A picture needs Graphviz's `dot` program. Install Graphviz, or leave "
                "out -o to get the DOT text."
            ) from None
        except graphviz.CalledProcessError as error:
            raise CheckpointError(f"Graphviz could not draw it: {error}") from None
    if target:
        target.write_bytes(content)
    else:
        sys.stdout.buffer.write(content)
    return 0
