"""Every specimen, through every stock way to store or copy a model."""

import copy
import inspect
import pickle

import numpy as np
import pytest

from tests.conformance.specimens import MAKERS, every_specimen, new
from tests.optional import tf
from tests.support import (
    KERAS_3,
    X,
    Y,
    assert_same,
    keras,
    needs_keras_2,
    needs_tensorflow,
    randomised,
    to_numpy,
    values,
    variables,
)

pytestmark = every_specimen


def sharing(model):
    """Groups the paths that lead to one and the same variable."""
    groups = {}
    for path, variable in variables(model).items():
        groups.setdefault(id(variable), []).append(path)
    return list(groups.values())


# These load into a fresh model, whose mappings were filled in the opposite order.


def weights_h5(source, target, folder):
    source.save_weights(str(folder / "net.weights.h5"))
    target.load_weights(str(folder / "net.weights.h5"))


def sharded_weights(source, target, folder):
    if "max_shard_size" not in inspect.signature(source.save_weights).parameters:
        pytest.skip("this Keras does not shard")
    # As small as the largest item allows, which is a kernel or a container's keys.
    size = 800 if len(source.weights) > 25 else 40
    source.save_weights(str(folder / "net.weights.json"), max_shard_size=size / 2**30)
    assert len(list(folder.glob("*.h5"))) > 1
    target.load_weights(str(folder / "net.weights.json"))


def tf_format(source, target, folder):
    source.save_weights(str(folder / "net"))
    target.load_weights(str(folder / "net")).assert_consumed()


def checkpoint(source, target, folder):
    path = tf.train.Checkpoint(model=source).write(str(folder / "net"))
    tf.train.Checkpoint(model=target).read(path).assert_consumed()


def checkpoint_manager(source, target, folder):
    tf.train.CheckpointManager(tf.train.Checkpoint(source), folder, 1).save()
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(target), folder, 1)
    assert manager.restore_or_initialize()


@pytest.mark.parametrize(
    "route",
    [
        weights_h5,
        sharded_weights,
        pytest.param(tf_format, marks=needs_keras_2),
        pytest.param(checkpoint, marks=needs_tensorflow),
        pytest.param(checkpoint_manager, marks=needs_tensorflow),
    ],
)
def test_weights(specimen, route, tmp_path):
    source, target = new(specimen), new(specimen, backwards=True)
    route(source, target, tmp_path)

    assert_same(source, target)


# These make the fresh model themselves.


def keras_file(source, folder):
    source.save(folder / "net.keras")
    return keras.models.load_model(folder / "net.keras")


def pickled(source, folder):
    return pickle.loads(pickle.dumps(source))


def deepcopied(source, folder):
    return copy.deepcopy(source)


@pytest.mark.parametrize("route", [keras_file, pickled, deepcopied])
def test_whole_model(specimen, route, tmp_path):
    source = new(specimen)
    saved = values(source)
    target = route(source, tmp_path)

    assert_same(saved, target)
    assert sharing(target) == sharing(source)
    assert len(target.trainable_weights) == len(source.trainable_weights)
    randomised(target)
    assert_same(saved, source)


def test_clone_model(specimen, tmp_path):
    source = new(specimen)
    saved = values(source)
    clone = randomised(keras.models.clone_model(source))

    assert_same(saved, source)
    assert sharing(clone) == sharing(source)
    weights_h5(source, clone, tmp_path)
    assert_same(source, clone)


@pytest.mark.skipif(not hasattr(keras.Model, "get_state_tree"), reason="Keras 3.5")
def test_state_tree(specimen):
    def compiled():
        # State trees match on paths, and so on the names that Keras hands out.
        keras.backend.clear_session()
        model = new(specimen)
        model.compile("sgd", "mse")
        return model

    source, target = compiled(), compiled()
    target.set_state_tree(source.get_state_tree())

    assert_same(source, target)


def test_model_checkpoint_callback(specimen, tmp_path):
    source, target = new(specimen), new(specimen, backwards=True)
    path = str(tmp_path / "net.weights.h5")
    source.compile("sgd", "mse")
    callback = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    source.fit(X, Y, verbose=0, callbacks=[callback])
    target.load_weights(path)

    assert_same(source, target)


def test_backup_and_restore_callback(specimen, tmp_path):
    class Interrupt(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise InterruptedError

    class Snapshot(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.values = values(self.model)

    def train(model, epochs, callback):
        model.compile("sgd", "mse")
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
        model.fit(X, Y, epochs=epochs, verbose=0, callbacks=[backup, callback])

    source, before, after = new(specimen), Interrupt(), Snapshot()
    before.on_epoch_end = lambda *_, **__: vars(before).update(values=values(source))
    with pytest.raises(InterruptedError):
        train(source, 2, before)
    train(new(specimen, backwards=KERAS_3), 1, after)

    assert_same(before.values, after.values)


@needs_tensorflow
def test_export(specimen, tmp_path):
    source = new(specimen)
    source.export(str(tmp_path))

    served = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(served.serve(X), source(X), atol=1e-5)


@needs_tensorflow
def test_saved_model(specimen, tmp_path):
    source, root = new(specimen), tf.Module()
    root.model = source
    root.serve = tf.function(lambda x: source(x), [tf.TensorSpec(X.shape)])
    tf.saved_model.save(root, str(tmp_path))

    served = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(served.serve(X), source(X), atol=1e-5)


@needs_keras_2
def test_keras_2_saved_model(specimen, tmp_path):
    source = new(specimen)
    source.save(tmp_path)
    if specimen == "awkward_keys":
        # This loader joins keys with dots, and then splits them again.
        with pytest.raises(ValueError, match="Unable to find node"):
            keras.models.load_model(tmp_path)
        return

    target = keras.models.load_model(tmp_path)
    np.testing.assert_allclose(target(X), source(X), atol=1e-5)
    assert len(target.trainable_weights) == len(source.trainable_weights)


@needs_tensorflow
def test_restore_on_create(specimen, tmp_path):
    source, target = new(specimen), MAKERS[specimen](True)
    path = tf.train.Checkpoint(model=source).write(str(tmp_path / "net"))
    status = tf.train.Checkpoint(model=target).read(path)

    np.testing.assert_array_equal(to_numpy(target(X)), to_numpy(source(X)))
    status.assert_consumed()
