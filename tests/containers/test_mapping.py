import enum

import pytest

from ckptstructs import List, Mapping, UniqueNameTracker
from tests.support import Variable, dense, ones


def test_mapping_protocol():
    a, b, c, d = (dense() for _ in range(4))
    heads = Mapping({"z": a}, y=b)
    heads["x"] = c
    heads.update([("w", d)], z=a)

    assert list(heads) == list(heads.keys()) == ["z", "y", "x", "w"]
    assert list(reversed(heads)) == ["w", "x", "y", "z"]
    assert list(heads.values()) == list(reversed(heads.values()))[::-1] == [a, b, c, d]
    assert list(heads.items()) == [("z", a), ("y", b), ("x", c), ("w", d)]
    assert dict(heads) == {**heads} == {"z": a, "y": b, "x": c, "w": d}
    assert (heads.get("y"), heads.get("v"), heads.get("v", 1)) == (b, None, 1)
    assert ("y" in heads, "v" in heads, 3 in heads) == (True, False, False)
    with pytest.raises(KeyError, match="v"):
        heads["v"]


def test_views_are_live_and_compare_by_identity():
    heads, held, twin = Mapping(), Variable(ones()), Variable(ones())
    keys, entries, items = heads.keys(), heads.values(), heads.items()
    heads["a"] = held

    assert keys == {"a"}
    assert (held in entries, twin in entries) == (True, False)
    assert (("a", held) in items, ("a", twin) in items) == (True, False)


def test_setdefault():
    heads, first = Mapping(), dense()

    assert heads.setdefault("a", first) is first
    assert heads.setdefault("a", dense()) is first
    assert type(heads.setdefault("b", ())) is List
    with pytest.raises(ValueError, match="'c'"):
        heads.setdefault("c")


def test_unions_and_copies():
    a, b = dense(), dense()
    heads = alias = Mapping(a=a)
    others = [heads | {"b": b}, {"b": b} | heads, heads | heads, heads.copy()]

    assert ["".join(other) for other in others] == ["ab", "ba", "a", "a"]
    assert all(type(other) is Mapping and other["a"] is a for other in others)
    assert list(heads) == ["a"]
    heads |= {"b": b}
    assert heads is alias
    assert list(heads) == ["a", "b"]
    with pytest.raises(ValueError, match="Cannot replace entry 'a'"):
        heads | {"a": b}


@pytest.mark.stack
def test_keywords_are_keys_even_when_keras_uses_the_name():
    keys = ["self", "cls", "name", "trainable", "dtype", "args", "kwargs"]
    layers = {key: dense() for key in keys}
    updated = Mapping()
    updated.update(**layers)

    assert dict(Mapping(**layers)) == dict(updated) == layers


def test_a_string_subclass_is_its_text():
    class Task(str, enum.Enum):
        DEPTH = "depth"

    heads = Mapping({Task.DEPTH: dense()})

    assert [type(key) for key in heads] == [str]
    assert heads[Task.DEPTH] is heads["depth"]


def test_a_key_keeps_its_entry():
    first = dense()
    heads = Mapping(a=first)
    heads["a"] = first

    with pytest.raises(ValueError, match=r"replace entry 'a'.*Use a new key"):
        heads["a"] = dense()
    with pytest.raises(ValueError, match="replace entry 'b'"):
        heads.update([("b", dense()), ("b", dense())])
    assert dict(heads) == {"a": first}


@pytest.mark.parametrize("key", [3, None, b"a", ("a",)])
def test_keys_are_strings(key):
    heads = Mapping()

    with pytest.raises(TypeError, match="must be strings") as raised:
        heads.update({"fine": dense(), key: dense()})
    assert repr(key) in str(raised.value)
    assert not heads


def test_keys_are_utf_8():
    with pytest.raises(ValueError, match="UTF-8"):
        Mapping({"\ud800": dense()})


@pytest.mark.parametrize("error", [AttributeError, TypeError])
def test_nothing_can_be_removed(error):
    heads = Mapping(a=dense())

    with pytest.raises(error, match="remove entry 'a'"):
        del heads["a"]
    for remove in (lambda: heads.pop("a"), heads.popitem, heads.clear):
        with pytest.raises(error, match="append-only"):
            remove()
    assert list(heads) == ["a"]


def test_unique_name_tracker():
    tracker = UniqueNameTracker()
    names = ["x", "x", "x_2", "x", "y", "x_1"]
    held = [Variable(ones()) for _ in names]

    for variable, name in zip(held, names, strict=True):
        assert tracker.track(variable, name) is variable
    with pytest.raises(ValueError, match="x_4"):
        tracker.track(3, "x")

    assert list(tracker) == ["x", "x_1", "x_2", "x_3", "y", "x_1_1"]
    assert tracker["x_3"] is held[3]
    assert len(tracker.trainable_weights) == 6
