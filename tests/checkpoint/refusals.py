"""Loads that must fail, and the arguments that their messages suggest."""

import ast
import re

import pytest

from ckptstructs import (
    MismatchError,
    load_weights,
)
from tests.support import (
    assert_same,
    values,
)


def refused(root, path, **options):
    """Returns the error, having checked that the root is as it was."""
    before = values(root)
    with pytest.raises(MismatchError) as raised:
        load_weights(root, path, **options)
    assert_same(before, root)
    return raised.value


def suggested(error, argument, which=0):
    literal = re.findall(rf"{argument}=(\[.*?\]|\{{\".*?\}}|\".*?\")", str(error))[
        which
    ]
    return {argument: ast.literal_eval(literal)}
