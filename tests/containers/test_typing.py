"""What mypy tells a user of the containers."""

import re

import pytest

from tests.support import REPOSITORY

PROGRAM = """\
from ckptstructs import List, Mapping

class Layer: ...

def run() -> None:
    reveal_type(Mapping({"a": Layer()})["a"])
    reveal_type(Mapping(a=Layer()))
    blocks = List([Layer()]) * 2
    blocks.pop()
    reveal_type(blocks[0])
"""


def test_mypy_infers_entries_and_flags_removal(tmp_path, monkeypatch):
    mypy = pytest.importorskip("mypy.api")
    monkeypatch.chdir(REPOSITORY)
    (tmp_path / "user.py").write_text(PROGRAM)
    out, _, _ = mypy.run([f"--cache-dir={tmp_path}", str(tmp_path / "user.py")])

    assert re.findall(r"user.py:(\d+): (\w+): (.*)", out) == [
        ("6", "note", 'Revealed type is "user.Layer"'),
        (
            "7",
            "note",
            'Revealed type is "ckptstructs.containers.mapping.Mapping[user.Layer]"',
        ),
        ("9", "error", '"AppendOnly" not callable  [operator]'),
        ("10", "note", 'Revealed type is "user.Layer"'),
    ]
