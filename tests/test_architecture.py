import ast
import re

from tests.support import REPOSITORY

PACKAGE = REPOSITORY / "ckptstructs"


def imports():
    """Yields each part of the package with each dotted name that it imports."""
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                above = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, above + alias.name) for alias in node.names)


def test_only_the_adapters_import_keras_or_the_inside_of_tensorflow():
    private = re.compile(r"(tf_)?keras\b|tensorflow\.")

    assert {part for part, name in imports() if private.match(name)} == {
        "frameworks",
        "containers",
    }
