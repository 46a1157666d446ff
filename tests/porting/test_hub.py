"""From `transformers` to KerasHub and back. Only the `hub` environment has both."""

import importlib.util

import numpy as np
import pytest
import torch

from ckptstructs import WeightLayout, load_weights, port_weights, save_weights
from tests.porting.twins import randomised
from tests.support import to_numpy

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("keras_hub"), reason="KerasHub"),
    pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask"),
]
RNG = np.random.default_rng(0)
IDS = RNG.integers(3, 50, (2, 6)).astype("int32")
ONES, PHOTO = np.ones_like(IDS), RNG.normal(size=(1, 8, 8, 3)).astype("float32")


def gpt2(hf, hub):
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 8}
    config = hf.GPT2Config(**sizes, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    ours = {"token_ids": IDS, "padding_mask": ONES}
    model = hub.GPT2Backbone(50, 2, 2, 8, 32, max_sequence_length=8)
    return hf.GPT2Model(config), model, {"input_ids": IDS}, ours


def vit(hf, hub):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = hf.ViTConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    model = hub.ViTBackbone((8, 8, 3), 4, 2, 2, 8, 8, layer_norm_epsilon=1e-12)
    theirs = {"pixel_values": PHOTO.transpose(0, 3, 1, 2)}
    return hf.ViTModel(config, add_pooling_layer=False), model, theirs, PHOTO


def output_of(module, inputs):
    tensors = {name: torch.tensor(values) for name, values in inputs.items()}
    return module.eval()(**tensors).last_hidden_state.detach().numpy()


@pytest.mark.parametrize("make", [gpt2, vit])
def test_a_layout_serves_the_files_of_save_pretrained(make, tmp_path):
    import transformers
    from keras_hub import models

    module, model, theirs, ours = make(transformers, models)
    layout = port_weights(module, model, theirs, ours)
    layout = WeightLayout.load(layout.save(tmp_path / "layout.json"))
    randomised(module).save_pretrained(tmp_path / "published")
    load_weights(model, tmp_path / "published", layout=layout)
    np.testing.assert_allclose(
        to_numpy(model(ours)), output_of(module, theirs), atol=2e-4
    )

    module.config.save_pretrained(tmp_path / "back")
    save_weights(model, tmp_path / "back" / "model.safetensors", layout=layout)
    back = type(module).from_pretrained(tmp_path / "back")
    np.testing.assert_allclose(
        output_of(back, theirs), output_of(module, theirs), atol=1e-6
    )


def test_a_pretrained_model():
    import transformers
    from huggingface_hub import snapshot_download
    from keras_hub import models

    folder = snapshot_download(
        "google-t5/t5-small", allow_patterns=["config.json", "model.safetensors"]
    )
    module = transformers.T5Model.from_pretrained(folder)
    model = models.T5Backbone(32128, 6, 8, 512, 2048, use_gated_activation=False)
    theirs = {"input_ids": IDS, "decoder_input_ids": IDS[::-1].copy()}
    ours = {"encoder_token_ids": IDS, "decoder_token_ids": IDS[::-1].copy()}
    ours |= {"encoder_padding_mask": ONES, "decoder_padding_mask": ONES}
    layout = port_weights(module, model, theirs, ours)
    model.set_weights([0 * weight for weight in model.get_weights()])
    load_weights(model, folder, layout=layout)

    found = to_numpy(model(ours)["decoder_sequence_output"])
    np.testing.assert_allclose(found, output_of(module, theirs), atol=2e-4)
