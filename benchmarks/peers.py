"""Tries the README's table on each saver: `python benchmarks/peers.py`, on TensorFlow.

Needs `pip install orbax-checkpoint`. Orbax and safetensors save arrays and no model, so each
is given those of the model by its keys, and they are assigned back one by one.
"""

import contextlib
import pathlib
import resource
import tempfile

import keras
import numpy as np
import orbax.checkpoint as orbax
import safetensors.numpy
import tensorflow as tf

import ckptstructs


class Net(keras.Model):
    def __init__(self, keys="ab", last=256):
        super().__init__()
        self.body = keras.layers.Dense(256, use_bias=False)
        self.heads = {key: keras.layers.Dense(256, use_bias=False) for key in keys}
        self.tail = keras.layers.Dense(last, use_bias=False)
        self(np.ones((1, 256)))

    def call(self, x):
        return [layer(x) for layer in (self.body, *self.heads.values(), self.tail)]


def arrays(net):
    return {path: w.numpy() for path, w in ckptstructs.named_weights(net).items()}


def assign(net, loaded):
    for path, weight in ckptstructs.named_weights(net).items():
        weight.assign(loaded[path])


def save_orbax(net, at):
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(at, arrays(net), force=True)


SAVERS = {
    "ckptstructs": (ckptstructs.save_weights, ckptstructs.load_weights),
    "Keras": (
        lambda net, at: net.save_weights(f"{at}.weights.h5"),
        lambda net, at: net.load_weights(f"{at}.weights.h5"),
    ),
    "tf.train.Checkpoint": (
        lambda net, at: tf.train.Checkpoint(net).write(at),
        lambda net, at: tf.train.Checkpoint(net).read(at).expect_partial(),
    ),
    "Orbax": (
        save_orbax,
        lambda net, at: assign(net, orbax.StandardCheckpointer().restore(at)),
    ),
    "safetensors": (
        lambda net, at: safetensors.numpy.save_file(arrays(net), at),
        lambda net, at: assign(net, safetensors.numpy.load_file(at)),
    ),
}


def raises(call, *arguments):
    with contextlib.suppress(Exception):
        call(*arguments)
        return False
    return True


def a_dict_goes_by_key(old, save, load, at):
    load(new := Net("ba"), at)
    return np.array_equal(old.heads["a"].kernel, new.heads["a"].kernel)


def a_flipped_bit_is_refused(old, save, load, at):
    files = [file for file in pathlib.Path(at).parent.rglob("*") if file.is_file()]
    largest = max(files, key=lambda file: file.stat().st_size)
    content = bytearray(largest.read_bytes())
    for index in range(len(content) // 8, len(content), len(content) // 4):
        content[index] ^= 1
    largest.write_bytes(content)
    return raises(load, Net(), at)


def a_failed_overwrite_keeps_the_old(old, save, load, at):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    has_failed = raises(save, Net(), at)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert has_failed
    is_there = not raises(load, new := Net(), at)
    return is_there and np.array_equal(old.tail.kernel, new.tail.kernel)


def a_failed_load_changes_nothing(old, save, load, at):
    new = Net(last=1)
    assert raises(load, new, at)
    return not np.array_equal(old.body.kernel, new.body.kernel)


if __name__ == "__main__":
    for trial in (
        a_dict_goes_by_key,
        a_flipped_bit_is_refused,
        a_failed_load_changes_nothing,
        a_failed_overwrite_keeps_the_old,
    ):
        for name, (save, load) in SAVERS.items():
            with tempfile.TemporaryDirectory() as folder:
                save(old := Net(), at := f"{folder}/w")
                print(trial.__name__, name, trial(old, save, load, at), flush=True)
