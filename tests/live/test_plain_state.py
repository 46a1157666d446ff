"""State outside Keras: values, arrays, and objects that can tell their state."""

import collections
import copy
import dataclasses
import enum
import functools
import io
import os
import random
import re
import time

import numpy as np
import pytest

from ckptstructs import (
    CheckpointError,
    MismatchError,
    load_weights,
    read_weights,
    save_weights,
)
from ckptstructs.live.structures import Structure
from tests.live.trees import Frozen, Holder, Progress, Transition, described
from tests.optional import tf
from tests.support import (
    Variable,
    keras,
    needs_jax,
    needs_tensorflow,
    needs_torch,
    ones,
)


def round_trip(source, target, path, **options):
    return load_weights(target, save_weights(source, path, fsync=False), **options)


def test_lists_and_deques_stay_the_same_objects_and_take_the_files_length(path):
    losses, recent = [9.0] * 5, collections.deque(maxlen=4)
    source = {"losses": [1.0, 2.0], "recent": collections.deque([(1, "a")], maxlen=4)}
    round_trip(source, {"losses": losses, "recent": recent}, path)

    assert (losses, list(recent), recent.maxlen) == ([1.0, 2.0], [(1, "a")], 4)


def test_a_deque_that_would_drop_items_is_refused(path):
    target = {"recent": collections.deque([0], maxlen=2)}
    with pytest.raises(MismatchError, match="3 items, but maxlen=2"):
        round_trip({"recent": collections.deque([1, 2, 3])}, target, path)

    assert list(target["recent"]) == [0]


def test_a_tuple_is_rebuilt_around_its_variable(path):
    variable = Variable(0 * ones())
    target = {"pair": (variable, Frozen(0))}
    round_trip({"pair": (Variable(ones()), Frozen(3))}, target, path)

    assert target["pair"][0] is variable
    assert (variable.numpy().sum(), target["pair"][1]) == (3, Frozen(3))


def test_an_array_that_others_share_is_not_written_into(path):
    zeros = np.zeros(2)
    target = {"mean": zeros, "variance": zeros}
    round_trip({"mean": np.full(2, 1.0), "variance": np.full(2, 2.0)}, target, path)

    assert [a.tolist() for a in (zeros, *target.values())] == [[0, 0], [1, 1], [2, 2]]


def test_an_array_of_another_shape_changes_nothing(path):
    target = {"epoch": 0, "mean": np.zeros(3)}
    with pytest.raises(MismatchError, match=r"mean is \(2,\) in the file"):
        round_trip({"epoch": 4, "mean": np.ones(2)}, target, path)

    assert target["epoch"] == 0


@pytest.mark.parametrize(
    "make",
    [
        random.Random,
        np.random.RandomState,
        np.random.default_rng,
        lambda seed: np.random.Generator(np.random.Philox(seed)),
        lambda seed: np.random.Generator(np.random.MT19937(seed)),
    ],
)
def test_a_generator_comes_back_in_place(make, path):
    source, target = make(1), make(2)
    source.random()
    round_trip({"rng": source}, {"rng": target}, path)

    assert target.random() == source.random()


def test_a_replay_buffer_of_many_small_arrays(path):
    steps = [Transition(np.full(2, n, "float32"), float(n)) for n in range(5000)]
    target = Holder()
    round_trip({"buffer": Holder({"steps": steps})}, {"buffer": target}, path)

    assert described(target.state) == described({"steps": steps})


def test_a_failing_method_undoes_the_whole_load(path):
    class Fussy(Holder):
        def set_state(self, state):
            super().set_state(state)
            if state == "new":
                raise RuntimeError("no")

    target = {"epoch": 0, "v": Variable(0 * ones()), "log": [5], "z": Fussy("old")}
    source = {"epoch": 1, "v": Variable(ones()), "log": [1, 2], "z": Holder("new")}
    with pytest.raises(RuntimeError, match="no"):
        round_trip(source, target, path)

    assert (target["epoch"], target["log"], target["z"].state) == (0, [5], "old")
    assert not target["v"].numpy().any()


