"""The three ways to run TensorFlow, behind one interface."""

import contextlib

import numpy as np

from tests.optional import tf
from tests.support import KERAS_3, random_like, to_numpy, variables


class Eager(contextlib.ExitStack):
    in_graph = False

    def call(self, model, x):
        return to_numpy(model(x))

    def values(self, host):
        return {path: np.array(v.numpy()) for path, v in variables(host).items()}

    def randomise(self, host):
        for variable in variables(host).values():
            variable.assign(random_like(variable))

    def stock_round_trip(self, source, target, folder):
        path = str(folder / ("net.weights.h5" if KERAS_3 else "net"))
        source.save_weights(path)
        target.load_weights(path)


class Function(Eager):
    def call(self, model, x):
        return tf.function(lambda x: model(x))(tf.constant(x)).numpy()


class Graph(Eager):
    in_graph = True

    def __enter__(self):
        self.enter_context(tf.Graph().as_default())
        self.session = self.enter_context(tf.compat.v1.Session())
        self._initialized = set()
        return self

    def call(self, model, x):
        output = model(tf.constant(x))
        self.initialize()
        return self.session.run(output)

    def initialize(self):
        for variable in tf.compat.v1.global_variables():
            if id(variable) not in self._initialized:
                self._initialized.add(id(variable))
                self.session.run(variable.initializer)

    def values(self, host):
        return self.session.run({p: _raw(v) for p, v in variables(host).items()})

    def randomise(self, host):
        self.initialize()
        self.session.run(
            [_raw(v).assign(random_like(v)) for v in variables(host).values()]
        )

    def stock_round_trip(self, source, target, folder):
        if not KERAS_3:
            return super().stock_round_trip(source, target, folder)
        path = tf.train.Checkpoint(model=source).save(str(folder / "net"))
        status = tf.train.Checkpoint(model=target).restore(path)
        status.assert_consumed().run_restore_ops()


def _raw(variable):
    return variable if isinstance(variable, tf.Variable) else variable.value


MODES = {"eager": Eager, "function": Function, "graph": Graph}
