import copy
import operator
import typing

import pytest

from ckptstructs import List, Mapping
from tests.support import Variable, built, dense, keras, ones


def test_sequence_protocol():
    a, b, c = dense(), dense(), dense()
    items = List([a])
    items.append(b)
    items.extend(layer for layer in (c, a))

    assert list(items) == [a, b, c, a]
    assert list(reversed(items)) == [a, c, b, a]
    assert (len(items), items[1], items[-2]) == (4, b, c)
    assert type(items[1:3]) is list
    assert items[1:3] == [b, c]
    assert (items.index(a), items.index(a, 1), items.count(a)) == (0, 3, 2)
    assert b in items
    assert dense() not in items
    with pytest.raises(IndexError):
        items[4]
    with pytest.raises(ValueError, match="not in the List"):
        items.index(b, 2)


def test_variables_are_found_by_identity_not_value():
    held, twin = Variable(ones()), Variable(ones())
    items = List([held])

    assert held in items
    assert twin not in items
    assert items.count(twin) == 0


def test_in_place_addition_keeps_the_object():
    a, b = dense(), dense()
    items = alias = List([a])
    items += [b]
    items += items

    assert items is alias
    assert list(items) == [a, b, a, b]


def test_in_place_addition_to_a_nested_list():
    rows, layer = List([List()]), dense()
    rows[0] += [layer]

    assert list(rows[0]) == [layer]


def test_sums_and_copies_are_new_lists_of_the_same_entries():
    a, b = dense(), dense()
    items = List([a])
    others = [items + [b], [b] + items, items + items, items.copy(), copy.copy(items)]  # noqa: RUF005

    assert [list(other) for other in others] == [[a, b], [b, a], [a, a], [a], [a]]
    for other in others:
        assert type(other) is List
        other.append(dense())
    assert list(items) == [a]


def test_a_tuple_becomes_a_list():
    a, b = dense(), dense()
    [outer] = List([(a, (b,))])

    assert (type(outer), type(outer[1])) == (List, List)
    assert (outer[0], outer[1][0]) == (a, b)


@pytest.mark.parametrize(
    "change",
    [
        lambda items: operator.setitem(items, 0, dense()),
        lambda items: operator.setitem(items, slice(None), []),
        lambda items: operator.delitem(items, 0),
        lambda items: items.insert(0, dense()),
        lambda items: items.remove(items[0]),
        lambda items: items.pop(),
        lambda items: items.clear(),
        lambda items: items.reverse(),
        lambda items: items.sort(key=id),
    ],
)
def test_only_appending_is_allowed(change):
    layers = [dense(), dense()]
    items = List(layers)

    with pytest.raises(TypeError, match=r"append-only.*Build a new List"):
        change(items)
    assert list(items) == layers


@pytest.mark.parametrize("container", [List, Mapping])
def test_identity_truth_and_generics(container):
    one, other = container[keras.layers.Dense](), container()

    assert one != other
    assert len({one, other, one}) == 2
    assert not one
    assert typing.get_args(container[keras.layers.Dense]) == (keras.layers.Dense,)
    with pytest.raises(TypeError, match="not callable"):
        one(ones())


def test_repr_nests_and_folds():
    head = Mapping({"a/b": Variable(ones()), "none": List()})
    items = List([*(built(dense()) for _ in range(3)), dense(), head])

    assert repr(items).splitlines() == [
        "List(",
        "  (0-2): 3 x Dense(12 params)",
        "  (3): Dense(unbuilt)",
        "  (4): Mapping(",
        "    'a/b': Variable((3,), float32)",
        "    'none': List()",
        "  )",
        ")",
    ]


@pytest.mark.parametrize("times", [-1, 0, 1, 3])
def test_multiplying_gives_what_a_list_would(times):
    layers = [dense(), dense()]

    for product in (List(layers) * times, times * List(layers)):
        assert (type(product), list(product)) == (List, layers * times)


def test_multiplying_in_place_only_appends():
    items = same = List([layer := dense()])
    items *= 2
    with pytest.raises(ValueError, match="append-only"):
        items *= 0

    assert items is same
    assert list(items) == [layer, layer]


@pytest.mark.parametrize("error", [AttributeError, TypeError])
def test_pop_raises_what_either_kind_of_caller_expects(error):
    with pytest.raises(error, match="append-only"):
        List([dense()]).pop()