def test_a_counter_alone_is_no_match_for_a_root_with_weights(path):
    with pytest.raises(MismatchError):
        round_trip(
            {"epoch": 1, "old": Variable(ones())},
            {"epoch": 0, "new": Variable(ones())},
            path,
            allow_missing=True,
            allow_unused=True,
        )


class Failing(Holder):
    def get_state(self):
        raise RuntimeError("not now")


@pytest.mark.parametrize(
    ("held", "at", "reason"),
    [
        (object(), "meta", "a object is no plain value"),
        ([1, object()], "meta/1", "no plain value"),
        ({"a": ({"b/c": io.StringIO()},)}, r"meta/a/0/b\/c", "StringIO"),
        (collections.deque([Progress(object())]), "meta/0/epoch", "no plain value"),
        ({"it": Holder({"deep": [object()]})}, "meta/it", "object at deep/0"),
        ({"it": Failing()}, "meta/it", "not now"),
        ({"it": {object()}}, "meta/it", "a set has no order"),
        ({"it": {1: Variable(ones()), "1": 0}}, "meta/it", "both written '1'"),
        ({"it": {object(): 1}}, "meta/it", "same in another run"),
        ({"it": time.gmtime()}, "meta/it", "struct_time"),
        ({"it": np.ma.masked_array([1])}, "meta/it", "MaskedArray"),
        ({"it": os}, "meta/it", "a module"),
    ],
)
def test_what_cannot_be_saved_raises_and_keeps_the_old_checkpoint(
    held, at, reason, path
):
    save_weights({"step": 1}, path)
    root = {"step": 2, "meta": held}
    with pytest.raises(CheckpointError, match=reason) as raised:
        save_weights(root, path)

    assert f"skip={[at]}" in str(raised.value)
    assert read_weights(path)["step"] == 1
    save_weights(root, path, skip=at)
    root["step"] = 0
    load_weights(root, path, skip=at)
    assert root["step"] == 2


def test_a_file_cannot_make_an_object_of_a_class_that_is_not_defined(path):
    gone = dataclasses.make_dataclass("Gone", ["a"])
    save_weights({"it": Holder(gone(1))}, path)
    gone.__qualname__ = "Renamed"
    with pytest.raises(MismatchError, match="no such class"):
        load_weights({"it": Holder()}, path)


def test_saving_changes_nothing(path):
    root = {"a": (1, [2, {"b": np.ones(2)}]), "c": Frozen(Progress(3))}
    before = copy.deepcopy(root)
    save_weights(root, path)

    assert described(root) == described(before)


@pytest.mark.stack
@needs_tensorflow
@pytest.mark.parametrize("start", [iter, lambda data: data.as_numpy_iterator()])
def test_a_tf_data_iterator(start, path):
    source, target = (start(tf.data.Dataset.range(20).shuffle(8, seed=1)) for _ in "ab")
    next(source), next(source)
    round_trip({"data": source}, {"data": target}, path)

    rest = list(map(int, source))
    assert (list(map(int, target)), len(rest)) == (rest, 18)


@pytest.mark.stack
@needs_tensorflow
def test_python_state(path):
    class Text(tf.train.experimental.PythonState):
        text = ""

        def serialize(self):
            return self.text

        def deserialize(self, text):
            self.text = text

    source, target = Text(), Text()
    source.text = "é\0"
    round_trip({"it": source}, {"it": target}, path)

    assert target.text == "é\0"


