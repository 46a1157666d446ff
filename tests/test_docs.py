"""The manual's code runs, and each example passes its own checks."""

import re
import shutil

import pytest

from tests.support import (
    KERAS_PACKAGE,
    OLD_CHECKPOINTS,
    REPOSITORY,
    needs_jax,
    needs_keras_3,
    needs_tensorflow,
    needs_torch,
    run_python,
)

PAGES = sorted({*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")})
PAGES.remove(REPOSITORY / "docs/recipes.md")  # Each needs its own backend.
EXAMPLES = sorted(REPOSITORY.glob("docs/examples/*.py"))


def code_in(page):
    return re.findall(
        r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )


NEEDS = {"torch.md": needs_torch, "porting.md": needs_torch, "jax.md": needs_jax}


@needs_keras_3
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=NEEDS.get(page.name, needs_tensorflow), id=page.name)
        for page in filter(code_in, PAGES)
    ],
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(OLD_CHECKPOINTS / "k2_training_state", "old")
    code = "\n".join(code_in(page))

    assert "assert " in code
    exec(compile(code, page.name, "exec"), {"__name__": "page"})


@needs_keras_3
@needs_tensorflow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example(example, tmp_path):
    assert example.name in (REPOSITORY / "docs" / "index.md").read_text()
    warnings_are_errors = (
        "import runpy, sys, warnings, ckptstructs;"
        "warnings.simplefilter('error', ckptstructs.CheckpointWarning);"
        "runpy.run_path(sys.argv[1])"
    )

    assert run_python("-c", warnings_are_errors, example, cwd=tmp_path)


@pytest.mark.stack
def test_the_quick_start_runs_on_every_stack(capsys):
    code = (REPOSITORY / "docs" / "examples" / "quickstart.py").read_text()
    exec(code.replace("import keras", f"import {KERAS_PACKAGE} as keras"), {})

    assert "Each head came back" in capsys.readouterr().out
