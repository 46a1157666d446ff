import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptstructs import Mapping
from ckptstructs.formats.entry_names import entry_name

PATHS = st.lists(st.text("aA.-_/2eé", max_size=3) | st.text(), min_size=1, max_size=2)


@given(st.lists(PATHS.map(tuple), unique=True))
def test_names_are_distinct_and_safe_on_any_disk(paths):
    names = [entry_name(*path) for path in paths]

    assert len(set(names)) == len(paths)
    assert all(re.fullmatch(r"key_[a-z0-9_.-]{0,120}", name) for name in names)


@pytest.mark.parametrize(
    ("path", "name"),
    [(["top"], "key_top"), (["A/é"], "key_-41-2f-c3-a9"), (["a", "0"], "key_a.0")],
)
def test_the_stored_form(path, name):
    assert entry_name(*path) == name


@pytest.mark.stack
def test_no_real_attribute_can_be_shadowed():
    assert not [name for name in dir(Mapping()) if name.startswith(entry_name(""))]