@pytest.mark.stack
@needs_jax
def test_a_pytree_keeps_its_kind_and_its_devices(path):
    import jax

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class State:
        params: dict
        layers: list
        key: object
        name: str = dataclasses.field(metadata={"static": True})

    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    halves = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))

    def state(seed):
        values = np.random.default_rng(seed).normal(size=(3, 4)).astype("float32")
        params = {"w": jax.device_put(values[0], halves)}
        layers = [
            (jax.device_put(values[1], jax.devices()[1]), jax.numpy.array(values[2]))
        ]
        return State(params, layers, jax.random.key(seed), str(seed))

    source, target = {"state": state(1)}, {"state": state(2)}
    round_trip(source, target, path)

    assert target["state"].name == "2"
    for old, new in zip(jax.tree.leaves(source), jax.tree.leaves(target), strict=True):
        assert (new == old).all()
        assert (new.dtype, new.sharding) == (old.dtype, old.sharding)


@pytest.mark.stack
@needs_jax
def test_a_grain_iterator(path):
    grain = pytest.importorskip("grain")
    source, target = (iter(grain.MapDataset.range(9).shuffle(seed=1)) for _ in "ab")
    next(source), next(source)
    round_trip({"data": source}, {"data": target}, path)

    rest = list(source)
    assert (list(target), len(rest)) == (rest, 7)


def test_a_placeholder_does_not_take_an_objects_state(path):
    with pytest.raises(MismatchError, match="state of an object"):
        round_trip({"rng": random.Random()}, {"rng": None}, path)


@pytest.mark.stack
@pytest.mark.parametrize("hold", [lambda held: held, lambda held: {"in": [held]}])
def test_a_layer_with_methods_of_its_own(hold, path):
    class Counting(Holder, keras.layers.Layer):
        def __init__(self, state):
            keras.layers.Layer.__init__(self)
            self.state, self.weight = state, self.add_weight(name="w", shape=())

    source, target = Counting(7), Counting(0)
    round_trip(hold(source), hold(target), path)

    assert (target.state, target.weight.numpy()) == (7, source.weight.numpy())


@pytest.mark.parametrize(
    "keys",
    [["\udc80"], [1, "1"], [frozenset("ab")], [float("inf"), 2**80], [(("a",), b"")]],
)
@pytest.mark.parametrize("member", [lambda n: n, lambda n: np.full(2, n)])
def test_keys_that_cannot_be_paths(keys, member, path):
    source, target = ({"step": 1, "d": {k: member(n) for k in keys}} for n in (1, 0))
    round_trip(source, target, path)

    assert repr(target["d"].values()) == repr(source["d"].values())
    assert list(target["d"]) == keys


def test_settings_stay_the_roots_own(path):
    def make(function, dtype, step):
        config = {"f": function, "dtype": np.dtype(dtype), "class": dtype, "step": step}
        return {
            "config": config,
            "f": function,
            "both": [(function, step)],
            "all": [function] * step,
        }

    target = make(functools.partial(abs), np.int8, 1)
    function = target["f"]
    round_trip(make(np.tanh, np.float32, 7), target, path)

    assert target == make(function, np.int8, 7) | {"all": [function]}


def test_the_random_module_itself(path):
    save_weights({"random": random}, path)
    drawn = random.random()
    load_weights({"random": random}, path)

    assert random.random() == drawn


def test_a_rollback_reports_the_keys_that_went(path):
    for size in (2, 1000):  # The second is stored as one piece.
        scores = dict.fromkeys(map(str, range(size)), 0.5)
        save_weights(root := {"step": 1, "scores": scores}, path)
        scores.update(late=1.0, deep={"a": 1})

        assert load_weights(root, path).removed == ["scores/late", "scores/deep"]
        assert (root["scores"] is scores, len(scores)) == (True, size)


