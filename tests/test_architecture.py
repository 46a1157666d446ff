"""Imports run one way, and a framework is imported only by a program that uses it."""

import ast
import graphlib
import re

import pytest

from tests.support import (
    BACKEND,
    KERAS_3,
    KERAS_PACKAGE,
    REPOSITORY,
    run_python,
)

PACKAGE = REPOSITORY / "ckptstructs"
# Each part may import those before it.
BASE = [
    "__version__",
    "errors",
    "interrupts",
    "threads",
]
CORE = [
    "graph",
    "storage",
    "distributed",
    "compat",
    "formats",
    "layouts",
    "matching",
    "exchange",
    "cli",
    "live",
]
ORDER = [
    *BASE,
    *CORE,
    "adapters",
    "containers",
    "checkpoint",
    "porting",
    "audit",
    "runs",
    "training",
]


def imported_by(file):
    """Yields each dotted name, also one that is imported in a function or for its type."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            above = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (above + alias.name for alias in node.names)


def imports():
    """Yields each part of the package with each dotted name that it imports."""
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        yield from ((part, name) for name in imported_by(file))


def test_imports_run_one_way():
    upward = {
        (part, name)
        for part, name in imports()
        if name.startswith("ckptstructs.") and not part.startswith("__")
        if ORDER.index(name.split(".")[1]) > ORDER.index(part)
    }

    assert upward == set()


def test_no_files_import_each_other_in_a_circle():
    files = {
        ".".join(file.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(
            ".__init__"
        ): file
        for file in PACKAGE.rglob("*.py")
    }
    graph = {module: set() for module in files}
    for module, file in files.items():
        for name in imported_by(file):
            graph[module].add(name if name in files else name.rpartition(".")[0])
    del graph["ckptstructs"]  # It names all that is public, for type checkers.

    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(files)


def test_only_the_adapters_import_a_framework():
    framework = re.compile(r"(keras|tf_keras|tensorflow|jax|torch)\b")
    importers = {part for part, name in imports() if framework.match(name)}

    assert importers == {"adapters", "containers"}


def test_the_core_works_with_every_framework_blocked():
    program = f"""
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(["keras", "tf_keras", "tensorflow", "jax", "torch"]))
for part in {CORE}:
    package = importlib.import_module("ckptstructs." + part)
    for found in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        importlib.import_module(found.name)
from ckptstructs.cli.main import main
for command in (["inspect", "--stats"], ["verify"], ["graph"], ["diff", sys.argv[1]]):
    assert main([*command, sys.argv[1]]) == 0
"""

    assert "all intact" in run_python(
        "-c", program, REPOSITORY / "tests/goldens/keras3/v1-own"
    )


@pytest.mark.parametrize(
    "first",
    [
        pytest.param("import ckptstructs", marks=pytest.mark.stack),
        "import ckptstructs, tensorflow",
        "from ckptstructs import Checkpointable",
        f"import {KERAS_PACKAGE}, ckptstructs",
    ],
)
def test_importing_the_package_registers_the_containers(first):
    program = f"""
import sys; {first}
import {KERAS_PACKAGE} as keras
print(keras.saving.get_registered_object("ckptstructs>List").__name__)
"""

    assert run_python("-c", program).split()[-1] == "List"


@pytest.mark.stack
@pytest.mark.skipif(BACKEND == "tensorflow" or not KERAS_3, reason="JAX and torch")
def test_nothing_imports_tensorflow(tmp_path):
    program = """
import sys
import ckptstructs as cs, keras, numpy as np
class Net(keras.Model):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts
    def call(self, x):
        return self.parts[0](x)
class Own(keras.layers.Layer):
    pass
bare = keras.Variable([1.0], dtype="bfloat16", trainable=False)
net = Net(cs.List([keras.layers.Dense(1), bare, keras.metrics.Mean(), Own()]))
net.compile("adam", "mse")
for epochs in (1, 2):
    net.fit(np.ones((4, 2)), np.ones(4), epochs=epochs, callbacks=[cs.TrainingCheckpoint("run")])
net.save_weights("net.weights.h5")
net.load_weights("net.weights.h5")
manager = cs.CheckpointManager(net, "folder")
manager.save(1, wait=False)
print(manager.restore(), cs.audit(net), "tensorflow" in sys.modules)
"""

    assert run_python("-c", program, cwd=tmp_path).endswith("1 [] False\n")
