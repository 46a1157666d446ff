"""Layers that add to Keras's files through their own hooks."""

import pathlib

import numpy as np

from tests.support import built, dense, keras, register


@register
class Counting(keras.layers.Dense):
    """Adds to what its parent stores."""

    count = 0

    def save_own_variables(self, store):
        super().save_own_variables(store)
        store["count"] = self.count

    def load_own_variables(self, store):
        self.count = int(store["count"][()])
        super().load_own_variables({k: store[k] for k in store.keys() if k != "count"})  # noqa: SIM118


@register
class Table(keras.layers.Layer):
    """Stores its weight under a name of its own, beside a table of any length."""

    def build(self, shape):
        self.gain, self.rows = self.add_weight(shape=(3,), name="gain"), np.zeros(0)
        self.inner = built(dense())

    def call(self, x):
        return self.inner(x * self.gain)

    def save_own_variables(self, store):
        store["gain"], store["rows"] = self.gain.numpy(), self.rows

    def load_own_variables(self, store):
        self.gain.assign(np.array(store["gain"]))
        self.rows = np.array(store["rows"])


@register
class Glossary(keras.layers.Layer):
    words = b""

    def call(self, x):
        return x

    def save_assets(self, folder):
        pathlib.Path(folder, "deep").mkdir(parents=True, exist_ok=True)
        pathlib.Path(folder, "deep", "words").write_bytes(self.words)

    def load_assets(self, folder):
        self.words = pathlib.Path(folder, "deep", "words").read_bytes()