@pytest.mark.parametrize("size", [3, 1000])
@pytest.mark.parametrize("fresh", [{}, {"k1": -1, "mine": 0}], ids=["empty", "filled"])
def test_paths_lead_into_a_dict_that_is_taken_whole(size, fresh, path):
    scores = {f"k{n}": n for n in range(size)}
    save_weights({"step": 1, "scores": scores}, path)

    def loaded(key="scores", **options):
        load_weights(root := {"step": 0, key: dict(fresh)}, path, **options)
        return root["step"], root[key]

    without = {key: n for key, n in scores.items() if key != "k1"}
    kept = without | ({"k1": -1} if fresh else {})
    assert loaded(skip="scores/k1") == loaded(skip=re.compile(".*/k1")) == (1, kept)
    assert loaded(rename={"scores/k2": "step"}, skip="scores/k1")[0] == 2
    assert loaded("new", rename={"scores": "new"}) == (1, scores)
    assert (
        loaded("new", rename=lambda p: p.replace("scores/", "new/"))[1].items()
        >= scores.items()
    )
    assert read_weights(path)["scores/k2"] == 2
    load_weights(part := {"k2": 0}, path, subtree="scores")
    assert part == {"k2": 2}
    save_weights({"step": 1, "scores": scores}, path, skip="scores/k1")
    assert loaded(allow_missing=True) == (1, kept)


@pytest.mark.parametrize("size", [3, 6000])
def test_a_list_of_arrays_takes_another_length_only_as_a_buffer(size, path):
    def rows(count, value, width=2):
        return {"rows": [(np.full(width, value), 1.0) for _ in range(count)]}

    target = rows(size + 1, 0)
    round_trip(rows(size, 1), target, path)
    assert described(target) == described(rows(size, 1))

    first = target["rows"][0][0]
    round_trip(rows(size, 2), target, path)
    assert first.tolist() == [2, 2]
    with pytest.raises(MismatchError, match="belongs in a deque"):
        load_weights(rows(2, 0, width=3), path, allow_missing=True, allow_unused=True)


def test_a_view_or_a_read_only_array_gets_a_new_one(path):
    data, flat, constant = np.zeros((2, 2)), np.zeros(4), np.broadcast_to(0.0, 2)
    target = {
        "row": data[0],
        "all": data.T,
        "constant": constant,
        "flat": flat,
        "part": flat[:2],
    }
    source = {key: np.ones(array.shape) for key, array in target.items()}
    round_trip(source, target, path)

    assert described(target) == described(source)
    assert (data.any(), flat.all(), target["part"].base is flat) == (False, True, True)


def test_an_array_that_a_skipped_place_shares_is_not_filled(path):
    zeros = np.zeros(2)
    target = {"a": zeros, "b": zeros}
    round_trip({"a": np.ones(2), "b": np.ones(2)}, target, path, skip="b")

    assert [array.sum() for array in target.values()] == [2, 0]


@pytest.mark.parametrize(
    "hold", [lambda a: {"w": a}, lambda a: [a], lambda a: [a.sum()]]
)
def test_a_structure_in_two_places_stays_one_unless_the_file_has_two(hold, path):
    one, two = hold(np.ones(2)), hold(np.full(2, 2.0))
    for source in ({"a": one, "b": one}, {"a": one, "b": two}):
        target = dict.fromkeys("ab", hold(np.zeros(2)))
        round_trip(source, target, path)

        assert described(target) == described(source)
        assert (target["a"] is target["b"]) == (source["b"] is one)


def test_a_root_that_cannot_change_is_filled_or_refused(path):
    array = np.zeros(2)
    round_trip((np.ones(2), "name"), (array, "name"), path)
    assert array.all()

    with pytest.raises(MismatchError, match="Put the root in a dict"):
        round_trip((np.full(2, 5.0), 1), (array, 0), path)
    assert array.tolist() == [1, 1]


def test_attributes_that_the_run_has_set_come_back_and_new_ones_are_missing(path):
    def make(**attributes):
        made = [Progress(0), Progress(0)]
        for progress in made:
            vars(progress).update(attributes)
        return {"one": made[0], "many": made[1:]}

    target = make()
    round_trip(make(best=0.5), target, path)
    assert (target["one"].best, target["many"][0].best) == (0.5, 0.5)

    for key, at in (("one", "one/new"), ("many", "many/0/new")):
        with pytest.raises(MismatchError, match=f"missing.*{at}"):
            load_weights({key: make(best=0, new=1)[key]}, path)


