"""Ports published models from `transformers` to KerasHub: `python benchmarks/porting.py [NAME...]`.

It needs `keras-hub`, `transformers` and torch, and downloads 2 GB. Each model gets a process
of its own, so that its memory can be measured. `depth` times stacks of 4 to 64 blocks.
"""

import json
import pathlib
import re
import subprocess
import sys
import tempfile
import time

import keras
import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from keras_hub import models

import ckptstructs

RNG = np.random.default_rng(0)
IDS = RNG.integers(1000, 20000, (1, 12)).astype("int32")
ONES, LATER = np.ones_like(IDS), IDS[:, :7][:, ::-1].copy()
PHOTO = RNG.normal(size=(1, 224, 224, 3)).astype("float32")
SOUND = RNG.normal(size=(1, 3000, 80)).astype("float32")
TEXT = {"input_ids": IDS}, {"token_ids": IDS, "padding_mask": ONES}
IMAGE = {"pixel_values": PHOTO.transpose(0, 3, 1, 2)}, PHOTO
DECODER = {"decoder_token_ids": LATER, "decoder_padding_mask": ONES[:, :7]}

# The repository, its twin, and the inputs of each.
PAIRS = {
    "distilbert": (
        "distilbert/distilbert-base-uncased",
        lambda: models.DistilBertBackbone(30522, 6, 12, 768, 3072),
        *TEXT,
    ),
    "bert": (
        "google-bert/bert-base-uncased",
        lambda: models.BertBackbone(30522, 12, 12, 768, 3072),
        TEXT[0],
        {**TEXT[1], "segment_ids": 0 * IDS},
    ),
    "gpt2": (
        "openai-community/gpt2",
        lambda: models.GPT2Backbone(50257, 12, 12, 768, 3072),
        *TEXT,
    ),
    "t5": (
        "google-t5/t5-small",
        lambda: models.T5Backbone(32128, 6, 8, 512, 2048, use_gated_activation=False),
        {"input_ids": IDS, "decoder_input_ids": LATER},
        {"encoder_token_ids": IDS, "encoder_padding_mask": ONES, **DECODER},
    ),
    "vit": (
        "google/vit-base-patch16-224",
        lambda: models.ViTBackbone(
            (224, 224, 3), 16, 12, 12, 768, 3072, layer_norm_epsilon=1e-12
        ),
        *IMAGE,
    ),
    "resnet": (
        "microsoft/resnet-50",
        lambda: models.ResNetBackbone(
            [64],
            [7],
            [64, 128, 256, 512],
            [3, 4, 6, 3],
            [1, 2, 2, 2],
            "bottleneck_block",
        ),
        *IMAGE,
    ),
    "whisper": (
        "openai/whisper-tiny",
        lambda: models.WhisperBackbone(51865, 4, 6, 384, 1536),
        {"input_features": SOUND.transpose(0, 2, 1), "decoder_input_ids": LATER},
        {"encoder_features": SOUND, **DECODER},
    ),
}
WITH_A_CONVERTER = ("distilbert", "bert", "gpt2", "vit")


def resident(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024


def are_equal(one, other):
    pairs = zip(one.get_weights(), other.get_weights(), strict=True)
    return all(np.array_equal(*pair) for pair in pairs)


def published(name):
    repository, make, torch_inputs, keras_inputs = PAIRS[name]
    folder = snapshot_download(
        repository, allow_patterns=["config.json", "model.safetensors"]
    )
    options = {"add_pooling_layer": False} if name == "vit" else {}
    module, model = transformers.AutoModel.from_pretrained(folder, **options), make()
    # A mapped file is not resident until it is read.
    size = sum(p.nbytes for p in module.parameters() if p.sum() is not None)
    model(keras_inputs)
    before = resident("VmRSS")
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    # KerasHub's BERT has another GELU than the original, which the default tolerance finds.
    tolerance = 0.01 if name == "bert" else None
    layout = ckptstructs.port_weights(
        module, model, torch_inputs, keras_inputs, tolerance=tolerance
    )
    found = {
        "seconds": round(time.perf_counter() - start, 1),
        "more copies": round((resident("VmHWM") - before) / size, 2),
        "difference": float(f"{layout.difference:.1g}"),
    }
    ckptstructs.load_weights(loaded := make(), folder, layout=layout)
    found["the file gives the same"] = are_equal(model, loaded)
    if name in WITH_A_CONVERTER:
        converted = models.Backbone.from_preset(folder)
        found["KerasHub's converter too"] = are_equal(model, converted)
    with tempfile.TemporaryDirectory() as back:
        module.config.save_pretrained(back)
        ckptstructs.save_weights(model, f"{back}/model.safetensors", layout=layout)
        state = type(module).from_pretrained(back, **options).state_dict()
        found["from_pretrained takes it back"] = all(
            torch.equal(tensor, state[key])
            for key, tensor in module.state_dict().items()
            if not key.endswith("num_batches_tracked")
        )
    print(name, json.dumps(found))


def depth():
    for count in (4, 4, 16, 64):  # The first warms up.
        config = transformers.DistilBertConfig(
            dim=64, n_layers=count, n_heads=4, hidden_dim=128
        )
        module = transformers.DistilBertModel(config)
        model = models.DistilBertBackbone(30522, count, 4, 64, 128)
        start = time.perf_counter()
        ckptstructs.port_weights(module, model, *TEXT)
        taken = time.perf_counter() - start
        print(f"{count} blocks: {taken:.1f} s, {1000 * taken / count:.0f} ms for each")


if __name__ == "__main__":
    print(f"Keras {keras.__version__} on {keras.backend.backend()}")
    if len(names := sys.argv[1:] or [*PAIRS, "depth"]) > 1:
        for name in names:
            subprocess.run([sys.executable, __file__, name], check=False)
    elif names == ["depth"]:
        depth()
    else:
        published(*names)
