import pytest

import ckptstructs
from ckptstructs import Checkpointable, NoDependency, UniqueNameTracker
from tests.optional import tf
from tests.support import assert_same, keras, needs_tensorflow, ones, random_like

pytestmark = [pytest.mark.stack, needs_tensorflow]


def ids(objects):
    return {id(found) for found in objects}


def test_attributes_round_trip(tmp_path):
    def make():
        owner = Checkpointable()
        owner.slots = UniqueNameTracker()
        owner.mean = keras.metrics.Mean()
        owner.plain = [tf.Variable(ones())]
        held = [owner.slots.track(tf.Variable(ones()), "x") for _ in range(2)]
        held += [*owner.mean.variables, *owner.plain]
        for variable in held:
            variable.assign(random_like(variable))
        return tf.train.Checkpoint(owner=owner), held

    (source, saved), (target, loaded) = make(), make()
    target.read(source.write(str(tmp_path / "ckpt"))).assert_consumed()

    assert_same(saved, loaded)


@pytest.mark.parametrize("make", [lambda: tf.Variable(1.0), keras.metrics.Mean])
def test_no_dependency(make):
    owner, earlier, exempt, tracked = Checkpointable(), make(), make(), make()
    owner.a = earlier
    owner.a = NoDependency(exempt)
    owner.b = tracked

    assert owner.a is exempt
    listed = ids(ckptstructs.list_objects(owner))
    assert listed >= ids([owner, tracked])
    assert not listed & ids([earlier, exempt])


def test_object_metadata(tmp_path):
    slots = UniqueNameTracker()
    for name in "xxy":
        slots.track(tf.Variable(1.0), name)
    tf.train.Checkpoint(slots=slots).write(str(tmp_path / "ckpt"))

    graph = ckptstructs.object_metadata(tmp_path / "ckpt")

    assert isinstance(graph, ckptstructs.CheckpointableObjectGraph)
    [edge] = graph.nodes[0].children
    names = [child.local_name for child in graph.nodes[edge.node_id].children]
    assert (edge.local_name, names) == ("slots", ["x", "x_1", "y"])