def test_a_tuple_is_rebuilt_once(path, monkeypatch):
    rebuilt, remade = [], Structure.remade
    monkeypatch.setattr(Structure, "remade", lambda *a: rebuilt.append(1) or remade(*a))
    target = {"row": (np.zeros(1), *[0] * 200)}
    round_trip({"row": (np.ones(1), *range(200))}, target, path)

    assert (target["row"][-1], len(rebuilt)) == (199, 1)


@pytest.mark.parametrize(
    ("saved", "fresh"),
    [({0: 3, 1: 2}, {False: 0, True: 0}), ({1.0: [1, 2]}, {1: []}), ({0: 5}, {0.0: 0})],
)
def test_keys_that_are_equal_but_of_another_type(saved, fresh, path):
    round_trip({"x": saved}, root := {"x": dict(fresh)}, path)

    assert repr(root["x"]) == repr(saved)


class History(dict):
    def __setitem__(self, key, value):
        self.setdefault(key, []).append(value)


class Doubling(collections.UserList):
    def __setitem__(self, at, value):
        super().__setitem__(at, value * 2)


class Mirroring(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


@pytest.mark.parametrize("is_there", [True, False])
def test_a_subclass_is_filled_without_its_own_code(is_there, path):
    saved = {"log": History(), "items": Doubling([1]), "mirror": Mirroring()}
    saved["log"]["loss"] = saved["mirror"]["rate"] = 2
    fresh = {name: type(value)() if is_there else None for name, value in saved.items()}
    round_trip(saved, fresh, path)

    assert fresh == {"log": {"loss": [2]}, "items": [1], "mirror": {"rate": 2}}
    assert fresh["mirror"].rate == 2


def test_of_two_enums_with_one_name_the_roots_own_is_meant(path):
    def make():
        class Phase(enum.Enum):
            FIRST, LAST = 1, 2

        return Phase

    own, _twin = make(), make()
    root = {"now": own.FIRST, "past": []}
    round_trip({"now": own.LAST, "past": [own.LAST]}, root, path)

    assert root == {"now": own.LAST, "past": [own.LAST]}
    with pytest.raises(MismatchError, match="2 classes have that name"):
        load_weights({"now": None, "past": []}, path)


@dataclasses.dataclass
class Activated:
    size: int
    function: object = abs


def test_a_function_is_not_replaced_by_its_fields_default(path):
    round_trip({"a": Activated(1)}, root := {"a": None}, path)
    assert root["a"] == Activated(1)

    with pytest.raises(MismatchError, match="whose function was a function"):
        round_trip({"a": Activated(1, len)}, {"a": None}, path)


@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 cannot set a seed sequence")
def test_a_generator_spawns_on_as_the_saved_one_does(path):
    saved, fresh = np.random.default_rng(1), np.random.default_rng(2)
    saved.spawn(2)
    round_trip({"rng": saved}, {"rng": fresh}, path)

    assert fresh.spawn(1)[0].random() == saved.spawn(1)[0].random()


@pytest.mark.parametrize("fresh", [[], [0]])
def test_a_skipped_item_does_not_move_the_later_ones(fresh, path):
    with pytest.raises(MismatchError, match="no item 1 to keep"):
        round_trip({"x": [1, 2, 3], "k": 1}, {"x": fresh, "k": 0}, path, skip="x/1")


@needs_torch
def test_a_numpy_array_and_a_tensor_in_one_memory_take_two_values(path):
    import torch

    root = {"a": (zeros := np.zeros(2)), "b": torch.from_numpy(zeros)}
    round_trip({"a": np.ones(2), "b": torch.full((2,), 3.0).double()}, root, path)

    assert (root["a"].tolist(), root["b"].tolist()) == ([1, 1], [3, 3])
