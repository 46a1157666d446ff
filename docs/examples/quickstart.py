"""Trains a model with several heads, saves it, and loads it in another key order."""

import tempfile

import keras
import numpy as np

from ckptstructs import List, Mapping, load_weights, save_weights


class MultiHead(keras.Model):
    def __init__(self, tasks):
        super().__init__()
        self.trunk = List(keras.layers.Dense(16, activation="relu") for _ in range(2))
        self.heads = Mapping({task: keras.layers.Dense(1) for task in tasks})

    def call(self, x):
        for layer in self.trunk:
            x = layer(x)
        return {task: head(x) for task, head in self.heads.items()}


keras.utils.set_random_seed(0)
x = np.random.normal(size=(256, 4)).astype("float32")
y = {"sum": x.sum(1, keepdims=True), "max": x.max(1, keepdims=True)}

model = MultiHead(["sum", "max"])
model.compile(keras.optimizers.Adam(0.01), loss=dict.fromkeys(y, "mse"))
losses = model.fit(x, y, epochs=10, verbose=0).history["loss"]
print(model.heads)
print(f"Loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
assert losses[-1] < losses[0] / 4

fresh = MultiHead(["max", "sum"])
fresh(x)  # Creates the weights.
with tempfile.TemporaryDirectory() as folder:
    path = save_weights(model, f"{folder}/model")
    load_weights(fresh, path)

saved, loaded = (net.predict(x, verbose=0) for net in (model, fresh))
for task in y:
    np.testing.assert_array_equal(loaded[task], saved[task])
print("Each head came back under its own key.")
