"""The models that are timed, on whichever backend `KERAS_BACKEND` names."""

import keras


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
