"""A golden layout, a torch file, and its output: `python -m tests.goldens.layout VERSION`."""

import pathlib
import sys

import numpy as np

import ckptstructs
from tests.support import keras

FOLDER = pathlib.Path(__file__).parent / "layouts"
STEPS = np.sin(np.arange(24, dtype="float32")).reshape(2, 3, 4)


def new_model():
    layers = keras.layers
    options = {"return_sequences": True, "unroll": True}
    steps = [layers.GRU(4, **options), layers.LSTM(4, **options, name="memory")]
    last = [layers.Flatten(), layers.BatchNormalization(epsilon=1e-5), layers.Dense(2)]
    return keras.Sequential([keras.Input((3, 4)), *steps, *last])


def write(version):
    import torch
    from safetensors.torch import save_file
    from torch import nn

    from tests.porting.twins import Module, randomised

    module = Module(
        lambda s, x: s.last(s.lstm(s.gru(x)[0])[0].mT),
        gru=nn.GRU(4, 4, batch_first=True),
        lstm=nn.LSTM(4, 4, batch_first=True),
        last=nn.Sequential(nn.Flatten(), nn.BatchNorm1d(12), nn.Linear(12, 2)),
    )
    layout = ckptstructs.port_weights(randomised(module), new_model(), STEPS, STEPS)
    layout.save(FOLDER / f"{version}.json")
    save_file(module.state_dict(), FOLDER / f"{version}.safetensors")
    np.save(FOLDER / f"{version}.npy", module.eval()(torch.tensor(STEPS)).detach())


if __name__ == "__main__":
    write(sys.argv[1])
