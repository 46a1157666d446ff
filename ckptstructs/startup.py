"""Keeps TensorFlow's start-up logging out of the `ckptstructs` command.

Python imports the package, and with it TensorFlow, before any of the command's own code.
So this runs first, and does nothing in any other program.
"""

import importlib
import os
import sys
from pathlib import Path


def _is_the_command() -> bool:
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv)] in ("ckptstructs", "-mckptstructs")
    return bool(sys.argv) and Path(sys.argv[0]).name == "ckptstructs"


def _start_tensorflow_quietly() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # Reading files needs no GPU memory.
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.pop("TF_USE_LEGACY_KERAS", None)
    # Some lines are printed from C++, before it looks at any setting.
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        importlib.import_module("tensorflow").constant(0)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


if _is_the_command():
    _start_tensorflow_quietly()
