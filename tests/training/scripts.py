"""Training programs that the tests run, in this process or in their own."""

import os
import signal
import sys
import time

from ckptstructs import CheckpointManager, List, TrainingCheckpoint
from tests.optional import tf
from tests.support import KERAS_3, Net, X, Y, dense, keras

BATCHES = 4


def new_model(seed=0):
    """Subclassed and unbuilt, the hardest kind to resume."""
    keras.utils.set_random_seed(seed)
    # Keras 2 does not keep the state of its dropout.
    dropout = [keras.layers.Dropout(0.3, seed=seed)] if KERAS_3 else []
    model = Net(List([dense(), keras.layers.BatchNormalization(), *dropout, dense()]))
    model.compile(keras.optimizers.Adam(0.01), "mse", jit_compile=False)
    return model


def train(model, callbacks, epochs=3, **options):
    history = model.fit(
        X,
        Y,
        batch_size=2,
        epochs=epochs,
        shuffle=False,
        verbose=0,
        callbacks=callbacks,
        **options,
    )
    return history.epoch


class At(keras.callbacks.Callback):
    """Calls `action` after the given number of batches."""

    def __init__(self, step, action):
        super().__init__()
        self.left, self.action = step, action

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if self.left == 0:
            self.action()


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def terminated_run(folder):
    train(new_model(), [At(6, terminate), TrainingCheckpoint(folder)])


def endless_run(folder):
    class Report(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            print(epoch, flush=True)

    train(new_model(), [TrainingCheckpoint(folder, keep=2), Report()], epochs=100_000)


def worker(folder):
    """Trains to step 6 in a loop of its own. Worker 1 may be told to hang on the way."""
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index = strategy.cluster_resolver.task_id

    def run(name, seed, hang_at=None):
        with strategy.scope():
            root = worker_root(seed)
        model, optimizer = root["model"], root["optimizer"]

        def step():
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            x, y = (tf.reshape(rows, (2, 4, 3))[replica] for rows in (X, Y))
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
            weights = model.trainable_weights
            optimizer.apply_gradients(
                zip(tape.gradient(loss, weights), weights, strict=True)
            )
            root["seen"].update_state(tf.reshape(x, [-1]))

        manager = CheckpointManager(root, f"{folder}/{name}")
        distributed_step = tf.function(lambda: strategy.run(step), autograph=False)
        restored = manager.restore()
        print(name, restored, flush=True)
        for number in range((restored or 0) + 1, 7):
            if number == hang_at and index == 1:
                print("hanging", flush=True)
                time.sleep(300)
            distributed_step()
            manager.save(number, wait=number % 2)
            manager.wait()
            assert manager.steps[-1] == number
        return manager

    if os.path.exists(f"{folder}/resumed"):
        manager = run("resumed", seed=1)
        for wrong_call in (
            lambda: manager.save(7 + index),
            lambda: manager.save(6),
        ):
            try:
                wrong_call()
            except Exception as error:
                print(error, flush=True)
    else:
        run("whole", seed=0)
        run("resumed", seed=0, hang_at=4)


def worker_root(seed):
    keras.utils.set_random_seed(seed)
    layers = [keras.Input((3,)), dense(), keras.layers.BatchNormalization(), dense()]
    return {
        "model": keras.Sequential(layers),
        "optimizer": keras.optimizers.Adam(0.01),
        "seen": keras.metrics.Mean(),
    }


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
