"""State outside Keras: values, arrays, and objects that can tell their state."""

import collections
import copy
import dataclasses
import enum
import random
import types
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from ckptstructs import (
    CheckpointError,
    CheckpointWarning,
    MismatchError,
    load_weights,
    save_weights,
)
from tests.optional import tf
from tests.support import Variable, keras, needs_jax, needs_tensorflow, ones


class Phase(enum.Enum):
    WARM_UP = 1
    DECAY = 2


class Transition(NamedTuple):
    state: object
    reward: object


@dataclasses.dataclass
class Progress:
    epoch: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    epoch: object


class Holder:
    def __init__(self, state=None):
        self.state = state

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def round_trip(source, target, path, **options):
    return load_weights(target, save_weights(source, path, fsync=False), **options)


def described(value):
    """Equal only for values of the same types, bit for bit."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(described(k), described(v)) for k, v in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), list(map(described, value))
    if dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
        return type(value), described(vars(value))
    return type(value), repr(value)


numbers = npst.scalar_dtypes().filter(lambda dtype: dtype.itemsize <= 8)
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(st.characters()),
    st.binary(),
    st.sampled_from(Phase),
    numbers.flatmap(npst.from_dtype),
    npst.arrays(numbers, npst.array_shapes(min_dims=0, min_side=0, max_side=3)),
)


def structures(inner):
    return st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.lists(inner, max_size=3).map(collections.deque),
        st.dictionaries(st.text(max_size=3), inner, max_size=3),
        st.dictionaries(st.integers(), inner, max_size=2).map(collections.OrderedDict),
        st.builds(Transition, inner, inner),
        st.builds(Progress, inner),
        st.builds(Frozen, inner),
    )


trees = st.recursive(leaves, structures, max_leaves=8)


def blank(value):
    """The same structure and types, with other values."""
    if isinstance(value, np.ndarray):
        return np.zeros_like(value)
    if isinstance(value, dict):
        return type(value)((key, blank(member)) for key, member in value.items())
    if isinstance(value, Transition):
        return Transition(*map(blank, value))
    if isinstance(value, list | tuple | collections.deque):
        return type(value)(map(blank, value))
    if dataclasses.is_dataclass(value):
        return type(value)(blank(value.epoch))
    if isinstance(value, np.generic):
        return np.zeros((), value.dtype)[()]
    return Phase.WARM_UP if isinstance(value, Phase) else type(value)()


@settings(max_examples=200)
@given(trees)
def test_any_tree_comes_back_in_a_root_of_its_form(tmp_path_factory, tree):
    source, target = {"step": 1, "tree": tree}, {"step": 0, "tree": blank(tree)}
    round_trip(source, target, tmp_path_factory.mktemp("tree") / "w")

    assert described(target) == described(source)


@settings(max_examples=200)
@given(trees)
def test_any_tree_comes_back_through_an_objects_methods(tmp_path_factory, tree):
    target = Holder()
    round_trip(
        {"it": Holder(tree)}, {"it": target}, tmp_path_factory.mktemp("it") / "w"
    )

    assert described(target.state) == described(tree)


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


@pytest.mark.parametrize("side", [0, 1], ids=["in the file", "in the root"])
def test_state_on_one_side_is_ignored_with_a_warning(side, path):
    roots = [{"v": Variable(ones())}, {"v": Variable(0 * ones())}]
    roots[side]["meta"] = {"epoch": 3, "mean": np.ones(2), "rng": random.Random()}
    with pytest.warns(CheckpointWarning, match="meta/epoch, meta/mean, meta/rng"):
        report = round_trip(*roots, path)

    assert sorted(report.ignored) == ["meta/epoch", "meta/mean", "meta/rng"]
    assert roots[1]["v"].numpy().all()


def test_a_counter_alone_is_no_match_for_a_root_with_weights(path):
    with pytest.raises(MismatchError):
        round_trip(
            {"epoch": 1, "old": Variable(ones())},
            {"epoch": 0, "new": Variable(ones())},
            path,
            allow_missing=True,
            allow_unused=True,
        )


@pytest.mark.parametrize(
    ("held", "named"),
    [
        ({"open": print}, "meta/open"),
        ([1, object()], "meta/1"),
        ({"it": Holder({"deep": [object()]})}, "meta/it.*at deep/0"),
    ],
)
def test_anything_else_is_reported_by_path(held, named, path):
    with pytest.warns(CheckpointWarning, match=named):
        save_weights({"v": Variable(ones()), "meta": held}, path)

    save_weights({"v": Variable(ones()), "meta": held}, path, skip="meta")


def test_an_unknown_object_right_in_the_root_is_refused(path):
    with pytest.raises(CheckpointError, match=r"thing.*skip=\['thing'\]"):
        save_weights({"v": Variable(ones()), "thing": object()}, path)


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


@pytest.mark.parametrize("other", [[{"w": np.ones(3)}], [{"v": np.ones(2)}]])
def test_a_list_of_arrays_that_takes_another_form_warns(other, path):
    with pytest.warns(CheckpointWarning, match="params replaces its arrays"):
        round_trip({"params": other}, {"params": [{"w": np.ones(2)}]}, path)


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


def test_a_key_that_is_no_text_gives_a_warning(path):
    with pytest.warns(CheckpointWarning, match="is not valid text"):
        save_weights({"step": 1, "seen": {"\udc80": 1}}, path)
