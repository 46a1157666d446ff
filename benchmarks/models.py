"""The models that are timed, on whichever backend `KERAS_BACKEND` names."""

import importlib

import keras

BACKEND = keras.backend.backend()
backend = importlib.import_module(BACKEND)
ON_GPU = (BACKEND == "jax" and backend.default_backend() == "gpu") or (
    BACKEND == "torch" and backend.cuda.is_available()
)


def wait_for(weights):
    if BACKEND == "jax":
        backend.block_until_ready([weight.value for weight in weights])
    elif ON_GPU:
        backend.cuda.synchronize()


def stack(count, width):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            # One attribute each, so that every rival finds every layer.
            for index in range(count):
                layer = keras.layers.Dense(width, kernel_initializer="random_uniform")
                layer.build((None, width))
                setattr(self, f"dense_{index}", layer)
            self.built = True

    return Net()
